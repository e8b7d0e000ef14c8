//! Driver calls that a CUDA-aware MPI relies on and ferrybench's own transports never make. `ferry doctor` probes them.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;

use cudarc::driver::sys::{self, CUmemorytype, CUpointer_attribute, CUresult};

use crate::buffer::{Buffer, MemoryKind};
use crate::cuda::{Gpu, check};
use crate::error::{Error, Result};
use crate::range::BufferRange;

/// Pinned host memory from `cuMemHostAlloc`.
pub struct CudaHostAlloc {
    start: *mut c_void,
    len: usize,
    /// Keeps the context alive until the memory is freed.
    _gpu: Gpu,
}

impl CudaHostAlloc {
    /// Allocates `len` bytes of pinned memory in the context of `gpu`.
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        let mut start = ptr::null_mut();
        // SAFETY: the pointer refers to a local variable.
        unsafe { cu!(cuMemHostAlloc(&mut start, len, 0))? };
        Ok(Self { start, len, _gpu: gpu.clone() })
    }

    /// Returns the whole allocation.
    pub fn range(&self) -> BufferRange<'_> {
        BufferRange { address: self.start as u64, size: self.len, is_mapped: true, allocation: PhantomData }
    }
}

impl Drop for CudaHostAlloc {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `cuMemHostAlloc`, and no GPU work ever uses this memory.
        unsafe { sys::cuMemFreeHost(self.start) };
    }
}

impl Gpu {
    /// Fails unless `cuPointerGetAttribute` tells device memory from pinned and pageable host memory.
    pub fn check_pointer_attributes(&self) -> Result<()> {
        for kind in [MemoryKind::Device, MemoryKind::Pinned, MemoryKind::Pageable] {
            let (buffer, mut found) = (Buffer::new(kind, 4096, Some(self))?, 0_u32);
            let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
            // SAFETY: the pointer refers to a local of the attribute's type, and the driver only looks the address up.
            match unsafe { sys::cuPointerGetAttribute((&raw mut found).cast(), attribute, buffer.address(8, 0)) } {
                // The driver returns this status for memory that is not known to it, such as pageable memory.
                CUresult::CUDA_ERROR_INVALID_VALUE => {}
                status => check("cuPointerGetAttribute", status)?,
            }
            if (found == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32) != (kind == MemoryKind::Device) {
                let other = if kind.is_host() { "device" } else { "host" };
                return Err(Error::Failed(format!("cuPointerGetAttribute reports {kind} memory as {other} memory")));
            }
        }
        Ok(())
    }
}
