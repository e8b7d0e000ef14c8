//! The emulated GPU's address space: allocations, registered host memory, CUDA IPC and bounds-checked access.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fs::File;
use std::os::fd::{AsRawFd, IntoRawFd};
use std::sync::atomic::AtomicU64;
use std::{process, ptr};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, MremapFlags, ProtFlags, mmap_anonymous, mremap, mremap_fixed, munmap};

use super::current;
use crate::config::gpu::{GPU_CONFIG, may_open};
use crate::{
    CuResult, HOST_MEMORY_ALREADY_REGISTERED, ILLEGAL_ADDRESS, INVALID_CONTEXT, INVALID_VALUE, OUT_OF_MEMORY,
    PEER_ACCESS_UNSUPPORTED,
};

pub(crate) const CAPACITY: u64 = 16 << 30;
/// The lowest device address. It is above the addresses that the CPU can access, so a CPU access faults.
pub(crate) const FIRST_DEVICE_ADDRESS: u64 = 1 << 52;
/// The offset of every allocation from a page boundary, in bytes. CUDA guarantees only 256-byte alignment.
const MISALIGNMENT: u64 = 512;
/// The initial value of device memory, which CUDA does not zero.
const INITIAL_BYTE: u8 = 0xA5;
/// How many bytes at the start of an allocation get [`INITIAL_BYTE`]. Even a small buffer allocates 2 MiB, and faulting
/// in all of those pages would take a quarter of a short run's time.
const INITIALIZED_BYTES: u64 = 128 << 10;

/// The owner's PID, file descriptor and GPU index, padded to the size of a `CUipcMemHandle` or a fabric handle.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct IpcHandle([u32; 16]);

impl IpcHandle {
    pub(crate) fn new(memory: &File, gpu: u32) -> Self {
        let mut words = [0; 16];
        words[..3].copy_from_slice(&[process::id(), memory.as_raw_fd() as u32, gpu]);
        Self(words)
    }

    pub(crate) fn open(self) -> Result<File, CuResult> {
        let [owner, descriptor, ..] = self.0;
        File::options().read(true).write(true).open(format!("/proc/{owner}/fd/{descriptor}")).map_err(|_| INVALID_VALUE)
    }
}

/// Returns a memfd of `len` bytes that holds device memory.
pub(crate) fn new_memory(len: u64) -> Result<File, CuResult> {
    let file = File::from(memfd_create("emulated-gpu", MemfdFlags::CLOEXEC).map_err(|_| OUT_OF_MEMORY)?);
    file.set_len(len).map(|()| file).map_err(|_| OUT_OF_MEMORY)
}

/// The kind of call that made a range accessible, which decides the calls that accept it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Host,
    Device,
    Managed,
    /// `cuIpcOpenMemHandle`.
    Imported,
    /// `cuMemMap` of memory with a fabric handle.
    Fabric,
    /// `ncclMemAlloc`, which in the real library uses `cuMemMap`.
    Nccl,
}

struct MappedRange {
    origin: Origin,
    len: u64,
    /// The host address at which the bytes are stored.
    host: u64,
    /// The memfd and mapping that back device or managed memory. It is `None` for registered host memory.
    device: Option<(File, MmapRaw)>,
    sync_memops: bool,
    /// The GPU whose context was current when the range was mapped, or for imported memory when it was exported.
    gpu: u32,
}

impl MappedRange {
    fn new(origin: Origin, len: u64, host: u64, device: Option<(File, MmapRaw)>) -> Self {
        Self { origin, len, host, device, sync_memops: false, gpu: current::gpu() }
    }
}

#[derive(Default)]
pub(crate) struct AddressSpace {
    ranges: BTreeMap<u64, MappedRange>,
}

impl AddressSpace {
    pub(crate) fn free_bytes(&self) -> u64 {
        CAPACITY
            .saturating_sub(self.ranges.values().filter(|range| range.device.is_some()).map(|range| range.len).sum())
    }

    pub(crate) fn allocate(&mut self, len: u64, origin: Origin) -> Result<u64, CuResult> {
        if len == 0 {
            return Err(INVALID_VALUE);
        }
        let address = self.map(new_memory(MISALIGNMENT + len)?, origin)?;
        // SAFETY: the range was mapped just now.
        unsafe { ptr::write_bytes(self.pointer(address, len)?, INITIAL_BYTE, len.min(INITIALIZED_BYTES) as usize) };
        Ok(address)
    }

    /// Maps `file` as GPU memory and returns its address. Like the real driver, it reuses the addresses of freed
    /// allocations.
    fn map(&mut self, file: File, origin: Origin) -> Result<u64, CuResult> {
        let map = MmapRaw::map_raw(&file).map_err(|_| OUT_OF_MEMORY)?;
        let (len, host) = (map.len() as u64 - MISALIGNMENT, map.as_mut_ptr() as u64 + MISALIGNMENT);
        let mut addresses = (FIRST_DEVICE_ADDRESS + MISALIGNMENT..).step_by(2 * CAPACITY as usize);
        let address = addresses.find(|address| !self.ranges.contains_key(address)).ok_or(OUT_OF_MEMORY)?;
        let address = if GPU_CONFIG.peer_memory || origin == Origin::Managed { host } else { address };
        self.ranges.insert(address, MappedRange::new(origin, len, host, Some((file, map))));
        Ok(address)
    }

    pub(crate) fn map_fabric_memory(&mut self, address: u64, file: File) -> Result<(), CuResult> {
        let map = MmapRaw::map_raw(&file).map_err(|_| OUT_OF_MEMORY)?;
        let (len, host) = (map.len() as u64, map.as_mut_ptr() as u64);
        self.ranges.insert(address, MappedRange::new(Origin::Fabric, len, host, Some((file, map))));
        Ok(())
    }

    pub(crate) fn unmap_fabric_memory(&mut self, address: u64) {
        self.ranges.remove(&address);
    }

    /// Allocates and registers host memory for `cuMemHostAlloc`. The memory is never freed.
    pub(crate) fn allocate_on_host(&mut self, len: u64) -> Result<u64, CuResult> {
        let start = vec![0_u8; len as usize].leak().as_mut_ptr() as u64;
        self.register(start, len).map(|()| start)
    }

    pub(crate) fn register(&mut self, host: u64, len: u64) -> Result<(), CuResult> {
        self.ranges.insert(host, MappedRange::new(Origin::Host, len, host, None)).map_or(Ok(()), |_| Err(INVALID_VALUE))
    }

    /// Registers whole pages for `cuMemHostRegister`. Like a real GPU, the emulator keeps using those pages even if
    /// other memory is later mapped at their address. It does that through a second mapping, which only shared memory
    /// allows, so it first replaces private memory with a shared copy.
    pub(crate) fn page_lock(&mut self, start: u64, len: u64) -> Result<(), CuResult> {
        if self.ranges.range(..start + len).next_back().is_some_and(|(first, range)| first + range.len > start) {
            return Err(HOST_MEMORY_ALREADY_REGISTERED);
        }
        let (at, bytes) = (start as *mut c_void, len as usize);
        // SAFETY: the caller has passed a mapped range that starts on a page. The range keeps its contents, and with an
        // old size of 0, `mremap` leaves the old mapping in place.
        let alias = unsafe {
            if let Ok(alias) = mremap(at, 0, bytes, MremapFlags::MAYMOVE) {
                alias
            } else {
                let access = ProtFlags::READ | ProtFlags::WRITE;
                let copy =
                    mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::SHARED).map_err(|_| OUT_OF_MEMORY)?;
                ptr::copy(at.cast::<u8>(), copy.cast(), bytes);
                mremap_fixed(copy, 0, bytes, MremapFlags::MAYMOVE, at).map_err(|_| INVALID_VALUE)?;
                copy
            }
        };
        let range = MappedRange::new(Origin::Host, len, alias as u64, None);
        self.ranges.insert(start, range).map_or(Ok(()), |_| Err(INVALID_VALUE))
    }

    /// Undoes [`page_lock`](Self::page_lock).
    pub(crate) fn unlock(&mut self, start: u64) -> Result<(), CuResult> {
        let range = self.ranges.remove(&start).filter(|range| range.device.is_none() && range.host != start);
        let MappedRange { host, len, .. } = range.ok_or(INVALID_VALUE)?;
        // SAFETY: `page_lock` made this mapping, and only the entry that was just removed referred to it.
        unsafe { munmap(host as *mut c_void, len as usize) }.map_err(|_| INVALID_VALUE)
    }

    /// Removes the range that starts at `address`, which must have one of `origins`.
    pub(crate) fn remove(&mut self, address: u64, origins: &[Origin]) -> Result<(), CuResult> {
        self.ranges.get(&address).filter(|range| origins.contains(&range.origin)).ok_or(INVALID_VALUE)?;
        self.ranges.remove(&address);
        Ok(())
    }

    /// Returns the origin of the range that contains `address`.
    pub(crate) fn origin(&self, address: u64) -> Result<Origin, CuResult> {
        let holder = self.ranges.range(..=address).next_back().filter(|(start, range)| address < **start + range.len);
        holder.map(|(_, range)| range.origin).ok_or(INVALID_VALUE)
    }

    /// Returns the GPU that has allocated the memory at `address`. Host and managed memory belong to no GPU.
    pub(crate) fn owner(&self, address: u64) -> Option<u32> {
        let (start, range) = self.ranges.range(..=address).next_back()?;
        (address < start + range.len && matches!(range.origin, Origin::Device | Origin::Nccl)).then_some(range.gpu)
    }

    /// Returns the GPU in whose memory `address` is, also if another process has allocated it.
    pub(crate) fn location(&self, address: u64) -> Option<u32> {
        let (start, range) = self.ranges.range(..=address).next_back()?;
        (address < start + range.len && ![Origin::Host, Origin::Managed].contains(&range.origin)).then_some(range.gpu)
    }

    /// Returns the start, the length and the `SYNC_MEMOPS` flag of the device allocation that contains `address`.
    pub(crate) fn allocation(&mut self, address: u64) -> Result<(u64, u64, &mut bool), CuResult> {
        let holder = self.ranges.range_mut(..=address).next_back();
        let holder = holder.filter(|(start, range)| range.device.is_some() && address < **start + range.len);
        holder.map(|(&start, range)| (start, range.len, &mut range.sync_memops)).ok_or(INVALID_VALUE)
    }

    /// Returns a memfd that represents the dma-buf of a range. The range must be whole host pages of one allocation
    /// from `cuMemAlloc`. The memfd's name shows whether the mapping is `over_pcie`.
    pub(crate) fn dma_buf(&mut self, address: u64, len: u64, over_pcie: bool) -> Result<i32, CuResult> {
        let (start, size, _) = self.allocation(address)?;
        if !(address | len).is_multiple_of(4096)
            || address + len > start + size
            || self.origin(address)? != Origin::Device
        {
            return Err(INVALID_VALUE);
        }
        let name = if over_pcie { "dmabuf-pcie" } else { "dmabuf" };
        let file = File::from(memfd_create(name, MemfdFlags::CLOEXEC).map_err(|_| OUT_OF_MEMORY)?);
        file.set_len(len).map_err(|_| OUT_OF_MEMORY)?;
        Ok(file.into_raw_fd())
    }

    pub(crate) fn export(&self, address: u64) -> Result<IpcHandle, CuResult> {
        let range = self.ranges.get(&address).filter(|range| range.origin == Origin::Device);
        let (file, _) = range.and_then(|range| range.device.as_ref()).ok_or(INVALID_VALUE)?;
        Ok(IpcHandle::new(file, current::gpu()))
    }

    pub(crate) fn import(&mut self, handle: IpcHandle) -> Result<u64, CuResult> {
        let [owner, _, gpu, ..] = handle.0;
        if owner == process::id() || !may_open(gpu) {
            return Err(INVALID_CONTEXT);
        }
        if gpu != current::gpu() && !GPU_CONFIG.peer_access {
            return Err(PEER_ACCESS_UNSUPPORTED);
        }
        let address = self.map(handle.open()?, Origin::Imported)?;
        self.ranges.entry(address).and_modify(|range| range.gpu = gpu);
        Ok(address)
    }

    /// Translates a GPU address range into a host pointer. Fails unless the range is allocated or registered.
    pub(crate) fn pointer(&self, address: u64, len: u64) -> Result<*mut u8, CuResult> {
        match self.ranges.range(..=address).next_back() {
            Some((start, range)) if address + len <= start + range.len => Ok((range.host + address - start) as *mut u8),
            _ => Err(ILLEGAL_ADDRESS),
        }
    }

    pub(crate) fn words(&self, address: u64, count: usize) -> Result<&[AtomicU64], CuResult> {
        if !address.is_multiple_of(8) {
            return Err(ILLEGAL_ADDRESS);
        }
        // SAFETY: the range is aligned, and stays mapped while `self` is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.pointer(address, count as u64 * 8)?.cast(), count) })
    }

    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), CuResult> {
        // SAFETY: `pointer` has checked that the range is mapped.
        unsafe { ptr::copy(self.pointer(address, bytes.len() as u64)?, bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Result<(), CuResult> {
        // SAFETY: `pointer` has checked that the range is mapped.
        unsafe { ptr::copy(bytes.as_ptr(), self.pointer(address, bytes.len() as u64)?, bytes.len()) };
        Ok(())
    }

    pub(crate) fn copy(&self, to: u64, from: u64, len: u64) -> Result<(), CuResult> {
        // SAFETY: `pointer` has checked that both ranges are mapped.
        unsafe { ptr::copy(self.pointer(from, len)?, self.pointer(to, len)?, len as usize) };
        Ok(())
    }
}
