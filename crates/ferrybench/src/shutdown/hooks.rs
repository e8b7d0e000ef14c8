//! Shutdown hooks, which save the results when a thread other than the main thread ends the process. That happens on a
//! signal, or when a call to MPI or the GPU driver hangs.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use super::failure::{Failure, report_outcome};

type Hook = Box<dyn FnOnce(&Failure) -> Result<(), Failure> + Send>;

static HOOKS: Mutex<Vec<Hook>> = Mutex::new(Vec::new());

/// A hook that saves results if a signal or a watchdog ends the process. Hooks run newest first. Dropping a guard
/// removes the newest hook, so guards must be dropped in reverse order of creation.
#[must_use]
pub(crate) struct ShutdownHook(());

impl ShutdownHook {
    pub(crate) fn new(hook: impl FnOnce(&Failure) -> Result<(), Failure> + Send + 'static) -> Self {
        lock_hooks().push(Box::new(hook));
        Self(())
    }
}

impl Drop for ShutdownHook {
    fn drop(&mut self) {
        lock_hooks().pop();
    }
}

pub(crate) fn has_hooks() -> bool {
    !lock_hooks().is_empty()
}

/// Runs all hooks, newest first, and returns whether there were any. If there were, the caller must end the process.
pub(crate) fn run_hooks(failure: &Failure) -> bool {
    let mut hooks = lock_hooks();
    if hooks.is_empty() {
        return false;
    }
    hooks.drain(..).rev().for_each(|hooks| _ = report_outcome(&hooks(failure)));
    // The lock is never released, so the main thread blocks when it drops a hook, should its call return after all.
    mem::forget(hooks);
    true
}

/// Calls `exit` on a new thread after `time`. This puts a deadline on the hooks, which can hang too.
pub(crate) fn set_deadline(time: Duration, exit: impl FnOnce() + Send + 'static) {
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(time);
        exit();
    });
}

fn lock_hooks() -> MutexGuard<'static, Vec<Hook>> {
    HOOKS.lock().unwrap_or_else(PoisonError::into_inner)
}
