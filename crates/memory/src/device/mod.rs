//! Operations on GPU buffers: copies by the driver on streams, copies by the persistent kernel, and GPUDirect support.
#![allow(unsafe_code)]

mod as_mpi_does;
mod mover;
mod peer;
mod stream;

pub use as_mpi_does::DriverPages;
pub use mover::Mover;
pub use peer::RemoteWrites;
pub use stream::{Event, Stream};
