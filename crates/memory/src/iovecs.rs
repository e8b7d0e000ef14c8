//! Scatter/gather socket I/O (`sendmsg` and `recvmsg`) directly from and into host buffers.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd};
use std::{io, mem};

use crate::buffer::Buffer;

const CAPACITY: usize = 128;

/// A list of ranges in host buffers that one system call sends or receives.
pub struct IoVecs<'a> {
    iovecs: [MaybeUninit<libc::iovec>; CAPACITY],
    count: usize,
    skip: usize,
    buffers: PhantomData<&'a Buffer>,
}

impl<'a> IoVecs<'a> {
    /// The maximum number of ranges in one list.
    pub const CAPACITY: usize = CAPACITY;

    /// Creates an empty list that omits the first `skip` bytes pushed to it, because an earlier call transferred them.
    pub fn skipping(skip: usize) -> Self {
        Self { iovecs: [MaybeUninit::uninit(); CAPACITY], count: 0, skip, buffers: PhantomData }
    }

    /// Appends the `len` bytes at `offset` in `buffer`. Panics if the list is full.
    pub fn push(&mut self, buffer: &'a Buffer, offset: usize, len: usize) {
        let skipped = self.skip.min(len);
        self.skip -= skipped;
        if skipped < len {
            let iov_base = buffer.host_pointer(offset + skipped, len - skipped).cast();
            self.iovecs[self.count].write(libc::iovec { iov_base, iov_len: len - skipped });
            self.count += 1;
        }
    }

    /// Sends as much as the socket accepts without blocking, and returns the number of bytes sent.
    pub fn send(&mut self, socket: impl AsFd) -> io::Result<usize> {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the header lists ranges of host buffers that are borrowed for `'a`.
        let sent = unsafe { libc::sendmsg(socket.as_fd().as_raw_fd(), &self.header(), flags) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Receives what is available without blocking. Returns the number of bytes received, or 0 at the end of the
    /// stream.
    pub fn receive(&mut self, socket: impl AsFd) -> io::Result<usize> {
        // SAFETY: the header lists ranges of host buffers that are borrowed for `'a`.
        let got = unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut self.header(), libc::MSG_DONTWAIT) };
        usize::try_from(got).map_err(|_| io::Error::last_os_error())
    }

    fn header(&mut self) -> libc::msghdr {
        // SAFETY: all zeroes is a valid `msghdr`, whose padding fields differ between C libraries.
        let mut header: libc::msghdr = unsafe { mem::zeroed() };
        header.msg_iov = self.iovecs.as_mut_ptr().cast();
        header.msg_iovlen = self.count as _;
        header
    }
}
