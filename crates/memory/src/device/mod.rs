//! Work on a GPU's buffers: the driver's copies, our kernel's, and letting others reach them.
#![allow(unsafe_code)]

mod as_mpi_does;
mod mover;
mod peer;
mod stream;

pub use as_mpi_does::DriverPages;
pub use mover::Mover;
pub use peer::RemoteWrites;
pub use stream::{Event, Stream};
