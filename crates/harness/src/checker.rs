//! Validation for pt2pt benchmarks: fills sources, poisons destinations, checks received data, and counts the messages.

use ferrybench_memory::{self as memory, Buffer, Diagnosis, Gpu, Inspector, Ledger, Result, Series, Slots};
use ferrybench_ranks::Group;
use ferrybench_results::record::{Mismatch, Verification};

use crate::bay::Bay;
use crate::layout::Flow;
use crate::plan::Plan;

/// One rank's validation state. Both ranks of a pair must prepare the same flows in the same order.
pub(crate) struct Checker {
    inspector: Inspector,
    rank: usize,
    /// The world ranks of the pair's two ranks.
    names: [usize; 2],
    ledger: Ledger,
    tally: Verification,
}

/// Messages whose buffers have been prepared, and the pattern that each destination slot should hold afterwards.
#[derive(Clone, Copy)]
pub(crate) struct Cargo {
    sender: usize,
    slots: Slots,
    series: Series,
    /// The total number of messages that are delivered to the slots.
    messages: u64,
    /// The number of messages that are posted together.
    batch: usize,
}

impl Checker {
    pub(crate) fn new(gpu: Option<&Gpu>, pair: &Group, seed: u32) -> Result<Self> {
        let ledger = Ledger::new(seed.into(), Plan::RANKS);
        let (rank, names) = (pair.rank(), [0, 1].map(|rank| pair.name(rank)));
        Ok(Self { inspector: Inspector::new(gpu)?, rank, names, ledger, tally: Verification::default() })
    }

    /// Fills the source or poisons the destination of a flow that will run `times` times. Messages that share a slot
    /// all carry the pattern of the last of them.
    pub(crate) fn load(&mut self, bay: &Bay, sender: usize, flow: Flow, times: u64) -> Result<Cargo> {
        let (slots, messages) = (flow.slots, flow.messages() as u64 * times);
        let series = self.ledger.issue(sender, slots, messages);
        if sender == self.rank {
            self.inspector.fill(&bay.source.buffer, slots, series)?;
        } else {
            self.inspector.poison(&bay.destination.buffer, slots, series)?;
        }
        Ok(Cargo { sender, slots, series, messages, batch: flow.batch })
    }

    /// Launches the check kernel for these messages in advance, so that the next check starts without launch latency.
    pub(crate) fn watch(&self, bay: &Bay, cargo: Cargo) -> Result<()> {
        self.view(bay, cargo).map_or(Ok(()), |destination| self.inspector.watch(destination, cargo.slots, cargo.series))
    }

    /// Checks the messages if this rank can read their destination. The receiver also adds them to its counts.
    pub(crate) fn check(&mut self, bay: &Bay, cargo: Cargo, size: usize, stage: impl ToString) -> Result<()> {
        if cargo.sender != self.rank {
            self.tally.messages_moved += cargo.messages;
            self.tally.messages_checked += cargo.slots.count as u64;
            self.tally.bytes_checked += (cargo.slots.count * cargo.slots.len) as u64;
        }
        self.view(bay, cargo).map_or(Ok(()), |destination| self.inspect(destination, cargo, size, stage))
    }

    /// Overwrites the source of messages whose sends are complete, so that a send that completed early corrupts them.
    pub(crate) fn spoil(&self, bay: &Bay, cargo: Cargo) -> Result<()> {
        self.inspector.spoil(&bay.source.buffer, cargo.slots, cargo.series, None)
    }

    /// Returns the first mismatch that this rank has found since the last
    /// [`take_verification`](Self::take_verification).
    pub(crate) fn mismatch(&self) -> Option<Mismatch> {
        self.tally.mismatches.first().cloned()
    }

    /// Returns this rank's counts and mismatches, and resets them.
    pub(crate) fn take_tally(&mut self) -> Verification {
        std::mem::take(&mut self.tally)
    }

    /// Returns the buffer that the messages are delivered to, if this rank owns or maps it.
    fn view<'a>(&self, bay: &'a Bay, cargo: Cargo) -> Option<&'a Buffer> {
        if cargo.sender == self.rank { bay.peer_destination.as_ref() } else { Some(&bay.destination.buffer) }
    }

    /// Compares `destination` with the expected pattern. Only the first mismatch is diagnosed and recorded.
    fn inspect(&mut self, destination: &Buffer, cargo: Cargo, size: usize, stage: impl ToString) -> Result<()> {
        let Cargo { sender, slots, series, .. } = cargo;
        if let Some(found) = self.inspector.check(destination, slots, series)?
            && self.tally.passed()
        {
            let window = found.message - (found.message - series.first_message) % cargo.batch as u64;
            let diagnosis = self.inspector.diagnose(destination, (slots, series), &found, window, &self.ledger)?;
            let mismatch = describe(&found, Some(diagnosis), sender, slots.len, stage.to_string());
            self.tally.mismatches.push(Mismatch {
                size,
                rank: self.names[1 - sender],
                sender: self.names[sender],
                ..mismatch
            });
        }
        Ok(())
    }
}

/// Converts a mismatch in a message of `len` bytes into the form that the record stores.
pub(crate) fn describe(
    found: &memory::Mismatch,
    diagnosis: Option<Diagnosis>,
    sender: usize,
    len: usize,
    stage: String,
) -> Mismatch {
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte:02x}")).collect();
    let (kind, evidence) = diagnosis.map(|told| (told.kind.to_string(), told.evidence)).unwrap_or_default();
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

/// Adds up the counts and mismatches of all ranks. A mismatch that both ranks of a pair found is reported once.
pub(crate) fn sum(tallies: Vec<Verification>) -> Verification {
    let mut sum = Verification::default();
    for tally in tallies {
        sum.messages_moved += tally.messages_moved;
        sum.messages_checked += tally.messages_checked;
        sum.bytes_checked += tally.bytes_checked;
        sum.mismatches.extend(tally.mismatches);
    }
    sum.mismatches.sort_by_key(|mismatch| mismatch.rank.min(mismatch.sender));
    sum.mismatches.dedup_by_key(|mismatch| (mismatch.sender, mismatch.message));
    sum
}
