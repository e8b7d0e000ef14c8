//! The buffers for raw copy measurements, mapped into each rank that copies, and the validation of the copied data.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use ferrybench_bootstrap::{Backoff, Group};
use ferrybench_memory::{Buffer, CopyBatch, Gpu, HostCounter, MemoryKind, MessageSequence, Slots, StridedOffset};
use ferrybench_record::Mismatch;
use ferrybench_validate::{MessageLog, PatternChecker};

use super::Iteration;
use crate::error::Result;
use crate::plan::{BufferLocation, PlacementSpec};
use crate::workloads::pt2pt::validator;

/// The source and destination buffers of both ranks, as far as this rank needs them.
pub(super) struct MappedBuffers<'a> {
    pub(super) pair: &'a Group,
    /// The first rank that has a GPU, or else rank 0. It measures the time, and fills and checks all buffers.
    pub(super) initiator: usize,
    pub(super) gpu: Option<Gpu>,
    /// Each rank's source and destination, indexed by rank. The peer's entry is empty on a rank that copies nothing.
    buffers: [Vec<Buffer>; 2],
    checker: PatternChecker,
    message_log: MessageLog,
    /// The messages that each sender's source holds. Empty except on the initiator.
    sequences: Vec<(Slots, MessageSequence)>,
}

impl<'a> MappedBuffers<'a> {
    /// Allocates a source and a destination of `bytes` each, and maps the peer's if needed. Collective over the pair.
    pub(super) fn open(pair: &'a Group, spec: &PlacementSpec, gpu: Option<&Gpu>, bytes: usize) -> Result<Self> {
        let (rank, first_gpu) = (pair.rank(), spec.buffers.iter().position(|&place| place == BufferLocation::Device));
        let mut buffers = [Vec::new(), Vec::new()];
        for _ in 0..2 {
            let ours = Buffer::new(spec.memory(pair), bytes, gpu)?;
            let theirs = pair.sendrecv(1 - rank, &ours.export()?)?;
            buffers[rank].push(ours);
            if first_gpu.is_none_or(|initiator| initiator == rank) {
                buffers[1 - rank].push(Buffer::import(&theirs, gpu)?);
            }
        }
        let (checker, message_log) = (PatternChecker::new(gpu)?, MessageLog::new(fastrand::u64(..), 2));
        let initiator = first_gpu.unwrap_or(0);
        Ok(Self { pair, initiator, gpu: gpu.cloned(), buffers, checker, message_log, sequences: Vec::new() })
    }

    pub(super) fn is_initiator(&self) -> bool {
        self.initiator == self.pair.rank()
    }

    /// Allocates a counter that both ranks and the initiator's GPU can access. Collective over the pair.
    pub(super) fn shared_counter(&self) -> Result<HostCounter> {
        let ours = self.is_initiator().then(|| Buffer::new(MemoryKind::Pinned, 8, self.gpu.as_ref())).transpose()?;
        let offered = self.pair.sendrecv(1 - self.pair.rank(), &ours.as_ref().map(Buffer::export).transpose()?)?;
        let import = || Buffer::import(&offered.expect("one rank is the initiator"), None);
        Ok(ours.map_or_else(import, Ok)?.counter(0))
    }

    /// Returns the copies that move the messages of `sender` in one iteration, in which it must send some.
    #[inline]
    pub(super) fn copies(&self, sender: usize, iteration: Iteration) -> CopyBatch<'_> {
        let (slots, messages) = iteration.flow(sender).expect("the rank sends");
        let stride = if slots.count == 1 { 0 } else { slots.stride() };
        let place = |buffer| StridedOffset { buffer, offset: slots.message_offset(0), stride };
        let (to, from) = (place(&self.buffers[1 - sender][1]), place(&self.buffers[sender][0]));
        CopyBatch { to, from, len: slots.len, count: messages }
    }

    /// Spins until `word` is at least `value`, and calls `meanwhile` on every poll.
    #[inline]
    pub(super) fn wait(&self, word: &AtomicU64, value: u64, mut meanwhile: impl FnMut() -> Result<()>) -> Result<()> {
        let mut backoff = Backoff::default();
        while word.load(Acquire) < value {
            meanwhile()?;
            if backoff.idle(self.pair, 1 - self.pair.rank())? {
                self.gpu.iter().try_for_each(Gpu::check_health)?;
            }
        }
        Ok(())
    }

    /// Fills the sources, and poisons the destinations with bytes that differ from the expected ones. Collective over
    /// the pair.
    pub(super) fn prepare(&mut self, iteration: Iteration) -> Result<()> {
        self.sequences.clear();
        for sender in 0..if self.is_initiator() { 2 } else { 0 } {
            let Some((slots, _)) = iteration.flow(sender) else { continue };
            let sequence = self.message_log.next_sequence(sender, slots, slots.count as u64);
            let CopyBatch { to, from, .. } = self.copies(sender, iteration);
            self.checker.fill(from.buffer, slots, sequence)?;
            self.checker.poison(to.buffer, slots, sequence)?;
            self.sequences.push((slots, sequence));
        }
        Ok(self.pair.barrier()?)
    }

    /// Checks the destinations, and returns the first mismatch on both ranks. Collective over the pair.
    pub(super) fn check(&self, iteration: Iteration, mechanism: &str) -> Result<Option<Mismatch>> {
        let mut first = None;
        for (sender, &(slots, sequence)) in self.sequences.iter().enumerate() {
            let found = self.checker.check(self.copies(sender, iteration).to.buffer, slots, sequence)?;
            let stage = format!("the raw {} copy by {mechanism}", iteration.benchmark);
            first = first.or(found.map(|found| validator::to_record_mismatch(&found, None, sender, slots.len, stage)));
        }
        Ok(self.pair.start_barrier(first)?)
    }

    /// Unmaps the peer's buffers, because CUDA forbids freeing memory that another process maps. Collective over the
    /// pair.
    pub(super) fn close(&mut self) -> Result<()> {
        self.buffers[1 - self.pair.rank()].clear();
        Ok(self.pair.barrier()?)
    }
}
