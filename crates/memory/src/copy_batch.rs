//! [`CopyBatch`], which describes messages to copy between two buffers, and the ways to copy them with the CPU.
#![allow(unsafe_code)]

use std::{io, ptr};

use crate::buffer::StridedOffset;
use crate::gpu_mapping::{GpuOffset, extent};
use crate::host::{cma, non_temporal};

/// A batch of evenly spaced messages of equal length, each of which is copied separately.
#[derive(Clone, Copy)]
pub struct CopyBatch<'a> {
    /// The destination of the messages.
    pub to: StridedOffset<'a>,
    /// The source of the messages.
    pub from: StridedOffset<'a>,
    /// The length of each message, in bytes.
    pub len: usize,
    /// The number of messages.
    pub count: usize,
}

impl StridedOffset<'_> {
    /// Returns the GPU's address of the first of `count` messages. Panics unless all of them are inside the buffer.
    pub(crate) fn gpu_address(&self, len: usize, count: usize) -> u64 {
        self.for_gpu().address(len, count)
    }

    /// Returns the position of the messages for this process's kernels. Panics unless they can access the buffer.
    #[inline]
    pub(crate) fn for_gpu(&self) -> GpuOffset {
        self.buffer.gpu_mapping().expect("the GPU cannot reach this buffer").at(self.offset, self.stride)
    }

    /// Returns a pointer to the first of `count` messages. Panics unless all of them are inside a mapped host buffer.
    #[inline(always)]
    fn host_pointer(&self, len: usize, count: usize) -> *mut u8 {
        self.buffer.host_pointer(self.offset, self.extent(len, count))
    }

    /// Copies `count` messages of `len` bytes from a host buffer into `packed`, back to back.
    #[inline(always)]
    pub fn gather(&self, len: usize, count: usize, packed: &mut [u8]) {
        let (from, to) = (self.host_pointer(len, count), &mut packed[..len * count]);
        // SAFETY: both ranges have been checked, and no reference such as `packed` points into a buffer.
        unsafe { copy_strided((to.as_mut_ptr(), len), (from, self.stride), len, count) }
    }

    /// Copies `count` messages of `len` bytes, which lie back to back in `packed`, into a host buffer.
    #[inline(always)]
    pub fn scatter(&self, len: usize, count: usize, packed: &[u8]) {
        let (to, from) = (self.host_pointer(len, count), &packed[..len * count]);
        // SAFETY: both ranges have been checked, and no reference such as `packed` points into a buffer.
        unsafe { copy_strided((to, self.stride), (from.as_ptr(), len), len, count) }
    }

    /// Returns the number of bytes from the start of the first message to the end of the last.
    #[inline(always)]
    fn extent(&self, len: usize, count: usize) -> usize {
        extent(self.stride, len, count)
    }
}

/// Copies `count` messages, one after the other. `to` and `from` each hold the first address and the stride. The usual
/// short lengths are copied with inline moves, which take a fraction of the time of a call to `memmove`.
///
/// # Safety
/// All messages must be valid at both ends.
#[inline(always)]
unsafe fn copy_strided(to: (*mut u8, usize), from: (*const u8, usize), len: usize, count: usize) {
    // SAFETY: the caller guarantees the ranges.
    let copy = |index: usize, len| unsafe { ptr::copy(from.0.add(index * from.1), to.0.add(index * to.1), len) };
    match len {
        1 => (0..count).for_each(|index| copy(index, 1)),
        2 => (0..count).for_each(|index| copy(index, 2)),
        4 => (0..count).for_each(|index| copy(index, 4)),
        8 => (0..count).for_each(|index| copy(index, 8)),
        16 => (0..count).for_each(|index| copy(index, 16)),
        32 => (0..count).for_each(|index| copy(index, 32)),
        64 => (0..count).for_each(|index| copy(index, 64)),
        _ => (0..count).for_each(|index| copy(index, len)),
    }
}

impl<'a> CopyBatch<'a> {
    /// Returns a batch of one message of `len` bytes.
    pub fn single(to: StridedOffset<'a>, from: StridedOffset<'a>, len: usize) -> Self {
        Self { to, from, len, count: 1 }
    }

    /// Copies the messages between host buffers with `memmove`, on the calling thread.
    #[inline(always)]
    pub fn copy_on_host(&self) {
        let (len, count) = (self.len, self.count);
        let (to, from) = (self.to.host_pointer(len, count), self.from.host_pointer(len, count));
        // SAFETY: both ranges are inside live host mappings.
        unsafe { copy_strided((to, self.to.stride), (from, self.from.stride), len, count) }
    }

    /// Copies the messages between host buffers with non-temporal stores, which bypass the caches. This is faster than
    /// [`Self::copy_on_host`] for messages that do not fit in a core's own cache. The source and the destination must
    /// not overlap.
    pub fn copy_non_temporal(&self) {
        assert_ne!(self.from.buffer.base_address(), self.to.buffer.base_address(), "the ranges could overlap");
        let (len, count) = (self.len, self.count);
        let (to, from) = (self.to.host_pointer(len, count), self.from.host_pointer(len, count));
        for index in 0..count {
            // SAFETY: the ranges are inside two different live host mappings, so they do not overlap.
            unsafe { non_temporal::copy(from.add(index * self.from.stride), to.add(index * self.to.stride), len) }
        }
    }

    /// Copies the messages with cross-memory attach (CMA) if one buffer is pageable memory of another process, and with
    /// [`Self::copy_on_host`] otherwise.
    #[inline(always)]
    pub fn copy_with_cma(&self) -> io::Result<()> {
        match (self.from.buffer.remote_pid(), self.to.buffer.remote_pid()) {
            (None, None) => {
                self.copy_on_host();
                Ok(())
            }
            (Some(process), _) => self.copy_across_processes(process, true),
            (_, Some(process)) => self.copy_across_processes(process, false),
        }
    }

    /// Copies the messages from `process` if `reads` is true, and otherwise to it.
    #[inline(never)]
    fn copy_across_processes(self, process: u32, reads: bool) -> io::Result<()> {
        let (local, remote) = if reads { (self.to, self.from) } else { (self.from, self.to) };
        let (len, count) = (self.len, self.count);
        let local = (local.host_pointer(len, count), local.stride);
        let remote = (remote.buffer.address(remote.offset, remote.extent(len, count)) as *mut u8, remote.stride);
        // SAFETY: the local range is inside a live mapping, and the remote one is inside a buffer that its owner has
        // exported.
        unsafe { cma::copy(process, [local, remote], len, count, reads) }
    }

    /// Splits the batch into one for the first half of each message and one for the rest. The split is at a multiple of
    /// 4 KiB, or of 64 bytes for messages shorter than 8 KiB.
    #[inline]
    pub fn split_in_half(&self) -> [Self; 2] {
        let first = (self.len / 2) & if self.len >= 8192 { !4095 } else { !63 };
        let later = |place: StridedOffset<'a>| StridedOffset { offset: place.offset + first, ..place };
        [
            Self { len: first, ..*self },
            Self { to: later(self.to), from: later(self.from), len: self.len - first, ..*self },
        ]
    }
}
