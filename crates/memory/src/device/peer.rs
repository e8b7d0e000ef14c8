//! What CUDA asks of a program that lets something other than the GPU reach device memory.

use std::os::fd::{FromRawFd, OwnedFd};

use cudarc::driver::sys::{
    self, CUdevice_attribute as Attribute, CUflushGPUDirectRDMAWritesOptions as FlushOptions,
    CUflushGPUDirectRDMAWritesScope as Scope, CUflushGPUDirectRDMAWritesTarget as Target,
};

use crate::buffer::{Buffer, MemoryKind};
use crate::cuda::{GPU_PAGE, Gpu, Monitor};
use crate::error::{Error, Result};

/// How an adapter's writes to a GPU become visible to it. Their completion, which goes to host memory,
/// can overtake them.
pub struct RemoteWrites(Flush);

enum Flush {
    Needless,
    /// It keeps the context open.
    ByDriver(Gpu),
    /// Any copy that CUDA is given comes after the writes that the CPU has heard of.
    ByCopy(Buffer),
}

impl Gpu {
    /// Fails if `bytes` do not fit in the window through which the bus sees its memory, as far as NVML tells.
    pub fn require_bar1(&self, bytes: usize) -> Result<()> {
        match Monitor::open().bar1(self.info()).filter(|_| !self.info().is_coherent()) {
            Some([total, free]) if free < bytes as u64 => Err(Error::Unavailable(format!(
                "the buffers need {} MiB of GPU {}'s BAR1, and {} of its {} MiB are free; \
                 lower -m or -W, or enable a larger BAR1 in the firmware",
                bytes.div_ceil(1 << 20),
                self.info().index,
                free >> 20,
                total >> 20
            ))),
            _ => Ok(()),
        }
    }
}

impl RemoteWrites {
    /// Asks the GPU what it needs.
    pub fn of(gpu: &Gpu) -> Result<Self> {
        let ordering = gpu.info().attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING);
        let options = gpu.info().attribute(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
        Ok(Self(if ordering >= Scope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER as i32 {
            Flush::Needless
        } else if options & FlushOptions::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST as i32 != 0 {
            Flush::ByDriver(gpu.clone())
        } else {
            Flush::ByCopy(Buffer::new(MemoryKind::Device, 1, Some(gpu))?)
        }))
    }

    /// Whether [`flush`](Self::flush) does anything.
    pub fn need_flush(&self) -> bool {
        !matches!(self.0, Flush::Needless)
    }

    /// Whether a kernel that was running before the flush sees the writes too.
    pub fn reach_running_kernels(&self) -> bool {
        !matches!(self.0, Flush::ByCopy(_))
    }

    /// Returns once the GPU sees every write that has completed.
    #[inline]
    pub fn flush(&self) -> Result<()> {
        let target = Target::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX;
        match &self.0 {
            Flush::Needless => Ok(()),
            // SAFETY: the context is current.
            Flush::ByDriver(_open) => unsafe {
                cu!(cuFlushGPUDirectRDMAWrites(target, Scope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER))
            },
            Flush::ByCopy(buffer) => buffer.read(0, &mut [0]),
        }
    }
}

impl Buffer {
    /// Makes a blocking copy to a device buffer return only once the bytes are there, and not once they are
    /// queued. Whatever does not wait for the default stream needs that.
    pub fn sync_memops(&self) -> Result<()> {
        let (address, on) = (self.device_memory()?.address(), 1_u32);
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
        // SAFETY: the pointer is to a local of the attribute's type, and the address is in a live allocation.
        unsafe { cu!(cuPointerSetAttribute((&raw const on).cast(), attribute, address)) }
    }

    /// Readies a device buffer to be pinned, and returns the address and length of its GPU pages.
    pub(crate) fn expose(&self) -> Result<(u64, usize)> {
        self.sync_memops()?;
        Ok((self.start(), self.size().next_multiple_of(GPU_PAGE)))
    }

    /// The GPU pages of a device buffer, as a dma-buf.
    pub fn dma_buf(&self) -> Result<OwnedFd> {
        if self.device_memory()?.gpu().info().attribute(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 {
            return Err(Error::Unavailable("the GPU's driver exports none; NVIDIA's open kernel module does".into()));
        }
        let ((address, len), mut descriptor) = (self.expose()?, -1);
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        // SAFETY: the range is whole pages of a live allocation, and the call stores a descriptor that is ours.
        unsafe {
            cu!(cuMemGetHandleForAddressRange((&raw mut descriptor).cast(), address, len, kind, 0))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }
}
