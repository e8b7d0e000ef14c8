//! The clock that times each iteration of a benchmark.

use std::time::{Duration, Instant};

use ferrybench_transport::TransportSettings;
use quanta::Clock;

pub(crate) enum Timer {
    /// The CPU's cycle counter. Reading the system clock would add 10% to the measured latency between host buffers.
    Counter(Clock),
    /// The system clock and the last start time, for MPI. `MPI_Wtime` reads this clock, so the overhead matches OSU's.
    System(Instant),
}

impl Timer {
    pub(crate) fn new(settings: &TransportSettings) -> Self {
        if settings.is_mpi() { Self::System(Instant::now()) } else { Self::Counter(Clock::new()) }
    }

    /// Starts timing, and returns the value to pass to [`stop`](Self::stop).
    #[inline(always)]
    pub(crate) fn start(&mut self) -> u64 {
        match self {
            Self::Counter(clock) => clock.raw(),
            Self::System(start) => {
                *start = Instant::now();
                0
            }
        }
    }

    #[inline(always)]
    pub(crate) fn stop(&self, started: u64) -> Duration {
        match self {
            Self::Counter(clock) => clock.delta(started, clock.raw()),
            Self::System(start) => start.elapsed(),
        }
    }
}
