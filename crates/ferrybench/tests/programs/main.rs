//! The programs, run as their users run them.
//!
//! Device buffers are emulated, unless `FERRY_TEST_GPU=real` asks for the machine's own GPU.
//! `FERRY_TEST_PROGRAMS` names a folder of programs to run in place of those that Cargo built.

mod devices;
mod endings;
mod files;
mod placement;
mod repeats;
mod suite;
mod support;
mod table;
mod tools;
mod usage;
mod verification;
