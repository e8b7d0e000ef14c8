//! What only two curves together show: a link that is slow in the direction that bw does not measure.

use std::collections::HashMap;

use itertools::Itertools;

use super::curve::{Curve, rate};
use crate::benchmark::Benchmark;
use crate::series::Series;
use crate::table::Fact;

/// Below this size, a window's figure is that of posting it, and not of its link.
const LONG: usize = 64 << 10;

type Setup<'a> = (&'a str, Vec<Option<&'a str>>);

/// The curves of bw, by how they were measured.
pub(super) struct OneWay<'a>(HashMap<Setup<'a>, Vec<Curve>>);

fn setup<'a>(series: &Series<'a>) -> Setup<'a> {
    (series.buffers, Fact::IDENTITY.map(|fact| series.fact(fact)).into())
}

impl<'a> OneWay<'a> {
    pub(super) fn of(all: &[Series<'a>]) -> Self {
        let one_way = all.iter().filter(|series| series.kind == Benchmark::Bw && series.is_result());
        Self(one_way.map(|series| (setup(series), Curve::of(series))).into_group_map())
    }

    /// For a curve of bibw that moves less than half of what its one curve of bw does.
    pub(super) fn remark(&self, series: &Series<'a>) -> Option<String> {
        let is_two_way = series.kind == Benchmark::Bibw && series.is_result();
        let [one_way] = &self.0.get(&setup(series)).filter(|_| is_two_way)?[..] else { return None };
        let both = *Curve::of(series).spots.last().filter(|spot| spot.size >= LONG)?;
        let one = one_way.spots.iter().find(|spot| spot.size == both.size && 2.0 * both.rate < spot.rate)?;
        Some(format!(
            "Note: at {} B both ways together move {}, and bw alone {}, so the way from rank 1 to rank 0 may be slow; \
             bw with the ranks swapped would show it",
            both.size,
            rate(both.rate),
            rate(one.rate)
        ))
    }
}
