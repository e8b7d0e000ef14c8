//! Protection domains, and the registration of host and device buffers as memory regions (MRs).

use std::os::fd::AsRawFd;
use std::rc::Rc;

use super::abi::*;
use super::adapter::Adapter;
use super::causes;
use super::library::made;
use crate::buffer::Buffer;
use crate::device::DriverPages;
use crate::error::{Error, Result};

/// A protection domain (PD), which groups memory regions with the QPs that may use them.
pub struct Domain {
    pub(super) raw: *mut ibv_pd,
    pub(super) adapter: Rc<Adapter>,
    access: u32,
}

/// The mechanism by which device memory is registered with an HCA for GPUDirect RDMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Pinning {
    /// Registration of a dma-buf file descriptor that the GPU driver exports.
    #[strum(to_string = "dma-buf")]
    DmaBuf,
    /// Registration by virtual address, which the kernel resolves through `nvidia-peermem`.
    #[strum(to_string = "peer memory")]
    PeerMemory,
}

/// A memory region (MR): a buffer that is registered with an HCA. It keeps the buffer alive.
pub struct Registration {
    raw: *mut ibv_mr,
    pub(super) local_key: u32,
    remote_key: u32,
    pub(super) buffer: Buffer,
    domain: Rc<Domain>,
}

/// The address and key that a peer needs for an RDMA write into a memory region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The virtual address to write to, in the process that owns the region.
    pub address: u64,
    /// The region's remote key (rkey).
    pub key: u32,
}

impl Domain {
    /// Allocates a PD. With `relaxed_ordering`, its regions use PCIe relaxed ordering: the HCA's writes may overtake
    /// one another, but a completion still follows its data. An HCA without this feature ignores the flag.
    pub fn new(adapter: &Rc<Adapter>, relaxed_ordering: bool) -> Result<Rc<Self>> {
        // SAFETY: the context is open.
        let raw = made(unsafe { (adapter.api.ibv_alloc_pd)(adapter.raw) })
            .map_err(|error| Error::Unavailable(format!("ibv_alloc_pd failed on {}: {error}", adapter.name)))?;
        let relaxed = if relaxed_ordering { IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | relaxed;
        Ok(Rc::new(Self { raw, adapter: adapter.clone(), access }))
    }

    /// Registers the whole of a host buffer for local and remote writes.
    pub fn register(self: &Rc<Self>, buffer: &Buffer) -> Result<Registration> {
        let address = buffer.host_pointer(0, buffer.size()) as u64;
        let raw = self.by_address(address, buffer.size()).map_err(|error| causes::of_pinning(&error));
        self.keep(buffer, raw, "")
    }

    /// Tests whether the HCA can register memory from `cuMemHostAlloc`, and deregisters the memory again.
    pub fn try_register(&self, pages: &DriverPages) -> Result<()> {
        let raw = self.by_address(pages.start as u64, pages.len).map_err(|error| {
            let (adapter, why) = (&self.adapter.name, causes::of_pinning(&error));
            Error::Unavailable(format!("{adapter} cannot register {} bytes from cuMemHostAlloc: {why}", pages.len))
        })?;
        // SAFETY: the region was registered just above, and nothing else uses it.
        unsafe { (self.adapter.api.ibv_dereg_mr)(raw) };
        Ok(())
    }

    /// Registers the whole of a device buffer for GPUDirect RDMA, with the given mechanism.
    pub fn register_device(self: &Rc<Self>, buffer: &Buffer, pinning: Pinning) -> Result<Registration> {
        let (address, len) = buffer.expose()?;
        let raw = match (pinning, self.adapter.api.ibv_reg_dmabuf_mr) {
            (Pinning::PeerMemory, _) => self.by_address(address, len).map_err(|error| causes::of_peer_memory(&error)),
            (Pinning::DmaBuf, None) => Err("libibverbs is older than rdma-core 34".into()),
            (Pinning::DmaBuf, Some(register)) => buffer.dma_buf().map_err(|error| error.to_string()).and_then(|file| {
                // SAFETY: the PD is live, and the kernel takes its own reference to the dma-buf.
                let raw = made(unsafe { register(self.raw, 0, len, address, file.as_raw_fd(), self.access) });
                raw.map_err(|error| causes::of_dma_buf(&error))
            }),
        };
        self.keep(buffer, raw, &format!(" by {pinning}"))
    }

    fn by_address(&self, address: u64, len: usize) -> std::io::Result<*mut ibv_mr> {
        // SAFETY: the PD is live, and the callers keep the range allocated until it is deregistered.
        made(unsafe { (self.adapter.api.ibv_reg_mr_iova2)(self.raw, address as usize, len, address, self.access) })
    }

    /// Wraps a new registration in a [`MemoryRegion`], or turns its failure into an error. `how` names the mechanism.
    fn keep(
        self: &Rc<Self>,
        buffer: &Buffer,
        raw: std::result::Result<*mut ibv_mr, String>,
        how: &str,
    ) -> Result<Registration> {
        let raw = raw.map_err(|why| {
            let (adapter, size, kind) = (&self.adapter.name, buffer.size(), buffer.kind());
            Error::Unavailable(format!("{adapter} cannot register {size} bytes of {kind} memory{how}: {why}"))
        })?;
        // SAFETY: the pointer came from a successful registration.
        let ibv_mr { lkey, rkey, .. } = unsafe { *raw };
        Ok(Registration { raw, local_key: lkey, remote_key: rkey, buffer: buffer.clone(), domain: self.clone() })
    }
}

impl Registration {
    /// Returns the buffer that is registered.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// Returns the address and key with which the peer can write at byte `offset` of the buffer.
    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.buffer.address(offset, 0), key: self.remote_key }
    }
}

impl Drop for Registration {
    /// Deregisters the region. The HCA fails any later access, so the buffer may be freed even with work outstanding.
    fn drop(&mut self) {
        // SAFETY: this value owns the registration.
        unsafe { (self.domain.adapter.api.ibv_dereg_mr)(self.raw) };
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every MR and QP holds an `Rc` of this value, so all of them have been dropped.
        unsafe { (self.adapter.api.ibv_dealloc_pd)(self.raw) };
    }
}
