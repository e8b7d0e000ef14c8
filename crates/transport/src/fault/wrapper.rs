//! A link that damages what another has delivered, in the moment before it reports the receive complete.
//!
//! It knows nothing of the pattern: every wrong byte is one that it has seen pass.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use ferrybench_memory::{Buffer, LateWrite};

use super::{Fault, FaultKind};
use crate::error::Result;
use crate::link::{Direction, Link, Progress, Route};
use crate::regions::{Regions, Span};

/// The most bytes of a message that are moved or replaced.
const CHUNK: usize = 4096;
/// Shorter messages have no two chunks that could be told apart, and are neither mixed up nor mixed in.
const SHORTEST_MIXED: usize = 32;
const SHIFT: usize = 3;
const LATENESS: Duration = Duration::from_millis(20);

pub(super) struct Faulty {
    link: Box<dyn Link>,
    fault: Fault,
    /// The window that has been posted, and that the link has not been told of.
    window: Vec<(Direction, Span)>,
    outstanding: VecDeque<Receive>,
    /// How many receives the link has been told of, and how many of them could have been victims.
    receives: usize,
    candidates: usize,
    /// The starts of the latest message of this window, of an earlier window, and of this rank's own.
    neighbour: Vec<u8>,
    earlier: Vec<u8>,
    sent: Vec<u8>,
    late: Option<LateWrite>,
}

struct Receive {
    span: Span,
    opens_window: bool,
    is_victim: bool,
    /// The end of the destination as it was, where the fault leaves that unwritten.
    tail: Vec<u8>,
}

impl Faulty {
    pub(super) fn new(link: Box<dyn Link>, fault: Fault) -> Self {
        let (window, outstanding, [neighbour, earlier, sent]) = Default::default();
        Self { link, fault, window, outstanding, receives: 0, candidates: 0, neighbour, earlier, sent, late: None }
    }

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

    fn picks(&mut self, len: usize) -> bool {
        let is_candidate = self.fault.covers(len) && self.fault.message.is_none_or(|number| number == self.receives);
        self.receives += 1;
        self.candidates += usize::from(is_candidate);
        is_candidate && self.candidates.is_multiple_of(self.fault.every.unwrap_or(1))
    }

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
