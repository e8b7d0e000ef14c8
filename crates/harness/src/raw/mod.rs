//! Measures raw copy latency and bandwidth between two ranks' buffers, for `ferry limits`.
//!
//! Each copy mechanism, such as `memcpy` or `cuMemcpyAsync`, runs in the traffic pattern of each benchmark, without a
//! transport. Messages are not posted, matched or timed individually, so only the copies and the detection of their
//! completion remain.

mod gpu;
mod host;
mod mapped_buffers;

use std::time::{Duration, Instant};

use ferrybench_bootstrap::Group;
use ferrybench_memory::Slots;
use ferrybench_record::raw_copy::{RawCopyCurve, RawCopyRecord, RawCopyRow};
use ferrybench_record::{Benchmark, Mismatch};
use itertools::iproduct;

use self::mapped_buffers::MappedBuffers;
use crate::error::{Error, Result};
use crate::placement::{PlacedRanks, require_host_memory};
use crate::plan::{BufferNum, PlacementSpec, Plan};
use crate::workloads::pt2pt::notes::raw_copy_notes;
use crate::{cpu_warm_up, describe, notes};

/// The window size, which is OSU's default.
const WINDOW: usize = 64;
/// The largest message size that is also measured with a separate slot (a message and its guard bytes) for each message
/// of a window.
const MAX_MULTI_SLOT_BYTES: usize = 4 << 20;
/// The number of timed batches of iterations. The result is their median.
const BATCHES: usize = 5;
/// The approximate duration of one timed batch.
const BATCH_DURATION: Duration = Duration::from_millis(1);
/// The warm-up iterations for host windows with separate slots, about as many as a benchmark runs. It takes many
/// windows to fill the CPU's last-level cache with the slots.
const CACHE_WARM_UP: u32 = 20;

/// A way to copy messages between the two ranks' buffers. Both ranks make the same calls.
trait Mechanism {
    /// Returns the mechanism's name, or `None` if it should not be measured for this kind of iteration.
    fn name(&self, iteration: Iteration) -> Option<&'static str>;

    /// Runs one iteration of a benchmark. On the initiator, which is the rank that measures the time, it returns only
    /// when the copies are complete.
    fn iterate(&mut self, buffers: &MappedBuffers, iteration: Iteration) -> Result<()>;

    /// Stops any persistent kernel, so that other work can use the GPU.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }
}

/// The benchmark, slots and number of messages of one iteration. They apply to each direction.
#[derive(Clone, Copy)]
struct Iteration {
    benchmark: Benchmark,
    slots: Slots,
    messages: usize,
    acknowledgement: Option<Acknowledgement>,
}

/// How the receiver acknowledges a window.
#[derive(Clone, Copy, PartialEq)]
enum Acknowledgement {
    /// With a flag in shared memory. In `bibw`, it stands for the next posted receives, without which the benchmark's
    /// sender may not overwrite the destination.
    Flag,
    /// With a message of one byte between the ranks' buffers, as in `bw`.
    Message,
}

impl Iteration {
    /// Returns the slots and the number of the messages that `sender` sends, if it sends any.
    fn flow(self, sender: usize) -> Option<(Slots, usize)> {
        match (self.benchmark, sender) {
            (Benchmark::Bw, 1) => {
                (self.acknowledgement == Some(Acknowledgement::Message)).then(|| (Slots::new(1, 1), 1))
            }
            _ => Some((self.slots, self.messages)),
        }
    }
}

/// Measures the raw copy results at sizes that double from `sizes.0` to `sizes.1`. Collective.
///
/// It stops at the first wrong data and returns that mismatch. If `buffer_num` is given, windows are measured only in
/// that layout, and otherwise both with one slot and with a slot for each message.
pub fn measure(
    placed: &PlacedRanks,
    spec: &PlacementSpec,
    sizes: (usize, usize),
    buffer_num: Option<BufferNum>,
) -> Result<std::result::Result<RawCopyRecord, Mismatch>> {
    let (pair, placement, started) = (placed.world, &placed.placement, describe::now());
    if !pair.node(0).is_same(pair.node(1)) {
        return Err(Error::unavailable(
            "raw copies are measured only within one node, and the ranks are on two nodes".into(),
        ));
    }
    let has_gpu = spec.has_gpu();
    let iterations_for =
        || Plan::doubling_sizes(sizes.0, sizes.1).flat_map(|len| iterations_for(len, buffer_num, has_gpu));
    let bytes = iterations_for().map(|iteration| iteration.slots.buffer_size()).max().unwrap_or_default();
    require_host_memory(pair, spec, 2 * bytes, &Default::default())?;
    let ranks = pair.allgather(placement.rank.clone())?;
    let mut buffers = MappedBuffers::open(pair, spec, placement.gpu.as_ref(), bytes)?;
    let mut mechanisms = if has_gpu { gpu::mechanisms(&buffers, &ranks)? } else { host::mechanisms(pair)? };
    if !has_gpu {
        cpu_warm_up::run_once();
    }

    let mut curves = Vec::<RawCopyCurve>::new();
    for iteration in iterations_for() {
        let (Iteration { benchmark, slots, messages, .. }, size) = (iteration, iteration.slots.len);
        let acknowledged = iteration.acknowledgement.is_some();
        let buffer_num = if slots.count == 1 { BufferNum::Single } else { BufferNum::Multiple }.to_string();
        let warm_up = if has_gpu || slots.count == 1 { 1 } else { CACHE_WARM_UP };
        for mechanism in &mut mechanisms {
            let Some(name) = mechanism.name(iteration) else { continue };
            buffers.prepare(iteration)?;
            let nanoseconds = time(pair, buffers.initiator, warm_up, || mechanism.iterate(&buffers, iteration))?;
            mechanism.pause()?;
            if let Some(mismatch) = buffers.check(iteration, name)? {
                buffers.close()?;
                return Ok(Err(mismatch));
            }
            let row = RawCopyRow { size, value: benchmark.pair_value(size, messages, nanoseconds) };
            let (buffer_num, mechanism) = (buffer_num.clone(), name.to_string());
            let key = (benchmark, &buffer_num, &mechanism, acknowledged);
            match curves
                .iter_mut()
                .find(|curve| (curve.benchmark, &curve.buffer_num, &curve.mechanism, curve.acknowledged) == key)
            {
                Some(curve) => curve.rows.push(row),
                None => curves.push(RawCopyCurve { benchmark, buffer_num, mechanism, acknowledged, rows: vec![row] }),
            }
        }
    }
    buffers.close()?;
    curves.sort_by_key(|curve| (curve.benchmark, curve.buffer_num != BufferNum::Single.to_string()));
    let emulated = pair.allgather(notes::emulated(placement.gpu.as_ref()))?.into_iter().flatten();
    let version = env!("CARGO_PKG_VERSION").into();
    let warnings = notes::oversubscription(pair, &ranks).into_iter().chain(placement.reservation.warnings(pair)?);
    let notes = raw_copy_notes(&ranks).into_iter().chain(warnings).chain(emulated).collect();
    Ok(Ok(RawCopyRecord { version, buffers: spec.buffers_label(), started, ranks, window: WINDOW, notes, curves }))
}

/// Returns the iterations to measure for messages of `len` bytes: latency, then `bw` and `bibw` with each kind of
/// window. Each is measured both without and with an acknowledgement.
fn iterations_for(len: usize, only: Option<BufferNum>, has_gpu: bool) -> impl Iterator<Item = Iteration> {
    let counts = [(BufferNum::Single, 1), (BufferNum::Multiple, WINDOW)].into_iter();
    let counts = counts.filter(move |&(kind, _)| only.is_none_or(|only| only == kind)).map(|(_, count)| count);
    let counts = counts.filter(move |&count| count == 1 || len <= MAX_MULTI_SLOT_BYTES);
    let acknowledgement = if has_gpu { Acknowledgement::Message } else { Acknowledgement::Flag };
    let loops = [
        (Benchmark::Bw, None),
        (Benchmark::Bw, Some(acknowledgement)),
        (Benchmark::Bibw, None),
        (Benchmark::Bibw, Some(Acknowledgement::Flag)),
    ];
    let windows = iproduct!(loops, counts).map(move |((benchmark, acknowledgement), count)| Iteration {
        benchmark,
        slots: Slots::new(len, count),
        messages: WINDOW,
        acknowledgement,
    });
    let ping_pong =
        Iteration { benchmark: Benchmark::Latency, slots: Slots::new(len, 1), messages: 1, acknowledgement: None };
    [ping_pong].into_iter().chain(windows)
}

/// Returns the median time of one iteration in nanoseconds, as the initiator measured it. Collective over the pair.
fn time(pair: &Group, initiator: usize, warm_up: u32, mut iterate: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut batch = |iterations: u32| -> Result<Duration> {
        let start = Instant::now();
        (0..iterations).try_for_each(|_| iterate())?;
        Ok(start.elapsed())
    };
    batch(warm_up)?;
    let iteration_time = pair.allgather(batch(1)?)?[initiator];
    let iterations = (BATCH_DURATION.as_nanos() / iteration_time.as_nanos().max(1)).clamp(1, 10_000) as u32;
    let mut times: Vec<_> = (0..BATCHES).map(|_| batch(iterations)).collect::<Result<_>>()?;
    times.sort_unstable();
    Ok(pair.allgather(times[BATCHES / 2])?[initiator].as_nanos().max(1) as f64 / f64::from(iterations))
}
