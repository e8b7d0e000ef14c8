//! Owned handles for the CUDA driver API, which is loaded at run time.
//!
//! A process uses its GPUs from one thread, so the handles are not `Send`. The context of the GPU that was opened last
//! stays current, until [`Gpu::make_current`] selects another.
#![allow(unsafe_code)]

/// Calls a driver function and converts its status into a `Result` whose error names the function.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::cuda::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}

pub mod abi;
mod allocation;
mod context;
mod driver;
mod fabric_memory;
mod kernels;
mod nvml;

pub use self::allocation::GPU_PAGE;
pub(crate) use self::allocation::{GpuAllocation, HostRegistration, IpcHandle, LibraryFree};
pub use self::context::Gpu;
pub(crate) use self::context::{create_stream, query_result};
pub use self::driver::GpuInfo;
pub(crate) use self::driver::check;
pub(crate) use self::kernels::{ContentsModule, Kernel, THREADS_PER_BLOCK, load_exchange_kernels};
pub use self::nvml::{GpuCounter, GpuHealth, GpuLinks, GpuStatus, NvlinkDomain, NvlinkEnd, NvmlMonitor};
