//! Waits for a child process, receives its events, and detects that it has stalled. The child is either a child run or
//! a worker; [`super`] explains both.
//!
//! A running rank enforces its own timeouts, however long a message size takes. This module covers a rank that cannot
//! do so because it is stopped, frozen or blocked in a system call. The parent may share a core with a child run, so it
//! wakes only four times per timeout while that child runs. It wakes at once if the child stops or exits.

use std::process::{Child, ExitStatus};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;
use std::{io, thread};

use ferrybench_bootstrap::wait_with_timeout;
use ferrybench_system::{ProcessActivity, kill_process_tree};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use serde::de::DeserializeOwned;

use super::event::{self, Event};

/// The interval at which a worker, or a child that is not running, is polled.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long after the timeout a child is killed. The other rank should time out first, because it can report the
/// message size.
const KILL_GRACE: Duration = Duration::from_secs(1);
/// How long a launcher may take to start, or to terminate its ranks and exit.
const LAUNCHER_GRACE: Duration = Duration::from_secs(3);
/// The most hex digits that are buffered for one event of a worker. Real events are far smaller.
const MAX_EVENT_BYTES: usize = 16 << 20;

/// The way in which a child has stalled.
pub(super) enum Stall {
    /// The child has been stopped or has used no CPU time for longer than the timeout.
    Idle,
    /// A worker has sent no event for this long.
    Silent(Duration),
}

/// A child process that is killed, with its descendants, if it has not exited when this value is dropped.
pub(super) struct Monitor<T = ()> {
    child: Child,
    is_worker: bool,
    /// Receives each event of a worker, and `None` each time the child is stopped. It disconnects when the child has
    /// exited and a worker's standard output is closed.
    wakeups: Receiver<Option<Event<T>>>,
}

impl<T: DeserializeOwned + Send + 'static> Monitor<T> {
    /// Starts to monitor `child`, which is a worker if its standard output is a pipe to this process.
    pub(super) fn new(mut child: Child) -> io::Result<Self> {
        let (pid, stdout, (sender, wakeups)) = (Pid::from_child(&child), child.stdout.take(), mpsc::channel());
        let monitor = Self { child, is_worker: stdout.is_some(), wakeups };
        if let Some(stdout) = stdout {
            let sender = sender.clone();
            let forward = move || event::read(stdout, MAX_EVENT_BYTES).all(|event| sender.send(Some(event)).is_ok());
            thread::Builder::new().spawn(forward)?;
        }
        thread::Builder::new().spawn(move || report_stops(pid, &sender))?;
        Ok(monitor)
    }

    /// Passes each event to `on_event` until the child exits or stalls. The child is not reaped.
    ///
    /// Time is measured by adding up the requested sleep times and not by the clock, so that suspending the whole job
    /// does not cause a timeout.
    pub(super) fn watch(&self, timeout: Duration, mut on_event: impl FnMut(Event<T>)) -> Option<Stall> {
        let max_silence = timeout.saturating_mul(2).saturating_add(LAUNCHER_GRACE);
        let long_sleep = if self.is_worker { POLL_INTERVAL } else { POLL_INTERVAL.max(timeout / 4) };
        let (mut earlier, mut idle, mut silent, mut sleep) = (None, Duration::ZERO, Duration::ZERO, long_sleep);
        while idle <= timeout.saturating_add(KILL_GRACE) {
            match self.wakeups.recv_timeout(sleep) {
                Ok(Some(event)) => {
                    silent = Duration::ZERO;
                    on_event(event);
                    continue;
                }
                Ok(None) => sleep = Duration::ZERO,
                Err(RecvTimeoutError::Timeout) => silent = silent.saturating_add(sleep),
                Err(RecvTimeoutError::Disconnected) => return None,
            }
            if self.is_worker && silent > max_silence {
                return Some(Stall::Silent(max_silence));
            }
            let now = ProcessActivity::of(Pid::from_child(&self.child));
            let is_stopped = now.is_some_and(ProcessActivity::is_stopped);
            let has_not_run = now.zip(earlier).is_some_and(|(now, earlier)| now.is_idle_since(earlier));
            // A worker may be a launcher, which sleeps while its ranks run, so it is idle only if it is stopped.
            let is_idle = has_not_run && (is_stopped || !self.is_worker);
            idle = if is_idle { idle.saturating_add(sleep) } else { Duration::ZERO };
            sleep = if is_idle || is_stopped { POLL_INTERVAL } else { long_sleep };
            earlier = now;
        }
        Some(Stall::Idle)
    }

    /// Works like [`Self::watch`], and then reaps the child or kills it. A launcher gets SIGTERM first, so that it can
    /// end its ranks on other nodes.
    pub(super) fn wait(
        mut self,
        timeout: Duration,
        is_launcher: bool,
        on_event: impl FnMut(Event<T>),
    ) -> io::Result<Result<ExitStatus, Stall>> {
        let Some(stall) = self.watch(timeout, on_event) else { return self.child.wait().map(Ok) };
        if is_launcher {
            let pid = Pid::from_child(&self.child);
            kill_process(pid, Signal::TERM).and_then(|()| kill_process(pid, Signal::CONT))?;
            wait_with_timeout(&mut self.child, LAUNCHER_GRACE)?;
        }
        Ok(Err(stall))
    }
}

impl<T> Drop for Monitor<T> {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            kill_process_tree(Pid::from_child(&self.child));
            // Do not block: a process that hangs in the kernel cannot be reaped.
            let _ = self.child.try_wait();
        }
    }
}

/// Sends `None` each time the child is stopped. Returns when the child has exited, without reaping it.
fn report_stops<T>(pid: Pid, sender: &Sender<Option<T>>) {
    let wait = |options| retry_on_intr(|| waitid(WaitId::Pid(pid), options)).ok().flatten();
    let peek = WaitIdOptions::EXITED | WaitIdOptions::STOPPED | WaitIdOptions::NOWAIT;
    while wait(peek).is_some_and(|change| change.stopped()) && sender.send(None).is_ok() {
        // Consume the stop, which would otherwise be reported again.
        wait(WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
    }
}
