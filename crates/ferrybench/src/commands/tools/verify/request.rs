//! The requests that `ferry verify` sends to its workers, and the events that they send back.

use std::process::Command;
use std::time::Duration;

use ferrybench_record::stress::StressCell;
use serde::{Deserialize, Serialize};

use super::grid::CellSpec;
use crate::child::worker_protocol;

/// A request to run one round in each of several cells that can share a pair of processes.
#[derive(Serialize, Deserialize)]
pub(super) struct WorkerRequest {
    pub(super) cells: Vec<CellSpec>,
    pub(super) seed: u32,
    pub(super) round: RoundKind,
    pub(super) self_test: bool,
    pub(super) timeout: Duration,
}

/// The kind of round that a worker runs.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum RoundKind {
    /// The first round, which runs every scenario.
    First,
    /// Random trials. The duration is the total for all cells of the request.
    Random(Duration),
    /// Trials that have failed in other cells, each with the number of times to run it.
    Retry(Vec<(String, u32)>),
}

/// A progress report from rank 0 of a worker.
#[derive(Serialize, Deserialize)]
pub(super) enum WorkerEvent {
    /// The ranks have been placed on their GPUs and cores, and are starting the first cell.
    Placed,
    /// The results so far of the current cell.
    Progress(StressCell),
    /// The final results of the current cell. The ranks continue with the next cell.
    CellDone(StressCell),
    /// The ranks cannot continue. `unavailable` is true if the cell cannot run on this machine.
    Failed { unavailable: bool, reason: String },
}

impl WorkerRequest {
    /// Returns the arguments of `ferry` that run this request.
    pub(super) fn args(&self) -> [String; 2] {
        worker_protocol::request_args("verify", self)
    }

    /// Decodes a request. Returns `None` if it is invalid or has no cells.
    pub(super) fn decode(encoded: &str) -> Option<Self> {
        worker_protocol::decode(encoded).filter(|request: &Self| !request.cells.is_empty())
    }

    /// Sets or removes the environment variables that `--vary` controls. All cells of a request have the same values.
    pub(super) fn set_variables(&self, command: &mut Command) {
        for (name, value) in self.cells.iter().take(1).flat_map(CellSpec::variables) {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
    }
}
