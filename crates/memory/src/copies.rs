//! Messages to be copied between two buffers, and copying them on the host.
#![allow(unsafe_code)]

use std::{io, ptr};

use crate::buffer::Place;
use crate::{cross_memory, uncached};

/// Evenly spaced messages of one length, each to be copied.
#[derive(Clone, Copy)]
pub struct Copies<'a> {
    /// Where they go.
    pub to: Place<'a>,
    /// Where they are.
    pub from: Place<'a>,
    /// The bytes of each.
    pub len: usize,
    /// How many there are.
    pub count: usize,
}

impl Place<'_> {
    /// The address at which a GPU finds the first of `count` messages, all inside the buffer.
    pub(crate) fn gpu_address(&self, len: usize, count: usize) -> u64 {
        self.buffer.gpu_address(self.offset, self.extent(len, count))
    }

    /// From the first message's start to the last one's end.
    fn extent(&self, len: usize, count: usize) -> usize {
        self.stride.saturating_mul(count.saturating_sub(1)).saturating_add(len)
    }
}

impl<'a> Copies<'a> {
    /// A single message.
    pub fn one(to: Place<'a>, from: Place<'a>, len: usize) -> Self {
        Self { to, from, len, count: 1 }
    }

    /// Copies them between host buffers, with this thread.
    #[inline]
    pub fn copy_on_host(&self) {
        // SAFETY: both ranges are inside live host mappings, and `copy` allows them to overlap.
        self.host_pointers().for_each(|(from, to)| unsafe { ptr::copy(from, to, self.len) });
    }

    /// The same, faster where they are too long for a core's own cache. The copies are left in no cache.
    pub fn copy_past_caches(&self) {
        // SAFETY: both ranges are inside live host mappings.
        self.host_pointers().for_each(|(from, to)| unsafe { uncached::copy(from, to, self.len) });
    }

    /// As [`Self::copy_on_host`], where one of the buffers may be another process's pageable one.
    #[inline]
    pub fn copy_across(&self) -> io::Result<()> {
        let (process, ours, theirs, reads) = match (self.from.buffer.owner(), self.to.buffer.owner()) {
            (None, None) => {
                self.copy_on_host();
                return Ok(());
            }
            (Some(process), _) => (process, self.to, self.from, true),
            (_, Some(process)) => (process, self.from, self.to, false),
        };
        let (len, count) = (self.len, self.count);
        let ours = (ours.buffer.host_pointer(ours.offset, ours.extent(len, count)), ours.stride);
        let theirs = (theirs.buffer.address(theirs.offset, theirs.extent(len, count)) as *mut u8, theirs.stride);
        // SAFETY: our range is inside a live mapping, and theirs inside a buffer that its owner has handed over.
        unsafe { cross_memory::copy(process, [ours, theirs], len, count, reads) }
    }

    /// Where each message is, and where it goes.
    #[inline]
    fn host_pointers(&self) -> impl Iterator<Item = (*mut u8, *mut u8)> {
        let pointer = |place: Place, index| place.buffer.host_pointer(place.offset + index * place.stride, self.len);
        (0..self.count).map(move |index| (pointer(self.from, index), pointer(self.to, index)))
    }

    /// The first half of each message, and the rest. They part at a multiple of 4 KiB, unless they are short.
    #[inline]
    pub fn halves(&self) -> [Self; 2] {
        let first = (self.len / 2) & if self.len >= 8192 { !4095 } else { !63 };
        let later = |place: Place<'a>| Place { offset: place.offset + first, ..place };
        [
            Self { len: first, ..*self },
            Self { to: later(self.to), from: later(self.from), len: self.len - first, ..*self },
        ]
    }
}
