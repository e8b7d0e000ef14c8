//! A queue of cache lines in shared memory, from one process to one other.
//!
//! A line starts with a stamp that is stored last, so the reader polls the very line that carries
//! the data. The writer looks at the reader's position only when the ring seems full.

use std::hint;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ferrybench_memory::Buffer;

const LINES: u64 = 256;
const LINE_WORDS: usize = 8;
const NOTE_BITS: u32 = u16::BITS;
/// So many take about as long as a round trip between two cores.
const POLLS: usize = 16;
/// The word that holds the reader's position.
const CURSOR: usize = LINES as usize * LINE_WORDS;

/// The shared memory that a ring takes.
pub(super) const BYTES: usize = (CURSOR + 1) * 8;

/// What a line carries after its stamp.
pub(super) type Payload = [u64; LINE_WORDS - 1];

pub(super) struct Writer {
    memory: Buffer,
    written: u64,
    read: u64,
}

pub(super) struct Reader {
    memory: Buffer,
    read: u64,
}

#[inline]
fn line(memory: &Buffer, number: u64) -> &[AtomicU64] {
    &memory.words()[(number % LINES) as usize * LINE_WORDS..][..LINE_WORDS]
}

/// The note in a stamp, if that is the stamp of the line with this number.
#[inline(always)]
fn note_of(stamp: u64, number: u64) -> Option<u16> {
    (stamp >> NOTE_BITS == number + 1).then_some(stamp as u16)
}

impl Writer {
    pub(super) fn new(memory: Buffer) -> Self {
        Self { memory, written: 0, read: 0 }
    }

    /// Publishes a line for each payload, with a note of the caller's own, unless the ring has no room for all.
    #[inline(always)]
    pub(super) fn push(&mut self, note: u16, payloads: &[Payload]) -> bool {
        let end = self.written + payloads.len() as u64;
        if end - self.read > LINES {
            self.read = self.memory.words()[CURSOR].load(Acquire);
            if end - self.read > LINES {
                return false;
            }
        }
        for payload in payloads {
            let line = line(&self.memory, self.written);
            line[1..].iter().zip(payload).for_each(|(word, &value)| word.store(value, Relaxed));
            self.written += 1;
            line[0].store(self.written << NOTE_BITS | u64::from(note), Release);
        }
        true
    }
}

impl Reader {
    pub(super) fn new(memory: Buffer) -> Self {
        Self { memory, read: 0 }
    }

    /// The note of a line that lies so far ahead, once that is there.
    #[inline(always)]
    pub(super) fn peek(&self, ahead: usize) -> Option<u16> {
        let number = self.read + ahead as u64;
        note_of(line(&self.memory, number)[0].load(Acquire), number)
    }

    /// The note of the next line, if that comes within a few polls.
    #[inline(always)]
    pub(super) fn linger(&self) -> Option<u16> {
        let stamp = &line(&self.memory, self.read)[0];
        for _ in 0..POLLS {
            if let Some(note) = note_of(stamp.load(Acquire), self.read) {
                return Some(note);
            }
            hint::spin_loop();
        }
        None
    }

    /// The next line, which has been seen to be there.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Payload {
        let line = line(&self.memory, self.read);
        let payload = std::array::from_fn(|word| line[1 + word].load(Relaxed));
        self.read += 1;
        if self.read.is_multiple_of(LINES / 4) {
            self.memory.words()[CURSOR].store(self.read, Release);
        }
        payload
    }
}
