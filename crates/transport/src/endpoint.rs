//! The interface that benchmarks are written over: one rank's connections to its peers.

use std::collections::VecDeque;
use std::time::Duration;

use ferrybench_memory::{Buffer, Event, Gpu, MemoryKind};
use ferrybench_ranks::{Group, Wait};

use crate::account::Account;
use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::fault::{Fault, FaultKind};
use crate::link::{Attempt, Direction, Duplex, Route, Volley};
use crate::pair::{Buffers, Pair};
use crate::regions::{Span, Table};
use crate::run::Run;
use crate::settings::Settings;
use crate::transports;

/// Non-blocking, ordered messages between the caller's buffers and those of other ranks.
///
/// The n-th send to a peer meets that peer's n-th receive, which must have the same length.
/// Receives that overlap and are outstanding together leave any mixture of their messages.
pub struct Endpoint<'a> {
    group: &'a Group,
    gpu: Option<Gpu>,
    memory: MemoryKind,
    /// In ascending order, which keeps the steps that both ends take together free of deadlock.
    peers: Vec<Peer>,
    regions: Table,
    account: Account,
    fault: Option<Fault>,
    /// Whether its links are somebody else's library.
    is_a_library: bool,
}

struct Peer {
    connection: Connection,
    posted: Duplex<u64>,
    /// A send that waits for an event, and the sends behind it.
    held: VecDeque<(Span, Option<Event>)>,
}

/// A registered buffer.
#[derive(Debug)]
pub struct Region(usize);

/// A send or a receive that has been posted. When it is complete, so are all earlier ones with the
/// same peer and direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    peer: usize,
    direction: Direction,
    number: u64,
}

impl Region {
    /// The `len` bytes at `offset`.
    pub fn span(&self, offset: usize, len: usize) -> Span {
        Span { region: self.0, offset, len }
    }
}

impl<'a> Endpoint<'a> {
    /// Connects to `peers`, each of which makes the same call, for `buffers` of one kind.
    /// `gpu` is the one that holds them.
    pub fn connect(
        group: &'a Group,
        peers: &[usize],
        buffers: Buffers,
        gpu: Option<&Gpu>,
        settings: &Settings,
    ) -> Result<Self> {
        let (memory, gpu) = (buffers.memory, gpu.filter(|_| !buffers.memory.is_host()));
        let mut ranks = peers.to_vec();
        ranks.sort_unstable();
        let (mut peers, mut account) = (Vec::new(), Account::default());
        for rank in ranks {
            let mut pair = Pair::meet(group, rank, buffers, gpu, &mut account)?;
            let mut connection = Connection::new(transports::connect(&mut pair, settings)?, rank);
            if settings.plants(FaultKind::StaleMapping) {
                connection.keep_mappings();
            }
            peers.push(Peer { connection, posted: Duplex::default(), held: VecDeque::new() });
        }
        let (is_a_library, fault) = (peers.iter().any(|peer| peer.connection.link.is_a_library()), settings.fault);
        Ok(Self { group, gpu: gpu.cloned(), memory, peers, regions: Table::default(), account, fault, is_a_library })
    }

    /// Makes a buffer usable in messages. Each peer registers one of its own at the same point.
    pub fn register(&mut self, buffer: &Buffer) -> Result<Region> {
        self.require_quiet()?;
        if buffer.kind() != self.memory {
            return Err(Error::Misuse(format!("connected for {} memory, but given {}", self.memory, buffer.kind())));
        }
        // No transport waits for the default stream, on which a program's own `cudaMemcpy` may still be under way.
        if buffer.kind() == MemoryKind::Device && !self.is_a_library && self.planted(FaultKind::NoSyncMemops).is_none()
        {
            buffer.sync_memops()?;
        }
        let region = self.regions.first_unused();
        for peer in &mut self.peers {
            peer.connection.register(self.group, self.gpu.as_ref(), region, buffer)?;
        }
        self.regions.set(region, Some(buffer.clone()));
        Ok(Region(region))
    }

    /// Lets go of a buffer, which may then be freed. Each peer gives one up at the same point.
    pub fn deregister(&mut self, region: Region) -> Result<()> {
        self.require_quiet()?;
        self.pause()?;
        self.peers.iter_mut().try_for_each(|peer| peer.connection.deregister(self.group, region.0))?;
        self.regions.set(region.0, None);
        Ok(())
    }

    /// Posts a send or a receive for each span, and returns the request of the last.
    ///
    /// Once a send is complete, its source may be overwritten. A receive hands its destination over;
    /// once it is complete, the CPU or any later kernel reads the whole message there.
    #[inline(always)]
    pub fn post(&mut self, peer: usize, direction: Direction, spans: &[Span]) -> Result<Request> {
        self.post_as(peer, direction, spans, spans.len() > 1)
    }

    #[inline(always)]
    fn post_as(&mut self, peer: usize, direction: Direction, spans: &[Span], is_window: bool) -> Result<Request> {
        let (index, is_for_library) = (self.index(peer)?, self.is_a_library && is_window);
        let run = if is_for_library { None } else { Run::of(spans) };
        if !is_for_library {
            // No message of a run ends later than its last.
            let checked = if run.is_some() { &spans[spans.len() - 1..] } else { spans };
            checked.iter().try_for_each(|span| self.require_inside(span))?;
        }
        let peer = &mut self.peers[index];
        if direction == Direction::Send && !peer.held.is_empty() {
            peer.held.extend(spans.iter().map(|&span| (span, None)));
        } else if is_for_library {
            peer.connection.post_window(direction, spans)?;
        } else if let Some(run) = run {
            peer.connection.link.post_run(direction, run);
        } else {
            spans.iter().for_each(|&span| peer.connection.link.post(direction, span));
        }
        peer.posted[direction] += spans.len() as u64;
        Ok(Request { peer: index, direction, number: peer.posted[direction] })
    }

    /// Posts a send whose source is not read before `event` is reached.
    pub fn send_after(&mut self, peer: usize, span: Span, event: Event) -> Result<Request> {
        self.require_inside(&span)?;
        let careless = self.planted(FaultKind::DefaultStream).filter(|fault| fault.covers(span.len));
        let event = careless.and(self.gpu.as_ref()).map_or(Ok(event), Event::on_default_stream)?;
        let index = self.index(peer)?;
        let peer = &mut self.peers[index];
        peer.held.push_back((span, Some(event)));
        peer.posted.send += 1;
        Ok(Request { peer: index, direction: Direction::Send, number: peer.posted.send })
    }

    /// Starts what has been posted, as one batch, and moves everything on without waiting.
    /// Says whether anything moved.
    #[inline]
    pub fn flush(&mut self) -> Result<bool> {
        let mut moved = false;
        for peer in &mut self.peers {
            moved |= peer.advance().map_err(|error| match error {
                Error::Connection(_) => error.or_its_cause(self.group),
                _ => error,
            })?;
        }
        Ok(moved)
    }

    /// Whether a request was complete at the latest flush.
    #[inline]
    pub fn is_complete(&self, request: Request) -> bool {
        self.peers[request.peer].connection.progress.complete[request.direction] >= request.number
    }

    /// Flushes until a request is complete, a rank is gone, or the deadline passes.
    #[inline]
    pub fn wait(&mut self, request: Request) -> Result<()> {
        self.wait_either(request, request)
    }

    /// Likewise, for one of two requests.
    #[inline]
    pub fn wait_either(&mut self, first: Request, second: Request) -> Result<()> {
        self.wait_either_with(first, second, || ())
    }

    /// Likewise, and calls `on_progress` whenever something has moved.
    #[inline(always)]
    pub fn wait_either_with(&mut self, first: Request, second: Request, on_progress: impl Fn()) -> Result<()> {
        // A library does its own waiting, unless something that it has not been given needs looking after.
        if self.is_a_library
            && first == second
            && !self.is_complete(first)
            && let [only] = &mut self.peers[..]
            && only.held.is_empty()
        {
            only.connection.finish(first.direction, first.number)?;
        }
        let mut wait = Wait::default();
        while !self.is_complete(first) && !self.is_complete(second) {
            if self.flush()? {
                on_progress();
                wait = Wait::default();
            } else if wait.idle(self.group, self.peers[first.peer].connection.peer)? {
                self.gpu.iter().try_for_each(Gpu::check_health)?;
            }
        }
        Ok(())
    }

    /// Does what [`post`](Self::post) and [`wait`](Self::wait) do. With nothing else outstanding,
    /// a lone message that a link can move at once skips the queues, which cost as much as it does.
    #[inline(always)]
    pub fn transfer(&mut self, peer: usize, direction: Direction, spans: &[Span]) -> Result<()> {
        self.transfer_as(peer, direction, spans, spans.len() > 1)
    }

    /// The same, given whether the messages are a window. A library gets one as such, even if it has one message.
    #[inline(always)]
    pub fn transfer_as(&mut self, peer: usize, direction: Direction, spans: &[Span], is_window: bool) -> Result<()> {
        if self.is_a_library {
            return match (&mut self.peers[..], spans) {
                ([only], &[span])
                    if !is_window && only.connection.peer == peer && only.is_quiet() && self.fault.is_none() =>
                {
                    only.connection.attempt(direction, span).map(drop)
                }
                _ => self.post_as(peer, direction, spans, is_window).and_then(|last| self.wait(last)),
            };
        }
        if let [span] = spans
            && self.peers.iter().all(Peer::is_quiet)
        {
            let (index, mut wait) = (self.index(peer)?, Wait::default());
            self.require_inside(span)?;
            loop {
                match self.peers[index].connection.attempt(direction, *span)? {
                    Attempt::Done => return Ok(()),
                    Attempt::NotYet => _ = wait.idle(self.group, peer)?,
                    Attempt::MustPost => break,
                }
            }
        }
        let last = self.post(peer, direction, spans)?;
        self.wait(last)
    }

    /// Has a library play a volley with its one peer, or else does nothing. `spans` are this rank's sources and then its
    /// destinations. The rank that `leads` gets the time of the library's calls alone: between short host messages,
    /// the way there and back through this interface would add up to a tenth to it.
    #[inline(always)]
    pub fn volley(&mut self, volley: Volley, leads: bool, spans: [&[Span]; 2]) -> Result<Option<Duration>> {
        match &mut self.peers[..] {
            [only] if self.is_a_library && only.is_quiet() => only.connection.volley(volley, leads, spans),
            _ => Ok(None),
        }
    }

    /// Takes resident kernels off the GPU until the next message. While one runs, it holds up frees
    /// and other processes.
    pub fn pause(&mut self) -> Result<()> {
        self.peers.iter_mut().try_for_each(|peer| peer.connection.link.pause())
    }

    /// How `batch` messages of `len` bytes travel when both ranks post them together.
    pub fn route(&self, peer: usize, direction: Direction, len: usize, batch: usize) -> Result<Route> {
        Ok(self.peers[self.index(peer)?].connection.link.route(direction, len, batch))
    }

    /// The lengths above which a message to or from a peer is handled differently. The peer may know of others.
    pub fn limits(&self, peer: usize) -> Result<Vec<usize>> {
        Ok(self.peers[self.index(peer)?].connection.link.limits())
    }

    /// What a reader of the result should know about the choice of path.
    pub fn account(&self) -> &Account {
        &self.account
    }

    fn planted(&self, kind: FaultKind) -> Option<Fault> {
        self.fault.filter(|fault| fault.kind == kind)
    }

    #[inline(always)]
    fn require_inside(&self, span: &Span) -> Result<()> {
        if span.offset.saturating_add(span.len) > self.regions.get(span.region)?.size() {
            return Err(Error::misuse("a message lies outside its buffer"));
        }
        Ok(())
    }

    #[inline(always)]
    fn index(&self, rank: usize) -> Result<usize> {
        if matches!(&self.peers[..], [only] if only.connection.peer == rank) {
            return Ok(0);
        }
        let found = self.peers.binary_search_by_key(&rank, |peer| peer.connection.peer);
        found.map_err(|_| Error::Misuse(format!("rank {rank} is not a peer")))
    }

    /// A rank moves no message while it talks to its peers, which might be waiting for one.
    fn require_quiet(&self) -> Result<()> {
        if self.peers.iter().all(Peer::is_quiet) {
            return Ok(());
        }
        Err(Error::Misuse("buffers cannot come or go while messages are outstanding".into()))
    }
}

impl Peer {
    fn is_quiet(&self) -> bool {
        self.connection.progress.complete == self.posted
    }

    #[inline]
    fn advance(&mut self) -> Result<bool> {
        if self.is_quiet() {
            return Ok(false);
        }
        while let Some((span, event)) = self.held.front()
            && event.as_ref().map_or(Ok(true), Event::reached)?
        {
            self.connection.link.post(Direction::Send, *span);
            self.held.pop_front();
        }
        self.connection.advance()
    }
}
