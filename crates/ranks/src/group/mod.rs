//! The group of all ranks of a run, and control messages between any two of them.
//!
//! The topology is a star: every other rank has one connection, to rank 0. Rank 0 forwards the messages between other
//! ranks whenever it waits. No control message is on a timed path.

mod agreement;
mod collectives;
mod ending;
mod lookout;
mod offshoots;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::thread;
use std::time::Duration;

use ferrybench_system::Node;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::lookout::Lookout;
use crate::channel::{Arrival, Channel, Frame, misread};
use crate::children::Children;
use crate::error::{Error, Result};
use crate::launcher::{Launcher, Mpi};
use crate::seat::Seat;
use crate::stopwatch::Stopwatch;

/// How long a wait busy-polls before it starts to sleep. A polling rank leaves a barrier together with its peer, and a
/// sleeping rank leaves much later.
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// The longest single sleep during a wait.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// Replaces [`SLEEP_INTERVAL`] under MPI, whose progress engine is called between sleeps.
const SHORT_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };
/// How much longer than rank 0 the other ranks wait in a group of three or more. Rank 0 should time out first, because
/// only it knows which rank is late.
const DEFERENCE: Duration = Duration::from_secs(1);

/// This process's handle on all ranks of a run, similar to an MPI communicator for control messages.
pub struct Group {
    rank: usize,
    size: usize,
    local_rank: usize,
    /// The world ranks of the two members, if the group was made by [`Self::split_pair`].
    names: Option<[usize; 2]>,
    /// The node of each rank, indexed by rank.
    nodes: Vec<Node>,
    /// Rank 0's address as this rank sees it, if the ranks were started by hand with `--listen` and `--connect`.
    pub(crate) paired_at: Option<SocketAddr>,
    pub(crate) timeout: Duration,
    /// The time that [`Self::extend_timeout`] adds to `timeout` for control messages.
    slack: Cell<Duration>,
    pub(crate) shares_core: Cell<bool>,
    mpi: Option<&'static dyn Mpi>,
    state: RefCell<State>,
    launcher: Option<Launcher>,
    /// Set when [`Self::finalize`] starts, which shows the hang detector that this rank is not stuck.
    leaving: Arc<AtomicBool>,
}

/// The part of a group that changes as frames are sent and received.
struct State {
    /// The open connections, indexed by peer rank. This field comes before `children`, so that the connections close
    /// before the drop of `children` waits for the processes.
    channels: Vec<Option<Channel>>,
    /// The messages that have arrived but have not been consumed, indexed by sender.
    inbox: Vec<VecDeque<serde_json::Value>>,
    /// The exit code of each rank that has sent [`Frame::Finalize`].
    farewells: Vec<Option<u8>>,
    /// The first error that aborted the run, on this rank or on another.
    ended: Option<Error>,
    /// Whether any wait has timed out.
    timed_out: bool,
    children: Children,
}

impl Group {
    /// Makes this process rank 0 of `size` ranks, and starts the others on this node with the same command line. A wait
    /// fails after `timeout` without progress.
    pub fn start(size: usize, timeout: Duration) -> Result<Self> {
        let mut seat = Seat::host(size);
        for rank in 1..size {
            let refused = |error| Error::Unavailable(format!("cannot start rank {rank}: {error}"));
            // On failure the ranks that have already started are killed, or each would report that rank 0 died.
            seat.start_rank(rank).inspect_err(|_| seat.children.kill()).map_err(refused)?;
        }
        Self::new(seat, timeout)
    }

    /// Forms the group over connected sockets: checks the versions and exchanges the ranks' nodes. Collective.
    pub(crate) fn new(seat: Seat, timeout: Duration) -> Result<Self> {
        let Seat { rank, size, local_rank, names, paired_at, sockets, children, .. } = seat;
        let channels = sockets.into_iter().map(|socket| socket.map(|socket| Channel::new(socket, timeout)).transpose());
        let state = RefCell::new(State {
            channels: channels.collect::<Result<_>>()?,
            inbox: vec![VecDeque::new(); size],
            farewells: vec![None; size],
            ended: None,
            timed_out: false,
            children,
        });
        let (nodes, shares_core) = (Vec::new(), Cell::new(false));
        let mut group = Self {
            rank,
            size,
            local_rank: 0,
            names,
            nodes,
            paired_at,
            timeout,
            slack: Cell::default(),
            shares_core,
            mpi: None,
            state,
            launcher: None,
            leaving: Arc::default(),
        };
        // The version check must be the first message in every release.
        group.require_same_release()?;
        group.nodes = group.gather(Node::here())?;
        let neighbours = group.nodes[..rank].iter().filter(|node| node.is_same(&group.nodes[rank])).count();
        group.local_rank = local_rank.unwrap_or(neighbours);
        Ok(group)
    }

    pub(crate) fn under(self, launcher: Option<Launcher>) -> Self {
        let mpi = if let Some(Launcher::Mpi(mpi)) = launcher { Some(mpi) } else { None };
        Self { launcher, mpi, ..self }
    }

    /// Returns this process's rank in the group.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Translates a rank of this group to its world rank. The two differ only after [`Self::split_pair`].
    pub fn name(&self, rank: usize) -> usize {
        self.names.map_or(rank, |names| names[rank])
    }

    /// Returns the number of ranks in the group.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns this process's index among the ranks on its node.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// Returns the ranks to which this rank has a direct connection.
    fn neighbours(&self) -> Range<usize> {
        if self.rank == 0 { 1..self.size } else { 0..1 }
    }

    /// Returns the node on which `rank` runs.
    pub fn node(&self, rank: usize) -> &Node {
        &self.nodes[rank]
    }

    /// Partitions the ranks by node. Each rank joins the first set whose first member's node matches its own according
    /// to `matches`.
    pub fn sets(&self, alike: impl Fn(&Node, &Node) -> bool) -> Vec<Vec<usize>> {
        let mut sets: Vec<Vec<usize>> = Vec::new();
        for rank in 0..self.size() {
            match sets.iter_mut().find(|ranks| alike(self.node(ranks[0]), self.node(rank))) {
                Some(ranks) => ranks.push(rank),
                None => sets.push(vec![rank]),
            }
        }
        sets
    }

    /// Records whether another rank runs on this rank's core. If so, waits yield the core instead of spinning.
    pub fn set_shares_core(&self, shares: bool) {
        self.shares_core.set(shares);
    }

    /// Lets control messages take `extra` longer than the timeout, for peers that may first have to wait for timeouts
    /// of their own. It replaces any earlier extension.
    pub fn set_slack(&self, slack: Duration) {
        self.slack.set(slack);
    }

    /// Returns how long this rank waits for a control message.
    pub(crate) fn patience(&self) -> Duration {
        let deference = if self.rank > 0 && self.size > 2 { DEFERENCE } else { Duration::ZERO };
        self.timeout.saturating_add(self.slack.get()).saturating_add(deference)
    }

    /// Sends `ours` to `peer`, which must make the same call, and returns the peer's value.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, peer: usize, ours: &T) -> Result<T> {
        self.send(peer, ours)?;
        self.receive(peer)
    }

    /// Reads and dispatches all frames that have arrived, without waiting for more. Fails if any rank has died or
    /// aborted.
    pub(crate) fn check(&self) -> Result<()> {
        let mut state = self.state.borrow_mut();
        for rank in 0..self.size {
            while let Some(channel) = &mut state.channels[rank] {
                let arrival = channel.receive().and_then(|arrival| self.require_route(rank, arrival));
                match arrival.inspect_err(|error| state.hang_up(rank, error.clone()))? {
                    Arrival::Nothing => break,
                    Arrival::Frame(Frame::Message { from, to, body }) if to == self.rank => {
                        state.inbox[from].push_back(body);
                    }
                    Arrival::Frame(frame @ Frame::Message { to, .. }) => self.forward(&mut state, to, &frame)?,
                    Arrival::Frame(Frame::Ended(error)) => state.announce(error),
                    Arrival::Frame(Frame::Farewell(code)) => state.farewells[rank] = Some(code),
                    Arrival::Closed => state.bury(rank, self.name(rank)),
                }
            }
        }
        state.ended.clone().map_or(Ok(()), Err)
    }

    /// Rejects a misrouted message. Rank 0 accepts a message only from its sender's own connection, and other ranks
    /// accept only messages that are addressed to them.
    fn require_route(&self, neighbour: usize, arrival: Arrival) -> Result<Arrival> {
        let Arrival::Frame(Frame::Message { from, to, .. }) = arrival else { return Ok(arrival) };
        if from.max(to) < self.size && if self.rank == 0 { from == neighbour } else { to == self.rank } {
            return Ok(arrival);
        }
        Err(Error::channel(format!("rank {} sent a stray message, from {from} to {to}", self.name(neighbour))))
    }

    /// Returns whether a message from rank `from` is ready. A message that has arrived takes precedence over an abort.
    pub(crate) fn has_message(&self, from: usize) -> Result<bool> {
        if !self.state.borrow().inbox[from].is_empty() {
            return Ok(true);
        }
        let health = self.check();
        if self.state.borrow().inbox[from].is_empty() { health.map(|()| false) } else { Ok(true) }
    }

    pub(crate) fn send(&self, to: usize, value: &impl Serialize) -> Result<()> {
        let body = serde_json::to_value(value).map_err(Error::channel)?;
        self.forward(&mut self.state.borrow_mut(), to, &Frame::Message { from: self.rank, to, body })
    }

    fn forward(&self, state: &mut State, to: usize, frame: &Frame) -> Result<()> {
        let hop = if self.rank == 0 { to } else { 0 };
        match state.channels[hop].as_mut().map(|channel| channel.send(frame)) {
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {
                Err(state.stalled(self.name(hop), self.timeout))
            }
            // A closed connection is reported by the next read, after the last frames that its rank sent.
            _ => Ok(()),
        }
    }

    pub(crate) fn receive<T: DeserializeOwned>(&self, from: usize) -> Result<T> {
        self.receive_within(from, self.patience())
    }

    fn receive_within<T: DeserializeOwned>(&self, from: usize, patience: Duration) -> Result<T> {
        let mut stopwatch = Stopwatch::start();
        while !self.has_message(from)? {
            match stopwatch.elapsed() {
                waited if waited > patience => return Err(self.stalled(from)),
                waited => self.idle(waited),
            }
        }
        let body = self.state.borrow_mut().inbox[from].pop_front().unwrap_or_default();
        serde_json::from_value(body)
            .map_err(|error| misread(&format!("a message from rank {}", self.name(from)), &error))
    }

    /// Runs one step of a wait that has lasted for `waited`: calls MPI's progress engine, and then yields or sleeps.
    fn idle(&self, waited: Duration) {
        self.mpi.iter().for_each(|mpi| mpi.progress());
        if waited > STAY_AWAKE { self.nap() } else { thread::yield_now() }
    }

    /// Blocks, with no timeout, until a control frame arrives or `other` is readable or closed. Returns at once if a
    /// message or an abort is already pending.
    pub fn sleep_beside(&self, other: impl AsFd) {
        let state = self.state.borrow();
        let sockets = state.channels.iter().flatten().map(AsFd::as_fd).chain([other.as_fd()]);
        let mut sockets: Vec<_> = sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
        if state.ended.is_none() && state.inbox.iter().all(VecDeque::is_empty) {
            let _ = retry_on_intr(|| poll(&mut sockets, None));
        }
    }

    /// Sleeps until a frame arrives or the sleep interval ends.
    fn nap(&self) {
        let state = self.state.borrow();
        let mut sockets: Vec<_> = state.channels.iter().flatten().map(|to| PollFd::new(to, PollFlags::IN)).collect();
        // An interrupted poll only shortens the sleep.
        let _ = poll(&mut sockets, Some(if self.mpi.is_some() { &SHORT_NAP } else { &NAP }));
    }

    /// Returns the error for a wait on `rank` that has timed out. Afterwards [`Self::finalize`] waits only briefly.
    pub fn stalled(&self, rank: usize) -> Error {
        self.state.borrow_mut().stalled(self.name(rank), self.timeout.saturating_add(self.slack.get()))
    }
}

impl State {
    fn stalled(&mut self, rank: usize, timeout: Duration) -> Error {
        self.timed_out = true;
        Error::Stalled { rank, timeout }
    }

    /// Records the error and sends it on every open connection, unless the run has already been aborted.
    fn announce(&mut self, error: Error) {
        if self.ended.is_none() {
            for channel in self.channels.iter_mut().flatten() {
                let _ = channel.send(&Frame::Ended(error.clone()));
            }
            self.ended = Some(error);
        }
    }

    /// Aborts the run and closes a connection after an invalid frame. If it stayed open, the next message would be
    /// mistaken for the lost one.
    fn hang_up(&mut self, rank: usize, error: Error) {
        self.announce(error);
        self.channels[rank] = None;
    }

    /// Drops the connection of a rank that has closed it, and aborts the run with [`Error::Died`].
    fn bury(&mut self, rank: usize, name: usize) {
        self.channels[rank] = None;
        let how = self.children.status(rank).map_or("its control channel closed".into(), |status| status.to_string());
        self.announce(Error::Died { rank: name, how });
    }
}
