//! The single-copy protocol, in which a GPU copies directly from the sender's buffer into the receiver's.
//!
//! In each direction, one rank is the initiator. It maps the peer's buffers, reads the peer's posted messages from a
//! shared ring, and passes matching sends and receives to a [`CopyBackend`]. The backend advances a shared counter when
//! the copies are done, which completes the messages on both ranks.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferrybench_memory::{Buffer, CopyBatch, HostCounter, MemoryKind};

use super::ring::{self, Payload, Reader, Writer};
use crate::error::Result;
use crate::fault::FaultKind;
use crate::link::{Direction, Link, PerDirection, Progress, Route};
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::regions::{Regions, Span};
use crate::strided_batch::StridedBatch;
use crate::transport_info::TransportInfo;

/// The approximate cap on the bytes in one call to a backend. A backend reports messages only when the whole call is
/// done, so a larger call could look like a hang and hit the timeout.
const MAX_BYTES_PER_START: usize = 2 << 30;

/// Performs copies in order, and keeps the number of completed messages in a counter that both ranks read.
pub(crate) trait CopyBackend: Sized {
    /// The transport that is reported to the user for messages that this backend copies.
    const TRANSPORT: TransportInfo;

    /// The message sizes above which the backend copies differently.
    const THRESHOLDS: &[usize] = &[];

    /// A few words for the user on how the backend copies.
    const MECHANISM: &str;

    /// Creates a backend that reports to the given counter. `other` is this rank's backend for the opposite direction,
    /// if it has already created one.
    fn new(pair: &PairSetup, completed: HostCounter, other: Option<&Self>) -> Result<Self>;

    /// Starts as many of the copies as the backend can accept now, and returns their number.
    fn start(&mut self, copies: &CopyBatch) -> Result<usize>;

    /// Keeps the started copies going. The link calls this on every poll.
    fn progress(&mut self) -> Result<()> {
        Ok(())
    }

    /// Stops the backend's persistent kernel, if it has one, so that other processes can use the GPU.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Passes the first messages of `copies` to a backend, up to about [`MAX_BYTES_PER_START`]. Returns how many it has
/// started, and whether it might accept more now.
#[inline]
pub(super) fn start_copies(backend: &mut impl CopyBackend, mut copies: CopyBatch) -> Result<(usize, bool)> {
    copies.count = capped_count(copies.len, copies.count);
    backend.start(&copies).map(|started| (started, started == copies.count))
}

/// Returns how many of `count` messages of `len` bytes may be started at once.
#[inline]
pub(super) fn capped_count(len: usize, count: usize) -> usize {
    if len.saturating_mul(count) > MAX_BYTES_PER_START { MAX_BYTES_PER_START.div_ceil(len) } else { count }
}

/// A link that moves each message with one copy by the backend `E`.
pub(crate) struct DirectCopy<E> {
    states: PerDirection<DirectionState<E>>,
    route: Route,
}

struct DirectionState<E> {
    posted: VecDeque<StridedBatch>,
    role: Role<E>,
    initiator: usize,
    /// The number of completed messages, in memory that both ranks share.
    completed: HostCounter,
}

enum Role<E> {
    /// This rank only publishes its posted messages in the ring, and the peer copies them.
    Passive(Writer),
    /// This rank issues the copies.
    Active(Initiator<E>),
}

struct Initiator<E> {
    backend: E,
    ring: Reader,
    /// The peer's oldest posted messages that have been read from the ring and not yet started.
    peer_batch: Option<StridedBatch>,
    /// The shared counter, if the `early-completion` fault is injected. It is then advanced as soon as copies start.
    early_completion_counter: Option<HostCounter>,
}

impl<E: CopyBackend> DirectCopy<E> {
    pub(crate) fn connect(pair: &PairSetup) -> Result<Self> {
        Self::connect_with_initiator(pair, PerDirection::try_from_fn(|direction| Ok(pair.initiator(direction)))?)
    }

    /// Connects with the given rank as the initiator of each direction.
    pub(crate) fn connect_with_initiator(pair: &PairSetup, initiators: PerDirection<usize>) -> Result<Self> {
        let (rings, counters) = (pair.alloc_shared(ring::BYTES, None)?, pair.alloc_shared(8, pair.copying_gpu())?);
        let state = |direction, other: Option<&E>| -> Result<_> {
            let (ring, completed) = (rings[direction].clone(), counters[direction].counter(0));
            let role = if initiators[direction] == pair.peer {
                Role::Passive(Writer::new(ring))
            } else {
                Role::Active(Initiator::new(pair, ring, completed.clone(), other)?)
            };
            Ok(DirectionState { posted: VecDeque::new(), role, initiator: initiators[direction], completed })
        };
        let send = state(Direction::Send, None)?;
        let states = PerDirection { receive: state(Direction::Receive, send.backend())?, send };
        let route =
            Route { is_local: pair.gpu_layout() == GpuLayout::Shared, ..E::TRANSPORT.route(pair, E::MECHANISM) };
        Ok(Self { states, route })
    }

    fn states_mut(&mut self) -> [&mut DirectionState<E>; 2] {
        [&mut self.states.send, &mut self.states.receive]
    }
}

impl<E> DirectionState<E> {
    fn backend(&self) -> Option<&E> {
        if let Role::Active(initiator) = &self.role { Some(&initiator.backend) } else { None }
    }
}

impl<E: CopyBackend> Link for DirectCopy<E> {
    #[inline]
    fn post(&mut self, direction: Direction, span: Span) {
        StridedBatch::append(&mut self.states[direction].posted, span);
    }

    #[inline]
    fn post_batch(&mut self, direction: Direction, batch: StridedBatch) {
        self.states[direction].posted.push_back(batch);
    }

    fn progress(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        // Publish posted messages first, so that the peer can start its copies while this rank does its own.
        for DirectionState { posted, role, .. } in self.states_mut() {
            while let (Role::Passive(ring), Some(batch)) = (&mut *role, posted.front())
                && ring.push(0, &[batch.encode()])
            {
                posted.pop_front();
            }
        }
        for direction in Direction::BOTH {
            let DirectionState { posted, role, completed, .. } = &mut self.states[direction];
            if let Role::Active(initiator) = role {
                initiator.start_matched(direction, posted, regions)?;
            }
            progress.complete[direction] = completed.load(Acquire);
        }
        Ok(())
    }

    fn route(&self, direction: Direction, _: usize, _: usize) -> Route {
        Route { initiator: Some(self.states[direction].initiator), ..self.route.clone() }
    }

    fn protocol_thresholds(&self) -> Vec<usize> {
        E::THRESHOLDS.into()
    }

    fn maps_peer(&self) -> bool {
        self.states.send.backend().or(self.states.receive.backend()).is_some()
    }

    fn pause(&mut self) -> Result<()> {
        self.states_mut().into_iter().try_for_each(|state| match &mut state.role {
            Role::Active(initiator) => initiator.backend.pause(),
            Role::Passive(_) => Ok(()),
        })
    }
}

impl<E: CopyBackend> Initiator<E> {
    fn new(pair: &PairSetup, ring: Buffer, mut completed: HostCounter, other: Option<&E>) -> Result<Self> {
        let mut early_completion_counter = None;
        if pair.settings.injects(FaultKind::EarlyCompletion) {
            early_completion_counter = Some(completed);
            completed = Buffer::new(MemoryKind::Pinned, 8, pair.copying_gpu())?.counter(0);
        }
        let backend = E::new(pair, completed, other)?;
        Ok(Self { backend, ring: Reader::new(ring), peer_batch: None, early_completion_counter })
    }

    /// Matches this rank's posted messages with the peer's, and starts their copies.
    #[inline]
    fn start_matched(
        &mut self,
        direction: Direction,
        posted: &mut VecDeque<StridedBatch>,
        regions: &Regions,
    ) -> Result<()> {
        loop {
            // Reading the ring before this rank has posted its own side keeps that cache miss out of the timed path.
            self.peer_batch =
                self.peer_batch.or_else(|| self.ring.peek(0).map(|_| StridedBatch::decode(self.ring.take())));
            let (Some(ours), Some(theirs)) = (posted.front_mut(), &mut self.peer_batch) else { break };
            let copies = ours.matched_with(theirs, direction, regions)?;
            let (started, accepts_more) = start_copies(&mut self.backend, copies)?;
            if let Some(counter) = &self.early_completion_counter {
                counter.fetch_add(started as u64, Release);
            }
            if theirs.consume(started) {
                self.peer_batch = None;
            }
            if ours.consume(started) {
                posted.pop_front();
            }
            if !accepts_more {
                break;
            }
        }
        self.backend.progress()
    }
}

impl StridedBatch {
    pub(super) fn encode(&self) -> Payload {
        [self.first.region, self.first.offset, self.first.len, self.stride, self.count, 0, 0].map(|field| field as u64)
    }

    pub(super) fn decode(payload: Payload) -> Self {
        let [region, offset, len, stride, count, ..] = payload.map(|field| field as usize);
        Self { first: Span { region, offset, len }, stride, count }
    }
}
