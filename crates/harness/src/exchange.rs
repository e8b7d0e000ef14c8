//! What is timed: one iteration of each benchmark, in the order of OSU's calls.

use ferrybench_results::Benchmark;
use ferrybench_transport::Direction::{Receive, Send};
use ferrybench_transport::{Endpoint, Result, Span};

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
    pub(crate) fn exchange(&mut self, sources: &[Span], destinations: &[Span]) -> Result<()> {
        let (leads, peer, endpoint) = (self.leads(), self.peer, &mut self.endpoint);
        if self.benchmark == Benchmark::Bibw {
            let (received, sent) = (endpoint.post(peer, Receive, destinations)?, endpoint.post(peer, Send, sources)?);
            let (first, second) = if leads { (sent, received) } else { (received, sent) };
            endpoint.wait(first)?;
            endpoint.wait(second)
        } else if leads {
            endpoint.transfer(peer, Send, sources)?;
            endpoint.transfer(peer, Receive, destinations)
        } else {
            endpoint.transfer(peer, Receive, destinations)?;
            endpoint.transfer(peer, Send, sources)
        }
    }
}
