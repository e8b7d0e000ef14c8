//! The emulated CUDA driver and NVML: their entry points, and the GPU's address space, streams and kernels.

#[macro_use]
mod exports;

mod address_space;
mod api;
mod contents;
mod context;
mod exchange;
mod fabric_memory;
mod kernels;
mod nvml;
pub(crate) mod streams;
