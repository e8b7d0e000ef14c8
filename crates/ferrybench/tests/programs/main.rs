//! End-to-end tests, which run the ferrybench programs as child processes and check their output and exit codes.
//!
//! The GPU is emulated, unless `FERRY_TEST_GPU=real` selects the machine's own GPU.
//! `FERRY_TEST_PROGRAMS` names a directory of programs to run in place of those that Cargo built.
//! The tests under `environments` are ignored by default. `scripts/test` runs each in the environment that it needs.

mod accidents;
mod devices;
mod doctor;
mod earlier_results;
mod endings;
mod explain;
mod files;
mod gdrcopy;
mod huge;
mod hunts;
mod interruptions;
mod labs;
mod launched;
mod limits;
mod manual;
mod matrix;
mod pairs;
mod placement;
mod rdma;
mod repeats;
mod scarcity;
mod shells;
mod suite;
mod support;
mod table;
mod tools;
mod touch;
mod tuning;
mod usage;
mod verification;
