//! The processes of one errand, from outside: their news, and how they ended or had to be ended.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use ferrybench_ranks::wait_at_most;
use itertools::Itertools;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process};
use serde::de::DeserializeOwned;

use super::Listener;
use crate::failure::{Exit, Failure};
use crate::interruption::{self, Ward};

/// How many lines of what a launch says on standard error are kept.
const ERRORS: usize = 3;
/// How long a launcher may take to start, or to end with its ranks.
const GRACE: Duration = Duration::from_secs(3);

pub(crate) struct Launch<News> {
    child: Child,
    _ward: Ward,
    news: Receiver<News>,
    errors: File,
    /// The longest silence.
    patience: Duration,
    is_silent: bool,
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
        let cannot = |exit, error: io::Error| Failure::new(exit, format!("cannot start {program}: {error}"));
        let broke = |error| cannot(Exit::Broke, error);
        let errors = File::from(memfd_create("errors", MemfdFlags::CLOEXEC).map_err(|error| broke(error.into()))?);
        command.stdout(Stdio::piped()).stderr(errors.try_clone().map_err(broke)?);
        let mut child = command.spawn().map_err(|error| cannot(Exit::Unavailable, error))?;

        let (lines, (sender, news)) = (BufReader::new(child.stdout.take().expect("a pipe")), mpsc::channel());
        let listen = move || {
            let (mut listener, lines) = (Listener::default(), lines.split(b'\n').map_while(Result::ok));
            lines
                .filter_map(|line| listener.hear(&String::from_utf8_lossy(&line)))
                .all(|news| sender.send(news).is_ok())
        };
        if let Err(error) = thread::Builder::new().spawn(listen) {
            // Until it is collected, it counts against the limit on processes.
            child.kill().and_then(|()| child.wait()).map_err(broke)?;
            return Err(broke(error));
        }
        // The ranks' own deadline comes first, since they can name the cause.
        let patience = timeout.saturating_mul(2).saturating_add(GRACE);
        Ok(Self { _ward: Ward::new(&child), child, news, errors, patience, is_silent: false })
    }

    /// None once the launch has ended or fallen silent.
    pub(crate) fn hear(&mut self) -> Option<News> {
        let news = self.news.recv_timeout(self.patience);
        self.is_silent = matches!(news, Err(RecvTimeoutError::Timeout));
        news.ok()
    }

    /// Sees to it that the launch has ended, and says what was wrong, if anything was or its errand is not done. One that
    /// names no cause is said to have ended `when`.
    pub(crate) fn end(mut self, is_done: bool, when: &str) -> Result<Option<Stop>, Failure> {
        let stop = self.await_end(is_done, when);
        let stop = stop.map_err(|error| Failure::new(Exit::Broke, format!("cannot end a launch: {error}")))?;
        let interrupted = interruption::check().err().filter(|_| stop.is_some());
        Ok(interrupted.map(|failure| Stop { unavailable: false, reason: failure.text() }).or(stop))
    }

    fn await_end(&mut self, is_done: bool, when: &str) -> io::Result<Option<Stop>> {
        let time = if self.is_silent { Duration::ZERO } else { self.patience };
        let Some(status) = wait_at_most(&mut self.child, time)? else {
            kill_process(Pid::from_child(&self.child), Signal::TERM)?;
            if wait_at_most(&mut self.child, GRACE)?.is_none() {
                self.child.kill()?;
                wait_at_most(&mut self.child, GRACE)?;
            }
            return self.stop(false, when, format!("it was silent for {:.0?}; see --timeout", self.patience)).map(Some);
        };
        let unavailable = status.code() == Some(Exit::Unavailable as i32);
        (!is_done || !status.success()).then(|| self.stop(unavailable, when, status.to_string())).transpose()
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
