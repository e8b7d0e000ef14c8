//! The code that is timed: one iteration of each pt2pt benchmark, with its calls in the same order as in OSU.

use std::time::Duration;

use ferrybench_results::Benchmark;
use ferrybench_transport::Direction::{Receive, Send};
use ferrybench_transport::{Direction, Endpoint, Request, Result, Span, Volley};

use crate::plan::Plan;
use crate::touch::Touch;

/// Runs this rank's side of each iteration of a pt2pt benchmark.
pub(crate) struct Player<'a> {
    pub(crate) endpoint: Endpoint<'a>,
    benchmark: Benchmark,
    pub(crate) rank: usize,
    pub(crate) peer: usize,
    /// Whether this rank starts each exchange and measures its time.
    pub(crate) leads: bool,
    /// Whether each receive is posted before the send that makes the peer send its message.
    posts_ahead: bool,
    /// The request for the next iteration's receives, if they have already been posted.
    posted: Option<Request>,
}

impl<'a> Player<'a> {
    pub(crate) fn new(endpoint: Endpoint<'a>, rank: usize) -> Self {
        let benchmark = Benchmark::Latency;
        Self { endpoint, benchmark, rank, peer: 1 - rank, leads: rank == 0, posts_ahead: false, posted: None }
    }

    /// Configures the loop for a plan in which this rank receives `batch` messages of `len` bytes at a time.
    pub(crate) fn take_up(&mut self, plan: &Plan, len: usize, batch: usize) -> Result<()> {
        (self.benchmark, self.leads) = (plan.benchmark.of_each_pair(), self.rank == plan.leader);
        self.posts_ahead = self.endpoint.route(self.peer, Receive, len, batch)?.awaits_receive;
        Ok(())
    }

    /// Runs one iteration. Latency and bandwidth differ only in their spans: one message each way, or a window and its
    /// acknowledgement.
    ///
    /// `next` holds the destinations of the next iteration, if no validation comes between the two. Their receives may
    /// then be posted early.
    #[inline(always)]
    pub(crate) fn exchange(
        &mut self,
        sources: &[Span],
        destinations: &[Span],
        next: Option<&[Span]>,
        touch: Option<&Touch>,
    ) -> Result<()> {
        let (leads, peer, is_two_way) = (self.leads, self.peer, self.benchmark == Benchmark::Bibw);
        let writes_late = touch.filter(|touch| touch.is_in_order() && !leads && !is_two_way);
        if let Some(touch) = touch.filter(|_| writes_late.is_none()) {
            touch.sources()?;
        }
        let make_way = |endpoint: &mut Endpoint| match touch {
            Some(touch) if touch.makes_way => endpoint.pause(),
            _ => Ok(()),
        };
        let touch_buffers = |touch: &Touch, endpoint: &mut Endpoint| -> Result<()> {
            make_way(endpoint)?;
            touch.destinations()?;
            Ok(writes_late.map_or(Ok(()), Touch::sources)?)
        };
        // This closure is small enough to be inlined, so a run that does not touch its buffers makes no extra call.
        let use_buffers = |endpoint: &mut Endpoint| match touch {
            Some(touch) => touch_buffers(touch, endpoint),
            None => Ok(()),
        };
        let endpoint = &mut self.endpoint;
        if is_two_way || (self.posts_ahead && leads) {
            let (received, sent) = (endpoint.post(peer, Receive, destinations)?, endpoint.post(peer, Send, sources)?);
            if leads {
                endpoint.wait(sent)?;
            }
            endpoint.wait(received)?;
            use_buffers(endpoint)?;
            endpoint.wait(sent)
        } else if self.posts_ahead {
            let received = self.posted.take().map_or_else(|| endpoint.post(peer, Receive, destinations), Ok)?;
            endpoint.wait(received)?;
            use_buffers(endpoint)?;
            self.posted = next.map(|next| endpoint.post(peer, Receive, next)).transpose()?;
            let sent = endpoint.post(peer, Send, sources)?;
            endpoint.wait(sent)
        } else if leads {
            self.prompt(Send, sources)?;
            make_way(&mut self.endpoint)?;
            self.endpoint.transfer(peer, Receive, destinations)?;
            use_buffers(&mut self.endpoint)
        } else {
            self.prompt(Receive, destinations)?;
            use_buffers(&mut self.endpoint)?;
            self.endpoint.transfer(peer, Send, sources)
        }
    }

    /// Lets an external library's link run and time one iteration. Does nothing and returns `None` if the link cannot.
    #[inline(always)]
    pub(crate) fn volley(&mut self, sources: &[Span], destinations: &[Span]) -> Result<Option<Duration>> {
        let volley = match self.benchmark {
            Benchmark::Latency => Volley::Messages,
            Benchmark::Bibw => Volley::Windows,
            _ => Volley::Window,
        };
        self.endpoint.volley(volley, self.leads, [sources, destinations])
    }

    /// Sends or receives the messages that start an exchange: one message for latency, and otherwise a window.
    #[inline(always)]
    pub(crate) fn prompt(&mut self, direction: Direction, spans: &[Span]) -> Result<()> {
        self.endpoint.transfer_as(self.peer, direction, spans, self.benchmark != Benchmark::Latency)
    }
}
