//! Finds the runs that are many times slower than the other repeats of their series.
//!
//! Logs that name no hosts are pooled as repeats, so such a run may be that of a bad pair of nodes. A median would hide it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use itertools::Itertools;

use crate::series::{Series, median};
use crate::table::{Fact, Point, Table};
use crate::text;

/// How many times slower than the median of the repeats a run has to be.
const FACTOR: f64 = 2.5;
/// At how many neighbouring sizes, because one interrupt can slow a single size by any factor.
const SIZES: usize = 3;
/// If its hosts are unknown, fewer sizes count too: if the run has no others, or if it is this many times slower.
const FACTOR_AT_FEW_SIZES: f64 = 8.0;

/// Neighbouring sizes at which one run is many times slower than the other repeats.
pub(crate) struct Outlier<'a> {
    /// The run's place among the repeats, from 1.
    number: usize,
    table: &'a Table,
    pub(crate) points: &'a [Point],
    slowdown: f64,
}

impl<'a> Series<'a> {
    pub(crate) fn outliers(&self) -> Vec<Outlier<'a>> {
        if self.tables.len() < 2 {
            return Vec::new();
        }
        // Of two middle figures the faster one is taken, so that one run of two can be an outlier.
        let typical = |&size: &usize| {
            let values =
                self.sound(size).iter().map(|sample| sample.point.value).sorted_by(f64::total_cmp).collect_vec();
            let middle = if self.kind.is_time() { values.len().checked_sub(1)? / 2 } else { values.len() / 2 };
            Some((size, *values.get(middle)?))
        };
        let typical: BTreeMap<_, _> = self.rows.keys().filter_map(typical).collect();
        let mut outliers = Vec::new();
        for (number, &table) in (1..).zip(&self.tables) {
            // The figure is first moved to the fast end of what it was rounded from.
            let rounding = if self.kind.is_time() { -table.step() } else { table.step() } / 2.0;
            let slowdown = |point: &Point| {
                self.kind.slowdown(*typical.get(&point.size).filter(|_| !point.failed())?, point.value + rounding)
            };
            let is_slow = |point: &Point| slowdown(point).is_some_and(|times| times >= FACTOR);
            let bands = table.points.chunk_by(|first, second| is_slow(first) && is_slow(second));
            for points in bands.filter(|band| is_slow(&band[0])) {
                let slowdown = median(points.iter().filter_map(slowdown)).unwrap_or(FACTOR);
                let is_plain = points.len() == table.points.len() || slowdown >= FACTOR_AT_FEW_SIZES;
                if points.len() >= SIZES || (table.fact(Fact::Host).is_none() && is_plain) {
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

    /// Such as `run 3, in c.log`.
    pub(crate) fn run(&self) -> String {
        format!("run {}, in {}", self.number, self.table.source)
    }

    /// A sentence that names the run, the factor and the sizes.
    pub(crate) fn description(&self) -> String {
        let (run, sizes) = (self.run(), text::sizes(*self.sizes().start(), *self.sizes().end()));
        format!("{run}, is {:.1} times slower than the other repeats at {sizes}", self.slowdown)
    }
}
