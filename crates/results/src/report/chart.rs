//! The data of a chart: its curves, their points and their error bands. The `draw` module renders it.

use itertools::Itertools;

use crate::benchmark::Benchmark;
use crate::series::{Sample, Series, stretches};
use crate::table::UNKNOWN;

pub(super) struct Chart {
    pub(super) title: String,
    /// The benchmark whose unit the values have, or `None` if the values are speeds relative to the baseline.
    pub(super) kind: Option<Benchmark>,
    pub(super) curves: Vec<Curve>,
}

#[derive(Clone)]
pub(super) struct Curve {
    pub(super) label: String,
    pub(super) buffers: String,
    /// The legend text after the label, which describes the curve's paths and repeats.
    pub(super) about: String,
    /// The index of the curve's color and marker.
    pub(super) style: usize,
    pub(super) is_dashed: bool,
    pub(super) points: Vec<Spot>,
    /// Each size at which the curve switches to another path, with the name of the new path.
    pub(super) turns: Vec<(usize, String)>,
}

#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub(super) size: usize,
    pub(super) value: f64,
    /// The lower and the upper edge of the error band.
    pub(super) band: [f64; 2],
    pub(super) failed: bool,
}

impl Chart {
    pub(super) fn new(kind: Benchmark, buffers: Option<&str>, is_ratio: bool, curves: Vec<Curve>) -> Self {
        let buffers =
            buffers.map(|buffers| if buffers == UNKNOWN { ", buffers unknown".into() } else { format!(", {buffers}") });
        let ratio = if is_ratio { ": speed relative to the baseline" } else { "" };
        Self {
            title: format!("{}{}{ratio}", kind.title(), buffers.unwrap_or_default()),
            kind: (!is_ratio).then_some(kind),
            curves,
        }
    }
}

impl Curve {
    /// Builds the curve of a series' medians. The error band covers the values and the percentiles of all repeats.
    pub(super) fn of(label: String, series: &Series) -> Self {
        let points = series.rows.iter().map(|(&size, samples)| {
            let value = series.median(size).unwrap_or(samples[0].point.value);
            let edges = series.sound(size).into_iter().flat_map(band).chain([value]);
            let band = edges.minmax().into_option().map_or([value; 2], Into::into);
            Spot { size, value, band, failed: series.failed_at(size) }
        });
        Self::new(label, series, points.collect())
    }

    /// Builds the curve of the speed of `new` relative to `base`. Values above 1 mean that `new` is faster.
    pub(super) fn ratio(label: String, base: &Series, new: &Series) -> Self {
        let points = new.rows.keys().filter_map(|&size| {
            let before = base.median(size)?;
            let speed = |value| Some(1.0 / new.kind.slowdown(before, value)?);
            let value = speed(new.median(size)?)?;
            let repeats = new.sound(size).into_iter().filter_map(|sample| speed(sample.point.value));
            Some(Spot { size, value, band: repeats.minmax().into_option()?.into(), failed: new.failed_at(size) })
        });
        Self::new(label, new, points.collect())
    }

    fn new(label: String, series: &Series, points: Vec<Spot>) -> Self {
        let paths = series.rows.keys().filter_map(|&size| Some((size, series.path(size, 0)?))).collect_vec();
        let turns = paths
            .iter()
            .tuple_windows()
            .filter(|(before, after)| before.1 != after.1)
            .map(|(_, after)| after.clone())
            .collect_vec();
        let route = match paths.first() {
            Some(_) if !turns.is_empty() => {
                Some(stretches(&paths).take(4).map(|(sizes, path)| format!("{path} at {sizes}")).join(", "))
            }
            Some((_, path)) if !series.variant.starts_with(path.as_str()) => Some(format!("over {path}")),
            _ => None,
        };
        let runs = (series.tables.len() > 1).then(|| format!("{} runs", series.tables.len()));
        let about = route.into_iter().chain(series.shares_gpu().then(|| "on one GPU".into())).chain(runs).join("; ");
        Self { label, buffers: series.buffers.into(), about, style: 0, is_dashed: false, points, turns }
    }
}

/// Returns the values that the error band must cover for one sample: its value, and its 10th and 90th percentiles if
/// they are known, or else the percentiles that were printed.
fn band(sample: Sample) -> Vec<f64> {
    let percentiles = sample.point.detail.as_ref().map(|detail| match detail.deciles {
        Some(deciles) => deciles.into(),
        None => detail.percentiles.iter().map(|&(_, value)| value).collect_vec(),
    });
    percentiles.into_iter().flatten().chain([sample.point.value]).collect()
}
