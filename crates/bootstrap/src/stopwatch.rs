//! Measures the length of a wait for timeouts, leaving out most of any time during which this process was suspended.

use std::time::{Duration, Instant};

/// A clock that advances by at most 500 ms between two readings, so it must be read more often than that.
pub(crate) struct Stopwatch {
    last: Instant,
    total: Duration,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        Self { last: Instant::now(), total: Duration::ZERO }
    }

    pub(crate) fn elapsed(&mut self) -> Duration {
        let now = Instant::now();
        self.total += (now - self.last).min(Duration::from_millis(500));
        self.last = now;
        self.total
    }
}
