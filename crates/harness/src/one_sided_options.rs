//! The options that only the one-sided benchmarks have.

use ferrybench_record::Benchmark;
use ferrybench_transport::WindowCreation;
use strum::{Display, EnumString, VariantNames};

/// The part of a [`Plan`](crate::Plan) that applies to one-sided benchmarks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OneSidedOptions {
    /// How the window is to be created. `allocate` applies only if both ranks have host buffers.
    pub creation: WindowCreation,
    /// How the operations are completed. It is one of the benchmark's [`synchronizations`](crate::synchronizations_of).
    pub synchronization: Synchronization,
}

/// The calls that complete the operations of each iteration, as in OSU's `-s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Synchronization {
    /// `MPI_Win_flush`, under one lock for the whole loop.
    Flush,
    /// `MPI_Win_flush_local`, under one lock for the whole loop. It does not wait for the target.
    FlushLocal,
    /// `MPI_Win_lock` and `MPI_Win_unlock`.
    Lock,
    /// `MPI_Win_lock_all` and `MPI_Win_unlock_all`.
    LockAll,
    /// `MPI_Win_post`, `MPI_Win_start`, `MPI_Win_complete` and `MPI_Win_wait`.
    Pscw,
    /// `MPI_Win_fence`.
    Fence,
}

impl OneSidedOptions {
    /// Returns the defaults that OSU 7.4 has for a benchmark.
    pub fn default_for(benchmark: Benchmark) -> Self {
        let (creation, synchronization) = match benchmark.name() {
            "get_acc_latency" => (WindowCreation::Create, Synchronization::Lock),
            "put_bibw" => (WindowCreation::Allocate, Synchronization::Pscw),
            _ => (WindowCreation::Allocate, Synchronization::Flush),
        };
        Self { creation, synchronization }
    }
}

impl Synchronization {
    /// Returns whether the target takes no part in the calls.
    pub(crate) fn is_passive(self) -> bool {
        !matches!(self, Self::Pscw | Self::Fence)
    }
}
