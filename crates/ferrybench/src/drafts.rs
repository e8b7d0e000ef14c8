//! Results that are saved while a run goes on, since a process that is killed can save nothing.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use ferrybench_results::record::Run;

/// Saving may take this long, and one part in `SHARE` of the time since the start. So a draft falls behind only where
/// the record is huge or the disk slow.
const ALLOWANCE: Duration = Duration::from_secs(1);
const SHARE: u32 = 20;
const CUT_SHORT: &str = "the command did not finish, and this is the last that it saved";

/// The time that drafts have cost.
pub(crate) struct Drafts {
    start: Instant,
    spent: Mutex<Duration>,
}

impl Default for Drafts {
    fn default() -> Self {
        Self { start: Instant::now(), spent: Mutex::default() }
    }
}

impl Drafts {
    /// Saves one, if there is time for it.
    pub(crate) fn save(&self, save: impl FnOnce()) {
        let mut spent = self.spent.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        if *spent <= ALLOWANCE + (now - self.start) / SHARE {
            save();
            *spent += now.elapsed();
        }
    }
}

/// Marks the last of these runs, so that they cannot pass for all that was asked for.
pub(crate) fn cut_short(runs: &mut [Run]) {
    if let Some(last) = runs.last_mut() {
        last.complete = false;
        last.error.get_or_insert(CUT_SHORT.into());
    }
}
