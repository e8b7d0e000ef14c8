//! Stores, reads, analyzes and prints benchmark results. This crate does not depend on CUDA.
//!
//! The crate is internal to ferrybench. The file formats are a stable interface, but the Rust types are not.

mod benchmark;
pub mod buffers;
pub mod compare;
mod copies;
pub mod csv;
pub mod expect;
mod expectation;
mod expectations_table;
pub mod explain;
pub mod floor;
mod headroom;
pub mod hunt;
pub mod labels;
mod matching;
pub mod matrix;
mod outliers;
mod patterns;
pub mod printed;
pub mod profile;
pub mod raw_copy_table;
pub mod read;
pub mod record;
pub mod report;
mod results;
mod run;
mod series;
mod sheet;
mod spreadsheet;
pub mod summary;
mod table;
pub mod text;
mod timing;
pub mod variables;

pub use benchmark::Benchmark;
pub use results::ResultSet;
pub use sheet::TextTable;
pub use timing::{Samples, Timing};
