//! Moves each message as a tagged message of libfabric. The provider matches it with its receive, and chooses between
//! its eager and rendezvous protocols.

use std::collections::VecDeque;
use std::io;

use ferrybench_bindings::ofi::{self, Message};
use ferrybench_memory::{Buffer, GdrFlush};

use crate::error::{Error, Result};
use crate::link::{BRIEF_POLLS, Direction, ImmediateOutcome, Link, PerDirection, Progress, Route, RouteBySize};
use crate::regions::{Regions, Span};
use crate::strided_batch::StridedBatch;

/// A link over one libfabric endpoint.
pub(crate) struct TaggedLink {
    endpoint: ofi::Endpoint,
    /// The messages that the provider has not accepted yet.
    posted: PerDirection<VecDeque<Span>>,
    /// For device buffers, the flush that makes the NIC's writes visible to the GPU.
    gdr_flush: Option<GdrFlush>,
    /// Whether the `early-completion` fault is injected, which completes sends as soon as they are started, and skips
    /// the flush.
    pub(crate) skips_sync: bool,
    /// Whether [`Link::try_immediate`] has posted a receive that is not complete yet.
    is_receiving: bool,
    route: RouteBySize,
}

impl TaggedLink {
    /// Creates the link over an endpoint whose peer is set.
    pub(crate) fn new(endpoint: ofi::Endpoint, gdr_flush: Option<GdrFlush>, route: RouteBySize) -> Self {
        // A send that is complete may still depend on this rank's calls into the provider, whatever it waits for next.
        ferrybench_bootstrap::set_progress_hook(ofi::progress_all);
        Self { endpoint, posted: PerDirection::default(), gdr_flush, skips_sync: false, is_receiving: false, route }
    }

    /// Ends the link without closing its endpoint.
    pub(crate) fn leak(self) {
        self.endpoint.leak();
    }

    /// Passes the posted messages of one direction to the provider until it is busy, and returns their number.
    #[inline(always)]
    fn start(&mut self, direction: Direction) -> Result<u64> {
        let mut started = 0;
        while let Some(&span) = self.posted[direction].front() {
            let is_accepted = match direction {
                Direction::Send => self.endpoint.try_send(message(span)),
                Direction::Receive => self.endpoint.try_receive(message(span)),
            };
            if !is_accepted.map_err(connection_error)? {
                break;
            }
            self.posted[direction].pop_front();
            started += 1;
        }
        Ok(started)
    }

    /// Posts the receive of one host message unless that has been done, and polls briefly for it.
    #[inline(always)]
    fn receive_now(&mut self, span: Span) -> Result<ImmediateOutcome> {
        self.is_receiving = self.is_receiving || self.endpoint.try_receive(message(span)).map_err(connection_error)?;
        for _ in 0..BRIEF_POLLS {
            if self.endpoint.poll().map_err(connection_error)? && self.endpoint.take_received(Error::check_lengths)? > 0
            {
                self.is_receiving = false;
                return Ok(ImmediateOutcome::Done);
            }
        }
        Ok(ImmediateOutcome::NotYet)
    }
}

impl Link for TaggedLink {
    #[inline]
    fn post(&mut self, direction: Direction, span: Span) {
        self.posted[direction].push_back(span);
    }

    fn progress(&mut self, _: &Regions, progress: &mut Progress) -> Result<()> {
        // The receives go first, so that the reply to a send finds its receive posted.
        let (started_receives, started_sends) = (self.start(Direction::Receive)?, self.start(Direction::Send)?);
        let has_completions = self.endpoint.poll().map_err(connection_error)?;
        let (sent, received) = (self.endpoint.take_sent(), self.endpoint.take_received(Error::check_lengths)?);
        if received > 0 && !self.skips_sync {
            self.gdr_flush.iter().try_for_each(GdrFlush::flush)?;
        }
        progress.complete.send += if self.skips_sync { started_sends } else { sent };
        progress.complete.receive += received;
        progress.activity += started_receives + started_sends + u64::from(has_completions);
        Ok(())
    }

    fn try_immediate(
        &mut self,
        direction: Direction,
        batch: &mut StridedBatch,
        _: &Regions,
    ) -> Result<ImmediateOutcome> {
        if Some(batch.first.len) > self.endpoint.inject_bytes() || (direction == Direction::Receive && batch.count > 1)
        {
            return Ok(ImmediateOutcome::MustPost);
        } else if direction == Direction::Receive {
            return self.receive_now(batch.first);
        }
        while self.endpoint.try_inject(message(batch.first)).map_err(connection_error)? {
            if batch.consume(1) {
                return Ok(ImmediateOutcome::Done);
            }
        }
        self.endpoint.poll().map_err(connection_error)?;
        Ok(ImmediateOutcome::NotYet)
    }

    fn route(&self, direction: Direction, len: usize, _: usize) -> Route {
        (self.route)(direction, len)
    }

    fn protocol_thresholds(&self) -> Vec<usize> {
        // Many providers report the largest `size_t` as their maximum.
        let max_operation_bytes = Some(self.endpoint.max_operation_bytes()).filter(|&bytes| bytes <= 1 << 32);
        self.endpoint.inject_bytes().into_iter().chain(max_operation_bytes).collect()
    }

    fn register(&mut self, region: usize, buffer: Option<&Buffer>) -> Result<()> {
        Ok(self.endpoint.set_region(region, buffer)?)
    }
}

#[inline(always)]
fn message(Span { region, offset, len }: Span) -> Message {
    Message { region, offset, len }
}

/// Classifies an error of libfabric as a connection error, so that the endpoint checks whether the peer's exit caused
/// it.
#[cold]
fn connection_error(error: ferrybench_memory::Error) -> Error {
    Error::Connection(io::Error::other(error))
}
