//! The shapes that a healthy curve does not have. `docs/explain.md` gives the reason for each limit.

use itertools::Itertools;

use super::curve::{Curve, Spot};

/// In microseconds: a latency that no working network has, and the same for each message of a window.
pub(super) const SLOW_MESSAGE: f64 = 100.0;
const SLOW_IN_A_WINDOW: f64 = 50.0;
/// Far above the one copy by the driver that staging costs: in microseconds, and in times of a message with no data.
const SLOW_DATA: [f64; 2] = [30.0, 20.0];
/// An ordinary change of protocol costs up to a factor of two.
pub(super) const STEP: f64 = 2.5;
/// In shared memory it costs a handshake of less than this many microseconds.
const HANDSHAKE: f64 = 5.0;
/// A fall by this factor is more than a handshake explains.
const STEEP: f64 = 4.0;
/// The end of a CPU's caches costs less than this over several sizes.
const SLIDE: f64 = 8.0;
/// One size that is this much slower than the next is worth a word.
const SPIKE: f64 = 10.0;
/// In microseconds. Smaller differences are those of cache lines.
const TRIFLE: f64 = 1.0;
/// As parts of a link's ceiling.
const FAR_BELOW: f64 = 1.0 / 3.0;
const IMPOSSIBLE: f64 = 1.05;
/// From this size, a path has had its chance to fill a link.
pub(super) const LARGE: usize = 1 << 20;
/// In MB/s. SDR InfiniBand and 10 Gb/s Ethernet, the slowest fabrics that clusters have had for long, give 900 or more.
const SLOWEST_FABRIC: f64 = 700.0;
/// From this size, a path that is so slow has levelled off.
const LONG: usize = 256 << 10;
/// The most stretches of one shape.
const MOST: usize = 3;

#[derive(Clone, Copy)]
pub(super) enum Shape {
    /// So many microseconds, which decide the time of some sizes.
    FixedCost {
        cost: f64,
        first: usize,
        last: usize,
    },
    /// The rate falls from one size to a later one.
    Cliff {
        before: Spot,
        after: Spot,
    },
    /// The sizes from `first` to `last` take longer than `faster`, which is larger.
    Inversion {
        first: Spot,
        last: Spot,
        slowest: Spot,
        faster: Spot,
    },
    /// Both in MB/s.
    FarBelow {
        longest: Spot,
        ceiling: f64,
    },
    /// No size reaches the rate of the slowest fabric.
    LowPlateau {
        longest: Spot,
        /// In MB/s.
        rate: f64,
    },
    /// A latency that does not grow with the size, up to a rate far above `one_way`, the best of its bw.
    Unwaited {
        longest: Spot,
        one_way: f64,
    },
    Impossible {
        first: usize,
        last: usize,
        best: Spot,
        ceiling: f64,
    },
}

/// Takes the messages of a window, and the most MB/s that the benchmark could count.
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

/// A single size that is slow or fast in a single run is noise: a larger size then takes less time than a smaller.
fn cliffs(spots: &[Spot]) -> impl Iterator<Item = Shape> {
    spots.iter().tuple_windows().enumerate().filter_map(|(index, (&before, &after))| {
        let lasts = after.is_repeated || spots.get(index + 2).is_none_or(|next| next.time * 1.5 >= after.time);
        let (fall, added) = (before.rate / after.rate, after.time - before.time);
        let falls = (fall >= STEP && added >= HANDSHAKE) || (fall >= STEEP && added >= TRIFLE);
        let was_a_blip = index > 0 && spots[index - 1].time >= 1.5 * before.time && !before.is_repeated;
        (falls && lasts && !was_a_blip).then_some(Shape::Cliff { before, after })
    })
}

/// A cliff in several steps, from which the curve does not recover.
fn slide(spots: &[Spot]) -> Option<Shape> {
    let before = *spots.iter().max_by(|a, b| a.rate.total_cmp(&b.rate))?;
    let low = spots.iter().rev().take_while(|spot| SLIDE * spot.rate <= before.rate);
    low.last().map(|&after| Shape::Cliff { before, after })
}

/// The sizes that alone are far slower than the next.
pub(super) fn spikes(spots: &[Spot]) -> impl Iterator<Item = Spot> {
    let is_spike = |(before, spot, after): &(&Spot, &Spot, &Spot)| spot.time >= SPIKE * before.time.max(after.time);
    spots.iter().tuple_windows().filter(is_spike).map(|(_, &spot, _)| spot).take(MOST)
}

/// Likewise, it takes two slow sizes in a row, and two fast ones.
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

/// For a curve whose link is not known.
pub(super) fn low_plateau(curve: &Curve) -> Option<Shape> {
    let (longest, rate) = (*curve.spots.last()?, curve.bandwidth?);
    let is_low = longest.size >= LONG && rate.max(curve.fastest()?.rate) < SLOWEST_FABRIC;
    is_low.then_some(Shape::LowPlateau { longest, rate })
}

/// The fit counts too, so that a latency's start-up is not held against its link.
fn far_below(curve: &Curve, ceiling: f64) -> Option<Shape> {
    let (longest, bandwidth) = (*curve.spots.last()?, curve.bandwidth?);
    let is_low = longest.size >= LARGE && longest.rate.max(bandwidth) < FAR_BELOW * ceiling;
    is_low.then_some(Shape::FarBelow { longest, ceiling })
}
