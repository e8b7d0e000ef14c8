//! Every form of output: the printed table, text summaries, CSV, comparisons, charts and the HTML report.
//!
//! This crate is internal to ferrybench. The file formats are a stable interface, but the Rust types are not.

pub mod chart;
pub mod comparison;
pub mod csv;
mod html;
mod report;
pub mod tables;
mod text_table;

pub use report::Report;
pub use text_table::TextTable;
