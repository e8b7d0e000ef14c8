//! Converts a series (the repeats of one measurement) into the time per message at each size, and fits a start-up time
//! (the fixed cost per message) and a bandwidth to it.

use ferrybench_record::{Benchmark, Metric, Unit};
use itertools::Itertools;

use crate::series::{ResultSeries, median};

/// Up to this size in bytes, transfer time is negligible next to the start-up time on any link.
const MAX_SMALL_SIZE: usize = 256;
/// The largest relative rounding error at which a value is still used as it is.
const MAX_ROUNDING_ERROR: f64 = 0.2;
/// Sizes with fewer timed iterations than this are ignored, because their mean is too noisy.
pub(super) const MIN_ITERATIONS: u64 = 10;
/// With at least this many repeats, the median at a single size is trusted without support from adjacent sizes.
const TRUSTED_REPEATS: usize = 3;

/// The usable points of a series, and the model that was fitted to them.
pub(super) struct FittedCurve {
    pub(super) benchmark: Benchmark,
    /// Whether the values are times, and not the bandwidths of a window.
    pub(super) is_latency: bool,
    /// The latency of a 0 B message in microseconds, if it was measured.
    pub(super) zero_byte_latency: Option<f64>,
    /// The usable points by ascending size. The point for 0 B is not among them.
    pub(super) points: Vec<CurvePoint>,
    /// The fixed time per message in microseconds, if the sizes are small enough to show it.
    pub(super) start_up: Option<f64>,
    /// The large-message bandwidth in MB/s, if the sizes are large enough to show it. `bibw` counts both directions.
    pub(super) bandwidth: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct CurvePoint {
    pub(super) size: usize,
    /// The time per message in microseconds: the latency, or the time of a window divided by its messages.
    pub(super) time: f64,
    /// The rate in MB/s. `bibw` counts both directions.
    pub(super) rate: f64,
    /// Whether the printed rate had too few digits to use, so that `rate` is only an upper bound.
    pub(super) is_upper_bound: bool,
    /// Whether the point is the median of at least [`TRUSTED_REPEATS`] repeats.
    pub(super) has_repeats: bool,
}

impl FittedCurve {
    pub(super) fn fit(series: &ResultSeries) -> Self {
        let (benchmark, is_latency) = (series.subject.benchmark, series.subject.metric.unit == Unit::Microseconds);
        // The pairs of mbw_mr usually share one link, so its time per message is the interval between messages of any
        // pair.
        let directions = if benchmark.name().ends_with("bibw") { 2.0 } else { 1.0 };
        let point = |&size: &usize| {
            let (samples, value) = (series.valid_samples(size), series.median(size)?);
            let rounding_error = samples.iter().map(|sample| sample.rounding_error).fold(0.0, f64::max);
            let is_upper_bound = rounding_error > MAX_ROUNDING_ERROR * value;
            let value = if is_upper_bound { value + rounding_error } else { value };
            let time = if is_latency { value } else { directions * size as f64 / value };
            let rate = if is_latency { size as f64 / value } else { value };
            let mut counts = samples.iter().filter_map(|sample| sample.point.detail.as_ref()?.iterations);
            let is_usable = size > 0 && !(is_upper_bound && is_latency) && counts.all(|count| count >= MIN_ITERATIONS);
            let has_repeats = samples.len() >= TRUSTED_REPEATS;
            is_usable.then_some(CurvePoint { size, time, rate, is_upper_bound, has_repeats })
        };
        let points = series.rows.keys().filter_map(point).collect_vec();
        // The rates of the smallest sizes are often printed with too few digits, as in `0.00`, and those points are
        // dropped. If that is true of all sizes, the slowest small one is kept, because it gives the strongest bound on
        // the start-up time.
        let points = match points.iter().position(|point| !point.is_upper_bound) {
            Some(first) => points[first..].to_vec(),
            None => {
                let small = points.into_iter().filter(|point| point.size <= MAX_SMALL_SIZE);
                Vec::from_iter(small.max_by(|a, b| a.time.total_cmp(&b.time)))
            }
        };
        let start_up = start_up(&points);
        let bandwidth = bandwidth(is_latency, &points, start_up);
        let zero_byte_latency = series.median(0).filter(|&time| is_latency && time > 0.0);
        Self { benchmark, is_latency, zero_byte_latency, points, start_up, bandwidth }
    }

    pub(super) fn fastest(&self) -> Option<CurvePoint> {
        self.points.iter().copied().max_by(|a, b| a.rate.total_cmp(&b.rate))
    }

    /// Returns whether the start-up time is only a lower bound, because the printed rate had too few digits.
    pub(super) fn is_start_up_lower_bound(&self) -> bool {
        self.points.first().is_some_and(|point| point.is_upper_bound)
    }

    pub(super) fn describe_fit(&self) -> String {
        let each = if self.is_latency { "per message" } else { "per message of a window" };
        let over = if self.is_start_up_lower_bound() { "over " } else { "" };
        let start_up = self.start_up.map(|start_up| format!("start-up {over}{} {each}", time(start_up)));
        let start_up = start_up.as_deref().unwrap_or("no size is small enough to show a start-up cost");
        let no_data = self.zero_byte_latency.map(|us| format!(" ({} with no data)", time(us))).unwrap_or_default();
        match self.bandwidth {
            Some(mb_s) => format!("{start_up}{no_data}; bandwidth {}", rate(mb_s)),
            None => format!("{start_up}{no_data}; no size is large enough to show a bandwidth"),
        }
    }
}

/// Estimates the start-up time as the lower median of the times of up to four small sizes. A curve without small sizes
/// gives an estimate only if it starts flat.
fn start_up(points: &[CurvePoint]) -> Option<f64> {
    let small = points.iter().take(4).filter(|point| point.size <= MAX_SMALL_SIZE).map(|point| point.time);
    let small = small.sorted_by(f64::total_cmp).collect_vec();
    small.get(small.len().saturating_sub(1) / 2).copied().or(match points {
        [first, second, ..] if second.size / 2 >= first.size && second.time < 1.25 * first.time => Some(first.time),
        _ => None,
    })
}

/// Estimates the bandwidth from the three largest sizes, leaving out any that takes less than twice the start-up time.
/// A window overlaps the start-up with other messages, so a bandwidth benchmark's median rate is used directly. A
/// latency is the sum of start-up and transfer time, so for it the slope of size against time is used.
fn bandwidth(is_latency: bool, points: &[CurvePoint], start_up: Option<f64>) -> Option<f64> {
    let start_up_time = start_up.unwrap_or(0.0);
    let large = points.iter().rev().take(3).filter(|point| point.size > MAX_SMALL_SIZE && !point.is_upper_bound);
    let large = large.filter(|point| point.time >= 2.0 * start_up_time).collect_vec();
    if !is_latency {
        return median(large.iter().map(|point| point.rate));
    }
    let slope =
        |(last, first): (&&CurvePoint, &&CurvePoint)| (last.size - first.size) as f64 / (last.time - first.time);
    let slope = large.first().zip(large.last()).map(slope).filter(|slope| slope.is_normal() && *slope > 0.0);
    slope.or_else(|| large.first().map(|point| point.size as f64 / (point.time - start_up_time)))
}

impl CurvePoint {
    /// Formats the point as its benchmark reports it: as a latency or as a bandwidth.
    pub(super) fn format_result(self, is_latency: bool) -> String {
        let under = if self.is_upper_bound { "under " } else { "" };
        format!("{under}{}", if is_latency { time(self.time) } else { rate(self.rate) })
    }
}

pub(super) fn time(microseconds: f64) -> String {
    Metric::LATENCY.format(microseconds)
}

pub(super) fn rate(mb_s: f64) -> String {
    Metric::BANDWIDTH.format(mb_s)
}
