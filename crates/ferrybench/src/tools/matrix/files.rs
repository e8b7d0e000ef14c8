//! Writes the JSON, CSV and HTML files of `ferry matrix`.

use ferrybench_results::Results;
use ferrybench_results::expect::Check;
use ferrybench_results::matrix::{Matrix, Verdict};
use ferrybench_results::read::FileKind;
use ferrybench_results::record::Record;
use ferrybench_results::report::Report;

use super::arguments::Arguments;
use crate::failure::Failure;
use crate::output::Output;
use crate::record_files::RecordFiles;

pub(super) struct Files {
    record: RecordFiles,
    html: Option<Output>,
}

impl Files {
    pub(super) fn open(arguments: &Arguments) -> Result<Self, Failure> {
        let html = Output::named(&arguments.html, FileKind::Page)?;
        let (json, csv) =
            (Output::named(&arguments.json, FileKind::Record)?, Output::named(&arguments.csv, FileKind::Csv)?);
        let record = RecordFiles::of(json, csv, html.as_ref())?;
        if html.as_ref().and_then(Output::path).is_some_and(|html| record.paths().any(|path| path == html)) {
            return Err(Failure::usage("--html names the same file as --json or --csv"));
        }
        Ok(Self { record, html })
    }

    /// Saves the cells so far, without verdicts. Does nothing until a pair has been measured successfully.
    pub(super) fn draft(&self, matrix: &Matrix) {
        if matrix.count(Verdict::Failed) < matrix.cells.len() {
            self.record.draft(|| {
                let mut draft = matrix.clone();
                draft.withhold_judgement();
                Record::of_matrix(draft)
            });
        }
    }

    /// Saves the final record and the HTML report.
    pub(super) fn save(&self, matrix: Matrix, checks: &[Check]) -> Result<(), Failure> {
        self.record.keep_earlier()?;
        let mut record = Record::of_matrix(matrix);
        let written = self.record.write(&record);
        let results = Results::of_matrix(record.matrices.remove(0));
        let page =
            self.html.iter().map(|html| html.write(|out| Report::write_checked("The matrix", &results, checks, out)));
        Failure::of_all([written].into_iter().chain(page))
    }
}
