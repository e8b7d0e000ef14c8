//! What is timed: one iteration of each benchmark, in the order of OSU's calls.

use std::time::Duration;

use ferrybench_results::Benchmark;
use ferrybench_transport::Direction::{Receive, Send};
use ferrybench_transport::{Direction, Endpoint, Request, Result, Span, Volley};

use crate::plan::Plan;
use crate::touch::Touch;

/// This rank's part in the benchmark of its pair.
pub(crate) struct Player<'a> {
    pub(crate) endpoint: Endpoint<'a>,
    benchmark: Benchmark,
    pub(crate) rank: usize,
    pub(crate) peer: usize,
    /// Whether this rank starts each exchange, and holds the clock.
    pub(crate) leads: bool,
    /// Whether receives are posted ahead of the send that prompts their messages.
    posts_ahead: bool,
    /// Those of the next iteration, if they have been.
    posted: Option<Request>,
}

impl<'a> Player<'a> {
    pub(crate) fn new(endpoint: Endpoint<'a>, rank: usize) -> Self {
        let benchmark = Benchmark::Latency;
        Self { endpoint, benchmark, rank, peer: 1 - rank, leads: rank == 0, posts_ahead: false, posted: None }
    }

    /// Gets ready for a plan in which it receives `batch` messages of `len` bytes at a time.
    pub(crate) fn take_up(&mut self, plan: &Plan, len: usize, batch: usize) -> Result<()> {
        (self.benchmark, self.leads) = (plan.benchmark.of_each_pair(), self.rank == plan.leader);
        self.posts_ahead = self.endpoint.route(self.peer, Receive, len, batch)?.awaits_receive;
        Ok(())
    }

    /// One iteration. Latency and bandwidth differ only in their messages: one each way, or a window
    /// and its acknowledgement. `next` holds the destinations of an iteration that follows with no check between.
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
        // Short enough to be inlined, so that a run that touches nothing makes no call for it.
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

    /// An iteration that the transport times itself, if it is one that it can.
    #[inline(always)]
    pub(crate) fn volley(&mut self, sources: &[Span], destinations: &[Span]) -> Result<Option<Duration>> {
        let volley = match self.benchmark {
            Benchmark::Latency => Volley::Messages,
            Benchmark::Bibw => Volley::Windows,
            _ => Volley::Window,
        };
        self.endpoint.volley(volley, self.leads, [sources, destinations])
    }

    /// This rank's end of the messages that start an exchange.
    #[inline(always)]
    pub(crate) fn prompt(&mut self, direction: Direction, spans: &[Span]) -> Result<()> {
        self.endpoint.transfer_as(self.peer, direction, spans, self.benchmark != Benchmark::Latency)
    }
}
