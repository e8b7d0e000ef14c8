//! Waiting on a timed path: spin first, and look up from it ever more rarely than the data arrives.

use std::time::Duration;
use std::{hint, thread};

use crate::error::Result;
use crate::group::Group;
use crate::stopwatch::Stopwatch;

/// Polls between readings of the clock.
const POLLS: u32 = 128;
/// After this long, the system call that offers the core to others costs a wait well under 1%.
const SPIN: Duration = Duration::from_micros(200);
const CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// One stretch without progress. Start a new one when something moves.
#[derive(Default)]
pub struct Wait {
    polls: u32,
    stopwatch: Option<Stopwatch>,
    checked: Duration,
}

impl Wait {
    /// Call after each fruitless poll for `peer`. Fails when a rank is gone or the deadline has
    /// passed. Returns `true` now and then during a long wait, as the moment for other slow checks.
    #[inline]
    pub fn idle(&mut self, group: &Group, peer: usize) -> Result<bool> {
        if self.polls < POLLS && !group.shares_core.get() {
            self.polls += 1;
            hint::spin_loop();
            return Ok(false);
        }
        self.look_up(group, peer)
    }

    #[cold]
    fn look_up(&mut self, group: &Group, peer: usize) -> Result<bool> {
        let waited = self.stopwatch.get_or_insert_with(Stopwatch::start).elapsed();
        if waited < SPIN && !group.shares_core.get() {
            self.polls = 0;
            return Ok(false);
        }
        thread::yield_now();
        if waited < self.checked + CHECK_INTERVAL {
            return Ok(false);
        }
        self.checked = waited;
        group.check()?;
        if waited > group.timeout { Err(group.stalled(peer)) } else { Ok(true) }
    }
}
