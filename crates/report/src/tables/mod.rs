//! Formats results as text: the OSU-style table of a run, summaries, stress tests and matrices. The HTML report reuses
//! these tables.

mod cells;
pub(crate) mod collective;
pub mod expectations;
mod headline;
pub mod matrix;
mod mpi_efficiency;
pub mod nccl_tests;
pub(crate) mod node;
mod osu_columns;
pub mod osu_table;
pub(crate) mod ratios;
pub mod raw_copy;
pub mod stress;
pub mod stress_findings;
pub mod summary;

pub(crate) use self::mpi_efficiency::MpiEfficiency;
pub use self::node::{NodeVerdict, node_tests};
