//! The emulated protection domains and memory regions (MRs), and the HCA's checked access to registered memory.

use std::sync::Mutex;

use ferrybench_memory::verbs::abi::*;
use rustix::process::{Resource, getrlimit};

use super::{fail, has, leak};
use crate::bus::{self, Pinned};
use crate::peripherals::{PERIPHERALS, Trouble, insist};
use crate::streams::device;

/// The regions, indexed by lkey. Each access holds the lock, so no access can follow a deregistration.
static REGIONS: Mutex<Vec<Option<Region>>> = Mutex::new(Vec::new());
/// The bit that distinguishes an rkey from its lkey, so that using one in place of the other fails.
const REMOTE: u32 = 1 << 30;

#[derive(Clone, Copy)]
struct Region {
    domain: usize,
    start: u64,
    len: u64,
    access: u32,
    device: Option<Pinned>,
}

/// Runs `work` if the SGE lies in a region of this PD that permits `access`, and returns `None` otherwise. `work`
/// receives the pinned pages if the region is device memory.
fn reach<T>(domain: usize, piece: ibv_sge, access: u32, work: impl FnOnce(Option<Pinned>) -> T) -> Option<T> {
    let key = if access & IBV_ACCESS_REMOTE_WRITE == 0 { piece.lkey } else { piece.lkey ^ REMOTE };
    let regions = REGIONS.lock().unwrap();
    let region = (*regions.get(key as usize)?).filter(|region| {
        let inside = region.start <= piece.addr && piece.addr + u64::from(piece.length) <= region.start + region.len;
        inside && region.domain == domain && region.access & access == access
    })?;
    (region.device.is_none() || !has(Trouble::Acs)).then(|| work(region.device))
}

/// Reads the bytes of an SGE. Returns `None` on a protection error.
pub(super) fn read(domain: usize, piece: ibv_sge) -> Option<Vec<u8>> {
    let mut bytes = vec![0; piece.length as usize];
    reach(domain, piece, 0, |device| match device {
        Some(pinned) => pinned.read(piece.addr, &mut bytes),
        // SAFETY: the range is in registered host memory.
        None => unsafe { bytes.as_mut_ptr().copy_from(piece.addr as _, bytes.len()) },
    })?;
    Some(bytes)
}

/// Writes `bytes` at the address of an SGE, whose key is an rkey if `access` is remote. Returns `None` on a protection
/// error.
pub(super) fn write(domain: usize, piece: ibv_sge, access: u32, bytes: Vec<u8>) -> Option<()> {
    reach(domain, ibv_sge { length: bytes.len() as u32, ..piece }, access, |device| match device {
        Some(pinned) => pinned.write_remotely(piece.addr, bytes),
        // SAFETY: the range is in registered host memory.
        None => unsafe { bytes.as_ptr().copy_to(piece.addr as _, bytes.len()) },
    })
}

fn register(domain: *mut ibv_pd, start: u64, len: u64, access: u32, device: Option<Pinned>) -> *mut ibv_mr {
    let mut regions = REGIONS.lock().unwrap();
    let lkey = regions.len() as u32;
    regions.push(Some(Region { domain: domain as usize, start, len, access, device }));
    leak(ibv_mr { lkey, rkey: lkey ^ REMOTE, ..Default::default() })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    leak(ibv_pd { context })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(domain: usize) -> i32 {
    let in_use = REGIONS.lock().unwrap().iter().flatten().any(|region| region.domain == domain);
    insist(!in_use, "a domain must outlive its registrations");
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_mr_iova2(domain: *mut ibv_pd, address: u64, len: u64, iova: u64, access: u32) -> *mut ibv_mr {
    insist(iova == address, "requests name memory by its own address");
    let is_over_limit = || getrlimit(Resource::Memlock).current.is_some_and(|limit| len > limit);
    let is_pinned = || device().is_ok_and(|gpu| gpu.memory.pointer(address, len).is_ok());
    match bus::allocation(address) {
        Some(_) if PERIPHERALS.0.peer_memory => register(domain, address, len, access, Some(Pinned::new(address, len))),
        Some(_) => fail(libc::EFAULT),
        None if has(Trouble::Memlock) && is_over_limit() => fail(libc::ENOMEM),
        None if has(Trouble::Pinned) && is_pinned() => fail(libc::EFAULT),
        None => register(domain, address, len, access, None),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_reg_dmabuf_mr(
    domain: *mut ibv_pd,
    offset: u64,
    len: u64,
    iova: u64,
    file: i32,
    access: u32,
) -> *mut ibv_mr {
    if !PERIPHERALS.0.dma_buf {
        return fail(libc::EOPNOTSUPP);
    }
    let is_dma_buf =
        std::fs::read_link(format!("/proc/self/fd/{file}")).is_ok_and(|to| to.to_string_lossy().contains("dmabuf"));
    // SAFETY: `lseek` accesses no memory, and fails harmlessly on an invalid descriptor.
    let size = unsafe { libc::lseek(file, 0, libc::SEEK_END) };
    insist(is_dma_buf && offset + len <= size as u64, "the range must lie within a dma-buf");
    insist(iova % 4096 == offset % 4096, "iova and offset must be equally far into a page");
    register(domain, iova, len, access, Some(Pinned::new(iova, len)))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(registration: &ibv_mr) -> i32 {
    let region = REGIONS.lock().unwrap()[registration.lkey as usize].take();
    insist(region.is_some(), "a region is deregistered once");
    region.and_then(|region| region.device).into_iter().for_each(Pinned::release);
    0
}
