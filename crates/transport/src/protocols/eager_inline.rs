//! The eager protocol for small host messages, which travel inside the cache lines of a shared ring.
//!
//! Messages of one length that are posted together are packed into a packet of up to five lines. Each message still has
//! its own bytes in the packet.

use std::collections::VecDeque;
use std::hint::black_box;

use super::ring::{self, Payload, Reader, Writer};
use crate::error::{Error, Result};
use crate::link::{Direction, ImmediateOutcome, Link, PerDirection, Progress, Route};
use crate::pair_setup::PairSetup;
use crate::regions::{Regions, Span};
use crate::strided_batch::StridedBatch;

const PACKET_LINES: usize = 5;
/// The largest message that this protocol carries, in bytes.
pub(crate) const MAX_MESSAGE_BYTES: usize = size_of::<Packet>();
/// A packet's ring tag holds the message length below this bit, and the number of messages from this bit up.
const COUNT_SHIFT: u32 = 9;

type Packet = [Payload; PACKET_LINES];

/// A link that copies each message into a shared ring on the sender, and out of it on the receiver.
pub(crate) struct EagerInline {
    writer: Writer,
    reader: Reader,
    posted: PerDirection<VecDeque<StridedBatch>>,
    packets: PerDirection<Packet>,
    /// The unread part of the last received packet.
    unread: Unread,
    route: Route,
}

/// `count` messages of `len` bytes, which start `offset` bytes into a packet.
#[derive(Clone, Copy, Default)]
struct Unread {
    offset: usize,
    len: usize,
    count: usize,
}

/// Returns the bytes that a message occupies in a packet. Messages are aligned to 8 bytes.
#[inline(always)]
fn padded_len(len: usize) -> usize {
    len.max(1).next_multiple_of(8)
}

#[inline(always)]
fn tag(len: usize, count: usize) -> u16 {
    (count << COUNT_SHIFT | len) as u16
}

/// Returns the number of cache lines in a packet of `count` messages of `len` bytes.
#[inline(always)]
fn lines(len: usize, count: usize) -> usize {
    (padded_len(len) * count).div_ceil(size_of::<Payload>())
}

impl EagerInline {
    pub(crate) fn connect(pair: &PairSetup, route: Route) -> Result<Self> {
        let rings = pair.alloc_shared(ring::BYTES, None)?;
        let (writer, reader) = (Writer::new(rings.send), Reader::new(rings.receive));
        let (posted, packets, unread) = Default::default();
        Ok(Self { writer, reader, posted, packets, unread, route })
    }

    /// Sends or receives up to one packet of a batch's messages, and returns the number of messages moved.
    #[inline(always)]
    fn transfer_packet(&mut self, direction: Direction, batch: StridedBatch, regions: &Regions) -> Result<usize> {
        let StridedBatch { first, stride, count } = batch;
        let (buffer, len) = (regions.local.get(first.region)?, first.len);
        if direction == Direction::Send {
            let count = if count == 1 { 1 } else { count.min(MAX_MESSAGE_BYTES / padded_len(len)) };
            let bytes = bytemuck::bytes_of_mut(&mut self.packets.send);
            for index in 0..count {
                buffer.read(first.offset + index * stride, &mut bytes[index * padded_len(len)..][..len])?;
            }
            let packet = &self.packets.send[..lines(len, count)];
            return Ok(if self.writer.push(tag(len, count), packet) { count } else { 0 });
        }
        if self.unread.count == 0 && !self.receive_packet(len)? {
            return Ok(0);
        }
        let Unread { offset, len: sent, count: left } = self.unread;
        Error::check_lengths(sent, len)?;
        let (count, bytes) = (count.min(left), &bytemuck::bytes_of(&self.packets.receive)[offset..]);
        for index in 0..count {
            buffer.write(first.offset + index * stride, &bytes[index * padded_len(len)..][..len])?;
        }
        self.unread = Unread { offset: offset + count * padded_len(len), len, count: left - count };
        Ok(count)
    }

    /// Sends or receives one message, and returns whether it was moved.
    #[inline(never)]
    fn transfer_single(&mut self, direction: Direction, first: Span, regions: &Regions) -> Result<bool> {
        Ok(self.transfer_packet(direction, StridedBatch::single(first), regions)? == 1)
    }

    /// Sends or receives one message that fits in one cache line, and returns whether it was moved. No received packet
    /// may be partly unread. This fast path minimizes the work between the arrival of a line and the reply.
    #[inline(always)]
    fn transfer_single_line(&mut self, direction: Direction, span: Span, regions: &Regions) -> Result<bool> {
        let (buffer, single_tag) = (regions.local.get(span.region)?, tag(span.len, 1));
        if direction == Direction::Send {
            let mut payload = Payload::default();
            buffer.read(span.offset, &mut bytemuck::bytes_of_mut(&mut payload)[..span.len])?;
            return Ok(self.writer.push(single_tag, &[payload]));
        }
        match self.reader.poll_briefly() {
            Some(tag) if tag == single_tag => {
                buffer.write(span.offset, &bytemuck::bytes_of(&self.reader.take())[..span.len])?;
                Ok(true)
            }
            Some(_) => self.transfer_single(direction, span, regions),
            None => Ok(false),
        }
    }

    /// Reads the next packet from the ring if all of its lines have arrived, and returns whether they had.
    #[inline(always)]
    fn receive_packet(&mut self, len: usize) -> Result<bool> {
        // Polling every line of the message lets their cache misses overlap.
        (1..lines(len, 1)).for_each(|ahead| _ = black_box(self.reader.peek(ahead)));
        let Some(tag) = self.reader.peek(0).map(usize::from) else { return Ok(false) };
        let count = tag >> COUNT_SHIFT;
        Error::check_lengths(tag - (count << COUNT_SHIFT), len)?;
        if self.reader.peek(lines(len, count) - 1).is_none() {
            return Ok(false);
        }
        self.packets.receive[..lines(len, count)].iter_mut().for_each(|payload| *payload = self.reader.take());
        self.unread = Unread { offset: 0, len, count };
        Ok(true)
    }
}

impl Link for EagerInline {
    #[inline]
    fn post(&mut self, direction: Direction, span: Span) {
        StridedBatch::append(&mut self.posted[direction], span);
    }

    #[inline]
    fn post_batch(&mut self, direction: Direction, batch: StridedBatch) {
        self.posted[direction].push_back(batch);
    }

    #[inline]
    fn progress(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        for direction in Direction::BOTH {
            while let Some(&batch) = self.posted[direction].front()
                && let moved @ 1.. = self.transfer_packet(direction, batch, regions)?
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
    fn try_immediate(&mut self, direction: Direction, first: Span, regions: &Regions) -> Result<ImmediateOutcome> {
        let has_moved = if first.len <= size_of::<Payload>() && self.unread.count == 0 {
            self.transfer_single_line(direction, first, regions)?
        } else {
            self.transfer_single(direction, first, regions)?
        };
        Ok(if has_moved { ImmediateOutcome::Done } else { ImmediateOutcome::NotYet })
    }

    fn route(&self, _: Direction, len: usize, batch: usize) -> Route {
        let packing = if batch > 1 && 2 * padded_len(len) <= MAX_MESSAGE_BYTES { ", several at a time" } else { "" };
        Route { mechanism: format!("{}{packing}", self.route.mechanism), ..self.route.clone() }
    }

    fn protocol_thresholds(&self) -> Vec<usize> {
        vec![size_of::<Payload>()]
    }
}
