//! Runs the benchmarks and the stress test: rank placement, the timed loops, and the validation around them.
//!
//! Every rank makes the same calls on a [`SweepRunner`], which runs one benchmark over a range of message sizes (a
//! sweep), or on a [`stress::StressRunner`]. The results go into a record, which is the content of the JSON result
//! file. This crate is internal to the ferrybench programs and has no stable interface.

mod affinity;
mod applicability;
mod collective_options;
mod cpu_warm_up;
mod describe;
mod error;
mod line_rate;
pub mod matrix;
mod mismatch;
mod nccl_paths;
mod notes;
mod one_sided_options;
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

pub use collective_options::{CollectiveOptions, ComputeTarget, DEFAULT_MEMORY_LIMIT, Root};
pub use error::{Error, Result};
pub use nccl_paths::NcclConnections;
pub use one_sided_options::{OneSidedOptions, Synchronization};
pub use placement::PlacedRanks;
pub use plan::{BufferLocation, BufferNum, HostMemory, IterationCounts, PlacementSpec, Plan, Processor, Requirement};
pub use runner::SweepRunner;
pub use workload::{
    Create, Description, RankCount, RankResult, Sizes, Summary, Workload, WorkloadInfo, WorkloadOption,
};
pub use workloads::collective::{NCCL_COLLECTIVES, pipelined};
pub use workloads::one_sided::{supports_datatype, synchronizations_of};
pub use workloads::{workload_of, workloads};
