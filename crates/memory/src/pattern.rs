//! The payload pattern that messages carry. The kernels compute it on the GPU, and the `validate` crate on the CPU.
//!
//! A slot is the part of a buffer that holds one message and the guard bytes on both sides of it. The pattern covers
//! the whole slot and depends on the seed, the sender, the message number and the offset. A source slot holds the
//! pattern, and a destination slot is poisoned with its bitwise complement. The check therefore always detects a
//! message byte that was not written, and a guard byte that a too long copy has overwritten with the source's guard
//! byte.

use std::ops::Range;

/// The minimum number of guard bytes on each side of a message. The slot stride is a multiple of this.
const GUARD: usize = 256;
/// 2^64 divided by the golden ratio, which is the increment of the pattern's Weyl sequence.
pub(crate) const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
/// The XOR mask that turns the pattern into the poison of a destination slot.
pub const POISON_MASK: u64 = !0;
/// The XOR mask with which a sender overwrites its source buffer once the send is complete. A receiver that sees these
/// bytes got data that was read too late.
pub const OVERWRITE_MASK: u64 = 0x5A5A_5A5A_5A5A_5A5A;

/// Identifies consecutive messages of one sender in one run, and so determines their patterns.
#[derive(Clone, Copy, Debug)]
pub struct MessageSequence {
    /// A hash of the run's seed and the sender's rank.
    pub id: u64,
    /// The number of the message in the first slot.
    pub first_message: u64,
}

/// The generator of the contents of one message's slot.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    state: u64,
    mask: u64,
}

/// The layout of consecutive slots in a buffer. Each slot holds one message, with guard bytes on both sides.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    /// The length of each message, in bytes.
    pub len: usize,
    /// The number of slots.
    pub count: usize,
    /// The byte offset of the first message in the buffer. It needs no alignment, but must be at least [`Self::GUARD`].
    pub start: usize,
}

/// The mismatches that a scan found in one slot. Positions count from the start of the slot.
#[derive(Clone, Copy, Default)]
pub struct ScanResult {
    /// The index of the first wrong 8-byte word.
    pub first_word: usize,
    /// The value that was read from that word.
    pub actual: u64,
    /// The byte offset just past the last wrong byte.
    pub end: u64,
    /// The number of wrong bytes.
    pub bad_bytes: u64,
}

/// Hashes `x` with the finalizer of SplitMix64.
#[inline(always)]
pub(crate) fn mix(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}

impl MessageSequence {
    /// Returns the sequence of all messages that rank `sender` sends in a run with this seed.
    pub fn new(seed: u64, sender: usize) -> Self {
        Self { id: mix(mix(seed) ^ GOLDEN.wrapping_mul(sender as u64 + 1)), first_message: 0 }
    }

    /// Returns the sequence that starts at the message in slot `index`.
    pub fn starting_at(self, index: usize) -> Self {
        Self { first_message: self.first_message + index as u64, ..self }
    }

    /// Returns the pattern of the message in slot `index`.
    pub fn pattern(self, index: usize) -> Pattern {
        let message = self.first_message + index as u64;
        let state = mix(self.id.wrapping_add(message.wrapping_mul(GOLDEN)));
        Pattern { state, mask: mix(state ^ self.id) }
    }
}

impl Pattern {
    /// Returns the little-endian word at word index `index` of a source slot.
    pub fn word(self, index: usize) -> u64 {
        self.skip(index).next_word()
    }

    /// Returns the word at `index` of a destination slot after a message of `len` bytes has arrived. The guard bytes
    /// still hold their poison.
    pub fn received_word(self, index: usize, len: usize) -> u64 {
        let (at, end) = (index * 8, GUARD + len);
        let guard = match end.saturating_sub(at) {
            _ if at < GUARD => !0,
            inside @ 0..8 => !0 << (8 * inside),
            _ => 0,
        };
        self.word(index) ^ guard
    }

    /// Returns the pattern that has every word XORed with `mask`.
    #[inline(always)]
    pub fn xor(self, mask: u64) -> Self {
        Self { mask: self.mask ^ mask, ..self }
    }

    /// Returns the pattern that starts `words` words later. Its state is a Weyl sequence, whose period is 2^64.
    #[inline(always)]
    pub fn skip(self, words: usize) -> Self {
        Self { state: self.state.wrapping_add((words as u64).wrapping_mul(GOLDEN)), ..self }
    }

    /// Returns the first word and advances past it. A loop over this vectorizes, because it needs only a 32 by 32 to
    /// 64-bit multiplication, which every SIMD unit has.
    #[inline(always)]
    pub fn next_word(&mut self) -> u64 {
        let state = self.state;
        self.state = state.wrapping_add(GOLDEN);
        ((state & 0xFFFF_FFFF) * (state >> 32)) ^ state.rotate_left(32) ^ self.mask
    }
}

impl Slots {
    /// The maximum number of slots in one layout.
    pub const MAX_COUNT: usize = 1 << 15;
    /// The default offset of the first message, which aligns it to a 4 KiB page.
    pub const DEFAULT_START: usize = 4096;
    /// The number of guard bytes before each message, which is also the lowest valid `start`.
    pub const GUARD: usize = GUARD;

    /// Returns a layout of `count` messages of `len` bytes that starts at the default offset.
    pub fn new(len: usize, count: usize) -> Self {
        Self { len, count, start: Self::DEFAULT_START }
    }

    /// Returns the layout that consists of the given range of these slots.
    pub fn slice(self, slots: Range<usize>) -> Self {
        Self { count: slots.len(), start: self.message_offset(slots.start), ..self }
    }

    /// Returns the distance between the starts of consecutive messages, in bytes.
    pub fn stride(self) -> usize {
        self.len.next_multiple_of(GUARD) + 2 * GUARD
    }

    /// Returns the byte offset of the message in slot `index`.
    pub fn message_offset(self, index: usize) -> usize {
        self.start + index * self.stride()
    }

    /// Returns a buffer size, in bytes, that holds all the slots.
    pub fn buffer_size(self) -> usize {
        self.message_offset(self.count)
    }

    /// Returns the byte offset of slot `index`, including its leading guard bytes.
    pub fn slot_offset(self, index: usize) -> usize {
        self.message_offset(index) - GUARD
    }
}
