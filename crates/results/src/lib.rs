//! Results: the record of a run, the forms that it is written and read in, comparison and plots.
//! Nothing here knows of CUDA.
//!
//! Internal to the ferrybench programs: the files are a stable interface, and these types are not.

mod benchmark;
pub mod buffers;
pub mod compare;
mod copies;
mod csv;
pub mod expect;
pub mod explain;
pub mod floor;
mod headroom;
pub mod hunt;
mod matching;
pub mod matrix;
mod outliers;
mod patterns;
pub mod printed;
pub mod profile;
pub mod read;
pub mod record;
pub mod report;
mod results;
mod run;
mod series;
mod sheet;
mod spreadsheet;
mod summary;
mod table;
pub mod text;
mod timing;
pub mod variables;

pub use benchmark::Benchmark;
pub use results::Results;
pub use sheet::Sheet;
pub use timing::{Samples, Timing};
