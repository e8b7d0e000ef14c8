//! The supervisor's side of a worker: starts the process, receives its events, kills it on a timeout, and finds out why
//! it failed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ferrybench_ranks::wait_at_most;
use ferrybench_system::{Activity, kill_process_tree};
use itertools::Itertools;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;

use super::{Listener, MARK};
use crate::failure::{Exit, Failure};
use crate::fresh;
use crate::interruption::{self, Ward};
use crate::starter::{self, TICK};

/// The most lines of a worker's standard error that a failure reason quotes.
const ERRORS: usize = 3;
/// How long a launcher may take to start, or to terminate its ranks and exit.
const GRACE: Duration = Duration::from_secs(3);

/// A running worker, which sends events of type `Event`. The child is either a rank or a launcher that starts the
/// ranks.
pub(crate) struct Launch<News> {
    child: Child,
    _ward: Ward,
    /// Receives one item for each protocol line. A line that does not complete an event gives `None`, and only shows
    /// that the worker is making progress.
    news: Receiver<Option<News>>,
    /// An in-memory file that captures the worker's standard error.
    errors: File,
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
pub(crate) struct Stop {
    /// Whether the request cannot run on this machine, as opposed to having aborted.
    pub(crate) unavailable: bool,
    pub(crate) reason: String,
}

impl<News: DeserializeOwned + Send + 'static> Launch<News> {
    /// Starts `command`, and a thread that reads its events. `timeout` is the value of `--timeout`.
    pub(crate) fn start(mut command: Command, timeout: Duration) -> Result<Self, Failure> {
        let program = command.get_program().display().to_string();
        let is_launcher = !fresh::is_this_program(&command);
        let cannot = |exit, error: io::Error| Failure::new(exit, format!("cannot start {program}: {error}"));
        let broke = |error| cannot(Exit::Broke, error);
        let errors = File::from(memfd_create("errors", MemfdFlags::CLOEXEC).map_err(|error| broke(error.into()))?);
        command.stdout(Stdio::piped()).stderr(errors.try_clone().map_err(broke)?);
        let mut child = command.spawn().map_err(|error| cannot(Exit::Unavailable, error))?;

        let (lines, (sender, news)) = (BufReader::new(child.stdout.take().expect("a pipe")), mpsc::channel());
        let listen = move || {
            let (mut listener, lines) = (Listener::default(), lines.split(b'\n').map_while(Result::ok));
            let lines = lines.map(|line| String::from_utf8_lossy(&line).into_owned());
            lines.filter(|line| line.contains(MARK)).all(|line| sender.send(listener.hear(&line)).is_ok())
        };
        if let Err(error) = thread::Builder::new().spawn(listen) {
            // Reap the child, because a zombie counts against the resource limit on processes.
            child.kill().and_then(|()| child.wait()).map_err(broke)?;
            return Err(broke(error));
        }
        let (silent_for, stopped_for) = Default::default();
        Ok(Self { _ward: Ward::new(&child), child, news, errors, is_launcher, timeout, silent_for, stopped_for })
    }

    /// Waits for the next event. Returns `None` once the worker has closed its output or has timed out.
    pub(crate) fn hear(&mut self) -> Option<News> {
        while self.overdue().is_none() {
            match self.news.recv_timeout(TICK) {
                Ok(news) => {
                    self.silent_for = Duration::ZERO;
                    if news.is_some() {
                        return news;
                    }
                }
                Err(RecvTimeoutError::Timeout) => self.count_tick(),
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
    pub(crate) fn end(mut self, is_done: bool, when: &str) -> Result<Option<Stop>, Failure> {
        let stop = self.await_end(is_done, when);
        let stop = stop.map_err(|error| Failure::new(Exit::Broke, format!("cannot end a launch: {error}")))?;
        match &stop {
            Some(Stop { unavailable: false, .. }) => interruption::check_after_death()?,
            Some(_) => interruption::check()?,
            None => {}
        }
        Ok(stop)
    }

    fn count_tick(&mut self) {
        self.silent_for += TICK;
        self.stopped_for = if self.is_stopped() { self.stopped_for + TICK } else { Duration::ZERO };
    }

    fn is_stopped(&self) -> bool {
        Activity::of(Pid::from_child(&self.child)).is_some_and(Activity::is_stopped)
    }

    /// Returns why the worker must be killed, if it has timed out. These timeouts are longer than the ranks' own,
    /// because the ranks can report a more precise cause.
    fn overdue(&self) -> Option<String> {
        let patience = self.timeout.saturating_mul(2).saturating_add(GRACE);
        if self.stopped_for > self.timeout.saturating_add(starter::GRACE) {
            Some(format!("it was stopped for {} s; see --timeout", self.timeout.as_secs_f64()))
        } else {
            (self.silent_for > patience).then(|| format!("it was silent for {patience:.0?}; see --timeout"))
        }
    }

    fn await_end(&mut self, is_done: bool, when: &str) -> io::Result<Option<Stop>> {
        let status = loop {
            if let Some(why) = self.overdue() {
                self.terminate()?;
                return self.stop(false, when, why).map(Some);
            }
            match wait_at_most(&mut self.child, TICK)? {
                Some(status) => break status,
                None => self.count_tick(),
            }
        };
        let unavailable = status.code() == Some(Exit::Unavailable as i32);
        (!is_done || !status.success()).then(|| self.stop(unavailable, when, status.to_string())).transpose()
    }

    /// Kills the worker and its descendants. A launcher gets SIGTERM first, so that it can end its ranks on other
    /// nodes.
    fn terminate(&mut self) -> io::Result<()> {
        let pid = Pid::from_child(&self.child);
        if self.is_launcher {
            kill_process(pid, Signal::TERM).and_then(|()| kill_process(pid, Signal::CONT))?;
            wait_at_most(&mut self.child, GRACE)?;
        }
        if self.child.try_wait()?.is_none() {
            kill_process_tree(pid);
        }
        self.child.try_wait().map(drop)
    }

    /// Builds the failure from the worker's standard error, and from `how`, which is its exit status or the timeout.
    fn stop(&self, unavailable: bool, when: &str, how: String) -> io::Result<Stop> {
        (&self.errors).rewind()?;
        let lines = BufReader::new(&self.errors).split(b'\n').map_while(Result::ok);
        let lines = lines.map(|line| String::from_utf8_lossy(&line).trim().to_owned());
        let lines = lines.filter(|line| line.contains(char::is_alphabetic)).take(1000).collect_vec();
        let named =
            lines.iter().filter_map(|line| Some(line.split_once("error: ")?.1)).unique().take(ERRORS).join("; ");
        let reason = if named.is_empty() {
            [format!("the launch ended {when} ({how})")].iter().chain(lines.iter().take(ERRORS)).join(": ")
        } else if unavailable {
            named
        } else {
            format!("{named} ({how})")
        };
        Ok(Stop { unavailable, reason })
    }
}
