//! Waits for a rank in a child process, and gives up if the child does not run at all for a timeout.
//!
//! A running rank enforces its own timeouts, however long a message size takes. This module covers a rank that cannot
//! do so because it is stopped, frozen or blocked in a system call. The parent may share a core with a rank, so it
//! wakes only four times per timeout while the child runs. It wakes at once if the child stops or exits.

use std::process::{Child, ExitStatus};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use ferrybench_system::{ProcessActivity, kill_process_tree};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};

/// The interval at which a child that is not running is polled.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long after the timeout a child is killed. The other rank should time out first, because it can report the
/// message size.
pub(crate) const KILL_GRACE: Duration = Duration::from_secs(1);

/// A child process that is killed, with its descendants, if it has not exited when this value is dropped.
pub(super) struct MonitoredChild {
    child: Child,
    /// Receives a message each time the child is stopped, and disconnects when the child has exited.
    stops: Receiver<()>,
}

impl MonitoredChild {
    pub(super) fn new(child: Child) -> io::Result<Self> {
        let (pid, (sender, stops)) = (Pid::from_child(&child), mpsc::channel());
        let monitored = Self { child, stops };
        thread::Builder::new().spawn(move || report_stops(pid, &sender))?;
        Ok(monitored)
    }

    /// Waits until the child exits, which returns true, or has not run for `timeout`. The child is not reaped.
    ///
    /// Each sleep counts with its nominal length, so that suspending the whole job does not cause a timeout.
    pub(super) fn wait_for_exit(&mut self, timeout: Duration) -> bool {
        let (pid, long_sleep) = (Pid::from_child(&self.child), POLL_INTERVAL.max(timeout / 4));
        let (mut earlier, mut idle, mut sleep) = (None, Duration::ZERO, long_sleep);
        while idle <= timeout {
            let slept = match self.stops.recv_timeout(sleep) {
                Ok(()) => Duration::ZERO,
                Err(RecvTimeoutError::Timeout) => sleep,
                Err(RecvTimeoutError::Disconnected) => return true,
            };
            let now = ProcessActivity::of(pid);
            let is_idle = now.zip(earlier).is_some_and(|(now, earlier)| now.is_idle_since(earlier));
            idle = if is_idle { idle.saturating_add(slept) } else { Duration::ZERO };
            sleep = if is_idle || now.is_some_and(ProcessActivity::is_stopped) { POLL_INTERVAL } else { long_sleep };
            earlier = now;
        }
        false
    }

    /// Waits for the child and returns its exit status. If it has not run for `timeout`, kills it and returns `None`.
    pub(super) fn wait(mut self, timeout: Duration) -> io::Result<Option<ExitStatus>> {
        self.wait_for_exit(timeout).then(|| self.child.wait()).transpose()
    }
}

impl Drop for MonitoredChild {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            kill_process_tree(Pid::from_child(&self.child));
            // Do not block: a process that hangs in the kernel cannot be reaped.
            let _ = self.child.try_wait();
        }
    }
}

/// Sends a message each time the child is stopped. Returns when the child has exited, without reaping it.
fn report_stops(pid: Pid, sender: &Sender<()>) {
    let wait = |options| retry_on_intr(|| waitid(WaitId::Pid(pid), options)).ok().flatten();
    let is_stop = || {
        wait(WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT)
            .is_some_and(|event| event.stopped())
    };
    while is_stop() && sender.send(()).is_ok() {
        // Consume the stop event, which would otherwise be reported again.
        wait(WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
    }
}
