//! Classifies a mismatch as a kind of corruption. It uses only the received bytes and the log of recent messages, so it
//! works for any transport.

use std::cmp::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ferrybench_memory::{Buffer, MessageSequence, OVERWRITE_MASK, POISON_MASK, Result, Slots};

use crate::checker::{Mismatch, PatternChecker};
use crate::message_log::{MessageLog, UnexpectedWord, WordOrigin};

/// The longest time to wait for bytes that have not arrived.
const LATE_DATA_TIMEOUT: Duration = Duration::from_millis(200);
/// The time between two checks of a message while waiting for its bytes.
const RECHECK_INTERVAL: Duration = Duration::from_millis(2);
/// The maximum number of bytes to examine, from the start of the corrupt range.
const MAX_SAMPLE_BYTES: usize = 1 << 20;
/// The shortest run of bytes that contains a whole 8-byte pattern word at any alignment.
const MIN_TRACEABLE_BYTES: usize = 15;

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

/// One message in its destination slot, which is the part of the buffer that holds the message and its guard bytes.
#[derive(Clone, Copy)]
struct ReceivedMessage<'a> {
    buffer: &'a Buffer,
    slots: Slots,
    sequence: MessageSequence,
}

/// The start of the corrupt range of a message, excluding guard bytes.
struct CorruptSample {
    /// The offset of the sample from the start of the message, in bytes.
    offset: usize,
    bytes: Vec<u8>,
    /// For each byte, the XOR of its actual and its expected value.
    errors: Vec<u8>,
}

impl PatternChecker {
    /// Classifies a mismatch that [`check`](Self::check) found in these slots, which must not have been reused since.
    /// `window` is the number of the first message that was posted in the same window as the corrupt one.
    ///
    /// It checks the message again for up to 200 ms, to detect bytes that arrive late.
    pub fn diagnose(
        &self,
        buffer: &Buffer,
        (slots, sequence): (Slots, MessageSequence),
        mismatch: &Mismatch,
        window: u64,
        log: &MessageLog,
    ) -> Result<Diagnosis> {
        let index = (mismatch.message - sequence.first_message) as usize;
        let message =
            ReceivedMessage { buffer, slots: slots.slice(index..index + 1), sequence: sequence.starting_at(index) };
        let (start, mut before) = (Instant::now(), mismatch.clone());
        loop {
            sleep(RECHECK_INTERVAL);
            let Some(now) = self.check(buffer, message.slots, message.sequence)? else {
                return Ok(Corruption::EarlyCompletion.with_evidence("correct a moment later"));
            };
            let sample = message.sample(&now)?;
            let is_stable = now == before && !sample.is_unwritten();
            if is_stable || start.elapsed() > LATE_DATA_TIMEOUT {
                return message.classify(&now, &sample, window, log);
            }
            before = now;
        }
    }
}

impl ReceivedMessage<'_> {
    fn sample(self, mismatch: &Mismatch) -> Result<CorruptSample> {
        let inside = |offset: i64| offset.clamp(0, self.slots.len as i64) as usize;
        // Include one more byte on each side, because a byte from elsewhere may equal the expected one by chance.
        let (offset, end) = (inside(mismatch.offset - 1), inside(mismatch.offset + mismatch.extent as i64 + 1));
        let bytes = self.read(offset, (end - offset).min(MAX_SAMPLE_BYTES))?;
        let errors = (offset..).zip(&bytes).map(|(offset, byte)| byte ^ self.expected_byte(offset)).collect();
        Ok(CorruptSample { offset, bytes, errors })
    }

    fn classify(self, mismatch: &Mismatch, sample: &CorruptSample, window: u64, log: &MessageLog) -> Result<Diagnosis> {
        let (len, wrong) = (self.slots.len, sample.nonzero_errors().count());
        let bits: usize = sample.nonzero_errors().map(|error| error.count_ones() as usize).sum();
        // A byte from another message differs in four bits on average, and in exactly one bit in 3% of cases.
        let few_bits = if len < 8 { wrong } else { 2 * wrong };
        Ok(if wrong == 0 {
            let side = if mismatch.offset < 0 { "before" } else { "after" };
            Corruption::Overrun.with_evidence(format!("{} B written {side} the message", mismatch.bad_bytes))
        } else if sample.is_unwritten() {
            match mismatch.bad_bytes {
                all if all == len as u64 => Corruption::NeverWritten.with_evidence("no byte of it arrived"),
                tail if mismatch.offset + tail as i64 == len as i64 => {
                    Corruption::Truncated.with_evidence(format!("only {} of its {len} B arrived", mismatch.offset))
                }
                part => Corruption::NeverWritten.with_evidence(format!("{part} of its {len} B did not arrive")),
            }
        } else if sample.foreign_indices().next().is_none() {
            Corruption::EarlyCompletion.with_evidence("its source was read after its send had completed")
        } else if bits <= few_bits {
            let whole = if wrong as u64 == mismatch.bad_bytes { "" } else { "at least " };
            Corruption::FlippedBits
                .with_evidence(format!("{whole}{bits} bit{} in {wrong} B", if bits == 1 { "" } else { "s" }))
        } else {
            match log.trace(&sample.words_to_trace(), self.slots, self.sequence) {
                Some(origin) => self.classify_by_origin(origin, window, log)?,
                None if wrong < MIN_TRACEABLE_BYTES => Corruption::Unknown.with_evidence("too few to trace"),
                None if sample.foreign_indices().all(|at| sample.bytes[at] == 0) => {
                    Corruption::Unknown.with_evidence("zeros")
                }
                None => Corruption::Unknown.with_evidence("they belong to no recent message"),
            }
        })
    }

    /// Classifies bytes that have been traced to `origin`.
    fn classify_by_origin(self, origin: WordOrigin, window: u64, log: &MessageLog) -> Result<Diagnosis> {
        let WordOrigin { sender, message, offset, found_at } = origin;
        let kind = match message.cmp(&self.sequence.first_message) {
            _ if Some(sender) != log.sender(self.sequence) => Corruption::OtherSender,
            Ordering::Equal if self.holds_at(offset, found_at)? => {
                return Ok(Corruption::Swapped
                    .with_evidence(format!("offsets {found_at} and {offset} hold each other's bytes")));
            }
            Ordering::Equal => {
                return Ok(
                    Corruption::Shifted.with_evidence(format!("offset {found_at} holds the bytes of offset {offset}"))
                );
            }
            _ if message < window => Corruption::EarlierMessage,
            _ => Corruption::OtherSlot,
        };
        let shift = if offset == found_at { String::new() } else { format!("offset {offset} of ") };
        Ok(kind.with_evidence(format!("offset {found_at} holds {shift}message {message} from rank {sender}")))
    }

    /// Returns whether the 8 bytes at `offset` are those that belong at offset `home` of the same message.
    fn holds_at(self, offset: i64, home: i64) -> Result<bool> {
        let is_inside = (0..=self.slots.len as i64 - 8).contains(&offset);
        let expected = (home as usize..).take(8).map(|offset| self.expected_byte(offset));
        Ok(is_inside && self.read(offset as usize, 8)?.into_iter().eq(expected))
    }

    fn read(self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.buffer.read(self.slots.start + offset, &mut bytes).map(|()| bytes)
    }

    fn expected_byte(self, offset: usize) -> u8 {
        self.sequence.pattern(0).word((Slots::GUARD + offset) / 8).to_le_bytes()[offset % 8]
    }
}

impl CorruptSample {
    fn nonzero_errors(&self) -> impl Iterator<Item = u8> {
        self.errors.iter().copied().filter(|&error| error != 0)
    }

    /// Returns whether some bytes are wrong and all of those still hold the poison value, which was written before the
    /// transfer.
    fn is_unwritten(&self) -> bool {
        self.nonzero_errors().next().is_some() && self.nonzero_errors().all(|error| error == POISON_MASK as u8)
    }

    /// Returns the indices of the foreign bytes: those that are not the expected value, the poison, or the value with
    /// which the source was overwritten after its send.
    fn foreign_indices(&self) -> impl Iterator<Item = usize> {
        (0..self.errors.len()).filter(|&at| ![0, POISON_MASK as u8, OVERWRITE_MASK as u8].contains(&self.errors[at]))
    }

    /// Returns words to trace from the start, middle and end of the foreign bytes, which may come from several
    /// messages.
    fn words_to_trace(&self) -> Vec<UnexpectedWord> {
        let foreign: Vec<_> = self.foreign_indices().collect();
        let starts = [0, foreign.len() / 2, foreign.len().saturating_sub(MIN_TRACEABLE_BYTES)].map(|nth| foreign[nth]);
        let probe = |at: usize| {
            let word = u64::from_le_bytes(*self.bytes.get(at..)?.first_chunk()?);
            Some(UnexpectedWord { word, at: Slots::GUARD + self.offset + at })
        };
        starts.into_iter().flat_map(|start| start..start + 8).filter_map(probe).collect()
    }
}

impl Corruption {
    fn with_evidence(self, evidence: impl Into<String>) -> Diagnosis {
        Diagnosis { kind: self, evidence: evidence.into() }
    }
}
