//! [`Gpu`], the handle to an open GPU: its primary context, the loaded kernels and a utility stream.

use std::ptr;
use std::rc::Rc;

use cudarc::driver::sys::{self, CUcontext, CUdevice, CUresult, CUstream};

use super::driver::{self, GpuInfo};
use super::kernels::Kernels;
use crate::error::Result;

/// A reference-counted handle to the GPU that this process has opened.
#[derive(Clone)]
pub struct Gpu(Rc<GpuInner>);

struct GpuInner {
    info: GpuInfo,
    kernels: Kernels,
    /// The stream for reading, writing, filling and checking buffers. No transport uses it.
    utility_stream: CUstream,
    context: PrimaryContext,
}

/// A reference to a device's primary context. Releasing the last reference frees everything that the context owns.
struct PrimaryContext(CUdevice, CUcontext);

impl Gpu {
    /// Makes the GPU's context current on this thread and loads the kernels.
    pub fn open(info: &GpuInfo) -> Result<Self> {
        let open = || {
            info.require_supported()?;
            let context = PrimaryContext::retain_and_set_current(driver::device(info.index)?)?;
            let utility_stream = create_stream(sys::CUstream_flags::CU_STREAM_NON_BLOCKING)?;
            let gpu =
                Self(Rc::new(GpuInner { info: info.clone(), kernels: Kernels::load()?, utility_stream, context }));
            // Driver symbols are resolved at their first call. Call `cuStreamQuery` now, so that its first call is not
            // in a timed wait.
            gpu.check_health().map(|()| gpu)
        };
        open().map_err(|error| error.into_unavailable(format_args!("use GPU {} ({})", info.index, info.name)))
    }

    /// Returns the properties of the GPU.
    pub fn info(&self) -> &GpuInfo {
        &self.0.info
    }

    /// Makes the GPU's context current on this thread. A process that has opened several GPUs must call it before it
    /// uses the buffers, streams or kernels of another one than before.
    pub fn make_current(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        unsafe { cu!(cuCtxSetCurrent(self.0.context.1)) }
    }

    /// Fails if an earlier kernel or copy has faulted. It does not block.
    pub fn check_health(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        query_result("the GPU's work", unsafe { sys::cuStreamQuery(self.0.utility_stream) }).map(drop)
    }

    /// Returns the number of bytes of the GPU's memory that are free.
    pub fn free_memory(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers refer to local variables.
        unsafe { cu!(cuMemGetInfo_v2(&mut free, &mut total)) }.map(|()| free)
    }

    pub(crate) fn kernels(&self) -> &Kernels {
        &self.0.kernels
    }

    pub(crate) fn utility_stream(&self) -> CUstream {
        self.0.utility_stream
    }

    pub(crate) fn synchronize_utility_stream(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { cu!(cuStreamSynchronize(self.0.utility_stream)) }
    }

    /// Copies `len` bytes on the utility stream, and synchronizes only that stream.
    ///
    /// # Safety
    /// Both addresses must be valid for `len` bytes until this returns.
    pub(crate) unsafe fn copy_blocking(&self, to: u64, from: u64, len: usize) -> Result<()> {
        if len > 0 {
            // SAFETY: the caller guarantees both ranges, and the copy completes before this function returns.
            unsafe { cu!(cuMemcpyAsync(to, from, len, self.0.utility_stream))? };
        }
        self.synchronize_utility_stream()
    }

    /// Returns a closure that copies `bytes` to the address `to` and waits for the copy. Any thread may call it.
    ///
    /// # Safety
    /// The GPU must stay open, and the range must stay allocated, until the closure has returned.
    pub(crate) unsafe fn deferred_write(&self, to: u64, bytes: Vec<u8>) -> impl FnOnce() -> Result<()> + Send + use<> {
        let (context, stream) = (self.0.context.1 as usize, self.0.utility_stream as usize);
        // SAFETY: the driver is thread-safe, and the caller keeps the handles and the range alive.
        move || unsafe {
            cu!(cuCtxSetCurrent(context as CUcontext))?;
            cu!(cuMemcpyAsync(to, bytes.as_ptr() as u64, bytes.len(), stream as CUstream))?;
            cu!(cuStreamSynchronize(stream as CUstream))
        }
    }

    /// Waits until all work of this process on the GPU has finished. A persistent kernel that has not been stopped
    /// delays this until its idle timeout expires.
    ///
    /// Call it between work on a stream and timed calls of a library. Until the context has been synchronized, that work
    /// makes each `cuStreamSynchronize` of the library about 0.7 µs slower, even if it has long been complete.
    pub fn synchronize(&self) {
        // SAFETY: the context is current. The status is ignored, because a context that has failed runs no more work.
        let _ = self.make_current().map(|()| unsafe { sys::cuCtxSynchronize() });
    }
}

impl PrimaryContext {
    fn retain_and_set_current(device: CUdevice) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: the pointer refers to a local variable, and the context is held while it is current.
        unsafe {
            cu!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
            let context = Self(device, raw);
            cu!(cuCtxSetCurrent(raw))?;
            Ok(context)
        }
    }
}

impl Drop for PrimaryContext {
    fn drop(&mut self) {
        // SAFETY: every stream, event and allocation holds a `Gpu`, so all of them have been dropped.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.0) };
    }
}

pub(crate) fn create_stream(flags: sys::CUstream_flags) -> Result<CUstream> {
    let mut raw = ptr::null_mut();
    // SAFETY: the pointer refers to a local variable.
    unsafe { cu!(cuStreamCreate(&mut raw, flags as u32))? };
    Ok(raw)
}

/// Converts the status of `cuStreamQuery` or `cuEventQuery` into whether the work is complete.
pub(crate) fn query_result(what: &str, status: CUresult) -> Result<bool> {
    match status {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        _ => driver::check(what, status).map(|()| true),
    }
}
