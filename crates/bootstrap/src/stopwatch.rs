//! Measures the length of a wait for timeouts, leaving out most of any time during which this process was suspended.

use std::time::{Duration, Instant};

/// A clock that counts at most 500 ms between two readings, and takes a longer gap for a suspension. It must therefore
/// be read more often than that.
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
