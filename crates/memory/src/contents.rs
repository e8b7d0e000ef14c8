//! The data of collective and one-sided calls, which `kernels/contents.cu` computes in the same way on the GPU.
//!
//! Every byte is a function of the seed, the number of the call, the ranks involved and its position, so a rank can
//! compute what it must receive without communicating.
//!
//! The contributions to a reduction are the differences between consecutive members of an increasing random sequence.
//! Their sum is therefore the last member, which costs one hash whatever the number of ranks. They are nonnegative
//! integers whose total fits in the datatype without rounding, so the sum is exact in any order.

use bytemuck::Zeroable;

use crate::cuda::abi::contents::{BLOCKS, CONTRIBUTION, ContentsJob, SUM};
use crate::pattern::{GOLDEN, mix};

/// The bytes of a range of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contents {
    /// The seed of the run.
    pub seed: u32,
    /// The number of the call that the data is for. Each call has different data.
    pub call: u64,
    /// What the bytes mean.
    pub data: Data,
    /// The length in bytes.
    pub len: usize,
    /// Which bytes are replaced by their complement, so that they differ from the data until it has arrived.
    pub poison: Poison,
}

/// The kinds of data that a call moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Data {
    /// Consecutive blocks of `block_len` bytes, each of which one rank sends.
    #[allow(missing_docs)]
    Blocks { block_len: usize, sender: BlockRank, receiver: BlockRank },
    /// The vector that `rank` contributes to a sum.
    #[allow(missing_docs)]
    Contribution { reduction: Reduction, rank: usize },
    /// The sum of all contributions, from byte `start` of the vector on.
    #[allow(missing_docs)]
    Sum { reduction: Reduction, start: usize },
}

/// The sender or the receiver of the blocks in a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockRank {
    /// The same rank for every block.
    One(usize),
    /// Rank n for block n.
    Each,
    /// No particular rank, as for the receiver of a broadcast.
    Any,
}

/// The elements of a sum, and the number of ranks that contribute to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Reduction {
    pub element: Element,
    pub ranks: usize,
}

/// The type of the elements of a sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Element {
    Int8,
    Int32,
    Float32,
}

/// The part of a range that is poisoned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Poison {
    /// The range holds the data.
    None,
    /// Every byte differs from the data.
    All,
    /// Only the block with this index holds the data, as before an in-place gather.
    AllButBlock(usize),
}

impl Element {
    /// Returns the size in bytes.
    pub fn bytes(self) -> usize {
        if self == Self::Int8 { 1 } else { 4 }
    }

    /// Returns the number of bits of the largest sum. It leaves out the sign bit, because some libraries saturate
    /// instead of wrapping. A float has one bit to spare, so that a sum with a contribution counted twice is exact too.
    fn sum_bits(self) -> u32 {
        match self {
            Self::Int8 => 7,
            Self::Int32 => 31,
            Self::Float32 => 23,
        }
    }

    /// Returns the value of the element that `bytes` starts with.
    pub fn value(self, bytes: &[u8]) -> f64 {
        let word = || bytes[..4].try_into().expect("four bytes");
        match self {
            Self::Int8 => (bytes[0] as i8).into(),
            Self::Int32 => i32::from_le_bytes(word()).into(),
            Self::Float32 => f32::from_le_bytes(word()).into(),
        }
    }
}

impl Reduction {
    /// Returns the number of ranks whose contribution to one element is not zero. It is less than all of them only for
    /// bytes and more than 31 ranks. The ranks then take turns from one 8-byte word to the next.
    pub fn contributors(self) -> usize {
        self.ranks.min((1 << (self.element.sum_bits() - 2)) - 1)
    }

    /// Returns a word whose elements all hold the mean contribution: the largest power of two that leaves room.
    fn units(self) -> u64 {
        let unit = (1_u64 << self.element.sum_bits()) / (self.contributors() as u64 + 1).next_power_of_two();
        unit * if self.element == Element::Int8 { 0x0101_0101_0101_0101 } else { 0x1_0000_0001 }
    }
}

impl BlockRank {
    /// Returns the rank for the block with this index.
    pub fn of_block(self, block: usize) -> Option<usize> {
        match self {
            Self::One(rank) => Some(rank),
            Self::Each => Some(block),
            Self::Any => None,
        }
    }

    fn first_and_step(self) -> (u64, u64) {
        (self.of_block(0).map_or(u32::MAX.into(), |rank| rank as u64), u64::from(self == Self::Each))
    }
}

impl Contents {
    /// Writes the bytes from `offset` on to `bytes`.
    pub fn generate(&self, offset: usize, bytes: &mut [u8]) {
        self.job(0).generate(offset, bytes);
    }

    /// Describes the contents to a kernel that finds them at `address`.
    pub(crate) fn job(&self, address: u64) -> ContentsJob {
        let (poison, kept_block) = match self.poison {
            Poison::None => (0, 0),
            Poison::All => (!0, !0),
            Poison::AllButBlock(block) => (!0, block as u64),
        };
        let (key, len) = (hash(mix(self.seed.into()), self.call), self.len as u64);
        let job = ContentsJob { address, len, key, poison, kept_block, block_len: !0, ..ContentsJob::zeroed() };
        let of_reduction = |kind, reduction: Reduction| ContentsJob {
            kind,
            ranks: reduction.ranks as u64,
            contributors: reduction.contributors() as u64,
            units: reduction.units(),
            is_float: (reduction.element == Element::Float32).into(),
            ..job
        };
        match self.data {
            Data::Blocks { block_len, sender, receiver } => {
                let [(sender, sender_step), (receiver, receiver_step)] =
                    [sender, receiver].map(BlockRank::first_and_step);
                let block_len = block_len.max(1) as u64;
                ContentsJob { kind: BLOCKS, block_len, sender, sender_step, receiver, receiver_step, ..job }
            }
            Data::Contribution { reduction, rank } => {
                ContentsJob { sender: rank as u64, ..of_reduction(CONTRIBUTION, reduction) }
            }
            Data::Sum { reduction, start } => ContentsJob { start: start as u64, ..of_reduction(SUM, reduction) },
        }
    }
}

#[inline(always)]
fn hash(key: u64, index: u64) -> u64 {
    mix(key.wrapping_add((index + 1).wrapping_mul(GOLDEN)))
}

impl ContentsJob {
    /// Writes the bytes from `offset` on to `bytes`.
    pub fn generate(&self, mut offset: usize, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let (block, at) = (offset as u64 / self.block_len, offset as u64 % self.block_len);
            let (part, rest) = bytes.split_at_mut((self.block_len - at).min(bytes.len() as u64) as usize);
            self.generate_block(block, self.start + at, part);
            (offset, bytes) = (offset + part.len(), rest);
        }
    }

    fn generate_block(&self, block: u64, at: u64, bytes: &mut [u8]) {
        let poison = if block == self.kept_block { 0 } else { self.poison };
        if self.kind == BLOCKS {
            let key = hash(self.key, self.sender + block * self.sender_step);
            let key = hash(key, self.receiver + block * self.receiver_step);
            return write_words(at, bytes, |index| hash(key, index) ^ poison);
        }
        let encode = |word: u64| {
            let float = |half: u64| u64::from((half as u32 as f32).to_bits());
            poison ^ if self.is_float == 0 { word } else { float(word >> 32) << 32 | float(word) }
        };
        let contribution = |place| {
            let (before, after) = (self.partial_sum(place), self.partial_sum(place + 1));
            move |index| after(index) - before(index)
        };
        if self.kind == SUM {
            let sum = self.partial_sum(self.contributors);
            write_words(at, bytes, |index| encode(sum(index)));
        } else if self.contributors == self.ranks {
            let own = contribution(self.sender);
            write_words(at, bytes, |index| encode(own(index)));
        } else {
            write_words(at, bytes, |index| {
                let place = (self.sender + (self.key >> 32) + index * self.contributors) % self.ranks;
                encode(if place < self.contributors { contribution(place)(index) } else { 0 })
            });
        }
    }

    /// Returns the function from the index of a word to the sum of the first `count` contributions to it.
    #[inline(always)]
    fn partial_sum(&self, count: u64) -> impl Fn(u64) -> u64 + use<> {
        let (key, whole_units) = (hash(self.key, count), count * self.units);
        let below_unit = if count == 0 { 0 } else { self.units - (self.units >> self.units.trailing_zeros()) };
        move |index| whole_units + (hash(key, index) & below_unit)
    }
}

/// Fills `bytes` from a sequence of little-endian words, starting with byte `at` of that sequence.
#[inline(always)]
fn write_words(at: u64, bytes: &mut [u8], word: impl Fn(u64) -> u64) {
    let (head, rest) = bytes.split_at_mut(bytes.len().min(at.wrapping_neg() as usize % 8));
    head.copy_from_slice(&word(at / 8).to_le_bytes()[at as usize % 8..][..head.len()]);
    let ((whole, tail), first) = (rest.as_chunks_mut::<8>(), at.div_ceil(8));
    tail.copy_from_slice(&word(first + whole.len() as u64).to_le_bytes()[..tail.len()]);
    for (index, bytes) in whole.iter_mut().enumerate() {
        *bytes = word(first + index as u64).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn bytes_of(data: Data, call: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        Contents { seed: 7, call, data, len, poison: Poison::None }.generate(0, &mut bytes);
        bytes
    }

    fn values(element: Element, data: Data, len: usize) -> Vec<f64> {
        bytes_of(data, 3, len).chunks(element.bytes()).map(|bytes| element.value(bytes)).collect()
    }

    #[test]
    fn contributions_are_nonnegative_and_add_up_to_a_sum_that_the_type_holds_exactly() {
        for element in [Element::Int8, Element::Int32, Element::Float32] {
            for ranks in [2, 3, 4, 31, 32, 100, 4096] {
                let (reduction, len) = (Reduction { element, ranks }, 8 * ranks.div_ceil(31) + 4);
                let mut total = vec![0.0; len / element.bytes()];
                for rank in 0..ranks {
                    let own = values(element, Data::Contribution { reduction, rank }, len);
                    assert!(own.iter().all(|&value| value >= 0.0 && value.fract() == 0.0));
                    assert!(own.iter().any(|&value| value > 0.0), "rank {rank} of {ranks} contributes nothing");
                    total.iter_mut().zip(own).for_each(|(total, value)| *total += value);
                }
                assert_eq!(total, values(element, Data::Sum { reduction, start: 0 }, len), "{reduction:?}");
                assert!(total.iter().all(|&sum| sum < f64::from(1_u32 << element.sum_bits())));
            }
        }
    }

    #[test]
    fn data_differs_by_rank_position_and_call() {
        let reduction = Reduction { element: Element::Int8, ranks: 3 };
        let blocks = |rank| Data::Blocks { block_len: 64, sender: BlockRank::One(rank), receiver: BlockRank::Each };
        let all = (0..3).flat_map(|rank| [blocks(rank), Data::Contribution { reduction, rank }]);
        let bytes: Vec<_> = all.flat_map(|data| (0..4).flat_map(move |call| bytes_of(data, call, 192))).collect();
        assert_eq!(bytes.chunks(8).collect::<HashSet<_>>().len(), bytes.len() / 8);
    }

    #[test]
    fn a_block_is_the_same_for_its_sender_and_its_receiver_at_any_alignment() {
        let blocks = |sender, receiver| bytes_of(Data::Blocks { block_len: 13, sender, receiver }, 0, 39);
        assert_eq!(
            blocks(BlockRank::One(1), BlockRank::Each)[26..],
            blocks(BlockRank::Each, BlockRank::One(2))[13..26]
        );
        let sum = |start, len| {
            bytes_of(Data::Sum { reduction: Reduction { element: Element::Int8, ranks: 5 }, start }, 0, len)
        };
        assert_eq!([&sum(0, 40)[11..], &sum(0, 40)[3..5]], [sum(11, 29), sum(3, 2)]);
    }
}
