//! Makes a process under test load the emulator, and passes the configuration to it in an environment variable.

use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use serde::de::DeserializeOwned;
use tempfile::TempDir;

/// Links this library under each of `names` in a new directory, and prepends that to the command's `LD_LIBRARY_PATH`.
pub(super) fn install_as(names: &[&str], command: &mut Command) -> TempDir {
    const PATH: &str = "LD_LIBRARY_PATH";
    // Cargo puts the library in the same directory as the test executables that depend on it.
    let library = env::current_exe().expect("a test program").with_file_name("libferrybench_emulator.so");
    let library = fs::canonicalize(library).expect("the emulator's library is built");
    let directory = tempfile::tempdir().expect("a temporary folder");
    names.iter().try_for_each(|name| symlink(&library, directory.path().join(name))).expect("links to the emulator");
    let set = command.get_envs().find(|(name, _)| *name == PATH).and_then(|(_, path)| Some(path?.to_owned()));
    let rest = set.or(env::var_os(PATH));
    let path = [directory.path().to_owned()].into_iter().chain(rest.iter().flat_map(env::split_paths));
    command.env(PATH, env::join_paths(path).expect("a library path"));
    directory
}

/// Returns the configuration that the test put in the environment variable `name`.
pub(super) fn read_config<T: DeserializeOwned>(name: &str) -> T {
    let text = env::var(name).expect("the emulator is only for tests, which describe its machine");
    serde_json::from_str(&text).expect("a configuration")
}

/// Returns the directory that was installed last, which all processes of the command share.
pub(super) fn installed_directory() -> Option<PathBuf> {
    env::split_paths(&env::var_os("LD_LIBRARY_PATH")?).next()
}

/// Returns the value of an error counter that rises by 100 with each call, in whichever process of the command.
pub(crate) fn rising_count(name: &str) -> u32 {
    let path = installed_directory().expect("the emulator is installed").join(name);
    let mut calls = fs::File::options().create(true).append(true).open(path).expect("a file for the counter");
    calls.write_all(b".").and_then(|()| calls.metadata()).map(|file| 100 * file.len() as u32).expect("a counter")
}
