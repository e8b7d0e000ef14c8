//! Two copies through a ring of host slots, with several chunks under way at once.
//!
//! The sender copies a chunk into a slot, a [`Conveyor`] takes it to the receiver, and the receiver
//! copies it out. Each does so with a [`Copier`].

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

pub(crate) struct Pipeline<C> {
    conveyor: C,
    lanes: Duplex<Lane>,
    legs: Legs,
    /// Whether a bug is planted: a slot is given back as soon as the copy out of it is queued.
    frees_early: bool,
}

/// How messages get into the slots and out of them.
pub(crate) struct Legs {
    /// For short messages, on a rank with device buffers.
    pub(crate) shortcut: Option<Shortcut>,
    /// By direction and length.
    pub(crate) route: Box<dyn Fn(Direction, usize) -> Route>,
}

impl Legs {
    /// The same way for every message.
    pub(crate) fn plain(route: Route) -> Self {
        Self { shortcut: None, route: Box::new(move |_, _| route.clone()) }
    }
}

/// One direction. Chunks are numbered from 0, and each count trails the one before it.
struct Lane {
    posted: VecDeque<Span>,
    /// How much of the first posted message has been cut into chunks.
    cut_bytes: usize,
    /// The latest chunk of each slot.
    chunks: Vec<Chunk>,
    cut: u64,
    copier: Copier,
    /// The chunks that the conveyor has been told of.
    conveyed: u64,
    /// The chunks that need nothing more from this rank.
    finished: u64,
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

    /// Copies a chunk into a free slot, and sends the filled ones on. Says whether anything moved.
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

    /// Asks for chunks, and copies one out that has arrived. Says whether anything moved.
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

    /// Cuts the next chunk if it has a slot, given that the first `freed` chunks have left theirs.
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

    fn finish(&mut self, chunks: u64) {
        while self.finished < chunks {
            self.complete += u64::from(self.chunk(self.finished).last);
            self.finished += 1;
        }
    }

    fn steps(&self) -> u64 {
        self.copier.started + self.conveyed + self.finished
    }
}
