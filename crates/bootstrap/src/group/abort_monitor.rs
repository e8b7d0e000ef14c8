//! Lets a watchdog thread detect and send aborts while the rank's main thread is stuck in a blocking call.

use std::net::Shutdown;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use super::Group;
use crate::channel::Frame;
use crate::error::Error;

/// How many unread bytes of each socket are searched for an abort frame.
const PEEK_BYTES: usize = 64 << 10;

/// A rank's control sockets, each with the world rank at its other end. The monitor only peeks at them, so
/// the [`Group`] still receives every frame.
pub struct AbortMonitor(Vec<(usize, Arc<Socket>)>);

impl Group {
    /// Creates a monitor of this rank's open control connections, for use on another thread.
    pub fn abort_monitor(&self) -> AbortMonitor {
        let state = self.state.borrow();
        let open = state.channels.iter().enumerate().filter_map(|(rank, channel)| Some((rank, channel.as_ref()?)));
        AbortMonitor(open.map(|(rank, channel)| (self.world_rank(rank), channel.shared_socket())).collect())
    }
}

impl AbortMonitor {
    /// Returns the error of an abort frame that has arrived but has not been read yet.
    pub fn peek_abort(&self) -> Option<Error> {
        let mut unread = vec![0; PEEK_BYTES];
        self.ready(PollFlags::IN).find_map(|(_, socket)| {
            let (len, _) = recv(socket, &mut unread[..], RecvFlags::PEEK | RecvFlags::DONTWAIT).unwrap_or_default();
            unread[..len].split(|&byte| byte == b'\n').find_map(|line| match serde_json::from_slice(line) {
                Ok(Frame::Abort(error)) => Some(error),
                _ => None,
            })
        })
    }

    /// Returns the error of an unread abort frame, or else [`Error::Died`] for a rank whose connection has closed.
    pub fn peek_failure(&self) -> Option<Error> {
        let gone = || self.ready(PollFlags::RDHUP).next();
        self.peek_abort().or_else(|| Some(Error::died(gone()?.0, None)))
    }

    /// Sends `error` to the connected ranks as an abort, and shuts the connections down for writing.
    pub fn broadcast_abort(&self, error: Error) {
        let frame = Frame::Abort(error);
        for (_, socket) in &self.0 {
            // A write fails only if that rank has exited or has stopped reading.
            let _ = frame.write_to(socket).and_then(|()| socket.shutdown(Shutdown::Write));
        }
    }

    /// Returns whether all directly connected ranks have closed their connections.
    pub fn all_peers_closed(&self) -> bool {
        self.ready(PollFlags::RDHUP).count() == self.0.len()
    }

    /// Blocks until all directly connected ranks have closed their connections.
    pub(super) fn wait_until_peers_closed(&self) {
        for (_, socket) in &self.0 {
            let _ = retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], None));
        }
    }

    /// Returns the connections that have the event or an error. The watchdog interrupts a timed loop to ask, so it makes
    /// one system call however many ranks there are.
    fn ready(&self, event: PollFlags) -> impl Iterator<Item = &(usize, Arc<Socket>)> {
        let mut polled: Vec<_> = self.0.iter().map(|(_, socket)| PollFd::new(socket, event)).collect();
        // A failed poll reports no event, and the next one will.
        let _ = poll(&mut polled, Some(&Timespec::default()));
        self.0.iter().zip(polled).filter(|(_, polled)| !polled.revents().is_empty()).map(|(connection, _)| connection)
    }
}
