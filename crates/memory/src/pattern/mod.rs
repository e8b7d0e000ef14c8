//! The bytes that messages carry, and finding where a buffer departs from them.
//!
//! A message sits in a slot, between guard bytes. Its pattern covers the whole slot and depends on
//! the seed, the sender, the message's number and the offset. A source slot holds the pattern, and a
//! destination slot is poisoned with its complement. So every byte that was not written, and every
//! byte copied from beyond the source's ends, is certain to be wrong.

mod device;
mod diagnosis;
mod host;
mod ledger;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub use self::diagnosis::{Corruption, Diagnosis};
pub use self::ledger::Ledger;
use crate::buffer::Buffer;
use crate::cuda::Gpu;
use crate::device::Stream;
use crate::error::Result;

/// The least number of guard bytes on each side of a message. Slots lie a multiple of it apart.
const GUARD: usize = 256;
const GOLDEN: u64 = 0x9E37_79B9_7F4A_7C15;
/// The bits in which poison differs from the pattern, and those in which a source does once it is overwritten.
const POISONED: u64 = !0;
const SPOILED: u64 = 0x5A5A_5A5A_5A5A_5A5A;
/// What a slow kernel spends before it writes: about 200 µs, or forty launches.
const SLOW_CYCLES: u64 = 400_000;

/// Consecutive messages of one sender in one run.
#[derive(Clone, Copy, Debug)]
pub struct Series {
    /// The seed and the sender, mixed.
    pub id: u64,
    /// The number of the message in the first slot.
    pub first_message: u64,
}

/// The contents of one message's slot.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    start: u64,
    mask: u64,
}

/// A row of slots for messages of one length.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    /// The bytes of each message.
    pub len: usize,
    /// How many slots there are.
    pub count: usize,
    /// Where in the buffer the first message starts: any byte that leaves room for its guard.
    pub start: usize,
}

/// What was wrong with a message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mismatch {
    /// The message's number.
    pub message: u64,
    /// The first wrong byte, from the message's start. Outside the message, it is a guard byte.
    pub offset: i64,
    /// From the first wrong byte to the last, inclusive.
    pub extent: u64,
    /// How many bytes are wrong.
    pub bad_bytes: u64,
    /// Up to 8 bytes that belong at `offset`.
    pub expected: Vec<u8>,
    /// The bytes that were there.
    pub actual: Vec<u8>,
}

/// What a scan of one slot found, in bytes and words from the slot's start.
#[derive(Clone, Copy, Default)]
struct Damage {
    first_word: usize,
    actual: u64,
    end: u64,
    bad_bytes: u64,
}

/// Fills and checks slots: with kernels on a stream of its own, or with this thread.
pub struct Inspector {
    device: Option<device::Scanner>,
}

/// The finaliser of SplitMix64.
fn mix(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let x = (x ^ x >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    x ^ x >> 31
}

impl Series {
    /// The messages that `sender` sends, from its first.
    pub fn new(seed: u64, sender: usize) -> Self {
        Self { id: mix(mix(seed) ^ GOLDEN.wrapping_mul(sender as u64 + 1)), first_message: 0 }
    }

    /// Those from slot `index` on.
    pub fn from(self, index: usize) -> Self {
        Self { first_message: self.first_message + index as u64, ..self }
    }

    /// The pattern of the message in slot `index`.
    pub fn pattern(self, index: usize) -> Pattern {
        let message = self.first_message + index as u64;
        let start = mix(self.id.wrapping_add(message.wrapping_mul(GOLDEN)));
        Pattern { start, mask: mix(start ^ self.id) }
    }
}

impl Pattern {
    /// The little-endian word at `index` words into a source slot.
    pub fn word(self, index: usize) -> u64 {
        self.scramble(self.state(index))
    }

    /// That word in the destination, once a message of `len` bytes has landed.
    pub fn landed_word(self, index: usize, len: usize) -> u64 {
        let (at, end) = (index * 8, GUARD + len);
        let guard = match end.saturating_sub(at) {
            _ if at < GUARD => !0,
            inside @ 0..8 => !0 << (8 * inside),
            _ => 0,
        };
        self.word(index) ^ guard
    }

    /// A Weyl sequence, which takes 2^64 words to repeat.
    #[inline(always)]
    fn state(self, index: usize) -> u64 {
        self.start.wrapping_add((index as u64).wrapping_mul(GOLDEN))
    }

    /// Uses the one widening multiplication that every vector unit has.
    #[inline(always)]
    fn scramble(self, state: u64) -> u64 {
        ((state & 0xFFFF_FFFF) * (state >> 32)) ^ state.rotate_left(32) ^ self.mask
    }
}

impl Slots {
    /// The most slots in a row.
    pub const MAX_COUNT: usize = 1 << 15;
    /// As aligned as the smallest page.
    pub const USUAL_START: usize = 4096;
    /// The lowest start.
    pub const GUARD: usize = GUARD;

    /// A row with the usual start.
    pub fn new(len: usize, count: usize) -> Self {
        Self { len, count, start: Self::USUAL_START }
    }

    /// Some of its slots, as a row of their own.
    pub fn part(self, slots: Range<usize>) -> Self {
        Self { count: slots.len(), start: self.message_offset(slots.start), ..self }
    }

    /// From one message's start to the next.
    pub fn stride(self) -> usize {
        self.len.next_multiple_of(GUARD) + 2 * GUARD
    }

    /// Where the message of slot `index` starts.
    pub fn message_offset(self, index: usize) -> usize {
        self.start + index * self.stride()
    }

    /// The size of a buffer that holds the row.
    pub fn buffer_size(self) -> usize {
        self.message_offset(self.count)
    }

    /// Where slot `index` starts, with its guard bytes.
    pub fn slot_offset(self, index: usize) -> usize {
        self.message_offset(index) - GUARD
    }
}

impl Inspector {
    /// An inspector for host buffers and, given a GPU, for the device buffers that it reaches.
    pub fn new(gpu: Option<&Gpu>) -> Result<Self> {
        Ok(Self { device: gpu.map(device::Scanner::new).transpose()? })
    }

    /// Writes messages to be sent, and returns when they are there.
    pub fn fill(&self, buffer: &Buffer, slots: Slots, series: Series) -> Result<()> {
        self.write(buffer, slots, series, 0)
    }

    /// Makes every byte differ from what [`fill`](Self::fill) writes, and returns when it does.
    pub fn poison(&self, buffer: &Buffer, slots: Slots, series: Series) -> Result<()> {
        self.write(buffer, slots, series, POISONED)
    }

    /// Overwrites messages that have been sent, with bytes that tell of it if they arrive. Given a stream, a GPU
    /// does it there and this does not wait.
    pub fn spoil(&self, buffer: &Buffer, slots: Slots, series: Series, stream: Option<&Stream>) -> Result<()> {
        match self.scanner(buffer).zip(stream) {
            Some((scanner, stream)) => scanner.queue_fill(stream, buffer, (slots, series), SPOILED, 0),
            None => self.write(buffer, slots, series, SPOILED),
        }
    }

    /// Queues a kernel that takes its time before it writes messages to a device buffer.
    pub fn fill_slowly(&self, buffer: &Buffer, slots: Slots, series: Series, stream: &Stream) -> Result<()> {
        let scanner = self.scanner(buffer).expect("a stream comes with a GPU");
        scanner.queue_fill(stream, buffer, (slots, series), 0, SLOW_CYCLES)
    }

    /// Gives the next [`check`](Self::check), which must be of the same slots, a head start: a kernel
    /// waits for it, for up to 10 ms, and then reads the end of the last slot. Launching one takes
    /// longer than a GPU needs to copy megabytes. The CPU needs no such start.
    pub fn watch(&self, buffer: &Buffer, slots: Slots, series: Series) -> Result<()> {
        self.scanner(buffer).map_or(Ok(()), |scanner| scanner.watch(buffer, slots, series))
    }

    /// Checks that the messages have landed in poisoned slots. It waits for no other work, and reads
    /// the last bytes first, which are the likeliest to be late.
    pub fn check(&self, buffer: &Buffer, slots: Slots, series: Series) -> Result<Option<Mismatch>> {
        let found = match self.scanner(buffer) {
            Some(scanner) => scanner.check(buffer, slots, series)?,
            None => host::check(buffer, slots, series)?,
        };
        Ok(found.map(|(index, damage)| damage.describe(series, index, slots.len)))
    }

    fn write(&self, buffer: &Buffer, slots: Slots, series: Series, invert: u64) -> Result<()> {
        match self.scanner(buffer) {
            Some(scanner) => scanner.fill(buffer, slots, series, invert),
            None => host::fill(buffer, slots, series, invert),
        }
    }

    fn scanner(&self, buffer: &Buffer) -> Option<&device::Scanner> {
        self.device.as_ref().filter(|_| !buffer.kind().is_host())
    }
}

impl Damage {
    fn describe(self, series: Series, index: usize, len: usize) -> Mismatch {
        let expected = series.pattern(index).landed_word(self.first_word, len);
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
