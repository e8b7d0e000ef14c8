//! Collects the inputs of `ferry report` and matches them with the baseline (the results of `--baseline`). A [`Report`]
//! is then written as an HTML page or as a single chart.
//!
//! A *series* holds the repeats of one measurement, and is drawn as one curve. *Raw copies* are the results of `ferry
//! limits`, which are drawn as reference curves.

use std::io::{self, Write};

use ferrybench_analysis::{ResultSeries, ResultSet, matching, series};
use ferrybench_record::text::sanitize;
use ferrybench_record::{ExpectationCheck, Metric};
use itertools::Itertools;

use crate::chart::{ChartCurve, Scale};

pub(crate) const MAX_CURVES: usize = 500;
const MAX_POINTS: usize = 50_000;
const MAX_STRESS_TESTS: usize = 100;
const MAX_MATRICES: usize = 20;
const MAX_NODE_TESTS: usize = 40;

/// The results to show, from one or more inputs, and an optional baseline to compare them with.
pub struct Report<'a> {
    pub(crate) inputs: Vec<Input<'a>>,
    pub(crate) baseline: Option<Input<'a>>,
    /// The `--threshold` in percent for the comparison with the baseline. `None` selects the default rule.
    pub(crate) threshold: Option<f64>,
    /// The scale of the bandwidth axes. With `None`, each chart chooses its own.
    pub(crate) scale: Option<Scale>,
    pub(crate) expectations: Vec<ExpectationCheck>,
    /// Whether several inputs have the same benchmark and buffers, so that curve labels must include the input's name.
    overlaid: bool,
}

/// One file or directory. Repeats within an input form one curve, and different inputs give separate curves.
pub(crate) struct Input<'a> {
    pub(crate) name: String,
    pub(crate) results: &'a ResultSet,
    pub(crate) series: Vec<ResultSeries<'a>>,
    pub(crate) raw_copies: Vec<ResultSeries<'a>>,
}

impl Input<'_> {
    /// Returns whether a series is one of the many in a whole-node test that have too few sizes for a chart.
    pub(crate) fn is_node_figure(&self, series: &ResultSeries) -> bool {
        !self.results.node_tests.is_empty() && series.rows.len() <= 2
    }
}

/// A labeled series and the baseline series that it is compared with.
pub(crate) struct BaselineMatch<'a> {
    pub(crate) label: String,
    pub(crate) base: &'a ResultSeries<'a>,
    pub(crate) new: &'a ResultSeries<'a>,
}

impl<'a> Report<'a> {
    /// Builds a report from named inputs. Fails if they are too large, or if nothing in them matches the baseline.
    pub fn new(inputs: &[(&str, &'a ResultSet)], baseline: Option<&'a ResultSet>) -> Result<Self, String> {
        // If no input has benchmark results, the raw copies are drawn as the main curves.
        let only_raw_copies = inputs.iter().all(|(_, results)| results.tables.is_empty());
        let input = |name: &str, results: &'a ResultSet| {
            let (series, raw_copies) =
                (series::group_repeats(&results.tables)?, series::group_repeats(&results.raw_copies)?);
            let (series, raw_copies) =
                if only_raw_copies && series.is_empty() { (raw_copies, series) } else { (series, raw_copies) };
            Ok::<_, String>(Input { name: sanitize(name), results, series, raw_copies })
        };
        let inputs: Vec<_> = inputs.iter().map(|(name, results)| input(name, results)).try_collect()?;
        let baseline = baseline.map(|results| input("baseline", results)).transpose()?;
        let all = || {
            inputs.iter().chain(&baseline).flat_map(|input| {
                input.series.iter().filter(|series| !input.is_node_figure(series)).chain(&input.raw_copies)
            })
        };
        // The further metrics of a collective add at most three curves to that of its first.
        let all =
            || all().filter(|series| !(series.tables[0].is_further_metric && series.subject.benchmark.is_collective()));
        let all = || all().filter(|series| is_curve(series));
        if all().count() > MAX_CURVES || all().map(|series| series.rows.len()).sum::<usize>() > MAX_POINTS {
            return Err(format!(
                "more than a report's limit of {MAX_CURVES} curves or {MAX_POINTS} points; repeats form one curve \
                 if they are in one file or directory, and their buffers are known"
            ));
        }
        if inputs.iter().map(|input| input.results.stress_tests.len()).sum::<usize>() > MAX_STRESS_TESTS {
            return Err(format!("more than a report's limit of {MAX_STRESS_TESTS} stress tests"));
        }
        if inputs.iter().map(|input| input.results.matrices.len()).sum::<usize>() > MAX_MATRICES {
            return Err(format!("more than a report's limit of {MAX_MATRICES} matrices"));
        }
        if inputs.iter().map(|input| input.results.node_tests.len()).sum::<usize>() > MAX_NODE_TESTS {
            return Err(format!("more than a report's limit of {MAX_NODE_TESTS} whole-node tests"));
        }
        let sides = [inputs.iter().collect_vec(), baseline.iter().collect()];
        if baseline.is_some() && sides.iter().any(|side| side.iter().all(|input| input.series.is_empty())) {
            let why = "--baseline compares benchmark curves, and a stress test, a matrix or a raw copy result has none";
            return Err(why.into());
        }
        let charted =
            inputs.iter().flat_map(|input| input.series.iter().map(ResultSeries::subject_and_buffers).dedup());
        let overlaid = !{ charted }.all_unique();
        let expectations =
            ferrybench_analysis::expect::merge_records(inputs.iter().flat_map(|input| &input.results.expectations));
        let report = Self { inputs, baseline, threshold: None, scale: None, expectations, overlaid };
        if let Some(baseline) = &report.baseline {
            matching::reject_ambiguous_buffers(&baseline.series)?;
            report
                .inputs
                .iter()
                .try_for_each(|input| matching::reject_ambiguous_ranks(&baseline.series, &input.series))?;
            let shares_a_size =
                |pair: &BaselineMatch| pair.new.rows.keys().any(|size| pair.base.rows.contains_key(size));
            if !report.baseline_matches().iter().any(shares_a_size) {
                return Err(matching::no_match_message(&baseline.series, &report.inputs[0].series));
            }
        }
        Ok(report)
    }

    /// Sets the smallest change from the baseline, in percent, that the HTML page reports as a regression.
    pub fn with_threshold(self, threshold: Option<f64>) -> Self {
        Self { threshold, ..self }
    }

    /// Sets the scale of the bandwidth axes.
    pub fn with_scale(self, scale: Option<Scale>) -> Self {
        Self { scale, ..self }
    }

    /// Writes the HTML page for a single input, with a table of the given `--expect` checks.
    pub fn write_html_with_checks(
        name: &str,
        results: &'a ResultSet,
        checks: &[ExpectationCheck],
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let report = Self::new(&[(name, results)], None).map_err(io::Error::other)?;
        Self { expectations: checks.into(), ..report }.write_html(out)
    }

    /// Returns every series, with the label that distinguishes it from others of the same benchmark and buffers.
    pub(crate) fn labeled_series(&self) -> impl Iterator<Item = (String, &ResultSeries<'a>)> {
        self.inputs.iter().flat_map(|input| input.series.iter().map(|series| (self.label(input, series), series)))
    }

    pub(crate) fn label(&self, input: &Input, series: &ResultSeries) -> String {
        match series.variant().as_str() {
            "" => input.name.clone(),
            variant if self.overlaid => format!("{}: {variant}", input.name),
            variant => variant.into(),
        }
    }

    pub(crate) fn curves(&self, wanted: impl Fn(&ResultSeries) -> bool) -> Vec<ChartCurve> {
        let series = self.labeled_series().filter(|(_, series)| wanted(series) && !series.rows.is_empty());
        series.map(|(label, series)| self.curve(label, series)).collect()
    }

    /// Returns the curve of a series. The band of a collective's latency reaches from its fastest to its slowest rank.
    fn curve(&self, label: String, series: &ResultSeries) -> ChartCurve {
        let extremes = [Metric::MIN_LATENCY, Metric::MAX_LATENCY];
        let extremes = extremes.iter().filter(|_| series.subject.metric == Metric::LATENCY);
        extremes
            .filter_map(|metric| self.other_metric(series, metric))
            .fold(ChartCurve::from_series(label, series), ChartCurve::with_band_over)
    }

    /// Returns the series that holds another metric of the runs of `series`.
    pub(crate) fn other_metric(&self, series: &ResultSeries, metric: &Metric) -> Option<&ResultSeries<'a>> {
        let input = self.inputs.iter().find(|input| input.series.iter().any(|own| std::ptr::addr_eq(own, series)))?;
        input.series.iter().find(|other| other.subject.metric == *metric && other.is_of_same_runs(series))
    }

    /// Returns each series that has a match in the baseline, together with that match.
    pub(crate) fn baseline_matches(&self) -> Vec<BaselineMatch<'_>> {
        let base = self.baseline.as_ref().map_or(&[][..], |baseline| &baseline.series);
        let mut matches = Vec::new();
        for input in &self.inputs {
            for pairing in matching::match_series(base, &input.series) {
                if let [Some(base), Some(new)] = pairing.sides {
                    matches.push(BaselineMatch { label: self.label(input, new), base, new });
                }
            }
        }
        matches
    }
}

/// Returns whether a series can have a chart of its own. The cell of another tool's matrix cannot, and neither can a
/// further metric of perftest or `ucx_perftest`.
pub(crate) fn is_curve(series: &ResultSeries) -> bool {
    let benchmark = series.subject.benchmark;
    !(benchmark.is_matrix_cell() || (benchmark.is_other_tools_curve() && series.tables[0].is_further_metric))
}

pub(crate) fn ratio_curves(matches: &[BaselineMatch], wanted: impl Fn(&ResultSeries) -> bool) -> Vec<ChartCurve> {
    let matches = matches.iter().filter(|pair| wanted(pair.new));
    let curves = matches.map(|pair| ChartCurve::ratio(pair.label.clone(), pair.base, pair.new));
    curves.filter(|curve| !curve.points.is_empty()).collect()
}
