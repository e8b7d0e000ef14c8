//! Raw copies between host buffers: `memcpy` on one core or on both, and a payload inside the flag's cache line.

use std::sync::atomic::Ordering::{Relaxed, Release};

use ferrybench_bootstrap::Group;
use ferrybench_memory::{Buffer, CopyBatch, MemoryKind, Slots};
use ferrybench_record::Benchmark;

use super::mapped_buffers::MappedBuffers;
use super::{Iteration, Mechanism};
use crate::error::Result;

/// The number of words that remain in a cache line after its flag.
const PAYLOAD_WORDS: usize = 7;
/// The smallest message, in bytes, that is split between both cores. For smaller ones, splitting only adds a wait.
const MIN_SPLIT_BYTES: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum CopyMethod {
    /// The message travels in the same cache line as the flag.
    Inline,
    /// The sender copies the whole message.
    OneCore,
    /// Each rank copies half of the message.
    BothCores,
}

struct HostCopy {
    method: CopyMethod,
    /// The cache line that this rank writes. Its first word counts this rank's signals.
    ours: Buffer,
    /// The cache line that the peer writes, with the same layout.
    theirs: Buffer,
    signals_sent: u64,
    signals_received: u64,
}

/// Returns one mechanism for each copy method. Collective over the pair.
pub(super) fn mechanisms(pair: &Group) -> Result<Vec<Box<dyn Mechanism>>> {
    let new = |method| -> Result<Box<dyn Mechanism>> {
        let ours = Buffer::new(MemoryKind::Pinned, 8 * (1 + PAYLOAD_WORDS), None)?;
        let theirs = Buffer::import(&pair.sendrecv(1 - pair.rank(), &ours.export()?)?, None)?;
        Ok(Box::new(HostCopy { method, ours, theirs, signals_sent: 0, signals_received: 0 }))
    };
    [CopyMethod::Inline, CopyMethod::OneCore, CopyMethod::BothCores].into_iter().map(new).collect()
}

impl Mechanism for HostCopy {
    fn name(
        &self,
        Iteration { benchmark, slots: Slots { len, .. }, acknowledgement, .. }: Iteration,
    ) -> Option<&'static str> {
        match self.method {
            CopyMethod::Inline => {
                (benchmark == Benchmark::Latency && len <= 8 * PAYLOAD_WORDS).then_some("a cache line's flag")
            }
            // Without an acknowledgement, a single core would time only writes to its own cache.
            CopyMethod::OneCore => (benchmark != Benchmark::Bw || acknowledgement.is_some()).then_some("memcpy"),
            CopyMethod::BothCores => (len >= MIN_SPLIT_BYTES).then_some("memcpy on both cores"),
        }
    }

    fn iterate(&mut self, buffers: &MappedBuffers, iteration: Iteration) -> Result<()> {
        let rank = buffers.pair.rank();
        match iteration.benchmark {
            Benchmark::Latency => (0..2).try_for_each(|sender| {
                self.transfer_one_way(buffers, buffers.copies(sender, iteration), sender == rank)
            }),
            Benchmark::Bibw => {
                if self.method == CopyMethod::BothCores {
                    // Each core copies the same amount as on its own, but as two halves that may each fit in its cache.
                    buffers.copies(rank, iteration).split_in_half()[0].copy_on_host();
                    buffers.copies(1 - rank, iteration).split_in_half()[1].copy_on_host();
                } else {
                    buffers.copies(rank, iteration).copy_on_host();
                }
                self.signal_and_wait(buffers)?;
                if iteration.acknowledgement.is_some() { self.signal_and_wait(buffers) } else { Ok(()) }
            }
            _ => {
                let is_acknowledged = iteration.acknowledgement.is_some();
                // In an acknowledged loop, rank 1 cannot start on its half before rank 0 has started the window.
                if is_acknowledged && self.method == CopyMethod::BothCores {
                    self.signal_from(0, buffers)?;
                    buffers.copies(0, iteration).split_in_half()[rank].copy_on_host();
                    self.signal_from(0, buffers)?;
                } else {
                    self.transfer_one_way(buffers, buffers.copies(0, iteration), rank == 0)?;
                }
                if is_acknowledged { self.signal_from(1, buffers) } else { Ok(()) }
            }
        }
    }
}

impl HostCopy {
    /// Does this rank's part of moving messages in one direction.
    #[inline]
    fn transfer_one_way(&mut self, buffers: &MappedBuffers, copies: CopyBatch, sends: bool) -> Result<()> {
        let (mut payload, len) = ([0_u64; PAYLOAD_WORDS], copies.len);
        match (self.method, sends) {
            (CopyMethod::Inline, true) => {
                copies.from.buffer.read(copies.from.offset, &mut bytemuck::bytes_of_mut(&mut payload)[..len])?;
                self.ours.atomic_words()[1..].iter().zip(payload).for_each(|(word, value)| word.store(value, Relaxed));
                self.signal_peer();
            }
            (CopyMethod::Inline, false) => {
                self.wait_for_peer(buffers)?;
                payload = std::array::from_fn(|word| self.theirs.atomic_words()[1 + word].load(Relaxed));
                copies.to.buffer.write(copies.to.offset, &bytemuck::bytes_of(&payload)[..len])?;
            }
            (CopyMethod::OneCore, true) => {
                copies.copy_on_host();
                self.signal_peer();
            }
            (CopyMethod::OneCore, false) => self.wait_for_peer(buffers)?,
            (CopyMethod::BothCores, _) => {
                copies.split_in_half()[usize::from(!sends)].copy_on_host();
                self.signal_and_wait(buffers)?;
            }
        }
        Ok(())
    }

    /// Sends a signal if this rank is `sender`, and otherwise waits for it.
    #[inline]
    fn signal_from(&mut self, sender: usize, buffers: &MappedBuffers) -> Result<()> {
        if buffers.pair.rank() != sender {
            return self.wait_for_peer(buffers);
        }
        self.signal_peer();
        Ok(())
    }

    #[inline]
    fn signal_and_wait(&mut self, buffers: &MappedBuffers) -> Result<()> {
        self.signal_peer();
        self.wait_for_peer(buffers)
    }

    #[inline]
    fn signal_peer(&mut self) {
        self.signals_sent += 1;
        self.ours.atomic_words()[0].store(self.signals_sent, Release);
    }

    #[inline]
    fn wait_for_peer(&mut self, buffers: &MappedBuffers) -> Result<()> {
        self.signals_received += 1;
        buffers.wait(&self.theirs.atomic_words()[0], self.signals_received, || Ok(()))
    }
}
