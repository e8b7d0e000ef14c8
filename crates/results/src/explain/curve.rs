//! Converts a series into the time per message at each size, and fits a start-up time and a bandwidth to it.

use itertools::Itertools;

use crate::benchmark::Benchmark;
use crate::series::{Series, median};
use crate::text::figure;

/// Up to this size in bytes, transfer time is negligible next to the start-up time on any link.
const SMALL: usize = 256;
/// The largest relative rounding error at which a value is still used as it is.
const ROUNDING: f64 = 0.2;
/// Sizes with fewer timed iterations than this are ignored, because their mean is too noisy.
pub(super) const FEWEST_ITERATIONS: u64 = 10;
/// With at least this many repeats, the median at a single size is trusted without support from adjacent sizes.
const REPEATS: usize = 3;

/// The usable points of a series, and the model that was fitted to them.
pub(super) struct Curve {
    pub(super) kind: Benchmark,
    /// The latency of a 0 B message in microseconds, if it was measured.
    pub(super) empty: Option<f64>,
    /// The usable points by ascending size. The point for 0 B is not among them.
    pub(super) spots: Vec<Spot>,
    /// The fixed time per message in microseconds, if the sizes are small enough to show it.
    pub(super) start_up: Option<f64>,
    /// The large-message bandwidth in MB/s, if the sizes are large enough to show it. `bibw` counts both directions.
    pub(super) bandwidth: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub(super) size: usize,
    /// The time per message in microseconds: the latency, or the time of a window divided by its messages.
    pub(super) time: f64,
    /// The rate in MB/s. `bibw` counts both directions.
    pub(super) rate: f64,
    /// Whether the printed rate had too few digits to use, so that `rate` is only an upper bound.
    pub(super) is_bound: bool,
    /// Whether the point is the median of at least [`TRUSTED_REPEATS`] repeats.
    pub(super) is_repeated: bool,
}

impl Curve {
    pub(super) fn of(series: &Series) -> Self {
        let kind = series.kind;
        // The pairs of mbw_mr usually share one link, so its time per message is the interval between messages of any
        // pair.
        let ways = if kind == Benchmark::Bibw { 2.0 } else { 1.0 };
        let spot = |&size: &usize| {
            let (samples, value) = (series.sound(size), series.median(size)?);
            let slack = samples.iter().map(|sample| sample.slack).fold(0.0, f64::max);
            let is_bound = slack > ROUNDING * value;
            let value = if is_bound { value + slack } else { value };
            let (time, rate) =
                if kind.is_time() { (value, size as f64 / value) } else { (ways * size as f64 / value, value) };
            let mut counts = samples.iter().filter_map(|sample| sample.point.detail.as_ref()?.iterations);
            let is_fit = size > 0 && !(is_bound && kind.is_time()) && counts.all(|count| count >= FEWEST_ITERATIONS);
            is_fit.then_some(Spot { size, time, rate, is_bound, is_repeated: samples.len() >= REPEATS })
        };
        let mut spots = series.rows.keys().filter_map(spot).collect_vec();
        // The rates of the smallest sizes are often lost to rounding, and are dropped. If all rates are lost, the
        // slowest small size is kept because it gives the strongest bound.
        match spots.iter().position(|spot| !spot.is_bound) {
            Some(first) => _ = spots.drain(..first),
            None => {
                spots = Vec::from_iter(
                    spots.into_iter().filter(|spot| spot.size <= SMALL).max_by(|a, b| a.time.total_cmp(&b.time)),
                )
            }
        }
        let start_up = start_up(&spots);
        let bandwidth = bandwidth(kind, &spots, start_up);
        Self { kind, empty: series.median(0).filter(|&time| kind.is_time() && time > 0.0), spots, start_up, bandwidth }
    }

    pub(super) fn fastest(&self) -> Option<Spot> {
        self.spots.iter().copied().max_by(|a, b| a.rate.total_cmp(&b.rate))
    }

    /// Returns the prefix "over " if the start-up time is only a lower bound, and otherwise an empty string.
    pub(super) fn over(&self) -> &'static str {
        if self.spots.first().is_some_and(|spot| spot.is_bound) { "over " } else { "" }
    }

    pub(super) fn describe_fit(&self) -> String {
        let each = if self.kind.is_time() { "a message" } else { "for each message of a window" };
        let start_up = self.start_up.map(|start_up| format!("start-up {}{} {each}", self.over(), time(start_up)));
        let empty = self.empty.map(|empty| format!(" ({} with no data)", time(empty)));
        format!(
            "{}{}; {}",
            start_up.as_deref().unwrap_or("no size is small enough to show a start-up cost"),
            empty.unwrap_or_default(),
            self.bandwidth.map_or("no size is large enough to show a bandwidth".into(), |mb_s| format!(
                "bandwidth {}",
                rate(mb_s)
            )),
        )
    }
}

/// Estimates the start-up time as the lower median of the times of up to four small sizes. A curve without small sizes
/// gives an estimate only if it starts flat.
fn start_up(spots: &[Spot]) -> Option<f64> {
    let small = spots.iter().take(4).filter(|spot| spot.size <= SMALL).map(|spot| spot.time);
    let small = small.sorted_by(f64::total_cmp).collect_vec();
    small.get(small.len().saturating_sub(1) / 2).copied().or(match spots {
        [first, second, ..] if second.size / 2 >= first.size && second.time < 1.25 * first.time => Some(first.time),
        _ => None,
    })
}

/// Estimates the bandwidth from those of the three largest sizes that take at least twice the start-up time. A window
/// overlaps the start-up with other messages, so a bandwidth benchmark's median rate is used directly. A latency is the
/// sum of start-up and transfer time, so there the slope is used.
fn bandwidth(kind: Benchmark, spots: &[Spot], start_up: Option<f64>) -> Option<f64> {
    let floor = start_up.unwrap_or(0.0);
    let large = spots
        .iter()
        .rev()
        .take(3)
        .filter(|spot| spot.size > SMALL && spot.time >= 2.0 * floor && !spot.is_bound)
        .collect_vec();
    if !kind.is_time() {
        return median(large.iter().map(|spot| spot.rate));
    }
    let slope = |(last, first): (&&Spot, &&Spot)| (last.size - first.size) as f64 / (last.time - first.time);
    let slope = large.first().zip(large.last()).map(slope).filter(|slope| slope.is_normal() && *slope > 0.0);
    slope.or_else(|| large.first().map(|spot| spot.size as f64 / (spot.time - floor)))
}

impl Spot {
    /// Formats the point as its benchmark reports it: as a latency or as a bandwidth.
    pub(super) fn figure(self, kind: Benchmark) -> String {
        let under = if self.is_bound { "under " } else { "" };
        format!("{under}{}", figure(kind, if kind.is_time() { self.time } else { self.rate }))
    }
}

pub(super) fn time(microseconds: f64) -> String {
    figure(Benchmark::Latency, microseconds)
}

pub(super) fn rate(mb_s: f64) -> String {
    figure(Benchmark::Bw, mb_s)
}
