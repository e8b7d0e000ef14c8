//! Starts this program again as a child process, so that a run gets new processes and cannot crash its supervisor.
//!
//! Such a run is called a child run. An environment variable marks its processes.

use std::ffi::{OsStr, OsString};
use std::process::{Child, Command, Stdio};
use std::{env, io};

use rustix::process::{Signal, set_parent_process_death_signal};

use super::journal::Journal;
use crate::shutdown::failure::{Exit, Failure};

/// The variable that marks a child run. Its value is the path of the run's journal, or empty if the run has none.
const CHILD_RUN_VARIABLE: &str = "FERRY_INTERNAL_FRESH";

/// Returns whether this process is a rank of a child run.
pub(crate) fn is_child_run() -> bool {
    env::var_os(CHILD_RUN_VARIABLE).is_some()
}

/// Asks the kernel to kill this process when its parent exits, so that a child run cannot outlive its supervisor.
pub(crate) fn exit_with_parent() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Returns a command that runs this program with `args` as a child run.
pub(crate) fn child_command(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(args).env(CHILD_RUN_VARIABLE, "");
    Ok(command)
}

/// Returns whether `command` was made by [`child_command`].
pub(crate) fn is_child_command(command: &Command) -> bool {
    command.get_envs().any(|(name, _)| name == CHILD_RUN_VARIABLE)
}

/// Formats each option that has a value as `--name=value`.
pub(crate) fn option_args(
    options: impl Iterator<Item = (&'static str, Option<String>)>,
) -> impl Iterator<Item = OsString> {
    options.filter_map(|(name, value)| Some(format!("--{name}={}", value?).into()))
}

/// Opens the journal of this child run, and makes this process exit with its supervisor. Only rank 0 calls it.
pub(crate) fn open_journal() -> io::Result<Journal> {
    exit_with_parent()?;
    Journal::open(env::var_os(CHILD_RUN_VARIABLE).unwrap_or_default().as_ref())
}

pub(crate) fn spawn_failure(error: io::Error) -> Failure {
    Failure::new(Exit::RuntimeError, format!("cannot start a run: {error}"))
}

/// Starts `command` as a child run. `journal_path` is empty for a rank that writes no journal.
pub(crate) fn spawn(mut command: Command, journal_path: &str, [stdout, stderr]: [Stdio; 2]) -> io::Result<Child> {
    command.env(CHILD_RUN_VARIABLE, journal_path).stdout(stdout).stderr(stderr).spawn()
}
