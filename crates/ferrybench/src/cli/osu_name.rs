//! The name that the program was called by (`argv[0]`), which may be that of a symbolic link or of a renamed copy.
//! `ferry_bw` and `osu_bw` both select the `bw` benchmark. Under an OSU name the program measures the user's MPI by
//! default, as OSU does.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use ferrybench_record::Benchmark;

/// Returns the file name of `argv[0]`.
pub(crate) fn program_name() -> String {
    let argv0 = env::args_os().next().unwrap_or_default();
    Path::new(&argv0).file_name().unwrap_or_default().to_string_lossy().into()
}

/// Returns the name that this process was called by, if it starts with `osu_`.
pub(crate) fn get() -> Option<String> {
    Some(program_name()).filter(|name| name.starts_with("osu_"))
}

/// Passes this process's `argv[0]` to a child, so that the child parses the same arguments in the same way.
pub(crate) fn pass_to_child(mut command: Command) -> Command {
    command.arg0(env::args_os().next().unwrap_or_default());
    command
}

/// Returns whether the program's name or its subcommand is that of a benchmark that has no transport other than MPI.
pub(crate) fn needs_mpi() -> bool {
    let of_program = program_name().split_once('_').map(|(_, name)| name.to_owned());
    let name = of_program.or_else(|| env::args_os().nth(1)?.into_string().ok());
    name.and_then(|name| Benchmark::try_from(name).ok()).is_some_and(|benchmark| benchmark.is_library_call())
}

/// Returns a hint to append to an error about MPI. It is empty unless the program was called by the OSU name of a
/// benchmark that has other transports.
pub(crate) fn mpi_hint() -> String {
    let advice = "For ferrybench's own transports, add --transport auto or set FERRY_TRANSPORT=auto";
    get()
        .filter(|_| !needs_mpi())
        .map_or_else(String::new, |name| format!(". As {name}, this program measures your MPI by default. {advice}"))
}
