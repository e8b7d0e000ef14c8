//! A series as the time that one message takes, and the line that fits it.

use itertools::Itertools;

use crate::benchmark::Benchmark;
use crate::series::{Series, median};
use crate::text::figure;

/// Up to this size, the bytes themselves take no time worth naming on any link.
const SMALL: usize = 256;
/// The most that rounding may have moved a figure, as a part of it.
const ROUNDING: f64 = 0.2;
/// A mean of fewer iterations is mostly chance.
pub(super) const FEWEST_ITERATIONS: u64 = 10;
/// From so many repeats, the median of one size is no accident.
const REPEATS: usize = 3;

pub(super) struct Curve {
    pub(super) kind: Benchmark,
    /// The microseconds of a message with no data.
    pub(super) empty: Option<f64>,
    /// By ascending size, from 1 B.
    pub(super) spots: Vec<Spot>,
    /// In microseconds.
    pub(super) start_up: Option<f64>,
    /// In MB/s, counted as the benchmark counts.
    pub(super) bandwidth: Option<f64>,
}

#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub(super) size: usize,
    /// In microseconds: a latency, or one message's part of its window.
    pub(super) time: f64,
    /// In MB/s, counted as the benchmark counts.
    pub(super) rate: f64,
    /// Whether the rate was rounded to nothing, and is known only to be below this.
    pub(super) is_bound: bool,
    pub(super) is_repeated: bool,
}

impl Curve {
    pub(super) fn of(series: &Series) -> Self {
        let kind = series.kind;
        // The pairs of mbw_mr share one link as a rule, so there it is the time from one message of any pair to the next.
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
        // The rates of the smallest sizes are often lost to rounding. Where all are, the slowest says the most.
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

    /// What goes before the start-up, if that is only a bound.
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

/// The lower median of the times of the four smallest sizes. A curve that starts later shows it only if it starts flat.
fn start_up(spots: &[Spot]) -> Option<f64> {
    let small = spots.iter().take(4).filter(|spot| spot.size <= SMALL).map(|spot| spot.time);
    let small = small.sorted_by(f64::total_cmp).collect_vec();
    small.get(small.len().saturating_sub(1) / 2).copied().or(match spots {
        [first, second, ..] if second.size / 2 >= first.size && second.time < 1.25 * first.time => Some(first.time),
        _ => None,
    })
}

/// From the three largest sizes that take twice the start-up or more. A window hides the start-up behind other
/// messages, so its rate stands as it is. A latency adds the two, so there it is the slope.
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
    /// Its figure, as the benchmark gives it.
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
