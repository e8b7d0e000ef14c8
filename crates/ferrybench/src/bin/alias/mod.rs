//! The `main` of `ferry_latency` and its siblings. Each replaces itself with `ferry`, which acts by the name that it is
//! called by. They stand in for symbolic links, which `cargo install` cannot create.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

const OWN_NAME: &str = env!("CARGO_BIN_NAME");
/// The exit code for a command that cannot run on this machine.
const UNAVAILABLE: u8 = 3;

/// Replaces this process with the `ferry` in the same directory. It returns only if that fails.
pub(crate) fn exec_ferry() -> ExitCode {
    let mut args = env::args_os();
    let called = PathBuf::from(args.next().unwrap_or_default());
    let own_path = env::current_exe().unwrap_or_default();
    let ferry = own_path.with_file_name("ferry");
    let mut command = Command::new(&ferry);
    // A link with any other name runs this program's benchmark. An OSU name is kept, because it also selects MPI.
    let name = called.file_name().unwrap_or_default().to_string_lossy();
    if name.starts_with("osu_") {
        command.arg0(&called).env("FERRY_LINK_TARGET", OWN_NAME);
    } else {
        command.arg0(if name == OWN_NAME { &called } else { Path::new(OWN_NAME) });
    }
    let error = command.args(args).exec();
    eprintln!("error: {OWN_NAME} needs the program {}: {error}. Copy or link ferry itself instead", ferry.display());
    ExitCode::from(UNAVAILABLE)
}
