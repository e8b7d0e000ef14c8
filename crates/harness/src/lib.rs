//! Runs the benchmarks and the stress test: rank placement, the timed loops, and the validation around them.
//!
//! Every rank makes the same calls on a [`SweepRunner`] or a [`stress::StressRunner`]. This crate is internal to the
//! ferrybench programs and has no stable interface.

mod affinity;
mod describe;
mod error;
mod line_rate;
pub mod matrix;
mod notes;
mod placement;
mod plan;
pub mod raw;
mod runner;
pub mod stress;
pub mod suite;
mod timer;
pub mod tune;
mod workload;
mod workloads;

pub use error::{Error, Result};
pub use placement::PlacedRanks;
pub use plan::{BufferLocation, BufferNum, HostMemory, IterationCounts, PlacementSpec, Plan, Requirement};
pub use runner::SweepRunner;
pub use workload::{Create, Description, RankCount, RankResult, Summary, Workload, WorkloadInfo, WorkloadOption};
pub use workloads::{WORKLOADS, workload_of};
