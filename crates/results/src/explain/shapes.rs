//! Detects anomalies in the shape of a curve. `docs/explain.md` gives the reason for each threshold.

use itertools::Itertools;

use super::curve::{Curve, Spot};

/// A latency, in microseconds, that no healthy network reaches.
pub(super) const SLOW_MESSAGE: f64 = 100.0;
/// A time per message of a window, in microseconds, that no healthy network reaches.
const SLOW_IN_A_WINDOW: f64 = 50.0;
/// A small message that is slower than both of these is far slower than the one driver copy that staging costs. The
/// first is in microseconds, and the second is a multiple of the 0 B latency.
const SLOW_DATA: [f64; 2] = [30.0, 20.0];
/// The smallest slowdown that counts as an anomaly. A normal eager to rendezvous switch costs up to a factor of two.
pub(super) const STEP: f64 = 2.5;
/// In shared memory, a protocol switch adds a handshake that takes less than this many microseconds.
const HANDSHAKE: f64 = 5.0;
/// A drop in rate by this factor is more than a handshake can explain.
const STEEP: f64 = 4.0;
/// A gradual drop in rate by this factor is more than outgrowing the CPU caches can explain.
const SLIDE: f64 = 8.0;
/// A single size that takes this many times as long as both adjacent sizes is reported as a spike.
const SPIKE: f64 = 10.0;
/// Time differences below this many microseconds are ignored, because cache-line effects can cause them.
const TRIFLE: f64 = 1.0;
/// Large messages that stay below this fraction of the line rate are an anomaly.
const FAR_BELOW: f64 = 1.0 / 3.0;
/// A rate above this multiple of the line rate cannot be real.
const IMPOSSIBLE: f64 = 1.05;
/// Messages of at least this many bytes should be able to saturate a link.
pub(super) const LARGE: usize = 1 << 20;
/// A rate in MB/s that any cluster fabric exceeds. Even SDR InfiniBand and 10 Gb/s Ethernet reach 900 or more.
const SLOWEST_FABRIC: f64 = 700.0;
/// At this size in bytes, a path that is slower than [`SLOWEST_FABRIC_MB_S`] has reached its plateau.
const LONG: usize = 256 << 10;
/// The maximum number of anomalies of one kind that are reported for a curve.
const MOST: usize = 3;

/// A shape that a healthy curve does not have. Sizes are in bytes, times in microseconds and rates in MB/s.
#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// A large fixed `cost` per message dominates the time of the sizes from `first` to `last`.
    FixedCost { cost: f64, first: usize, last: usize },
    /// The rate drops sharply from one size to a larger one.
    Cliff { before: Spot, after: Spot },
    /// The sizes from `first` to `last` take longer than the larger size `faster`.
    Inversion { first: Spot, last: Spot, slowest: Spot, faster: Spot },
    /// The largest size reaches only a small fraction of the line rate.
    FarBelow { longest: Spot, ceiling: f64 },
    /// No size reaches the rate of the slowest fabric.
    LowPlateau {
        longest: Spot,
        /// The fitted bandwidth.
        rate: f64,
    },
    /// The latency does not grow with the size, and implies a rate far above `best_bw`, the best rate of `bw`.
    Unwaited { longest: Spot, one_way: f64 },
    /// The sizes from `first` to `last` exceed the line rate.
    Impossible { first: usize, last: usize, best: Spot, ceiling: f64 },
}

/// Returns the anomalies of a curve. `window` is the number of messages in a window, and `line_rate` is the highest
/// rate in MB/s that the benchmark could report on its link.
pub(super) fn find(curve: &Curve, window: f64, ceiling: Option<f64>) -> Vec<Shape> {
    let against_link = ceiling.and_then(|ceiling| impossible(curve, ceiling).or_else(|| far_below(curve, ceiling)));
    let cliffs = cliffs(&curve.spots).take(MOST).collect_vec();
    let slide = slide(&curve.spots).filter(|_| cliffs.is_empty());
    let steps = cliffs.into_iter().chain(slide).chain(inversions(&curve.spots).into_iter().take(MOST));
    fixed_cost(curve, window).into_iter().chain(steps).chain(against_link).collect()
}

fn fixed_cost(curve: &Curve, window: f64) -> Option<Shape> {
    // The messages of a window share one round trip.
    let limit = if curve.kind.is_time() { SLOW_MESSAGE } else { SLOW_IN_A_WINDOW.max(2.0 * SLOW_MESSAGE / window) };
    let limit = curve.empty.map_or(limit, |empty| limit.min(SLOW_DATA[0].max(SLOW_DATA[1] * empty)));
    let cost = curve.start_up.filter(|&cost| cost >= limit)?;
    let is_near = |spot: &&Spot| (cost / 2.0..=cost * 2.0).contains(&spot.time);
    let mut near = curve.spots.iter().skip_while(|spot| !is_near(spot)).take_while(is_near).map(|spot| spot.size);
    let first = near.next()?;
    Some(Shape::FixedCost { cost, first, last: near.last().unwrap_or(first) })
}

/// Returns the sharp drops in rate between adjacent sizes. Without repeats, a single slow or fast size is treated as
/// noise. It is recognized by a larger size taking less time than a smaller one.
fn cliffs(spots: &[Spot]) -> impl Iterator<Item = Shape> {
    spots.iter().tuple_windows().enumerate().filter_map(|(index, (&before, &after))| {
        let lasts = after.is_repeated || spots.get(index + 2).is_none_or(|next| next.time * 1.5 >= after.time);
        let (fall, added) = (before.rate / after.rate, after.time - before.time);
        let falls = (fall >= STEP && added >= HANDSHAKE) || (fall >= STEEP && added >= TRIFLE);
        let was_a_blip = index > 0 && spots[index - 1].time >= 1.5 * before.time && !before.is_repeated;
        (falls && lasts && !was_a_blip).then_some(Shape::Cliff { before, after })
    })
}

/// Detects a drop in rate that is spread over several sizes, and from which the curve does not recover.
fn slide(spots: &[Spot]) -> Option<Shape> {
    let before = *spots.iter().max_by(|a, b| a.rate.total_cmp(&b.rate))?;
    let low = spots.iter().rev().take_while(|spot| SLIDE * spot.rate <= before.rate);
    low.last().map(|&after| Shape::Cliff { before, after })
}

/// Returns the single sizes that are much slower than both adjacent sizes.
pub(super) fn spikes(spots: &[Spot]) -> impl Iterator<Item = Spot> {
    let is_spike = |(before, spot, after): &(&Spot, &Spot, &Spot)| spot.time >= SPIKE * before.time.max(after.time);
    spots.iter().tuple_windows().filter(is_spike).map(|(_, &spot, _)| spot).take(MOST)
}

/// Returns the size ranges that take longer than a larger size. To exclude noise, two consecutive sizes must be fast,
/// and two consecutive sizes must be slow unless there are repeats.
fn inversions(spots: &[Spot]) -> Vec<Shape> {
    let mut fastest: Option<(f64, Spot)> = None;
    let mut outrun = Vec::new();
    for (index, &spot) in spots.iter().enumerate().rev() {
        let faster = fastest.filter(|&(time, _)| spot.time >= STEP * time && spot.time - time >= TRIFLE);
        outrun.push((spot, faster.map(|(_, faster)| faster)));
        let time = spots.get(index + 1).map_or(spot.time, |next| next.time.max(spot.time));
        fastest = fastest.filter(|&(least, _)| least < time).or((!spot.is_bound).then_some((time, spot))).or(fastest);
    }
    outrun.reverse();
    let stretches = outrun.chunk_by(|a, b| a.1.is_some() == b.1.is_some());
    let stretches = stretches.filter(|stretch| stretch.len() > 1 || stretch[0].0.is_repeated);
    let inversion = |stretch: &[(Spot, Option<Spot>)]| {
        let (first, &(last, faster)) = (stretch[0].0, stretch.last()?);
        let slowest = stretch.iter().map(|&(spot, _)| spot).max_by(|a, b| a.time.total_cmp(&b.time))?;
        Some(Shape::Inversion { first, last, slowest, faster: faster? })
    };
    stretches.filter_map(inversion).collect()
}

fn impossible(curve: &Curve, ceiling: f64) -> Option<Shape> {
    let mut above = curve.spots.iter().filter(|spot| spot.rate > IMPOSSIBLE * ceiling).map(|spot| spot.size);
    let first = above.next()?;
    Some(Shape::Impossible { first, last: above.next_back().unwrap_or(first), best: curve.fastest()?, ceiling })
}

/// Detects a bandwidth that levels off below that of any cluster fabric. It is meant for curves with no known line
/// rate.
pub(super) fn low_plateau(curve: &Curve) -> Option<Shape> {
    let (longest, rate) = (*curve.spots.last()?, curve.bandwidth?);
    let is_low = longest.size >= LONG && rate.max(curve.fastest()?.rate) < SLOWEST_FABRIC;
    is_low.then_some(Shape::LowPlateau { longest, rate })
}

/// Detects large messages that stay far below the line rate. The fitted bandwidth must be low too, so that the start-up
/// time in a latency is not blamed on the link.
fn far_below(curve: &Curve, ceiling: f64) -> Option<Shape> {
    let (longest, bandwidth) = (*curve.spots.last()?, curve.bandwidth?);
    let is_low = longest.size >= LARGE && longest.rate.max(bandwidth) < FAR_BELOW * ceiling;
    is_low.then_some(Shape::FarBelow { longest, ceiling })
}
