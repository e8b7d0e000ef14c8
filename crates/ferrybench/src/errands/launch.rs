//! The processes of one errand, from outside: their news, and how they ended or had to be ended.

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

/// How many lines of what a launch says on standard error are kept.
const ERRORS: usize = 3;
/// How long a launcher may take to start, or to end with its ranks.
const GRACE: Duration = Duration::from_secs(3);

pub(crate) struct Launch<News> {
    child: Child,
    _ward: Ward,
    /// An item for each line of ours. Most complete no news, and only show progress.
    news: Receiver<Option<News>>,
    errors: File,
    /// Whether the child is the user's launcher, and not a rank.
    is_launcher: bool,
    timeout: Duration,
    /// How long it has been silent, and how long stopped. Both count ticks, so that suspending the whole job adds nothing.
    silent_for: Duration,
    stopped_for: Duration,
}

/// Why ranks did not finish their errand.
pub(crate) struct Stop {
    /// Whether the machine lacks something.
    pub(crate) unavailable: bool,
    pub(crate) reason: String,
}

impl<News: DeserializeOwned + Send + 'static> Launch<News> {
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
            // Until it is collected, it counts against the limit on processes.
            child.kill().and_then(|()| child.wait()).map_err(broke)?;
            return Err(broke(error));
        }
        let (silent_for, stopped_for) = Default::default();
        Ok(Self { _ward: Ward::new(&child), child, news, errors, is_launcher, timeout, silent_for, stopped_for })
    }

    /// None once the launch has ended or is overdue.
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

    /// Sees to it that the launch has ended, and says what was wrong, if anything was or its errand is not done. One that
    /// names no cause is said to have ended `when`. Fails if a signal to this process is what ended it.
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

    /// Why it has to be ended, if it has. The ranks' own deadlines come first, since they can name the cause.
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

    /// A launcher gets SIGTERM first, so that it can end its ranks on other nodes.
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

    /// From what it said on standard error, and `how` it ended.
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
