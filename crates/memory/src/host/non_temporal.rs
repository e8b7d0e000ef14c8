//! A host copy with non-temporal stores. They bypass the caches, so the CPU does not read a destination line before it
//! overwrites it.
#![allow(unsafe_code)]

use std::ptr;

const LINE: usize = 64;
const PAGE: usize = 4096;
/// The number of bytes that are copied as a unit. The hardware prefetcher works within each page, so interleaving four
/// pages keeps more reads in flight.
const BLOCK: usize = 4 * PAGE;

/// Copies `len` bytes. The unaligned head and the tail that is shorter than a block use ordinary stores.
///
/// # Safety
/// `from` must be valid for reading `len` bytes, and `to` for writing them. The ranges must not overlap.
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let start = (to.addr().wrapping_neg() % LINE).min(len);
    let end = len - (len - start) % BLOCK;
    // SAFETY: the three parts make up the caller's range. The middle part consists of whole blocks, and its destination
    // starts on a cache line.
    unsafe {
        ptr::copy(from, to, start);
        copy_blocks(from.add(start), to.add(start), end - start);
        ptr::copy(from.add(end), to.add(end), len - end);
    }
}

#[cfg(target_arch = "x86_64")]
unsafe fn copy_blocks(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    for block in (0..len).step_by(BLOCK) {
        for line in (0..PAGE).step_by(LINE) {
            for page in (0..BLOCK).step_by(PAGE) {
                for at in [0, 16, 32, 48].map(|quarter| block + page + line + quarter) {
                    // SAFETY: the offset is inside the caller's range, the destination is aligned to 16 bytes, and
                    // every x86-64 CPU has SSE2.
                    unsafe { _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast())) }
                }
            }
        }
    }
    // The fence keeps a later store to a flag from overtaking the non-temporal stores.
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { _mm_sfence() }
}

/// Copies with ordinary stores, because Arm cores detect by themselves that whole lines are being overwritten.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_blocks(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller guarantees both ranges.
    unsafe { ptr::copy(from, to, len) }
}
