//! Shutdown hooks, which save the results when a thread other than the main thread ends the process. That happens on a
//! signal, or when a call to MPI or the GPU driver hangs.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use super::failure::{Failure, report_outcome};

type Hook = Box<dyn FnOnce(&Failure) -> Result<(), Failure> + Send>;

/// The hooks by id. A newer hook has a higher id.
static HOOKS: Mutex<BTreeMap<u64, Hook>> = Mutex::new(BTreeMap::new());

/// A hook that saves results if a signal or a watchdog ends the process. Hooks run newest first. Dropping the guard
/// removes the hook.
#[must_use]
pub(crate) struct ShutdownHook(u64);

impl ShutdownHook {
    pub(crate) fn new(hook: impl FnOnce(&Failure) -> Result<(), Failure> + Send + 'static) -> Self {
        let mut hooks = lock(&HOOKS);
        let id = hooks.last_key_value().map_or(0, |(newest, _)| newest + 1);
        hooks.insert(id, Box::new(hook));
        Self(id)
    }
}

impl Drop for ShutdownHook {
    fn drop(&mut self) {
        lock(&HOOKS).remove(&self.0);
    }
}

pub(crate) fn has_hooks() -> bool {
    !lock(&HOOKS).is_empty()
}

/// Runs all hooks, newest first, and returns whether there were any. If there were, the caller must end the process.
pub(crate) fn run_hooks(failure: &Failure) -> bool {
    let mut hooks = lock(&HOOKS);
    if hooks.is_empty() {
        return false;
    }
    while let Some((_, hook)) = hooks.pop_last() {
        report_outcome(&hook(failure));
    }
    // The lock is never released. If the main thread resumes after all, it blocks as soon as it drops a hook, and so
    // cannot overwrite the saved results.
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

/// Locks `mutex` even if a thread has panicked while holding it, so that the results can still be saved.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guard_that_is_dropped_out_of_order_removes_its_own_hook() {
        let (sender, ran) = std::sync::mpsc::channel();
        let [first, second, third] = ["first", "second", "third"].map(|name| {
            let sender = sender.clone();
            ShutdownHook::new(move |_| sender.send(name).map_err(Failure::runtime))
        });
        drop(second);
        assert!(run_hooks(&Failure::runtime("a test")));
        // Running the hooks keeps their lock, so dropping a guard would block.
        mem::forget((first, third));
        assert_eq!(ran.try_iter().collect::<Vec<_>>(), ["third", "first"]);
    }
}
