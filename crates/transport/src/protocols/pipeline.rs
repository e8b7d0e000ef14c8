//! The two-copy protocol, which stages messages through a ring of host slots with several chunks in flight.
//!
//! The sender copies a chunk into a slot, a [`ChunkChannel`] gets it to the receiver, and the receiver copies it out.
//! Each rank uses a [`StagingCopier`] for its copies.

use std::collections::VecDeque;

use ferrybench_memory::Buffer;

use super::conveyor::{Chunk, Conveyor, Marks, Shape};
use super::copier::{Copier, Shortcut};
use crate::error::Result;
use crate::fault::FaultKind;
use crate::link::{Direction, Duplex, Link, Progress, Route};
use crate::pair::Pair;
use crate::regions::{Regions, Span};
use crate::settings::Settings;

/// A link that splits messages into chunks and stages them through the channel `C`.
pub(crate) struct Pipeline<C> {
    conveyor: C,
    lanes: Duplex<Lane>,
    legs: Legs,
    /// Whether the `slot-reuse` fault is injected, which releases a slot as soon as the copy out of it is enqueued.
    frees_early: bool,
}

/// How a pipeline copies messages into and out of its slots, and how it describes that to the user.
pub(crate) struct Legs {
    /// The GDRCopy path for small messages, if this rank has device buffers and uses GDRCopy.
    pub(crate) shortcut: Option<Shortcut>,
    /// Returns the route for a direction and a message size.
    pub(crate) route: Box<dyn Fn(Direction, usize) -> Route>,
}

impl Legs {
    /// Returns paths that do not use GDRCopy, and report the same route for every message.
    pub(crate) fn plain(route: Route) -> Self {
        Self { shortcut: None, route: Box::new(move |_, _| route.clone()) }
    }
}

/// The state of one direction. Chunks are numbered from 0, and each counter is the total that has passed one stage.
struct Lane {
    posted: VecDeque<Span>,
    /// The bytes of the first posted message that have been split into chunks.
    cut_bytes: usize,
    /// The most recent chunk in each slot.
    chunks: Vec<Chunk>,
    /// The number of chunks that have been assigned a slot.
    cut: u64,
    copier: Copier,
    /// The number of chunks that have been posted on the channel.
    conveyed: u64,
    /// The number of chunks that need no more work from this rank.
    finished: u64,
    /// The number of messages whose last chunk is finished.
    complete: u64,
}

impl<C: Conveyor> Pipeline<C> {
    pub(crate) fn new(pair: &Pair, settings: &Settings, conveyor: C, legs: Legs) -> Result<Self> {
        let lanes = Duplex::try_from_fn(|direction| {
            let haste = if direction == Direction::Send { FaultKind::NoStreamWait } else { FaultKind::EarlyCompletion };
            let copier = Copier::new(direction, pair, settings.plants(haste))?;
            let chunks = vec![Chunk::default(); conveyor.depth()];
            Ok(Lane {
                posted: VecDeque::new(),
                cut_bytes: 0,
                chunks,
                cut: 0,
                copier,
                conveyed: 0,
                finished: 0,
                complete: 0,
            })
        })?;
        Ok(Self { conveyor, lanes, legs, frees_early: settings.plants(FaultKind::SlotReuse) })
    }

    /// Starts copying one chunk into a free slot, and sends the slots that are filled. Returns whether anything
    /// advanced.
    fn step_out(&mut self, marks: Marks, regions: &Regions) -> Result<bool> {
        let lane = &mut self.lanes.send;
        let before = lane.steps();
        lane.finish(marks.handed_on);
        if let Some(chunk) = lane.cut(&self.conveyor, marks.freed) {
            let slot = self.conveyor.slots(Direction::Send).at(chunk.offset);
            lane.copier.copy(chunk, slot, regions, self.legs.shortcut.as_ref())?;
        }
        while lane.conveyed < lane.copier.finished() {
            self.conveyor.post(Direction::Send, lane.chunk(lane.conveyed));
            lane.conveyed += 1;
        }
        Ok(lane.steps() != before)
    }

    /// Posts receives for free slots, and starts copying out one chunk that has arrived. Returns whether anything
    /// advanced.
    fn step_in(&mut self, marks: Marks, regions: &Regions) -> Result<bool> {
        let lane = &mut self.lanes.receive;
        let before = lane.steps();
        while let Some(chunk) = lane.cut(&self.conveyor, lane.finished) {
            self.conveyor.post(Direction::Receive, chunk);
            lane.conveyed += 1;
        }
        if lane.copier.started < marks.arrived {
            let chunk = lane.chunk(lane.copier.started);
            let slot = self.conveyor.slots(Direction::Receive).at(chunk.offset);
            lane.copier.copy(chunk, slot, regions, self.legs.shortcut.as_ref())?;
        }
        lane.finish(lane.copier.finished());
        Ok(lane.steps() != before)
    }
}

impl<C: Conveyor> Link for Pipeline<C> {
    fn post(&mut self, direction: Direction, span: Span) {
        self.lanes[direction].posted.push_back(span);
    }

    fn advance(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        loop {
            let receive = &self.lanes.receive;
            let marks =
                self.conveyor.advance(if self.frees_early { receive.copier.started } else { receive.finished })?;
            if !(self.step_out(marks, regions)? | self.step_in(marks, regions)?) {
                let Duplex { send, receive } = &self.lanes;
                progress.complete = Duplex { send: send.complete, receive: receive.complete };
                progress.activity = send.steps() + receive.steps();
                return Ok(());
            }
        }
    }

    fn route(&self, direction: Direction, len: usize, _: usize) -> Route {
        (self.legs.route)(direction, len)
    }

    fn limits(&self) -> Vec<usize> {
        let Shape { chunk, depth } = self.conveyor.shape();
        let chunks = [1, 2, 3, depth, depth + 1].map(|count| count * chunk);
        let shortcuts = self.legs.shortcut.iter().flat_map(|shortcut| [shortcut.limits.send, shortcut.limits.receive]);
        chunks.into_iter().chain(shortcuts).chain(self.conveyor.limits()).collect()
    }

    fn register(&mut self, region: usize, buffer: Option<&Buffer>) -> Result<()> {
        self.legs.shortcut.as_mut().map_or(Ok(()), |shortcut| shortcut.register(region, buffer))
    }
}

impl Lane {
    fn chunk(&self, number: u64) -> Chunk {
        self.chunks[number as usize % self.chunks.len()]
    }

    /// Splits off the next chunk if there is room for it. The first `freed` chunks have released their slots.
    fn cut(&mut self, conveyor: &impl Conveyor, freed: u64) -> Option<Chunk> {
        let message = *self.posted.front().filter(|_| self.cut < freed + self.chunks.len() as u64)?;
        let (len, slot) =
            (conveyor.shape().chunk.min(message.len - self.cut_bytes), self.cut as usize % self.chunks.len());
        let offset = conveyor.place(
            slot,
            len,
            (freed < self.cut).then(|| [freed, self.cut - 1].map(|number| self.chunk(number))),
        )?;
        let span = Span { offset: message.offset + self.cut_bytes, len, ..message };
        self.cut_bytes += len;
        let last = self.cut_bytes == message.len;
        if last {
            self.posted.pop_front();
            self.cut_bytes = 0;
        }
        self.chunks[slot] = Chunk { span, slot, offset, message_len: message.len, last };
        self.cut += 1;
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
        self.copier.started + self.conveyed + self.finished
    }
}
