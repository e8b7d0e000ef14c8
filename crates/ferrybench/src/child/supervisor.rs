//! Starts runs in new processes and collects their results, for `--repeat`, `ferry suite` and the other tools. A *case*
//! is the value that selects what a child runs, such as an index into the cases of a suite. [`super`] explains the two
//! kinds of children, child runs and workers.
//!
//! If the supervisor runs alone, its child becomes rank 0 and starts the other ranks. If the supervisor is one of
//! several ranks, each of them starts one child, and the children form a new group with the same ranks. If its
//! children are a pair and there are more than two ranks, only rank 0 and its partner start one, and the others sleep.

use std::fs::File;
use std::io::{self, Seek};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use ferrybench_bootstrap::{ChildRanks, Group};
use ferrybench_record::command_filter::{recorded_arguments, recorded_launcher_message};
use ferrybench_system::{ProcessActivity, kill_process_tree};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::Pid;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::event::{self, Event};
use super::journal;
use super::monitor::Monitor;
use super::outcome::{ChildOutcome, MAX_QUOTED, WorkerOutcome};
use super::respawn::{self, spawn_failure};
use crate::shutdown::{ChildGuard, Failure, signals};

/// How long the child of a rank other than rank 0 has to exit after its run is over, before it is killed.
const EXIT_GRACE: Duration = Duration::from_secs(1);
/// How much longer than the timeout the other ranks wait for the next case. Rank 0 may first have to kill its child.
pub(crate) const EXTRA_TIMEOUT: Duration = Duration::from_secs(2);
/// How much longer than the timeout a rank may take to exit after rank 0 has died. A rank that hangs needs this time to
/// save its results.
const ORPHAN_GRACE: Duration = Duration::from_secs(4);

/// Starts child runs and workers. Rank 0 broadcasts each `Case`, and every rank builds the child's command from its own
/// options. Dropping the supervisor on rank 0 tells the other ranks that there are no more cases.
pub(crate) struct Supervisor<'a, Case = usize> {
    /// The supervising ranks, or `None` if this process runs alone.
    pub(crate) group: Option<&'a Group>,
    /// The only rank besides rank 0 that starts children. With `None`, every rank does.
    pub(crate) partner: Option<usize>,
    /// Builds the command of this rank's child for a case.
    pub(crate) command: &'a dyn Fn(&Case) -> io::Result<Command>,
    /// Whether the children's output is hidden from the user.
    pub(crate) quiet: bool,
    /// The value of `--timeout`.
    pub(crate) timeout: Duration,
}

impl<Case: Serialize + DeserializeOwned> Supervisor<'_, Case> {
    /// Runs one case as a child run and waits for it. Only rank 0 calls it.
    pub(crate) fn run(&self, case: Case) -> ChildOutcome {
        let command = self.broadcast_case(case).and_then(|case| self.command(&case));
        let outcome = command.and_then(|command| self.run_root_child(command).map_err(spawn_failure));
        let not_started = |failure| ChildOutcome { failure, stops_further_runs: true, ..Default::default() };
        outcome.map_err(Some).unwrap_or_else(not_started)
    }

    /// Runs one case as a child run with `count` ranks on each node of `pair`. The supervisor itself must have no group.
    /// The child's rank 0 is on the node of the rank `first`, which alone gets the outcome, and must send its peer a
    /// message afterwards. Collective over the pair.
    pub(crate) fn run_on_two_nodes(
        &self,
        case: &Case,
        pair: &Group,
        first: usize,
        count: usize,
    ) -> Result<Option<ChildOutcome>, Failure> {
        signals::check()?;
        let mut commands = (0..count).map(|_| self.command(case)).collect::<Result<Vec<_>, _>>()?;
        pair.pass_to_children(first, &mut commands)?;
        let (lowest, mut others) = (commands.remove(0), ChildRanks::default());
        for mut command in commands {
            command.stdout(Stdio::null()).stderr(Stdio::null());
            others.0.push(spawn(command).map_err(spawn_failure)?);
        }
        match pair.rank() == first {
            true => self.run_root_child(lowest).map(Some),
            false => self.run_non_root_child(pair, lowest).map(|()| None),
        }
        .map_err(spawn_failure)
    }

    /// Runs one case in a worker, and passes each of its results to `on_output`. The case's command starts either a
    /// rank directly, or a launcher that starts the ranks. Only rank 0 calls it.
    pub(crate) fn run_worker<T: DeserializeOwned + Send + 'static>(
        &self,
        case: Case,
        mut on_output: impl FnMut(T),
    ) -> Result<WorkerOutcome, Failure> {
        let mut command = self.command(&self.broadcast_case(case)?)?;
        let (launcher, is_launcher) = (respawn::launcher_of(&command), !respawn::is_child_command(&command));
        let program = recorded_arguments(&[command.get_program().to_string_lossy().into()]).concat();
        let cannot_start = |error| format!("cannot start {program}: {error}");
        let mut stderr = memory_file().map_err(cannot_start).map_err(Failure::runtime)?;
        command.stdout(Stdio::piped()).stderr(stderr.try_clone().map_err(cannot_start).map_err(Failure::runtime)?);
        let child = spawn(command).map_err(cannot_start).map_err(Failure::unavailable)?;
        let (_guard, mut failures) = (ChildGuard::new(&child), Vec::new());
        let monitor = Monitor::new(child).map_err(cannot_start).map_err(Failure::runtime)?;
        let status = monitor.wait(self.timeout, is_launcher, |event| match event {
            Event::Output(output) => on_output(output),
            Event::Failed(failure) => failures.push(failure),
            Event::KeepAlive => {}
        });
        let status = stderr.rewind().and(status).map_err(|error| format!("cannot end a launch: {error}"));
        let stderr = event::lines(stderr).filter(|line| line.contains(char::is_alphabetic)).take(MAX_QUOTED);
        let lines: Vec<_> = stderr.collect();
        let mut stderr: Vec<_> = lines.iter().map(|line| recorded_launcher_message(&launcher, line)).collect();
        if let Some(last) = (is_launcher && stderr != lines).then(|| stderr.last_mut()).flatten() {
            last.push_str("; to see the withheld words, run the launcher yourself");
        }
        Ok(WorkerOutcome { status: status.map_err(Failure::runtime)?, timeout: self.timeout, failures, stderr })
    }

    /// Broadcasts the next case to the other ranks without preparing a child. Fails if a signal has been caught.
    pub(crate) fn broadcast_case(&self, case: Case) -> Result<Case, Failure> {
        signals::check()?;
        let Some(group) = self.group else { return Ok(case) };
        Ok(group.broadcast(Some(case))?.expect("rank 0 receives its own value"))
    }

    /// Runs this rank's part of every case that rank 0 broadcasts, until rank 0 is done. Each case is first offered to
    /// `in_process`, which returns true if it has run the case itself, so that no child is needed. Only rank 0
    /// evaluates the results. The caller extends the group's timeout by at least [`EXTRA_TIMEOUT`].
    pub(crate) fn serve(&self, group: &Group, in_process: impl Fn(&Case, &Group) -> bool) -> Result<(), Failure> {
        let starts_children = self.partner.is_none_or(|partner| partner == group.rank());
        loop {
            // A rank outside the pair does not know how long a case takes. If rank 0 stalls, its partner ends the job.
            if !starts_children {
                group.sleep_until_message()?;
            }
            let Some(case) = group.broadcast(None)? else { return Ok(()) };
            if !in_process(&case, group) && starts_children {
                let run = |command| self.run_non_root_child(group, command).map_err(spawn_failure);
                self.command(&case).and_then(run).map_err(|failure| failure.abort(group))?;
            }
        }
    }

    /// Returns the command for this rank's child. Collective over the ranks that start children.
    fn command(&self, case: &Case) -> Result<Command, Failure> {
        let mut command = (self.command)(case).map_err(spawn_failure)?;
        command.stdin(Stdio::null());
        match (self.group, self.partner) {
            (Some(group), Some(partner)) => group.pass_pair_to_child(partner - group.rank(), &mut command)?,
            (Some(group), None) => group.pass_to_child(&mut command)?,
            (None, _) => {}
        }
        Ok(command)
    }

    /// Runs the child of a rank other than rank 0, until it exits or rank 0 has moved on to the next case.
    fn run_non_root_child(&self, group: &Group, mut command: Command) -> io::Result<()> {
        command.stdout(Stdio::null()).stderr(if self.quiet { Stdio::null() } else { Stdio::inherit() });
        let child = spawn(command)?;
        let (pid, child) = (Pid::from_child(&child), Monitor::<()>::new(child)?);
        // This timeout matters only if rank 0 does not move on, so it is longer than rank 0's timeouts.
        let child_timeout = self.timeout.saturating_add(EXTRA_TIMEOUT).saturating_mul(2);
        let ((done, closed_when_done), (sender, has_exited)) = (io::pipe()?, mpsc::channel());
        // The thread returns the child without reaping it, so that its process id stays valid here.
        thread::Builder::new().spawn(move || {
            child.watch(child_timeout, drop);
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

    /// Runs rank 0's child until it exits or stalls, and reads the results that it wrote to its journal.
    fn run_root_child(&self, mut command: Command) -> io::Result<ChildOutcome> {
        let journal = memory_file()?;
        respawn::pass_journal(&mut command, &journal);
        if self.quiet {
            command.stdout(Stdio::null()).stderr(Stdio::piped());
        }
        let mut child = spawn(command)?;
        let (guard, stderr) = (ChildGuard::new(&child), child.stderr.take());
        let (monitor, (sender, stderr_closed)) = (Monitor::<()>::new(child)?, mpsc::channel());
        let discard = move |mut stderr| move || sender.send(io::copy(&mut stderr, &mut io::sink()));
        stderr.map(discard).map(|discard| thread::Builder::new().spawn(discard)).transpose()?;
        let status = monitor.wait(self.timeout, false, drop)?;
        drop(guard);
        // The ranks that the child started have inherited its standard error. Wait until they have closed it, so that
        // the next run does not overlap with them.
        let _ = stderr_closed.recv_timeout(self.timeout.saturating_add(ORPHAN_GRACE));
        Ok(journal::read(journal).with_status(status.ok(), self.timeout, self.quiet))
    }
}

impl<Case> Drop for Supervisor<'_, Case> {
    fn drop(&mut self) {
        // The broadcast fails only if a rank has already exited, so its error is ignored.
        let _ = self.group.filter(|group| group.rank() == 0).map(|group| group.broadcast(None::<()>));
    }
}

/// Spawns `command` and drops it. The `Command` holds a copy of the socket that connects the child to the other ranks.
/// If that stayed open, they would not notice the child's death.
fn spawn(mut command: Command) -> io::Result<Child> {
    command.spawn()
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("ferry", MemfdFlags::CLOEXEC)?.into())
}
