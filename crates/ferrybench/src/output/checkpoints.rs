//! Limits the time spent on checkpoints. A checkpoint is a partial result file that is written during a run, because a
//! process that is killed cannot save anything.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use ferrybench_record::Run;

/// Checkpoints may take this long in total, plus `1 / ELAPSED_DIVISOR` of the elapsed time. They are therefore skipped
/// only if the record is very large or the disk is slow.
const BASE_BUDGET: Duration = Duration::from_secs(1);
const ELAPSED_DIVISOR: u32 = 20;
const INCOMPLETE_REASON: &str = "the command did not finish, and this is the last that it saved";

/// Tracks the time that checkpoints have taken so far.
pub(crate) struct Checkpoints {
    start: Instant,
    spent: Mutex<Duration>,
}

impl Default for Checkpoints {
    fn default() -> Self {
        Self { start: Instant::now(), spent: Mutex::default() }
    }
}

impl Checkpoints {
    /// Calls `save`, unless earlier checkpoints have used up the time budget.
    pub(crate) fn save_within_budget(&self, save: impl FnOnce()) {
        let mut spent = self.spent.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        if *spent <= BASE_BUDGET + (now - self.start) / ELAPSED_DIVISOR {
            save();
            *spent += now.elapsed();
        }
    }
}

/// Marks the last run as incomplete, so that a checkpoint cannot be mistaken for a finished result.
pub(crate) fn mark_incomplete(runs: &mut [Run]) {
    if let Some(last) = runs.last_mut() {
        last.complete = false;
        last.error.get_or_insert(INCOMPLETE_REASON.into());
    }
}
