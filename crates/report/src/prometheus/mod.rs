//! Writes results as gauges for the textfile collector of Prometheus's node_exporter. `docs/formats.md` describes them.
//!
//! Prometheus stores a series for each set of labels. A result is therefore exported at few sizes, and what changes from
//! run to run, such as a version or the value of a `--label`, is only on `ferry_info`.

mod cases;
mod exposition;

use std::io::{self, Write};
use std::slice;

use ferrybench_analysis::compare::OverallVerdict;
use ferrybench_analysis::{Fact, LABEL_PREFIX, ResultSeries, ResultSet, ResultTable};
use ferrybench_record::matrix::{Matrix, PairVerdict};
use ferrybench_record::stress::{CellOutcome, StressTest};
use ferrybench_record::text::sanitize;
use ferrybench_record::{BetterDirection, Metric, Unit};
use itertools::Itertools;
use jiff::Timestamp;

use self::cases::{Case, label_value, newest_cases, start_time};
use self::exposition::{Exposition, Gauge, LabelSet};
use crate::tables::NodeVerdict;

const LATENCY: Gauge = Gauge("ferry_latency_seconds", "The time of one message or call.");
const BANDWIDTH: Gauge = Gauge("ferry_bandwidth_bytes_per_second", "The bandwidth, or the busbw of a collective.");
const RATE: Gauge = Gauge("ferry_rate_per_second", "The number of messages or operations per second.");
const SHARE: Gauge = Gauge("ferry_share_ratio", "A result that is a share of a whole.");
const SUCCESS: Gauge = Gauge("ferry_run_success", "1 if the newest runs completed on real devices and found no fault.");
const TIMESTAMP: Gauge = Gauge("ferry_run_timestamp_seconds", "When the newest run started.");
const FAILURES: Gauge = Gauge("ferry_failures", "The number of failures of one kind in the converted files.");
const INFO: Gauge = Gauge("ferry_info", "The versions and the labels of the newest runs on a host.");

const INFO_FACTS: [Fact; 6] = [Fact::Gpu, Fact::Driver, Fact::Kernel, Fact::Mpi, Fact::Nccl, Fact::Program];
/// The kind of failure that says that nothing could be exported.
const UNREADABLE_INPUT: &str = "unreadable_input";

/// The gauges of one file.
pub struct Textfile {
    /// The labels of every series.
    common: LabelSet,
    samples: Exposition,
}

impl Textfile {
    /// Converts `results`. Every series gets `name` as its label `textfile`, so that the files in one directory cannot
    /// repeat each other's series. Without `sizes`, a time is exported at its smallest size and a rate at its largest.
    pub fn new(results: &ResultSet, name: &str, sizes: &[usize]) -> Result<Self, String> {
        let mut file = Self::empty(name);
        let tables = if results.tables.is_empty() { &results.raw_copies } else { &results.tables };
        let cases = newest_cases(tables, &file.common)?;
        cases.iter().for_each(|case| file.add_case(case, sizes));
        file.add_info(tables);
        // A later one replaces an earlier one with the same labels.
        results.matrices.iter().sorted_by_key(|matrix| &matrix.started).for_each(|matrix| file.add_matrix(matrix));
        let stress_tests = results.stress_tests.iter().filter(|test| !test.self_test);
        stress_tests.sorted_by_key(|test| &test.started).for_each(|test| file.add_stress_test(test));
        file.add_node_tests(results, &cases);
        file.add_failures(results);
        Ok(file)
    }

    /// Returns a file that only reports that the input could not be read.
    pub fn for_unreadable_input(name: &str) -> Self {
        let mut file = Self::empty(name);
        file.set_failures(UNREADABLE_INPUT, 1);
        file
    }

    /// Writes the file in the text format of Prometheus.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.samples.write(out)
    }

    fn empty(name: &str) -> Self {
        Self { common: LabelSet::default().with("textfile", sanitize(name)), samples: Exposition::default() }
    }

    fn add_case(&mut self, Case { labels, metrics }: &Case, sizes: &[usize]) {
        let tables = || metrics.iter().flat_map(|series| &series.tables);
        let is_sound = metrics.iter().all(|series| series.is_measurement() && !series.failed())
            && !tables().any(|table| table.has_aborted());
        self.set_outcome(labels, is_sound, tables().filter_map(|table| start_time(table)).max());
        // A run that ended early lacks its largest size, and one with wrong data may be fast for that reason.
        let is_exported =
            |series: &&ResultSeries| !series.subject.is_diagnostic() || series.subject.metric == Metric::BUSBW;
        for series in metrics.iter().filter(|_| is_sound).filter(is_exported) {
            let metric = &series.subject.metric;
            for (size, value) in
                exported_sizes(series, sizes).into_iter().filter_map(|size| Some((size, series.median(size)?)))
            {
                let (gauge, value) = in_base_unit(metric.unit, value);
                self.samples.set(gauge, labels.with("metric", &metric.key).with("size_bytes", size), value);
            }
        }
    }

    /// Adds one series for each host. Each version comes from the newest run that states it, because a run with host
    /// buffers, for example, states no GPU.
    fn add_info(&mut self, tables: &[ResultTable]) {
        for (host, mut tables) in tables.iter().into_group_map_by(|table| label_value(table, Fact::Host)) {
            tables.sort_by_cached_key(|table| start_time(table));
            let mut labels = self.common.with("host", host);
            for fact in INFO_FACTS {
                let newest = tables.iter().rfind(|table| table.fact(fact).is_some());
                labels =
                    labels.with(&fact.to_string(), newest.map(|table| label_value(table, fact)).unwrap_or_default());
            }
            for (key, value) in tables.last().into_iter().flat_map(|table| table.labels.iter()) {
                labels = labels.with(&format!("{LABEL_PREFIX}{key}"), value);
            }
            self.samples.set(INFO, labels, 1.0);
        }
    }

    fn add_matrix(&mut self, matrix: &Matrix) {
        let labels = self.common.with("benchmark", "matrix");
        let labels = labels.with("buffers", sanitize(&matrix.buffers)).with("transport", sanitize(&matrix.transport));
        let is_sound = matrix.complete && !matrix.has_findings() && matrix.notes.not_a_result().is_none();
        self.set_outcome(&labels, is_sound, matrix.started.parse().ok());
    }

    fn add_stress_test(&mut self, test: &StressTest) {
        let is_real = test.cells.iter().all(|cell| cell.notes.not_a_result().is_none());
        let has_finished = test.error.is_none() && test.count_cells(CellOutcome::Aborted) == 0;
        let is_sound = is_real && has_finished && !test.has_failed() && test.count_cells(CellOutcome::Pass) > 0;
        self.set_outcome(&self.common.with("benchmark", "verify"), is_sound, test.started.parse().ok());
    }

    fn add_node_tests(&mut self, results: &ResultSet, cases: &[Case]) {
        let is_real = cases.iter().flat_map(|case| &case.metrics).all(ResultSeries::is_measurement);
        let mut failed = 0;
        for test in &results.node_tests {
            let verdict = NodeVerdict::new(slice::from_ref(test)).overall;
            let labels = self.common.with("benchmark", "whole-node").with("host", &test.inventory.host);
            self.set_outcome(
                &labels,
                verdict == OverallVerdict::Pass && is_real && results.unfinished.is_empty(),
                None,
            );
            failed += usize::from(verdict == OverallVerdict::Fail);
            self.set_failures("faulty_node", failed);
        }
    }

    fn add_failures(&mut self, results: &ResultSet) {
        let runs = results.tables.iter().filter(|table| !table.is_further_metric);
        let corrupt_runs = runs.filter(|table| table.points.iter().any(|point| point.passed == Some(false))).count();
        let corrupt_tests = results.stress_tests.iter().filter(|test| test.has_failed()).count();
        let pairs = |verdict| results.matrices.iter().map(|matrix| matrix.count_pairs(verdict)).sum::<usize>();
        self.set_failures("wrong_data", corrupt_runs + corrupt_tests + pairs(PairVerdict::WrongData));
        self.set_failures("missing_run", results.missing_runs().count() + pairs(PairVerdict::Failed));
        let checks = ferrybench_analysis::expect::merge_records(&results.expectations);
        self.set_failures("missed_criterion", checks.iter().filter(|check| !check.met).count());
        self.set_failures("slow_pair", pairs(PairVerdict::Slow));
        self.set_failures(UNREADABLE_INPUT, 0);
    }

    fn set_outcome(&mut self, labels: &LabelSet, is_sound: bool, started: Option<Timestamp>) {
        self.samples.set(SUCCESS, labels.clone(), is_sound.into());
        if let Some(started) = started {
            self.samples.set(TIMESTAMP, labels.clone(), started.as_second() as f64);
        }
    }

    fn set_failures(&mut self, kind: &str, count: usize) {
        self.samples.set(FAILURES, self.common.with("kind", kind), count as f64);
    }
}

/// Returns the `requested` sizes, or else the size that shows the series best. A barrier has its one row in any case.
fn exported_sizes(series: &ResultSeries, requested: &[usize]) -> Vec<usize> {
    let mut sizes = series.rows.keys().copied();
    match series.subject.metric.better {
        _ if !requested.is_empty() && series.subject.benchmark.has_size() => requested.into(),
        BetterDirection::Lower => vec![sizes.find(|&size| size > 0).unwrap_or(0)],
        BetterDirection::Higher => Vec::from_iter(sizes.next_back()),
    }
}

fn in_base_unit(unit: Unit, value: f64) -> (Gauge, f64) {
    match unit {
        Unit::Microseconds => (LATENCY, value / 1e6),
        Unit::MegabytesPerSecond => (BANDWIDTH, value * 1e6),
        Unit::PerSecond => (RATE, value),
        Unit::Percent => (SHARE, value / 100.0),
    }
}
