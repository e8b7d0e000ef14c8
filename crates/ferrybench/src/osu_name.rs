//! Being called by one of OSU's names, through a link or as a copy. Such a program measures the user's MPI, as OSU does.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

const PREFIX: &str = "osu_";

/// The name that this process was called by, if it is of OSU's kind.
pub(crate) fn get() -> Option<String> {
    let called = env::args_os().next()?;
    Some(Path::new(&called).file_name()?.to_string_lossy().into_owned()).filter(|name| name.starts_with(PREFIX))
}

/// The benchmark that a name stands for, which need not be one of ours.
pub(crate) fn benchmark(name: &str) -> &str {
    name.strip_prefix(PREFIX).unwrap_or(name)
}

/// Gives the name to another process of this program, which reads the same command line.
pub(crate) fn pass_on(mut command: Command) -> Command {
    if let Some(name) = get() {
        command.arg0(name);
    }
    command
}

/// What to add to a message that says why MPI cannot be measured.
pub(crate) fn advice() -> String {
    get().map_or_else(String::new, |name| {
        format!(
            ". As {name}, this program measures your MPI by default. For ferrybench's own transports, add \
             --transport auto or set FERRY_TRANSPORT=auto"
        )
    })
}
