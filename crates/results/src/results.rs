//! Everything that was loaded from a set of result files, including evidence of runs that produced no table.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use crate::benchmark::Benchmark;
use crate::expect::Check;
use crate::table::{Fact, Table};
use crate::text::{self, clean};

/// The contents of one or more result files, in the form that comparisons and reports use.
#[derive(Clone, Debug, Default)]
pub struct Results {
    pub(crate) tables: Vec<Table>,
    pub(crate) skipped: Vec<Absence>,
    /// Files in a directory that should contain a run but contain no trace of one.
    pub(crate) empty_files: Vec<MissingRun>,
    /// The names of the records whose command ended before it had attempted every run.
    pub(crate) unfinished: Vec<Arc<str>>,
    /// The results of `--expect` checks that the records store.
    pub(crate) expectations: Vec<Check>,
    pub(crate) hunts: Vec<crate::hunt::Hunt>,
    pub(crate) matrices: Vec<crate::matrix::Matrix>,
    pub(crate) floors: Vec<Table>,
    /// Messages for the user about input that was ignored during loading.
    pub notes: Vec<String>,
}

/// A case of a suite that produced no run.
#[derive(Clone, Debug)]
pub(crate) struct Absence {
    pub(crate) host: Option<String>,
    pub(crate) kind: Benchmark,
    pub(crate) buffers: String,
    pub(crate) transport: String,
    /// True if the case ended with an error, and false if the machine does not support it.
    pub(crate) broke: bool,
    pub(crate) reason: String,
}

/// A run that should have produced a table, but produced none or only part of one.
#[derive(Clone, Debug)]
pub(crate) struct MissingRun {
    /// The name of the file, or of the suite's case.
    pub(crate) name: String,
    /// The benchmark, the buffer pair and the transport, if they are known.
    pub(crate) case: Option<(Benchmark, String, Option<String>)>,
    pub(crate) reason: String,
}

impl Results {
    /// Adds the results of another file.
    pub fn append(&mut self, other: Self) {
        self.tables.extend(other.tables);
        self.skipped.extend(other.skipped);
        self.empty_files.extend(other.empty_files);
        self.unfinished.extend(other.unfinished);
        self.expectations.extend(other.expectations);
        self.hunts.extend(other.hunts);
        self.matrices.extend(other.matrices);
        self.floors.extend(other.floors);
        self.notes.extend(other.notes);
    }

    /// Returns whether there are results that only `ferry report` shows: stress tests, matrices or raw copies.
    pub(crate) fn has_exhibits(&self) -> bool {
        !self.hunts.is_empty() || !self.matrices.is_empty() || !self.floors.is_empty()
    }

    /// Returns the skipped cases with the given benchmark, buffer pair and host.
    pub(crate) fn absences(&self, subject: (Benchmark, &str), host: Option<&str>) -> impl Iterator<Item = &Absence> {
        self.skipped
            .iter()
            .filter(move |case| (case.kind, case.buffers.as_str()) == subject && case.host.as_deref() == host)
    }

    /// Returns the number of runs that should have produced rows but have none, and so have no line in a CSV file.
    pub(crate) fn runs_without_rows(&self) -> usize {
        let tables = self.tables.iter().filter(|table| table.points.is_empty()).count();
        let cases = self.skipped.iter().filter(|case| case.broke).count();
        let counted = self.counted_in_csv().filter_map(|(_, count)| count.parse().ok());
        counted.fold(self.empty_files.len() + tables + cases, usize::saturating_add)
    }

    /// Returns the name of each CSV file whose `missing_runs` column is not 0, with that count.
    fn counted_in_csv(&self) -> impl Iterator<Item = (&str, &str)> {
        let counts = self.tables.iter().filter_map(|table| Some((&*table.source, table.fact(Fact::MissingRuns)?)));
        counts.filter(|&(_, count)| count != "0").unique()
    }

    /// Returns every run that aborted or never started. A run that stopped at a validation failure is not included.
    pub(crate) fn missing_runs(&self) -> impl Iterator<Item = MissingRun> {
        let broken = self.tables.iter().filter(|table| table.has_broken()).map(|table| {
            let end = table.points.last().map(|last| format!("ends after {}", text::size(last.size)));
            let cause = table.problems.first().map(|problem| format!(" ({problem})")).unwrap_or_default();
            MissingRun {
                name: table.source.to_string(),
                case: Some((table.kind, table.buffers().into(), table.fact(Fact::Transport).map(Into::into))),
                reason: format!("a run of {} {}{cause}", table.kind, end.as_deref().unwrap_or("has no rows")),
            }
        });
        let never_measured = self.skipped.iter().filter(|case| case.broke).map(|case| MissingRun {
            name: format!("{} {} {}", case.kind, case.buffers, case.transport),
            case: Some((case.kind, case.buffers.clone(), Some(case.transport.clone()))),
            reason: format!("it broke before its first row: {}", case.reason),
        });
        let unfinished = self.unfinished.iter();
        let unfinished =
            unfinished.map(|file| MissingRun::named(file, "the command that wrote it did not finish".into()));
        let counted = self.counted_in_csv().map(|(file, count)| {
            MissingRun::named(file, clean(&format!("of the runs that it was made from, {count} gave no rows")))
        });
        self.empty_files.iter().cloned().chain(counted).chain(unfinished).chain(broken).chain(never_measured)
    }
}

impl MissingRun {
    pub(crate) fn named(file: &str, reason: String) -> Self {
        Self { name: clean(file), case: None, reason }
    }
}

impl fmt::Display for MissingRun {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.name, self.reason)
    }
}
