//! Where a benchmark's record goes: to the files of `--json` and `--csv`, or to the process that started the run.

use std::path::{Path, PathBuf};

use ferrybench_results::record::{Record, Run};

use crate::drafts::{Drafts, cut_short};
use crate::failure::{Exit, Failure};
use crate::fresh;
use crate::job::Job;
use crate::journal::Journal;
use crate::output::Output;

#[derive(Default)]
pub(crate) struct RecordFiles {
    json: Option<Output>,
    csv: Option<Output>,
    journal: Option<Journal>,
    drafts: Drafts,
}

impl RecordFiles {
    pub(crate) fn open(job: &Job) -> Result<Self, Failure> {
        if fresh::is_this_run() { Self::of_starter() } else { Self::named(&job.json, &job.csv) }
    }

    pub(crate) fn of_starter() -> Result<Self, Failure> {
        Ok(Self { journal: Some(fresh::journal().map_err(cannot_hand_over)?), ..Self::default() })
    }

    pub(crate) fn named(json: &Option<PathBuf>, csv: &Option<PathBuf>) -> Result<Self, Failure> {
        let [json, csv] = [json, csv].map(|name| name.as_deref().map(Output::open).transpose());
        let files = Self { json: json?, csv: csv?, ..Self::default() };
        match [&files.json, &files.csv].map(|output| output.as_ref()?.path()) {
            [Some(json), Some(csv)] if json == csv => Err(Failure::usage("--json and --csv name the same file")),
            _ => Ok(files),
        }
    }

    /// Those of its files that are no streams.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.json.iter().chain(&self.csv).filter_map(Output::path)
    }

    /// Saves `runs` as a draft, the last of which has just gained a row.
    pub(crate) fn add_row(&self, runs: &[Run]) {
        match &self.journal {
            // What goes wrong shows at the end.
            Some(journal) => _ = journal.add_row(runs),
            None => self.draft(|| Record::new(runs.into())),
        }
    }

    /// Saves a record that has yet to grow.
    pub(crate) fn draft(&self, record: impl FnOnce() -> Record) {
        if self.paths().next().is_some() {
            self.drafts.save(|| {
                let mut record = record();
                cut_short(&mut record.runs);
                self.json.iter().for_each(|output| output.draft(|out| record.write_json(out)));
                self.csv.iter().for_each(|output| output.draft(|out| record.write_csv(out)));
            });
        }
    }

    pub(crate) fn write(&self, record: &Record) -> Result<(), Failure> {
        let json = self.json.as_ref().map(|output| output.write(|out| record.write_json(out)));
        let csv = self.csv.as_ref().map(|output| output.write(|out| record.write_csv(out)));
        let journal = self.journal.as_ref().map(|journal| journal.end(record).map_err(cannot_hand_over));
        Failure::of_all([json, csv, journal].into_iter().flatten())
    }
}

fn cannot_hand_over(error: std::io::Error) -> Failure {
    Failure::new(Exit::Broke, format!("cannot write the record: {error}"))
}
