//! A host copy whose stores bypass the caches, and so do not first read the lines that they overwrite.
#![allow(unsafe_code)]

use std::ptr;

const LINE: usize = 64;
const PAGE: usize = 4096;
/// The CPU prefetches within each page by itself, so several pages at once keep more reads in flight.
const BLOCK: usize = 4 * PAGE;

/// # Safety
/// `from` must be valid for reading `len` bytes, and `to` for writing them.
pub(crate) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    let start = (to.addr().wrapping_neg() % LINE).min(len);
    let end = len - (len - start) % BLOCK;
    // SAFETY: the three parts make up the caller's range, and the second is whole blocks from the start of a line.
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
                    // SAFETY: inside the caller's range, and aligned at `to`. Every x86-64 has SSE2.
                    unsafe { _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast())) }
                }
            }
        }
    }
    // SAFETY: likewise. Without the fence, a later flag could overtake these stores.
    unsafe { _mm_sfence() }
}

/// Arm's cores see for themselves that whole lines are being overwritten.
#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_blocks(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's range.
    unsafe { ptr::copy(from, to, len) }
}
