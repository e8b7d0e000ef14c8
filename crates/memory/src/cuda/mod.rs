//! Owned handles for the CUDA driver API, which is loaded at run time.
//!
//! A process uses one GPU from one thread. The handles are not `Send`, and the GPU's context stays current on the
//! thread that opened it.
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
mod kernels;
mod status;

pub use allocation::GPU_PAGE;
pub(crate) use allocation::{GpuAllocation, HostRegistration, IpcHandle};
pub use context::Gpu;
pub(crate) use context::{create_stream, query_result};
pub use driver::GpuInfo;
pub(crate) use driver::check;
pub(crate) use kernels::THREADS_PER_BLOCK;
pub use status::{GpuLinks, GpuStatus, NvmlMonitor, count_nvlinks_to};
