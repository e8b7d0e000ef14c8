//! Collects the columns of a collective's printed table that follow its first value, and makes a table of each.

use ferrybench_record::Metric;
use ferrybench_record::benchmark::is_valid_value;

use super::syntax::{ColumnKind, PrintedRow};
use crate::table::{DataPoint, ResultTable};

/// For each further metric in the order of the columns, its sizes in ascending order with their values.
#[derive(Default)]
pub(super) struct FurtherMetrics(Vec<(&'static Metric, Vec<(usize, f64)>)>);

impl FurtherMetrics {
    /// Adds the values of a row that the table has accepted. It replaces those of rows that it has displaced.
    pub(super) fn add(&mut self, columns: &[ColumnKind], row: &PrintedRow) {
        // If a cell is missing, it is not known which, so the others cannot be assigned to their columns.
        for (column, cell) in columns.iter().zip(&row.cells).filter(|_| row.cells.len() >= columns.len()) {
            let value = cell.parse().ok().filter(|&value| is_valid_value(value));
            let (&ColumnKind::Further(metric), Some(value)) = (column, value) else { continue };
            let index = self.0.iter().position(|(other, _)| *other == metric).unwrap_or_else(|| {
                self.0.push((metric, Vec::new()));
                self.0.len() - 1
            });
            let values = &mut self.0[index].1;
            values.truncate(values.partition_point(|&(size, _)| size < row.size));
            values.push((row.size, value));
        }
    }

    /// Returns a table for each metric, with the facts, the status and the validation results of the `first`.
    pub(super) fn into_tables(self, first: &ResultTable) -> impl Iterator<Item = ResultTable> {
        let is_further = |metric: &Metric| first.subject.benchmark.is_collective() && *metric != first.subject.metric;
        self.0.into_iter().filter(move |(metric, _)| is_further(metric)).map(|(metric, values)| {
            first.further_metric(metric, |point: &DataPoint| {
                let printed = values.binary_search_by_key(&point.size, |&(size, _)| size).map(|at| values[at].1);
                // A size can fail validation without a row.
                printed.ok().or(point.failed().then_some(0.0))
            })
        })
    }
}
