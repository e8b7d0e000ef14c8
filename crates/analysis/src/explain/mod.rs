//! The analysis behind `ferry explain`. It fits a start-up time (the fixed cost per message) and a bandwidth to each
//! curve, detects anomalies in the curve's shape, and lists their likely causes.

mod algorithms;
mod anomalies;
mod bw_curves;
mod call_causes;
mod calls;
mod causes;
mod disabled_features;
mod finding;
mod fit;
mod nccl;
mod nccl_causes;
mod run_context;

use std::collections::{HashMap, HashSet};
use std::slice;

use ferrybench_record::text::{comment_line, count_noun, format_list, format_nonempty_list};
use ferrybench_record::{Benchmark, BenchmarkFamily, LineRate, Metric, Record, Run};
use itertools::Itertools;

use self::anomalies::{Anomaly, MIN_STEP_FACTOR, SATURATING_SIZE};
use self::bw_curves::BwCurves;
pub use self::finding::CurveFinding;
use self::fit::{CurvePoint, FittedCurve, MIN_ITERATIONS, rate};
use self::nccl::BusbwCheck;
pub use self::nccl::min_busbw_fraction;
use self::run_context::RunContext;
use crate::result_set::ResultSet;
use crate::series::{self, ResultSeries};
use crate::table::{InputFormat, ResultTable, UNKNOWN};

/// A rate in MB/s that any CPU exceeds when it copies from DRAM. Leaving the cache cannot explain a drop below it.
const MIN_DRAM_COPY_MB_S: f64 = 1000.0;
/// The fraction of the line rate at which a link counts as saturated. Protocol overhead may take the rest.
const SATURATED_FRACTION: f64 = 0.75;

/// The analysis of one curve.
pub struct Explanation {
    /// The name of the series, such as `bw D D auto`.
    pub name: String,
    /// The files and tables that the curve comes from.
    pub origin: String,
    /// Whether the curve is healthy, has findings, or could not be analyzed.
    pub verdict: CurveVerdict,
    /// The fitted start-up time and bandwidth as text, or `None` if the curve could not be analyzed.
    fit: Option<String>,
    /// Text that says what fraction of the line rate the curve reached.
    pub line_rate_reached: Option<String>,
    /// The reason why the bandwidth was not compared with a line rate, although the shape was analyzed.
    why_no_line_rate_check: Option<String>,
    /// The anomalies, validation failures and aborted runs that were found.
    pub findings: Vec<CurveFinding>,
    notes: Vec<String>,
}

/// The overall result of analyzing one curve.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum CurveVerdict {
    /// None of the checks that could be made found an anomaly.
    Healthy,
    /// The curve has at least one finding.
    Anomalous,
    /// The curve has only one usable size, which is not enough to analyze.
    TooFewSizes,
    /// The curve has no usable values, or they are not real measurements.
    Unusable,
}

impl Explanation {
    /// Analyzes every curve in `results`. Repeats of a ferrybench run form one curve. Each OSU table is analyzed by
    /// itself, because OSU logs say little about where and how they ran, and two similar tables may be a good and a bad
    /// run.
    pub fn analyze_all(results: &ResultSet) -> Result<Vec<Self>, String> {
        let (mut counts, mut numbers) = (HashMap::<&str, usize>::new(), HashMap::new());
        for table in &results.tables {
            let number = counts.entry(&table.source).or_default();
            *number += usize::from(!table.is_further_metric);
            numbers.insert(std::ptr::from_ref(table), *number);
        }
        let origin = |series: &ResultSeries| match series.tables[..] {
            [table] if counts[&*table.source] == 1 => table.source.to_string(),
            [table] => format!("table {} of {}", numbers[&std::ptr::from_ref(table)], table.source),
            ref all => {
                let files = format_list(all.iter().map(|table| &table.source), 2);
                format!("the median of {} in {files}", count_noun(all.len(), "run"))
            }
        };
        let mut all = Vec::new();
        for pooled in series::group_repeats(&results.tables)? {
            if RunContext(&pooled).is_ferrybench_run() {
                all.push(pooled);
            } else {
                all.extend(pooled.tables.iter().flat_map(|&table| single_table_series(table)));
            }
        }
        let (mut all, others): (Vec<_>, Vec<_>) = all.into_iter().partition(is_explained);
        // One result is enough to say that a matrix or an unnamed collective is not judged.
        let mut mentioned = HashSet::new();
        all.retain(|series| {
            let (benchmark, is_sound) = (series.subject.benchmark, !series.failed() && !series.rows.is_empty());
            let is_never_judged = benchmark.is_matrix_cell() || benchmark.is_unnamed_collective();
            let has_aborted = series.tables.iter().any(|table| table.has_aborted());
            !is_never_judged || !is_sound || has_aborted || mentioned.insert(benchmark)
        });
        let bw_curves = BwCurves::new(&all);
        let explain = |series| {
            let mut explanation = Self { origin: origin(series), ..Self::analyze(series, &bw_curves, &others) };
            explanation.notes.extend(bw_curves.reverse_direction_note(series));
            explanation
        };
        Ok(all.iter().map(explain).collect())
    }

    /// Analyzes one curve. `others` are the series that are not explained themselves, such as a collective's busbw.
    fn analyze(series: &ResultSeries, bw_curves: &BwCurves, others: &[ResultSeries]) -> Self {
        let (context, curve) = (RunContext(series), FittedCurve::fit(series));
        let abort = CurveFinding::from_aborted_run(&context);
        let mut notes = Vec::from_iter(series.problems().filter(|_| abort.is_none()));
        let mut findings = Vec::from_iter(CurveFinding::from_validation_failure(&context).into_iter().chain(abort));
        if series.is_measurement() {
            findings.extend(nccl::warned_findings(&context));
        }
        let is_gpu_initiated = series.subject.is_gpu_initiated();
        if curve.benchmark.family() == BenchmarkFamily::Unknown || is_gpu_initiated {
            // The causes, and the commands that test them, are those of this release's host-initiated benchmarks.
            findings.iter_mut().for_each(|finding| finding.causes.clear());
        }
        let (why_unusable, link) = (why_unusable(series, &curve), series.tables[0].line_rate.as_ref());
        let network_warning = series.tables.iter().find_map(|table| table.network_warning.as_ref());
        if context.is_library_call() && why_unusable.is_none() {
            notes.retain(|note| !findings.iter().any(|finding| note.ends_with(&finding.evidence)));
            notes.extend(network_warning.map(|warning| format!("the log says: {warning}")));
            let is_its_busbw =
                |other: &&ResultSeries| other.subject.metric == Metric::BUSBW && other.is_of_same_runs(series);
            let busbw = series.is_nccl().then(|| nccl::check_busbw(&context, others.iter().find(is_its_busbw)));
            return Self::analyze_call(&context, &curve, busbw.unwrap_or_default(), findings, notes);
        }
        if let Some(warning) = network_warning {
            match CurveFinding::from_network_warning(warning, &curve, &context).filter(|_| why_unusable.is_none()) {
                Some(finding) => findings.push(finding),
                None => notes.push(format!("the curve is faster than TCP, although the log says: {warning}")),
            }
        }
        let (directions, ways) = if curve.benchmark == Benchmark::Bibw { (2.0, " both ways") } else { (1.0, "") };
        let line_rate = link.map(|link| link.mb_s * directions);
        let may_use_network = line_rate.is_none() && context.may_use_network();
        let plateau = anomalies::low_plateau(&curve).filter(|_| may_use_network);
        let shapes = anomalies::detect(&curve, context.window(), line_rate).into_iter();
        let shapes = shapes.chain(plateau).chain(bw_curves.detect_early_completion(series, &curve));
        for anomaly in shapes.filter(|_| why_unusable.is_none()) {
            match anomaly {
                Anomaly::RateDrop { before, after }
                    if after.rate >= MIN_DRAM_COPY_MB_S && context.uses_same_cpu_copy([before.size, after.size]) =>
                {
                    let typical = "with no change of path, which is typical when the buffers exceed a cache";
                    notes.push(format!("the bandwidth drops at {} B {typical}", after.size));
                }
                _ if curve.benchmark.is_other_tools_curve() => {
                    findings.push(CurveFinding::from_anomaly(anomaly, &curve, &context, Vec::new()));
                }
                _ => findings.push(CurveFinding::from_anomaly(
                    anomaly,
                    &curve,
                    &context,
                    causes::likely_causes(anomaly, &curve, &context),
                )),
            }
        }
        // Small messages cannot saturate a link, so the line rate is reported only if the sizes or the rate are high
        // enough.
        let line_rate = line_rate.filter(|line_rate| {
            let saturates =
                |point: &CurvePoint| point.size >= SATURATING_SIZE || point.rate >= SATURATED_FRACTION * line_rate;
            curve.points.iter().any(saturates)
        });
        let verdict = match (findings.is_empty(), &why_unusable) {
            (false, _) => CurveVerdict::Anomalous,
            (true, Some(_)) => CurveVerdict::Unusable,
            (true, None) if curve.points.len() < 2 && line_rate.is_none() => CurveVerdict::TooFewSizes,
            (true, None) => CurveVerdict::Healthy,
        };
        notes.extend(minor_observations(series, &curve, verdict));
        let notes = why_unusable.as_ref().map_or_else(
            || notes.iter().map(|note| format!("Note: {note}")).collect(),
            |why| vec![format!("Not judged: {why}")],
        );
        let fit = why_unusable.is_none().then(|| curve.describe_fit());
        // The line rate applies whichever processor starts the transfers.
        let has_valid_rate = fit.is_some() || (is_gpu_initiated && series.is_measurement());
        let reached = link.zip(line_rate).zip(curve.fastest()).filter(|_| has_valid_rate);
        let line_rate_reached = reached.map(|((link, line_rate), best)| {
            let share = 100.0 * best.rate / line_rate;
            let (most, best, size) = (rate(line_rate), rate(best.rate), best.size);
            format!("{share:.0}% of the {most} that {} carries{ways}, with {best} at {size} B", link.link)
        });
        let is_open = fit.is_some() && line_rate_reached.is_none() && plateau.is_none();
        let why_no_line_rate_check = is_open.then(|| describe_missing_line_rate_check(&curve, link));
        let (name, origin) = (series.name(), String::new());
        Self { name, origin, verdict, fit, line_rate_reached, why_no_line_rate_check, findings, notes }
    }

    /// Analyzes the curve of a collective or a one-sided call, and adds to the `findings` and `notes` about its runs.
    fn analyze_call(
        context: &RunContext,
        curve: &FittedCurve,
        busbw: BusbwCheck,
        mut findings: Vec<CurveFinding>,
        mut notes: Vec<String>,
    ) -> Self {
        let (in_curve, on_steps) = calls::find(curve, context);
        // A slow path or a slow group already explains a low busbw.
        let low_busbw = busbw.finding.filter(|_| nccl::warned_findings(context).is_empty());
        findings.extend(in_curve.into_iter().chain(low_busbw));
        let verdict = match curve.points.len() {
            _ if !findings.is_empty() => CurveVerdict::Anomalous,
            1 if !curve.benchmark.has_one_row() && busbw.reached.is_none() => CurveVerdict::TooFewSizes,
            _ => CurveVerdict::Healthy,
        };
        notes.extend(nccl::path_notes(context.0).chain(on_steps).chain(minor_observations(context.0, curve, verdict)));
        Self {
            name: context.0.name(),
            origin: String::new(),
            verdict,
            fit: Some(calls::describe_fit(curve)),
            line_rate_reached: busbw.reached,
            why_no_line_rate_check: busbw.why_not_judged,
            findings,
            notes: notes.iter().map(|note| format!("Note: {note}")).collect(),
        }
    }

    /// Returns whether the curve's shape is healthy but its bandwidth could not be compared with a line rate.
    pub fn is_healthy_in_shape_only(&self) -> bool {
        self.verdict == CurveVerdict::Healthy && self.why_no_line_rate_check.is_some()
    }

    /// Returns the whole analysis as lines for a terminal.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let fit = self.fit.iter().map(|fit| format!("Fit: {fit}"));
        let unjudged = self.why_no_line_rate_check.iter().map(|why| format!("Not judged: {why}"));
        let below =
            fit.chain(self.finding_lines()).chain(unjudged).chain(self.notes.clone()).map(|line| format!("  {line}"));
        [format!("{}, from {}", self.name, self.origin)].into_iter().chain(below)
    }

    fn finding_lines(&self) -> impl Iterator<Item = String> {
        let reached = self.line_rate_reached.iter().map(|share| format!("Reached: {share}"));
        reached.chain(self.findings.iter().flat_map(CurveFinding::lines))
    }
}

/// Returns the `#` lines that follow a run's table: the fraction of the line rate that it reached, and any findings. A
/// run that failed validation gets none.
pub fn footer_lines(run: &Run) -> Vec<String> {
    let results = ResultSet::from_record(&Record::new(vec![run.clone()]), "");
    let valid = results.tables.iter().flat_map(single_table_series).filter(|series| !series.failed());
    let (explained, others): (Vec<_>, Vec<_>) = valid.partition(is_explained);
    let explanations =
        explained.iter().map(|series| Explanation::analyze(series, &BwCurves::new(&[]), &others)).collect_vec();
    explanations.iter().flat_map(Explanation::finding_lines).map(|line| comment_line(&line)).collect()
}

/// Returns whether a series stands for its runs. The latency of a collective does, unless a run has no rows and so has
/// only the table of its first metric.
fn is_explained(series: &ResultSeries) -> bool {
    let is_rowless_log = |table: &&ResultTable| table.points.is_empty() && table.format == InputFormat::Printed;
    if series.subject.benchmark.is_other_tools_curve() || series.subject.benchmark.is_unnamed_collective() {
        return !series.tables[0].is_further_metric;
    }
    !series.subject.benchmark.is_collective()
        || series.subject.metric == Metric::LATENCY
        || series.tables.iter().all(is_rowless_log)
}

fn single_table_series(table: &ResultTable) -> Vec<ResultSeries<'_>> {
    series::group_repeats(slice::from_ref(table)).unwrap_or_default()
}

/// Returns the reason why a curve cannot be analyzed, if there is one.
fn why_unusable(series: &ResultSeries, curve: &FittedCurve) -> Option<String> {
    if !series.is_measurement() {
        return Some("it is not a valid measurement, because it ran on an emulator or with an injected fault".into());
    }
    if curve.benchmark.is_matrix_cell() {
        return Some("it is a cell of a matrix, and not a curve".into());
    }
    if curve.benchmark.is_unnamed_collective() {
        return Some("the log does not name its collective; specify it with --benchmark".into());
    }
    if curve.benchmark.family() == BenchmarkFamily::Unknown && !curve.benchmark.is_other_tools_curve() {
        return Some(format!("{} is not a benchmark of this release", curve.benchmark));
    }
    if series.subject.is_gpu_initiated() {
        return Some("ferry explain analyzes only host-initiated curves, and this one is GPU-initiated".into());
    }
    if series.rows.is_empty() {
        return Some("it has no rows".into());
    }
    if !curve.benchmark.has_size() {
        return curve.zero_byte_latency.is_none().then(|| "it has no valid row".into());
    }
    let why = format!("no size above 0 B has both enough significant digits and at least {MIN_ITERATIONS} iterations");
    curve.points.is_empty().then_some(why)
}

fn describe_missing_line_rate_check(curve: &FittedCurve, link: Option<&LineRate>) -> String {
    match (link, curve.bandwidth.map(rate)) {
        (Some(LineRate { link, .. }), _) => {
            format!("the percentage of the line rate of {link}, which needs sizes of {SATURATING_SIZE} B or more")
        }
        (_, Some(rate)) => {
            format!("whether {rate} is normal for the link, because the file does not give its line rate")
        }
        _ => "the bandwidth, and whether the start-up cost is normal for the link, which the file does not name".into(),
    }
}

/// Returns observations that are worth printing but are not findings.
fn minor_observations(series: &ResultSeries, curve: &FittedCurve, verdict: CurveVerdict) -> Vec<String> {
    let spikes = anomalies::spikes(&curve.points).filter(|point| !point.has_repeats).map(|point| {
        let result = point.format_result(curve.is_latency);
        format!("only {} B is far slower, at {result}; run it again to see whether that is reproducible", point.size)
    });
    let scatters = |size: &&usize| {
        let values = series.valid_samples(**size).into_iter().map(|sample| sample.point.value);
        values.minmax().into_option().is_some_and(|(least, most)| least > 0.0 && most >= MIN_STEP_FACTOR * least)
    };
    let scattered = format_nonempty_list(series.rows.keys().filter(scatters), 6);
    let others = [
        scattered.map(|sizes| format!("the repeats differ by {MIN_STEP_FACTOR} times or more at {sizes} B")),
        (verdict == CurveVerdict::TooFewSizes).then(|| "a single size is too little to analyze a curve".into()),
        (verdict == CurveVerdict::Anomalous && series.buffers == UNKNOWN)
            .then(|| "the buffers are assumed to be D D; specify others with --buffers".into()),
    ];
    spikes.chain(others.into_iter().flatten()).collect()
}
