//! This program again, as a run that another of its processes waits for.

use std::ffi::{OsStr, OsString};
use std::process::{Child, Command, Stdio};
use std::{env, io};

use rustix::process::{Signal, set_parent_process_death_signal};

use crate::failure::{Exit, Failure};
use crate::journal::Journal;

/// It holds the path of the run's journal, if it has one.
const VARIABLE: &str = "FERRY_INTERNAL_FRESH";

/// Whether this process is a rank of such a run.
pub(crate) fn is_this_run() -> bool {
    env::var_os(VARIABLE).is_some()
}

/// Makes rank 0 of such a run end with the process that waits for it.
pub(crate) fn end_with_starter() -> io::Result<()> {
    Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// This program, with other words.
pub(crate) fn this_program(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> io::Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(words).env(VARIABLE, "");
    Ok(command)
}

/// Whether [`this_program`] has made the command.
pub(crate) fn is_this_program(command: &Command) -> bool {
    command.get_envs().any(|(name, _)| name == VARIABLE)
}

/// The words for those options that have a value.
pub(crate) fn words(options: impl Iterator<Item = (&'static str, Option<String>)>) -> impl Iterator<Item = OsString> {
    options.filter_map(|(name, value)| Some(format!("--{name}={}", value?).into()))
}

/// That of this run, for rank 0.
pub(crate) fn journal() -> io::Result<Journal> {
    end_with_starter()?;
    Journal::open(env::var_os(VARIABLE).unwrap_or_default().as_ref())
}

pub(crate) fn cannot_start(error: io::Error) -> Failure {
    Failure::new(Exit::Broke, format!("cannot start a run: {error}"))
}

pub(crate) fn spawn(mut command: Command, journal: &str, [stdout, stderr]: [Stdio; 2]) -> io::Result<Child> {
    command.env(VARIABLE, journal).stdout(stdout).stderr(stderr).spawn()
}
