//! Everything that was loaded from a set of result files (JSON records, CSV files and logs), including evidence of runs
//! that produced no table.

use std::fmt;
use std::sync::Arc;

use ferrybench_record::text::sanitize;
use ferrybench_record::{Benchmark, ExpectationCheck, text};
use itertools::Itertools;

use crate::subject::Subject;
use crate::table::{Fact, ResultTable};

/// The contents of one or more result files, in the form that comparisons and reports use.
#[derive(Clone, Debug, Default)]
pub struct ResultSet {
    /// One table for each run and metric, in the order of the files.
    pub tables: Vec<ResultTable>,
    /// The cases of suites that produced no run.
    pub skipped: Vec<SkippedCase>,
    /// The files and subdirectories that should hold a run but have no table. They are not all empty: a log may hold
    /// only a crash message.
    pub(crate) missing_run_files: Vec<MissingRun>,
    /// The names of the records whose command ended before it had attempted every run.
    pub unfinished: Vec<Arc<str>>,
    /// The results of `--expect` checks that the records store.
    pub expectations: Vec<ExpectationCheck>,
    /// The results of `ferry verify`.
    pub stress_tests: Vec<ferrybench_record::stress::StressTest>,
    /// The results of `ferry matrix`.
    pub matrices: Vec<ferrybench_record::matrix::Matrix>,
    /// The inventories and verdicts of `ferry suite --whole-node`.
    pub node_tests: Vec<ferrybench_record::node_test::NodeTest>,
    /// The fastest raw copy (a copy mechanism timed without a transport's protocol) at each size, for each benchmark
    /// and buffer pair.
    pub raw_copies: Vec<ResultTable>,
    /// Messages for the user about input that was ignored during loading.
    pub notes: Vec<String>,
}

/// A case of a suite (one combination of benchmark, parameters, buffers and transport) that produced no run.
#[derive(Clone, Debug)]
pub struct SkippedCase {
    pub(crate) host: Option<String>,
    pub benchmark: Benchmark,
    /// The parameters, in the form of [`Subject::params`].
    pub(crate) params: String,
    pub buffers: String,
    pub transport: String,
    /// True if the case ended with an error, and false if the machine does not support it.
    pub aborted: bool,
    pub reason: String,
    /// The reason without the rank or the transport that reported it. It is equal for cases that have the same cause.
    pub cause: String,
}

/// A run that should have produced a table, but produced none or only part of one.
#[derive(Clone, Debug)]
pub struct MissingRun {
    /// The name of the file, or of the suite's case.
    pub(crate) name: String,
    pub(crate) case: Option<Case>,
    pub(crate) reason: String,
}

/// The benchmark, the parameters, the buffer pair and the transport of a run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Case {
    pub(crate) benchmark: Benchmark,
    pub(crate) params: String,
    pub(crate) buffers: String,
    pub(crate) transport: Option<String>,
}

impl ResultSet {
    /// Adds the results of another file.
    pub fn append(&mut self, other: Self) {
        self.tables.extend(other.tables);
        self.skipped.extend(other.skipped);
        self.missing_run_files.extend(other.missing_run_files);
        self.unfinished.extend(other.unfinished);
        self.expectations.extend(other.expectations);
        self.stress_tests.extend(other.stress_tests);
        self.matrices.extend(other.matrices);
        self.node_tests.extend(other.node_tests);
        self.raw_copies.extend(other.raw_copies);
        self.notes.extend(other.notes);
    }

    /// Returns whether there are results that only `ferry report` shows: stress tests, matrices, whole-node tests
    /// or raw copies.
    pub(crate) fn has_report_only_results(&self) -> bool {
        self.stress_tests.len() + self.matrices.len() + self.node_tests.len() + self.raw_copies.len() > 0
    }

    /// Returns the skipped cases with the given buffer pair and host.
    pub(crate) fn skipped_cases(&self, buffers: &str, host: Option<&str>) -> impl Iterator<Item = &SkippedCase> {
        self.skipped.iter().filter(move |case| (&*case.buffers, case.host.as_deref()) == (buffers, host))
    }

    /// Returns the number of runs that should have produced rows but have none, and so have no line in a CSV file.
    pub fn runs_without_rows(&self) -> usize {
        let tables = self.tables.iter().filter(|table| table.points.is_empty() && !table.is_further_metric).count();
        let cases = self.skipped.iter().filter(|case| case.aborted).count();
        let counted = self.csv_missing_run_counts().filter_map(|(_, count)| count.parse().ok());
        counted.fold(self.missing_run_files.len() + tables + cases, usize::saturating_add)
    }

    /// Returns the name of each CSV file whose `missing_runs` column is not 0, with that count.
    fn csv_missing_run_counts(&self) -> impl Iterator<Item = (&str, &str)> {
        let counts = self.tables.iter().filter_map(|table| Some((&*table.source, table.fact(Fact::MissingRuns)?)));
        counts.filter(|&(_, count)| count != "0").unique()
    }

    /// Returns every run that aborted or never started. A run that stopped at a validation failure is not included.
    pub fn missing_runs(&self) -> impl Iterator<Item = MissingRun> {
        let aborted = self.tables.iter().filter(|table| table.has_aborted() && !table.is_further_metric).map(|table| {
            let Subject { benchmark, params, .. } = table.subject.clone();
            let transport = table.fact(Fact::Transport).map(Into::into);
            let run = if table.subject.is_gpu_initiated() { "GPU-initiated run" } else { "run" };
            let end = table.points.last().map(|last| format!("ends after {}", text::format_size(last.size)));
            let cause = table.problems.first().map(|problem| format!(" ({problem})")).unwrap_or_default();
            let reason = format!("a {run} of {benchmark} {}{cause}", end.as_deref().unwrap_or("has no rows"));
            let case = Some(Case { benchmark, params, buffers: table.buffers().into(), transport });
            MissingRun { name: table.source.to_string(), case, reason }
        });
        let never_measured = self.skipped.iter().filter(|case| case.aborted).cloned().map(|case| MissingRun {
            name: format!("{} {} {}", case.benchmark, case.buffers, case.transport),
            case: Some(Case {
                benchmark: case.benchmark,
                params: case.params,
                buffers: case.buffers,
                transport: Some(case.transport),
            }),
            reason: format!("it aborted before its first row: {}", case.reason),
        });
        let unfinished = self.unfinished.iter();
        let unfinished =
            unfinished.map(|file| MissingRun::from_file(file, "the command that wrote it did not finish".into()));
        let counted = self.csv_missing_run_counts().map(|(file, count)| {
            MissingRun::from_file(file, sanitize(&format!("{count} of the runs that it was made from gave no rows")))
        });
        self.missing_run_files.iter().cloned().chain(counted).chain(unfinished).chain(aborted).chain(never_measured)
    }
}

impl MissingRun {
    pub(crate) fn from_file(file: &str, reason: String) -> Self {
        Self { name: sanitize(file), case: None, reason }
    }
}

impl fmt::Display for MissingRun {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.name, self.reason)
    }
}
