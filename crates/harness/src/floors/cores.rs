//! Raw copies between host buffers: `memcpy` on one core or on both, and a payload inside the flag's cache line.

use std::sync::atomic::Ordering::{Relaxed, Release};

use ferrybench_memory::{Buffer, Copies, MemoryKind};
use ferrybench_ranks::Group;
use ferrybench_results::Benchmark;

use super::yard::Yard;
use super::{Mechanism, Trip};
use crate::error::Result;

/// The number of words that remain in a cache line after its flag.
const SPARE_WORDS: usize = 7;
/// The smallest message, in bytes, that is split between both cores. For smaller ones, splitting only adds a wait.
const SHORTEST_SHARED: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Way {
    /// The message travels in the same cache line as the flag.
    InLine,
    /// The sender copies the whole message.
    OneCore,
    /// Each rank copies half of the message.
    BothCores,
}

struct Cores {
    way: Way,
    /// The cache line that this rank writes. Its first word counts this rank's signals.
    ours: Buffer,
    /// The cache line that the peer writes, with the same layout.
    theirs: Buffer,
    told: u64,
    heard: u64,
}

/// Returns one mechanism for each copy method. Collective over the pair.
pub(super) fn all(pair: &Group) -> Result<Vec<Box<dyn Mechanism>>> {
    let new = |way| -> Result<Box<dyn Mechanism>> {
        let ours = Buffer::new(MemoryKind::Pinned, 8 * (1 + SPARE_WORDS), None)?;
        let theirs = Buffer::import(&pair.exchange(1 - pair.rank(), &ours.export()?)?, None)?;
        Ok(Box::new(Cores { way, ours, theirs, told: 0, heard: 0 }))
    };
    [Way::InLine, Way::OneCore, Way::BothCores].into_iter().map(new).collect()
}

impl Mechanism for Cores {
    fn name(&self, benchmark: Benchmark, len: usize) -> Option<&'static str> {
        match self.way {
            Way::InLine => (benchmark == Benchmark::Latency && len <= 8 * SPARE_WORDS).then_some("a cache line's flag"),
            Way::OneCore => Some("memcpy"),
            Way::BothCores => (len >= SHORTEST_SHARED).then_some("memcpy on both cores"),
        }
    }

    fn iterate(&mut self, yard: &Yard, trip: Trip) -> Result<()> {
        let rank = yard.pair.rank();
        match trip.benchmark {
            Benchmark::Latency => {
                (0..2).try_for_each(|sender| self.leg(yard, yard.copies(sender, trip), sender == rank))
            }
            Benchmark::Bibw => {
                if self.way == Way::BothCores {
                    // Each core copies the same amount as on its own, but as two halves that may each fit in its cache.
                    yard.copies(rank, trip).halves()[0].copy_on_host();
                    yard.copies(1 - rank, trip).halves()[1].copy_on_host();
                } else {
                    yard.copies(rank, trip).copy_on_host();
                }
                self.tell();
                self.hear(yard)
            }
            _ => {
                self.leg(yard, yard.copies(0, trip), rank == 0)?;
                // Without an acknowledgement, the sender would time only writes to its own cache.
                match (self.way, rank) {
                    (Way::BothCores, _) => Ok(()),
                    (_, 0) => self.hear(yard),
                    _ => {
                        self.tell();
                        Ok(())
                    }
                }
            }
        }
    }
}

impl Cores {
    /// Does this rank's part of moving messages in one direction.
    #[inline]
    fn leg(&mut self, yard: &Yard, copies: Copies, sends: bool) -> Result<()> {
        let (mut payload, len) = ([0_u64; SPARE_WORDS], copies.len);
        match (self.way, sends) {
            (Way::InLine, true) => {
                copies.from.buffer.read(copies.from.offset, &mut bytemuck::bytes_of_mut(&mut payload)[..len])?;
                self.ours.words()[1..].iter().zip(payload).for_each(|(word, value)| word.store(value, Relaxed));
                self.tell();
            }
            (Way::InLine, false) => {
                self.hear(yard)?;
                payload = std::array::from_fn(|word| self.theirs.words()[1 + word].load(Relaxed));
                copies.to.buffer.write(copies.to.offset, &bytemuck::bytes_of(&payload)[..len])?;
            }
            (Way::OneCore, true) => {
                copies.copy_on_host();
                self.tell();
            }
            (Way::OneCore, false) => self.hear(yard)?,
            (Way::BothCores, _) => {
                copies.halves()[usize::from(!sends)].copy_on_host();
                self.tell();
                self.hear(yard)?;
            }
        }
        Ok(())
    }

    #[inline]
    fn tell(&mut self) {
        self.told += 1;
        self.ours.words()[0].store(self.told, Release);
    }

    #[inline]
    fn hear(&mut self, yard: &Yard) -> Result<()> {
        self.heard += 1;
        yard.wait(&self.theirs.words()[0], self.heard, || Ok(()))
    }
}
