//! Measures a wait, leaving out time in which this process was itself suspended.

use std::time::{Duration, Instant};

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
