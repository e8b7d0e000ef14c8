//! What is timed: one iteration of each benchmark, call for call as OSU makes it.

use ferrybench_results::Benchmark;
use ferrybench_transport::{Endpoint, Request, Result, Span};

/// This rank's part in a benchmark.
pub(crate) struct Player<'a> {
    pub(crate) endpoint: Endpoint<'a>,
    pub(crate) benchmark: Benchmark,
    pub(crate) rank: usize,
    pub(crate) peer: usize,
}

impl Player<'_> {
    /// Whether this rank starts each exchange, and holds the clock.
    pub(crate) fn leads(&self) -> bool {
        self.rank < self.peer
    }

    /// One iteration. Latency and bandwidth differ only in their messages: one each way, or a window
    /// and its acknowledgement.
    #[inline]
    pub(crate) fn exchange(&mut self, sources: &[Span], destinations: &[Span]) -> Result<()> {
        match (self.benchmark, self.leads()) {
            (Benchmark::Bibw, leads) => {
                let (received, sent) = (self.post_receives(destinations)?, self.post_sends(sources)?);
                let order = if leads { [sent, received] } else { [received, sent] };
                order.into_iter().try_for_each(|request| self.wait(request))
            }
            (_, true) => self.send(sources).and_then(|()| self.receive(destinations)),
            (_, false) => self.receive(destinations).and_then(|()| self.send(sources)),
        }
    }

    /// Sends a batch, and waits for all of it.
    #[inline]
    pub(crate) fn send(&mut self, sources: &[Span]) -> Result<()> {
        let last = self.post_sends(sources)?;
        self.wait(last)
    }

    /// Receives a batch, and waits for all of it.
    #[inline]
    pub(crate) fn receive(&mut self, destinations: &[Span]) -> Result<()> {
        let last = self.post_receives(destinations)?;
        self.wait(last)
    }

    #[inline]
    fn post_sends(&mut self, sources: &[Span]) -> Result<Option<Request>> {
        sources.iter().try_fold(None, |_, &span| self.endpoint.send(self.peer, span).map(Some))
    }

    #[inline]
    fn post_receives(&mut self, destinations: &[Span]) -> Result<Option<Request>> {
        destinations.iter().try_fold(None, |_, &span| self.endpoint.receive(self.peer, span).map(Some))
    }

    #[inline]
    fn wait(&mut self, last: Option<Request>) -> Result<()> {
        last.map_or(Ok(()), |request| self.endpoint.wait(request))
    }
}
