//! The floors of a pair of buffers: each mechanism in the pattern of each benchmark, with no transport around it.
//!
//! Nothing is posted, matched or timed one by one. What is left is the copies, and learning that they have landed.

mod cores;
mod gpu;
mod yard;

use std::time::{Duration, Instant};

use ferrybench_memory::Slots;
use ferrybench_ranks::Group;
use ferrybench_results::Benchmark;
use ferrybench_results::floor::{Curve, Floor, Row};
use ferrybench_results::record::Mismatch;
use itertools::iproduct;

use self::yard::Yard;
use crate::bench::Venue;
use crate::error::{Error, Result};
use crate::placement::require_host_memory;
use crate::plan::{BufferNum, Plan, Site};
use crate::{notes, station};

/// OSU's.
const WINDOW: usize = 64;
/// The longest message of which a window gets a slot for each.
const LONGEST_IN_SLOTS: usize = 4 << 20;
/// A figure is the median of so many batches of iterations, each about this long.
const BATCHES: usize = 5;
const BATCH: Duration = Duration::from_millis(1);
/// A CPU's last-level cache takes many windows to fill with their slots. This is about as many as a benchmark runs.
const CACHE_WARM_UP: u32 = 20;

/// A way of moving bytes. Both ranks make the same calls.
trait Mechanism {
    /// None where it has nothing to add to the others.
    fn name(&self, benchmark: Benchmark, len: usize) -> Option<&'static str>;

    /// One iteration of a benchmark, which is over for the yard's leader when its bytes have landed.
    fn iterate(&mut self, yard: &Yard, trip: Trip) -> Result<()>;

    /// Leaves the GPU to others.
    fn rest(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The messages of one iteration, in either direction.
#[derive(Clone, Copy)]
struct Trip {
    benchmark: Benchmark,
    slots: Slots,
    messages: usize,
}

/// Measures the floors of a site, at the sizes that double from the first to the second. Wrong data ends that.
/// With `buffer_num`, only windows of that kind are measured.
pub fn measure(
    venue: &Venue,
    site: &Site,
    sizes: (usize, usize),
    buffer_num: Option<BufferNum>,
) -> Result<std::result::Result<Floor, Mismatch>> {
    let (pair, placement, started) = (venue.pair(), &venue.placement, format!("{:.0}", jiff::Timestamp::now()));
    if !pair.node(0).is_same(pair.node(1)) {
        return Err(Error::unavailable("floors are those of one node, and the ranks are on two".into()));
    }
    let trips = || Plan::doubling(sizes.0, sizes.1).flat_map(|len| trips(len, buffer_num));
    let bytes = trips().map(|trip| trip.slots.buffer_size()).max().unwrap_or_default();
    require_host_memory(pair, site, 2 * bytes, &Default::default())?;
    let ranks = pair.gather(placement.rank.clone())?;
    let mut yard = Yard::open(pair, site, placement.gpu.as_ref(), bytes)?;
    let has_gpu = ranks.iter().any(|rank| rank.gpu.is_some());
    let mut mechanisms = if has_gpu { gpu::all(&yard, &ranks)? } else { cores::all(pair)? };

    let mut curves = Vec::<Curve>::new();
    for trip in trips() {
        let (Trip { benchmark, slots, messages }, size) = (trip, trip.slots.len);
        let buffer_num = if slots.count == 1 { BufferNum::Single } else { BufferNum::Multiple }.to_string();
        let warm_up = if has_gpu || slots.count == 1 { 1 } else { CACHE_WARM_UP };
        for mechanism in &mut mechanisms {
            let Some(name) = mechanism.name(benchmark, size) else { continue };
            let series = yard.load(trip)?;
            let nanoseconds = time(pair, yard.leader, warm_up, || mechanism.iterate(&yard, trip))?;
            mechanism.rest()?;
            if let Some(mismatch) = yard.check(trip, series, name)? {
                yard.close()?;
                return Ok(Err(mismatch));
            }
            let row = Row { size, value: benchmark.figure(size, messages, nanoseconds) };
            let key = (benchmark, &*buffer_num, name);
            match curves.iter_mut().find(|curve| (curve.benchmark, &*curve.buffer_num, &*curve.mechanism) == key) {
                Some(curve) => curve.rows.push(row),
                None => {
                    curves.push(Curve { benchmark, buffer_num: key.1.into(), mechanism: name.into(), rows: vec![row] })
                }
            }
        }
    }
    yard.close()?;
    curves.sort_by_key(|curve| (curve.benchmark as usize, curve.buffer_num != BufferNum::Single.to_string()));
    let not_a_result = pair.gather(station::emulated(placement.gpu.as_ref()))?.into_iter().flatten().next();
    let version = env!("CARGO_PKG_VERSION").into();
    let warnings = notes::crowding(pair, &ranks).into_iter().chain(placement.reservation.warnings(pair)?);
    let notes = notes::of_floors(&ranks).into_iter().chain(warnings.map(|text| format!("Warning: {text}"))).collect();
    Ok(Ok(Floor { version, buffers: site.pair(), started, not_a_result, ranks, window: WINDOW, notes, curves }))
}

fn trips(len: usize, only: Option<BufferNum>) -> impl Iterator<Item = Trip> {
    let counts = [(BufferNum::Single, 1), (BufferNum::Multiple, WINDOW)].into_iter();
    let counts = counts.filter(move |&(kind, _)| only.is_none_or(|only| only == kind)).map(|(_, count)| count);
    let counts = counts.filter(move |&count| count == 1 || len <= LONGEST_IN_SLOTS);
    let windows = iproduct!([Benchmark::Bw, Benchmark::Bibw], counts);
    let windows =
        windows.map(move |(benchmark, count)| Trip { benchmark, slots: Slots::new(len, count), messages: WINDOW });
    [Trip { benchmark: Benchmark::Latency, slots: Slots::new(len, 1), messages: 1 }].into_iter().chain(windows)
}

/// The nanoseconds of an iteration, by the clock of the `leader`.
fn time(pair: &Group, leader: usize, warm_up: u32, mut iterate: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut batch = |iterations: u32| -> Result<Duration> {
        let start = Instant::now();
        (0..iterations).try_for_each(|_| iterate())?;
        Ok(start.elapsed())
    };
    batch(warm_up)?;
    let pace = pair.gather(batch(1)?)?[leader];
    let iterations = (BATCH.as_nanos() / pace.as_nanos().max(1)).clamp(1, 10_000) as u32;
    let mut times = [Duration::ZERO; BATCHES];
    times.iter_mut().try_for_each(|time| batch(iterations).map(|taken| *time = taken))?;
    times.sort_unstable();
    Ok(pair.gather(times[BATCHES / 2])?[leader].as_nanos().max(1) as f64 / f64::from(iterations))
}
