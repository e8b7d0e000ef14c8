//! A link that wraps another, and corrupts delivered messages just before it reports their receives complete.
//!
//! The wrapper does not know the validation pattern. It builds all wrong data from bytes that it has seen in buffers.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use ferrybench_memory::{Buffer, LateWrite};

use super::{Fault, FaultKind};
use crate::error::Result;
use crate::link::{Direction, Link, Progress, Route};
use crate::regions::{Regions, Span};

/// The most bytes of a message that a fault shifts, swaps, replaces or delays.
const CHUNK: usize = 4096;
/// The smallest message that is shifted, swapped, replaced or used as a replacement. In a smaller one, validation could
/// not tell two chunks apart.
const SHORTEST_MIXED: usize = 32;
/// The distance in bytes by which the `shift` fault moves data.
const SHIFT: usize = 3;
const LATENESS: Duration = Duration::from_millis(20);

pub(super) struct Faulty {
    link: Box<dyn Link>,
    fault: Fault,
    /// The messages that have been posted but not yet passed to the inner link.
    window: Vec<(Direction, Span)>,
    outstanding: VecDeque<Receive>,
    /// The number of receives passed to the inner link so far.
    receives: usize,
    /// The number of those receives that passed the fault's size and message filters.
    candidates: usize,
    /// The first bytes of the last message received in this window.
    neighbour: Vec<u8>,
    /// The first bytes of the last message of an earlier window.
    earlier: Vec<u8>,
    /// The first bytes of the last message that this rank sent.
    sent: Vec<u8>,
    late: Option<LateWrite>,
}

/// A receive that the inner link has not completed yet.
struct Receive {
    span: Span,
    opens_window: bool,
    is_victim: bool,
    /// The original bytes at the end of the destination, which are restored to make that part look unwritten.
    tail: Vec<u8>,
}

impl Faulty {
    pub(super) fn new(link: Box<dyn Link>, fault: Fault) -> Self {
        let (window, outstanding, [neighbour, earlier, sent]) = Default::default();
        Self { link, fault, window, outstanding, receives: 0, candidates: 0, neighbour, earlier, sent, late: None }
    }

    /// Posts the queued messages on the inner link, after saving the bytes that the fault will need.
    fn pass_window_on(&mut self, regions: &Regions) -> Result<()> {
        let mut opens_window = true;
        for (direction, mut span) in mem::take(&mut self.window) {
            if direction == Direction::Receive {
                self.late = None;
                let is_victim = self.picks(span.len);
                let unwritten = match self.fault.kind {
                    FaultKind::Drop if is_victim => span.len,
                    FaultKind::Truncate if is_victim => span.len / 2,
                    FaultKind::Late if is_victim => span.len.min(CHUNK),
                    _ => 0,
                };
                let tail = read(regions, span, span.len - unwritten, unwritten)?;
                self.outstanding.push_back(Receive {
                    span,
                    opens_window: mem::take(&mut opens_window),
                    is_victim,
                    tail,
                });
                if is_victim && self.fault.kind == FaultKind::Misplace {
                    span.offset = 0;
                }
            } else if self.fault.kind == FaultKind::WrongSender && span.len >= SHORTEST_MIXED {
                self.sent = read(regions, span, 0, span.len.min(CHUNK))?;
            }
            self.link.post(direction, span);
        }
        Ok(())
    }

    /// Counts a receive of `len` bytes, and returns whether the fault's filters select it.
    fn picks(&mut self, len: usize) -> bool {
        let is_candidate = self.fault.covers(len) && self.fault.message.is_none_or(|number| number == self.receives);
        self.receives += 1;
        self.candidates += usize::from(is_candidate);
        is_candidate && self.candidates.is_multiple_of(self.fault.every.unwrap_or(1))
    }

    /// Handles a receive that the inner link has completed, and corrupts its data if it was selected.
    fn deliver(&mut self, receive: Receive, regions: &Regions) -> Result<()> {
        let Receive { span, opens_window, is_victim, tail } = receive;
        let (kind, len, read) = (self.fault.kind, span.len, |offset, len| read(regions, span, offset, len));
        if opens_window && !self.neighbour.is_empty() {
            self.earlier = mem::take(&mut self.neighbour);
        }
        let is_mixed = len >= SHORTEST_MIXED;
        let remembers = is_mixed && matches!(kind, FaultKind::Stale | FaultKind::WrongSlot);
        let neighbour =
            if remembers { mem::replace(&mut self.neighbour, read(0, len.min(CHUNK))?) } else { Vec::new() };

        let (offset, mut bytes) = match kind {
            _ if !is_victim => return Ok(()),
            FaultKind::Drop | FaultKind::Truncate | FaultKind::Late => (len - tail.len(), tail),
            FaultKind::Flip if len > 0 => (len / 2, vec![read(len / 2, 1)?[0] ^ 0x10]),
            FaultKind::Overrun => (len, vec![read(len, 1)?[0] ^ 0x10]),
            FaultKind::Stale if is_mixed => (0, self.earlier.clone()),
            FaultKind::WrongSlot if is_mixed => (0, neighbour),
            FaultKind::WrongSender if is_mixed => (0, self.sent.clone()),
            FaultKind::Shift if is_mixed => (SHIFT, read(0, CHUNK.min(len - SHIFT))?),
            FaultKind::Swap if is_mixed => {
                let chunk = CHUNK.min(len / 2);
                (0, [read(chunk, chunk)?, read(0, chunk)?].concat())
            }
            _ => return Ok(()),
        };
        bytes.truncate(len.max(1));
        let buffer = regions.ours.get(span.region)?;
        let withheld = (kind == FaultKind::Late).then(|| read(offset, bytes.len())).transpose()?;
        self.late = None;
        buffer.write(span.offset + offset, &bytes)?;
        self.late = withheld.map(|bytes| buffer.write_late(span.offset + offset, bytes, LATENESS)).transpose()?;
        Ok(())
    }
}

fn read(regions: &Regions, span: Span, offset: usize, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    if len > 0 {
        regions.ours.get(span.region)?.read(span.offset + offset, &mut bytes)?;
    }
    Ok(bytes)
}

impl Link for Faulty {
    fn post(&mut self, direction: Direction, span: Span) {
        self.window.push((direction, span));
    }

    fn advance(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        self.pass_window_on(regions)?;
        let before = progress.complete.receive;
        self.link.advance(regions, progress)?;
        (before..progress.complete.receive).try_for_each(|_| {
            let receive = self.outstanding.pop_front().expect("a link completes only what was posted");
            self.deliver(receive, regions)
        })
    }

    fn is_a_library(&self) -> bool {
        self.link.is_a_library()
    }

    fn route(&self, direction: Direction, len: usize, batch: usize) -> Route {
        self.link.route(direction, len, batch)
    }

    fn limits(&self) -> Vec<usize> {
        self.link.limits()
    }

    fn register(&mut self, region: usize, buffer: Option<&Buffer>) -> Result<()> {
        self.link.register(region, buffer)
    }

    fn maps_peer(&self) -> bool {
        self.link.maps_peer()
    }

    fn pause(&mut self) -> Result<()> {
        self.late = None;
        self.link.pause()
    }
}
