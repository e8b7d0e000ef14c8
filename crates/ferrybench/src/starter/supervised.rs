//! Waiting for a rank in a child process, with `--timeout` as the limit on how long it may not run.
//!
//! A rank that runs keeps its own deadlines, however long a size takes. This covers one that cannot: it is stopped,
//! frozen, or blocked in a system call. The parent may share a core with a rank, so while the child runs it wakes only
//! four times in each timeout. A stop or an exit wakes it at once.

use std::io;
use std::process::{Child, ExitStatus};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use ferrybench_system::{Activity, kill_process_tree};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

/// The time between two looks at a child that does not run.
pub(crate) const TICK: Duration = Duration::from_millis(100);
/// How long after the timeout a child is killed. Its peer's deadline comes first, since the peer can name the size.
pub(crate) const GRACE: Duration = Duration::from_secs(1);

/// A child that is killed, with its descendants, if it has not ended when this is dropped.
pub(super) struct Supervised {
    child: Child,
    /// Gets a message each time that the child is stopped, and closes when it has exited.
    stops: Receiver<()>,
}

impl Supervised {
    pub(super) fn new(child: Child) -> io::Result<Self> {
        let (pid, (sender, stops)) = (Pid::from_child(&child), mpsc::channel());
        let supervised = Self { child, stops };
        thread::Builder::new().spawn(move || report_stops(pid, &sender))?;
        Ok(supervised)
    }

    /// Waits until the child has exited, which gives true, or has not run for `limit`. It is not reaped yet.
    ///
    /// Each sleep counts with its nominal length, so that suspending the whole job does not use the limit up.
    pub(super) fn await_exit(&mut self, limit: Duration) -> bool {
        let (pid, long_sleep) = (Pid::from_child(&self.child), TICK.max(limit / 4));
        let (mut earlier, mut idle, mut sleep) = (None, Duration::ZERO, long_sleep);
        while idle <= limit {
            let slept = match self.stops.recv_timeout(sleep) {
                Ok(()) => Duration::ZERO,
                Err(RecvTimeoutError::Timeout) => sleep,
                Err(RecvTimeoutError::Disconnected) => return true,
            };
            let now = Activity::of(pid);
            let is_idle = now.zip(earlier).is_some_and(|(now, earlier)| now.is_idle_since(earlier));
            idle = if is_idle { idle.saturating_add(slept) } else { Duration::ZERO };
            sleep = if is_idle || now.is_some_and(Activity::is_stopped) { TICK } else { long_sleep };
            earlier = now;
        }
        false
    }

    /// How the child has ended. None if it had to be killed, because it had not run for `limit`.
    pub(super) fn wait(mut self, limit: Duration) -> io::Result<Option<ExitStatus>> {
        self.await_exit(limit).then(|| self.child.wait()).transpose()
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            kill_process_tree(Pid::from_child(&self.child));
            // A process that is stuck in the kernel cannot be reaped, and must not hold this one.
            let _ = self.child.try_wait();
        }
    }
}

/// Returns when the child has exited, and leaves reaping it to its owner.
fn report_stops(pid: Pid, sender: &Sender<()>) {
    let wait = |options| retry_on_intr(|| waitid(WaitId::Pid(pid), options)).ok().flatten();
    let is_stop = || {
        wait(WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT)
            .is_some_and(|event| event.stopped())
    };
    while is_stop() && sender.send(()).is_ok() {
        // This consumes the stop, which would otherwise be reported again.
        wait(WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
    }
}
