//! The supervisor's side of a worker: starts the process, receives its events, kills it on a timeout, and finds out why
//! it failed.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use ferrybench_bootstrap::wait_with_timeout;
use ferrybench_system::{ProcessActivity, kill_process_tree};
use itertools::Itertools;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;

use super::{EventDecoder, LINE_PREFIX};
use crate::child::supervisor::POLL_INTERVAL;
use crate::child::{respawn, supervisor};
use crate::shutdown::failure::{Exit, Failure};
use crate::shutdown::signals::{self, ChildGuard};

/// The most lines of a worker's standard error that a failure reason quotes.
const MAX_ERROR_LINES: usize = 3;
/// How long a launcher may take to start, or to terminate its ranks and exit.
const LAUNCHER_GRACE: Duration = Duration::from_secs(3);

/// A running worker, which sends events of type `Event`. The child is either a rank or a launcher that starts the
/// ranks.
pub(crate) struct Worker<Event> {
    child: Child,
    _guard: ChildGuard,
    /// Receives one item for each protocol line. A line that does not complete an event gives `None`, and only shows
    /// that the worker is making progress.
    events: Receiver<Option<Event>>,
    /// An in-memory file that captures the worker's standard error.
    stderr: File,
    /// Whether the child is the user's launcher, and not a rank.
    is_launcher: bool,
    timeout: Duration,
    /// The time since the last protocol line. It is counted in poll intervals, so suspending the whole job adds
    /// nothing.
    silent_for: Duration,
    /// How long the child has been stopped by a signal, also counted in poll intervals.
    stopped_for: Duration,
}

/// The reason that a worker did not finish its request.
pub(crate) struct WorkerFailure {
    /// Whether the request cannot run on this machine, as opposed to having aborted.
    pub(crate) unavailable: bool,
    pub(crate) reason: String,
}

impl<Event: DeserializeOwned + Send + 'static> Worker<Event> {
    /// Starts `command`, and a thread that reads its events. `timeout` is the value of `--timeout`.
    pub(crate) fn start(mut command: Command, timeout: Duration) -> Result<Self, Failure> {
        let program = command.get_program().display().to_string();
        let is_launcher = !respawn::is_child_command(&command);
        let spawn_failure = |exit, error: io::Error| Failure::new(exit, format!("cannot start {program}: {error}"));
        let runtime_error = |error| spawn_failure(Exit::RuntimeError, error);
        let stderr =
            File::from(memfd_create("errors", MemfdFlags::CLOEXEC).map_err(|error| runtime_error(error.into()))?);
        command.stdout(Stdio::piped()).stderr(stderr.try_clone().map_err(runtime_error)?);
        let mut child = command.spawn().map_err(|error| spawn_failure(Exit::Unavailable, error))?;

        let (lines, (sender, events)) = (BufReader::new(child.stdout.take().expect("a pipe")), mpsc::channel());
        let read_events = move || {
            let (mut decoder, lines) = (EventDecoder::default(), lines.split(b'\n').map_while(Result::ok));
            let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
            lines.filter(|line| line.contains(LINE_PREFIX)).all(|line| sender.send(decoder.push_line(&line)).is_ok())
        };
        if let Err(error) = thread::Builder::new().spawn(read_events) {
            // Reap the child, because a zombie counts against the resource limit on processes.
            child.kill().and_then(|()| child.wait()).map_err(runtime_error)?;
            return Err(runtime_error(error));
        }
        let (silent_for, stopped_for) = Default::default();
        Ok(Self {
            _guard: ChildGuard::new(&child),
            child,
            events,
            stderr,
            is_launcher,
            timeout,
            silent_for,
            stopped_for,
        })
    }

    /// Waits for the next event. Returns `None` once the worker has closed its output or has timed out.
    pub(crate) fn recv(&mut self) -> Option<Event> {
        while self.timeout_reason().is_none() {
            match self.events.recv_timeout(POLL_INTERVAL) {
                Ok(event) => {
                    self.silent_for = Duration::ZERO;
                    if event.is_some() {
                        return event;
                    }
                }
                Err(RecvTimeoutError::Timeout) => self.advance_timers(),
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        None
    }

    /// Waits for the worker to exit, and kills it on a timeout. Returns the reason if it failed or if `is_done` is
    /// false.
    ///
    /// If the worker printed no error, the reason is "the launch ended" followed by `when`. Fails if this process has
    /// caught a signal, which is then the real cause.
    pub(crate) fn finish(mut self, is_done: bool, when: &str) -> Result<Option<WorkerFailure>, Failure> {
        let failure = self.wait_for_exit(is_done, when);
        let failure =
            failure.map_err(|error| Failure::new(Exit::RuntimeError, format!("cannot end a launch: {error}")))?;
        match &failure {
            Some(WorkerFailure { unavailable: false, .. }) => signals::check_after_peer_exit()?,
            Some(_) => signals::check()?,
            None => {}
        }
        Ok(failure)
    }

    fn advance_timers(&mut self) {
        self.silent_for += POLL_INTERVAL;
        self.stopped_for = if self.is_stopped() { self.stopped_for + POLL_INTERVAL } else { Duration::ZERO };
    }

    fn is_stopped(&self) -> bool {
        ProcessActivity::of(Pid::from_child(&self.child)).is_some_and(ProcessActivity::is_stopped)
    }

    /// Returns why the worker must be killed, if it has timed out. These timeouts are longer than the ranks' own,
    /// because the ranks can report a more precise cause.
    fn timeout_reason(&self) -> Option<String> {
        let silence_timeout = self.timeout.saturating_mul(2).saturating_add(LAUNCHER_GRACE);
        if self.stopped_for > self.timeout.saturating_add(supervisor::KILL_GRACE) {
            Some(format!("it was stopped for {} s; see --timeout", self.timeout.as_secs_f64()))
        } else {
            (self.silent_for > silence_timeout)
                .then(|| format!("it was silent for {silence_timeout:.0?}; see --timeout"))
        }
    }

    fn wait_for_exit(&mut self, is_done: bool, when: &str) -> io::Result<Option<WorkerFailure>> {
        let status = loop {
            if let Some(why) = self.timeout_reason() {
                self.terminate()?;
                return self.describe_failure(false, when, why).map(Some);
            }
            match wait_with_timeout(&mut self.child, POLL_INTERVAL)? {
                Some(status) => break status,
                None => self.advance_timers(),
            }
        };
        let unavailable = status.code() == Some(Exit::Unavailable as i32);
        (!is_done || !status.success())
            .then(|| self.describe_failure(unavailable, when, status.to_string()))
            .transpose()
    }

    /// Kills the worker and its descendants. A launcher gets SIGTERM first, so that it can end its ranks on other
    /// nodes.
    fn terminate(&mut self) -> io::Result<()> {
        let pid = Pid::from_child(&self.child);
        if self.is_launcher {
            kill_process(pid, Signal::TERM).and_then(|()| kill_process(pid, Signal::CONT))?;
            wait_with_timeout(&mut self.child, LAUNCHER_GRACE)?;
        }
        if self.child.try_wait()?.is_none() {
            kill_process_tree(pid);
        }
        self.child.try_wait().map(drop)
    }

    /// Builds the failure from the worker's standard error, and from `how`, which is its exit status or the timeout.
    fn describe_failure(&self, unavailable: bool, when: &str, how: String) -> io::Result<WorkerFailure> {
        (&self.stderr).rewind()?;
        let lines = BufReader::new(&self.stderr).split(b'\n').map_while(Result::ok);
        let lines = lines.map(|line| String::from_utf8_lossy(&line).trim().to_owned());
        let lines = lines.filter(|line| line.contains(char::is_alphabetic)).take(1000).collect_vec();
        let named = lines
            .iter()
            .filter_map(|line| Some(line.split_once("error: ")?.1))
            .unique()
            .take(MAX_ERROR_LINES)
            .join("; ");
        let reason = if named.is_empty() {
            [format!("the launch ended {when} ({how})")].iter().chain(lines.iter().take(MAX_ERROR_LINES)).join(": ")
        } else if unavailable {
            named
        } else {
            format!("{named} ({how})")
        };
        Ok(WorkerFailure { unavailable, reason })
    }
}
