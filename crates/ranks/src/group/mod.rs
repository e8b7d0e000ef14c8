//! The ranks of a run, and messages between any two of them.
//!
//! Every rank has one connection, to rank 0, which passes on the messages of the others whenever it
//! waits. None of this is on a timed path.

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

/// A rank that is still awake leaves a barrier together with its peer; a sleeping one, much later.
const STAY_AWAKE: Duration = Duration::from_millis(2);
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };
/// Between two turns of an MPI library.
const SHORT_NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };
/// How much longer than rank 0 the others wait, since it knows better which of many is late.
const DEFERENCE: Duration = Duration::from_secs(1);

/// This process's view of all the ranks.
pub struct Group {
    rank: usize,
    size: usize,
    local_rank: usize,
    /// In a pair, the numbers that its ranks have among all.
    names: Option<[usize; 2]>,
    /// By rank.
    nodes: Vec<Node>,
    /// Where rank 0 listens, as this rank knows it, if the ranks are two shells.
    pub(crate) paired_at: Option<SocketAddr>,
    pub(crate) timeout: Duration,
    /// How much longer than that a message may take.
    slack: Cell<Duration>,
    pub(crate) shares_core: Cell<bool>,
    mpi: Option<&'static dyn Mpi>,
    state: RefCell<State>,
    launcher: Option<Launcher>,
    /// Set once this rank is known not to be stuck.
    leaving: Arc<AtomicBool>,
}

struct State {
    /// By the rank at the other end. Closed before `children` waits for them to end.
    channels: Vec<Option<Channel>>,
    /// By sender.
    inbox: Vec<VecDeque<serde_json::Value>>,
    /// The exit codes of the ranks that have taken their leave.
    farewells: Vec<Option<u8>>,
    /// The first bad news.
    ended: Option<Error>,
    /// Whether a wait has passed its deadline.
    timed_out: bool,
    children: Children,
}

impl Group {
    /// Becomes rank 0 of `size`, and starts the others on this node with this process's command line.
    /// A wait fails after `timeout` without progress.
    pub fn start(size: usize, timeout: Duration) -> Result<Self> {
        let mut seat = Seat::host(size);
        for rank in 1..size {
            let refused = |error| Error::Unavailable(format!("cannot start rank {rank}: {error}"));
            // Those that have started would each tell of rank 0's death.
            seat.start_rank(rank).inspect_err(|_| seat.children.kill()).map_err(refused)?;
        }
        Self::new(seat, timeout)
    }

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
        // Every release starts with this very message.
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

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number that a rank has among all. That is its own, unless this is a [pair](Self::pair_with).
    pub fn name(&self, rank: usize) -> usize {
        self.names.map_or(rank, |names| names[rank])
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This process's number among the ranks of its node.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// Those that it has a connection to.
    fn neighbours(&self) -> Range<usize> {
        if self.rank == 0 { 1..self.size } else { 0..1 }
    }

    /// Where a rank runs.
    pub fn node(&self, rank: usize) -> &Node {
        &self.nodes[rank]
    }

    /// Every rank, in the first set whose first rank is on a node like its own.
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

    /// Says whether another rank runs on this rank's core, so that spinning would only delay it.
    pub fn set_shares_core(&self, shares: bool) {
        self.shares_core.set(shares);
    }

    /// Lets messages take this much longer than the timeout, for ranks that have deadlines of their own to sit out.
    pub fn set_slack(&self, slack: Duration) {
        self.slack.set(slack);
    }

    pub(crate) fn patience(&self) -> Duration {
        let deference = if self.rank > 0 && self.size > 2 { DEFERENCE } else { Duration::ZERO };
        self.timeout.saturating_add(self.slack.get()).saturating_add(deference)
    }

    /// Sends `ours` to `peer`, which makes the same call, and returns what it sent.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, peer: usize, ours: &T) -> Result<T> {
        self.send(peer, ours)?;
        self.receive(peer)
    }

    /// Fails if any rank has died or given up.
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

    /// Rank 0 hears each rank's own messages, and the others hear those that are for them.
    fn require_route(&self, neighbour: usize, arrival: Arrival) -> Result<Arrival> {
        let Arrival::Frame(Frame::Message { from, to, .. }) = arrival else { return Ok(arrival) };
        if from.max(to) < self.size && if self.rank == 0 { from == neighbour } else { to == self.rank } {
            return Ok(arrival);
        }
        Err(Error::channel(format!("rank {} sent a stray message, from {from} to {to}", self.name(neighbour))))
    }

    /// Whether a message from a rank is waiting.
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
            // A closed connection shows when it is read, after the last words of its rank.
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

    /// Passes a moment of a wait that has lasted so long.
    fn idle(&self, waited: Duration) {
        self.mpi.iter().for_each(|mpi| mpi.progress());
        if waited > STAY_AWAKE { self.nap() } else { thread::yield_now() }
    }

    /// Sleeps, with no deadline, until a rank says something or `other` is readable or closed.
    pub fn sleep_beside(&self, other: impl AsFd) {
        let state = self.state.borrow();
        let sockets = state.channels.iter().flatten().map(AsFd::as_fd).chain([other.as_fd()]);
        let mut sockets: Vec<_> = sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN)).collect();
        if state.ended.is_none() && state.inbox.iter().all(VecDeque::is_empty) {
            let _ = retry_on_intr(|| poll(&mut sockets, None));
        }
    }

    /// Sleeps until something arrives, or for a moment.
    fn nap(&self) {
        let state = self.state.borrow();
        let mut sockets: Vec<_> = state.channels.iter().flatten().map(|to| PollFd::new(to, PollFlags::IN)).collect();
        // An interrupted sleep is only a shorter one.
        let _ = poll(&mut sockets, Some(if self.mpi.is_some() { &SHORT_NAP } else { &NAP }));
    }

    /// The error for a rank that has passed the deadline. After it, `leave` does not wait long for that rank.
    pub fn stalled(&self, rank: usize) -> Error {
        self.state.borrow_mut().stalled(self.name(rank), self.timeout.saturating_add(self.slack.get()))
    }
}

impl State {
    fn stalled(&mut self, rank: usize, timeout: Duration) -> Error {
        self.timed_out = true;
        Error::Stalled { rank, timeout }
    }

    /// Keeps the first bad news, and passes it on to whoever still listens.
    fn announce(&mut self, error: Error) {
        if self.ended.is_none() {
            for channel in self.channels.iter_mut().flatten() {
                let _ = channel.send(&Frame::Ended(error.clone()));
            }
            self.ended = Some(error);
        }
    }

    /// After a frame that is lost, the next would be taken for it.
    fn hang_up(&mut self, rank: usize, error: Error) {
        self.announce(error);
        self.channels[rank] = None;
    }

    fn bury(&mut self, rank: usize, name: usize) {
        self.channels[rank] = None;
        let how = self.children.status(rank).map_or("its control channel closed".into(), |status| status.to_string());
        self.announce(Error::Died { rank: name, how });
    }
}
