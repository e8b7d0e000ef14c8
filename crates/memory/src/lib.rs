//! Host and device buffers, copies between them, and the parts of the CUDA driver API that these need.
//!
//! Every access to a buffer is bounds-checked, and a buffer is not freed until the GPU work that uses it has finished.
//! Crates that only use this API therefore need no `unsafe`.
//!
//! This crate is internal to the ferrybench programs and is not a stable interface.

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

pub use buffer::{Buffer, ExportedBuffer, HostCounter, MemoryKind, StridedOffset};
pub use copies::CopyBatch;
pub use cross_memory::{allow_ptrace, cma_read};
pub use cuda::{GPU_PAGE, Gpu, GpuInfo, GpuLinks, GpuStatus, NvmlMonitor, abi, count_nvlinks_to};
pub use device::{CopyKernel, CudaHostAlloc, Event, GdrFlush, Stream};
pub use error::{Error, Result};
pub use late::DelayedWrite;
pub use pattern::{Corruption, Diagnosis, MessageLog, MessageSequence, Mismatch, Pattern, PatternChecker, Slots};
pub use vectored::IoVecs;
