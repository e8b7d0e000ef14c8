//! Detects that the program was called by an OSU name such as `osu_bw`, through a link or as a copy. It then measures
//! the user's MPI by default, as OSU does.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

const PREFIX: &str = "osu_";

/// Returns the name that this process was called by, if it starts with `osu_`.
pub(crate) fn get() -> Option<String> {
    let argv0 = env::args_os().next()?;
    Some(Path::new(&argv0).file_name()?.to_string_lossy().into_owned()).filter(|name| name.starts_with(PREFIX))
}

/// Returns the benchmark part of an OSU name, such as `bw` for `osu_bw`. ferrybench may not have that benchmark.
pub(crate) fn benchmark(name: &str) -> &str {
    name.strip_prefix(PREFIX).unwrap_or(name)
}

/// Passes the OSU name to a child as `argv[0]`, so that the child parses the same arguments in the same way.
pub(crate) fn pass_to_child(mut command: Command) -> Command {
    if let Some(name) = get() {
        command.arg0(name);
    }
    command
}

/// Returns a hint to append to an error about MPI. It is empty unless the program was called by an OSU name.
pub(crate) fn mpi_hint() -> String {
    get().map_or_else(String::new, |name| {
        format!(
            ". As {name}, this program measures your MPI by default. For ferrybench's own transports, add \
             --transport auto or set FERRY_TRANSPORT=auto"
        )
    })
}
