//! Which floor a curve is drawn against.

use itertools::Itertools;

use super::chart::Curve;
use super::{Report, style};
use crate::series::Series;
use crate::table::Fact;

/// A floor holds for the curves that agree with it in these, and in benchmark and buffers.
const SHARED: [Fact; 7] = [Fact::Touch, Fact::Host, Fact::Cpu, Fact::Gpu, Fact::Gpus, Fact::Window, Fact::BufferNum];

impl Report<'_> {
    /// The floors of some series, from any input, over the sizes of those series.
    pub(super) fn floors_of(&self, shown: &[&Series]) -> Vec<Curve> {
        let floors = self.inputs.iter().flat_map(|input| input.floors.iter().map(move |floor| (input, floor)));
        let curves = floors.filter_map(|(input, floor)| {
            let served = shown.iter().filter(|series| holds_for(floor, series));
            let (first, last) = served.flat_map(|series| series.rows.keys().copied()).minmax().into_option()?;
            let mut curve = Curve::of(self.label(input, floor), floor);
            curve.points.retain(|spot| (first..=last).contains(&spot.size));
            let cores = floor.fact(Fact::Binding).map(|cores| format!(", on {cores}")).unwrap_or_default();
            let about = format!("the best bare mechanism at each size{cores}");
            Some(Curve { about, style: style::FLOOR, is_dashed: true, turns: Vec::new(), ..curve })
        });
        curves.filter(|curve| !curve.points.is_empty()).collect()
    }
}

fn holds_for(floor: &Series, series: &Series) -> bool {
    // A lone message has one slot, even where it is checked.
    let counts = |fact: &&Fact| **fact != Fact::BufferNum || !floor.kind.is_time();
    (floor.subject(), floor.is_result()) == (series.subject(), series.is_result())
        && SHARED.iter().filter(counts).all(|&fact| floor.fact(fact) == series.fact(fact))
}
