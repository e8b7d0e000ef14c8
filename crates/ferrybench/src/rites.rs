//! Shutdown hooks, which save the results when a thread other than the main thread ends the process. That happens on a
//! signal, or when a call to MPI or the GPU driver hangs.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use crate::failure::{Failure, conclude};

type Rites = Box<dyn FnOnce(&Failure) -> Result<(), Failure> + Send>;

static RITES: Mutex<Vec<Rites>> = Mutex::new(Vec::new());

/// A hook that saves results if a signal or a watchdog ends the process. Hooks run newest first. Dropping a guard
/// removes the newest hook, so guards must be dropped in reverse order of creation.
#[must_use]
pub(crate) struct LastRites(());

impl LastRites {
    pub(crate) fn new(rites: impl FnOnce(&Failure) -> Result<(), Failure> + Send + 'static) -> Self {
        pending().push(Box::new(rites));
        Self(())
    }
}

impl Drop for LastRites {
    fn drop(&mut self) {
        pending().pop();
    }
}

pub(crate) fn are_pending() -> bool {
    !pending().is_empty()
}

/// Runs all hooks, newest first, and returns whether there were any. If there were, the caller must end the process.
pub(crate) fn perform(failure: &Failure) -> bool {
    let mut rites = pending();
    if rites.is_empty() {
        return false;
    }
    rites.drain(..).rev().for_each(|rites| _ = conclude(&rites(failure)));
    // The lock is never released, so the main thread blocks when it drops a hook, should its call return after all.
    mem::forget(rites);
    true
}

/// Calls `exit` on a new thread after `time`. This puts a deadline on the hooks, which can hang too.
pub(crate) fn allow(time: Duration, end: impl FnOnce() + Send + 'static) {
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(time);
        end();
    });
}

fn pending() -> MutexGuard<'static, Vec<Rites>> {
    RITES.lock().unwrap_or_else(PoisonError::into_inner)
}
