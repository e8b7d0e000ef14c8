//! Socket reads and writes straight into and out of host buffers.
#![allow(unsafe_code)]

use std::io;
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd};

use crate::buffer::Buffer;

const CAPACITY: usize = 128;

/// Ranges of host buffers that one system call sends or fills.
pub struct Pieces<'a> {
    pieces: [MaybeUninit<libc::iovec>; CAPACITY],
    count: usize,
    skip: usize,
    buffers: PhantomData<&'a Buffer>,
}

impl<'a> Pieces<'a> {
    /// The most ranges that one call takes.
    pub const CAPACITY: usize = CAPACITY;

    /// An empty list that will leave out the first `skip` bytes, moved by an earlier call.
    pub fn skipping(skip: usize) -> Self {
        Self { pieces: [MaybeUninit::uninit(); CAPACITY], count: 0, skip, buffers: PhantomData }
    }

    /// Appends a range.
    pub fn push(&mut self, buffer: &'a Buffer, offset: usize, len: usize) {
        let skipped = self.skip.min(len);
        self.skip -= skipped;
        if skipped < len {
            let iov_base = buffer.host_pointer(offset + skipped, len - skipped).cast();
            self.pieces[self.count].write(libc::iovec { iov_base, iov_len: len - skipped });
            self.count += 1;
        }
    }

    /// Sends what the socket takes now, and returns how many bytes that was.
    pub fn send(&mut self, socket: impl AsFd) -> io::Result<usize> {
        let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
        // SAFETY: the header lists ranges of host buffers that are borrowed for `'a`.
        let sent = unsafe { libc::sendmsg(socket.as_fd().as_raw_fd(), &self.header(), flags) };
        usize::try_from(sent).map_err(|_| io::Error::last_os_error())
    }

    /// Receives what the socket holds now, and returns how many bytes that was; 0 at its end.
    pub fn receive(&mut self, socket: impl AsFd) -> io::Result<usize> {
        // SAFETY: the header lists ranges of host buffers that are borrowed for `'a`.
        let got = unsafe { libc::recvmsg(socket.as_fd().as_raw_fd(), &mut self.header(), libc::MSG_DONTWAIT) };
        usize::try_from(got).map_err(|_| io::Error::last_os_error())
    }

    fn header(&mut self) -> libc::msghdr {
        // SAFETY: all zeroes is a valid `msghdr`, whose padding fields differ between C libraries.
        let mut header: libc::msghdr = unsafe { mem::zeroed() };
        header.msg_iov = self.pieces.as_mut_ptr().cast();
        header.msg_iovlen = self.count as _;
        header
    }
}
