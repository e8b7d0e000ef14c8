//! The emulated CUDA driver and NVML: their entry points, and the GPU's address space, streams, graphs and kernels.

pub(crate) mod address_space;
mod api;
mod contents;
pub(crate) mod context;
pub(crate) mod current;
mod exchange;
mod fabric_memory;
mod graphs;
mod kernels;
mod nvml;
mod nvml_health;
pub(crate) mod streams;
