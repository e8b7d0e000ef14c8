//! The benchmarks of the one-sided operations of the user's MPI library, between two ranks.
//!
//! As in MPI, the *origin* is the rank that issues an operation, and the *target* is the rank whose window it accesses.

mod addends;
mod benchmark;
mod buffers;
mod epochs;
mod pass;
mod stopwatch;

use ferrybench_bindings::mpi::Datatype;
use ferrybench_record::{Benchmark, BenchmarkFamily, Metric};
use ferrybench_transport::RmaCall;

use self::epochs::Traffic;
use crate::one_sided_options::Synchronization::{self, Fence, Flush, FlushLocal, Lock, LockAll, Pscw};
use crate::plan::IterationCounts;
use crate::workload::WorkloadOption::{Require, SyncOption, TailLat, WinOptions, WindowSize};
use crate::workload::{RankCount, Sizes, WorkloadInfo};

/// Defines each benchmark from its name, its operation, its traffic and what it measures.
macro_rules! benchmarks {
    ($($name:literal $call:ident $traffic:ident $what:literal,)*) => {
        /// The one-sided benchmarks.
        pub(super) const WORKLOADS: &[WorkloadInfo] = &[$(info(
            $name,
            concat!("Measure the ", $what, ", the same test as osu_", $name),
            RmaCall::$call,
            Traffic::$traffic,
        ),)*];

        /// The operation and the traffic of each benchmark, in the order of [`WORKLOADS`].
        const DEFINITIONS: &[(RmaCall, Traffic)] = &[$((RmaCall::$call, Traffic::$traffic),)*];
    };
}

benchmarks! {
    "put_latency" Put Latency "latency of MPI_Put",
    "get_latency" Get Latency "latency of MPI_Get",
    "put_bw" Put Bandwidth "bandwidth of MPI_Put",
    "get_bw" Get Bandwidth "bandwidth of MPI_Get",
    "put_bibw" Put Bidirectional "bidirectional bandwidth of MPI_Put",
    "acc_latency" Accumulate Latency "latency of MPI_Accumulate",
    "get_acc_latency" GetAccumulate Latency "latency of MPI_Get_accumulate",
    "fop_latency" FetchAndOp Latency "latency of MPI_Fetch_and_op",
    "cas_latency" CompareAndSwap Latency "latency of MPI_Compare_and_swap",
}

const fn info(name: &'static str, about: &'static str, call: RmaCall, traffic: Traffic) -> WorkloadInfo {
    let latency = WorkloadInfo {
        name,
        about,
        family: BenchmarkFamily::OneSided,
        ranks: RankCount::Two,
        sizes: if call.is_single_element() { Sizes::OneElement } else { Sizes::UpTo(4 << 20) },
        metrics: const { &[Metric::LATENCY] },
        options: &[WinOptions, SyncOption, TailLat, Require],
        default_counts: [IterationCounts { warmup: 100, timed: 10_000 }, IterationCounts { warmup: 10, timed: 1000 }],
        is_in_suite: false,
        create: benchmark::create,
    };
    if matches!(traffic, Traffic::Latency) {
        return latency;
    }
    WorkloadInfo {
        metrics: const { &[Metric::BANDWIDTH] },
        options: &[WinOptions, SyncOption, TailLat, Require, WindowSize],
        default_counts: [IterationCounts { warmup: 10, timed: 100 }, IterationCounts { warmup: 2, timed: 20 }],
        ..latency
    }
}

/// Returns the operation and the traffic of a one-sided benchmark.
fn definition_of(benchmark: Benchmark) -> Option<(RmaCall, Traffic)> {
    Some(DEFINITIONS[WORKLOADS.iter().position(|workload| workload.name == benchmark.name())?])
}

/// Returns the values of `-s` that a benchmark has. It is empty unless the benchmark is one-sided.
pub fn synchronizations_of(benchmark: Benchmark) -> &'static [Synchronization] {
    match definition_of(benchmark) {
        None => &[],
        Some((_, Traffic::Bidirectional)) => &[Pscw, Fence],
        Some(_) => &[Flush, FlushLocal, Lock, LockAll, Pscw, Fence],
    }
}

/// Returns whether MPI defines the operation of a benchmark for `datatype`. It has no compare-and-swap of floats.
pub fn supports_datatype(benchmark: Benchmark, datatype: Datatype) -> bool {
    datatype != Datatype::Float || !matches!(definition_of(benchmark), Some((RmaCall::CompareAndSwap, _)))
}
