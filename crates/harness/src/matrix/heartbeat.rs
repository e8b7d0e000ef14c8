//! Tells a stopped rank from one that is busy on a slow or broken link.
//!
//! A pair may take far longer than the timeout, so the other ranks cannot put a deadline on it. Instead each rank has a
//! further connection to rank 0, and a thread that sends a byte each way at every tick. The threads send nothing while
//! the ranks pass a barrier in each tick, as they do on a healthy machine.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use ferrybench_ranks::{Error, Group, Result};

const TICK: Duration = Duration::from_millis(100);
/// A rank that has been silent for this long may have stopped.
const SUSPICIOUS: Duration = Duration::from_millis(400);
/// The shortest timeout that the ticks can resolve.
const SHORTEST: Duration = Duration::from_secs(1);
/// How long a rank may try the addresses of another node before it gives up.
const CONNECTING: Duration = Duration::from_secs(15);
/// How long rank 0 may take to connect to one rank.
const HANDSHAKE: Duration = Duration::from_millis(50);
/// After so many ranks that cannot connect, rank 0 tries no others. Each takes seconds, while the rest wait.
const MOST_FAILURES: usize = 3;

/// What the ranks do before a barrier.
#[derive(Default)]
pub(super) struct Step<'a> {
    /// Each rank's partner. Only rank 0 knows them.
    pub(super) partners: &'a [Option<usize>],
    /// Whether the pairs make connections.
    pub(super) connects: bool,
    /// How much longer than the timeout two partners may take.
    pub(super) work: Duration,
}

/// One rank's end. Its thread ends soon after it is dropped.
pub(super) struct Heartbeat<'a> {
    group: &'a Group,
    timeout: Duration,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// Rank 0 has one for every other rank, and they have one for rank 0.
    peers: Vec<Peer>,
    /// By rank: how long it has waited at the barrier, or None if it is at work.
    waited: Vec<Option<Duration>>,
    /// Whether this rank has passed a barrier since the last tick.
    has_advanced: bool,
    /// Rank 0's partner, and how long it may wait for rank 0.
    own_partner: Option<(usize, Duration)>,
}

struct Peer {
    rank: usize,
    socket: TcpStream,
    silence: Duration,
}

impl<'a> Heartbeat<'a> {
    /// Every rank makes this call, before it is bound to a core that the thread would inherit.
    pub(super) fn start(group: &'a Group, timeout: Duration) -> Result<Self> {
        let (own, size, mut peers) = (group.rank(), group.size(), Vec::new());
        let connecting = (0..size).map(|rank| time_to_connect(group, [0, rank])).max().unwrap_or_default();
        group.set_slack(connecting + HANDSHAKE * size as u32);
        let mut failures = 0;
        for rank in if own == 0 { 1..size } else { 0..1 } {
            let is_worth_trying = (failures < MOST_FAILURES).then_some(()).ok_or("other ranks were unreachable");
            match group.agree(rank, is_worth_trying).and_then(|()| group.socket_to(rank, None)) {
                Ok(socket) => {
                    socket.set_nonblocking(true).map_err(|error| Error::Channel(error.to_string()))?;
                    peers.push(Peer { rank, socket, silence: Duration::ZERO });
                }
                // The matrix will report this link. Until then, the rank has only the deadline of a step's work.
                Err(Error::Unavailable(_)) => failures += 1,
                Err(error) => return Err(error),
            }
        }
        let state = Arc::new(Mutex::new(State { peers, waited: vec![None; size], ..State::default() }));
        let shared = Arc::downgrade(&state);
        let beat = move || {
            while let Some(state) = shared.upgrade() {
                lock(&state).tick(own);
                drop(state);
                thread::sleep(TICK);
            }
        };
        let no_thread = |error| Error::Unavailable(format!("cannot start a thread (see ulimit -u): {error}"));
        thread::Builder::new().spawn(beat).map_err(no_thread)?;
        group.barrier()?;
        group.set_slack(Duration::ZERO);
        Ok(Self { group, timeout, state })
    }

    /// Does this rank's part of a step, and waits until every rank has done its own. Fails if a rank has stopped for the
    /// timeout, or is stuck in a call for that long after its partner has finished.
    pub(super) fn in_step<T>(&self, step: &Step, work: impl FnOnce() -> crate::Result<T>) -> crate::Result<T> {
        let partner = step.partners.first().copied().flatten();
        lock(&self.state).own_partner = partner.map(|partner| (partner, self.patience(step, [0, partner])));
        let outcome = work()?;
        lock(&self.state).waited[self.group.rank()] = Some(Duration::ZERO);
        if self.group.rank() == 0 {
            self.wait(step, || self.group.barrier_after(Duration::ZERO, &vec![None; self.group.size()]))?;
        } else {
            self.group.collect(())?;
            self.wait(step, || self.group.broadcast(()))?;
        }
        let mut state = lock(&self.state);
        state.waited.fill(None);
        state.peers.iter_mut().for_each(|peer| peer.silence = Duration::ZERO);
        (state.has_advanced, state.own_partner) = (true, None);
        Ok(outcome)
    }

    /// Repeats a `receive` each time that it passes the timeout, as long as the ranks are still at their work.
    pub(super) fn wait<T>(&self, step: &Step, mut receive: impl FnMut() -> Result<T>) -> Result<T> {
        // Rank 0 gives up first, because it knows which rank is late.
        let longest = step.work.saturating_add(self.timeout.saturating_mul(if self.group.rank() == 0 { 2 } else { 4 }));
        let mut waited = Duration::ZERO;
        self.await_heartbeats()?;
        loop {
            let late = match receive() {
                Err(Error::Stalled { rank, .. }) => rank,
                outcome => return outcome,
            };
            waited = waited.saturating_add(self.timeout);
            self.await_heartbeats()?;
            if let Some(rank) = self.stuck_rank(step) {
                return Err(self.stalled(rank));
            } else if waited > longest {
                return Err(Error::Stalled { rank: late, timeout: waited });
            }
        }
    }

    /// Returns once no rank is suspiciously silent.
    fn await_heartbeats(&self) -> Result<()> {
        loop {
            let longest = lock(&self.state).peers.iter().map(|peer| (peer.silence, peer.rank)).max();
            match longest {
                Some((silence, rank)) if silence >= self.timeout.max(SHORTEST) => return Err(self.stalled(rank)),
                Some((silence, _)) if silence >= SUSPICIOUS => thread::sleep(TICK / 4),
                _ => return Ok(()),
            }
        }
    }

    /// A rank that is still at work although it has nobody to work with. Only rank 0 can tell.
    fn stuck_rank(&self, step: &Step) -> Option<usize> {
        let state = lock(&self.state);
        let is_stuck = |&rank: &usize| {
            let partner = step.partners.get(rank).copied().flatten();
            let is_overdue = |partner| state.waited[partner] > Some(self.patience(step, [rank, partner]));
            state.waited[rank].is_none() && partner.is_some_and(is_overdue)
        };
        state.peers.iter().map(|peer| peer.rank).find(is_stuck)
    }

    /// How long a rank may still work after its partner has finished. It may have a deadline of its own to reach.
    fn patience(&self, step: &Step, pair: [usize; 2]) -> Duration {
        let connecting = if step.connects { time_to_connect(self.group, pair) } else { Duration::ZERO };
        self.timeout.saturating_add(SHORTEST + connecting)
    }

    fn stalled(&self, rank: usize) -> Error {
        self.group.stalled(rank)
    }
}

impl State {
    /// Time is counted in ticks, so that suspending the whole job adds none.
    fn tick(&mut self, own: usize) {
        if mem::take(&mut self.has_advanced) {
            return;
        }
        // A rank 0 that is stuck cannot end the run. It falls silent, so that the others do.
        let is_stuck = self.waited[own].is_none()
            && self.own_partner.is_some_and(|(partner, patience)| self.waited[partner] > Some(patience));
        let beat = [u8::from(self.waited[own].is_some())];
        let Self { peers, waited, .. } = self;
        // A connection that has closed belongs to a rank that has ended, which its control channel reports.
        peers.retain_mut(|peer| {
            // A full buffer means that the peer has stopped reading, and then it does not send either.
            let _ = (!is_stuck).then(|| peer.socket.write(&beat));
            let mut beats = [0; 4096];
            match peer.socket.read(&mut beats) {
                Ok(0) => return false,
                Ok(count) => {
                    peer.silence = Duration::ZERO;
                    waited[peer.rank] = (beats[count - 1] != 0).then(|| waited[peer.rank].unwrap_or_default());
                }
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    peer.silence += TICK
                }
                Err(_) => return false,
            }
            true
        });
        waited.iter_mut().flatten().for_each(|time| *time += TICK);
    }
}

/// How much longer than the timeout two ranks may take to find that they cannot connect. Over loopback that shows at once.
pub(super) fn time_to_connect(group: &Group, [first, second]: [usize; 2]) -> Duration {
    if group.node(first).shares_network(group.node(second)) { Duration::ZERO } else { CONNECTING }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
