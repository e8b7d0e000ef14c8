//! The two-copy protocol, which stages messages through host memory with several chunks in flight. The staging memory
//! is a ring of slots, each of which holds one chunk.
//!
//! The sender copies a chunk into a slot, a [`ChunkChannel`] gets it to the receiver, and the receiver copies it out.
//! Each rank uses a [`StagingCopier`] for its copies.

use std::collections::VecDeque;

use ferrybench_memory::Buffer;

use super::chunk_channel::{Chunk, ChunkChannel, ChunkCounters, RingGeometry};
use super::staging_copier::{GdrcopyPath, StagingCopier};
use crate::error::Result;
use crate::fault::FaultKind;
use crate::link::{Direction, Link, PerDirection, Progress, Route, RouteBySize};
use crate::pair_setup::PairSetup;
use crate::regions::{Regions, Span};

/// A link that splits messages into chunks and stages them through the channel `C`.
pub(crate) struct Pipeline<C> {
    channel: C,
    states: PerDirection<DirectionState>,
    paths: StagingOptions,
    /// Whether the `slot-reuse` fault is injected, which releases a slot as soon as the copy out of it is enqueued.
    frees_early: bool,
}

/// How a pipeline copies messages into and out of its slots, and how it describes that to the user.
pub(crate) struct StagingOptions {
    /// The GDRCopy mappings and thresholds for small messages, if this rank has device buffers and uses GDRCopy.
    pub(crate) gdrcopy: Option<GdrcopyPath>,
    pub(crate) route: RouteBySize,
}

impl StagingOptions {
    /// Returns paths that do not use GDRCopy, and report the same route for every message.
    pub(crate) fn without_gdrcopy(route: Route) -> Self {
        Self { gdrcopy: None, route: Box::new(move |_, _| route.clone()) }
    }
}

/// The state of one direction. Chunks are numbered from 0, and each counter is the total that has passed one stage.
struct DirectionState {
    posted: VecDeque<Span>,
    /// The bytes of the first posted message that have been split into chunks.
    chunked_bytes: usize,
    /// The most recent chunk in each slot.
    chunks: Vec<Chunk>,
    /// The number of chunks that have been assigned a slot.
    next_chunk: u64,
    copier: StagingCopier,
    /// The number of chunks that have been posted on the channel.
    posted_chunks: u64,
    /// The number of chunks that need no more work from this rank.
    finished: u64,
    /// The number of messages whose last chunk is finished.
    complete: u64,
}

impl<C: ChunkChannel> Pipeline<C> {
    pub(crate) fn new(pair: &PairSetup, channel: C, paths: StagingOptions) -> Result<Self> {
        let states = PerDirection::try_from_fn(|direction| {
            Ok(DirectionState {
                posted: VecDeque::new(),
                chunked_bytes: 0,
                chunks: vec![Chunk::default(); channel.depth()],
                next_chunk: 0,
                copier: StagingCopier::new(direction, pair)?,
                posted_chunks: 0,
                finished: 0,
                complete: 0,
            })
        })?;
        Ok(Self { channel, states, paths, frees_early: pair.settings.injects(FaultKind::SlotReuse) })
    }

    /// Starts copying one chunk into a free slot, and sends the slots that are filled. Returns whether anything
    /// advanced.
    fn progress_send(&mut self, counters: ChunkCounters, regions: &Regions) -> Result<bool> {
        let state = &mut self.states.send;
        let before = state.steps();
        state.finish(counters.sent);
        if let Some(chunk) = state.next_chunk(&self.channel, counters.freed) {
            let slot = self.channel.slots(Direction::Send).at(chunk.offset);
            state.copier.copy(chunk, slot, regions, self.paths.gdrcopy.as_ref())?;
        }
        while state.posted_chunks < state.copier.finished() {
            self.channel.post(Direction::Send, state.chunk(state.posted_chunks));
            state.posted_chunks += 1;
        }
        Ok(state.steps() != before)
    }

    /// Posts receives for free slots, and starts copying out one chunk that has arrived. Returns whether anything
    /// advanced.
    fn progress_receive(&mut self, counters: ChunkCounters, regions: &Regions) -> Result<bool> {
        let state = &mut self.states.receive;
        let before = state.steps();
        while let Some(chunk) = state.next_chunk(&self.channel, state.finished) {
            self.channel.post(Direction::Receive, chunk);
            state.posted_chunks += 1;
        }
        if state.copier.started < counters.arrived {
            let chunk = state.chunk(state.copier.started);
            let slot = self.channel.slots(Direction::Receive).at(chunk.offset);
            state.copier.copy(chunk, slot, regions, self.paths.gdrcopy.as_ref())?;
        }
        state.finish(state.copier.finished());
        Ok(state.steps() != before)
    }
}

impl<C: ChunkChannel> Link for Pipeline<C> {
    fn post(&mut self, direction: Direction, span: Span) {
        self.states[direction].posted.push_back(span);
    }

    fn progress(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        loop {
            let receive = &self.states.receive;
            let counters =
                self.channel.progress(if self.frees_early { receive.copier.started } else { receive.finished })?;
            if !(self.progress_send(counters, regions)? | self.progress_receive(counters, regions)?) {
                let PerDirection { send, receive } = &self.states;
                progress.complete = PerDirection { send: send.complete, receive: receive.complete };
                progress.activity = send.steps() + receive.steps();
                return Ok(());
            }
        }
    }

    fn route(&self, direction: Direction, len: usize, _: usize) -> Route {
        (self.paths.route)(direction, len)
    }

    fn protocol_thresholds(&self) -> Vec<usize> {
        let RingGeometry { chunk, depth } = self.channel.geometry();
        let chunks = [1, 2, 3, depth, depth + 1].map(|count| count * chunk);
        let gdrcopy_thresholds =
            self.paths.gdrcopy.iter().flat_map(|gdrcopy| [gdrcopy.thresholds.send, gdrcopy.thresholds.receive]);
        chunks.into_iter().chain(gdrcopy_thresholds).chain(self.channel.protocol_thresholds()).collect()
    }

    fn register(&mut self, region: usize, buffer: Option<&Buffer>) -> Result<()> {
        self.paths.gdrcopy.as_mut().map_or(Ok(()), |gdrcopy| gdrcopy.register(region, buffer))
    }
}

impl DirectionState {
    fn chunk(&self, number: u64) -> Chunk {
        self.chunks[number as usize % self.chunks.len()]
    }

    /// Splits off the next chunk if there is room for it. The first `freed` chunks have released their slots.
    fn next_chunk(&mut self, channel: &impl ChunkChannel, freed: u64) -> Option<Chunk> {
        let message = *self.posted.front().filter(|_| self.next_chunk < freed + self.chunks.len() as u64)?;
        let len = channel.geometry().chunk.min(message.len - self.chunked_bytes);
        let slot = self.next_chunk as usize % self.chunks.len();
        let ends = (freed < self.next_chunk).then(|| [freed, self.next_chunk - 1].map(|number| self.chunk(number)));
        let offset = channel.find_room(slot, len, ends)?;
        let span = Span { offset: message.offset + self.chunked_bytes, len, ..message };
        self.chunked_bytes += len;
        let last = self.chunked_bytes == message.len;
        if last {
            self.posted.pop_front();
            self.chunked_bytes = 0;
        }
        self.chunks[slot] = Chunk { span, slot, offset, message_len: message.len, last };
        self.next_chunk += 1;
        Some(self.chunks[slot])
    }

    /// Marks the first `chunks` chunks as finished, and counts the messages that this completes.
    fn finish(&mut self, chunks: u64) {
        while self.finished < chunks {
            self.complete += u64::from(self.chunk(self.finished).last);
            self.finished += 1;
        }
    }

    /// Returns a number that increases whenever a chunk passes a stage.
    fn steps(&self) -> u64 {
        self.copier.started + self.posted_chunks + self.finished
    }
}
