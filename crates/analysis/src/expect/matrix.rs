//! Checks the pass criteria of `--expect` against every pair of ranks in a result of `ferry matrix`.

use ferrybench_record::matrix::{Matrix, MatrixCell};
use ferrybench_record::text::count_noun;
use ferrybench_record::{ExpectationCheck, text};

use super::Expectations;
use super::criterion::Criterion;
use crate::subject::Subject;
use crate::topology::Topology;

impl Expectations {
    /// Checks each criterion against every pair. For a bandwidth, the slower direction counts.
    pub fn check_matrix(&self, matrix: &Matrix) -> Vec<ExpectationCheck> {
        let check = |(line, criterion): &(String, Criterion)| {
            let (met, found) = check_all_pairs(matrix, criterion);
            ExpectationCheck { expected: line.clone(), result: count_noun(matrix.cells.len(), "pair"), found, met }
        };
        self.0.iter().map(check).collect()
    }
}

/// Returns whether every pair meets the criterion, and a description of the worst pair.
fn check_all_pairs(matrix: &Matrix, criterion: &Criterion) -> (bool, String) {
    let (benchmarks, benchmark) = (matrix.benchmarks(), criterion.subject.benchmark);
    let is_named = |&(benchmark, size): &_| {
        criterion.subject.matches(&Subject::pt2pt(benchmark)) && criterion.sizes == (size..=size)
    };
    if criterion.buffers != matrix.buffers || !benchmarks.iter().any(is_named) {
        let [latency, bw] = benchmarks.map(|(benchmark, size)| format!("{benchmark} at {}", text::format_size(size)));
        return (false, format!("no such result: this matrix has {} {latency} and {bw}", matrix.buffers));
    } else if matrix.notes.not_a_result().is_some() || !matrix.complete {
        return (false, if matrix.complete { "not a valid measurement" } else { "an aborted run" }.into());
    }
    // Gives a pair's margin, which is negative if the pair fails the criterion, and the text that reports it.
    let margin_and_text = |cell: &MatrixCell| {
        let Some(values) = &cell.values else { return (f64::MIN, "no result".into()) };
        let (path, value) = (&values.paths[usize::from(!benchmark.is_latency())], values.worst(benchmark));
        let shares_gpu = Topology::from_ranks(cell.ranks.iter().filter_map(|&rank| matrix.ranks.get(rank))).shares_gpu;
        match &criterion.transport {
            _ if shares_gpu && !criterion.allows_one_gpu => (f64::MIN, "a shared GPU".into()),
            Some(wanted) if **wanted != **path && *wanted != matrix.transport => (f64::MIN, format!("the path {path}")),
            _ => {
                let could_meet = |direction| criterion.margin(values.without_cpu_wait(benchmark, direction)) >= 0.0;
                let is_explained = criterion.margin(value) < 0.0 && could_meet(0) && could_meet(1);
                let cause = if is_explained { " (the ranks waited for a CPU)" } else { "" };
                (criterion.margin(value), benchmark.pair_metric().format(value) + cause)
            }
        }
    };
    let missed = matrix.cells.iter().filter(|cell| margin_and_text(cell).0 < 0.0).count();
    let worst =
        matrix.cells.iter().map(|cell| (margin_and_text(cell), cell.ranks)).min_by(|a, b| a.0.0.total_cmp(&b.0.0));
    let Some(((_, found), [first, second])) = worst else { return (false, "no pair".into()) };
    let others = if missed > 1 { format!("; {missed} pairs miss the criterion") } else { String::new() };
    (missed == 0, format!("{found} between ranks {first} and {second}{others}"))
}
