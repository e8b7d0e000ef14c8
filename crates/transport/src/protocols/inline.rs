//! The eager protocol for small host messages, which travel inside the cache lines of a shared ring.
//!
//! Messages of one length that are posted together are packed into a packet of up to five lines. Each message still has
//! its own bytes in the packet.

use std::collections::VecDeque;
use std::hint::black_box;

use super::ring::{self, Payload, Reader, Writer};
use crate::error::{Error, Result};
use crate::link::{Attempt, Direction, Duplex, Link, Progress, Route};
use crate::pair::Pair;
use crate::regions::{Regions, Span};
use crate::run::Run;

const PARCEL_LINES: usize = 5;
/// The largest message that this protocol carries, in bytes.
pub(crate) const LIMIT: usize = size_of::<Parcel>();
/// A packet's ring tag holds the message length below this bit, and the number of messages from this bit up.
const COUNT_SHIFT: u32 = 9;

type Parcel = [Payload; PARCEL_LINES];

/// A link that copies each message into a shared ring on the sender, and out of it on the receiver.
pub(crate) struct Inline {
    writer: Writer,
    reader: Reader,
    posted: Duplex<VecDeque<Run>>,
    parcels: Duplex<Parcel>,
    /// The unread part of the last received packet: its byte offset, the message length, and the number of messages.
    unread: (usize, usize, usize),
    route: Route,
}

/// Returns the bytes that a message occupies in a packet. Messages are aligned to 8 bytes.
#[inline(always)]
fn footprint(len: usize) -> usize {
    len.max(1).next_multiple_of(8)
}

#[inline(always)]
fn note(len: usize, count: usize) -> u16 {
    (count << COUNT_SHIFT | len) as u16
}

/// Returns the number of cache lines in a packet of `count` messages of `len` bytes.
#[inline(always)]
fn lines(len: usize, count: usize) -> usize {
    (footprint(len) * count).div_ceil(size_of::<Payload>())
}

impl Inline {
    pub(crate) fn connect(pair: &Pair, route: Route) -> Result<Self> {
        let rings = pair.share(ring::BYTES, None)?;
        let (writer, reader) = (Writer::new(rings.send), Reader::new(rings.receive));
        Ok(Self { writer, reader, posted: Duplex::default(), parcels: Duplex::default(), unread: (0, 0, 0), route })
    }

    /// Sends or receives up to one packet of a batch's messages, and returns the number of messages moved.
    #[inline(always)]
    fn step(&mut self, direction: Direction, Run { first, stride, count }: Run, regions: &Regions) -> Result<usize> {
        let (buffer, len) = (regions.ours.get(first.region)?, first.len);
        if direction == Direction::Send {
            let count = if count == 1 { 1 } else { count.min(LIMIT / footprint(len)) };
            let bytes = bytemuck::bytes_of_mut(&mut self.parcels.send);
            for index in 0..count {
                buffer.read(first.offset + index * stride, &mut bytes[index * footprint(len)..][..len])?;
            }
            let parcel = &self.parcels.send[..lines(len, count)];
            return Ok(if self.writer.push(note(len, count), parcel) { count } else { 0 });
        }
        if self.unread.2 == 0 && !self.fetch(len)? {
            return Ok(0);
        }
        let (start, sent, left) = self.unread;
        Error::match_lengths(sent, len)?;
        let (count, bytes) = (count.min(left), &bytemuck::bytes_of(&self.parcels.receive)[start..]);
        for index in 0..count {
            buffer.write(first.offset + index * stride, &bytes[index * footprint(len)..][..len])?;
        }
        self.unread = (start + count * footprint(len), len, left - count);
        Ok(count)
    }

    /// Sends or receives one message, and returns whether it was moved.
    #[inline(never)]
    fn step_alone(&mut self, direction: Direction, first: Span, regions: &Regions) -> Result<bool> {
        Ok(self.step(direction, Run::lone(first), regions)? == 1)
    }

    /// Sends or receives one message that fits in one cache line, and returns whether it was moved. No received packet
    /// may be partly unread. This fast path minimizes the work between the arrival of a line and the reply.
    #[inline(always)]
    fn step_in_one_line(&mut self, direction: Direction, span: Span, regions: &Regions) -> Result<bool> {
        let (buffer, alone) = (regions.ours.get(span.region)?, note(span.len, 1));
        if direction == Direction::Send {
            let mut payload = Payload::default();
            buffer.read(span.offset, &mut bytemuck::bytes_of_mut(&mut payload)[..span.len])?;
            return Ok(self.writer.push(alone, &[payload]));
        }
        match self.reader.linger() {
            Some(note) if note == alone => {
                buffer.write(span.offset, &bytemuck::bytes_of(&self.reader.take())[..span.len])?;
                Ok(true)
            }
            Some(_) => self.step_alone(direction, span, regions),
            None => Ok(false),
        }
    }

    /// Reads the next packet from the ring if all of its lines have arrived, and returns whether they had.
    #[inline(always)]
    fn fetch(&mut self, len: usize) -> Result<bool> {
        // Polling every line of the message lets their cache misses overlap.
        (1..lines(len, 1)).for_each(|ahead| _ = black_box(self.reader.peek(ahead)));
        let Some(note) = self.reader.peek(0).map(usize::from) else { return Ok(false) };
        let count = note >> COUNT_SHIFT;
        Error::match_lengths(note - (count << COUNT_SHIFT), len)?;
        if self.reader.peek(lines(len, count) - 1).is_none() {
            return Ok(false);
        }
        self.parcels.receive[..lines(len, count)].iter_mut().for_each(|payload| *payload = self.reader.take());
        self.unread = (0, len, count);
        Ok(true)
    }
}

impl Link for Inline {
    #[inline]
    fn post(&mut self, direction: Direction, span: Span) {
        Run::append(&mut self.posted[direction], span);
    }

    #[inline]
    fn post_run(&mut self, direction: Direction, run: Run) {
        self.posted[direction].push_back(run);
    }

    #[inline]
    fn advance(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        for direction in Direction::BOTH {
            while let Some(&run) = self.posted[direction].front()
                && let moved @ 1.. = self.step(direction, run, regions)?
            {
                progress.complete[direction] += moved as u64;
                if self.posted[direction][0].consume(moved) {
                    self.posted[direction].pop_front();
                }
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn attempt(&mut self, direction: Direction, first: Span, regions: &Regions) -> Result<Attempt> {
        let has_moved = if first.len <= size_of::<Payload>() && self.unread.2 == 0 {
            self.step_in_one_line(direction, first, regions)?
        } else {
            self.step_alone(direction, first, regions)?
        };
        Ok(if has_moved { Attempt::Done } else { Attempt::NotYet })
    }

    fn route(&self, _: Direction, len: usize, batch: usize) -> Route {
        let packing = if batch > 1 && 2 * footprint(len) <= LIMIT { ", several at a time" } else { "" };
        Route { mechanism: format!("{}{packing}", self.route.mechanism), ..self.route.clone() }
    }

    fn limits(&self) -> Vec<usize> {
        vec![size_of::<Payload>()]
    }
}
