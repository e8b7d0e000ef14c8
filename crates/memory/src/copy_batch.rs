//! [`CopyBatch`], which describes messages to copy between two buffers, and the ways to copy them with the CPU.
#![allow(unsafe_code)]

use std::{io, ptr};

use crate::buffer::StridedOffset;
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
        self.buffer.gpu_address(self.offset, self.extent(len, count))
    }

    /// Returns the number of bytes from the start of the first message to the end of the last.
    fn extent(&self, len: usize, count: usize) -> usize {
        self.stride.saturating_mul(count.saturating_sub(1)).saturating_add(len)
    }
}

impl<'a> CopyBatch<'a> {
    /// Returns a batch of one message of `len` bytes.
    pub fn single(to: StridedOffset<'a>, from: StridedOffset<'a>, len: usize) -> Self {
        Self { to, from, len, count: 1 }
    }

    /// Copies the messages between host buffers with `memmove`, on the calling thread.
    #[inline]
    pub fn copy_on_host(&self) {
        // SAFETY: both ranges are inside live host mappings, and `copy` allows them to overlap.
        self.host_pointers().for_each(|(from, to)| unsafe { ptr::copy(from, to, self.len) });
    }

    /// Copies the messages between host buffers with non-temporal stores, which bypass the caches. This is faster than
    /// [`Self::copy_on_host`] for messages that do not fit in a core's own cache. The source and the destination must
    /// not overlap.
    pub fn copy_non_temporal(&self) {
        assert_ne!(self.from.buffer.base_address(), self.to.buffer.base_address(), "the ranges could overlap");
        // SAFETY: the ranges are inside two different live host mappings, so they do not overlap.
        self.host_pointers().for_each(|(from, to)| unsafe { non_temporal::copy(from, to, self.len) });
    }

    /// Copies the messages with cross-memory attach (CMA) if one buffer is pageable memory of another process, and with
    /// [`Self::copy_on_host`] otherwise.
    #[inline]
    pub fn copy_with_cma(&self) -> io::Result<()> {
        let (process, local, remote, reads) = match (self.from.buffer.remote_pid(), self.to.buffer.remote_pid()) {
            (None, None) => {
                self.copy_on_host();
                return Ok(());
            }
            (Some(process), _) => (process, self.to, self.from, true),
            (_, Some(process)) => (process, self.from, self.to, false),
        };
        let (len, count) = (self.len, self.count);
        let local = (local.buffer.host_pointer(local.offset, local.extent(len, count)), local.stride);
        let remote = (remote.buffer.address(remote.offset, remote.extent(len, count)) as *mut u8, remote.stride);
        // SAFETY: the local range is inside a live mapping, and the remote one is inside a buffer that its owner has
        // exported.
        unsafe { cma::copy(process, [local, remote], len, count, reads) }
    }

    /// Returns the source and destination pointers of each message.
    #[inline]
    fn host_pointers(&self) -> impl Iterator<Item = (*mut u8, *mut u8)> {
        let pointer =
            |place: StridedOffset, index| place.buffer.host_pointer(place.offset + index * place.stride, self.len);
        (0..self.count).map(move |index| (pointer(self.from, index), pointer(self.to, index)))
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
