//! Rank 0's timer for the loops of one message size.

use std::time::{Duration, Instant};

use ferrybench_record::{Samples, Timing};

/// Adds up the times of the timed loops. It keeps those of single iterations only if percentiles are wanted.
pub(super) struct Stopwatch {
    iterations: u64,
    total: Duration,
    samples: Option<Samples>,
}

impl Stopwatch {
    pub(super) fn new(has_percentiles: bool) -> Self {
        Self { iterations: 0, total: Duration::ZERO, samples: has_percentiles.then(Samples::default) }
    }

    #[inline(always)]
    pub(super) fn add_iteration(&mut self, start: Instant, end: Instant) {
        if let Some(samples) = &mut self.samples {
            samples.add(end - start);
        }
    }

    pub(super) fn add_loop(&mut self, iterations: u64, time: Duration) {
        (self.iterations, self.total) = (self.iterations + iterations, self.total + time);
    }

    /// Returns the total time of the loops, with the distribution of the iterations if that was kept.
    pub(super) fn timing(&self) -> Timing {
        let (iterations, total_ns) = (self.iterations, (self.total.as_nanos() as u64).max(1));
        let mean = total_ns / iterations.max(1);
        let uniform = Timing { iterations, total_ns, min_ns: mean, max_ns: mean, stdev_ns: 0.0, histogram: Vec::new() };
        Timing { total_ns, ..self.samples.as_ref().and_then(Samples::timing).unwrap_or(uniform) }
    }
}
