//! Checks the pass criteria of `--expect` against every pair of a matrix.

use super::sentence::Limit;
use super::{Check, Expectations};
use crate::matrix::{Cell, Matrix};
use crate::text::{self, count};

impl Expectations {
    /// Checks each criterion against every pair. For a bandwidth, the slower direction counts.
    pub fn check_matrix(&self, matrix: &Matrix) -> Vec<Check> {
        let check = |(line, limit): &(String, Limit)| {
            let (met, found) = hold(matrix, limit);
            Check { expected: line.clone(), result: count(matrix.cells.len(), "pair"), found, met }
        };
        self.0.iter().map(check).collect()
    }
}

/// Returns whether every pair meets the criterion, and a description of the worst pair.
fn hold(matrix: &Matrix, limit: &Limit) -> (bool, String) {
    let subjects = matrix.subjects();
    if limit.buffers != matrix.buffers
        || !subjects.iter().any(|&(kind, size)| kind == limit.kind && limit.sizes == (size..=size))
    {
        let [latency, bw] = subjects.map(|(kind, size)| format!("{kind} at {}", text::size(size)));
        return (false, format!("no such result: this has {} {latency} and {bw}", matrix.buffers));
    } else if matrix.not_a_result.is_some() || !matrix.complete {
        return (false, if matrix.complete { "no measurement" } else { "a run that broke off" }.into());
    }
    // Gives a pair's margin, which is negative if the pair fails the criterion, and the text that reports it.
    let standing = |cell: &Cell| {
        let Some(figures) = &cell.figures else { return (f64::MIN, "no figure".into()) };
        let (path, value) = (&figures.paths[usize::from(!limit.kind.is_time())], figures.worst(limit.kind));
        let [first, second] = cell.ranks.map(|rank| matrix.ranks.get(rank).and_then(|rank| rank.gpu.as_ref()));
        let shares_gpu = first.zip(second).is_some_and(|(first, second)| first.uuid == second.uuid);
        match &limit.path {
            _ if shares_gpu && !limit.allows_one_gpu => (f64::MIN, "one GPU and no link".into()),
            Some(wanted) if **wanted != **path && *wanted != matrix.transport => (f64::MIN, format!("the path {path}")),
            _ => (limit.margin(value), text::figure(limit.kind, value)),
        }
    };
    let missed = matrix.cells.iter().filter(|cell| standing(cell).0 < 0.0).count();
    let worst = matrix.cells.iter().map(|cell| (standing(cell), cell.ranks)).min_by(|a, b| a.0.0.total_cmp(&b.0.0));
    let Some(((_, found), [first, second])) = worst else { return (false, "no pair".into()) };
    let others = if missed > 1 { format!("; {missed} pairs miss it") } else { String::new() };
    (missed == 0, format!("{found} between ranks {first} and {second}{others}"))
}
