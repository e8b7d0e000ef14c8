//! The record of a run, and the forms that it is written in. Nothing here knows of CUDA.
//!
//! Internal to the ferrybench programs: the files are a stable interface, and these types are not.

mod benchmark;
mod csv;
pub mod record;
pub mod table;
mod timing;

pub use benchmark::Benchmark;
pub use timing::{Samples, Timing};
