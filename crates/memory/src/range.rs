//! [`BufferRange`], through which other crates get the addresses that they pass to C libraries.

use std::marker::PhantomData;

pub(crate) const NOT_CPU_ACCESSIBLE: &str = "the CPU cannot reach this buffer";

/// A range of host or device memory that is in this process's address space and has been checked against the bounds of
/// its allocation.
///
/// The range borrows the allocation, so it stays valid for `'a` without a reference count. If a library uses the
/// address for longer, such as for a nonblocking send, the caller must hold a clone of the [`Buffer`](crate::Buffer).
#[derive(Clone, Copy)]
pub struct BufferRange<'a> {
    pub(crate) address: u64,
    pub(crate) size: usize,
    /// Whether this is host memory, which the CPU accesses at `address`.
    pub(crate) is_mapped: bool,
    pub(crate) allocation: PhantomData<&'a ()>,
}

impl BufferRange<'_> {
    /// Returns the host or device address of the first byte.
    #[inline(always)]
    pub fn address(self) -> u64 {
        self.address
    }

    /// Returns a pointer to the first byte. Panics unless the range is host memory.
    #[inline(always)]
    pub fn host_pointer(self) -> *mut u8 {
        assert!(self.is_mapped, "{NOT_CPU_ACCESSIBLE}");
        self.address as *mut u8
    }

    /// Returns the size in bytes.
    pub fn size(self) -> usize {
        self.size
    }
}
