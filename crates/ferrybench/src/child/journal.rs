//! Passes the results of a child run to its supervisor through an in-memory file (memfd). The child appends each row as
//! it is measured, so no row is lost if the child is killed.

use std::fs::File;
use std::io::{BufReader, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{io, process};

use ferrybench_record::{Record, RowRecord, Run};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

/// A file of JSON entries that rank 0 of a child run writes and the supervisor reads after the child has exited.
pub(crate) struct Journal(File);

#[derive(Serialize, Deserialize)]
enum Entry {
    /// Replaces all runs from this index on.
    Runs(usize, Vec<Run>),
    /// Appends a row to the last run.
    Row(Box<RowRecord>),
    /// The final record, which replaces all earlier entries.
    Final(Record),
}

impl Journal {
    /// Creates an empty journal, and returns it with the path at which a child can open it.
    pub(crate) fn new() -> io::Result<(Self, String)> {
        let file = File::from(memfd_create("journal", MemfdFlags::CLOEXEC)?);
        let path = format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd());
        Ok((Self(file), path))
    }

    /// Opens the supervisor's journal for writing.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        File::create(path).map(Self)
    }

    /// Appends the row that was just added to the last of `runs`.
    pub(crate) fn add_row(&self, runs: &[Run]) -> io::Result<()> {
        match runs.last().map(|run| &run.rows[..]) {
            Some([_, .., row]) => self.append(&Entry::Row(row.clone().into())),
            // This is the first row of a run. The previous run is written again, because its status and warnings were
            // set after its last row.
            _ => {
                let from = runs.len().saturating_sub(2);
                self.append(&Entry::Runs(from, runs[from..].into()))
            }
        }
    }

    /// Appends the final record.
    pub(crate) fn write_final(&self, record: &Record) -> io::Result<()> {
        self.append(&Entry::Final(record.clone()))
    }

    fn append(&self, entry: &Entry) -> io::Result<()> {
        (&self.0).write_all(&serde_json::to_vec(entry)?)
    }

    /// Returns the final record. If the child wrote none, the error holds the runs that it measured.
    pub(crate) fn read(self) -> Result<Record, Vec<Run>> {
        let mut runs: Vec<Run> = Vec::new();
        for entry in serde_json::Deserializer::from_reader(BufReader::new(self.0)).into_iter().map_while(Result::ok) {
            match entry {
                Entry::Runs(from, latest) => _ = runs.splice(from.min(runs.len()).., latest),
                Entry::Row(row) => {
                    if let Some(run) = runs.last_mut() {
                        run.rows.push(*row);
                    }
                }
                Entry::Final(record) => return Ok(record),
            }
        }
        Err(runs)
    }
}
