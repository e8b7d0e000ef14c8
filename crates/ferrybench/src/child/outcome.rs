//! Decides from a child's exit status and from the failures that its ranks have sent whether it failed, and why.

use std::process::ExitStatus;
use std::time::Duration;

use ferrybench_bootstrap::Error;
use ferrybench_record::Run;
use ferrybench_record::matrix::Matrix;
use ferrybench_record::raw_copy::RawCopyRecord;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::monitor::Stall;
use crate::shutdown::{Exit, Failure, signals};

/// The most messages, or lines of standard error, that the failure of a worker quotes.
pub(super) const MAX_QUOTED: usize = 3;

/// The results and the exit status of a child run (an ordinary command, such as `ferry bw`, in new processes).
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ChildOutcome {
    pub(crate) runs: Vec<Run>,
    /// The raw copy results (copies timed without a transport), if the child ran `ferry limits`.
    pub(crate) raw_copies: Vec<RawCopyRecord>,
    /// The matrix, if the child ran `ferry matrix` to its end.
    pub(crate) matrices: Vec<Matrix>,
    /// The failure of the run. It holds only the messages that have not been printed yet.
    pub(crate) failure: Option<Failure>,
    /// Whether no further run can start, for example after a signal.
    pub(crate) stops_further_runs: bool,
    /// Whether the child exited without sending its final results, and so without finishing its printed table.
    pub(crate) was_killed: bool,
}

/// How a worker (a child process of a tool such as `ferry verify`) has ended.
pub(crate) struct WorkerOutcome {
    pub(super) status: Result<ExitStatus, Stall>,
    pub(super) timeout: Duration,
    pub(super) failures: Vec<Failure>,
    /// The first lines of its standard error, where a launcher explains why it could not start the ranks.
    pub(super) stderr: Vec<String>,
}

impl ChildOutcome {
    /// Combines the results and failures that the child sent with its exit `status`, which is `None` if the child was
    /// killed for being idle for `timeout`. `quiet` means that the child's output was hidden. Otherwise the user has
    /// already seen its error messages, so they are dropped here.
    pub(super) fn with_status(mut self, status: Option<ExitStatus>, timeout: Duration, quiet: bool) -> Self {
        let (reported, describe) = (self.failure.take(), |status| format!("rank 0 exited with {status}"));
        let failure = match status {
            Some(status) if status.success() && !self.was_killed => return self,
            Some(status) => {
                let (mut messages, mut cause) =
                    reported.filter(|_| quiet).map(|sent| (sent.messages, sent.cause)).unwrap_or_default();
                if Exit::of(status).is_none() || (quiet && messages.is_empty()) {
                    messages.push(describe(status));
                    cause = None;
                }
                Failure { exit: Exit::of(status).unwrap_or(Exit::RuntimeError), messages, cause }
            }
            None => Failure::runtime(format!("{}, so it was killed", Error::Stalled { rank: 0, timeout })),
        };
        let has_died = status.is_some() && failure.exit == Exit::RuntimeError;
        let interrupted = if has_died { signals::check_after_peer_exit() } else { signals::check() }.err();
        let (stops_further_runs, failure) = (interrupted.is_some(), interrupted.unwrap_or(failure));
        if let Some(run) = self.runs.last_mut().filter(|_| self.was_killed) {
            let why = status.filter(|_| failure.messages.is_empty()).map_or_else(|| failure.text(), describe);
            (run.complete, run.error) = (false, Some(why));
        }
        Self { failure: Some(failure), stops_further_runs, ..self }
    }
}

impl WorkerOutcome {
    /// Returns the worker's failure, or `None` if it exited normally and completed its request (`is_done`). If no rank
    /// has sent a failure, the message says when the worker ended, using the phrase `when`, such as "early".
    ///
    /// Fails if this process has caught a signal, which is then the real cause.
    pub(crate) fn failure(self, is_done: bool, when: &str) -> Result<Option<Failure>, Failure> {
        let (exit, how) = match self.status {
            Ok(status) if status.success() && is_done && self.failures.is_empty() => return Ok(None),
            Ok(status) => (Exit::of(status), status.to_string()),
            Err(Stall::Idle) => (None, format!("it was stopped for {} s; see --timeout", self.timeout.as_secs_f64())),
            Err(Stall::Silent(time)) => (None, format!("it produced no output for {time:.0?}; see --timeout")),
        };
        let common_cause = self.failures.iter().map(Failure::cause).all_equal_value().ok();
        let failure = match Failure::merge(self.failures.into_iter().map(Err)) {
            Err(reported) => {
                let text = reported.messages.iter().unique().take(MAX_QUOTED).join("; ");
                let is_explained = reported.is_unavailable() || exit == Some(reported.exit);
                if is_explained {
                    Failure { cause: common_cause, ..Failure::new(reported.exit, text) }
                } else {
                    Failure::new(reported.exit, format!("{text} ({how})"))
                }
            }
            Ok(()) => {
                let text = [format!("the launch ended {when} ({how})")].into_iter().chain(self.stderr).join(": ");
                Failure::new(exit.filter(|&exit| exit == Exit::Unavailable).unwrap_or(Exit::RuntimeError), text)
            }
        };
        if failure.is_unavailable() { signals::check() } else { signals::check_after_peer_exit() }?;
        Ok(Some(failure))
    }
}
