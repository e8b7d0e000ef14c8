//! How a pipeline's filled slots reach the receiver: by being the same memory, or over any host link.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferrybench_memory::{Buffer, MemoryKind};

use crate::connection::Connection;
use crate::error::{Error, Result};
use crate::link::{Direction, Duplex, Link};
use crate::pair::Pair;
use crate::regions::Span;

/// Carries chunks in order, from a ring of slots on the sender to one on the receiver.
pub(crate) trait Conveyor {
    fn shape(&self) -> Shape;

    /// The most chunks that may be under way in one direction.
    fn depth(&self) -> usize;

    /// Where in the slots' memory a chunk of `len` bytes goes, if there is room beside the chunks that are
    /// under way, of which `ends` are the oldest and the newest.
    fn place(&self, slot: usize, len: usize, ends: Option<[Chunk; 2]>) -> Option<usize>;

    fn slots(&self, direction: Direction) -> &Buffer;

    /// The lengths above which it carries a chunk differently.
    fn limits(&self) -> Vec<usize> {
        Vec::new()
    }

    /// Sends the next chunk, whose slot is filled, or asks for the next, whose slot is free.
    fn post(&mut self, direction: Direction, chunk: Chunk);

    /// Moves chunks on. The first `drained` that arrived have been copied out of their slots.
    fn advance(&mut self, drained: u64) -> Result<Marks>;
}

/// The ring of one direction.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) chunk: usize,
    pub(crate) depth: usize,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Chunk {
    /// Its place in the caller's buffer.
    pub(crate) span: Span,
    /// Its number modulo the depth, and where it lies in the slots' memory.
    pub(crate) slot: usize,
    pub(crate) offset: usize,
    pub(crate) message_len: usize,
    /// Whether it ends its message.
    pub(crate) last: bool,
}

/// Counts of chunks.
#[derive(Clone, Copy, Default)]
pub(crate) struct Marks {
    /// Sent, and sure to arrive with no more help from this rank.
    pub(crate) handed_on: u64,
    /// Handed on, and their slots may be filled again.
    pub(crate) freed: u64,
    /// Asked for, and in their slots.
    pub(crate) arrived: u64,
}

impl Shape {
    fn offset(self, slot: usize) -> usize {
        slot * footprint(self.chunk)
    }

    pub(crate) fn bytes(self) -> usize {
        self.offset(self.depth)
    }
}

fn footprint(len: usize) -> usize {
    len.max(1).next_multiple_of(256)
}

/// Both ranks map the same slots, so carrying a chunk is only telling the other.
pub(crate) struct SharedSlots {
    shape: Shape,
    slots: Duplex<Buffer>,
    /// A stamp for each slot, which the sender writes, and after them the receiver's drained count.
    flags: Duplex<Buffer>,
    /// The message length of each chunk that has been asked for and has not arrived.
    awaited: VecDeque<usize>,
    marks: Marks,
    drained: u64,
}

/// Keeps the flags on cache lines that no prefetcher pairs.
const FLAG_WORDS: usize = 16;
/// A stamp holds the low bits of the chunk's count, above the length of its message.
const COUNT_SHIFT: u32 = 44;

impl SharedSlots {
    pub(crate) fn connect(pair: &Pair, shape: Shape) -> Result<Self> {
        let (slots, flags) =
            (pair.share(shape.bytes(), pair.gpu)?, pair.share((shape.depth + 1) * FLAG_WORDS * 8, None)?);
        Ok(Self { shape, slots, flags, awaited: VecDeque::new(), marks: Marks::default(), drained: 0 })
    }
}

impl Conveyor for SharedSlots {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn depth(&self) -> usize {
        self.shape.depth
    }

    fn place(&self, slot: usize, _: usize, _: Option<[Chunk; 2]>) -> Option<usize> {
        Some(self.shape.offset(slot))
    }

    fn slots(&self, direction: Direction) -> &Buffer {
        &self.slots[direction]
    }

    fn post(&mut self, direction: Direction, chunk: Chunk) {
        match direction {
            Direction::Receive => self.awaited.push_back(chunk.message_len),
            Direction::Send => {
                self.marks.handed_on += 1;
                let stamp = self.marks.handed_on << COUNT_SHIFT | chunk.message_len as u64;
                self.flags.send.words()[chunk.slot * FLAG_WORDS].store(stamp, Release);
            }
        }
    }

    fn advance(&mut self, drained: u64) -> Result<Marks> {
        let (depth, incoming) = (self.shape.depth, self.flags.receive.words());
        if drained != self.drained {
            self.drained = drained;
            incoming[depth * FLAG_WORDS].store(drained, Release);
        }
        // The receiver keeps writing this line, so a look at it costs a miss: look only when short of slots.
        if self.marks.handed_on - self.marks.freed >= depth as u64 / 2 {
            self.marks.freed = self.flags.send.words()[depth * FLAG_WORDS].load(Acquire);
        }
        while let Some(&expected) = self.awaited.front() {
            let stamp = incoming[self.marks.arrived as usize % depth * FLAG_WORDS].load(Acquire);
            let len = stamp ^ (self.marks.arrived + 1) << COUNT_SHIFT;
            if len >> COUNT_SHIFT != 0 {
                break;
            }
            Error::match_lengths(len as usize, expected)?;
            self.awaited.pop_front();
            self.marks.arrived += 1;
        }
        Ok(self.marks)
    }
}

/// Each rank has slots of its own, and each chunk is a message on a link between host buffers.
///
/// Chunks lie packed, so that a whole window of short ones is under way during one round trip.
pub(crate) struct OverLink {
    shape: Shape,
    slots: Duplex<Buffer>,
    connection: Connection,
}

const PACKED_DEPTH: usize = 256;

impl OverLink {
    pub(crate) fn connect(pair: &Pair, shape: Shape, link: Box<dyn Link>) -> Result<Self> {
        let mut connection = Connection::new(link, pair.peer);
        let slots = Duplex::try_from_fn(|direction| {
            let slots = Buffer::new(MemoryKind::Pinned, shape.bytes(), pair.gpu)?;
            connection.register(pair.group, None, direction as usize, &slots)?;
            Ok(slots)
        })?;
        Ok(Self { shape, slots, connection })
    }
}

impl Conveyor for OverLink {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn depth(&self) -> usize {
        PACKED_DEPTH
    }

    fn place(&self, _: usize, len: usize, ends: Option<[Chunk; 2]>) -> Option<usize> {
        let Some([oldest, newest]) = ends else { return Some(0) };
        let (next, size) = (newest.offset + footprint(newest.span.len), footprint(len));
        if next <= oldest.offset {
            return (next + size <= oldest.offset).then_some(next);
        }
        (next + size <= self.shape.bytes()).then_some(next).or((size <= oldest.offset).then_some(0))
    }

    fn slots(&self, direction: Direction) -> &Buffer {
        &self.slots[direction]
    }

    fn limits(&self) -> Vec<usize> {
        self.connection.link.limits()
    }

    fn post(&mut self, direction: Direction, chunk: Chunk) {
        let span = Span { region: direction as usize, offset: chunk.offset, len: chunk.span.len };
        self.connection.link.post(direction, span);
    }

    fn advance(&mut self, _drained: u64) -> Result<Marks> {
        self.connection.advance()?;
        let Duplex { send, receive } = self.connection.progress.complete;
        Ok(Marks { handed_on: send, freed: send, arrived: receive })
    }
}
