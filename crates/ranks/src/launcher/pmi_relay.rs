//! Keeps an MPI library from ending the job through PMI with an exit code of its own.
//!
//! MPICH's PMI client is internal to it, so there is no function to wrap. Instead `PMI_FD` is replaced by a socket whose
//! messages are passed on to the launcher, all but a request to abort. PMI is not on a timed path.
#![allow(unsafe_code)]

use std::io::{self, Write};
use std::mem::ManuallyDrop;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{DupFlags, dup3, read, retry_on_intr};

use super::pmi::require_socket;
use super::{Job, Service};

/// In PMI-1 and in PMI-2. A client writes each request in one piece.
const ABORT: &[u8] = b"cmd=abort";

/// Stands between the MPI library and the launcher.
pub struct PmiRelay {
    /// `PMI_FD`.
    descriptor: ManuallyDrop<OwnedFd>,
    /// The sockets to the library and to the launcher.
    sockets: Arc<[UnixStream; 2]>,
    thread: JoinHandle<()>,
}

impl PmiRelay {
    /// Call before `MPI_Init`. Does nothing unless the launcher serves PMI on an open socket. `on_abort` is called on
    /// another thread, in place of passing such a request on.
    pub fn start(on_abort: fn()) -> io::Result<Option<Self>> {
        let Some(Service::PmiDescriptor(number)) = Job::here().map(|job| job.service) else { return Ok(None) };
        if require_socket(number).is_err() {
            return Ok(None);
        }
        // SAFETY: it is open, and this value never closes it.
        let mut descriptor = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(number) });
        let ((theirs, library), launcher) = (UnixStream::pair()?, UnixStream::from(descriptor.try_clone()?));
        launcher.set_nonblocking(false)?;
        let sockets = Arc::new([library, launcher]);
        let shared = sockets.clone();
        let thread = thread::Builder::new().spawn(move || {
            // However that ends, the library must not wait for an answer.
            let _ = relay(&shared, on_abort);
            let _ = shared[0].shutdown(Shutdown::Both);
        })?;
        dup3(theirs, &mut descriptor, DupFlags::empty())?;
        Ok(Some(Self { descriptor, sockets, thread }))
    }

    /// The launcher's own socket.
    pub(super) fn launcher(&self) -> RawFd {
        self.sockets[1].as_raw_fd()
    }

    /// Makes `PMI_FD` the launcher's socket again.
    pub fn stop(mut self) {
        // If these fail, the exit code is what tells the launcher.
        let _ = dup3(&self.sockets[1], &mut self.descriptor, DupFlags::empty());
        let _ = self.sockets[0].shutdown(Shutdown::Both).map(|()| self.thread.join());
    }
}

/// Returns when either side has closed its socket.
fn relay(sockets: &[UnixStream; 2], on_abort: fn()) -> io::Result<()> {
    let mut bytes = vec![0; 1 << 16];
    loop {
        let mut ready = sockets.each_ref().map(|socket| PollFd::new(socket, PollFlags::IN));
        retry_on_intr(|| poll(&mut ready, None))?;
        let from = usize::from(ready[0].revents().is_empty());
        let count = retry_on_intr(|| read(&sockets[from], &mut bytes))?;
        match &bytes[..count] {
            [] => return Ok(()),
            request if from == 0 && request.windows(ABORT.len()).any(|part| part == ABORT) => on_abort(),
            message => (&sockets[1 - from]).write_all(message)?,
        }
    }
}
