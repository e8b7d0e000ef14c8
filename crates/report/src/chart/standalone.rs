//! Selects the curves for a standalone chart, which `ferry report` writes as an SVG or PNG file.

use ferrybench_analysis::Fact;
use ferrybench_analysis::series::ResultSeries;
use ferrybench_record::stress::StressTest;
use ferrybench_record::text::format_list;
use ferrybench_record::{Benchmark, buffer_pair};
use itertools::Itertools;

use super::{Chart, style};
use crate::report::{Report, ratio_curves};

/// The value of `--chart`: a benchmark, and optionally a buffer pair and a transport.
#[derive(Clone)]
pub struct ChartSelection {
    benchmark: Benchmark,
    buffers: Option<String>,
    transport: Option<String>,
}

/// A chart that is written to a file of its own, with a title and a legend.
pub struct StandaloneChart {
    pub(super) chart: Chart,
    pub(super) subtitle: String,
    /// A message for the user about results in the inputs that the chart does not show.
    pub omitted_note: Option<String>,
}

impl Report<'_> {
    /// Builds the chart of the selected results. Without a selection, it takes the first benchmark, or benchmark and
    /// buffer pair, whose curves fit in one chart. With a baseline, the chart shows ratios to the baseline.
    pub fn standalone_chart(&self, selection: Option<&ChartSelection>) -> Result<StandaloneChart, String> {
        if self.labeled_series().next().is_none() {
            return Err("a hunt for corruption has nothing to draw, and a matrix no curve; write a page (.html)".into());
        }
        let baseline_matches = self.baseline_matches();
        let curves = |selection: &ChartSelection| match self.baseline {
            Some(_) => ratio_curves(&baseline_matches, |series| selection.matches(series)),
            None => self.curves(|series| selection.matches(series)),
        };
        let everything = || self.labeled_series().map(|(_, series)| format!("{} {}", series.benchmark, series.buffers));
        let defaults =
            self.labeled_series().map(|(_, series)| series.benchmark_and_buffers()).sorted().dedup().flat_map(
                |(benchmark, buffers)| {
                    [None, Some(buffers.into())].map(|buffers| ChartSelection { benchmark, buffers, transport: None })
                },
            );
        let selections = selection.map_or(defaults.collect_vec(), |selection| vec![selection.clone()]);
        let mut candidates = selections.iter().map(|selection| (selection, curves(selection)));
        let Some((chosen, mut curves)) =
            candidates.find(|(_, curves)| (1..=style::STYLE_COUNT).contains(&curves.len()))
        else {
            return Err(match selections.iter().map(|selection| curves(selection).len()).max() {
                Some(0) | None => {
                    format!("--chart matches nothing to draw; the results are {}", format_list(everything(), 12))
                }
                Some(_) => {
                    format!(
                        "one chart holds up to {} curves; narrow it with --chart, or write a page",
                        style::STYLE_COUNT
                    )
                }
            });
        };

        let (shown, hidden): (Vec<_>, Vec<_>) =
            self.labeled_series().map(|(_, series)| series).partition(|series| chosen.matches(series));
        let buffers = shown.iter().map(|series| series.buffers).all_equal_value().ok();
        curves.iter_mut().enumerate().for_each(|(index, curve)| curve.style = index);
        // Raw copies are drawn only for a single buffer pair, because they all have the same line style.
        curves
            .extend(buffers.filter(|_| self.baseline.is_none()).into_iter().flat_map(|_| self.raw_copy_curves(&shown)));
        curves
            .iter_mut()
            .filter(|_| buffers.is_none())
            .for_each(|curve| curve.label = format!("{} {}", curve.buffers, curve.label));
        let facts = [Fact::Gpu, Fact::Cpu, Fact::Program].map(|fact| {
            format_list(shown.iter().flat_map(|series| &series.tables).filter_map(|table| table.fact(fact)), 2)
        });
        let omitted_note = (selection.is_none() && !hidden.is_empty()).then(|| {
            format!(
                "the chart leaves out {}; --chart picks another",
                format_list(hidden.iter().map(|series| series.name()), 4)
            )
        });
        let stress_tests = self.inputs.iter().filter(|input| !input.results.stress_tests.is_empty()).map(|input| {
            let outcome =
                if input.results.stress_tests.iter().any(StressTest::has_failed) { " that FAILED" } else { "" };
            format!("{} holds a hunt for corruption{outcome}, which only a page (.html) shows", input.name)
        });
        let matrices = self.inputs.iter().filter(|input| !input.results.matrices.is_empty());
        let matrices = matrices.map(|input| format!("{} holds a matrix, which only a page (.html) shows", input.name));
        let omitted_note = omitted_note
            .into_iter()
            .chain(stress_tests)
            .chain(matrices)
            .reduce(|first, second| format!("{first}; {second}"));
        let chart = Chart::new(chosen.benchmark, buffers, self.baseline.is_some(), curves);
        Ok(StandaloneChart { chart, subtitle: facts.iter().filter(|fact| !fact.is_empty()).join(" · "), omitted_note })
    }
}

impl ChartSelection {
    /// Parses a selection such as `bw`, `bw D H` or `latency auto`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut words =
            text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty()).collect_vec();
        let wrong = || {
            "expected a benchmark, and perhaps buffers or a transport, as in \"bw D H\" or \"latency auto\"".to_owned()
        };
        let benchmark = words
            .extract_if(.., |word| word.parse::<Benchmark>().is_ok())
            .exactly_one()
            .ok()
            .and_then(|word| word.parse().ok());
        let places = words
            .extract_if(.., |word| buffer_pair::is_buffer_kind(word) || buffer_pair::parse_pair(word).is_some())
            .join(" ");
        let buffers = (!places.is_empty()).then(|| buffer_pair::parse_pair(&places).ok_or_else(wrong)).transpose()?;
        let transport = words.into_iter().at_most_one().map_err(|_| wrong())?.map(str::to_lowercase);
        Ok(Self { benchmark: benchmark.ok_or_else(wrong)?, buffers, transport })
    }

    fn matches(&self, series: &ResultSeries) -> bool {
        series.benchmark == self.benchmark
            && self.buffers.iter().all(|buffers| buffers == series.buffers)
            && self.transport.iter().all(|transport| series.fact(Fact::Transport) == Some(transport))
    }
}
