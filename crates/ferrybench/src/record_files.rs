//! Saves a record to the files that `--json` and `--csv` name, or, in a child run, to the supervisor's journal.

use std::path::{Path, PathBuf};

use ferrybench_results::read::FileKind;
use ferrybench_results::record::{Record, Run};

use crate::drafts::{Drafts, cut_short};
use crate::failure::{Exit, Failure};
use crate::fresh;
use crate::job::Job;
use crate::journal::Journal;
use crate::output::{EarlierResults, Output};

/// The destinations of one record, and the backup of the files that it replaces.
#[derive(Default)]
pub(crate) struct RecordFiles {
    json: Option<Output>,
    csv: Option<Output>,
    journal: Option<Journal>,
    drafts: Drafts,
    earlier: EarlierResults,
}

impl RecordFiles {
    /// Opens the journal in a child run, and the job's `--json` and `--csv` files otherwise.
    pub(crate) fn open(job: &Job) -> Result<Self, Failure> {
        if fresh::is_this_run() { Self::of_starter() } else { Self::named(&job.json, &job.csv) }
    }

    pub(crate) fn of_starter() -> Result<Self, Failure> {
        Ok(Self { journal: Some(fresh::journal().map_err(cannot_hand_over)?), ..Self::default() })
    }

    pub(crate) fn named(json: &Option<PathBuf>, csv: &Option<PathBuf>) -> Result<Self, Failure> {
        Self::of(Output::named(json, FileKind::Record)?, Output::named(csv, FileKind::Csv)?, None)
    }

    /// Uses files that are already open. The caller writes `report` itself, but it is backed up with the other two.
    pub(crate) fn of(json: Option<Output>, csv: Option<Output>, report: Option<&Output>) -> Result<Self, Failure> {
        let earlier = EarlierResults::of(json.iter().chain(&csv).chain(report));
        match [&json, &csv].map(|output| output.as_ref()?.path()) {
            [Some(json), Some(csv)] if json == csv => Err(Failure::usage("--json and --csv name the same file")),
            _ => Ok(Self { json, csv, earlier, ..Self::default() }),
        }
    }

    /// Backs up the existing files. This must succeed before the caller replaces or removes the report.
    pub(crate) fn keep_earlier(&self) -> Result<(), Failure> {
        self.earlier.keep()
    }

    /// Returns the paths of the destinations that are regular files.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.json.iter().chain(&self.csv).filter_map(Output::path)
    }

    /// Saves a checkpoint after a row was added to the last of `runs`.
    pub(crate) fn add_row(&self, runs: &[Run]) {
        match &self.journal {
            // A write error is ignored here, because the final write reports it.
            Some(journal) => _ = journal.add_row(runs),
            None => self.draft(|| Record::new(runs.into())),
        }
    }

    /// Saves an unfinished record, if there is a regular file to write and the time budget allows it.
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

    /// Saves the final record. The backup of earlier results is deleted only if the record is complete and has no
    /// failures.
    pub(crate) fn write(&self, record: &Record) -> Result<(), Failure> {
        self.write_superseding(record, record.is_sound())
    }

    /// Saves the final record. The backup of earlier results is deleted only if `supersedes` is true and all writes
    /// succeed.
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
