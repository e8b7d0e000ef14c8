//! Where a benchmark's record goes: to the files of `--json` and `--csv`, or to the process that started the run.

use std::path::{Path, PathBuf};

use ferrybench_results::read::FileKind;
use ferrybench_results::record::{Record, Run};

use crate::drafts::{Drafts, cut_short};
use crate::failure::{Exit, Failure};
use crate::fresh;
use crate::job::Job;
use crate::journal::Journal;
use crate::output::{EarlierResults, Output};

#[derive(Default)]
pub(crate) struct RecordFiles {
    json: Option<Output>,
    csv: Option<Output>,
    journal: Option<Journal>,
    drafts: Drafts,
    earlier: EarlierResults,
}

impl RecordFiles {
    pub(crate) fn open(job: &Job) -> Result<Self, Failure> {
        if fresh::is_this_run() { Self::of_starter() } else { Self::named(&job.json, &job.csv) }
    }

    pub(crate) fn of_starter() -> Result<Self, Failure> {
        Ok(Self { journal: Some(fresh::journal().map_err(cannot_hand_over)?), ..Self::default() })
    }

    pub(crate) fn named(json: &Option<PathBuf>, csv: &Option<PathBuf>) -> Result<Self, Failure> {
        Self::of(Output::named(json, FileKind::Record)?, Output::named(csv, FileKind::Csv)?, None)
    }

    /// The earlier contents of `report`, which the caller writes, are kept together with those of the two files.
    pub(crate) fn of(json: Option<Output>, csv: Option<Output>, report: Option<&Output>) -> Result<Self, Failure> {
        let earlier = EarlierResults::of(json.iter().chain(&csv).chain(report));
        match [&json, &csv].map(|output| output.as_ref()?.path()) {
            [Some(json), Some(csv)] if json == csv => Err(Failure::usage("--json and --csv name the same file")),
            _ => Ok(Self { json, csv, earlier, ..Self::default() }),
        }
    }

    /// Must succeed before the caller replaces or removes the report.
    pub(crate) fn keep_earlier(&self) -> Result<(), Failure> {
        self.earlier.keep()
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
        if self.paths().next().is_some() && self.earlier.keep().is_ok() {
            self.drafts.save(|| {
                let mut record = record();
                cut_short(&mut record.runs);
                self.json.iter().for_each(|output| output.draft(|out| record.write_json(out)));
                self.csv.iter().for_each(|output| output.draft(|out| record.write_csv(out)));
            });
        }
    }

    /// Saves the final record. What it replaces is deleted only if nothing in it broke or failed.
    pub(crate) fn write(&self, record: &Record) -> Result<(), Failure> {
        self.write_superseding(record, record.is_sound())
    }

    /// Saves the final record. What it replaces is deleted only if `supersedes` is true.
    pub(crate) fn write_superseding(&self, record: &Record, supersedes: bool) -> Result<(), Failure> {
        self.earlier.keep()?;
        let json = self.json.as_ref().map(|output| output.write(|out| record.write_json(out)));
        let csv = self.csv.as_ref().map(|output| output.write(|out| record.write_csv(out)));
        let journal = self.journal.as_ref().map(|journal| journal.end(record).map_err(cannot_hand_over));
        let written = Failure::of_all([json, csv, journal].into_iter().flatten());
        self.earlier.settle(supersedes && written.is_ok());
        written
    }
}

fn cannot_hand_over(error: std::io::Error) -> Failure {
    Failure::new(Exit::Broke, format!("cannot write the record: {error}"))
}
