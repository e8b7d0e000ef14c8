//! Starting runs in fresh processes, for `--repeat`, `ferry suite` and their like, and learning how they ended.
//!
//! The new rank 0 starts its own ranks, unless this process is itself one of several. Then each starts its own successor.

use std::io;
use std::process::{self, Command, ExitStatus, Stdio};
use std::time::Duration;

use ferrybench_ranks::{Group, wait_at_most};
use ferrybench_results::floor::Floor;
use ferrybench_results::record::Run;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::failure::{Exit, Failure};
use crate::fresh::{cannot_start, spawn};
use crate::interruption::{self, Ward};
use crate::journal::Journal;

/// How long a further rank of a run that is over has to end by itself.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// How such a run ended.
#[derive(Default)]
pub(crate) struct Ending {
    pub(crate) runs: Vec<Run>,
    pub(crate) floors: Vec<Floor>,
    /// Its messages are those that have not been shown.
    pub(crate) failure: Option<Failure>,
    /// Whether no further run would start, as after an interruption.
    pub(crate) is_last: bool,
    /// Whether it had no chance to end its table.
    pub(crate) was_killed: bool,
}

/// Starts runs. Rank 0 names each `Case`, and every rank makes its command from its own options.
pub(crate) struct Starter<'a, Case = usize> {
    pub(crate) group: Option<&'a Group>,
    pub(crate) command: &'a dyn Fn(&Case) -> io::Result<Command>,
    /// Whether the runs print nothing.
    pub(crate) quiet: bool,
    /// The value of `--timeout`.
    pub(crate) timeout: Duration,
}

impl<Case: Serialize + DeserializeOwned> Starter<'_, Case> {
    /// Runs a benchmark, on rank 0.
    pub(crate) fn run(&self, case: Case) -> Ending {
        let ending = self.announce(case).and_then(|command| launch(command, self.quiet).map_err(cannot_start));
        ending.unwrap_or_else(|failure| Ending { failure: Some(failure), is_last: true, ..Ending::default() })
    }

    /// Has the other ranks start their parts of a case, and returns the command for rank 0's. Drop that once it has
    /// started: its copy of a socket would hide the child's death from the other rank.
    pub(crate) fn announce(&self, case: Case) -> Result<Command, Failure> {
        self.command(&self.name(case)?)
    }

    /// Only tells the other ranks which case is next.
    pub(crate) fn name(&self, case: Case) -> Result<Case, Failure> {
        interruption::check()?;
        Ok(match self.group {
            Some(group) => group.broadcast(Some(case))?.expect("rank 0's own"),
            None => case,
        })
    }

    /// Runs the cases that rank 0 does, until it is done. What becomes of them is its concern.
    pub(crate) fn follow(&self, group: &Group, in_place: impl Fn(&Case, &Group) -> bool) -> Result<(), Failure> {
        while let Some(case) = group.broadcast(None)? {
            if in_place(&case, group) {
                continue;
            }
            let accompanied =
                self.command(&case).and_then(|command| accompany(group, command, self.quiet).map_err(cannot_start));
            accompanied.inspect_err(|failure| group.abort(false, failure.text()))?;
        }
        Ok(())
    }

    fn command(&self, case: &Case) -> Result<Command, Failure> {
        let mut command = (self.command)(case).map_err(cannot_start)?;
        command.stdin(Stdio::null());
        self.group.map_or(Ok(()), |group| group.bequeath(&mut command))?;
        Ok(command)
    }
}

impl<Case> Drop for Starter<'_, Case> {
    fn drop(&mut self) {
        // A rank that cannot be told has ended.
        let _ = self.group.filter(|group| group.rank() == 0).map(|group| group.broadcast(None::<()>));
    }
}

/// Runs another rank of a case, until it ends or rank 0 has moved on without it.
fn accompany(group: &Group, command: Command, quiet: bool) -> io::Result<()> {
    // It prints nothing there, so the pipe tells only of its end.
    let mut child = spawn(command, "", [Stdio::piped(), if quiet { Stdio::null() } else { Stdio::inherit() }])?;
    child.stdout.iter().for_each(|pipe| group.sleep_beside(pipe));
    wait_at_most(&mut child, LAST_WORDS)?;
    child.kill().and_then(|()| child.wait()).map(drop)
}

fn launch(command: Command, quiet: bool) -> io::Result<Ending> {
    let (journal, path) = Journal::new()?;
    let streams = if quiet { [Stdio::null(), Stdio::piped()] } else { [Stdio::inherit(), Stdio::inherit()] };
    let child = spawn(command, &path, streams)?;
    let ward = Ward::new(&child);
    let ended = child.wait_with_output()?;
    drop(ward);

    let (mut runs, floors, has_end) = match journal.read() {
        Ok(record) => (record.runs, record.floors, true),
        Err(runs) => (runs, Vec::new(), false),
    };
    if ended.status.success() && has_end {
        return Ok(Ending { runs, floors, failure: None, is_last: false, was_killed: false });
    }
    let interrupted = interruption::check().err();
    let is_last = interrupted.is_some();
    let failure = interrupted.unwrap_or_else(|| failure_of(&ended));
    if let Some(run) = runs.last_mut().filter(|_| !has_end) {
        let why = if failure.messages.is_empty() { ended_with(ended.status) } else { failure.text() };
        (run.complete, run.error) = (false, Some(why));
    }
    Ok(Ending { runs, floors, failure: Some(failure), is_last, was_killed: !has_end })
}

fn failure_of(ended: &process::Output) -> Failure {
    let said = String::from_utf8_lossy(&ended.stderr);
    let messages = said.lines().filter_map(|line| line.strip_prefix("error: ")).map(String::from);
    let known = [Exit::Found, Exit::Usage, Exit::Unavailable, Exit::Broke];
    let exit = known.into_iter().find(|&exit| ended.status.code() == Some(exit as i32));
    let messages = messages.chain(exit.is_none().then(|| ended_with(ended.status))).collect();
    Failure { exit: exit.unwrap_or(Exit::Broke), messages }
}

fn ended_with(status: ExitStatus) -> String {
    format!("rank 0 ended with {status}")
}
