//! A rank's identity and control sockets before its group has formed, and how a child process inherits them.
//!
//! The child gets its identity in an environment variable and its first control socket as standard input, so no
//! listener or address is needed.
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

use crate::children::ChildRanks;
use crate::error::{Error, Result};

const IDENTITY_VARIABLE: &str = "FERRY_INTERNAL_RANK";
/// The file descriptors that rank 0 budgets for each rank: its socket, and spares for the MPI library and for child processes.
const DESCRIPTORS_PER_RANK: u64 = 8;
/// The file descriptors that rank 0 of a large job needs besides its sockets.
const SPARE_DESCRIPTORS: usize = 128;

/// Everything that a process needs to form a [`Group`](crate::Group): its rank, the group size and connected sockets.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RankIdentity {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// The index among the ranks on this node, if the launcher or the parent group has given it.
    pub(crate) local_rank: Option<usize>,
    /// Rank 0's address, if the ranks were started by hand with `--listen` and `--connect`.
    pub(crate) manual_address: Option<SocketAddr>,
    /// Whether this process takes over the rank of its parent process. If so, it is killed when the parent exits.
    pub(crate) replaces_parent: bool,
    /// The world ranks of the two members, if the group is a pair split from a larger group.
    pub(crate) world_ranks: Option<[usize; 2]>,
    /// The descriptors of the sockets to ranks 2 and above, which a child that takes over rank 0 inherits.
    pub(crate) extra_descriptors: Vec<i32>,
    /// The control sockets, indexed by peer rank.
    #[serde(skip)]
    pub(crate) sockets: Vec<Option<Socket>>,
    #[serde(skip)]
    pub(crate) children: ChildRanks,
}

impl RankIdentity {
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, sockets: (0..size).map(|_| None).collect(), ..Self::default() }
    }

    /// Creates the identity of rank 0, and raises the open-file limit if it is too low for a socket to every rank.
    pub(crate) fn root(size: usize) -> Self {
        let limit = getrlimit(Resource::Nofile);
        if limit.current.is_some_and(|files| files < DESCRIPTORS_PER_RANK * size as u64) {
            // If the limit cannot be raised, the socket call that exceeds it reports the error.
            let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        }
        Self::new(0, size)
    }

    /// Fails if the open-file limit leaves no room for a socket to every rank. `accept` would fail without a sign, and
    /// the ranks would seem not to have connected.
    pub(crate) fn require_descriptors(&self) -> Result<()> {
        let needed = (self.size + self.size.min(SPARE_DESCRIPTORS)) as u64;
        let Some(limit) = getrlimit(Resource::Nofile).current.filter(|&limit| limit < needed) else { return Ok(()) };
        Err(Error::Unavailable(format!(
            "rank 0 needs at least {needed} open files for {} ranks, and its limit is {limit}; raise ulimit -Hn on its node",
            self.size
        )))
    }

    /// Creates the identity of a rank with a single control socket, which for a nonzero rank leads to rank 0.
    pub(crate) fn connected(rank: usize, size: usize, socket: Socket) -> Self {
        Self::new(rank, size).with_socket(socket)
    }

    /// Sets the first control socket: the one to rank 1 on rank 0, and the one to rank 0 on every other rank.
    fn with_socket(mut self, socket: Socket) -> Self {
        self.sockets.resize_with(self.size, || None);
        if self.size > 1 {
            self.sockets[usize::from(self.rank == 0)] = Some(socket);
        }
        self
    }

    /// Starts `rank` as a child process with this process's command line. Ranks must be started in order.
    pub(crate) fn spawn_rank(&mut self, rank: usize) -> io::Result<()> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let mut command = Command::new(env::current_exe()?);
        // The child keeps argv[0], because the program's name can select the benchmark and the transport.
        command.arg0(env::args_os().next().unwrap_or_default());
        pass_to_child(Self::new(rank, self.size), vec![theirs.into()], &mut command)?;
        self.children.0.push(command.args(env::args_os().skip(1)).stdout(Stdio::null()).spawn()?);
        self.sockets[rank] = Some(ours);
        Ok(())
    }
}

/// Sets up `child` so that its process inherits `identity` and `sockets`. Rank 0 has one socket for each other rank,
/// in rank order, and every other rank has one socket to rank 0.
pub(crate) fn pass_to_child(identity: RankIdentity, mut sockets: Vec<OwnedFd>, child: &mut Command) -> io::Result<()> {
    // The only rank of a group has no socket.
    child.stdin(if sockets.is_empty() { Stdio::null() } else { sockets.remove(0).into() });
    let identity = RankIdentity { extra_descriptors: sockets.iter().map(AsRawFd::as_raw_fd).collect(), ..identity };
    child.env(IDENTITY_VARIABLE, serde_json::to_string(&identity)?);
    if !sockets.is_empty() {
        let keep_open = move || Ok(sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?);
        // SAFETY: the closure calls only `fcntl`, which is async-signal-safe and so may run between fork and exec.
        unsafe { child.pre_exec(keep_open) };
    }
    Ok(())
}

/// Returns whether another ferrybench process started this one as a rank.
pub fn is_child_rank() -> bool {
    env::var_os(IDENTITY_VARIABLE).is_some()
}

/// Returns the identity and sockets that the parent process passed to this one, if it passed any.
pub(crate) fn inherited_identity() -> Result<Option<RankIdentity>> {
    let Ok(identity) = env::var(IDENTITY_VARIABLE) else { return Ok(None) };
    let identity: RankIdentity = serde_json::from_str(&identity).map_err(Error::channel)?;
    // SIGCONT resumes a stopped rank when its parent dies, so that it can notice that its socket has closed.
    set_parent_process_death_signal(Some(if identity.replaces_parent { Signal::KILL } else { Signal::CONT }))
        .map_err(Error::channel)?;
    let socket = io::stdin().as_fd().try_clone_to_owned().map_err(Error::channel)?;
    let mut identity = identity.with_socket(socket.into());
    for (socket, &descriptor) in identity.sockets.iter_mut().skip(2).zip(&identity.extra_descriptors) {
        // SAFETY: the parent left this descriptor open for this purpose only, so nothing else in this process owns it.
        let inherited = socket.insert(unsafe { Socket::from_raw_fd(descriptor) });
        // The parent cleared close-on-exec to pass the socket on. Set it again, or the children of this process would
        // hold the socket open.
        inherited.set_cloexec(true).map_err(Error::channel)?;
    }
    Ok(Some(identity))
}
