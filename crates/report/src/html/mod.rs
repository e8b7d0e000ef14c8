//! Writes a report as one self-contained HTML file, from the template `report.html`.
//!
//! The page has a section for each benchmark, in which each series (the repeats of one
//! measurement) is a curve. A [`Fact`] is an item of a result's metadata, such as the host.

mod matrix;
mod node;
mod sections;
mod stress;
mod topology;
mod verdict;

use std::io::{self, Write};

use askama::Template;
use ferrybench_analysis::compare::{Comparison, OverallVerdict};
use ferrybench_analysis::explain::{CurveFinding, CurveVerdict, Explanation};
use ferrybench_analysis::{Fact, ResultTable, RunProblems};
use ferrybench_record::text::{self, format_list};
use ferrybench_record::{Benchmark, BenchmarkFamily};
use itertools::Itertools;
use strum::IntoEnumIterator;

use self::matrix::MatrixView;
use self::node::NodeView;
use self::sections::Section;
use self::stress::StressView;
pub(crate) use self::verdict::css_class;
use crate::report::{Input, MAX_CURVES, Report};
use crate::tables::expectations::checks_table;
use crate::tables::{MpiEfficiency, NodeVerdict, summary};
use crate::text_table::TextTable;

/// The maximum number of runs that are listed for one kind of problem.
const MAX_LISTED_RUNS: usize = 500;

/// The data that the template renders.
#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    /// What the page is about: the GPU and host, or else the names of the inputs.
    subject: String,
    version: &'static str,
    /// The overall verdict, followed by those on validation, stress tests and matrices. Each is given as a sentence and
    /// as a value.
    verdicts: Vec<(String, OverallVerdict)>,
    problems: Vec<String>,
    has_faulty_node: bool,
    nodes: Vec<NodeView>,
    /// The runs behind the figures of the nodes.
    node_runs: Option<TextTable>,
    stress_tests: Vec<StressView>,
    matrices: Vec<MatrixView>,
    summary_tables: Vec<&'a TextTable>,
    /// The analyses, as in `ferry explain`, of the curves that have anomalies.
    explained: Vec<&'a Explanation>,
    mpi_efficiency: Vec<MpiEfficiency>,
    comparisons: Vec<(String, Result<Comparison, String>)>,
    sections: Vec<Section>,
    /// Whether any result is of a pt2pt benchmark, a collective or a one-sided benchmark, in that order. The footer
    /// explains each kind only if the page has it.
    has_kind: [bool; 3],
    detail_tables: Vec<TextTable>,
    notes: Vec<&'a String>,
}

impl Report<'_> {
    /// Writes the report as a self-contained HTML page.
    pub fn write_html(&self, out: &mut dyn Write) -> io::Result<()> {
        let (mut labeled, mut node_runs) = (Vec::new(), Vec::new());
        for (input, series) in self.inputs.iter().flat_map(|input| input.series.iter().map(move |each| (input, each))) {
            let list = if input.is_node_figure(series) { &mut node_runs } else { &mut labeled };
            list.push((self.label(input, series), series));
        }
        let sections = self.sections(&labeled)?;
        let (mut comparisons, mut explanations) = (Vec::new(), Vec::new());
        let (mut stress_tests, mut matrices) = (Vec::new(), Vec::new());
        for input @ Input { name, results, .. } in &self.inputs {
            if let Some(baseline) = &self.baseline {
                let comparison = Comparison::new(Some(baseline.results), results, self.threshold, false);
                comparisons.push((name.clone(), comparison));
            }
            if results.node_tests.is_empty() || !input.series.iter().all(|series| input.is_node_figure(series)) {
                explanations.extend(Explanation::analyze_all(results).map_err(io::Error::other)?);
            }
            stress_tests.extend(results.stress_tests.iter().map(|stress_test| StressView::new(stress_test, name)));
            matrices.extend(results.matrices.iter().map(|matrix| MatrixView::new(matrix, name)));
        }
        let (results, tables) =
            (self.inputs.iter().map(|input| input.results), || self.inputs.iter().flat_map(Input::tables));
        let run_problems = RunProblems::find(results.clone(), self.inputs.iter().flat_map(|input| &input.series));

        let others = stress_tests.iter().map(|view| &view.verdict).chain(matrices.iter().map(|view| &view.verdict));
        let levels = others.clone().map(|(_, level)| *level).collect_vec();
        let node_tests = results.clone().flat_map(|results| results.node_tests.iter().cloned()).collect_vec();
        let of_nodes = (!node_tests.is_empty()).then(|| NodeVerdict::new(&node_tests));
        let overall = verdict::overall_verdict(self, &run_problems, &comparisons, &levels);
        let of_rows = (labeled.len() + node_runs.len() > 0)
            .then(|| verdict::validation_summary(tables().filter(|table| !table.is_further_metric)));

        let RunProblems { invalid: mut problems, missing, truncated, outliers } = run_problems;
        for runs in [missing, truncated, outliers] {
            problems.extend(runs.into_iter().take(MAX_LISTED_RUNS));
        }
        problems.extend(stress_tests.iter().flat_map(|view| view.not_a_result_lines.clone()).unique());
        problems.extend(matrices.iter().filter_map(|view| view.not_a_result_line.clone()));

        let shares =
            explanations.iter().filter_map(|each| Some([&each.name, each.line_rate_reached.as_ref()?, &each.origin]));
        let shares = TextTable::new("Percentage of the line rate", ["result", "reached", "from"], shares).nonempty();
        let mut summary_tables = summary::headline_tables(&labeled);
        summary_tables.extend(checks_table(&self.expectations).into_iter().chain(shares));
        let machine_tables = self.inputs.iter().chain(&self.baseline).filter_map(Input::machine_table);
        let anomalous = explanations.iter().filter(|curve| curve.verdict == CurveVerdict::Anomalous);
        let facts = [Fact::Gpu, Fact::Host].map(|fact| format_list(tables().filter_map(|table| table.fact(fact)), 2));
        let has = |is_kind: fn(Benchmark) -> bool| labeled.iter().any(|(_, series)| is_kind(series.subject.benchmark));
        let verdicts = [overall].into_iter().chain(of_rows).chain(others.cloned()).collect();
        let page = Page {
            subject: match facts {
                _ if of_nodes.is_some() => {
                    format!("Whole-node test of {}", format_list(node_tests.iter().map(|test| &test.inventory.host), 3))
                }
                [gpu, host] if !gpu.is_empty() => format!("{gpu} on {host}"),
                [_, host] if !host.is_empty() => format!("Host {host}"),
                _ => format_list(self.inputs.iter().map(|input| &input.name), 3),
            },
            version: env!("CARGO_PKG_VERSION"),
            has_faulty_node: of_nodes.as_ref().is_some_and(|nodes| nodes.overall == OverallVerdict::Fail),
            verdicts: verdict::with_node_verdict(verdicts, of_nodes, self),
            problems,
            nodes: node_tests.iter().map(NodeView::new).collect(),
            node_runs: node::runs_table(&node_runs),
            stress_tests,
            matrices,
            explained: anomalous.take(MAX_CURVES).collect(),
            mpi_efficiency: self.inputs.iter().map(|input| MpiEfficiency::new(&input.series)).collect(),
            summary_tables: summary_tables.iter().collect(),
            comparisons,
            sections,
            has_kind: [
                has(Benchmark::is_pt2pt),
                has(|benchmark| benchmark.is_collective()),
                has(|benchmark| benchmark.family() == BenchmarkFamily::OneSided),
            ],
            detail_tables: results.flat_map(summary::skip_tables).chain(machine_tables).collect(),
            notes: self.inputs.iter().chain(&self.baseline).flat_map(|input| &input.results.notes).collect(),
        };
        writeln!(out, "{page}")
    }
}

impl Input<'_> {
    fn tables(&self) -> impl Iterator<Item = &ResultTable> {
        self.series.iter().flat_map(|series| series.tables.iter().copied())
    }

    fn machine_table(&self) -> Option<TextTable> {
        let rows = Fact::iter().filter_map(|fact| {
            let stated = self.tables().filter_map(|table| table.fact(fact));
            let values = match fact {
                Fact::Started => stated.min()?.into(),
                _ => format_list(stated.map(|value| text::truncate(value, text::MAX_TEXT_CHARS)), 8),
            };
            (!values.is_empty()).then(|| [fact.label(), values])
        });
        let labels = self.tables().flat_map(|table| table.labels.iter()).into_group_map().into_iter().sorted();
        let labels = labels.map(|(key, values)| [format!("label {key}"), format_list(values, 8)]);
        let commands = || self.tables().filter_map(|table| table.command.as_deref());
        let jobs = commands().filter_map(|command| command.job.as_ref());
        let origin = [
            ["command".into(), format_list(commands().map(|command| &command.line), 2)],
            ["job".into(), format_list(jobs.map(|job| format!("{} {}", job.scheduler, job.id)), 8)],
        ];
        let rows = labels.chain(rows).chain(origin.into_iter().filter(|[_, values]| !values.is_empty()));
        TextTable::new(format!("Machine and settings of {}", self.name), ["what", "value"], rows).nonempty()
    }
}
