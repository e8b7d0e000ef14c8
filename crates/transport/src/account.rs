//! What the transports tell a reader of the result about the path that they chose.

use std::collections::BTreeMap;
use std::fmt::Display;

use ferrybench_memory::mpi;

use crate::settings::HostLink;

/// The path, as this rank knows it.
#[derive(Clone, Debug, Default)]
pub struct Account {
    /// The same on both ranks of a pair.
    pub notes: Vec<String>,
    caveats: Vec<String>,
    /// Each says that something on the path is a stand-in of the tests.
    pub stand_ins: Vec<String>,
    /// What carries staged chunks.
    pub link: Option<HostLink>,
    /// The further settings that the path heeds, by the names of their options.
    pub tuning: BTreeMap<String, String>,
    /// Where this rank meets the network.
    pub adapter: Option<Adapter>,
    /// The library, if the path is MPI.
    pub mpi: Option<mpi::About>,
}

/// An RDMA adapter or a network interface.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// As `--nic` takes it.
    pub name: String,
    /// How it is addressed.
    pub details: String,
    /// The Gb/s of its port, if that is a real one.
    pub gigabits: Option<f64>,
}

impl Account {
    /// The notes on why this path ran, without those on what its figures mean.
    pub fn choices(&self) -> impl Iterator<Item = String> {
        self.notes.iter().filter(|note| !self.caveats.contains(note)).cloned()
    }

    /// Says something that matters only to a figure.
    pub(crate) fn caveat(&mut self, note: impl Into<String>) {
        let note = note.into();
        self.caveats.push(note.clone());
        self.note(note);
    }

    /// Says that the path heeds a setting.
    pub(crate) fn heed(&mut self, option: &str, value: impl Display) {
        self.tuning.insert(option.into(), value.to_string());
    }

    /// The same for a limit that has a usual value. Returns the one that holds.
    pub(crate) fn heed_if_given(&mut self, option: &str, given: Option<usize>, usual: usize) -> usize {
        given.inspect(|limit| self.heed(option, limit)).unwrap_or(usual)
    }

    /// Says something once, however many links or peers it holds for.
    pub(crate) fn note(&mut self, note: impl Into<String>) {
        let note = note.into();
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
