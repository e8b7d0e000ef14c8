//! Ranks that ferrybench starts itself, by running its own program again.
//!
//! Such a rank's control socket is its standard input, so nothing listens and nothing is named.
#![allow(unsafe_code)]

use std::env;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};
use socket2::{Domain, Socket, Type};

use crate::error::{Error, Result};
use crate::group::Seat;

const SEAT_VARIABLE: &str = "FERRY_INTERNAL_RANK";

/// The ranks that this process started, in order from rank 1. They do not outlive this value.
#[derive(Default)]
pub(crate) struct Children(Vec<Child>);

/// Gives the process of `command` a seat with these sockets: to rank 0, or from there to each of the others.
pub(crate) fn bequeath(seat: Seat, mut sockets: Vec<OwnedFd>, command: &mut Command) -> io::Result<()> {
    command.stdin(sockets.remove(0));
    let seat = Seat { further: sockets.iter().map(AsRawFd::as_raw_fd).collect(), ..seat };
    command.env(SEAT_VARIABLE, serde_json::to_string(&seat)?);
    if !sockets.is_empty() {
        let keep_open = move || Ok(sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?);
        // SAFETY: it makes only system calls that are safe after a fork.
        unsafe { command.pre_exec(keep_open) };
    }
    Ok(())
}

/// Whether another process of ours has started this one as a rank.
pub fn has_inherited_seat() -> bool {
    env::var_os(SEAT_VARIABLE).is_some()
}

/// The seat that the process which started this one gave it.
pub(crate) fn inherited_seat() -> Result<Option<Seat>> {
    let Ok(seat) = env::var(SEAT_VARIABLE) else {
        return Ok(None);
    };
    let seat: Seat = serde_json::from_str(&seat).map_err(Error::channel)?;
    // A stopped orphan has to run again to notice that its socket has closed.
    set_parent_process_death_signal(Some(if seat.is_successor { Signal::KILL } else { Signal::CONT }))
        .map_err(Error::channel)?;
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(Error::channel)?;
    let mut seat = seat.with_socket(socket.into());
    for (socket, &descriptor) in seat.sockets.iter_mut().skip(2).zip(&seat.further) {
        // SAFETY: the process that wrote the seat left it open for this one use.
        *socket = Some(unsafe { Socket::from_raw_fd(descriptor) });
    }
    Ok(Some(seat))
}

impl Children {
    /// Starts the next rank of `size` with this process's command line, and returns the socket to it.
    pub(crate) fn start(&mut self, size: usize) -> io::Result<Socket> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let mut command = Command::new(env::current_exe()?);
        bequeath(Seat::new(self.0.len() + 1, size), vec![theirs.into()], &mut command)?;
        self.0.push(command.args(env::args_os().skip(1)).stdout(Stdio::null()).spawn()?);
        Ok(ours)
    }

    /// Kills them now.
    pub(crate) fn kill(&mut self) {
        self.0.iter_mut().for_each(|child| _ = child.kill());
    }

    /// How a rank whose socket has closed ended, if it is ours.
    pub(crate) fn status(&mut self, rank: usize) -> Option<ExitStatus> {
        let child = self.0.get_mut(rank.checked_sub(1)?)?;
        await_exit(child, Instant::now() + Duration::from_millis(500))
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        let deadline = Instant::now() + Duration::from_secs(1);
        for child in &mut self.0 {
            if await_exit(child, deadline).is_none() && child.kill().is_ok() {
                // Only a process that is stuck in the kernel survives this, and nothing can end that.
                await_exit(child, Instant::now() + Duration::from_secs(10));
            }
        }
    }
}

fn await_exit(child: &mut Child, deadline: Instant) -> Option<ExitStatus> {
    loop {
        match child.try_wait() {
            Ok(None) if Instant::now() < deadline => sleep(Duration::from_millis(1)),
            status => return status.ok().flatten(),
        }
    }
}
