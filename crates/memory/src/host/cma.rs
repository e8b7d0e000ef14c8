//! Cross-memory attach (CMA): single-copy transfers between the private memory of two processes, with
//! `process_vm_readv` and `process_vm_writev`.
#![allow(unsafe_code)]

use std::{array, io};

use rustix::process::{PTracer, Pid, set_ptracer};

/// The maximum number of messages that one system call copies.
const MAX_IOVECS: usize = 16;

/// Reads one byte at `address` in another process. Callers use this to test whether the kernel permits CMA.
pub fn cma_read(process: u32, address: usize) -> io::Result<u8> {
    let mut byte = 0_u8;
    // SAFETY: the call writes only to `byte`, and the kernel checks the remote address.
    unsafe { copy(process, [(&raw mut byte, 0), (address as *mut u8, 0)], 1, 1, true) }.map(|()| byte)
}

/// Permits one process to use CMA on this one despite Yama's ptrace restrictions. It replaces any earlier permission.
pub fn allow_ptrace(process: u32) {
    // The call fails on kernels without Yama, where no permission is needed.
    let _ = Pid::from_raw(process as i32).map(|process| set_ptracer(PTracer::ProcessID(process)));
}

/// Copies `count` messages of `len` bytes from another process if `reads` is true, and to it otherwise. `places` holds
/// the address of the first message and the stride, first for the local side and then for the remote side.
///
/// # Safety
/// The local ranges must be valid for the copy, and the other process must expect the access to its ranges.
pub(crate) unsafe fn copy(
    process: u32,
    places: [(*mut u8, usize); 2],
    len: usize,
    count: usize,
    reads: bool,
) -> io::Result<()> {
    let (call, mut done) = (if reads { libc::process_vm_readv } else { libc::process_vm_writev }, 0);
    // One call transfers at most 2 GiB, so it may stop in the middle of a message.
    while done < len * count {
        let (first, within) = (done / len, done % len);
        let [local, remote] = places.map(|(start, stride)| {
            array::from_fn::<_, MAX_IOVECS, _>(|index| {
                let skipped = if index == 0 { within } else { 0 };
                let iov_base = start.wrapping_add((first + index) * stride + skipped).cast();
                libc::iovec { iov_base, iov_len: len - skipped }
            })
        });
        let iov_count = MAX_IOVECS.min(count - first) as libc::c_ulong;
        // SAFETY: the caller guarantees the local ranges, and the kernel checks the remote ones.
        match unsafe { call(process as libc::pid_t, local.as_ptr(), iov_count, remote.as_ptr(), iov_count, 0) } {
            moved @ 1.. => done += moved as usize,
            _ => return Err(io::Error::last_os_error()),
        }
    }
    Ok(())
}
