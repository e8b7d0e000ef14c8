//! Emulators of the CUDA driver, NVML, libibverbs and GDRCopy, so that every transport can be tested without hardware.
//! They are one shared library that tests install under several names. The emulated libibverbs and GDRCopy also work
//! with a real GPU.
//!
//! The emulated GPU behaves as adversarially as CUDA allows. Work starts late, streams overtake one another, and a copy
//! arrives in chunks in random order, so missing synchronization shows up as wrong bytes. Device addresses fault on the
//! CPU, and a GPU access to freed or unregistered memory is a sticky error.
//!
//! The emulator does not execute PTX. `kernels.rs` reimplements the kernels, and only a real GPU tests the real ones.

mod adapter;
mod api;
mod bus;
mod gdrapi;
mod kernels;
mod machine;
mod memory;
mod peripherals;
mod streams;

pub use machine::Emulator;
pub use peripherals::{Backend, Network, Peripherals, Trouble};

/// A `CUresult` status code. The constants below are the `CUDA_ERROR_*` values that the emulator returns.
type Status = u32;

const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
const NO_DEVICE: Status = 100;
const INVALID_CONTEXT: Status = 201;
const PEER_ACCESS_UNSUPPORTED: Status = 217;
const NOT_FOUND: Status = 500;
const NOT_READY: Status = 600;
const ILLEGAL_ADDRESS: Status = 700;
