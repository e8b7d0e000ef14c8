//! One handle for every kind of memory.
//!
//! Another process or a GPU may write a buffer at any time, so its bytes are only ever copied in
//! and out: no Rust reference to them exists, other than to atomics.
#![allow(unsafe_code)]

use std::ops::Deref;
use std::ptr;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use serde::{Deserialize, Serialize};

use crate::cuda::{Allocation, Gpu, IpcHandle, PageLock};
use crate::error::{Error, Result};
use crate::host::{Mapping, SharedFile};

const UNREACHED: &str = "the CPU cannot reach this buffer";

/// Where a buffer lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum MemoryKind {
    /// Private host memory, as `malloc` gives it.
    Pageable,
    /// Shared host memory, page-locked by each process whose GPU reaches it.
    Pinned,
    /// A GPU's own memory.
    Device,
    /// CUDA's managed memory.
    Managed,
}

impl MemoryKind {
    /// Whether this is host memory, for the CPU to read and write.
    pub fn is_host(self) -> bool {
        matches!(self, Self::Pageable | Self::Pinned)
    }
}

/// A handle to memory, which is freed with the last handle.
#[derive(Clone)]
pub struct Buffer {
    address: u64,
    size: usize,
    kind: MemoryKind,
    /// Whether this process can load and store at that address.
    is_mapped: bool,
    backing: Rc<Backing>,
}

enum Backing {
    // The lock comes first, to be dropped before its pages.
    Host {
        lock: Option<PageLock>,
        mapping: Mapping,
    },
    Gpu(Allocation),
    /// The pageable memory of another process, which only the system can copy.
    Distant {
        process: u32,
    },
}

/// What another process on this node needs to map a buffer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export(Exported);

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Exported {
    Host(SharedFile),
    Device(IpcHandle, usize),
    Private { process: u32, address: u64, size: usize },
}

/// An offset in a buffer, and the distance from there to each further message.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    /// The buffer.
    pub buffer: &'a Buffer,
    /// Where the first message starts.
    pub offset: usize,
    /// From one message's start to the next; 0 puts them all on the same bytes.
    pub stride: usize,
}

/// An atomic word in host memory, which keeps its buffer alive.
#[derive(Clone)]
pub struct Word {
    address: u64,
    buffer: Buffer,
}

impl Buffer {
    /// Allocates `size` bytes. `gpu` holds device and managed memory, and page-locks pinned memory.
    pub fn new(kind: MemoryKind, size: usize, gpu: Option<&Gpu>) -> Result<Self> {
        let size = size.max(1);
        let what = format!("allocate {size} bytes of {kind} memory");
        let refused = |error| Error::Unavailable(format!("cannot {what}: {error}"));
        match (kind, gpu) {
            (MemoryKind::Pageable, _) => Self::host(kind, Mapping::private(size).map_err(refused)?, None),
            (MemoryKind::Pinned, _) => Self::host(kind, Mapping::shared(size).map_err(refused)?, gpu),
            (_, None) => Err(Error::Unavailable(format!("cannot {what} without a GPU"))),
            (_, Some(gpu)) => {
                let allocation = Allocation::new(gpu, size, kind == MemoryKind::Managed);
                Ok(Self::on_gpu(kind, size, allocation.map_err(|error| error.cannot(what))?))
            }
        }
    }

    /// Maps another process's buffer, for `gpu` too if there is one. Drop it before its owner does.
    /// A pageable one serves only for [`copy_across`](crate::Copies::copy_across).
    pub fn import(export: &Export, gpu: Option<&Gpu>) -> Result<Self> {
        match (&export.0, gpu) {
            (Exported::Host(file), _) => {
                let mapping = Mapping::open(*file).map_err(|error| {
                    Error::Unavailable(format!("cannot map the other rank's shared memory through /proc: {error}"))
                })?;
                Self::host(MemoryKind::Pinned, mapping, gpu)
            }
            (Exported::Device(handle, size), Some(gpu)) => {
                let allocation = Allocation::open(gpu, handle)
                    .map_err(|error| error.cannot("map the other rank's device memory with CUDA IPC"))?;
                Ok(Self::on_gpu(MemoryKind::Device, *size, allocation))
            }
            (Exported::Device(..), None) => Err(Error::Unavailable("cannot map device memory without a GPU".into())),
            (&Exported::Private { process, address, size }, _) => {
                let backing = Rc::new(Backing::Distant { process });
                Ok(Self { address, size, kind: MemoryKind::Pageable, is_mapped: false, backing })
            }
        }
    }

    fn host(kind: MemoryKind, mapping: Mapping, gpu: Option<&Gpu>) -> Result<Self> {
        let (address, size) = (mapping.address(), mapping.size());
        let lock = gpu.map(|gpu| PageLock::new(gpu, &mapping)).transpose();
        let lock = lock.map_err(|error| error.cannot(format_args!("page-lock {size} bytes of host memory")))?;
        Ok(Self { address, size, kind, is_mapped: true, backing: Rc::new(Backing::Host { lock, mapping }) })
    }

    fn on_gpu(kind: MemoryKind, size: usize, allocation: Allocation) -> Self {
        Self { address: allocation.address(), size, kind, is_mapped: false, backing: Rc::new(Backing::Gpu(allocation)) }
    }

    /// Describes a buffer that is not managed to another process.
    pub fn export(&self) -> Result<Export> {
        let exported = match &*self.backing {
            Backing::Host { mapping, .. } => Some(mapping.shared_file().map_or(
                Exported::Private { process: std::process::id(), address: self.address, size: self.size },
                Exported::Host,
            )),
            Backing::Distant { .. } => None,
            Backing::Gpu(_) if self.kind == MemoryKind::Managed => None,
            Backing::Gpu(allocation) => {
                let handle = allocation.export().map_err(|error| error.cannot("share device memory with CUDA IPC"))?;
                Some(Exported::Device(handle, self.size))
            }
        };
        let private = || Error::Unavailable(format!("another process cannot map {} memory", self.kind));
        exported.map(Export).ok_or_else(private)
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The address of its first byte, which a later buffer may have too.
    pub fn start(&self) -> u64 {
        self.address
    }

    /// Where it lives.
    pub fn kind(&self) -> MemoryKind {
        self.kind
    }

    /// The place at `offset`, for one message.
    pub fn at(&self, offset: usize) -> Place<'_> {
        Place { buffer: self, offset, stride: 0 }
    }

    /// Copies `bytes` in, and returns when they are there.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let to = self.address(offset, bytes.len());
        if self.is_mapped {
            // SAFETY: the range is inside the live mapping, which no reference such as `bytes` points into.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to as *mut u8, bytes.len()) }
        } else {
            // SAFETY: both ranges are valid for the length until the call returns.
            unsafe { self.holder().expect(UNREACHED).copy_now(to, bytes.as_ptr() as u64, bytes.len())? }
        }
        Ok(())
    }

    /// Copies bytes out, without waiting for any other work on the GPU.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let (from, to, len) = (self.address(offset, bytes.len()), bytes.as_mut_ptr(), bytes.len());
        if self.is_mapped {
            // SAFETY: the range is inside the live mapping, which no reference such as `bytes` points into.
            unsafe { ptr::copy_nonoverlapping(from as *const u8, to, len) }
        } else {
            // SAFETY: both ranges are valid for the length until the call returns.
            unsafe { self.holder().expect(UNREACHED).copy_now(to as u64, from, len)? }
        }
        Ok(())
    }

    /// Copies from host to device memory as `cudaMemcpy` does. From pageable memory, that may return before the
    /// bytes are there: see [`sync_memops`](Self::sync_memops).
    pub fn upload(&self, offset: usize, from: Place, len: usize) -> Result<()> {
        let (to, from) = (self.address(offset, len), from.buffer.host_pointer(from.offset, len));
        // SAFETY: both ranges are inside buffers, which wait for the GPU before they go.
        unsafe { self.device_memory()?.gpu().upload(to, from, len) }
    }

    /// The GPU that holds it.
    pub(crate) fn holder(&self) -> Option<&Gpu> {
        match &*self.backing {
            Backing::Host { .. } | Backing::Distant { .. } => None,
            Backing::Gpu(memory) => Some(memory.gpu()),
        }
    }

    /// The other process whose private memory it is.
    #[inline]
    pub(crate) fn owner(&self) -> Option<u32> {
        if let Backing::Distant { process } = *self.backing { Some(process) } else { None }
    }

    /// The whole of a host buffer as atomic words.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        let start = self.host_pointer(0, self.size).cast();
        // SAFETY: the mapping is page-aligned, initialised and lives as long as `self`, and atomics
        // may change under a shared reference.
        unsafe { std::slice::from_raw_parts(start, self.size / 8) }
    }

    /// A handle to the aligned word at byte `offset` of a host buffer.
    pub fn word(&self, offset: usize) -> Word {
        assert!(offset.is_multiple_of(8), "a word at offset {offset} is not aligned");
        Word { address: self.host_pointer(offset, 8) as u64, buffer: self.clone() }
    }

    /// The memory of a device buffer, which is all that an adapter or GDRCopy can pin.
    pub(crate) fn device_memory(&self) -> Result<&Allocation> {
        match &*self.backing {
            Backing::Gpu(allocation) if self.kind == MemoryKind::Device => Ok(allocation),
            _ => Err(Error::Unavailable(format!("{} memory cannot be pinned on a GPU", self.kind))),
        }
    }

    /// The address of a range, which must lie inside the buffer.
    #[inline]
    pub(crate) fn address(&self, offset: usize, len: usize) -> u64 {
        assert!(offset <= self.size && len <= self.size - offset, "a range lies outside its buffer");
        self.address + offset as u64
    }

    #[inline]
    pub(crate) fn host_pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(self.is_mapped, "{UNREACHED}");
        self.address(offset, len) as *mut u8
    }

    #[inline]
    pub(crate) fn gpu_address(&self, offset: usize, len: usize) -> u64 {
        let unlocked = matches!(*self.backing, Backing::Host { lock: None, .. } | Backing::Distant { .. });
        assert!(!unlocked, "the GPU cannot reach this buffer");
        self.address(offset, len)
    }
}

impl Word {
    pub(crate) fn gpu_address(&self) -> u64 {
        self.buffer.gpu_address((self.address - self.buffer.address) as usize, 8)
    }
}

impl Deref for Word {
    type Target = AtomicU64;

    #[inline]
    fn deref(&self) -> &AtomicU64 {
        // SAFETY: `Buffer::word` checked the alignment and bounds, and `self.buffer` keeps it mapped.
        unsafe { AtomicU64::from_ptr(self.address as *mut u64) }
    }
}
