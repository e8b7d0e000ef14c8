//! Starts runs in new processes and collects their results, for `--repeat`, `ferry suite` and the other tools.
//!
//! If the supervisor runs alone, its child becomes rank 0 and starts the other ranks. If the supervisor is one of
//! several ranks, each of them starts one child, and the children form a new group with the same ranks.

mod monitored_child;

use std::io::Read;
use std::process::{ChildStderr, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;
use std::{io, thread};

use ferrybench_bootstrap::{Error, Group};
use ferrybench_record::Run;
use ferrybench_record::raw_copy::RawCopyRecord;
use ferrybench_system::{ProcessActivity, kill_process_tree};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::monitored_child::MonitoredChild;
pub(crate) use self::monitored_child::{KILL_GRACE, POLL_INTERVAL};
use super::journal::Journal;
use super::respawn::{spawn, spawn_failure};
use crate::shutdown::failure::{Exit, Failure};
use crate::shutdown::signals::{self, ChildGuard};

/// How long the child of a rank other than rank 0 has to exit after its run is over, before it is killed.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// How much longer than the timeout the other ranks wait for the next case. Rank 0 may first have to kill its child.
const EXTRA_TIMEOUT: Duration = Duration::from_secs(2);
/// How much longer than the timeout a rank may take to exit after rank 0 has died. A rank that hangs needs this time to
/// save its results.
const ORPHAN_GRACE: Duration = Duration::from_secs(4);

/// The results and the exit status of a child run.
#[derive(Default)]
pub(crate) struct ChildOutcome {
    pub(crate) runs: Vec<Run>,
    /// The raw copy results, if the child ran `ferry limits`.
    pub(crate) raw_copies: Vec<RawCopyRecord>,
    /// The failure of the run. It holds only the messages that have not been printed yet.
    pub(crate) failure: Option<Failure>,
    /// Whether no further run can start, for example after a signal.
    pub(crate) is_last: bool,
    /// Whether the child exited without writing its final record, and so without finishing its printed table.
    pub(crate) was_killed: bool,
}

/// Starts child runs. Rank 0 broadcasts each `Case`, and every rank builds the child's command from its own options.
/// Dropping the supervisor on rank 0 tells the other ranks that there are no more cases.
pub(crate) struct Supervisor<'a, Case = usize> {
    /// The supervising ranks, or `None` if this process runs alone.
    pub(crate) group: Option<&'a Group>,
    /// Builds the command of this rank's child for a case.
    pub(crate) command: &'a dyn Fn(&Case) -> io::Result<Command>,
    /// Whether the children's output is hidden from the user.
    pub(crate) quiet: bool,
    /// The value of `--timeout`.
    pub(crate) timeout: Duration,
}

impl<Case: Serialize + DeserializeOwned> Supervisor<'_, Case> {
    /// Runs one case in new processes and waits for it. Only rank 0 calls it.
    pub(crate) fn run(&self, case: Case) -> ChildOutcome {
        let outcome = self.start_case(case).and_then(|command| self.run_root_child(command).map_err(spawn_failure));
        outcome.unwrap_or_else(|failure| ChildOutcome {
            failure: Some(failure),
            is_last: true,
            ..ChildOutcome::default()
        })
    }

    /// Makes the other ranks start their children for `case`, and returns the command for rank 0's child.
    ///
    /// Drop the command once it has been spawned. It holds a copy of the child's control socket, which would keep the
    /// other ranks from noticing the child's death.
    pub(crate) fn start_case(&self, case: Case) -> Result<Command, Failure> {
        self.command(&self.broadcast_case(case)?)
    }

    /// Broadcasts the next case to the other ranks without preparing a child. Fails if a signal has been caught.
    pub(crate) fn broadcast_case(&self, case: Case) -> Result<Case, Failure> {
        signals::check()?;
        Ok(match self.group {
            Some(group) => group.broadcast(Some(case))?.expect("rank 0's own"),
            None => case,
        })
    }

    /// Runs this rank's part of every case that rank 0 broadcasts, until rank 0 is done. A case for which `in_process`
    /// returns true needs no child. Only rank 0 evaluates the results.
    pub(crate) fn serve(&self, group: &Group, in_process: impl Fn(&Case, &Group) -> bool) -> Result<(), Failure> {
        group.extend_timeout(EXTRA_TIMEOUT);
        self.serve_with_current_timeout(group, in_process)
    }

    /// Works like [`Self::serve`], for a caller that has already extended the group's timeout.
    pub(crate) fn serve_with_current_timeout(
        &self,
        group: &Group,
        in_process: impl Fn(&Case, &Group) -> bool,
    ) -> Result<(), Failure> {
        while let Some(case) = group.broadcast(None)? {
            if in_process(&case, group) {
                continue;
            }
            let result =
                self.command(&case).and_then(|command| self.run_non_root_child(group, command).map_err(spawn_failure));
            result.inspect_err(|failure| group.abort(false, failure.text()))?;
        }
        Ok(())
    }

    /// Returns the command for this rank's child. Collective.
    fn command(&self, case: &Case) -> Result<Command, Failure> {
        let mut command = (self.command)(case).map_err(spawn_failure)?;
        command.stdin(Stdio::null());
        self.group.map_or(Ok(()), |group| group.pass_to_child(&mut command))?;
        Ok(command)
    }

    /// Runs the child of a rank other than rank 0, until it exits or rank 0 has moved on to the next case.
    fn run_non_root_child(&self, group: &Group, command: Command) -> io::Result<()> {
        let child = spawn(command, "", [Stdio::null(), if self.quiet { Stdio::null() } else { Stdio::inherit() }])?;
        let (pid, mut child) = (Pid::from_child(&child), MonitoredChild::new(child)?);
        // This timeout matters only if rank 0 does not move on, so it is longer than rank 0's timeouts.
        let child_timeout = self.timeout.saturating_add(EXTRA_TIMEOUT).saturating_mul(2);
        let ((done, closed_when_done), (sender, has_exited)) = (io::pipe()?, mpsc::channel());
        // The thread returns the child without reaping it, so that its process id stays valid here.
        thread::Builder::new().spawn(move || {
            child.wait_for_exit(child_timeout);
            let _ = sender.send(child);
            drop(closed_when_done);
        })?;
        group.wait_readable(&done);
        let is_stopped = ProcessActivity::of(pid).is_some_and(ProcessActivity::is_stopped);
        if has_exited.recv_timeout(if is_stopped { Duration::ZERO } else { EXIT_GRACE }).is_err() {
            kill_process_tree(pid);
        }
        Ok(())
    }

    /// Runs rank 0's child until it exits or stalls, and reads its journal.
    fn run_root_child(&self, command: Command) -> io::Result<ChildOutcome> {
        let (journal, path) = Journal::new()?;
        let streams = if self.quiet { [Stdio::null(), Stdio::piped()] } else { [Stdio::inherit(), Stdio::inherit()] };
        let mut child = spawn(command, &path, streams)?;
        let (guard, stderr) = (ChildGuard::new(&child), child.stderr.take());
        let child = MonitoredChild::new(child)?;
        let stderr = stderr.map(read_in_background).transpose()?;
        let status = child.wait(self.timeout.saturating_add(KILL_GRACE))?;
        drop(guard);
        // The other ranks also hold the pipe open, so waiting for it to close keeps the next run from overlapping them.
        let stderr_text = stderr.and_then(|text| text.recv_timeout(self.timeout.saturating_add(ORPHAN_GRACE)).ok());

        let (mut runs, raw_copies, has_final_record) = match journal.read() {
            Ok(record) => (record.runs, record.raw_copies, true),
            Err(runs) => (runs, Vec::new(), false),
        };
        if status.is_some_and(|status| status.success()) && has_final_record {
            return Ok(ChildOutcome { runs, raw_copies, failure: None, is_last: false, was_killed: false });
        }
        let failure = match status {
            Some(status) => failure_from_exit(status, &stderr_text.unwrap_or_default()),
            None => stall_failure(self.timeout),
        };
        let has_died = status.is_some() && failure.exit == Exit::RuntimeError;
        let interrupted = if has_died { signals::check_after_peer_exit() } else { signals::check() }.err();
        let is_last = interrupted.is_some();
        let failure = interrupted.unwrap_or(failure);
        if let Some(run) = runs.last_mut().filter(|_| !has_final_record) {
            let why = status.filter(|_| failure.messages.is_empty()).map_or_else(|| failure.text(), describe_exit);
            (run.complete, run.error) = (false, Some(why));
        }
        Ok(ChildOutcome { runs, raw_copies, failure: Some(failure), is_last, was_killed: !has_final_record })
    }
}

impl<Case> Drop for Supervisor<'_, Case> {
    fn drop(&mut self) {
        // The broadcast fails only if a rank has already exited, so its error is ignored.
        let _ = self.group.filter(|group| group.rank() == 0).map(|group| group.broadcast(None::<()>));
    }
}

/// Returns the failure for a child that was killed because it had not run for `timeout`.
fn stall_failure(timeout: Duration) -> Failure {
    Failure::new(Exit::RuntimeError, format!("{}, so it was killed", Error::Stalled { rank: 0, timeout }))
}

/// Reads `pipe` on a new thread. The channel delivers the whole text once every process has closed the pipe.
fn read_in_background(mut pipe: ChildStderr) -> io::Result<Receiver<String>> {
    let (sender, text) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        // What was read before an error is still worth reporting.
        let _ = pipe.read_to_end(&mut bytes);
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    })?;
    Ok(text)
}

/// Builds a failure from a child's exit status and the `error: ` lines on its standard error.
fn failure_from_exit(status: ExitStatus, stderr_text: &str) -> Failure {
    let messages = stderr_text.lines().filter_map(|line| line.strip_prefix("error: ")).map(String::from);
    let known = [Exit::CheckFailed, Exit::Usage, Exit::Unavailable, Exit::RuntimeError];
    let exit = known.into_iter().find(|&exit| status.code() == Some(exit as i32));
    let messages = messages.chain(exit.is_none().then(|| describe_exit(status))).collect();
    Failure { exit: exit.unwrap_or(Exit::RuntimeError), messages }
}

fn describe_exit(status: ExitStatus) -> String {
    format!("rank 0 ended with {status}")
}
