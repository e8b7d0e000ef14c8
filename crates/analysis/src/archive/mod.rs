//! An archive: the runs of many files, in a compact form. `ferry trend` orders them in time, and `ferry fleet` by host.
//!
//! A *case* is what stays the same for good: the subject and the buffers. Everything else about a run, such as the
//! driver, the path and the settings, is its *setup*.

pub(crate) mod dated_path;
mod duplicates;
pub(crate) mod robust;
pub(crate) mod run;
pub(crate) mod setup;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use ferrybench_record::Benchmark;
use ferrybench_record::text::{count_noun, format_list, sanitize};
use itertools::Itertools;
pub use jiff::Timestamp;

use self::dated_path::DatedPath;
use self::run::{Outcome, Run, SharedParts, utc_date};
pub use self::run::{ProblemKind, parse_time};
pub use self::setup::SetupDifference;
use crate::read::each_file::{self, Contents};
use crate::read::{ReadNotes, pair_tables};
use crate::result_set::ResultSet;
use crate::subject::Subject;
use crate::table::{Fact, ResultTable, UNKNOWN};

/// The most runs that an archive keeps. A run of 23 sizes takes about 350 bytes.
const MAX_RUNS: usize = 10_000_000;
/// The most values that an archive keeps, over all runs and sizes.
const MAX_VALUES: usize = 250_000_000;

/// The runs of many files, by case.
#[derive(Default)]
pub struct Archive {
    /// The names of the files in ascending order. Runs refer to a file by its index here.
    pub(crate) files: Vec<DatedPath>,
    /// The runs of each case, in the order of their files.
    pub(crate) cases: BTreeMap<Case, Vec<Run>>,
    pub(crate) lost: Vec<LostRun>,
    pub(crate) notes: Vec<String>,
}

/// How an archive is loaded.
#[derive(Default)]
pub struct ArchiveOptions<'a> {
    /// The benchmark that is assumed for a table without a title.
    pub untitled_benchmark: Option<Benchmark>,
    /// The keys of the labels whose values keep runs apart.
    pub group_by: &'a [String],
    /// Runs that started before this time are left out, and so are those whose path has an earlier date.
    pub since: Option<Timestamp>,
}

/// What the runs that are held against each other always have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Case {
    /// The labels of `--group-by`, as in `rack=a`. It is empty without that option.
    pub(crate) group: String,
    pub(crate) subject: Subject,
    pub(crate) buffers: String,
    /// If the buffers are unknown, the number of earlier such tables of the subject in the file. They may have measured
    /// other buffers.
    position: usize,
}

/// Evidence of a run that left no table, such as an empty log or a suite that did not finish.
pub(crate) struct LostRun {
    pub(crate) file: usize,
    pub(crate) kind: ProblemKind,
    /// The name of the result, if the file states it.
    pub(crate) result: Option<String>,
    pub(crate) reason: String,
}

struct Builder<'a> {
    archive: Archive,
    options: &'a ArchiveOptions<'a>,
    shared: SharedParts,
    notes: ReadNotes,
    runs: usize,
    values: usize,
    /// For each file with tables, whether they are all from before `ArchiveOptions::since`.
    is_early: BTreeMap<usize, bool>,
}

impl Archive {
    /// Loads the files and directories, one file at a time. `complete` may add what a file does not state. It is an
    /// error if a path does not exist, or if no file has a real measurement.
    pub fn load(
        paths: &[PathBuf],
        options: &ArchiveOptions,
        mut complete: impl FnMut(&mut ResultSet) -> Result<(), String>,
    ) -> Result<Self, String> {
        let entries = each_file::list(paths).map_err(|error| error.to_string())?;
        let mut builder = Builder::new(entries.iter().map(|entry| entry.path.to_string_lossy()), options);
        each_file::visit_each(&entries, options.untitled_benchmark, |file, contents| {
            match contents {
                Contents::Results(mut results) => {
                    complete(&mut results)?;
                    builder.add(file, *results)?;
                }
                Contents::MissingRun(reason) => builder.add_lost(file, ProblemKind::Missing, None, sanitize(&reason)),
                Contents::Ignored(note) => builder.notes.add(note),
            }
            Ok(())
        })?;
        builder.finish()
    }

    /// Builds an archive from results in memory, each with the name of its file. The names must be in ascending order.
    pub fn from_results(files: Vec<(String, ResultSet)>, options: &ArchiveOptions) -> Result<Self, String> {
        let mut builder = Builder::new(files.iter().map(|(name, _)| name), options);
        files.into_iter().enumerate().try_for_each(|(file, (_, results))| builder.add(file, results))?;
        builder.finish()
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.cases.values().flatten()
    }
}

impl<'a> Builder<'a> {
    fn new(files: impl Iterator<Item: AsRef<str>>, options: &'a ArchiveOptions) -> Self {
        let files = dated_path::parse_all(files.map(|name| sanitize(name.as_ref()).into()).collect());
        let archive = Archive { files, ..Archive::default() };
        let (shared, notes) = Default::default();
        Self { archive, options, shared, notes, runs: 0, values: 0, is_early: BTreeMap::new() }
    }

    fn add(&mut self, file: usize, mut results: ResultSet) -> Result<(), String> {
        let name = self.archive.files[file].path.clone();
        results.notes.drain(..).for_each(|note| self.notes.add(note));
        if results.tables.is_empty() && results.matrices.is_empty() && results.has_report_only_results() {
            self.notes.add(format!("{name}: it contains only results that ferry report shows"));
        }
        for (test, fault) in results.node_tests.iter().filter_map(|test| Some((test, test.fault_summary()?))) {
            let reason = format!("the whole-node test of {} found {fault}", test.inventory.host);
            self.add_lost(file, ProblemKind::FaultyNode, None, reason);
        }
        for _ in results.stress_tests.iter().filter(|test| test.has_failed()) {
            self.add_lost(file, ProblemKind::WrongData, None, "its stress test failed".into());
        }
        for _ in results.matrices.iter().filter(|matrix| !matrix.complete) {
            self.add_lost(file, ProblemKind::Aborted, None, "its matrix did not finish".into());
        }
        let mut tables = std::mem::take(&mut results.tables);
        let counted = tables.iter().find_map(|table| table.fact(Fact::MissingRuns).filter(|&count| count != "0"));
        if let Some(count) = counted {
            let reason = sanitize(&format!("{count} of the runs that it was made from gave no rows"));
            self.add_lost(file, ProblemKind::Missing, None, reason);
        }
        // One slowdown of a collective shows in all of its metrics, and must count once.
        let judged = tables.iter().map(|table| &table.subject).filter(|subject| !subject.is_diagnostic());
        let judged = judged.map(|subject| subject.benchmark).unique().collect_vec();
        tables.retain(|table| !table.subject.is_diagnostic() || !judged.contains(&table.subject.benchmark));

        fill_in_hosts(&mut tables);
        let has_aborted_run = tables.iter().any(ResultTable::has_aborted);

        let mut positions = HashMap::<_, usize>::new();
        for table in tables.into_iter().chain(results.matrices.iter().flat_map(|matrix| pair_tables(matrix, &name))) {
            let position = table.buffers.is_none().then(|| positions.entry(table.subject.clone()).or_default());
            self.add_table(file, &table, position.map_or(0, |next| std::mem::replace(next, *next + 1)))?;
        }
        // An aborted run already shows that the command did not finish.
        for run in results.missing_runs().filter(|run| run.case.is_some() || !has_aborted_run) {
            self.add_lost(file, ProblemKind::Aborted, run.case.map(|_| run.name), run.reason);
        }
        Ok(())
    }

    fn add_table(&mut self, file: usize, table: &ResultTable, position: usize) -> Result<(), String> {
        let run = Run::new(table, file, self.archive.files[file].date, &mut self.shared);
        let is_early = self.options.since.is_some_and(|since| match run.started {
            Some(started) => started < since,
            None => run.date.is_some_and(|date| date < utc_date(since)),
        });
        *self.is_early.entry(file).or_insert(true) &= is_early;
        if is_early {
            return Ok(());
        }
        (self.runs, self.values) = (self.runs + 1, self.values + run.values.len());
        if self.runs > MAX_RUNS || self.values > MAX_VALUES {
            return Err(format!("more than the limit of {MAX_RUNS} runs or {MAX_VALUES} rows; read fewer at a time"));
        }
        let label = |key| format!("{key}={}", table.labels.get(key).map_or("", String::as_str));
        let group = self.options.group_by.iter().map(label).join(" ");
        let case = Case { group, subject: table.subject.clone(), buffers: table.buffers().into(), position };
        self.archive.cases.entry(case).or_default().push(run);
        Ok(())
    }

    fn add_lost(&mut self, file: usize, kind: ProblemKind, result: Option<String>, reason: String) {
        self.archive.lost.push(LostRun { file, kind, result, reason });
    }

    /// Returns whether a file is from before `ArchiveOptions::since`. If it has neither a table nor a date, the files on
    /// both sides of its name must be.
    fn is_early_file(&self, file: usize) -> bool {
        let by_date = self.archive.files[file].date.zip(self.options.since).map(|(date, since)| date < utc_date(since));
        self.is_early.get(&file).copied().or(by_date).unwrap_or_else(|| {
            self.is_early.range(..file).next_back().is_none_or(|(_, &is_early)| is_early)
                && self.is_early.range(file..).next().is_some_and(|(_, &is_early)| is_early)
        })
    }

    fn finish(mut self) -> Result<Archive, String> {
        let mut lost = std::mem::take(&mut self.archive.lost);
        lost.retain(|run| !self.is_early_file(run.file));
        let mut archive = Archive { notes: self.notes.finish(), lost, ..self.archive };
        archive.cases.values_mut().for_each(duplicates::remove);
        let undated = archive.runs().filter(|run| self.options.since.is_some() && run.date.is_none()).count();
        archive.notes.extend((undated > 0).then(|| {
            format!("--since has kept {} with neither a start time nor a date in the path", count_noun(undated, "run"))
        }));
        archive.lost.sort_by_key(|run| run.file);

        let unreal = archive.runs().filter(|run| run.outcome == Outcome::NotAResult).map(|run| run.file);
        let unreal = unreal.sorted().collect_vec();
        if !unreal.is_empty() {
            let files = format_list(unreal.iter().map(|&file| &archive.files[file].path), 3);
            archive
                .notes
                .push(format!("{} marked NOT A RESULT did not count, in {files}", count_noun(unreal.len(), "run")));
        }
        if archive.runs().all(|run| run.outcome == Outcome::NotAResult) {
            let lost = archive.lost.iter().map(|run| format!("{}: {}", archive.files[run.file].path, run.reason));
            let early = self
                .is_early
                .values()
                .find(|&&is_early| is_early)
                .map(|_| "the runs started before the time of --since".into());
            let why = format_list(early.into_iter().chain(lost).chain(archive.notes.iter().rev().cloned()), 3);
            return Err(format!("there are no results to judge{}{why}", if why.is_empty() { "" } else { ": " }));
        }
        match self.options.group_by.iter().find(|&key| archive.runs().all(|run| !run.labels.contains_key(key))) {
            Some(key) => Err(format!("no run has the label {}, which --group-by names", sanitize(key))),
            None => Ok(archive),
        }
    }
}

/// Gives the tables without a host that of the others, if those agree. The log of a job may hold one tool that prints its
/// host and another that does not.
fn fill_in_hosts(tables: &mut [ResultTable]) {
    let stated = tables.iter().filter_map(|table| Some((table.fact(Fact::Host)?, &table.all_hosts)));
    let Ok((host, all_hosts)) = { stated }.all_equal_value() else { return };
    let (host, all_hosts) = (host.to_owned(), all_hosts.clone());
    for table in tables.iter_mut().filter(|table| table.fact(Fact::Host).is_none()) {
        table.facts.insert(Fact::Host, host.clone());
        table.all_hosts.clone_from(&all_hosts);
    }
}

impl Case {
    /// Returns a name such as `bw D D auto (host n1)`. `details` tell it from other results of the case.
    pub(crate) fn name(&self, transport: Option<&str>, details: impl IntoIterator<Item = String>) -> String {
        let position = (self.position > 0).then(|| format!("table {}", self.position + 1));
        let details = [self.group.clone()].into_iter().chain(position).chain(details);
        let details = details.filter(|detail| !detail.is_empty()).join(", ");
        let words = [
            Some(self.subject.without_initiator().to_string()),
            (self.buffers != UNKNOWN).then(|| self.buffers.clone()),
            transport.map(Into::into),
            (!details.is_empty()).then(|| format!("({details})")),
        ];
        words.into_iter().flatten().join(" ")
    }
}
