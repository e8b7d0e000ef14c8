//! Runs the benchmarks and the stress test: rank placement, the timed loops, and the validation around them.
//!
//! Every rank makes the same calls on a [`SweepRunner`] or a [`stress::StressRunner`]. This crate is internal to the
//! ferrybench programs and has no stable interface.

mod affinity;
mod bay;
mod bench;
mod ceiling;
mod checker;
mod duet;
mod error;
mod exchange;
pub mod floors;
pub mod hunt;
mod layout;
pub mod matrix;
mod notes;
mod pacer;
mod placement;
mod plan;
mod stages;
mod station;
pub mod suite;
mod timer;
mod touch;
pub mod tune;

pub use bench::{PlacedRanks, SweepRunner};
pub use error::{Error, Result};
pub use plan::{BufferLocation, BufferNum, HostMemory, PlacementSpec, Plan, Requirement};
