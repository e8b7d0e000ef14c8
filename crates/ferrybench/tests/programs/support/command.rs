//! Builds and starts the command line of a program under test.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::{env, fs};

use ferrybench_emulator::{GpuEmulator, Machine, NcclEmulator, OfiEmulator, Peripherals};
use ferrybench_system::ignores_signal;
use rustix::fs::{CWD, Mode, mkfifoat};
use signal_hook::consts::{SIGHUP, SIGINT};
use tempfile::TempDir;

use super::{FinishedCommand, RunningCommand, on_real_gpu};

/// A command that has not started yet, with its own temporary working directory.
pub(crate) struct TestCommand {
    pub(crate) command: Command,
    pub(crate) dir: TempDir,
    /// The command line, for assertion messages.
    pub(super) line: String,
    /// The directories of the emulator's libraries, which must exist until the command has ended.
    libraries: Vec<TempDir>,
    pub(super) is_on_one_cpu: bool,
}

/// Returns the path of a program under test. An absolute `name` is returned unchanged.
pub(crate) fn program(name: &str) -> PathBuf {
    let built = Path::new(env!("CARGO_BIN_EXE_ferry")).parent().unwrap();
    env::var_os("FERRY_TEST_PROGRAMS").map_or(built.into(), PathBuf::from).join(name)
}

/// Builds a command that runs `line` under `launcher`, such as `mpirun -np 2` or `prlimit --nofile=4`.
pub(crate) fn launched_by(launcher: &str, line: &str) -> TestCommand {
    let (mut launched, mut args) = (ferry(&format!("/usr/bin/env {launcher}")), line.split_whitespace());
    launched.command.arg(program(args.next().unwrap())).args(args);
    TestCommand { line: format!("{launcher} {line}"), ..launched }
}

/// Builds a command from a line that is split at whitespace, with no quoting. The first word names the program.
/// The command does not find the machine's libfabric or NCCL, so that no result depends on whether it has them.
pub(crate) fn ferry(line: &str) -> TestCommand {
    let (mut args, dir) = (line.split_whitespace(), tempfile::tempdir().unwrap());
    let mut command = Command::new(program(args.next().unwrap()));
    command.args(args).current_dir(&dir).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    OfiEmulator::hide_libfabric(&mut command);
    NcclEmulator::hide_nccl(&mut command);
    TestCommand { command, dir, line: line.into(), libraries: Vec::new(), is_on_one_cpu: false }
}

impl TestCommand {
    /// Gives both ranks the same GPU, real or emulated.
    pub(crate) fn with_gpu(mut self) -> Self {
        if !on_real_gpu() {
            return self.emulating(GpuEmulator::with_gpus(1));
        }
        self.command.args(["--gpus", "0,0"]);
        self
    }

    /// Runs the command with emulated CUDA and NVML libraries, even if the tests use a real GPU otherwise.
    pub(crate) fn emulating(mut self, machine: GpuEmulator) -> Self {
        self.libraries.push(machine.install(&mut self.command));
        self
    }

    /// Runs the command with the given emulated HCAs and GDRCopy library.
    pub(crate) fn with_peripherals(mut self, peripherals: Peripherals) -> Self {
        self.libraries.push(peripherals.install(&mut self.command));
        self
    }

    /// Runs the command with an emulated libfabric.
    pub(crate) fn with_libfabric(mut self, libfabric: OfiEmulator) -> Self {
        self.libraries.push(libfabric.install(&mut self.command));
        self
    }

    /// Runs the command with the emulated GPUs, NICs and sysfs of a whole node.
    pub(crate) fn on_machine(self, machine: Machine) -> Self {
        let command = self.with_peripherals(machine.peripherals).emulating(machine.gpus);
        machine.libfabric.into_iter().fold(command, Self::with_libfabric)
    }

    /// Runs the command with an emulated NCCL, which needs emulated GPUs.
    pub(crate) fn emulating_nccl(mut self, nccl: NcclEmulator) -> Self {
        self.libraries.push(nccl.install(&mut self.command));
        self
    }

    /// Binds all of the command's processes to one CPU. The ranks then yield instead of spinning, which nearly halves
    /// the CPU time of a short run. This is for commands that a test runs many times, and whose result does not depend
    /// on the ranks running at the same time. It has no effect with a real GPU, or for a test that has no slot.
    pub(crate) fn on_one_cpu(self) -> Self {
        Self { is_on_one_cpu: !on_real_gpu(), ..self }
    }

    pub(crate) fn with_env<'a>(mut self, variables: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        self.command.envs(variables);
        self
    }

    /// Creates a file, and its parent directories, in the command's working directory.
    pub(crate) fn with_file(self, name: &str, text: &str) -> Self {
        let path = self.dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        self
    }

    /// Creates a FIFO in the command's working directory. Opening it blocks forever, because it has no other end.
    pub(crate) fn with_fifo(self, name: &str) -> Self {
        mkfifoat(CWD, self.dir.path().join(name), Mode::RWXU).unwrap();
        self
    }

    /// Makes the dynamic loader block forever when the command loads libibverbs.
    pub(crate) fn with_hanging_libibverbs(self) -> Self {
        self.with_fifo("libibverbs.so.1").with_env([("LD_LIBRARY_PATH", ".")])
    }

    pub(crate) fn start(self) -> RunningCommand {
        // A test run in the background or under `nohup` ignores these signals, and its children would inherit that.
        // Installing a handler prevents it, because `exec` resets handled signals to their default action.
        for signal in [SIGINT, SIGHUP].into_iter().filter(|&signal| ignores_signal(signal)) {
            signal_hook::flag::register(signal, Arc::default()).unwrap();
        }
        RunningCommand::spawn(self)
    }

    /// Starts a benchmark and waits until it has printed its header. By then its ranks are connected and bound.
    pub(crate) fn start_and_await_header(self) -> RunningCommand {
        let mut running = self.start();
        running.await_line("# Size");
        running
    }

    /// Starts the command in its own process group, as a shell does, so that a test can signal the whole job.
    pub(crate) fn start_as_job(mut self) -> RunningCommand {
        self.command.process_group(0);
        self.start()
    }

    /// Runs the command to its end and asserts its exit code.
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> FinishedCommand {
        self.start().finish().assert_exit_code(Some(code))
    }
}
