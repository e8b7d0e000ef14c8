//! Cross-memory attach, by which the system copies once between the private memories of two processes.
#![allow(unsafe_code)]

use std::{array, io};

use rustix::process::{PTracer, Pid, set_ptracer};

/// The messages that share the cost of one system call.
const BATCH: usize = 16;

/// The byte at an address of another process, if the kernel allows that.
pub fn read_other_process(process: u32, address: usize) -> io::Result<u8> {
    let mut byte = 0_u8;
    // SAFETY: the call writes only the local.
    unsafe { copy(process, [(&raw mut byte, 0), (address as *mut u8, 0)], 1, 1, true) }.map(|()| byte)
}

/// Lets one process reach into this one where Yama would not, in place of any that was named before.
pub fn admit_other_process(process: u32) {
    // It fails where there is no Yama to ask.
    let _ = Pid::from_raw(process as i32).map(|process| set_ptracer(PTracer::ProcessID(process)));
}

/// Copies `count` messages of `len` bytes out of another process if it `reads`, and else into it. The `places` are
/// ours and then theirs, each as the first message's address and the stride.
///
/// # Safety
/// Our place must be valid for that, and the other process must expect it.
pub(crate) unsafe fn copy(
    process: u32,
    places: [(*mut u8, usize); 2],
    len: usize,
    count: usize,
    reads: bool,
) -> io::Result<()> {
    let (call, mut done) = (if reads { libc::process_vm_readv } else { libc::process_vm_writev }, 0);
    // A call moves at most 2 GiB, and so may stop inside a message.
    while done < len * count {
        let (first, within) = (done / len, done % len);
        let [ours, theirs] = places.map(|(start, stride)| {
            array::from_fn::<_, BATCH, _>(|index| {
                let skipped = if index == 0 { within } else { 0 };
                let iov_base = start.wrapping_add((first + index) * stride + skipped).cast();
                libc::iovec { iov_base, iov_len: len - skipped }
            })
        });
        let pieces = BATCH.min(count - first) as libc::c_ulong;
        // SAFETY: the caller vouches for our messages, and the system checks the others.
        match unsafe { call(process as libc::pid_t, ours.as_ptr(), pieces, theirs.as_ptr(), pieces, 0) } {
            moved @ 1.. => done += moved as usize,
            _ => return Err(io::Error::last_os_error()),
        }
    }
    Ok(())
}
