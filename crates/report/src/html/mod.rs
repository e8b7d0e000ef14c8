//! Writes a report as one self-contained HTML file, from the template `report.html`.

mod matrix;
mod stress;
mod verdict;

use std::io::{self, Write};

use askama::Template;
use ferrybench_analysis::compare::{Comparison, OverallVerdict};
use ferrybench_analysis::explain::{CurveFinding, CurveVerdict, Explanation};
use ferrybench_analysis::series::ResultSeries;
use ferrybench_analysis::{Fact, ResultTable, RunProblems, Subject};
use ferrybench_record::text::{self, count_noun, format_list};
use itertools::Itertools;
use strum::IntoEnumIterator;

use self::matrix::MatrixView;
use self::stress::StressView;
use crate::chart::{Chart, ChartCurve, style};
use crate::report::{BaselineMatch, Input, MAX_CURVES, Report, ratio_curves};
use crate::tables::{MpiEfficiency, summary};
use crate::text_table::{Cell, TextTable};

/// The maximum number of runs that are listed for one kind of problem.
const MAX_LISTED_RUNS: usize = 500;

/// The data that the template renders.
#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    subject: String,
    version: &'static str,
    /// The overall verdict, followed by those on validation, stress tests and matrices. Each has its sentence.
    verdicts: Vec<(String, OverallVerdict)>,
    problems: Vec<String>,
    stress_tests: Vec<StressView>,
    matrices: Vec<MatrixView>,
    summary_tables: Vec<&'a TextTable>,
    /// The analyses of the curves that have findings.
    explained: Vec<&'a Explanation>,
    mpi_efficiency: Vec<MpiEfficiency>,
    comparisons: Vec<(String, Result<Comparison, String>)>,
    sections: Vec<(&'a Subject, Vec<ChartView>)>,
    detail_tables: Vec<TextTable>,
    notes: Vec<&'a String>,
}

/// One chart on the page, with its legend and a table of its values.
struct ChartView {
    title: String,
    /// The chart as SVG. The template inserts it unescaped, because plotters has already escaped the text in it.
    svg: String,
    /// Each curve, preceded by the SVG of its legend symbol.
    legend: Vec<(String, ChartCurve)>,
    key: String,
    numbers: TextTable,
    remarks: Vec<String>,
}

impl Report<'_> {
    /// Writes the report as a self-contained HTML page.
    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        let labeled = self.labeled_series().collect_vec();
        let charted = labeled.iter().map(|(_, series)| series.subject_and_buffers()).sorted().dedup();
        let (matches, mut sections) = (self.baseline_matches(), Vec::new());
        for (subject, charted) in &charted.chunk_by(|&(subject, _)| subject) {
            sections.push((subject, charted.map(|each| self.chart_views(each, &matches)).flatten_ok().try_collect()?));
        }
        let compare = |input: &Input| {
            Some((
                input.name.clone(),
                Comparison::new(Some(self.baseline.as_ref()?.results), input.results, self.threshold, false),
            ))
        };
        let (headlines, tables) = (summary::headline_table(&labeled), || self.inputs.iter().flat_map(Input::tables));
        let facts = [Fact::Gpu, Fact::Host].map(|fact| format_list(tables().filter_map(|table| table.fact(fact)), 2));
        let skips = self.inputs.iter().flat_map(|input| summary::skip_tables(input.results));
        let problems = RunProblems::find(
            self.inputs.iter().map(|input| input.results),
            self.inputs.iter().flat_map(|input| &input.series),
        );
        let comparisons = self.inputs.iter().filter_map(compare).collect_vec();
        let expectations = crate::tables::expectations::checks_table(&self.expectations);
        let stress_tests = self.inputs.iter().flat_map(|input| {
            input.results.stress_tests.iter().map(|stress_test| StressView::new(stress_test, &input.name))
        });
        let stress_tests = stress_tests.collect_vec();
        let matrices = self
            .inputs
            .iter()
            .flat_map(|input| input.results.matrices.iter().map(|matrix| MatrixView::new(matrix, &input.name)));
        let matrices = matrices.collect_vec();
        let verdicts = stress_tests
            .iter()
            .map(|stress_test| &stress_test.verdict)
            .chain(matrices.iter().map(|matrix| &matrix.verdict));
        let of_rows = (!labeled.is_empty()).then(|| validation_summary(tables()));
        let explanations: Vec<_> = self
            .inputs
            .iter()
            .map(|input| Explanation::analyze_all(input.results))
            .flatten_ok()
            .try_collect()
            .map_err(io::Error::other)?;
        let shares = explanations
            .iter()
            .filter_map(|curve| Some([curve.name.clone(), curve.line_rate_reached.clone()?, curve.origin.clone()]));
        let shares = TextTable::new("Share of the link's ceiling", ["result", "reached", "from"], shares).nonempty();
        let overall = verdict::overall_verdict(
            self,
            &problems,
            &comparisons,
            &verdicts.clone().map(|(_, verdict)| *verdict).collect_vec(),
        );
        let page = Page {
            subject: match facts {
                [gpu, host] if !gpu.is_empty() => format!("{gpu} on {host}"),
                [_, host] if !host.is_empty() => format!("Host {host}"),
                _ => format_list(self.inputs.iter().map(|input| &input.name), 3),
            },
            version: env!("CARGO_PKG_VERSION"),
            verdicts: [overall].into_iter().chain(of_rows).chain(verdicts.cloned()).collect(),
            problems: problems
                .invalid
                .into_iter()
                .chain(
                    [problems.missing, problems.truncated, problems.outliers]
                        .into_iter()
                        .flat_map(|runs| runs.into_iter().take(MAX_LISTED_RUNS)),
                )
                .chain(stress_tests.iter().flat_map(|stress_test| stress_test.not_a_result_lines.clone()).unique())
                .chain(matrices.iter().filter_map(|matrix| matrix.not_a_result_line.clone()))
                .collect(),
            stress_tests,
            matrices,
            explained: explanations
                .iter()
                .filter(|curve| curve.verdict == CurveVerdict::Anomalous)
                .take(MAX_CURVES)
                .collect(),
            mpi_efficiency: self.inputs.iter().map(|input| MpiEfficiency::new(&input.series)).collect(),
            summary_tables: headlines.iter().chain(&expectations).chain(&shares).collect(),
            comparisons,
            sections,
            detail_tables: skips
                .chain(self.inputs.iter().chain(&self.baseline).filter_map(Input::machine_table))
                .collect(),
            notes: self.inputs.iter().chain(&self.baseline).flat_map(|input| &input.results.notes).collect(),
        };
        writeln!(out, "{page}")
    }

    /// Returns the charts of one subject and buffer pair. The curves are split over as many charts as they need, and
    /// each chart is followed by a chart of the ratios to the baseline, if there are any.
    fn chart_views(
        &self,
        (subject, buffers): (&Subject, &str),
        matches: &[BaselineMatch],
    ) -> io::Result<Vec<ChartView>> {
        let wanted = |series: &ResultSeries| series.subject_and_buffers() == (subject, buffers);
        let labels = self.labeled_series().map(|(label, _)| label).unique().collect_vec();
        let ratios = ratio_curves(matches, wanted);
        let mut views = Vec::new();
        for curves in self.curves(wanted).chunks(style::STYLE_COUNT) {
            // A label keeps its color in all charts, provided that there are enough colors for all labels.
            let order = if labels.len() <= style::STYLE_COUNT {
                labels.iter().collect_vec()
            } else {
                curves.iter().map(|curve| &curve.label).collect()
            };
            let style = |label: &String| {
                order
                    .iter()
                    .position(|other| *other == label)
                    .filter(|_| curves.iter().any(|curve| curve.label == *label))
            };
            let styled = |curve: &ChartCurve| Some(ChartCurve { style: style(&curve.label)?, ..curve.clone() });
            let bases =
                matches.iter().filter(|pair| wanted(pair.new)).filter_map(|BaselineMatch { label, base, .. }| {
                    Some(ChartCurve {
                        style: style(label)?,
                        is_dashed: true,
                        ..ChartCurve::from_series(format!("baseline {}", base.variant()), base)
                    })
                });
            let shown =
                self.labeled_series().filter(|(label, series)| wanted(series) && style(label).is_some()).collect_vec();
            let raw_copies = self.raw_copy_curves(&shown.iter().map(|&(_, series)| series).collect_vec());
            let bases = bases.unique_by(|curve| curve.label.clone());
            let curves = curves.iter().filter_map(styled).chain(bases).chain(raw_copies).collect_vec();
            let remarks = shown.into_iter().flat_map(|(label, series)| {
                let remarks = series.tables.iter().flat_map(|table| &table.notes).unique().take(10);
                remarks.map(move |remark| format!("{label}. {remark}"))
            });
            views.push(ChartView::new(&Chart::new(subject, Some(buffers), false, curves), remarks.collect())?);
            let ratios = ratios.iter().filter_map(styled).collect_vec();
            if !ratios.is_empty() {
                views.push(ChartView::new(&Chart::new(subject, Some(buffers), true, ratios), Vec::new())?);
            }
        }
        Ok(views)
    }
}

impl Input<'_> {
    fn tables(&self) -> impl Iterator<Item = &ResultTable> {
        self.series.iter().flat_map(|series| series.tables.iter().copied())
    }

    fn machine_table(&self) -> Option<TextTable> {
        let rows = Fact::iter().filter_map(|fact| {
            let stated = self.tables().filter_map(|table| table.fact(fact));
            let values = if fact == Fact::Started {
                stated.min()?.into()
            } else {
                format_list(stated.map(|value| text::truncate(value, text::MAX_TEXT_CHARS)), 8)
            };
            (!values.is_empty()).then(|| [fact.label(), values])
        });
        TextTable::new(&format!("Machine and settings of {}", self.name), ["what", "value"], rows).nonempty()
    }
}

impl ChartView {
    fn new(chart: &Chart, remarks: Vec<String>) -> io::Result<Self> {
        let sizes = chart.curves.iter().flat_map(|curve| &curve.points).map(|point| point.size).sorted().dedup();
        let cell = |curve: &ChartCurve, size| match curve.points.binary_search_by_key(&size, |point| point.size) {
            Ok(at) if curve.points[at].failed => Cell::failure("FAILED"),
            Ok(at) => format!("{:.2}", curve.points[at].value).into(),
            Err(_) => "".into(),
        };
        let rows = sizes.map(|size| {
            [text::format_size(size).into()].into_iter().chain(chart.curves.iter().map(move |curve| cell(curve, size)))
        });
        let title =
            chart.metric.as_ref().map_or("Ratios".into(), |metric| format!("Numbers, in {}", metric.scale(1.0).1));
        let numbers =
            TextTable::new(title, ["size"].into_iter().chain(chart.curves.iter().map(|curve| &*curve.label)), rows);
        let legend =
            chart.curves.iter().map(|curve| Ok::<_, io::Error>((curve.swatch()?, curve.clone()))).try_collect()?;
        Ok(Self {
            title: chart.title.clone(),
            svg: chart.render_svg()?,
            legend,
            key: chart.symbol_key(),
            numbers,
            remarks,
        })
    }
}

/// Returns a sentence on how many rows passed validation, with its verdict.
fn validation_summary<'a>(tables: impl Iterator<Item = &'a ResultTable>) -> (String, OverallVerdict) {
    let tally = tables.flat_map(|table| &table.points).counts_by(|point| point.passed);
    let [failed, passed, unchecked] =
        [Some(false), Some(true), None].map(|verdict| tally.get(&verdict).copied().unwrap_or(0));
    let rows = count_noun(failed + passed + unchecked, "row");
    match (failed, passed, unchecked) {
        (1.., ..) => (format!("Verification FAILED: wrong data arrived in {failed} of {rows}."), OverallVerdict::Fail),
        (0, 1.., 0) => {
            (format!("Verified: the data was checked in each of {rows}, and none was wrong."), OverallVerdict::Pass)
        }
        (0, 0, _) => {
            (format!("Not verified: the data was not checked in any of {rows}."), OverallVerdict::Inconclusive)
        }
        _ => (
            format!("Partly verified: the data was right in {passed} of {rows}, and not checked in the rest."),
            OverallVerdict::Inconclusive,
        ),
    }
}
