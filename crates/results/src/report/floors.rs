//! Selects the raw copy curves that a chart draws as a reference for its benchmark curves.

use itertools::Itertools;

use super::chart::Curve;
use super::{Report, style};
use crate::compare::is_raw_copy_of;
use crate::series::Series;
use crate::table::Fact;

impl Report<'_> {
    /// Returns the raw copy curves from any input that match the shown series, trimmed to the sizes of those series.
    pub(super) fn floors_of(&self, shown: &[&Series]) -> Vec<Curve> {
        let floors = self.inputs.iter().flat_map(|input| input.floors.iter().map(move |floor| (input, floor)));
        let curves = floors.filter_map(|(input, floor)| {
            let served = shown.iter().filter(|series| is_raw_copy_of(floor, series));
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
