//! Validation for pt2pt benchmarks: fills sources, poisons destinations, checks received data, and counts the messages.
//!
//! To poison a destination is to fill it with bytes that differ from the expected ones. A slot is the part of a buffer
//! that holds one message and its guard bytes.

use ferrybench_bootstrap::Group;
use ferrybench_memory::{Buffer, Gpu, MessageSequence, Result, Slots};
use ferrybench_record::{Mismatch, Verification};
use ferrybench_validate::{Diagnosis, MessageLog, PatternChecker};

use super::buffer_pair::BufferPair;
use super::layout::Flow;
use crate::plan::Plan;

/// One rank's validation state. Both ranks of a pair must prepare the same flows in the same order.
pub(crate) struct Validator {
    checker: PatternChecker,
    rank: usize,
    /// The world ranks of the pair's two ranks.
    world_ranks: [usize; 2],
    message_log: MessageLog,
    verification: Verification,
}

/// Messages whose buffers have been prepared, and the pattern that each destination slot should hold afterwards.
#[derive(Clone, Copy)]
pub(crate) struct ExpectedMessages {
    sender: usize,
    slots: Slots,
    sequence: MessageSequence,
    /// The total number of messages that are delivered to the slots.
    messages: u64,
    /// The number of messages that are posted together.
    batch: usize,
    /// The message size that is being measured. For acknowledgements, it differs from the length in `slots`.
    size: usize,
}

impl Validator {
    pub(crate) fn new(gpu: Option<&Gpu>, pair: &Group, seed: u32) -> Result<Self> {
        let message_log = MessageLog::new(seed.into(), Plan::RANKS_PER_PAIR);
        let (rank, world_ranks) = (pair.rank(), [0, 1].map(|rank| pair.world_rank(rank)));
        let (checker, verification) = (PatternChecker::new(gpu)?, Verification::default());
        Ok(Self { checker, rank, world_ranks, message_log, verification })
    }

    /// Fills the source or poisons the destination of a flow that will run `times` times. Messages that share a slot
    /// all carry the pattern of the last of them.
    pub(crate) fn prepare(
        &mut self,
        buffers: &BufferPair,
        sender: usize,
        flow: Flow,
        times: u64,
    ) -> Result<ExpectedMessages> {
        let (slots, messages) = (flow.slots, flow.messages() as u64 * times);
        let sequence = self.message_log.next_sequence(sender, slots, messages);
        if sender == self.rank {
            self.checker.fill(&buffers.source.buffer, slots, sequence)?;
        } else {
            self.checker.poison(&buffers.destination.buffer, slots, sequence)?;
        }
        Ok(ExpectedMessages { sender, slots, sequence, messages, batch: flow.batch, size: flow.size })
    }

    /// Launches the check kernel for these messages in advance, so that the next check starts without launch latency.
    pub(crate) fn prelaunch_check(&self, buffers: &BufferPair, expected: ExpectedMessages) -> Result<()> {
        self.visible_destination(buffers, expected)
            .map_or(Ok(()), |destination| self.checker.arm_early_check(destination, expected.slots, expected.sequence))
    }

    /// Checks the messages if this rank can read their destination. The receiver also adds them to its counts. Only the
    /// first mismatch is diagnosed and recorded.
    pub(crate) fn check(
        &mut self,
        buffers: &BufferPair,
        expected: ExpectedMessages,
        stage: impl ToString,
    ) -> Result<()> {
        let ExpectedMessages { sender, slots, sequence, messages, batch, size } = expected;
        if sender != self.rank {
            self.verification.messages_moved += messages;
            self.verification.messages_checked += slots.count as u64;
            self.verification.bytes_checked += (slots.count * slots.len) as u64;
        }
        if let Some(destination) = self.visible_destination(buffers, expected)
            && let Some(found) = self.checker.check(destination, slots, sequence)?
            && self.verification.passed()
        {
            let window = found.message - (found.message - sequence.first_message) % batch as u64;
            let diagnosis = self.checker.diagnose(destination, (slots, sequence), &found, window, &self.message_log)?;
            let mismatch = to_record_mismatch(&found, Some(diagnosis), sender, slots.len, stage.to_string());
            let (rank, sender) = (self.world_ranks[1 - sender], self.world_ranks[sender]);
            self.verification.mismatches.push(Mismatch { size, rank, sender, ..mismatch });
        }
        Ok(())
    }

    /// Overwrites the source of messages whose sends are complete, so that a send that completed early corrupts them.
    pub(crate) fn overwrite_source(&self, buffers: &BufferPair, expected: ExpectedMessages) -> Result<()> {
        self.checker.overwrite_source(&buffers.source.buffer, expected.slots, expected.sequence, None)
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

    /// Returns the buffer that the messages are delivered to, if this rank owns or maps it.
    fn visible_destination<'a>(&self, buffers: &'a BufferPair, expected: ExpectedMessages) -> Option<&'a Buffer> {
        if expected.sender == self.rank { buffers.peer_destination.as_ref() } else { Some(&buffers.destination.buffer) }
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
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let (kind, evidence) =
        diagnosis.map(|diagnosis| (diagnosis.kind.to_string(), diagnosis.evidence)).unwrap_or_default();
    Mismatch {
        rank: 1 - sender,
        sender,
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
