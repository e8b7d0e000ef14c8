//! Host and device buffers, copies between them, and the parts of the CUDA driver API that these need.
//!
//! Every access to a buffer is bounds-checked, and a buffer is not freed until the GPU work that uses it has finished.
//! This crate holds the `unsafe` code for buffers and CUDA. The `bindings` crate holds the `unsafe` code for the
//! communication libraries, and passes them addresses from a [`BufferRange`]. Crates that only use these two need no
//! `unsafe` code.
//!
//! This crate is internal to the ferrybench programs and is not a stable interface.

mod access;
mod buffer;
mod contents;
mod copy_batch;
#[macro_use]
mod cuda;
mod delayed_write;
mod device;
mod error;
mod gpu_mapping;
mod host;
mod iovecs;
mod pattern;
mod range;

pub use buffer::{Buffer, ExportedBuffer, HostCounter, MemoryKind, PageLock, StridedOffset};
pub use contents::{BlockRank, Contents, Data, Element, Operator, Poison, Reduction};
pub use copy_batch::CopyBatch;
pub use cuda::{
    GPU_PAGE, Gpu, GpuCounter, GpuHealth, GpuInfo, GpuLinks, GpuStatus, NvlinkDomain, NvlinkEnd, NvmlMonitor, abi,
};
pub use delayed_write::DelayedWrite;
pub use device::{
    CheckCounts, Command, CommandQueue, ContentsKernels, ContentsRange, CopyKernel, CudaHostAlloc, Doorbell, Event,
    ExchangeBuffers, ExchangeFlow, ExchangeKernel, ExchangeLaunch, ExchangeReport, ExportedDoorbell, GdrFlush,
    GpuScanner, Graph, Mailbox, PatternSlots, PersistentKernel, Stream, WrongByte,
};
pub use error::{Error, Result};
pub use gpu_mapping::{GpuMapping, GpuOffset};
pub use host::cma::{allow_ptrace, cma_read};
pub use iovecs::IoVecs;
pub use pattern::{MessageSequence, OVERWRITE_MASK, POISON_MASK, Pattern, ScanResult, Slots};
pub use range::BufferRange;
