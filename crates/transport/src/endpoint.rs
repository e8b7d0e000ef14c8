//! The pt2pt interface that the benchmarks use: one rank's connections to its peers.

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
/// The n-th send to a peer matches that peer's n-th receive, which must have the same length. If outstanding receives
/// overlap, the shared bytes may end up with any mixture of their messages.
pub struct Endpoint<'a> {
    group: &'a Group,
    gpu: Option<Gpu>,
    memory: MemoryKind,
    /// Sorted by rank. All ranks run their pairwise collective steps in this order, which prevents deadlock.
    peers: Vec<Peer>,
    regions: Table,
    account: Account,
    fault: Option<Fault>,
    /// Whether the links are an external library, such as MPI.
    is_a_library: bool,
}

/// The connection to one peer, and the messages that have been posted for it.
struct Peer {
    connection: Connection,
    /// The number of sends and receives posted so far, including deferred sends.
    posted: Duplex<u64>,
    /// Sends that the link has not been given yet: one that waits for a CUDA event, and all that were posted after it.
    held: VecDeque<(Span, Option<Event>)>,
}

/// The handle of a buffer that is registered with an [`Endpoint`].
#[derive(Debug)]
pub struct Region(usize);

/// The handle of a posted send or receive. When it is complete, so are all earlier requests with the same peer and
/// direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// The index into the endpoint's peers, which is not the peer's rank.
    peer: usize,
    direction: Direction,
    /// The position among the messages of this peer and direction, counting from 1.
    number: u64,
}

impl Region {
    /// Returns the span of `len` bytes that starts `offset` bytes into the buffer.
    pub fn span(&self, offset: usize, len: usize) -> Span {
        Span { region: self.0, offset, len }
    }
}

impl<'a> Endpoint<'a> {
    /// Connects to `peers` for buffers of one memory kind. `gpu` is the GPU that holds them. Collective with each peer.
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

    /// Registers a buffer for use in messages. Collective: each peer must register one of its own at the same point.
    pub fn register(&mut self, buffer: &Buffer) -> Result<Region> {
        self.require_quiet()?;
        if buffer.kind() != self.memory {
            return Err(Error::Misuse(format!("connected for {} memory, but given {}", self.memory, buffer.kind())));
        }
        // No transport waits for the default stream, where an application's `cudaMemcpy` may still be running after it
        // has returned. `SYNC_MEMOPS` makes such copies synchronous.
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

    /// Deregisters a buffer, which may then be freed. Collective: each peer must deregister one at the same point.
    pub fn deregister(&mut self, region: Region) -> Result<()> {
        self.require_quiet()?;
        self.pause()?;
        self.peers.iter_mut().try_for_each(|peer| peer.connection.deregister(self.group, region.0))?;
        self.regions.set(region.0, None);
        Ok(())
    }

    /// Posts a send or a receive for each span, and returns the request of the last one.
    ///
    /// When a send is complete, its source may be overwritten. The transport owns a destination from the moment its
    /// receive is posted. When the receive is complete, the CPU or any kernel launched afterwards reads the whole
    /// message.
    #[inline(always)]
    pub fn post(&mut self, peer: usize, direction: Direction, spans: &[Span]) -> Result<Request> {
        self.post_as(peer, direction, spans, spans.len() > 1)
    }

    #[inline(always)]
    fn post_as(&mut self, peer: usize, direction: Direction, spans: &[Span], is_window: bool) -> Result<Request> {
        let (index, is_for_library) = (self.index(peer)?, self.is_a_library && is_window);
        let run = if is_for_library { None } else { Run::of(spans) };
        if !is_for_library {
            // The last message of a strided batch ends highest, so checking its bounds covers all of them.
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

    /// Posts a send whose source is not read until the CUDA `event` has completed. Later sends queue behind it.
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

    /// Starts all posted messages as one batch, and makes progress on every link without blocking. Returns whether any
    /// data moved.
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

    /// Returns whether a request was complete at the last call to [`progress`](Self::progress).
    #[inline]
    pub fn is_complete(&self, request: Request) -> bool {
        self.peers[request.peer].connection.progress.complete[request.direction] >= request.number
    }

    /// Waits until a request is complete. Fails if a rank exits or nothing moves within the timeout.
    #[inline]
    pub fn wait(&mut self, request: Request) -> Result<()> {
        self.wait_either(request, request)
    }

    /// Waits until at least one of two requests is complete, and fails as [`wait`](Self::wait) does.
    #[inline]
    pub fn wait_either(&mut self, first: Request, second: Request) -> Result<()> {
        self.wait_either_with(first, second, || ())
    }

    /// Waits until at least one of two requests is complete, and calls `on_progress` whenever data has moved.
    #[inline(always)]
    pub fn wait_either_with(&mut self, first: Request, second: Request, on_progress: impl Fn()) -> Result<()> {
        // An external library blocks in its own wait call, unless another peer or a deferred send needs polling.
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

    /// Sends or receives `spans` and blocks until they are complete, like [`post`](Self::post) followed by
    /// [`wait`](Self::wait).
    ///
    /// If nothing else is outstanding and the link can move a single message immediately, that message bypasses the
    /// queues, which would cost as much time as the transfer itself.
    #[inline(always)]
    pub fn transfer(&mut self, peer: usize, direction: Direction, spans: &[Span]) -> Result<()> {
        self.transfer_as(peer, direction, spans, spans.len() > 1)
    }

    /// Transfers like [`transfer`](Self::transfer), but lets the caller say whether the messages are a window. An
    /// external library gets the nonblocking calls of a window even if the window has one message.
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

    /// Runs one whole iteration inside an external library's link. Does nothing and returns `None` unless the endpoint
    /// has exactly one peer, an external link and no outstanding messages.
    ///
    /// `spans` holds this rank's sources and then its destinations. The initiator gets the time of the library's calls
    /// alone, because the overhead of this interface would add up to 10% to the latency of small host messages.
    #[inline(always)]
    pub fn volley(&mut self, volley: Volley, leads: bool, spans: [&[Span]; 2]) -> Result<Option<Duration>> {
        match &mut self.peers[..] {
            [only] if self.is_a_library && only.is_quiet() => only.connection.volley(volley, leads, spans),
            _ => Ok(None),
        }
    }

    /// Stops the persistent kernels until the next message. A running kernel blocks frees of GPU memory and delays
    /// other processes on the same GPU.
    pub fn pause(&mut self) -> Result<()> {
        self.peers.iter_mut().try_for_each(|peer| peer.connection.link.pause())
    }

    /// Returns the path that `batch` messages of `len` bytes take when both ranks post them together.
    pub fn route(&self, peer: usize, direction: Direction, len: usize, batch: usize) -> Result<Route> {
        Ok(self.peers[self.index(peer)?].connection.link.route(direction, len, batch))
    }

    /// Returns the message sizes above which the link to `peer` switches protocol. The peer may know of other
    /// thresholds.
    pub fn limits(&self, peer: usize) -> Result<Vec<usize>> {
        Ok(self.peers[self.index(peer)?].connection.link.limits())
    }

    /// Returns the description of the selected path, for the table's header and the record.
    pub fn account(&self) -> &Account {
        &self.account
    }

    /// Returns the injected fault if it is of this kind.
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

    /// Fails if any message is outstanding. A rank makes no progress during a collective step, so a peer that is
    /// waiting for one of its messages would deadlock.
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

    /// Releases the deferred sends whose events have completed, and makes progress. Returns whether any data moved.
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
