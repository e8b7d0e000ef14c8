//! A rank's place in a group that has yet to form, and handing such a place on to a new process.
//!
//! That process's control socket is its standard input, so nothing listens and nothing is named.
#![allow(unsafe_code)]

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, io};

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, set_parent_process_death_signal, setrlimit};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use crate::children::Children;
use crate::error::{Error, Result};

const SEAT_VARIABLE: &str = "FERRY_INTERNAL_RANK";
/// Its socket, the copies that watch it, and some to spare.
const DESCRIPTORS_A_RANK: u64 = 8;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// As a launcher has it.
    pub(crate) local_rank: Option<usize>,
    pub(crate) paired_at: Option<SocketAddr>,
    /// Whether the process that started this one is the same rank, which it must not outlive.
    pub(crate) is_successor: bool,
    /// In a pair, the numbers that its ranks have among all.
    pub(crate) names: Option<[usize; 2]>,
    /// The descriptors of the sockets to rank 2 and above, which a successor of rank 0 inherits.
    pub(crate) further: Vec<i32>,
    /// By the rank at the other end.
    #[serde(skip)]
    pub(crate) sockets: Vec<Option<Socket>>,
    #[serde(skip)]
    pub(crate) children: Children,
}

impl Seat {
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, sockets: (0..size).map(|_| None).collect(), ..Self::default() }
    }

    /// That of rank 0, which gets the room for a socket to each of the others.
    pub(crate) fn host(size: usize) -> Self {
        let limit = getrlimit(Resource::Nofile);
        if limit.current.is_some_and(|files| files < DESCRIPTORS_A_RANK * size as u64) {
            // If the limit stays, the socket that passes it is refused by name.
            let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        }
        Self::new(0, size)
    }

    /// That of a rank with a socket to rank 0.
    pub(crate) fn guest(rank: usize, size: usize, socket: Socket) -> Self {
        Self::new(rank, size).with_socket(socket)
    }

    /// Gives it its first socket: to rank 0, or from there to rank 1.
    pub(crate) fn with_socket(mut self, socket: Socket) -> Self {
        self.sockets.resize_with(self.size, || None);
        self.sockets[usize::from(self.rank == 0)] = Some(socket);
        self
    }

    /// Starts the next rank, with this process's command line.
    pub(crate) fn start_rank(&mut self, rank: usize) -> io::Result<()> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let mut command = Command::new(env::current_exe()?);
        // The name that a program is called by may choose its benchmark and its transport.
        command.arg0(env::args_os().next().unwrap_or_default());
        bequeath(Self::new(rank, self.size), vec![theirs.into()], &mut command)?;
        self.children.adopt(command.args(env::args_os().skip(1)).stdout(Stdio::null()).spawn()?);
        self.sockets[rank] = Some(ours);
        Ok(())
    }
}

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
