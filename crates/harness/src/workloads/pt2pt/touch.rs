//! Touches buffers inside the timed region: a rank writes its messages before sending and reads them after receiving.
//!
//! This happens with `--touch`, and always with managed buffers, as in OSU.

use std::time::{Duration, Instant};

use ferrybench_bootstrap::Group;
use ferrybench_memory::{Buffer, Result, Slots};
use ferrybench_record::{Benchmark, Note, NoteCode};

use super::buffer_pair::BufferPair;
use super::layout;
use crate::plan::{BufferLocation, Plan};

/// The most empty kernel launches that are averaged to estimate the launch overhead.
const MAX_LAUNCHES: u64 = 1000;

/// Touches one rank's source and destination buffers for one message size.
pub(crate) struct Touch<'a> {
    buffers: &'a BufferPair,
    /// The positions of the initiator's messages in their buffer.
    slots: Slots,
    location: BufferLocation,
    /// Whether this rank touches its source. Acknowledgements are not touched, except in managed memory.
    touches_source: bool,
    touches_destination: bool,
    /// Whether persistent kernels must be stopped so that the peer can run its kernels on the same GPU.
    pub(crate) yields_gpu: bool,
}

impl<'a> Touch<'a> {
    /// Returns `None` if the plan does not touch this rank's buffers.
    pub(crate) fn new(
        plan: &Plan,
        rank: usize,
        buffers: &'a BufferPair,
        size: usize,
        yields_gpu: bool,
    ) -> Option<Self> {
        let (location, slots) = (plan.placement.buffers[rank], layout::timed(plan, size)[plan.initiator].slots);
        let is_one_way = plan.benchmark.single_pair_benchmark() == Benchmark::Bw && !location.is_managed();
        let (touches_source, touches_destination) =
            if is_one_way { (rank == plan.initiator, rank != plan.initiator) } else { (true, true) };
        let touch = Self { buffers, slots, location, touches_source, touches_destination, yields_gpu };
        (plan.touch || location.is_managed()).then_some(touch)
    }

    /// Returns whether a reply is written only after the incoming message has been read. With managed memory, OSU
    /// writes the reply before it waits for that message.
    pub(crate) fn reads_before_writing(&self) -> bool {
        !self.location.is_managed()
    }

    pub(crate) fn sources(&self) -> Result<()> {
        if self.touches_source { self.touch(&self.buffers.source.buffer, true) } else { Ok(()) }
    }

    pub(crate) fn destinations(&self) -> Result<()> {
        if self.touches_destination { self.touch(&self.buffers.destination.buffer, false) } else { Ok(()) }
    }

    fn touch(&self, buffer: &Buffer, writes: bool) -> Result<()> {
        let touch = match self.location {
            BufferLocation::ManagedOnDevice => Buffer::touch_on_gpu,
            BufferLocation::ManagedOnHost => Buffer::touch_on_cpu,
            BufferLocation::Host | BufferLocation::Device => return buffer.access_messages(self.slots, writes),
        };
        (0..self.slots.count).try_for_each(|slot| touch(buffer, self.slots.message_offset(slot), self.slots.len))
    }

    /// Measures the time to launch and wait for one empty kernel per slot, averaged over `launches` launches.
    fn launch_time(&self, launches: u32) -> Result<Duration> {
        let launch = |_| self.buffers.source.buffer.launch_empty_kernel(self.slots.len);
        launch(0)?;
        let start = Instant::now();
        (0..launches).try_for_each(launch)?;
        Ok(start.elapsed() * self.slots.count as u32 / launches)
    }
}

/// Measures the launch overhead that OSU subtracts from each iteration. Collective over the pair.
///
/// The overhead is one window of empty launches for each rank with `MD` buffers, except the sender of a one-way
/// bandwidth. The ranks measure one after the other, because they may share a GPU.
pub(crate) fn launch_overhead(
    pair: &Group,
    plan: &Plan,
    ours: Option<&Touch>,
    iterations: u64,
) -> crate::Result<Duration> {
    let mut launch_overhead = Duration::ZERO;
    for rank in (0..Plan::RANKS_PER_PAIR).filter(|&rank| subtracts_launch_overhead(plan, rank)) {
        let own = ours
            .filter(|_| rank == pair.rank())
            .map(|touch| touch.launch_time(iterations.clamp(1, MAX_LAUNCHES) as u32));
        launch_overhead += pair.allgather(own.transpose()?)?[rank].unwrap_or_default();
    }
    Ok(launch_overhead)
}

fn subtracts_launch_overhead(plan: &Plan, rank: usize) -> bool {
    let only_sends = plan.benchmark.single_pair_benchmark() == Benchmark::Bw && rank == plan.initiator;
    plan.placement.buffers[rank] == BufferLocation::ManagedOnDevice && !only_sends
}

/// Returns the note that explains how managed buffers are timed, if the plan has any.
pub(crate) fn note(plan: &Plan) -> Option<Note> {
    let subtracts = (0..Plan::RANKS_PER_PAIR).any(|rank| subtracts_launch_overhead(plan, rank));
    let launch_overhead = if subtracts { ", and the time to launch empty kernels is subtracted" } else { "" };
    plan.placement.is_managed().then(|| {
        NoteCode::ManagedAccess
            .info(format!("as in OSU, managed buffers are accessed inside the timed loop{launch_overhead}"))
    })
}
