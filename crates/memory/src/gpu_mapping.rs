//! The addresses at which the kernels of one process access a buffer, in a form that another process can use.

use serde::{Deserialize, Serialize};

/// The place of a buffer in the address space of a process that runs kernels. It does not keep the buffer alive.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GpuMapping {
    pub(crate) base: u64,
    pub(crate) size: usize,
}

/// The position of evenly spaced messages in a [`GpuMapping`].
#[derive(Clone, Copy)]
pub struct GpuOffset {
    mapping: GpuMapping,
    offset: usize,
    pub(crate) stride: usize,
}

impl GpuMapping {
    /// Returns the position of messages that start at byte `offset` and are `stride` bytes apart.
    #[inline]
    pub fn at(self, offset: usize, stride: usize) -> GpuOffset {
        GpuOffset { mapping: self, offset, stride }
    }

    /// Returns the address of a range. Panics if the range is not inside the buffer.
    #[inline]
    pub(crate) fn address(self, offset: usize, len: usize) -> u64 {
        assert!(offset <= self.size && len <= self.size - offset, "a range lies outside its buffer");
        self.base + offset as u64
    }
}

impl GpuOffset {
    /// Returns the address of the first of `count` messages. Panics unless all of them are inside the buffer.
    #[inline]
    pub(crate) fn address(self, len: usize, count: usize) -> u64 {
        self.mapping.address(self.offset, extent(self.stride, len, count))
    }
}

/// Returns the number of bytes from the start of the first of `count` messages to the end of the last.
#[inline(always)]
pub(crate) fn extent(stride: usize, len: usize, count: usize) -> usize {
    stride.saturating_mul(count.saturating_sub(1)).saturating_add(len)
}
