//! The ranks of a run, and messages between any two of them.
//!
//! Every rank has one connection, to rank 0, which passes on the messages of the others whenever it
//! waits. None of this is on a timed path.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::ErrorKind;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::channel::{Arrival, Channel, Frame};
use crate::error::{Error, Result};
use crate::launch::{self, Children};
use crate::wait::Stopwatch;

/// A rank that is still awake leaves a barrier together with its peer; a sleeping one, much later.
const STAY_AWAKE: Duration = Duration::from_millis(2);
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

/// This process's view of all the ranks.
pub struct Group {
    rank: usize,
    size: usize,
    pub(crate) timeout: Duration,
    pub(crate) shares_core: Cell<bool>,
    state: RefCell<State>,
}

struct State {
    /// By the rank at the other end. Closed before `children` waits for them to end.
    channels: Vec<Option<Channel>>,
    /// By sender.
    inbox: Vec<VecDeque<serde_json::Value>>,
    /// The first bad news.
    ended: Option<Error>,
    children: Children,
}

impl Group {
    /// Becomes rank 0 of `size` and starts the others with this process's command line, or joins the
    /// process that started this one. A wait fails after `timeout` without progress.
    pub fn launch(size: usize, timeout: Duration) -> Result<Self> {
        let mut state = State {
            channels: (0..size).map(|_| None).collect(),
            inbox: vec![VecDeque::new(); size],
            ended: None,
            children: Children::default(),
        };
        let rank = if let Some((rank, socket)) = launch::as_child()? {
            state.channels[0] = Some(Channel::new(socket, timeout)?);
            rank
        } else {
            launch::refuse_launcher()?;
            for rank in 1..size {
                let refused = |error| Error::Unavailable(format!("cannot start rank {rank}: {error}"));
                state.channels[rank] = Some(Channel::new(state.children.start().map_err(refused)?, timeout)?);
            }
            0
        };
        Ok(Self { rank, size, timeout, shares_core: Cell::new(false), state: RefCell::new(state) })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Says whether another rank runs on this rank's core, so that spinning would only delay it.
    pub fn set_shares_core(&self, shares: bool) {
        self.shares_core.set(shares);
    }

    /// Sends `ours` to `peer`, which makes the same call, and returns what it sent.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, peer: usize, ours: &T) -> Result<T> {
        self.send(peer, ours)?;
        self.receive(peer)
    }

    /// Every rank's value, in order, on every rank.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<Vec<T>> {
        if self.rank != 0 {
            self.send(0, &ours)?;
            return self.receive(0);
        }
        let mut all = vec![ours];
        for rank in 1..self.size {
            all.push(self.receive(rank)?);
        }
        (1..self.size).try_for_each(|rank| self.send(rank, &all))?;
        Ok(all)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.gather(()).map(drop)
    }

    /// A gather that rank 0 leaves last, so that its clock never starts on a rank that is still in it.
    pub fn line_up<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<Vec<T>> {
        let all = self.gather(ours)?;
        if self.rank == 0 {
            (1..self.size).try_for_each(|rank| self.receive(rank))?
        } else {
            self.send(0, &())?
        }
        Ok(all)
    }

    /// Calls `stuck` on another thread if this process outlives the ranks that it started by the
    /// timeout. It is then inside some call that has no deadline, such as a wait for a wedged GPU.
    pub fn when_stuck(&self, stuck: impl FnOnce() + Send + 'static) {
        self.state.borrow().children.after_their_end(self.timeout.max(Duration::from_secs(2)), stuck);
    }

    /// Tells the others that this rank gives up.
    pub fn abort(&self, unavailable: bool, message: String) {
        self.state.borrow_mut().announce(Error::Failed { rank: self.rank, unavailable, message });
    }

    /// Waits a moment for news that would explain a broken connection to another rank.
    pub fn bad_news(&self) -> Option<Error> {
        let start = Instant::now();
        while self.check().is_ok() && start.elapsed() < Duration::from_millis(500) {
            self.nap();
        }
        self.check().err()
    }

    /// Fails if any rank has died or given up.
    pub(crate) fn check(&self) -> Result<()> {
        let mut state = self.state.borrow_mut();
        for rank in 0..self.size {
            while let Some(channel) = &mut state.channels[rank] {
                match channel.receive()? {
                    Arrival::Nothing => break,
                    Arrival::Frame(Frame::Message { from, to, .. }) if from.max(to) >= self.size => {
                        return Err(Error::channel("a message names a rank that does not exist"));
                    }
                    Arrival::Frame(Frame::Message { from, to, body }) if to == self.rank => {
                        state.inbox[from].push_back(body);
                    }
                    Arrival::Frame(frame @ Frame::Message { to, .. }) => self.forward(&mut state, to, &frame)?,
                    Arrival::Frame(Frame::Ended(error)) => state.announce(error),
                    Arrival::Closed => state.bury(rank),
                }
            }
        }
        state.ended.clone().map_or(Ok(()), Err)
    }

    fn send(&self, to: usize, value: &impl Serialize) -> Result<()> {
        let body = serde_json::to_value(value).map_err(Error::channel)?;
        self.forward(&mut self.state.borrow_mut(), to, &Frame::Message { from: self.rank, to, body })
    }

    fn forward(&self, state: &mut State, to: usize, frame: &Frame) -> Result<()> {
        let hop = if self.rank == 0 { to } else { 0 };
        match state.channels[hop].as_mut().map(|channel| channel.send(frame)) {
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => Err(self.stalled(hop)),
            // A closed connection shows when it is read, after the last words of its rank.
            _ => Ok(()),
        }
    }

    fn receive<T: DeserializeOwned>(&self, from: usize) -> Result<T> {
        let mut stopwatch = Stopwatch::start();
        loop {
            let health = self.check();
            if let Some(body) = self.state.borrow_mut().inbox[from].pop_front() {
                return serde_json::from_value(body).map_err(Error::channel);
            }
            health?;
            match stopwatch.elapsed() {
                waited if waited > self.timeout => return Err(self.stalled(from)),
                waited if waited > STAY_AWAKE => self.nap(),
                _ => thread::yield_now(),
            }
        }
    }

    /// Sleeps until something arrives, or for a moment.
    fn nap(&self) {
        let state = self.state.borrow();
        let mut sockets: Vec<_> = state.channels.iter().flatten().map(|to| PollFd::new(to, PollFlags::IN)).collect();
        // An interrupted sleep is only a shorter one.
        let _ = poll(&mut sockets, Some(&NAP));
    }

    pub(crate) fn stalled(&self, rank: usize) -> Error {
        Error::Stalled { rank, timeout: self.timeout }
    }
}

impl State {
    /// Keeps the first bad news, and passes it on to whoever still listens.
    fn announce(&mut self, error: Error) {
        if self.ended.is_none() {
            for channel in self.channels.iter_mut().flatten() {
                let _ = channel.send(&Frame::Ended(error.clone()));
            }
            self.ended = Some(error);
        }
    }

    fn bury(&mut self, rank: usize) {
        self.channels[rank] = None;
        let how = self.children.status(rank).map_or("its control channel closed".into(), |status| status.to_string());
        self.announce(Error::Died { rank, how });
    }
}
