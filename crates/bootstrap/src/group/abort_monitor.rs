//! Lets a watchdog thread detect and send aborts while the rank's main thread is stuck in a blocking call.

use std::net::Shutdown;
use std::os::fd::AsFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use super::Group;
use crate::channel::Frame;
use crate::error::{Error, Result};

/// How many unread bytes of each socket are searched for an abort frame.
const PEEK_BYTES: usize = 64 << 10;

/// Duplicates of a rank's control sockets, each with the world rank at its other end. The monitor only peeks at them, so
/// the [`Group`] still receives every frame.
pub struct AbortMonitor(Vec<(usize, Socket)>);

impl Group {
    /// Creates a monitor of this rank's open control connections, for use on another thread.
    pub fn abort_monitor(&self) -> Result<AbortMonitor> {
        let state = self.state.borrow();
        let open = state.channels.iter().enumerate().filter_map(|(rank, channel)| Some((rank, channel.as_ref()?)));
        let copies =
            open.map(|(rank, channel)| Ok((self.world_rank(rank), channel.as_fd().try_clone_to_owned()?.into())));
        copies.collect::<std::io::Result<_>>().map(AbortMonitor).map_err(Error::channel)
    }
}

impl AbortMonitor {
    /// Returns the error of an abort frame that has arrived but has not been read yet.
    pub fn peek_abort(&self) -> Option<Error> {
        let mut unread = vec![0; PEEK_BYTES];
        self.0.iter().find_map(|(_, socket)| {
            let (len, _) = recv(socket, &mut unread[..], RecvFlags::PEEK | RecvFlags::DONTWAIT).unwrap_or_default();
            unread[..len].split(|&byte| byte == b'\n').find_map(|line| match serde_json::from_slice(line) {
                Ok(Frame::Abort(error)) => Some(error),
                _ => None,
            })
        })
    }

    /// Returns the error of an unread abort frame, or else [`Error::Died`] for a rank whose connection has closed.
    pub fn peek_failure(&self) -> Option<Error> {
        let gone = || self.0.iter().find(|(_, socket)| is_closed(socket));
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
        self.0.iter().all(|(_, socket)| is_closed(socket))
    }

    /// Blocks until all directly connected ranks have closed their connections.
    pub(super) fn wait_until_peers_closed(&self) {
        for (_, socket) in &self.0 {
            let _ = retry_on_intr(|| poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], None));
        }
    }
}

fn is_closed(socket: &Socket) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}
