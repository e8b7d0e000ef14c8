//! Emulators of the CUDA driver, NVML, libibverbs, libfabric, GDRCopy and NCCL, so that every transport can be tested
//! without hardware. They are one shared library that tests install under several names. libibverbs, libfabric and
//! GDRCopy also work with a real GPU.
//!
//! The emulated GPU behaves as adversarially as CUDA allows. Work starts late, streams overtake one another, and a copy
//! arrives in chunks in random order, so missing synchronization shows up as wrong bytes. Device addresses fault on the
//! CPU, and a GPU access to freed or unregistered memory is a sticky error.
//!
//! The emulator does not execute PTX. `cuda/kernels.rs` and `cuda/exchange.rs` reimplement the kernels, and only a real
//! GPU tests the real ones.

#[macro_use]
mod exports;

mod config;
mod contract;
mod cuda;
mod gdrcopy;
mod gpudirect;
mod nccl;
mod ofi;
mod verbs;

pub use config::faults::DeviceFault;
pub use config::gpu::{GpuEmulator, GpuFaults, NvlinkDomain};
pub use config::machines::{CpuTopology, Machine};
pub use config::nccl::{NcclEmulator, NcclNetwork, NcclNodeTransport, SlowRanks};
pub use config::peripherals::*;
pub use ofi::{CudaSupport, OfiEmulator, OfiFault, OfiProvider};

/// A `CUresult` status code. The constants below are the `CUDA_ERROR_*` values that the emulator returns.
type CuResult = u32;

const INVALID_VALUE: CuResult = 1;
const OUT_OF_MEMORY: CuResult = 2;
const NOT_INITIALIZED: CuResult = 3;
const DEVICE_UNAVAILABLE: CuResult = 46;
const NO_DEVICE: CuResult = 100;
const INVALID_DEVICE: CuResult = 101;
const INVALID_CONTEXT: CuResult = 201;
const PEER_ACCESS_UNSUPPORTED: CuResult = 217;
const INVALID_HANDLE: CuResult = 400;
const ILLEGAL_STATE: CuResult = 401;
const NOT_FOUND: CuResult = 500;
const NOT_READY: CuResult = 600;
const ILLEGAL_ADDRESS: CuResult = 700;
const CONTEXT_IS_DESTROYED: CuResult = 709;
const HOST_MEMORY_ALREADY_REGISTERED: CuResult = 712;
const NOT_PERMITTED: CuResult = 800;
const NOT_SUPPORTED: CuResult = 801;
const CAPTURE_UNSUPPORTED: CuResult = 900;
const CAPTURE_INVALIDATED: CuResult = 901;
