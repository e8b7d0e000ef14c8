//! An open GPU: its context and our kernels.

use std::ptr;
use std::rc::Rc;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUresult, CUstream};

use super::driver::{self, GpuInfo};
use super::kernels::Kernels;
use crate::error::Result;

/// A handle to this process's GPU.
#[derive(Clone)]
pub struct Gpu(Rc<Open>);

struct Open {
    info: GpuInfo,
    kernels: Kernels,
    /// For reading, writing, filling and checking. No transport uses it.
    side_stream: CUstream,
    context: Context,
}

/// A hold on the primary context. Letting go of the last one frees all that the context owns.
struct Context(CUdevice, CUcontext);

impl Gpu {
    /// Makes the GPU's context current on this thread and loads the kernels.
    pub fn open(info: &GpuInfo) -> Result<Self> {
        let open = || {
            info.require_supported()?;
            let context = Context::enter(driver::device(info.index)?)?;
            let side_stream = create_stream(sys::CUstream_flags::CU_STREAM_NON_BLOCKING)?;
            let gpu = Self(Rc::new(Open { info: info.clone(), kernels: Kernels::load()?, side_stream, context }));
            // A driver's function is looked up at its first call, which for this one would come in a timed wait.
            gpu.check_health().map(|()| gpu)
        };
        open().map_err(|error| error.cannot(format_args!("use GPU {} ({})", info.index, info.name)))
    }

    /// What the driver says about it.
    pub fn info(&self) -> &GpuInfo {
        &self.0.info
    }

    /// Reports a fault of any earlier kernel or copy, without waiting for anything.
    pub fn check_health(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        finished("the GPU's work", unsafe { sys::cuStreamQuery(self.0.side_stream) }).map(drop)
    }

    pub(crate) fn kernels(&self) -> &Kernels {
        &self.0.kernels
    }

    pub(crate) fn side_stream(&self) -> CUstream {
        self.0.side_stream
    }

    pub(crate) fn finish_side_stream(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { cu!(cuStreamSynchronize(self.0.side_stream)) }
    }

    /// Copies on the side stream and waits for that stream alone.
    ///
    /// # Safety
    /// Both addresses must be valid for `len` bytes until this returns.
    pub(crate) unsafe fn copy_now(&self, to: u64, from: u64, len: usize) -> Result<()> {
        if len > 0 {
            // SAFETY: the caller vouches for the ranges, and the copy ends before we return.
            unsafe { cu!(cuMemcpyAsync(to, from, len, self.0.side_stream))? };
        }
        self.finish_side_stream()
    }

    /// Copies from the host as `cudaMemcpy` does, on the default stream.
    ///
    /// # Safety
    /// `from` must be valid for `len` bytes until this returns, and `to` until the GPU is idle.
    pub(crate) unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { cu!(cuMemcpyHtoD_v2(to, from.cast(), len)) }
    }

    /// What another thread can call to copy `bytes` to an address, and wait for that.
    ///
    /// # Safety
    /// The GPU must stay open, and the range allocated, until that call has returned.
    pub(crate) unsafe fn writer(&self, to: u64, bytes: Vec<u8>) -> impl FnOnce() -> Result<()> + Send + use<> {
        let (context, stream) = (self.0.context.1 as usize, self.0.side_stream as usize);
        // SAFETY: the driver takes calls from any thread, and the caller keeps the handles and the range alive.
        move || unsafe {
            cu!(cuCtxSetCurrent(context as CUcontext))?;
            cu!(cuMemcpyAsync(to, bytes.as_ptr() as u64, bytes.len(), stream as CUstream))?;
            cu!(cuStreamSynchronize(stream as CUstream))
        }
    }

    /// Waits until this process has no work left on it. A resident kernel that nobody paused holds this
    /// up until it ends by itself.
    pub fn drain(&self) {
        // SAFETY: the context is current. A failure means that it runs nothing any more.
        unsafe { sys::cuCtxSynchronize() };
    }
}

impl Context {
    fn enter(device: CUdevice) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer is to a local, and the context is held while it is current.
        unsafe {
            cu!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
            let context = Self(device, raw);
            cu!(cuCtxSetCurrent(raw))?;
            Ok(context)
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every stream, event and allocation holds a `Gpu`, so none is left.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.0) };
    }
}

pub(crate) fn create_stream(flags: sys::CUstream_flags) -> Result<CUstream> {
    let mut raw = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    unsafe { cu!(cuStreamCreate(&mut raw, flags as u32))? };
    Ok(raw)
}

pub(crate) fn finished(what: &str, status: CUresult) -> Result<bool> {
    match status {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        _ => driver::check(what, status).map(|()| true),
    }
}
