//! What has to be saved when a thread other than the rank's own ends the process: on a signal, or because a call to
//! MPI or a GPU does not come back.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

use crate::failure::{Failure, conclude};

type Rites = Box<dyn FnOnce(&Failure) -> Result<(), Failure> + Send>;

static RITES: Mutex<Vec<Rites>> = Mutex::new(Vec::new());

/// Something to do then, for as long as this value lives. The latest comes first.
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

/// Says whether there were any. The caller then has to end the process.
pub(crate) fn perform(failure: &Failure) -> bool {
    let mut rites = pending();
    if rites.is_empty() {
        return false;
    }
    rites.drain(..).rev().for_each(|rites| _ = conclude(&rites(failure)));
    // The lock stays taken, which holds the rank's own thread should it come back after all.
    mem::forget(rites);
    true
}

/// Has another thread `end` the process after this long, since saving can itself get stuck.
pub(crate) fn allow(time: Duration, end: impl FnOnce() + Send + 'static) {
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(time);
        end();
    });
}

fn pending() -> MutexGuard<'static, Vec<Rites>> {
    RITES.lock().unwrap_or_else(PoisonError::into_inner)
}
