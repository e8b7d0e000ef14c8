//! Detects anomalies in the shape of a curve. `docs/methods.md#findings` gives the reason for each threshold.

use itertools::{Itertools, chain};

use super::fit::{CurvePoint, FittedCurve};

/// A latency, in microseconds, that no healthy network reaches.
pub(super) const SLOW_LATENCY_US: f64 = 100.0;
/// A time per message of a window, in microseconds, that no healthy network reaches.
const SLOW_WINDOW_MESSAGE_US: f64 = 50.0;
/// Staging a small message should cost only one copy by the GPU driver. Its latency is an anomaly if it exceeds both of
/// these: a time in microseconds, and a multiple of the 0 B latency.
const SLOW_PAYLOAD_THRESHOLDS: [f64; 2] = [30.0, 20.0];
/// The smallest slowdown that counts as an anomaly. A normal eager to rendezvous switch costs up to a factor of two.
pub(super) const MIN_STEP_FACTOR: f64 = 2.5;
/// In shared memory, a protocol switch adds a handshake that takes less than this many microseconds.
const HANDSHAKE_US: f64 = 5.0;
/// A drop in rate by this factor is more than a handshake can explain.
const STEEP_DROP_FACTOR: f64 = 4.0;
/// A gradual drop in rate by this factor is more than outgrowing the CPU caches can explain.
const GRADUAL_DROP_FACTOR: f64 = 8.0;
/// A single size that takes this many times as long as both adjacent sizes is reported as a spike.
const SPIKE_FACTOR: f64 = 10.0;
/// Time differences below this many microseconds are ignored, because cache-line effects can cause them.
const NEGLIGIBLE_US: f64 = 1.0;
/// Large messages that stay below this fraction of the line rate are an anomaly.
const MIN_LINE_RATE_FRACTION: f64 = 1.0 / 3.0;
/// A rate above this multiple of the line rate cannot be real.
const MAX_LINE_RATE_FRACTION: f64 = 1.05;
/// Messages of at least this many bytes should be able to saturate a link.
pub(super) const SATURATING_SIZE: usize = 1 << 20;
/// A rate in MB/s that any cluster fabric exceeds. Even SDR InfiniBand and 10 Gb/s Ethernet reach 900 or more.
const SLOWEST_FABRIC_MB_S: f64 = 700.0;
/// By this size in bytes, a curve that is slower than [`SLOWEST_FABRIC_MB_S`] has reached its plateau.
const PLATEAU_SIZE: usize = 256 << 10;
/// The maximum number of anomalies of one kind that are reported for a curve.
const MAX_PER_KIND: usize = 3;

/// A shape that a healthy curve does not have. Sizes are in bytes, times in microseconds and rates in MB/s.
#[derive(Clone, Copy)]
pub(super) enum Anomaly {
    /// A large fixed `cost` per message dominates the time of the sizes from `first` to `last`.
    FixedCost { cost: f64, first: usize, last: usize },
    /// The rate drops sharply from one size to a larger one.
    RateDrop { before: CurvePoint, after: CurvePoint },
    /// The sizes from `first` to `last` take longer than the larger size `faster`.
    Inversion { first: CurvePoint, last: CurvePoint, slowest: CurvePoint, faster: CurvePoint },
    /// The largest size reaches only a small fraction of the line rate.
    BelowLineRate { longest: CurvePoint, line_rate: f64 },
    /// No size reaches the rate of the slowest fabric. `rate` is the fitted bandwidth.
    LowPlateau { longest: CurvePoint, rate: f64 },
    /// The latency does not grow with the size, and implies a rate far above `best_bw`, the best rate of `bw`.
    ImplausibleLatency { longest: CurvePoint, best_bw: f64 },
    /// The sizes from `first` to `last` exceed the line rate.
    AboveLineRate { first: usize, last: usize, best: CurvePoint, line_rate: f64 },
}

/// Returns the anomalies of a curve. `window` is the number of messages in a window, and `line_rate` is the highest
/// rate in MB/s that the benchmark could report on its link.
pub(super) fn detect(curve: &FittedCurve, window: f64, line_rate: Option<f64>) -> Vec<Anomaly> {
    let against_link =
        line_rate.and_then(|line_rate| above_line_rate(curve, line_rate).or_else(|| below_line_rate(curve, line_rate)));
    chain!(fixed_cost(curve, window), irregularities(curve), against_link).collect()
}

/// Returns the drops in rate, and the sizes that are slower than larger ones.
pub(super) fn irregularities(curve: &FittedCurve) -> impl Iterator<Item = Anomaly> + use<> {
    let sharp_drops = sharp_drops(&curve.points).take(MAX_PER_KIND).collect_vec();
    let gradual_drop = gradual_drop(&curve.points).filter(|_| sharp_drops.is_empty());
    let inversions = inversions(&curve.points).into_iter().take(MAX_PER_KIND);
    chain!(sharp_drops, gradual_drop, inversions)
}

pub(super) fn fixed_cost(curve: &FittedCurve, window: f64) -> Option<Anomaly> {
    // The messages of a window share one round trip, so a small window is allowed more time per message.
    let in_window = SLOW_WINDOW_MESSAGE_US.max(2.0 * SLOW_LATENCY_US / window);
    let limit = if curve.is_latency { SLOW_LATENCY_US } else { in_window };
    let [least, multiple] = SLOW_PAYLOAD_THRESHOLDS;
    let limit = curve.zero_byte_latency.map_or(limit, |empty| limit.min(least.max(multiple * empty)));
    fixed_cost_above(curve, limit)
}

/// Detects a start-up time of at least `limit` microseconds.
pub(super) fn fixed_cost_above(curve: &FittedCurve, limit: f64) -> Option<Anomaly> {
    let cost = curve.start_up.filter(|&cost| cost >= limit)?;
    let is_near = |point: &&CurvePoint| (cost / 2.0..=cost * 2.0).contains(&point.time);
    let mut near = curve.points.iter().skip_while(|point| !is_near(point)).take_while(is_near).map(|point| point.size);
    let first = near.next()?;
    Some(Anomaly::FixedCost { cost, first, last: near.last().unwrap_or(first) })
}

/// Returns the sharp drops in rate between adjacent sizes. Without repeats, a single slow or fast size is treated as
/// noise. Such a size shows as a larger message that takes less time than a smaller one.
fn sharp_drops(points: &[CurvePoint]) -> impl Iterator<Item = Anomaly> {
    points.iter().tuple_windows().enumerate().filter_map(|(index, (&before, &after))| {
        let lasts = after.has_repeats || points.get(index + 2).is_none_or(|next| next.time * 1.5 >= after.time);
        let (fall, added) = (before.rate / after.rate, after.time - before.time);
        let falls =
            (fall >= MIN_STEP_FACTOR && added >= HANDSHAKE_US) || (fall >= STEEP_DROP_FACTOR && added >= NEGLIGIBLE_US);
        let was_a_blip = index > 0 && points[index - 1].time >= 1.5 * before.time && !before.has_repeats;
        (falls && lasts && !was_a_blip).then_some(Anomaly::RateDrop { before, after })
    })
}

/// Detects a drop in rate that is spread over several sizes, and from which the curve does not recover.
fn gradual_drop(points: &[CurvePoint]) -> Option<Anomaly> {
    let before = *points.iter().max_by(|a, b| a.rate.total_cmp(&b.rate))?;
    let low = points.iter().rev().take_while(|point| GRADUAL_DROP_FACTOR * point.rate <= before.rate);
    low.last().map(|&after| Anomaly::RateDrop { before, after })
}

/// Returns the single sizes that are much slower than both adjacent sizes.
pub(super) fn spikes(points: &[CurvePoint]) -> impl Iterator<Item = CurvePoint> {
    let is_spike = |(before, point, after): &(&CurvePoint, &CurvePoint, &CurvePoint)| {
        point.time >= SPIKE_FACTOR * before.time.max(after.time)
    };
    points.iter().tuple_windows().filter(is_spike).map(|(_, &point, _)| point).take(MAX_PER_KIND)
}

/// Returns the size ranges that take longer than a larger size. To exclude noise, two consecutive sizes must be fast,
/// and two consecutive sizes must be slow unless there are repeats.
fn inversions(points: &[CurvePoint]) -> Vec<Anomaly> {
    let mut fastest: Option<(f64, CurvePoint)> = None;
    let mut with_faster_larger_size = Vec::new();
    for (index, &point) in points.iter().enumerate().rev() {
        let faster =
            fastest.filter(|&(time, _)| point.time >= MIN_STEP_FACTOR * time && point.time - time >= NEGLIGIBLE_US);
        with_faster_larger_size.push((point, faster.map(|(_, faster)| faster)));
        let time = points.get(index + 1).map_or(point.time, |next| next.time.max(point.time));
        fastest =
            fastest.filter(|&(least, _)| least < time).or((!point.is_upper_bound).then_some((time, point))).or(fastest);
    }
    with_faster_larger_size.reverse();
    let ranges = with_faster_larger_size.chunk_by(|a, b| a.1.is_some() == b.1.is_some());
    let ranges = ranges.filter(|range| range.len() > 1 || range[0].0.has_repeats);
    let inversion = |range: &[(CurvePoint, Option<CurvePoint>)]| {
        let (first, &(last, faster)) = (range[0].0, range.last()?);
        let slowest = range.iter().map(|&(point, _)| point).max_by(|a, b| a.time.total_cmp(&b.time))?;
        Some(Anomaly::Inversion { first, last, slowest, faster: faster? })
    };
    ranges.filter_map(inversion).collect()
}

fn above_line_rate(curve: &FittedCurve, line_rate: f64) -> Option<Anomaly> {
    let mut above =
        curve.points.iter().filter(|point| point.rate > MAX_LINE_RATE_FRACTION * line_rate).map(|point| point.size);
    let first = above.next()?;
    Some(Anomaly::AboveLineRate { first, last: above.next_back().unwrap_or(first), best: curve.fastest()?, line_rate })
}

/// Detects a bandwidth that levels off below that of any cluster fabric. It is meant for curves with no known line
/// rate.
pub(super) fn low_plateau(curve: &FittedCurve) -> Option<Anomaly> {
    let (longest, rate) = (*curve.points.last()?, curve.bandwidth?);
    let is_low = longest.size >= PLATEAU_SIZE && rate.max(curve.fastest()?.rate) < SLOWEST_FABRIC_MB_S;
    is_low.then_some(Anomaly::LowPlateau { longest, rate })
}

/// Detects large messages that stay far below the line rate. The fitted bandwidth must be low too, so that the start-up
/// time in a latency is not blamed on the link.
fn below_line_rate(curve: &FittedCurve, line_rate: f64) -> Option<Anomaly> {
    let (longest, bandwidth) = (*curve.points.last()?, curve.bandwidth?);
    let is_low = longest.size >= SATURATING_SIZE && longest.rate.max(bandwidth) < MIN_LINE_RATE_FRACTION * line_rate;
    is_low.then_some(Anomaly::BelowLineRate { longest, line_rate })
}
