//! Saves a record (the full results of a command) to the files that `--json`, `--csv` and `--html` name. A child run,
//! which another ferrybench process has started, sends the record to that supervisor through its journal instead.
//!
//! A checkpoint is a partial record that is written during a run, because a process that is killed cannot save anything.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use ferrybench_analysis::read::FileKind;
use ferrybench_record::{Record, Run};
use ferrybench_report::csv;

use super::{Backup, DiskWriteback, OutputFile, command_record};
use crate::child::{journal, respawn};
use crate::cli::LabelArgs;
use crate::shutdown::{Failure, lock};

/// Checkpoints may take this long in total, plus `1 / ELAPSED_DIVISOR` of the time since the first one. They are
/// therefore skipped only if the record is very large or the disk is slow.
const BASE_BUDGET: Duration = Duration::from_secs(1);
const ELAPSED_DIVISOR: u32 = 20;
/// For this long, checkpoints start no disk I/O. The timed loop of a small size can take as little as 30 µs, and I/O
/// that overlaps it can distort its result. Later checkpoints hold more results, which should survive a crash of the
/// machine.
const DEFERRED_WRITEBACK_TIME: Duration = Duration::from_secs(1);

/// The destinations of one record, and the backup of the files that it replaces.
#[derive(Default)]
pub(crate) struct RecordFiles {
    json: Option<OutputFile>,
    csv: Option<OutputFile>,
    html: Option<OutputFile>,
    labels: LabelArgs,
    backup: Backup,
    first_checkpoint: OnceLock<Instant>,
    time_in_checkpoints: Mutex<Duration>,
}

impl RecordFiles {
    /// Checks that the named files can be written. In a child run it ignores the names, because the supervisor writes
    /// the files, and instead arranges for this process to be killed when the supervisor exits. Only rank 0 calls it.
    pub(crate) fn open(json: &Option<PathBuf>, csv: &Option<PathBuf>, html: &Option<PathBuf>) -> Result<Self, Failure> {
        if respawn::is_child_run() {
            return respawn::exit_with_parent().map(|()| Self::default());
        }
        let open = OutputFile::open_optional;
        Self::new([open(json, FileKind::Record)?, open(csv, FileKind::Csv)?, open(html, FileKind::HtmlReport)?])
    }

    /// Uses the JSON, CSV and HTML files that the caller has opened.
    pub(crate) fn new(files: [Option<OutputFile>; 3]) -> Result<Self, Failure> {
        let [json, csv, html] = files.each_ref().map(|output| output.as_ref()?.path());
        if json.is_some() && json == csv {
            return Err(Failure::usage("--json and --csv name the same file"));
        } else if html.is_some() && [json, csv].contains(&html) {
            return Err(Failure::usage("--html names the same file as --json or --csv"));
        }
        let (backup, [json, csv, html]) = (Backup::new(files.iter().flatten()), files);
        Ok(Self { json, csv, html, backup, ..Self::default() })
    }

    /// Sets the labels of every record that is saved.
    pub(crate) fn with_labels(self, labels: &LabelArgs) -> Self {
        Self { labels: labels.clone(), ..self }
    }

    /// Returns the record as it is saved: with the labels, the command line and the scheduler's job.
    pub(crate) fn add_origin(&self, mut record: Record) -> Record {
        (record.labels, record.command) = (self.labels.0.clone(), Some(command_record::of_this_process()));
        record
    }

    /// Removes the HTML report of earlier results, once it has been backed up.
    pub(crate) fn remove_report(&self) {
        if let (Ok(()), Some(report)) = (self.backup.create(), self.html.as_ref().and_then(OutputFile::path)) {
            let _ = std::fs::remove_file(report);
        }
    }

    /// Saves a checkpoint after a row was added to the last of `runs`.
    pub(crate) fn add_row(&self, runs: &[Run]) {
        if respawn::is_child_run() {
            // A write error is ignored here, because the final write reports it.
            let _ = journal::add_row(runs);
        }
        self.checkpoint(|| Record::new(runs.into()));
    }

    /// Saves an unfinished record, if there is a regular file to write and the time budget allows it.
    pub(crate) fn checkpoint(&self, record: impl FnOnce() -> Record) {
        let (mut spent, start) = (lock(&self.time_in_checkpoints), Instant::now());
        let elapsed = self.first_checkpoint.get_or_init(|| start).elapsed();
        let budget = BASE_BUDGET + elapsed / ELAPSED_DIVISOR;
        let has_file = self.json.iter().chain(&self.csv).any(|output| output.path().is_some());
        if !has_file || *spent > budget || self.backup.create().is_err() {
            return;
        }
        let mut record = self.add_origin(record());
        // A checkpoint must not be mistaken for a finished result.
        if let Some(last) = record.runs.last_mut() {
            last.complete = false;
            last.error.get_or_insert("the command did not finish, and these are the last results that it saved".into());
        }
        let writeback =
            if elapsed < DEFERRED_WRITEBACK_TIME { DiskWriteback::Deferred } else { DiskWriteback::Background };
        if let Some(json) = &self.json {
            json.write_provisional_with(writeback, |out| record.write_json(out));
        }
        if let Some(csv) = &self.csv {
            csv.write_provisional_with(writeback, |out| csv::write_record(&record, out));
        }
        *spent += start.elapsed();
    }

    /// Saves the final record. The backup of earlier results is deleted only if the record is complete and has no
    /// failures.
    pub(crate) fn write(&self, record: &Record) -> Result<(), Failure> {
        self.write_with_report(record, record.is_successful(), |_| Ok(()))
    }

    /// Saves the final record, and what `report` writes if there is an HTML file. The backup of earlier results is
    /// deleted only if `supersedes` is true and all writes succeed.
    pub(crate) fn write_with_report(
        &self,
        record: &Record,
        supersedes: bool,
        report: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Failure> {
        self.backup.create()?;
        let record = &self.add_origin(record.clone());
        let json = self.json.as_ref().map(|output| output.write(|out| record.write_json(out)));
        let csv = self.csv.as_ref().map(|output| output.write(|out| csv::write_record(record, out)));
        let html = self.html.as_ref().map(|output| output.write(report));
        let cannot_write = |error| Failure::runtime(format!("cannot write the record: {error}"));
        let journal = respawn::is_child_run().then(|| journal::finish(record).map_err(cannot_write));
        let written = Failure::merge([json, csv, html, journal].into_iter().flatten());
        self.backup.finish(supersedes && written.is_ok());
        written
    }
}
