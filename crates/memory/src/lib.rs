//! Where bytes live: host and device buffers, the libraries that reach into them, and the payload pattern.
//!
//! Every pointer into a buffer is in this crate. What it offers is bounds-checked, and a buffer
//! outlives the device work that touches it, so the crates above need no `unsafe`.
//!
//! Internal to the ferrybench programs: not a stable interface.

#[macro_use]
mod cuda;

mod buffer;
mod copies;
mod cross_memory;
mod device;
mod error;
mod foreign;
pub mod gdrcopy;
mod handling;
mod host;
mod late;
pub mod mpi;
mod pattern;
mod touch;
mod uncached;
mod vectored;
pub mod verbs;

pub use buffer::{Buffer, Export, MemoryKind, Place, Word};
pub use copies::Copies;
pub use cross_memory::{admit_other_process, read_other_process};
pub use cuda::{GPU_PAGE, Gpu, GpuInfo, Links, Monitor, Status, abi, nvlinks_to};
pub use device::{DriverPages, Event, Mover, RemoteWrites, Stream};
pub use error::{Error, Result};
pub use late::LateWrite;
pub use pattern::{Corruption, Diagnosis, Inspector, Ledger, Mismatch, Pattern, Series, Slots};
pub use vectored::Pieces;
