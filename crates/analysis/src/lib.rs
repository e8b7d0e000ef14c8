//! Reads results in every supported format, groups repeats into series, and compares, checks and explains them. It
//! prints and draws nothing. It is internal to ferrybench, and not a stable interface.
//!
//! Each run is loaded as a [`ResultTable`], which holds its values and its [`Fact`]s (metadata such as the host and the
//! window size). The tables that repeat one measurement form a [`ResultSeries`].

pub mod archive;
mod call_command;
pub mod compare;
pub mod csv_escape;
mod dedup;
pub mod expect;
pub mod explain;
pub mod fleet;
mod hosts;
pub mod matching;
mod nccl_command;
mod nccl_details;
pub mod node;
mod outliers;
pub mod read;
mod result_set;
mod run_problems;
pub mod series;
mod subject;
mod table;
mod topology;
pub mod trend;

pub use nccl_details::{GroupOutcome, NcclDetails};
pub use result_set::ResultSet;
pub use run_problems::RunProblems;
pub use series::{ResultSeries, Sample};
pub use subject::{Subject, SubjectFilter};
pub use table::{DataPoint, Fact, LABEL_PREFIX, PointDetail, RankSpread, ResultTable, RunStatus, UNKNOWN};
pub use topology::Topology;
