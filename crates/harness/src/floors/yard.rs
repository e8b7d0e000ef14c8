//! The buffers for raw copy measurements, mapped into each rank that copies, and the validation of the copied data.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use ferrybench_memory::{Buffer, Copies, Gpu, Inspector, Ledger, Place, Series};
use ferrybench_ranks::{Group, Wait};
use ferrybench_results::Benchmark;
use ferrybench_results::record::Mismatch;

use super::Trip;
use crate::checker;
use crate::error::Result;
use crate::plan::{Location, Plan, Site};

/// The source and destination buffers of both ranks, as far as this rank needs them.
pub(super) struct Yard<'a> {
    pub(super) pair: &'a Group,
    /// The first rank that has a GPU, or else rank 0. It measures the time, and fills and checks all buffers.
    pub(super) leader: usize,
    pub(super) gpu: Option<Gpu>,
    /// Each rank's source and destination, indexed by rank. The peer's entry is empty on a rank that copies nothing.
    buffers: [Vec<Buffer>; 2],
    inspector: Inspector,
    ledger: Ledger,
}

impl<'a> Yard<'a> {
    /// Allocates a source and a destination of `bytes` each, and maps the peer's if needed. Collective over the pair.
    pub(super) fn open(pair: &'a Group, site: &Site, gpu: Option<&Gpu>, bytes: usize) -> Result<Self> {
        let (rank, first_gpu) = (pair.rank(), site.buffers.iter().position(|&place| place == Location::Device));
        let mut buffers = [Vec::new(), Vec::new()];
        for _ in 0..2 {
            let ours = Buffer::new(site.memory(pair), bytes, gpu)?;
            let theirs = pair.exchange(1 - rank, &ours.export()?)?;
            buffers[rank].push(ours);
            if first_gpu.is_none_or(|driver| driver == rank) {
                buffers[1 - rank].push(Buffer::import(&theirs, gpu)?);
            }
        }
        let (inspector, ledger) = (Inspector::new(gpu)?, Ledger::new(fastrand::u64(..), Plan::RANKS));
        Ok(Self { pair, leader: first_gpu.unwrap_or(0), gpu: gpu.cloned(), buffers, inspector, ledger })
    }

    pub(super) fn leads(&self) -> bool {
        self.leader == self.pair.rank()
    }

    /// Returns the copies that move the messages of `sender` in one iteration.
    #[inline]
    pub(super) fn copies(&self, sender: usize, Trip { slots, messages, .. }: Trip) -> Copies<'_> {
        let stride = if slots.count == 1 { 0 } else { slots.stride() };
        let place = |buffer| Place { buffer, offset: slots.message_offset(0), stride };
        let (to, from) = (place(&self.buffers[1 - sender][1]), place(&self.buffers[sender][0]));
        Copies { to, from, len: slots.len, count: messages }
    }

    /// Spins until `word` is at least `value`, and calls `meanwhile` on every poll.
    #[inline]
    pub(super) fn wait(&self, word: &AtomicU64, value: u64, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
        let mut wait = Wait::default();
        while word.load(Acquire) < value {
            meanwhile()?;
            if wait.idle(self.pair, 1 - self.pair.rank())? {
                self.gpu.iter().try_for_each(Gpu::check_health)?;
            }
        }
        Ok(())
    }

    /// Fills the sources and poisons the destinations. Returns each sender's message sequence on the initiator, and an
    /// empty list on the other rank. Collective over the pair.
    pub(super) fn load(&mut self, trip: Trip) -> Result<Vec<Series>> {
        let senders = if trip.benchmark == Benchmark::Bw { 1 } else { Plan::RANKS };
        let senders = if self.leads() { senders } else { 0 };
        let load = |sender| -> Result<_> {
            let series = self.ledger.issue(sender, trip.slots, trip.slots.count as u64);
            let Copies { to, from, .. } = self.copies(sender, trip);
            self.inspector.fill(from.buffer, trip.slots, series)?;
            self.inspector.poison(to.buffer, trip.slots, series)?;
            Ok(series)
        };
        let all = (0..senders).map(load).collect::<Result<_>>()?;
        self.pair.barrier()?;
        Ok(all)
    }

    /// Checks the destinations, and returns the first mismatch on both ranks. Collective over the pair.
    pub(super) fn check(&self, trip: Trip, all: Vec<Series>, mechanism: &str) -> Result<Option<Mismatch>> {
        let mut first = None;
        for (sender, series) in all.into_iter().enumerate() {
            let found = self.inspector.check(self.copies(sender, trip).to.buffer, trip.slots, series)?;
            let stage = format!("the {} floor of {mechanism}", trip.benchmark);
            first = first.or(found.map(|found| checker::describe(&found, None, sender, trip.slots.len, stage)));
        }
        Ok(self.pair.line_up(first)?)
    }

    /// Unmaps the peer's buffers, because CUDA forbids freeing memory that another process maps. Collective over the
    /// pair.
    pub(super) fn close(&mut self) -> Result<()> {
        self.buffers[1 - self.pair.rank()].clear();
        Ok(self.pair.barrier()?)
    }
}
