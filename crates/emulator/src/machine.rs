//! The emulated machine: described by a test, and read back inside the process under test.

use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

const VARIABLE: &str = "FERRY_EMULATED_MACHINE";

/// What the stand-in driver reports.
#[derive(Clone, Copy, Debug)]
pub struct Emulator {
    /// How many GPUs there are.
    pub gpus: u32,
    /// Whether they reach one another's memory.
    pub peer_access: bool,
    /// The driver's CUDA version, as `cuDriverGetVersion` gives it.
    pub version: u32,
    /// After how many operations the GPU faults; 0 for never.
    pub fault_after: u32,
}

pub(crate) static MACHINE: LazyLock<Emulator> = LazyLock::new(|| {
    let text = env::var(VARIABLE).expect("the emulator is only for tests, which describe its machine");
    let numbers: Vec<u32> = text.split(' ').map(|number| number.parse().expect("a number")).collect();
    Emulator { gpus: numbers[0], peer_access: numbers[1] != 0, version: numbers[2], fault_after: numbers[3] }
});

impl Emulator {
    /// A healthy machine whose GPUs reach one another.
    pub const fn with_gpus(gpus: u32) -> Self {
        Self { gpus, peer_access: true, version: 12_060, fault_after: 0 }
    }

    /// Makes `command` load the stand-in as its driver. Keep the folder until the command ends.
    #[must_use]
    pub fn install(self, command: &mut Command) -> TempDir {
        // Cargo leaves the library beside the test programs that depend on it.
        let library = env::current_exe().expect("a test program").with_file_name("libferrybench_emulator.so");
        let library = fs::canonicalize(library).expect("the emulator's library is built");
        let folder = tempfile::tempdir().expect("a temporary folder");
        symlink(library, folder.path().join("libcuda.so")).expect("a link to the emulator");
        let description = [self.gpus, self.peer_access.into(), self.version, self.fault_after].map(|n| n.to_string());
        command.env("LD_LIBRARY_PATH", folder.path()).env(VARIABLE, description.join(" "));
        folder
    }
}
