//! Classifies a mismatch as a kind of corruption. It uses only the received bytes and the log of recent messages, so it
//! works for any transport.

use std::cmp::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::ledger::{Ledger, Origin, Stray};
use super::{GUARD, Inspector, Mismatch, POISONED, SPOILED, Series, Slots};
use crate::buffer::Buffer;
use crate::error::Result;

/// The longest time to wait for bytes that have not arrived.
const PATIENCE: Duration = Duration::from_millis(200);
/// The time between two checks of a message while waiting for its bytes.
const GLANCE: Duration = Duration::from_millis(2);
/// The maximum number of bytes to examine, from the start of the corrupt range.
const SAMPLE: usize = 1 << 20;
/// The shortest run of bytes that contains a whole 8-byte pattern word at any alignment.
const TRACEABLE: usize = 15;

/// A kind of corruption. Its `Display` text is the name that every command prints.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[allow(missing_docs)]
pub enum Corruption {
    #[strum(to_string = "never written")]
    NeverWritten,
    #[strum(to_string = "an earlier message")]
    EarlierMessage,
    #[strum(to_string = "another slot's message")]
    OtherSlot,
    #[strum(to_string = "another sender's message")]
    OtherSender,
    #[strum(to_string = "shifted chunks")]
    Shifted,
    #[strum(to_string = "swapped chunks")]
    Swapped,
    #[strum(to_string = "truncated")]
    Truncated,
    #[strum(to_string = "flipped bits")]
    FlippedBits,
    #[strum(to_string = "overrun")]
    Overrun,
    #[strum(to_string = "early completion")]
    EarlyCompletion,
    #[strum(to_string = "unknown bytes")]
    Unknown,
}

/// The classification of a corrupt message.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    /// The kind of corruption that the bytes indicate.
    pub kind: Corruption,
    /// A phrase for the user that states the observation behind the classification.
    pub evidence: String,
}

/// One message in its destination slot.
#[derive(Clone, Copy)]
struct Message<'a> {
    buffer: &'a Buffer,
    slots: Slots,
    series: Series,
}

/// The start of the corrupt range of a message, excluding guard bytes.
struct Sample {
    /// The offset of the sample from the start of the message, in bytes.
    offset: usize,
    bytes: Vec<u8>,
    /// For each byte, the XOR of its actual and its expected value.
    errors: Vec<u8>,
}

impl Inspector {
    /// Classifies a mismatch that [`check`](Self::check) found in these slots, which must not have been reused since.
    /// `window` is the number of the first message that was posted in the same window as the corrupt one.
    ///
    /// It checks the message again for up to 200 ms, to detect bytes that arrive late.
    pub fn diagnose(
        &self,
        buffer: &Buffer,
        (slots, series): (Slots, Series),
        mismatch: &Mismatch,
        window: u64,
        ledger: &Ledger,
    ) -> Result<Diagnosis> {
        let index = (mismatch.message - series.first_message) as usize;
        let message = Message { buffer, slots: slots.part(index..index + 1), series: series.from(index) };
        let (start, mut before) = (Instant::now(), mismatch.clone());
        loop {
            sleep(GLANCE);
            let Some(now) = self.check(buffer, message.slots, message.series)? else {
                return Ok(Corruption::EarlyCompletion.because("correct a moment later"));
            };
            let sample = message.sample(&now)?;
            let is_settled = now == before && !sample.is_unwritten();
            if is_settled || start.elapsed() > PATIENCE {
                return message.judge(&now, &sample, window, ledger);
            }
            before = now;
        }
    }
}

impl Message<'_> {
    fn sample(self, damage: &Mismatch) -> Result<Sample> {
        let inside = |offset: i64| offset.clamp(0, self.slots.len as i64) as usize;
        // Include one more byte on each side, because a foreign byte may equal the expected one by chance.
        let (offset, end) = (inside(damage.offset - 1), inside(damage.offset + damage.extent as i64 + 1));
        let bytes = self.read(offset, (end - offset).min(SAMPLE))?;
        let errors = (offset..).zip(&bytes).map(|(offset, byte)| byte ^ self.right_byte(offset)).collect();
        Ok(Sample { offset, bytes, errors })
    }

    fn judge(self, damage: &Mismatch, sample: &Sample, window: u64, ledger: &Ledger) -> Result<Diagnosis> {
        let (len, wrong) = (self.slots.len, sample.wrong().count());
        let bits: usize = sample.wrong().map(|error| error.count_ones() as usize).sum();
        // A byte from another message differs in four bits on average, and in exactly one bit in 3% of cases.
        let few_bits = if len < 8 { wrong } else { 2 * wrong };
        Ok(if wrong == 0 {
            let side = if damage.offset < 0 { "before" } else { "after" };
            Corruption::Overrun.because(format!("{} B written {side} the message", damage.bad_bytes))
        } else if sample.is_unwritten() {
            match damage.bad_bytes {
                all if all == len as u64 => Corruption::NeverWritten.because("no byte of it arrived"),
                tail if damage.offset + tail as i64 == len as i64 => {
                    Corruption::Truncated.because(format!("only {} of its {len} B arrived", damage.offset))
                }
                part => Corruption::NeverWritten.because(format!("{part} of its {len} B did not arrive")),
            }
        } else if sample.strays().next().is_none() {
            Corruption::EarlyCompletion.because("its source was read after its send had completed")
        } else if bits <= few_bits {
            let whole = if wrong as u64 == damage.bad_bytes { "" } else { "at least " };
            Corruption::FlippedBits
                .because(format!("{whole}{bits} bit{} in {wrong} B", if bits == 1 { "" } else { "s" }))
        } else {
            match ledger.trace(&sample.probes(), self.slots, self.series) {
                Some(origin) => self.stray(origin, window, ledger)?,
                None if wrong < TRACEABLE => Corruption::Unknown.because("too few to trace"),
                None if sample.strays().all(|at| sample.bytes[at] == 0) => Corruption::Unknown.because("zeros"),
                None => Corruption::Unknown.because("they belong to no recent message"),
            }
        })
    }

    /// Classifies bytes that have been traced to `origin`.
    fn stray(self, origin: Origin, window: u64, ledger: &Ledger) -> Result<Diagnosis> {
        let Origin { sender, message, offset, found_at } = origin;
        let kind = match message.cmp(&self.series.first_message) {
            _ if Some(sender) != ledger.sender(self.series) => Corruption::OtherSender,
            Ordering::Equal if self.holds_at(offset, found_at)? => {
                return Ok(
                    Corruption::Swapped.because(format!("offsets {found_at} and {offset} hold each other's bytes"))
                );
            }
            Ordering::Equal => {
                return Ok(Corruption::Shifted.because(format!("offset {found_at} holds the bytes of offset {offset}")));
            }
            _ if message < window => Corruption::EarlierMessage,
            _ => Corruption::OtherSlot,
        };
        let shift = if offset == found_at { String::new() } else { format!("offset {offset} of ") };
        Ok(kind.because(format!("offset {found_at} holds {shift}message {message} from rank {sender}")))
    }

    /// Returns whether the 8 bytes at `offset` are those that belong at offset `home` of the same message.
    fn holds_at(self, offset: i64, home: i64) -> Result<bool> {
        let is_inside = (0..=self.slots.len as i64 - 8).contains(&offset);
        let expected = (home as usize..).take(8).map(|offset| self.right_byte(offset));
        Ok(is_inside && self.read(offset as usize, 8)?.into_iter().eq(expected))
    }

    fn read(self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.buffer.read(self.slots.start + offset, &mut bytes).map(|()| bytes)
    }

    fn right_byte(self, offset: usize) -> u8 {
        self.series.pattern(0).word((GUARD + offset) / 8).to_le_bytes()[offset % 8]
    }
}

impl Sample {
    fn wrong(&self) -> impl Iterator<Item = u8> {
        self.errors.iter().copied().filter(|&error| error != 0)
    }

    /// Returns whether some bytes are wrong and all of those still hold the poison value.
    fn is_unwritten(&self) -> bool {
        self.wrong().next().is_some() && self.wrong().all(|error| error == POISONED as u8)
    }

    /// Returns the indices of the bytes that are not the expected value, the poison, or the overwritten source.
    fn strays(&self) -> impl Iterator<Item = usize> {
        (0..self.errors.len()).filter(|&at| ![0, POISONED as u8, SPOILED as u8].contains(&self.errors[at]))
    }

    /// Returns words to trace from the start, middle and end of the foreign bytes, which may come from several
    /// messages.
    fn probes(&self) -> Vec<Stray> {
        let strays: Vec<_> = self.strays().collect();
        let starts = [0, strays.len() / 2, strays.len().saturating_sub(TRACEABLE)].map(|nth| strays[nth]);
        let probe = |at: usize| {
            let word = u64::from_le_bytes(*self.bytes.get(at..)?.first_chunk()?);
            Some(Stray { word, at: GUARD + self.offset + at })
        };
        starts.into_iter().flat_map(|start| start..start + 8).filter_map(probe).collect()
    }
}

impl Corruption {
    fn because(self, evidence: impl Into<String>) -> Diagnosis {
        Diagnosis { kind: self, evidence: evidence.into() }
    }
}
