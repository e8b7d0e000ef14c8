//! Validation for pt2pt benchmarks: fills sources, poisons destinations, checks received data, and counts the messages.
//!
//! To poison a destination is to fill it with bytes that differ from the expected ones. A slot is the part of a buffer
//! that holds one message and its guard bytes.

use ferrybench_bootstrap::Group;
use ferrybench_memory::{Buffer, Gpu, MessageSequence, OVERWRITE_MASK, POISON_MASK, PatternSlots, Result};
use ferrybench_record::{Mismatch, Verification};
use ferrybench_validate::{Diagnosis, MessageLog, PatternChecker};
use itertools::Itertools;

use super::layout::Flow;
use crate::mismatch::hex;
use crate::plan::Plan;

/// One rank's validation state. Both ranks of a pair must expect the same flows in the same order.
pub(crate) struct Validator {
    checker: PatternChecker,
    /// The world ranks of the pair's two ranks.
    world_ranks: [usize; 2],
    message_log: MessageLog,
    verification: Verification,
}

/// Messages that have been numbered, and the pattern that each destination slot should hold after they have arrived.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    pub(crate) sender: usize,
    pub(crate) flow: Flow,
    pub(crate) sequence: MessageSequence,
    /// The total number of messages that are delivered to the slots.
    messages: u64,
}

/// Slots to write, and the mask to XOR into their pattern.
type Fill<'a> = (PatternSlots<'a>, u64);

impl Expected {
    /// Describes the contents of the sender's buffer before the transfer.
    pub(crate) fn source(self, buffer: &Buffer) -> Fill<'_> {
        (self.slots_in(buffer), 0)
    }

    /// Describes the contents of the receiver's buffer before the transfer.
    pub(crate) fn poisoned(self, buffer: &Buffer) -> Fill<'_> {
        (self.slots_in(buffer), POISON_MASK)
    }

    /// Describes what the sender writes once the sends are complete. A send that completed early delivers these bytes.
    pub(crate) fn overwritten(self, buffer: &Buffer) -> Fill<'_> {
        (self.slots_in(buffer), OVERWRITE_MASK)
    }

    fn slots_in(self, buffer: &Buffer) -> PatternSlots<'_> {
        PatternSlots { buffer, slots: self.flow.slots, sequence: self.sequence }
    }
}

impl Validator {
    pub(crate) fn new(gpu: Option<&Gpu>, pair: &Group, seed: u32) -> Result<Self> {
        let message_log = MessageLog::new(seed.into(), Plan::RANKS_PER_PAIR);
        let (checker, world_ranks) = (PatternChecker::new(gpu)?, [0, 1].map(|rank| pair.world_rank(rank)));
        Ok(Self { checker, world_ranks, message_log, verification: Verification::default() })
    }

    /// Numbers the messages of a flow that will run `times` times. Messages that share a slot all carry the pattern of
    /// the last of them.
    pub(crate) fn expect(&mut self, sender: usize, flow: Flow, times: u64) -> Expected {
        let messages = flow.messages() as u64 * times;
        Expected { sender, flow, sequence: self.message_log.next_sequence(sender, flow.slots, messages), messages }
    }

    /// Returns the messages of `sender` that have not been numbered yet.
    pub(crate) fn upcoming(&self, sender: usize) -> MessageSequence {
        self.message_log.upcoming(sender)
    }

    /// Writes the slots, and waits until that is complete.
    pub(crate) fn write<'a>(&self, fills: impl IntoIterator<Item = Fill<'a>>) -> Result<()> {
        self.checker.write_all(&fills.into_iter().collect_vec())
    }

    /// Launches the check kernel for these messages in advance, so that the next check starts without launch latency.
    pub(crate) fn prelaunch_check(&self, expected: Expected, destination: &Buffer) -> Result<()> {
        self.checker.arm_early_check(destination, expected.flow.slots, expected.sequence)
    }

    /// Adds messages to the counts of moved and checked messages. Exactly one rank must count each message.
    pub(crate) fn count(&mut self, Expected { flow: Flow { slots, .. }, messages, .. }: Expected) {
        self.verification.messages_moved += messages;
        self.verification.messages_checked += slots.count as u64;
        self.verification.bytes_checked += (slots.count * slots.len) as u64;
    }

    /// Checks messages in their destinations, in the given order, and records the first mismatch. `stage` names the
    /// stage for an index into `checks`.
    pub(crate) fn check(&mut self, checks: &[(Expected, &Buffer)], stage: impl FnOnce(usize) -> String) -> Result<()> {
        let slots = checks.iter().map(|(expected, destination)| expected.slots_in(destination)).collect_vec();
        let Some((index, found)) = self.checker.check_all(&slots)? else { return Ok(()) };
        self.record(checks[index].0, checks[index].1, &found, stage(index))
    }

    /// Diagnoses and records a mismatch, unless one has been recorded already.
    pub(crate) fn record(
        &mut self,
        Expected { sender, flow: Flow { size, slots, batch, .. }, sequence, .. }: Expected,
        destination: &Buffer,
        found: &ferrybench_validate::Mismatch,
        stage: String,
    ) -> Result<()> {
        if self.verification.passed() {
            let window = found.message - (found.message - sequence.first_message) % batch as u64;
            let diagnosis = self.checker.diagnose(destination, (slots, sequence), found, window, &self.message_log)?;
            let mismatch = to_record_mismatch(found, Some(diagnosis), sender, slots.len, stage);
            let (rank, sender) = (self.world_ranks[1 - sender], self.world_ranks[sender]);
            self.verification.mismatches.push(Mismatch { size, rank, sender: Some(sender), ..mismatch });
        }
        Ok(())
    }

    /// Returns the first mismatch that this rank has found since the last
    /// [`take_verification`](Self::take_verification).
    pub(crate) fn first_mismatch(&self) -> Option<Mismatch> {
        self.verification.mismatches.first().cloned()
    }

    /// Returns this rank's counts and mismatches, and resets them.
    pub(crate) fn take_verification(&mut self) -> Verification {
        std::mem::take(&mut self.verification)
    }
}

/// Converts a mismatch in a message of `len` bytes into the form that the record stores.
pub(crate) fn to_record_mismatch(
    found: &ferrybench_validate::Mismatch,
    diagnosis: Option<Diagnosis>,
    sender: usize,
    len: usize,
    stage: String,
) -> Mismatch {
    let (kind, evidence) =
        diagnosis.map(|diagnosis| (diagnosis.kind.to_string(), diagnosis.evidence)).unwrap_or_default();
    Mismatch {
        rank: 1 - sender,
        sender: Some(sender),
        buffer: None,
        size: len,
        stage,
        message: found.message,
        message_bytes: len,
        offset: found.offset,
        extent: found.extent,
        bad_bytes: found.bad_bytes,
        expected: hex(&found.expected),
        actual: hex(&found.actual),
        kind,
        evidence,
    }
}
