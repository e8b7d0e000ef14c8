//! Selects the curves for a standalone chart, which `ferry report` writes as an SVG or PNG file.

use ferrybench_analysis::{Fact, ResultSeries, Subject, SubjectFilter};
use ferrybench_record::stress::StressTest;
use ferrybench_record::text::{format_list, format_nonempty_list};
use ferrybench_record::{Benchmark, buffer_pair};
use itertools::Itertools;

use super::{Chart, Scale, style};
use crate::report::{Input, Report, ratio_curves};

/// The value of `--chart`: a benchmark or one of its metrics, and optionally a buffer pair and a transport. It holds
/// one filter for each possible reading of the text, because `X latency` can mean either the latency metric of
/// benchmark X, or the `latency` benchmark over transport X.
#[derive(Clone)]
pub struct ChartSelection(Vec<SeriesFilter>);

#[derive(Clone)]
struct SeriesFilter {
    subject: SubjectFilter,
    buffers: Option<String>,
    transport: Option<String>,
}

/// A chart that is written to a file of its own, with a title and a legend.
pub struct StandaloneChart {
    pub(super) chart: Chart,
    pub(super) scale: Scale,
    pub(super) subtitle: String,
    /// A message for the user about results in the inputs that the chart does not show.
    pub omitted_note: Option<String>,
}

impl Report<'_> {
    /// Builds the chart of the selected results. Without a selection, it takes the first benchmark whose curves fit in
    /// one chart, either for all buffer pairs or else for one. With a baseline, the chart shows ratios to the baseline.
    pub fn standalone_chart(&self, selection: Option<&ChartSelection>) -> Result<StandaloneChart, String> {
        if self.labeled_series().next().is_none() {
            return Err("a stress test or a matrix has no curves to draw; write an HTML report (.html) instead".into());
        }
        let (baseline_matches, all) = (self.baseline_matches(), || self.labeled_series().map(|(_, series)| series));
        let is_selected = |series: &ResultSeries| {
            selection.map_or(!series.subject.is_diagnostic(), |selection| {
                selection.0.iter().any(|filter| filter.matches(series))
            })
        };
        let is_in = |series: &ResultSeries, (subject, buffers): (&Subject, Option<&str>)| {
            is_selected(series) && series.subject == subject && buffers.is_none_or(|buffers| buffers == series.buffers)
        };
        let curves_of = |choice| match self.baseline {
            Some(_) => ratio_curves(&baseline_matches, |series| is_in(series, choice)),
            None => self.curves(|series| is_in(series, choice)),
        };
        let choices = all().map(ResultSeries::subject_and_buffers).sorted().dedup();
        let choices =
            choices.flat_map(|(subject, buffers)| [(subject, None), (subject, selection.is_none().then_some(buffers))]);
        let mut candidates =
            choices.map(|choice| (choice, curves_of(choice))).filter(|(_, curves)| !curves.is_empty()).peekable();
        if candidates.peek().is_none() {
            let everything = all().map(|series| format!("{} {}", series.subject, series.buffers));
            return Err(format!("--chart matches nothing to draw; the results are {}", format_list(everything, 12)));
        }
        let (chosen, mut curves) = candidates.find(|(_, curves)| curves.len() <= style::STYLE_COUNT).ok_or(format!(
            "one chart holds up to {} curves; select fewer with --chart, or write an HTML report",
            style::STYLE_COUNT
        ))?;

        let (shown, hidden): (Vec<_>, Vec<_>) =
            all().filter(|series| is_selected(series)).partition(|series| is_in(series, chosen));
        let buffers = shown.iter().map(|series| series.buffers).all_equal_value().ok();
        curves.iter_mut().enumerate().for_each(|(index, curve)| curve.style = index);
        if buffers.is_none() {
            curves.iter_mut().for_each(|curve| curve.label = format!("{} {}", curve.buffers, curve.label));
        } else if self.baseline.is_none() {
            // Raw copies are drawn only for a single buffer pair, because they all have the same line style.
            curves.extend(self.raw_copy_curves(&shown));
        }
        let facts = [Fact::Gpu, Fact::Cpu, Fact::Program].map(|fact| {
            format_list(shown.iter().flat_map(|series| &series.tables).filter_map(|table| table.fact(fact)), 2)
        });
        let hidden = format_nonempty_list(hidden.iter().map(|series| series.name()), 4);
        let mut omitted =
            Vec::from_iter(hidden.map(|names| format!("the chart leaves out {names}; --chart picks another")));
        for Input { name, results, .. } in &self.inputs {
            let outcome = if results.stress_tests.iter().any(StressTest::has_failed) { " that FAILED" } else { "" };
            let only_in_html = |what: &str| format!("{name} contains {what}, which only an HTML report (.html) shows");
            omitted.extend(results.stress_tests.first().map(|_| only_in_html(&format!("a stress test{outcome}"))));
            omitted.extend(results.matrices.first().map(|_| only_in_html("a matrix")));
            omitted.extend(results.node_tests.first().map(|_| only_in_html("a whole-node test")));
        }
        let omitted_note = (!omitted.is_empty()).then(|| omitted.join("; "));
        let chart = Chart::new(chosen.0, buffers, self.baseline.is_some(), curves);
        let scale = chart.scale(self.scale);
        Ok(StandaloneChart {
            chart,
            scale,
            subtitle: facts.iter().filter(|fact| !fact.is_empty()).join(" · "),
            omitted_note,
        })
    }
}

impl ChartSelection {
    /// Parses a selection such as `bw`, `bw D H`, `latency auto` or `allreduce:busbw op=sum`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let words = text.split(|c: char| c.is_whitespace() || c == ',').filter(|word| !word.is_empty());
        let pt2pt_first = words.clone().sorted_by_key(|word| word.parse::<Benchmark>().is_err());
        let filters =
            [words.collect(), pt2pt_first.collect()].into_iter().filter_map(SeriesFilter::parse).collect_vec();
        let expected = "expected a benchmark, and optionally buffers or a transport, as in \"bw D H\", \
             \"latency auto\", \"allreduce\" or, with a metric, \"allreduce:busbw\"";
        if filters.is_empty() { Err(expected.into()) } else { Ok(Self(filters)) }
    }
}

impl SeriesFilter {
    fn parse(mut words: Vec<&str>) -> Option<Self> {
        let subject = SubjectFilter::extract(&mut words)?;
        let places = words.extract_if(.., |word| buffer_pair::is_buffer_word(word)).join(" ");
        let buffers = if places.is_empty() { None } else { Some(buffer_pair::parse_pair(&places)?) };
        let transport = words.into_iter().at_most_one().ok()?.map(str::to_lowercase);
        let names_two_benchmarks = transport.as_ref().is_some_and(|word| word.parse::<Benchmark>().is_ok());
        (!names_two_benchmarks).then_some(Self { subject, buffers, transport })
    }

    fn matches(&self, series: &ResultSeries) -> bool {
        self.subject.matches(series.subject)
            && self.buffers.iter().all(|buffers| buffers == series.buffers)
            && self.transport.iter().all(|transport| series.fact(Fact::Transport) == Some(transport))
    }
}
