//! Finds the runs that are many times slower than the other repeats of their series.
//!
//! Logs that name no hosts are grouped as repeats, so such a run may come from a bad pair of nodes. The median would
//! hide it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ferrybench_record::{Metric, text};
use itertools::Itertools;

use crate::series::{ResultSeries, median};
use crate::table::{DataPoint, Fact, ResultTable};

/// An outlier is at least this many times slower than the median of the repeats.
const MIN_SLOWDOWN: f64 = 2.5;
/// An outlier is slow at this many consecutive sizes or more, because one interrupt can slow a single size by any
/// factor.
const MIN_CONSECUTIVE_SIZES: usize = 3;
/// If a run's hosts are unknown, it is an outlier at fewer sizes too, provided that it is this many times slower there
/// or is slow at all of its sizes.
const MIN_SLOWDOWN_AT_FEW_SIZES: f64 = 8.0;

/// A range of consecutive sizes at which one run is many times slower than the other repeats.
pub(crate) struct Outlier<'a> {
    /// The position of the run among the repeats, counted from 1.
    number: usize,
    pub(crate) table: &'a ResultTable,
    pub(crate) points: &'a [DataPoint],
    slowdown: f64,
}

impl<'a> ResultSeries<'a> {
    /// Returns the size ranges at which a repeat is many times slower than the others.
    pub(crate) fn outliers(&self) -> Vec<Outlier<'a>> {
        let metric = &self.subject.metric;
        // The parts of a nonblocking call's time trade off against each other, and differ widely between good runs.
        let is_part = [Metric::INIT, Metric::TEST, Metric::WAIT, Metric::OVERLAP].contains(metric);
        if self.tables.len() < 2 || is_part {
            return Vec::new();
        }
        // With an even number of repeats the faster middle value is used, so that one of two runs can be an outlier.
        let typical = |&size: &usize| {
            let values = self.valid_samples(size).into_iter().map(|sample| sample.point.value);
            let best_first =
                values.sorted_by(|a, b| (metric.cost_sign() * a).total_cmp(&(metric.cost_sign() * b))).collect_vec();
            Some((size, best_first[best_first.len().checked_sub(1)? / 2]))
        };
        let typical: BTreeMap<_, _> = self.rows.keys().filter_map(typical).collect();
        let mut outliers = Vec::new();
        for (number, &table) in (1..).zip(&self.tables) {
            // Each value is moved to the fast end of its rounding interval, so that rounding cannot create an outlier.
            let rounding = -metric.cost_sign() * table.resolution() / 2.0;
            let slowdown = |point: &DataPoint| {
                metric.slowdown(*typical.get(&point.size).filter(|_| !point.failed())?, point.value + rounding)
            };
            let is_slow = |point: &DataPoint| slowdown(point).is_some_and(|times| times >= MIN_SLOWDOWN);
            let bands = table.points.chunk_by(|first, second| is_slow(first) && is_slow(second));
            for points in bands.filter(|band| is_slow(&band[0])) {
                let slowdown = median(points.iter().filter_map(slowdown)).unwrap_or(MIN_SLOWDOWN);
                let is_unmistakable = points.len() == table.points.len() || slowdown >= MIN_SLOWDOWN_AT_FEW_SIZES;
                if points.len() >= MIN_CONSECUTIVE_SIZES || (table.fact(Fact::Host).is_none() && is_unmistakable) {
                    outliers.push(Outlier { number, table, points, slowdown });
                }
            }
        }
        outliers
    }
}

impl Outlier<'_> {
    pub(crate) fn sizes(&self) -> RangeInclusive<usize> {
        self.points[0].size..=self.points[self.points.len() - 1].size
    }

    /// Returns the name of the run, such as `run 3, in c.log`.
    pub(crate) fn run_name(&self) -> String {
        format!("run {}, in {}", self.number, self.table.source)
    }

    /// Returns a sentence that names the run, its slowdown and the sizes.
    pub(crate) fn description(&self) -> String {
        let (run, sizes) = (self.run_name(), text::format_size_range(*self.sizes().start(), *self.sizes().end()));
        format!("{run}, is {:.1} times slower than the other repeats at {sizes}", self.slowdown)
    }
}
