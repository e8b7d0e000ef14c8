//! Writes the result files and the summary of `ferry suite`, and decides its exit code.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{fs, io};

use ferrybench_analysis::expect::Expectations;
use ferrybench_analysis::{ResultSet, expect};
use ferrybench_record::{NoteLevel, Record};
use ferrybench_report::Report;
use itertools::Itertools;

use super::arguments::SuiteArgs;
use super::lock::DirectoryLock;
use crate::output::{self, OutputFile, RecordFiles, stdout};
use crate::shutdown::failure::{Exit, Failure, warn};
use crate::shutdown::signals;

const FILES: [&str; 3] = ["results.json", "results.csv", "report.html"];

/// The suite's output files and pass criteria.
pub(super) struct ResultWriter {
    directory: PathBuf,
    record: RecordFiles,
    /// The HTML report.
    report: OutputFile,
    /// The number of runs in the last checkpoint.
    saved: Mutex<usize>,
    expectations: Option<Expectations>,
    _lock: DirectoryLock,
}

impl ResultWriter {
    /// Reads the pass criteria, creates and locks the output directory, and checks that the files can be written.
    pub(super) fn open(arguments: &SuiteArgs) -> Result<Self, Failure> {
        let expectations = arguments.expect.as_deref().map(Expectations::read).transpose().map_err(Failure::usage)?;
        let directory = arguments.out.clone().expect("only rank 1 may lack it");
        output::create_directory(&directory)?;
        let lock = DirectoryLock::acquire(&directory)?;
        // Existing files with these names are backed up, so they may be replaced whatever they contain.
        let [json, csv, report] = FILES.map(|name| OutputFile::open_any_kind(&directory.join(name)));
        let (json, csv, report) = (json?, csv?, report?);
        let record = RecordFiles::new(Some(json), Some(csv), Some(&report))?;
        Ok(Self { record, report, saved: Mutex::new(0), directory, expectations, _lock: lock })
    }

    /// Saves the runs so far, if there are new ones. Removes any existing report, because it shows other results.
    pub(super) fn checkpoint(&self, record: &Record) {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        if record.runs.len() > *saved && self.record.back_up().is_ok() {
            let _ = self.report.path().map(fs::remove_file);
            self.record.checkpoint(|| {
                *saved = record.runs.len();
                record.clone()
            });
        }
    }

    /// Checks the pass criteria, saves the files and prints the summary. Returns all failures of the suite.
    pub(super) fn finish(&self, mut record: Record, raw_copy_failures: Vec<Failure>) -> Result<(), Failure> {
        let results = ResultSet::from_record(&record, FILES[0]);
        let checks = self.expectations.as_ref().map_or(Ok(Vec::new()), |criteria| criteria.check(&results));
        let unchecked = checks.as_ref().map(drop).map_err(Failure::usage);
        record.expectations = checks.unwrap_or_default();
        // If nothing was measured, the earlier results stay in place.
        let written = (!record.runs.is_empty()).then(|| self.save(&record, &results));
        let saved_in = matches!(written, Some(Ok(()))).then_some(self.directory.as_path());
        let printed = stdout::print(|out| write_summary(&record, &results, saved_in, out));
        warnings(&record).iter().for_each(|warning| warn(warning));
        let found = failures(&record, raw_copy_failures).into_iter().map(Err);
        Failure::merge([unchecked].into_iter().chain(found).chain(written).chain([printed]))
    }

    fn save(&self, record: &Record, results: &ResultSet) -> Result<(), Failure> {
        self.record.back_up()?;
        Failure::merge([
            self.record.write_superseding(record, false),
            self.report.write(|out| Report::write_html_with_checks("the suite", results, &record.expectations, out)),
        ])
    }
}

fn write_summary(record: &Record, results: &ResultSet, saved_in: Option<&Path>, out: &mut dyn Write) -> io::Result<()> {
    for table in ferrybench_report::tables::summary::summary_tables(results)
        .map_err(io::Error::other)?
        .into_iter()
        .chain(ferrybench_report::tables::expectations::checks_table(&record.expectations))
    {
        writeln!(out, "{table}")?;
    }
    let passed = record.runs.iter().filter(|run| run.error.is_none()).count();
    let skipped = record.skipped.iter().filter(|skip| !skip.aborted).count();
    let failed = record.runs.len() + record.skipped.len() - passed - skipped;
    let how = if signals::check().is_ok() { "failed or broke" } else { "failed, broke or interrupted" };
    writeln!(out, "Runs: {passed} passed, {failed} {how}, {skipped} skipped")?;
    saved_in.map_or(Ok(()), |directory| {
        writeln!(out, "Wrote {}", FILES.map(|name| directory.join(name).display().to_string()).join(", "))
    })
}

/// Returns the warnings that all runs have, and one more that counts the runs with other warnings.
fn warnings(record: &Record) -> Vec<String> {
    let all = record.runs.iter().flat_map(|run| run.notes.at(NoteLevel::Warning)).unique();
    let common = all
        .filter(|warning| record.runs.iter().all(|run| run.notes.iter().contains(warning)))
        .map(|warning| warning.text.clone())
        .collect_vec();
    let others = record.runs.iter().filter(|run| run.notes.at(NoteLevel::Warning).count() > common.len()).count();
    let others =
        (others > 0).then(|| format!("{others} of {} runs have warnings, which the report shows", record.runs.len()));
    common.into_iter().chain(others).collect()
}

/// Returns the failures in the order in which they decide the exit code: corrupted data, aborted runs, no supported
/// case, and missed pass criteria.
fn failures(record: &Record, raw_copy_failures: Vec<Failure>) -> Vec<Failure> {
    let of_runs = record.runs.iter().filter_map(|run| {
        let exit = if run.has_aborted() { Exit::RuntimeError } else { Exit::CheckFailed };
        Some(Failure::new(
            exit,
            format!("{} {} {}: {}", run.benchmark, run.buffers, run.options.transport, run.error.as_ref()?),
        ))
    });
    let aborted = record.skipped.iter().filter(|skip| skip.aborted);
    let aborted = aborted.map(|skip| {
        Failure::new(
            Exit::RuntimeError,
            format!("{} {} {}: {}", skip.benchmark, skip.buffers, skip.transport, skip.reason),
        )
    });
    let nothing = record.skipped.iter().find(|skip| !skip.aborted && record.runs.is_empty());
    let nothing =
        nothing.map(|skip| Failure::new(Exit::Unavailable, format!("nothing that was asked for ran: {}", skip.reason)));
    let missed = expect::failure_summary(&record.expectations).map(|misses| Failure::new(Exit::CheckFailed, misses));
    of_runs
        .chain(raw_copy_failures)
        .sorted_by_key(|failure| failure.exit != Exit::CheckFailed)
        .chain(aborted)
        .chain(nothing)
        .chain(missed)
        .collect()
}
