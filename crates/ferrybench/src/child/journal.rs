//! The journal of a child run (a benchmark in new processes): an in-memory file (memfd) to which its ranks append their
//! events. Rank 0 sends each row as it is measured, so no row is lost if it is killed. The supervisor reads the file
//! after the child has exited.

use std::fs::File;
use std::io;

use ferrybench_record::{Record, RowRecord, Run};
use serde::{Deserialize, Serialize};

use super::event::{self, Event};
use super::outcome::ChildOutcome;
use crate::shutdown::Failure;

#[derive(Serialize, Deserialize)]
enum Entry {
    /// Replaces all runs from this index on. A run is one sweep over the message sizes, with one row for each size.
    Runs(usize, Vec<Run>),
    /// Appends a row to the last run.
    Row(Box<RowRecord>),
    /// The final record (the full results of the command), which replaces all earlier entries.
    Final(Box<Record>),
}

/// Sends the row that was just added to the last of `runs`.
pub(crate) fn add_row(runs: &[Run]) -> io::Result<()> {
    let from = runs.len().saturating_sub(2);
    event::send(&Event::Output(match runs.last().map(|run| &run.rows[..]) {
        Some([_, .., row]) => Entry::Row(row.clone().into()),
        // This is the first row of a run. The previous run is sent again, because its status and warnings were set
        // after its last row.
        _ => Entry::Runs(from, runs[from..].into()),
    }))
}

/// Sends the final record.
pub(crate) fn finish(record: &Record) -> io::Result<()> {
    event::send(&Event::Output(Entry::Final(record.clone().into())))
}

/// Returns what a child has sent. Without a final record, the runs hold the rows that it measured before it died.
pub(super) fn read(journal: File) -> ChildOutcome {
    let (mut record, mut was_killed, mut failures) = (Record::new(Vec::new()), true, Vec::new());
    for event in event::read(journal, usize::MAX) {
        match (event, &mut record.runs[..]) {
            (Event::Failed(failure), _) => failures.push(Err(failure)),
            (Event::Output(Entry::Final(last)), _) => (record, was_killed) = (*last, false),
            (Event::Output(Entry::Row(row)), [.., run]) => run.rows.push(*row),
            (Event::Output(Entry::Runs(from, runs)), _) => _ = record.runs.splice(from.min(record.runs.len()).., runs),
            _ => {}
        }
    }
    let Record { runs, raw_copies, matrices, .. } = record;
    let failure = Failure::merge(failures).err();
    ChildOutcome { runs, raw_copies, matrices, failure, stops_further_runs: false, was_killed }
}
