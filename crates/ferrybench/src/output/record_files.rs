//! Saves a record to the files that `--json` and `--csv` name, or, in a child run, to the supervisor's journal.

use std::path::{Path, PathBuf};

use ferrybench_analysis::read::FileKind;
use ferrybench_record::{Record, Run};
use ferrybench_report::csv;

use super::checkpoints::{Checkpoints, mark_incomplete};
use super::{Backup, OutputFile};
use crate::child::{Journal, respawn};
use crate::cli::BenchmarkJob;
use crate::shutdown::failure::{Exit, Failure};

/// The destinations of one record, and the backup of the files that it replaces.
#[derive(Default)]
pub(crate) struct RecordFiles {
    json: Option<OutputFile>,
    csv: Option<OutputFile>,
    journal: Option<Journal>,
    checkpoints: Checkpoints,
    backup: Backup,
}

impl RecordFiles {
    /// Opens the journal in a child run, and the job's `--json` and `--csv` files otherwise.
    pub(crate) fn open(job: &BenchmarkJob) -> Result<Self, Failure> {
        if respawn::is_child_run() { Self::open_journal() } else { Self::open_paths(&job.json, &job.csv) }
    }

    pub(crate) fn open_journal() -> Result<Self, Failure> {
        Ok(Self { journal: Some(respawn::open_journal().map_err(journal_failure)?), ..Self::default() })
    }

    pub(crate) fn open_paths(json: &Option<PathBuf>, csv: &Option<PathBuf>) -> Result<Self, Failure> {
        Self::new(
            OutputFile::open_optional(json, FileKind::Record)?,
            OutputFile::open_optional(csv, FileKind::Csv)?,
            None,
        )
    }

    /// Uses files that are already open. The caller writes `report` itself, but it is backed up with the other two.
    pub(crate) fn new(
        json: Option<OutputFile>,
        csv: Option<OutputFile>,
        report: Option<&OutputFile>,
    ) -> Result<Self, Failure> {
        let backup = Backup::new(json.iter().chain(&csv).chain(report));
        match [&json, &csv].map(|output| output.as_ref()?.path()) {
            [Some(json), Some(csv)] if json == csv => Err(Failure::usage("--json and --csv name the same file")),
            _ => Ok(Self { json, csv, backup, ..Self::default() }),
        }
    }

    /// Backs up the existing files. This must succeed before the caller replaces or removes the report.
    pub(crate) fn back_up(&self) -> Result<(), Failure> {
        self.backup.create()
    }

    /// Returns the paths of the destinations that are regular files.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.json.iter().chain(&self.csv).filter_map(OutputFile::path)
    }

    /// Saves a checkpoint after a row was added to the last of `runs`.
    pub(crate) fn add_row(&self, runs: &[Run]) {
        match &self.journal {
            // A write error is ignored here, because the final write reports it.
            Some(journal) => _ = journal.add_row(runs),
            None => self.checkpoint(|| Record::new(runs.into())),
        }
    }

    /// Saves an unfinished record, if there is a regular file to write and the time budget allows it.
    pub(crate) fn checkpoint(&self, record: impl FnOnce() -> Record) {
        if self.paths().next().is_some() && self.backup.create().is_ok() {
            self.checkpoints.save_within_budget(|| {
                let mut record = record();
                mark_incomplete(&mut record.runs);
                self.json.iter().for_each(|output| output.write_provisional(|out| record.write_json(out)));
                self.csv.iter().for_each(|output| output.write_provisional(|out| csv::write_record(&record, out)));
            });
        }
    }

    /// Saves the final record. The backup of earlier results is deleted only if the record is complete and has no
    /// failures.
    pub(crate) fn write(&self, record: &Record) -> Result<(), Failure> {
        self.write_superseding(record, record.is_successful())
    }

    /// Saves the final record. The backup of earlier results is deleted only if `supersedes` is true and all writes
    /// succeed.
    pub(crate) fn write_superseding(&self, record: &Record, supersedes: bool) -> Result<(), Failure> {
        self.backup.create()?;
        let json = self.json.as_ref().map(|output| output.write(|out| record.write_json(out)));
        let csv = self.csv.as_ref().map(|output| output.write(|out| csv::write_record(record, out)));
        let journal = self.journal.as_ref().map(|journal| journal.write_final(record).map_err(journal_failure));
        let written = Failure::merge([json, csv, journal].into_iter().flatten());
        self.backup.finish(supersedes && written.is_ok());
        written
    }
}

fn journal_failure(error: std::io::Error) -> Failure {
    Failure::new(Exit::RuntimeError, format!("cannot write the record: {error}"))
}
