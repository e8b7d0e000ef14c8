//! The `main` of `ferry_latency` and its siblings. Each replaces itself with `ferry`, which selects the benchmark from
//! `argv[0]`. They exist because `cargo install` cannot create symbolic links.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, io};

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
    // This program may have been called through a symbolic link. An `osu_*` name stays in `argv[0]`, because it makes
    // MPI the default transport. Any other name is replaced with this program's own, which selects the benchmark.
    let name = called.file_name().unwrap_or_default().to_string_lossy();
    if name.starts_with("osu_") {
        command.arg0(&called).env("FERRY_LINK_TARGET", OWN_NAME);
    } else {
        command.arg0(if name == OWN_NAME { &called } else { Path::new(OWN_NAME) });
    }
    // If this program were installed as `ferry`, it would replace itself with itself forever.
    let error =
        if own_path == ferry { io::Error::other("that file is a copy of it") } else { command.args(args).exec() };
    eprintln!("error: {OWN_NAME} needs the program {}: {error}. Copy or link ferry itself instead", ferry.display());
    ExitCode::from(UNAVAILABLE)
}
