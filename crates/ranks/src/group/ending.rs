//! How a group ends: by agreement, by bad news, or by force.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use super::Group;
use crate::channel::Frame;
use crate::error::Error;
use crate::launcher::Launcher;
use crate::stopwatch::Stopwatch;

/// How long a rank that has failed waits for the others to notice.
const GRACE: Duration = Duration::from_secs(5);
/// The same, after it has waited in vain once. The others may have met their deadlines at the same moment.
const SHORT_GRACE: Duration = Duration::from_millis(500);

impl Group {
    /// Calls `stuck` on another thread if this process outlives the ranks that it is connected to by the
    /// timeout. It is then inside some call that has no deadline, such as a wait for a wedged GPU.
    pub fn when_stuck(&self, stuck: impl FnOnce() + Send + 'static) {
        let (delay, leaving) = (self.timeout.max(Duration::from_secs(2)), self.leaving.clone());
        // A run that cannot have this thread is still a run.
        let Ok(lookout) = self.lookout() else { return };
        let _ = thread::Builder::new().spawn(move || {
            lookout.await_solitude();
            thread::sleep(delay);
            if !leaving.load(Relaxed) {
                stuck();
            }
        });
    }

    /// Tells the others that this rank gives up.
    pub fn abort(&self, unavailable: bool, message: String) {
        self.state.borrow_mut().announce(Error::Failed { rank: self.name(self.rank), unavailable, message });
    }

    /// Tells the others that this rank's command line is wrong.
    pub fn refuse(&self, message: &str) {
        self.state.borrow_mut().announce(Error::Usage(format!("rank {}: {message}", self.rank)));
    }

    /// Waits a moment for news that would explain a broken connection to another rank.
    pub fn bad_news(&self) -> Option<Error> {
        let start = Instant::now();
        while self.check().is_ok() && start.elapsed() < Duration::from_millis(500) {
            self.nap();
        }
        self.check().err()
    }

    /// Ends this rank's part, and returns the code to exit with: rank 0's, on every rank.
    ///
    /// A launcher ends all ranks once one has failed, so none leaves before rank 0 has written its
    /// results. If rank 0 does not answer, `unheard` is called, for this rank to give its own account.
    /// If any rank does not, the launcher is asked to end the job.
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
        // A rank that has sat out the deadline and the grace will not end by itself.
        if !all_heard && self.size == 2 {
            self.state.borrow_mut().children.kill();
        }
        match self.launcher.take() {
            Some(launcher) if all_heard || code == 0 => launcher.finish(code),
            // Slurm has nothing to end where the other rank has died.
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

    /// Says whether all the ranks that this one is connected to have taken their leave.
    fn await_farewells(&self, patience: Duration) -> bool {
        let mut stopwatch = Stopwatch::start();
        loop {
            // Bad news is old news by now.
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
