//! Buffers that an adapter may read and write.

use std::os::fd::AsRawFd;
use std::rc::Rc;

use super::abi::*;
use super::adapter::Adapter;
use super::causes;
use super::library::made;
use crate::buffer::Buffer;
use crate::device::DriverPages;
use crate::error::{Error, Result};

/// A protection domain: registrations, and the queues that may use them.
pub struct Domain {
    pub(super) raw: *mut ibv_pd,
    pub(super) adapter: Rc<Adapter>,
    access: u32,
}

/// How device memory is shown to an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Pinning {
    /// As a descriptor that the GPU's driver exports.
    #[strum(to_string = "dma-buf")]
    DmaBuf,
    /// By its address, which the kernel hands to `nvidia-peermem`.
    #[strum(to_string = "peer memory")]
    PeerMemory,
}

/// A registered buffer.
pub struct Registration {
    raw: *mut ibv_mr,
    pub(super) local_key: u32,
    remote_key: u32,
    pub(super) buffer: Buffer,
    domain: Rc<Domain>,
}

/// What the peer's adapter needs to write somewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// Where.
    pub address: u64,
    /// The permission.
    pub key: u32,
}

impl Domain {
    /// With `relaxed_ordering`, the adapter's writes may pass one another on the bus, though not their completion.
    /// An adapter that has no such thing ignores it.
    pub fn new(adapter: &Rc<Adapter>, relaxed_ordering: bool) -> Result<Rc<Self>> {
        // SAFETY: the context is open.
        let raw = made(unsafe { (adapter.api.ibv_alloc_pd)(adapter.raw) })
            .map_err(|error| Error::Unavailable(format!("ibv_alloc_pd failed on {}: {error}", adapter.name)))?;
        let relaxed = if relaxed_ordering { IBV_ACCESS_RELAXED_ORDERING } else { 0 };
        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | relaxed;
        Ok(Rc::new(Self { raw, adapter: adapter.clone(), access }))
    }

    /// Registers a host buffer.
    pub fn register(self: &Rc<Self>, buffer: &Buffer) -> Result<Registration> {
        let address = buffer.host_pointer(0, buffer.size()) as u64;
        let raw = self.by_address(address, buffer.size()).map_err(|error| causes::of_pinning(&error));
        self.keep(buffer, raw, "")
    }

    /// Registers memory of the GPU's driver, and gives it back at once.
    pub fn try_register(&self, pages: &DriverPages) -> Result<()> {
        let raw = self.by_address(pages.start as u64, pages.len).map_err(|error| {
            let (adapter, why) = (&self.adapter.name, causes::of_pinning(&error));
            Error::Unavailable(format!("{adapter} cannot register {} bytes from cuMemHostAlloc: {why}", pages.len))
        })?;
        // SAFETY: it is registered.
        unsafe { (self.adapter.api.ibv_dereg_mr)(raw) };
        Ok(())
    }

    /// Registers a device buffer.
    pub fn register_device(self: &Rc<Self>, buffer: &Buffer, pinning: Pinning) -> Result<Registration> {
        let (address, len) = buffer.expose()?;
        let raw = match (pinning, self.adapter.api.ibv_reg_dmabuf_mr) {
            (Pinning::PeerMemory, _) => self.by_address(address, len).map_err(|error| causes::of_peer_memory(&error)),
            (Pinning::DmaBuf, None) => Err("libibverbs is older than rdma-core 34".into()),
            (Pinning::DmaBuf, Some(register)) => buffer.dma_buf().map_err(|error| error.to_string()).and_then(|file| {
                // SAFETY: the domain is live, and the kernel keeps its own hold on the dma-buf.
                let raw = made(unsafe { register(self.raw, 0, len, address, file.as_raw_fd(), self.access) });
                raw.map_err(|error| causes::of_dma_buf(&error))
            }),
        };
        self.keep(buffer, raw, &format!(" by {pinning}"))
    }

    fn by_address(&self, address: u64, len: usize) -> std::io::Result<*mut ibv_mr> {
        // SAFETY: the domain is live, and the range outlives the registration.
        made(unsafe { (self.adapter.api.ibv_reg_mr_iova2)(self.raw, address as usize, len, address, self.access) })
    }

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
        // SAFETY: the library has just made it.
        let ibv_mr { lkey, rkey, .. } = unsafe { *raw };
        Ok(Registration { raw, local_key: lkey, remote_key: rkey, buffer: buffer.clone(), domain: self.clone() })
    }
}

impl Registration {
    /// The buffer.
    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// For the peer to write at `offset`.
    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.buffer.address(offset, 0), key: self.remote_key }
    }
}

impl Drop for Registration {
    /// The adapter fails any later access, so the buffer may go even with work outstanding.
    fn drop(&mut self) {
        // SAFETY: it is registered.
        unsafe { (self.domain.adapter.api.ibv_dereg_mr)(self.raw) };
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: every registration and queue holds it.
        unsafe { (self.adapter.api.ibv_dealloc_pd)(self.raw) };
    }
}
