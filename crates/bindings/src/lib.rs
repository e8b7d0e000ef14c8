//! Safe bindings for the communication libraries that are loaded at run time: MPI, libibverbs and GDRCopy. This crate
//! holds the `unsafe` code that calls them. It is internal to the ferrybench programs and is not a stable interface.

mod dynlib;
pub mod gdrcopy;
pub mod mpi;
pub mod verbs;
pub mod watch;
