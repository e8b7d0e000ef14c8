//! Shuts a group down: the normal exit, an abort that is sent to all ranks, and the detection of a hung rank.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::Group;
use crate::channel::Frame;
use crate::error::Error;
use crate::launcher::Launcher;
use crate::stopwatch::Stopwatch;

/// How long a rank that exits with a nonzero code waits for the other ranks to finalize.
const GRACE: Duration = Duration::from_secs(5);
/// Replaces [`GRACE`] once a wait has timed out. It is not zero because the other ranks may have timed out at the same
/// moment.
const SHORT_GRACE: Duration = Duration::from_millis(500);

impl Group {
    /// Calls `handler` on another thread if all control connections have closed and this rank still has not called
    /// [`Self::finalize`] after the timeout (2 s at least). The rank is then stuck in a call that has no timeout, such
    /// as a wait for a hung GPU.
    pub fn when_stuck(&self, stuck: impl FnOnce() + Send + 'static) {
        let (delay, leaving) = (self.timeout.max(Duration::from_secs(2)), self.leaving.clone());
        // If the monitor or its thread cannot be created, the run continues without hang detection.
        let Ok(lookout) = self.lookout() else { return };
        let _ = thread::Builder::new().spawn(move || {
            lookout.await_solitude();
            thread::sleep(delay);
            if !leaving.load(Relaxed) {
                stuck();
            }
        });
    }

    /// Notifies the other ranks that this rank has failed. `unavailable` is true if its machine lacks something that
    /// the run needs.
    pub fn abort(&self, unavailable: bool, message: String) {
        self.state.borrow_mut().announce(Error::Failed { rank: self.name(self.rank), unavailable, message });
    }

    /// Notifies the other ranks that this rank's command line is invalid.
    pub fn refuse(&self, message: &str) {
        self.state.borrow_mut().announce(Error::Usage(format!("rank {}: {message}", self.rank)));
    }

    /// Waits up to 500 ms for another rank's abort or death, which would explain a broken data connection to it.
    pub fn bad_news(&self) -> Option<Error> {
        let start = Instant::now();
        while self.check().is_ok() && start.elapsed() < Duration::from_millis(500) {
            self.nap();
        }
        self.check().err()
    }

    /// Leaves the group and returns the exit code to use, which is rank 0's on every rank. Collective.
    ///
    /// A launcher kills all ranks as soon as one fails, so no rank returns before rank 0 has written its results. If
    /// rank 0 does not answer, `on_root_lost` is called so that this rank can print its own error, and this rank keeps
    /// its own code. If a rank does not answer and the code is not 0, the launcher is asked to abort the job.
    pub fn leave(mut self, code: u8, unheard: impl FnOnce()) -> u8 {
        self.leaving.store(true, Relaxed);
        if self.rank != 0 {
            self.bid_farewell(code);
        }
        let patience = match (code, self.state.borrow().timed_out) {
            (0, _) => self.timeout,
            (_, true) => SHORT_GRACE,
            (_, false) => GRACE,
        };
        let all_heard = self.await_farewells(patience);
        let leaders = self.state.borrow().farewells[0];
        if self.rank == 0 {
            self.bid_farewell(code);
        } else if leaders.is_none() {
            unheard();
        }
        let code = leaders.unwrap_or(code);
        // A rank that has missed both the timeout and the grace period will not exit by itself.
        if !all_heard && self.size == 2 {
            self.state.borrow_mut().children.kill();
        }
        match self.launcher.take() {
            Some(launcher) if all_heard || code == 0 => launcher.finish(code),
            // If every connection has closed, the other ranks have died, and there is nothing for Slurm to cancel.
            Some(Launcher::Step(_)) if self.state.borrow().channels.iter().all(Option::is_none) => {}
            Some(launcher) => launcher.abort(code),
            None => {}
        }
        code
    }

    fn bid_farewell(&self, code: u8) {
        for channel in self.state.borrow_mut().channels.iter_mut().flatten() {
            let _ = channel.send(&Frame::Farewell(code));
        }
    }

    /// Waits until every directly connected rank has sent [`Frame::Finalize`]. Returns false if the timeout expires or
    /// the remaining ranks have disconnected.
    fn await_farewells(&self, patience: Duration) -> bool {
        let mut stopwatch = Stopwatch::start();
        loop {
            // An abort no longer matters here: the call only reads the pending frames.
            let _ = self.check();
            let state = self.state.borrow();
            let mut unheard = self.neighbours().filter(|&rank| state.farewells[rank].is_none()).peekable();
            if unheard.peek().is_none() {
                return true;
            }
            if stopwatch.elapsed() > patience || unheard.all(|rank| state.channels[rank].is_none()) {
                return false;
            }
            drop(state);
            self.nap();
        }
    }
}
