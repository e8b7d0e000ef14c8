//! Writes a report as one self-contained HTML file, from the template `report.html`.

use std::io::{self, Write};

use askama::Template;
use itertools::Itertools;
use strum::IntoEnumIterator;

use super::chart::{Chart, Curve};
use super::hunts::HuntView;
use super::matrices::MatrixView;
use super::{Input, MAX_CURVES, Partners, Report, ratios, style, verdict};
use crate::benchmark::Benchmark;
use crate::compare::Comparison;
use crate::expect;
use crate::explain::{Explanation, Finding, Verdict};
use crate::headroom::Headroom;
use crate::series::Series;
use crate::sheet::Sheet;
use crate::summary;
use crate::table::{Fact, Table};
use crate::text::{self, count, list};

/// The data that the template renders.
#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    subject: String,
    version: &'static str,
    /// The overall verdict, followed by those on validation, stress tests and matrices. Each has its CSS class.
    verification: Vec<(String, &'static str)>,
    problems: Vec<String>,
    hunts: Vec<HuntView>,
    matrices: Vec<MatrixView>,
    above: Vec<&'a Sheet>,
    /// The analyses of the curves that have findings.
    explained: Vec<&'a Explanation>,
    headroom: Vec<Headroom>,
    comparisons: Vec<(String, Result<Comparison, String>)>,
    sections: Vec<(Benchmark, Vec<Figure>)>,
    below: Vec<Sheet>,
    notes: Vec<&'a String>,
}

/// One chart on the page, with its legend and a table of its values.
struct Figure {
    title: String,
    /// The chart as SVG. The template inserts it unescaped, because plotters has already escaped the text in it.
    svg: String,
    /// Each curve, preceded by the SVG of its legend symbol.
    legend: Vec<(String, Curve)>,
    key: String,
    numbers: Sheet,
    remarks: Vec<String>,
}

impl Report<'_> {
    /// Writes the report as a self-contained HTML page.
    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        let labelled = self.labelled().collect_vec();
        let subjects = labelled.iter().map(|(_, series)| series.subject()).sorted().dedup();
        let (partners, mut sections) = (self.partners(), Vec::new());
        for (kind, subjects) in &subjects.chunk_by(|&(kind, _)| kind) {
            sections.push((kind, subjects.map(|subject| self.figures(subject, &partners)).flatten_ok().try_collect()?));
        }
        let compare = |input: &Input| {
            Some((
                input.name.clone(),
                Comparison::of(Some(self.baseline.as_ref()?.results), input.results, self.threshold, false),
            ))
        };
        let (headlines, tables) = (summary::headlines(&labelled), || self.inputs.iter().flat_map(Input::tables));
        let facts = [Fact::Gpu, Fact::Host].map(|fact| list(tables().filter_map(|table| table.fact(fact)), 2));
        let skips = self.inputs.iter().flat_map(|input| input.results.skips());
        let missing = self.inputs.iter().flat_map(|input| input.results.missing_runs()).map(|run| run.to_string());
        let outliers = labelled.iter().flat_map(|(_, series)| {
            series.outliers().into_iter().map(|outlier| format!("{}: {}", series.name(), outlier.description()))
        });
        let comparisons = self.inputs.iter().filter_map(compare).collect_vec();
        let expectations = expect::sheet(&self.expectations);
        let hunts =
            self.inputs.iter().flat_map(|input| input.results.hunts.iter().map(|hunt| HuntView::of(hunt, &input.name)));
        let hunts = hunts.collect_vec();
        let matrices = self
            .inputs
            .iter()
            .flat_map(|input| input.results.matrices.iter().map(|matrix| MatrixView::of(matrix, &input.name)));
        let matrices = matrices.collect_vec();
        let verdicts = hunts.iter().map(|hunt| &hunt.verdict).chain(matrices.iter().map(|matrix| &matrix.verdict));
        let of_rows = (!labelled.is_empty()).then(|| verification(tables()));
        let explanations: Vec<_> = self
            .inputs
            .iter()
            .map(|input| Explanation::of_all(input.results))
            .flatten_ok()
            .try_collect()
            .map_err(io::Error::other)?;
        let shares = explanations
            .iter()
            .filter_map(|curve| Some([curve.name.clone(), curve.share.clone()?, curve.origin.clone()]));
        let shares = Sheet::of("Share of the link's ceiling", ["result", "reached", "from"], shares);
        let overall = verdict::of(self, &comparisons, verdicts.clone().map(|(_, class)| *class));
        let page = Page {
            subject: match facts {
                [gpu, host] if !gpu.is_empty() => format!("{gpu} on {host}"),
                [_, host] if !host.is_empty() => format!("Host {host}"),
                _ => list(self.inputs.iter().map(|input| &input.name), 3),
            },
            version: env!("CARGO_PKG_VERSION"),
            verification: [overall].into_iter().chain(of_rows).chain(verdicts.cloned()).collect(),
            problems: labelled
                .iter()
                .filter(|(_, series)| series.failed() || !series.is_result())
                .flat_map(|(_, series)| series.problems())
                .chain(missing.unique().take(MAX_CURVES))
                .chain(labelled.iter().flat_map(|(_, series)| series.describe_short_runs()).take(MAX_CURVES))
                .chain(outliers.take(MAX_CURVES))
                .chain(hunts.iter().flat_map(|hunt| hunt.disclaimers.clone()).unique())
                .chain(matrices.iter().filter_map(|matrix| matrix.disclaimer.clone()))
                .collect(),
            hunts,
            matrices,
            explained: explanations.iter().filter(|curve| curve.verdict == Verdict::Found).take(MAX_CURVES).collect(),
            headroom: self.inputs.iter().map(|input| Headroom::of(&input.series)).collect(),
            above: headlines.iter().chain(&expectations).chain(&shares).collect(),
            comparisons,
            sections,
            below: skips.chain(self.inputs.iter().chain(&self.baseline).filter_map(Input::machine)).collect(),
            notes: self.inputs.iter().chain(&self.baseline).flat_map(|input| &input.results.notes).collect(),
        };
        writeln!(out, "{page}")
    }

    /// Returns the charts of one benchmark and buffer pair. The curves are split over as many charts as they need, and
    /// each chart is followed by a chart of the ratios to the baseline, if there are any.
    fn figures(&self, (kind, buffers): (Benchmark, &str), partners: &[Partners]) -> io::Result<Vec<Figure>> {
        let wanted = |series: &Series| series.subject() == (kind, buffers);
        let labels = self.labelled().map(|(label, _)| label).unique().collect_vec();
        let ratios = ratios(partners, wanted);
        let mut figures = Vec::new();
        for curves in self.curves(wanted).chunks(style::COUNT) {
            // A label keeps its color in all charts, provided that there are enough colors for all labels.
            let order = if labels.len() <= style::COUNT {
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
            let styled = |curve: &Curve| Some(Curve { style: style(&curve.label)?, ..curve.clone() });
            let bases =
                partners.iter().filter(|pair| wanted(pair.new)).filter_map(|Partners { label, base, .. }| {
                    Some(Curve {
                        style: style(label)?,
                        is_dashed: true,
                        ..Curve::of(format!("baseline {}", base.variant), base)
                    })
                });
            let shown =
                self.labelled().filter(|(label, series)| wanted(series) && style(label).is_some()).collect_vec();
            let floors = self.floors_of(&shown.iter().map(|&(_, series)| series).collect_vec());
            let bases = bases.unique_by(|curve| curve.label.clone());
            let curves = curves.iter().filter_map(styled).chain(bases).chain(floors).collect_vec();
            let remarks = shown.into_iter().flat_map(|(label, series)| {
                let remarks = series.tables.iter().flat_map(|table| &table.remarks).unique().take(10);
                remarks.map(move |remark| format!("{label}. {remark}"))
            });
            figures.push(Figure::of(&Chart::new(kind, Some(buffers), false, curves), remarks.collect())?);
            let ratios = ratios.iter().filter_map(styled).collect_vec();
            if !ratios.is_empty() {
                figures.push(Figure::of(&Chart::new(kind, Some(buffers), true, ratios), Vec::new())?);
            }
        }
        Ok(figures)
    }
}

impl Input<'_> {
    fn tables(&self) -> impl Iterator<Item = &Table> {
        self.series.iter().flat_map(|series| series.tables.iter().copied())
    }

    fn machine(&self) -> Option<Sheet> {
        let rows = Fact::iter().filter_map(|fact| {
            let stated = self.tables().filter_map(|table| table.fact(fact));
            let values = if fact == Fact::Started {
                stated.min()?.into()
            } else {
                list(stated.map(|value| text::shorten(value, text::LONGEST)), 8)
            };
            (!values.is_empty()).then(|| [fact.label(), values])
        });
        Sheet::of(&format!("Machine and settings of {}", self.name), ["what", "value"], rows)
    }
}

impl Figure {
    fn of(chart: &Chart, remarks: Vec<String>) -> io::Result<Self> {
        let sizes = chart.curves.iter().flat_map(|curve| &curve.points).map(|spot| spot.size).sorted().dedup();
        let cell = |curve: &Curve, size| match curve
            .points
            .binary_search_by_key(&size, |spot| spot.size)
            .map(|at| curve.points[at])
        {
            Ok(spot) if spot.failed => "FAILED".into(),
            Ok(spot) => format!("{:.2}", spot.value),
            Err(_) => String::new(),
        };
        let rows = sizes.map(|size| {
            [text::size(size)].into_iter().chain(chart.curves.iter().map(|curve| cell(curve, size))).collect()
        });
        let numbers = Sheet {
            title: chart.kind.map_or("Ratios".into(), |kind| format!("Numbers, in {}", text::scaled(kind, 1.0).1)),
            headings: ["size".into()].into_iter().chain(chart.curves.iter().map(|curve| curve.label.clone())).collect(),
            rows: rows.collect(),
            footnotes: Vec::new(),
        };
        let legend =
            chart.curves.iter().map(|curve| Ok::<_, io::Error>((curve.swatch()?, curve.clone()))).try_collect()?;
        Ok(Self { title: chart.title.clone(), svg: chart.svg()?, legend, key: chart.key(), numbers, remarks })
    }
}

/// Returns a sentence on how many rows passed validation, with its CSS class.
fn verification<'a>(tables: impl Iterator<Item = &'a Table>) -> (String, &'static str) {
    let tally = tables.flat_map(|table| &table.points).counts_by(|point| point.passed);
    let [failed, passed, unchecked] =
        [Some(false), Some(true), None].map(|verdict| tally.get(&verdict).copied().unwrap_or(0));
    let rows = count(failed + passed + unchecked, "row");
    match (failed, passed, unchecked) {
        (1.., ..) => (format!("Verification FAILED: wrong data arrived in {failed} of {rows}."), "bad"),
        (0, 1.., 0) => (format!("Verified: the data was checked in each of {rows}, and none was wrong."), "good"),
        (0, 0, _) => (format!("Not verified: the data was not checked in any of {rows}."), "unsure"),
        _ => (
            format!("Partly verified: the data was right in {passed} of {rows}, and not checked in the rest."),
            "unsure",
        ),
    }
}
