//! How a run in fresh processes hands its results to the process that started it: through a file in that process's
//! memory, a row at a time, so that a run that is killed loses none.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process;

use ferrybench_results::record::{Record, Row, Run};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

pub(crate) struct Journal(File);

#[derive(Serialize, Deserialize)]
enum Entry {
    /// The runs from this index on.
    Runs(usize, Vec<Run>),
    /// A further row of the last run.
    Row(Box<Row>),
    /// All that there is.
    End(Record),
}

impl Journal {
    /// An empty one, and the path at which another process can open it.
    pub(crate) fn new() -> io::Result<(Self, String)> {
        let file = File::from(memfd_create("journal", MemfdFlags::CLOEXEC)?);
        let path = format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd());
        Ok((Self(file), path))
    }

    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        File::create(path).map(Self)
    }

    /// Notes the row that the last of `runs` has just gained.
    pub(crate) fn add_row(&self, runs: &[Run]) -> io::Result<()> {
        match runs.last().map(|run| &run.rows[..]) {
            Some([_, .., row]) => self.add(&Entry::Row(row.clone().into())),
            // The run before has ended since its last row.
            _ => {
                let from = runs.len().saturating_sub(2);
                self.add(&Entry::Runs(from, runs[from..].into()))
            }
        }
    }

    pub(crate) fn end(&self, record: &Record) -> io::Result<()> {
        self.add(&Entry::End(record.clone()))
    }

    fn add(&self, entry: &Entry) -> io::Result<()> {
        (&self.0).write_all(&serde_json::to_vec(entry)?)
    }

    /// The record, or the runs so far if it has no end.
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
                Entry::End(record) => return Ok(record),
            }
        }
        Err(runs)
    }
}
