//! Fault injection: a [`Link`] that wraps another, and corrupts delivered messages just before it reports their
//! receives complete.
//!
//! The wrapper does not know the validation pattern. It builds all wrong data from bytes that it has seen in buffers.

use std::collections::VecDeque;
use std::mem;
use std::time::Duration;

use ferrybench_memory::{Buffer, DelayedWrite};

use crate::error::Result;
use crate::fault::{Fault, FaultKind};
use crate::link::{Direction, Link, Progress, Route};
use crate::regions::{Regions, Span};

/// The most bytes of a message that a fault shifts, swaps, replaces or delays.
const MAX_CORRUPTED_BYTES: usize = 4096;
/// The smallest message that is shifted, swapped, replaced or used as a replacement. In a smaller one, validation could
/// not tell two chunks apart.
const MIN_MIXED_BYTES: usize = 32;
/// The distance in bytes by which the `shift` fault moves data.
const SHIFT_BYTES: usize = 3;
const LATE_WRITE_DELAY: Duration = Duration::from_millis(20);

pub(crate) struct CorruptingLink {
    link: Box<dyn Link>,
    fault: Fault,
    /// The messages that have been posted but not yet passed to the inner link.
    window: Vec<(Direction, Span)>,
    outstanding: VecDeque<PendingReceive>,
    /// The number of receives passed to the inner link so far.
    receives: usize,
    /// The number of those receives that passed the fault's size and message filters.
    candidates: usize,
    samples: Samples,
    late_write: Option<DelayedWrite>,
}

/// The first bytes of earlier messages, from which wrong data is built.
#[derive(Default)]
struct Samples {
    /// From the last message received in this window.
    this_window: Vec<u8>,
    /// From the last message of an earlier window.
    earlier_window: Vec<u8>,
    /// From the last message that this rank sent.
    last_sent: Vec<u8>,
}

/// A receive that the inner link has not completed yet.
struct PendingReceive {
    span: Span,
    starts_window: bool,
    is_selected: bool,
    /// The original bytes at the end of the destination, which are restored to make that part look unwritten.
    tail: Vec<u8>,
}

impl CorruptingLink {
    pub(crate) fn new(link: Box<dyn Link>, fault: Fault) -> Self {
        let (window, outstanding, samples) = Default::default();
        Self { link, fault, window, outstanding, receives: 0, candidates: 0, samples, late_write: None }
    }

    /// Posts the queued messages on the inner link, after saving the bytes that the fault will need.
    fn forward_posted(&mut self, regions: &Regions) -> Result<()> {
        let mut starts_window = true;
        for (direction, mut span) in mem::take(&mut self.window) {
            if direction == Direction::Receive {
                self.late_write = None;
                let is_selected = self.select_next(span.len);
                let unwritten = match self.fault.kind {
                    FaultKind::Drop if is_selected => span.len,
                    FaultKind::Truncate if is_selected => span.len / 2,
                    FaultKind::Late if is_selected => span.len.min(MAX_CORRUPTED_BYTES),
                    _ => 0,
                };
                let tail = read(regions, span, span.len - unwritten, unwritten)?;
                self.outstanding.push_back(PendingReceive { span, starts_window, is_selected, tail });
                starts_window = false;
                if is_selected && self.fault.kind == FaultKind::Misplace {
                    span.offset = 0;
                }
            } else if self.fault.kind == FaultKind::WrongSender && span.len >= MIN_MIXED_BYTES {
                self.samples.last_sent = read(regions, span, 0, span.len.min(MAX_CORRUPTED_BYTES))?;
            }
            self.link.post(direction, span);
        }
        Ok(())
    }

    /// Counts a receive of `len` bytes, and returns whether the fault's filters select it.
    fn select_next(&mut self, len: usize) -> bool {
        let is_candidate =
            self.fault.matches_size(len) && self.fault.message.is_none_or(|number| number == self.receives);
        self.receives += 1;
        self.candidates += usize::from(is_candidate);
        is_candidate && self.candidates.is_multiple_of(self.fault.every.unwrap_or(1))
    }

    /// Handles a receive that the inner link has completed, and corrupts its data if it was selected.
    fn complete_receive(&mut self, receive: PendingReceive, regions: &Regions) -> Result<()> {
        let PendingReceive { span, starts_window, is_selected, tail } = receive;
        let (kind, len, read) = (self.fault.kind, span.len, |offset, len| read(regions, span, offset, len));
        if starts_window && !self.samples.this_window.is_empty() {
            self.samples.earlier_window = mem::take(&mut self.samples.this_window);
        }
        let is_mixed = len >= MIN_MIXED_BYTES;
        let mut previous_in_window = Vec::new();
        if is_mixed && matches!(kind, FaultKind::Stale | FaultKind::WrongSlot) {
            previous_in_window = mem::replace(&mut self.samples.this_window, read(0, len.min(MAX_CORRUPTED_BYTES))?);
        }

        let (offset, mut bytes) = match kind {
            _ if !is_selected => return Ok(()),
            FaultKind::Drop | FaultKind::Truncate | FaultKind::Late => (len - tail.len(), tail),
            FaultKind::Flip if len > 0 => (len / 2, vec![read(len / 2, 1)?[0] ^ 0x10]),
            FaultKind::Overrun => (len, vec![read(len, 1)?[0] ^ 0x10]),
            FaultKind::Stale if is_mixed => (0, self.samples.earlier_window.clone()),
            FaultKind::WrongSlot if is_mixed => (0, previous_in_window),
            FaultKind::WrongSender if is_mixed => (0, self.samples.last_sent.clone()),
            FaultKind::Shift if is_mixed => (SHIFT_BYTES, read(0, MAX_CORRUPTED_BYTES.min(len - SHIFT_BYTES))?),
            FaultKind::Swap if is_mixed => {
                let chunk = MAX_CORRUPTED_BYTES.min(len / 2);
                (0, [read(chunk, chunk)?, read(0, chunk)?].concat())
            }
            _ => return Ok(()),
        };
        bytes.truncate(len.max(1));
        let buffer = regions.local.get(span.region)?;
        let withheld = (kind == FaultKind::Late).then(|| read(offset, bytes.len())).transpose()?;
        self.late_write = None;
        buffer.write(span.offset + offset, &bytes)?;
        self.late_write =
            withheld.map(|bytes| buffer.write_delayed(span.offset + offset, bytes, LATE_WRITE_DELAY)).transpose()?;
        Ok(())
    }
}

fn read(regions: &Regions, span: Span, offset: usize, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    if len > 0 {
        regions.local.get(span.region)?.read(span.offset + offset, &mut bytes)?;
    }
    Ok(bytes)
}

impl Link for CorruptingLink {
    fn post(&mut self, direction: Direction, span: Span) {
        self.window.push((direction, span));
    }

    fn progress(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        self.forward_posted(regions)?;
        let before = progress.complete.receive;
        self.link.progress(regions, progress)?;
        for _ in before..progress.complete.receive {
            let receive = self.outstanding.pop_front().expect("a link completes only what was posted");
            self.complete_receive(receive, regions)?;
        }
        Ok(())
    }

    fn route(&self, direction: Direction, len: usize, batch: usize) -> Route {
        self.link.route(direction, len, batch)
    }

    fn protocol_thresholds(&self) -> Vec<usize> {
        self.link.protocol_thresholds()
    }

    fn register(&mut self, region: usize, buffer: Option<&Buffer>) -> Result<()> {
        self.link.register(region, buffer)
    }

    fn maps_peer(&self) -> bool {
        self.link.maps_peer()
    }

    fn pause(&mut self) -> Result<()> {
        self.late_write = None;
        self.link.pause()
    }
}
