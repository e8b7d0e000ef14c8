//! Writes the result files and the summary of `ferry suite`, and decides its exit code.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use ferrybench_results::Results;
use ferrybench_results::expect::{self, Expectations};
use ferrybench_results::record::Record;
use ferrybench_results::report::Report;
use itertools::Itertools;

use super::arguments::Arguments;
use super::lock::FolderLock;
use crate::failure::{Exit, Failure, warn};
use crate::output::{self, Output};
use crate::record_files::RecordFiles;
use crate::{interruption, stdout};

const FILES: [&str; 3] = ["results.json", "results.csv", "report.html"];

/// The suite's output files and pass criteria.
pub(super) struct Outlet {
    folder: PathBuf,
    record: RecordFiles,
    /// The HTML report.
    page: Output,
    /// The number of runs in the last checkpoint.
    saved: Mutex<usize>,
    expectations: Option<Expectations>,
    _lock: FolderLock,
}

impl Outlet {
    /// Reads the pass criteria, creates and locks the output directory, and checks that the files can be written.
    pub(super) fn open(arguments: &Arguments) -> Result<Self, Failure> {
        let expectations = arguments.expect.as_deref().map(Expectations::read).transpose().map_err(Failure::usage)?;
        let folder = arguments.out.clone().expect("only rank 1 may lack it");
        output::make_folder(&folder)?;
        let lock = FolderLock::take(&folder)?;
        // Existing files with these names are backed up, so they may be replaced whatever they contain.
        let [json, csv, page] = FILES.map(|name| Output::replacing_anything(&folder.join(name)));
        let (json, csv, page) = (json?, csv?, page?);
        let record = RecordFiles::of(Some(json), Some(csv), Some(&page))?;
        Ok(Self { record, page, saved: Mutex::new(0), folder, expectations, _lock: lock })
    }

    /// Saves the runs so far, if there are new ones. Removes any existing report, because it shows other results.
    pub(super) fn draft(&self, record: &Record) {
        let mut saved = self.saved.lock().unwrap_or_else(PoisonError::into_inner);
        if record.runs.len() > *saved && self.record.keep_earlier().is_ok() {
            let _ = self.page.path().map(fs::remove_file);
            self.record.draft(|| {
                *saved = record.runs.len();
                record.clone()
            });
        }
    }

    /// Checks the pass criteria, saves the files and prints the summary. Returns all failures of the suite.
    pub(super) fn conclude(&self, mut record: Record, of_floors: Vec<Failure>) -> Result<(), Failure> {
        let results = Results::of(&record, FILES[0]);
        let checks = self.expectations.as_ref().map_or(Ok(Vec::new()), |limits| limits.check(&results));
        let unchecked = checks.as_ref().map(drop).map_err(Failure::usage);
        record.expectations = checks.unwrap_or_default();
        // If nothing was measured, the earlier results stay in place.
        let written = (!record.runs.is_empty()).then(|| self.save(&record, &results));
        let saved_in = matches!(written, Some(Ok(()))).then_some(self.folder.as_path());
        let printed = stdout::print(|out| summarise(&record, &results, saved_in, out));
        warnings(&record).iter().for_each(|warning| warn(warning));
        let found = failures(&record, of_floors).into_iter().map(Err);
        Failure::of_all([unchecked].into_iter().chain(found).chain(written).chain([printed]))
    }

    fn save(&self, record: &Record, results: &Results) -> Result<(), Failure> {
        self.record.keep_earlier()?;
        Failure::of_all([
            self.record.write_superseding(record, false),
            self.page.write(|out| Report::write_checked("the suite", results, &record.expectations, out)),
        ])
    }
}

fn summarise(record: &Record, results: &Results, saved_in: Option<&Path>, out: &mut dyn Write) -> io::Result<()> {
    for sheet in results.summary().map_err(io::Error::other)?.into_iter().chain(expect::sheet(&record.expectations)) {
        writeln!(out, "{sheet}")?;
    }
    let passed = record.runs.iter().filter(|run| run.error.is_none()).count();
    let skipped = record.skipped.iter().filter(|skip| !skip.broke).count();
    let failed = record.runs.len() + record.skipped.len() - passed - skipped;
    let how = if interruption::check().is_ok() { "failed or broke" } else { "failed, broke or interrupted" };
    writeln!(out, "Runs: {passed} passed, {failed} {how}, {skipped} skipped")?;
    saved_in.map_or(Ok(()), |folder| {
        writeln!(out, "Wrote {}", FILES.map(|name| folder.join(name).display().to_string()).join(", "))
    })
}

/// Returns the warnings that all runs have, and one more that counts the runs with other warnings.
fn warnings(record: &Record) -> Vec<String> {
    let all = record.runs.iter().flat_map(|run| &run.warnings).unique();
    let common =
        all.filter(|warning| record.runs.iter().all(|run| run.warnings.contains(warning))).cloned().collect_vec();
    let others = record.runs.iter().filter(|run| run.warnings.len() > common.len()).count();
    let others =
        (others > 0).then(|| format!("{others} of {} runs have warnings, which the report shows", record.runs.len()));
    common.into_iter().chain(others).collect()
}

/// Returns the failures in the order in which they decide the exit code: corrupted data, aborted runs, no supported
/// case, and missed pass criteria.
fn failures(record: &Record, of_floors: Vec<Failure>) -> Vec<Failure> {
    let of_runs = record.runs.iter().filter_map(|run| {
        let exit = if run.has_broken() { Exit::Broke } else { Exit::Found };
        Some(Failure::new(
            exit,
            format!("{} {} {}: {}", run.benchmark, run.buffers, run.options.transport, run.error.as_ref()?),
        ))
    });
    let broken = record.skipped.iter().filter(|skip| skip.broke);
    let broken = broken.map(|skip| {
        Failure::new(Exit::Broke, format!("{} {} {}: {}", skip.benchmark, skip.buffers, skip.transport, skip.reason))
    });
    let nothing = record.skipped.iter().find(|skip| !skip.broke && record.runs.is_empty());
    let nothing =
        nothing.map(|skip| Failure::new(Exit::Unavailable, format!("nothing that was asked for ran: {}", skip.reason)));
    let missed = expect::misses(&record.expectations).map(|misses| Failure::new(Exit::Found, misses));
    of_runs
        .chain(of_floors)
        .sorted_by_key(|failure| failure.exit != Exit::Found)
        .chain(broken)
        .chain(nothing)
        .chain(missed)
        .collect()
}
