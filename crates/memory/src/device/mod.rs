//! Operations on GPU buffers: copies by the driver on streams, copies by the persistent kernel, and GPUDirect support.
#![allow(unsafe_code)]

mod as_mpi_does;
mod mover;
mod peer;
mod stream;

pub use as_mpi_does::CudaHostAlloc;
pub use mover::CopyKernel;
pub use peer::GdrFlush;
pub use stream::{Event, Stream};
