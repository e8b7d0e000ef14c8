//! The requests that `ferry verify` sends to its workers, and the events that they send back.

use std::process::Command;
use std::time::Duration;

use ferrybench_results::hunt::Cell;
use serde::{Deserialize, Serialize};

use super::grid::Setup;
use crate::errands;

/// A request to run one round in each of several cells that can share a pair of processes.
#[derive(Serialize, Deserialize)]
pub(super) struct Errand {
    pub(super) cells: Vec<Setup>,
    pub(super) seed: u32,
    pub(super) task: Task,
    pub(super) self_test: bool,
    pub(super) timeout: Duration,
}

/// The kind of round that a worker runs.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Task {
    /// The first round, which runs every scenario.
    First,
    /// Random trials. The duration is the total for all cells of the request.
    Sequel(Duration),
    /// Trials that have failed in other cells, each with the number of times to run it.
    Again(Vec<(String, u32)>),
}

/// A progress report from rank 0 of a worker.
#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// The ranks have been placed on their GPUs and cores, and are starting the first cell.
    Placed,
    /// The results so far of the current cell.
    Standing(Cell),
    /// The final results of the current cell. The ranks continue with the next cell.
    Done(Cell),
    /// The ranks cannot continue. `unavailable` is true if the cell cannot run on this machine.
    Stopped { unavailable: bool, reason: String },
}

impl Errand {
    /// Returns the arguments of `ferry` that run this request.
    pub(super) fn words(&self) -> [String; 2] {
        errands::words("verify", self)
    }

    /// Decodes a request. Returns `None` if it is invalid or has no cells.
    pub(super) fn read(word: &str) -> Option<Self> {
        errands::decode(word).filter(|errand: &Self| !errand.cells.is_empty())
    }

    /// Sets or removes the environment variables that `--vary` controls. All cells of a request have the same values.
    pub(super) fn set_variables(&self, command: &mut Command) {
        for (name, value) in self.cells.iter().take(1).flat_map(Setup::variables) {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }
}
