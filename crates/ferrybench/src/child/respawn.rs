//! Starts this program again as a child process, so that a run gets new processes and cannot crash its supervisor.
//!
//! An environment variable marks the processes of such a *child run*. The supervisor is the parent process.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::{self, Command};
use std::{env, io};

use rustix::process::{Signal, set_parent_process_death_signal};

use crate::shutdown::Failure;

/// The variable that marks a child run. Its value is the path of the run's journal (the file that receives its
/// results), or empty if the run has none.
const CHILD_RUN_VARIABLE: &str = "FERRY_INTERNAL_FRESH";

/// Returns whether this process is a rank of a child run, or of a worker that its supervisor started directly and not
/// through a launcher.
pub(crate) fn is_child_run() -> bool {
    env::var_os(CHILD_RUN_VARIABLE).is_some()
}

pub(super) fn journal_path() -> Option<OsString> {
    env::var_os(CHILD_RUN_VARIABLE).filter(|path| !path.is_empty())
}

/// Makes the process of `command` send its events to `journal`.
pub(super) fn pass_journal(command: &mut Command, journal: &File) {
    command.env(CHILD_RUN_VARIABLE, format!("/proc/{}/fd/{}", process::id(), journal.as_raw_fd()));
}

/// Asks the kernel to kill this process when its parent exits, so that a child run cannot outlive its supervisor.
pub(crate) fn exit_with_parent() -> Result<(), Failure> {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(|error| spawn_failure(error.into()))
}

/// Returns a command that runs this program with `args` as a child run.
pub(crate) fn child_command(args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(args).env(CHILD_RUN_VARIABLE, "");
    Ok(command)
}

/// Returns whether `command` was made by [`child_command`].
pub(super) fn is_child_command(command: &Command) -> bool {
    command.get_envs().any(|(name, _)| name == CHILD_RUN_VARIABLE)
}

/// Returns the words of `command` that come before this program. There are none unless a launcher starts it.
pub(super) fn launcher_of(command: &Command) -> Vec<String> {
    let (words, this_program) = ([command.get_program()].into_iter().chain(command.get_args()), env::current_exe());
    let launcher = words.take_while(|word| !this_program.as_ref().is_ok_and(|program| program == word));
    launcher.map(|word| word.to_string_lossy().into()).collect()
}

pub(crate) fn spawn_failure(error: io::Error) -> Failure {
    Failure::runtime(format!("cannot start a run: {error}"))
}
