//! End-to-end tests of reading, analysis and reporting. Each loads text and checks the CSV, verdicts or reports.

mod archive;
mod collectives;
mod compare;
mod criteria;
mod csv_input;
mod expect;
mod explain;
mod formats;
mod gpu_initiated;
mod labels;
mod logs;
mod matching;
mod matrices;
mod matrix_comparison;
mod metrics;
mod missing_runs;
mod mpi_efficiency;
mod prometheus;
mod properties;
mod real_noise;
mod report;
mod simulation;
mod stress;
mod support;
mod tools;
mod typed_facts;
