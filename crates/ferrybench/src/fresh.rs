//! A benchmark in fresh processes, for `--repeat` and `ferry suite`.
//!
//! The new rank 0 is this program again. Its standard input is a file in memory, to which it writes its record.

use std::env;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use ferrybench_results::record::{Record, Run};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::failure::{Exit, Failure};

const VARIABLE: &str = "FERRY_INTERNAL_FRESH";

/// How such a run ended.
pub(crate) struct Ending {
    pub(crate) run: Option<Run>,
    /// Its messages are those that have not been shown.
    pub(crate) failure: Option<Failure>,
}

/// Whether this process is a rank of such a run.
pub(crate) fn is_this_run() -> bool {
    env::var_os(VARIABLE).is_some()
}

/// The file for the record. The rank that takes it ends with the process that waits for it.
pub(crate) fn record_file() -> io::Result<File> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// Runs this program with these words. A `quiet` run prints nothing.
pub(crate) fn run(words: impl IntoIterator<Item = impl AsRef<OsStr>>, quiet: bool) -> Ending {
    let broke = |error| Some(Failure::new(Exit::Broke, format!("cannot start a run: {error}")));
    launch(words, quiet).unwrap_or_else(|error| Ending { run: None, failure: broke(error) })
}

fn launch(words: impl IntoIterator<Item = impl AsRef<OsStr>>, quiet: bool) -> io::Result<Ending> {
    let mut file = File::from(memfd_create("record", MemfdFlags::CLOEXEC)?);
    let (stdout, stderr) = if quiet { (Stdio::null(), Stdio::piped()) } else { (Stdio::inherit(), Stdio::inherit()) };
    let mut command = Command::new(env::current_exe()?);
    let ended =
        command.args(words).env(VARIABLE, "1").stdin(file.try_clone()?).stdout(stdout).stderr(stderr).output()?;

    file.rewind()?;
    let run = serde_json::from_reader(BufReader::new(file)).ok().and_then(|mut record: Record| record.runs.pop());
    let said = String::from_utf8_lossy(&ended.stderr);
    let mut messages: Vec<_> = said.lines().filter_map(|line| line.strip_prefix("error: ")).map(String::from).collect();
    let known = [Exit::Found, Exit::Usage, Exit::Unavailable, Exit::Broke];
    let exit = known.into_iter().find(|&exit| ended.status.code() == Some(exit as i32));
    if ended.status.success() && run.is_some() {
        return Ok(Ending { run, failure: None });
    }
    messages.extend(exit.is_none().then(|| format!("rank 0 ended with {}", ended.status)));
    Ok(Ending { run, failure: Some(Failure { exit: exit.unwrap_or(Exit::Broke), messages }) })
}
