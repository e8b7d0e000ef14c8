//! Touches buffers inside the timed region: a rank writes its messages before sending and reads them after receiving.
//!
//! This happens with `--touch`, and always with managed buffers, as in OSU.

use std::time::{Duration, Instant};

use ferrybench_memory::{Buffer, Result, Slots};
use ferrybench_ranks::Group;
use ferrybench_results::Benchmark;

use crate::bay::Bay;
use crate::layout;
use crate::plan::{Location, Plan};

/// The most empty kernel launches that are averaged to estimate the launch overhead.
const LAUNCHES: u64 = 1000;

/// Touches one rank's source and destination buffers for one message size.
pub(crate) struct Touch<'a> {
    bay: &'a Bay,
    /// The slots of the initiator's messages.
    slots: Slots,
    place: Location,
    /// Whether this rank touches its source, and whether it touches its destination. Acknowledgements are not touched,
    /// except in managed memory.
    does: [bool; 2],
    /// Whether persistent kernels must be stopped so that the peer can run its kernels on the same GPU.
    pub(crate) makes_way: bool,
}

impl<'a> Touch<'a> {
    /// Returns `None` if the plan does not touch this rank's buffers.
    pub(crate) fn new(plan: &Plan, rank: usize, bay: &'a Bay, size: usize, takes_turns: bool) -> Option<Self> {
        let (place, slots) = (plan.site.buffers[rank], layout::timed(plan, size)[plan.leader].slots);
        let is_one_way = plan.benchmark.of_each_pair() == Benchmark::Bw && !place.is_managed();
        let does = if is_one_way { [rank == plan.leader, rank != plan.leader] } else { [true; 2] };
        (plan.touch || place.is_managed()).then_some(Self { bay, slots, place, does, makes_way: takes_turns })
    }

    /// Returns whether a reply is written only after the incoming message has been read. With managed memory, OSU
    /// writes the reply before it waits for that message.
    pub(crate) fn is_in_order(&self) -> bool {
        !self.place.is_managed()
    }

    pub(crate) fn sources(&self) -> Result<()> {
        if self.does[0] { self.touch(&self.bay.source.buffer, true) } else { Ok(()) }
    }

    pub(crate) fn destinations(&self) -> Result<()> {
        if self.does[1] { self.touch(&self.bay.destination.buffer, false) } else { Ok(()) }
    }

    fn touch(&self, buffer: &Buffer, writes: bool) -> Result<()> {
        let touch = match self.place {
            Location::ManagedOnDevice => Buffer::touch_on_gpu,
            Location::ManagedOnHost => Buffer::touch_on_cpu,
            Location::Host | Location::Device => return buffer.handle(self.slots, writes),
        };
        (0..self.slots.count).try_for_each(|slot| touch(buffer, self.slots.message_offset(slot), self.slots.len))
    }

    /// Measures the time to launch and wait for one empty kernel per slot, averaged over `launches` launches.
    fn launch_time(&self, launches: u32) -> Result<Duration> {
        let launch = |_| self.bay.source.buffer.launch_idly(self.slots.len);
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
pub(crate) fn allowance(pair: &Group, plan: &Plan, ours: Option<&Touch>, iterations: u64) -> crate::Result<Duration> {
    let mut allowance = Duration::ZERO;
    for rank in (0..Plan::RANKS).filter(|&rank| is_allowed_for(plan, rank)) {
        let own = ours.filter(|_| rank == pair.rank()).map(|touch| touch.launch_time(iterations.min(LAUNCHES) as u32));
        allowance += pair.gather(own.transpose()?)?[rank].unwrap_or_default();
    }
    Ok(allowance)
}

fn is_allowed_for(plan: &Plan, rank: usize) -> bool {
    let only_sends = plan.benchmark.of_each_pair() == Benchmark::Bw && rank == plan.leader;
    plan.site.buffers[rank] == Location::ManagedOnDevice && !only_sends
}

/// Returns the note that explains how managed buffers are timed, if the plan has any.
pub(crate) fn note(plan: &Plan) -> Option<String> {
    let allowed = (0..Plan::RANKS).any(|rank| is_allowed_for(plan, rank));
    let allowance = if allowed { ", and the time of launching empty kernels is taken off" } else { "" };
    plan.site.is_managed().then(|| format!("as in OSU, managed buffers are used inside the timer{allowance}"))
}
