//! The programs, run as their users run them.
//!
//! Device buffers are emulated, unless `FERRY_TEST_GPU=real` asks for the machine's own GPU.
//! `FERRY_TEST_PROGRAMS` names a folder of programs to run in place of those that Cargo built.
//! The tests under `labs` need surroundings that `scripts/test` provides.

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
