//! Writes the JSON, CSV and HTML files of `ferry matrix`.

use ferrybench_analysis::ResultSet;
use ferrybench_analysis::read::FileKind;
use ferrybench_record::matrix::{Matrix, PairVerdict};
use ferrybench_record::{ExpectationCheck, Record};
use ferrybench_report::Report;

use super::arguments::MatrixArgs;
use crate::output::{OutputFile, RecordFiles};
use crate::shutdown::failure::Failure;

pub(super) struct ResultWriter {
    record: RecordFiles,
    html: Option<OutputFile>,
}

impl ResultWriter {
    pub(super) fn open(arguments: &MatrixArgs) -> Result<Self, Failure> {
        let html = OutputFile::open_optional(&arguments.html, FileKind::HtmlReport)?;
        let (json, csv) = (
            OutputFile::open_optional(&arguments.json, FileKind::Record)?,
            OutputFile::open_optional(&arguments.csv, FileKind::Csv)?,
        );
        let record = RecordFiles::new(json, csv, html.as_ref())?;
        if html.as_ref().and_then(OutputFile::path).is_some_and(|html| record.paths().any(|path| path == html)) {
            return Err(Failure::usage("--html names the same file as --json or --csv"));
        }
        Ok(Self { record, html })
    }

    /// Saves the cells so far, without verdicts. Does nothing until a pair has been measured successfully.
    pub(super) fn checkpoint(&self, matrix: &Matrix) {
        if matrix.count_pairs(PairVerdict::Failed) < matrix.cells.len() {
            self.record.checkpoint(|| {
                let mut partial = matrix.clone();
                partial.clear_verdicts();
                Record::from_matrix(partial)
            });
        }
    }

    /// Saves the final record and the HTML report.
    pub(super) fn save(&self, matrix: Matrix, checks: &[ExpectationCheck]) -> Result<(), Failure> {
        self.record.back_up()?;
        let mut record = Record::from_matrix(matrix);
        let written = self.record.write(&record);
        let results = ResultSet::from_matrix(record.matrices.remove(0));
        let page = self
            .html
            .iter()
            .map(|html| html.write(|out| Report::write_html_with_checks("The matrix", &results, checks, out)));
        Failure::merge([written].into_iter().chain(page))
    }
}
