//! The payload pattern that messages carry, and the check that finds where a buffer differs from it.
//!
//! Each message is stored in a slot, between guard bytes. The pattern covers the whole slot and depends on the seed,
//! the sender, the message number and the offset. A source slot holds the pattern, and a destination slot is poisoned
//! with its bitwise complement. The check therefore always detects a byte that was not written, and a byte that was
//! copied from outside the source message.

mod device;
mod diagnosis;
mod host;
mod ledger;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::diagnosis::{Corruption, Diagnosis};
pub use self::ledger::MessageLog;
use crate::buffer::Buffer;
use crate::cuda::Gpu;
use crate::device::Stream;
use crate::error::Result;

/// The minimum number of guard bytes on each side of a message. The slot stride is a multiple of this.
const GUARD: usize = 256;
/// 2^64 divided by the golden ratio, which is the increment of the pattern's Weyl sequence.
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
/// The XOR mask that turns the pattern into the poison of a destination slot.
const POISON_MASK: u64 = !0;
/// The XOR mask that turns the pattern into the contents of a source that was overwritten after its send.
const OVERWRITE_MASK: u64 = 0x5A5A_5A5A_5A5A_5A5A;
/// The number of GPU clock cycles for which a delayed fill spins before it writes: about 200 µs, or 40 kernel launches.
const FILL_DELAY_CYCLES: u64 = 400_000;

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
    start: u64,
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

/// The location and extent of the wrong bytes in a received message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mismatch {
    /// The number of the message among all messages of its sender.
    pub message: u64,
    /// The offset of the first wrong byte from the start of the message. An offset outside the message is a guard byte.
    pub offset: i64,
    /// The number of bytes from the first wrong byte to the last, inclusive.
    pub extent: u64,
    /// The number of wrong bytes.
    pub bad_bytes: u64,
    /// Up to 8 expected bytes, starting at `offset`.
    pub expected: Vec<u8>,
    /// The bytes that were found instead of `expected`.
    pub actual: Vec<u8>,
}

/// The mismatches that a scan found in one slot. Positions count from the start of the slot.
#[derive(Clone, Copy, Default)]
struct ScanResult {
    /// The index of the first wrong 8-byte word.
    first_word: usize,
    /// The value that was read from that word.
    actual: u64,
    /// The byte offset just past the last wrong byte.
    end: u64,
    bad_bytes: u64,
}

/// Fills and checks slots. It uses the calling thread for host memory, and kernels on a stream that no transport uses
/// for GPU memory.
pub struct PatternChecker {
    device: Option<device::GpuScanner>,
}

/// Hashes `x` with the finalizer of SplitMix64.
fn mix(x: u64) -> u64 {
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
        let start = mix(self.id.wrapping_add(message.wrapping_mul(GOLDEN)));
        Pattern { start, mask: mix(start ^ self.id) }
    }
}

impl Pattern {
    /// Returns the little-endian word at word index `index` of a source slot.
    pub fn word(self, index: usize) -> u64 {
        self.scramble(self.state(index))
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

    /// Returns element `index` of a Weyl sequence, whose period is 2^64.
    #[inline(always)]
    fn state(self, index: usize) -> u64 {
        self.start.wrapping_add((index as u64).wrapping_mul(GOLDEN))
    }

    /// Turns a state into a pattern word. It uses a 32 by 32 to 64-bit multiplication, which every SIMD unit has.
    #[inline(always)]
    fn scramble(self, state: u64) -> u64 {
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

impl PatternChecker {
    /// Creates a checker for host buffers and, if `gpu` is given, for the GPU buffers that it can access.
    pub fn new(gpu: Option<&Gpu>) -> Result<Self> {
        Ok(Self { device: gpu.map(device::GpuScanner::new).transpose()? })
    }

    /// Writes the pattern to source slots, and waits until that is complete.
    pub fn fill(&self, buffer: &Buffer, slots: Slots, series: MessageSequence) -> Result<()> {
        self.write(buffer, slots, series, 0)
    }

    /// Makes every byte of destination slots differ from what [`fill`](Self::fill) writes, and waits until that is
    /// complete.
    pub fn poison(&self, buffer: &Buffer, slots: Slots, series: MessageSequence) -> Result<()> {
        self.write(buffer, slots, series, POISON_MASK)
    }

    /// Overwrites messages that have been sent, with bytes that a diagnosis recognizes if they reach the receiver. For
    /// a GPU buffer with a `stream`, it enqueues the write on that stream and does not wait.
    pub fn overwrite_source(
        &self,
        buffer: &Buffer,
        slots: Slots,
        series: MessageSequence,
        stream: Option<&Stream>,
    ) -> Result<()> {
        match self.scanner(buffer).zip(stream) {
            Some((scanner, stream)) => scanner.enqueue_fill(stream, buffer, (slots, series), OVERWRITE_MASK, 0),
            None => self.write(buffer, slots, series, OVERWRITE_MASK),
        }
    }

    /// Enqueues a kernel on `stream` that spins for about 200 µs and then fills the slots of a GPU buffer.
    pub fn fill_delayed(&self, buffer: &Buffer, slots: Slots, series: MessageSequence, stream: &Stream) -> Result<()> {
        let scanner = self.scanner(buffer).expect("a stream comes with a GPU");
        scanner.enqueue_fill(stream, buffer, (slots, series), 0, FILL_DELAY_CYCLES)
    }

    /// Launches a kernel in advance of the next [`check`](Self::check), which must be of the same slots. The kernel
    /// waits up to 10 ms for that check to begin, and then reads the end of the last slot at once.
    ///
    /// Without this, the check could miss an early completion, because a GPU copies megabytes in the time of one kernel
    /// launch. For a host buffer it does nothing.
    pub fn arm_early_check(&self, buffer: &Buffer, slots: Slots, series: MessageSequence) -> Result<()> {
        self.scanner(buffer).map_or(Ok(()), |scanner| scanner.arm_early_check(buffer, slots, series))
    }

    /// Checks that the messages have arrived in slots that were poisoned, and returns the first mismatch. It waits for
    /// no other work, and reads the last bytes first, because they are the most likely to be late.
    pub fn check(&self, buffer: &Buffer, slots: Slots, series: MessageSequence) -> Result<Option<Mismatch>> {
        let found = match self.scanner(buffer) {
            Some(scanner) => scanner.check(buffer, slots, series)?,
            None => host::check(buffer, slots, series)?,
        };
        Ok(found.map(|(index, result)| result.into_mismatch(series, index, slots.len)))
    }

    fn write(&self, buffer: &Buffer, slots: Slots, series: MessageSequence, invert: u64) -> Result<()> {
        match self.scanner(buffer) {
            Some(scanner) => scanner.fill(buffer, slots, series, invert),
            None => host::fill(buffer, slots, series, invert),
        }
    }

    fn scanner(&self, buffer: &Buffer) -> Option<&device::GpuScanner> {
        self.device.as_ref().filter(|_| !buffer.kind().is_host())
    }
}

impl ScanResult {
    /// Converts the scan result of slot `index` into a mismatch whose offsets count from the start of the message.
    fn into_mismatch(self, series: MessageSequence, index: usize, len: usize) -> Mismatch {
        let expected = series.pattern(index).received_word(self.first_word, len);
        let skipped = ((expected ^ self.actual).trailing_zeros() / 8) as usize;
        let first = self.first_word * 8 + skipped;
        let extent = self.end - first as u64;
        let shown = |word: u64| word.to_le_bytes().into_iter().skip(skipped).take(extent as usize).collect();
        Mismatch {
            message: series.first_message + index as u64,
            offset: first as i64 - GUARD as i64,
            extent,
            bad_bytes: self.bad_bytes,
            expected: shown(expected),
            actual: shown(self.actual),
        }
    }
}
