//! Helpers that start a program in a temporary directory, signal its processes, and assert on its output and files.
//!
//! A typical test reads `ferry("ferry_bw -m 8").exits(0).stdout_has("Bandwidth")`.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use ferrybench_emulator::{GpuEmulator, Peripherals};
use ferrybench_system::{ignores_signal, process_tree};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use signal_hook::consts::{SIGHUP, SIGINT};
use tempfile::TempDir;

/// A lock that lets one test run programs at a time, because concurrent runs would busy-wait on the same cores.
static RUN_LOCK: Mutex<()> = Mutex::new(());
/// The time after which a polling wait fails the test. It is long enough that only a hang reaches it.
const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// The suffix of the `# Path` line of an intra-node path with at most one GPU. These are marked untested except on
/// x86-64.
pub(crate) const UNTESTED_SUFFIX: &str =
    if cfg!(target_arch = "x86_64") { "" } else { " [never run on real hardware]" };
/// A valid record with no runs, for tests that need an existing result file.
pub(crate) const EMPTY_RECORD: &str = r#"{"format":"ferrybench","format_version":1,"runs":[]}"#;
/// The benchmarks that run on exactly two ranks.
pub(crate) const BENCHMARKS: [&str; 3] = ["latency", "bw", "bibw"];

/// A command that has not started yet, with its own temporary working directory.
pub(crate) struct TestCommand {
    pub(crate) command: Command,
    pub(crate) dir: TempDir,
    /// The command line, for assertion messages.
    line: String,
    /// The directories of the emulator's libraries, which must exist until the command has ended.
    libraries: Vec<TempDir>,
}

/// A command that has started, with the output that has been read from it so far.
pub(crate) struct RunningCommand {
    test_command: TestCommand,
    child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    stdout_text: String,
    stderr: BufReader<ChildStderr>,
    stderr_text: String,
    _run_lock: Option<MutexGuard<'static, ()>>,
}

/// The output, exit status and working directory of a command that has ended.
pub(crate) struct FinishedCommand {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    pub(crate) dir: TempDir,
    pub(crate) code: Option<i32>,
    pub(crate) signal: Option<i32>,
    line: String,
}

/// Waits until no other test is running a program, and blocks other tests until the guard is dropped.
pub(crate) fn lock_runs() -> MutexGuard<'static, ()> {
    RUN_LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn on_real_gpu() -> bool {
    env::var("FERRY_TEST_GPU").is_ok_and(|gpu| gpu == "real")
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
pub(crate) fn ferry(line: &str) -> TestCommand {
    let (mut args, dir) = (line.split_whitespace(), tempfile::tempdir().unwrap());
    let mut command = Command::new(program(args.next().unwrap()));
    command.args(args).current_dir(&dir).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    TestCommand { command, dir, line: line.into(), libraries: Vec::new() }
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

    /// Takes the run lock and starts the command. The lock is held until the command has finished.
    pub(crate) fn start(self) -> RunningCommand {
        RunningCommand { _run_lock: Some(lock_runs()), ..self.start_unlocked() }
    }

    /// Starts the command in its own process group, as a shell does, so that a test can signal the whole job.
    pub(crate) fn start_as_job(mut self) -> RunningCommand {
        self.command.process_group(0);
        self.start()
    }

    /// Starts the command without taking the run lock. Use it when this test already holds the lock.
    pub(crate) fn start_unlocked(mut self) -> RunningCommand {
        // A test run in the background or under `nohup` ignores these signals, and its children would inherit that.
        // Installing a handler prevents it, because `exec` resets handled signals to their default action.
        for signal in [SIGINT, SIGHUP].into_iter().filter(|&signal| ignores_signal(signal)) {
            signal_hook::flag::register(signal, Arc::default()).unwrap();
        }
        let mut child = self.command.spawn().unwrap();
        let (stdout, stderr) = (child.stdout.take().map(BufReader::new), BufReader::new(child.stderr.take().unwrap()));
        RunningCommand {
            stdout,
            stderr,
            child,
            test_command: self,
            stdout_text: String::new(),
            stderr_text: String::new(),
            _run_lock: None,
        }
    }

    /// Runs the command to its end and asserts its exit code.
    #[track_caller]
    pub(crate) fn exits(self, code: i32) -> FinishedCommand {
        self.start().finish().exited(Some(code))
    }
}

impl RunningCommand {
    /// Reads standard error until a line contains `text`, and returns the first such line.
    pub(crate) fn await_stderr(&mut self, text: &str) -> String {
        while !self.stderr_text.contains(text) {
            assert_ne!(self.stderr.read_line(&mut self.stderr_text).unwrap(), 0, "{}", self.stderr_text);
        }
        self.stderr_text.lines().find(|line| line.contains(text)).unwrap().into()
    }

    /// Waits until a `--listen` command prints the address to connect to, and returns that address.
    pub(crate) fn await_address(&mut self) -> String {
        let connect_line = self.await_stderr("--connect");
        connect_line.split_whitespace().skip_while(|word| *word != "--connect").nth(1).unwrap().into()
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Reads standard output until a line starts with `start`, unless such a line has already been read.
    pub(crate) fn await_line(&mut self, start: &str) {
        if !self.stdout_text.lines().any(|line| line.starts_with(start)) {
            self.await_next_line(start);
        }
    }

    /// Reads standard output until a new line starts with `start`. Lines that were read earlier do not count.
    pub(crate) fn await_next_line(&mut self, start: &str) {
        let mut line = String::new();
        while !line.starts_with(start) {
            line.clear();
            if self.stdout.as_mut().unwrap().read_line(&mut line).unwrap() == 0 {
                self.stderr.read_to_string(&mut self.stderr_text).unwrap();
                panic!("{}: expected `{start}` in\n{}{}", self.test_command.line, self.stdout_text, self.stderr_text);
            }
            self.stdout_text += &line;
        }
    }

    /// Waits until the named file in the working directory exists and is not empty.
    pub(crate) fn await_file(&self, name: &str) {
        let is_filled = || fs::metadata(self.test_command.dir.path().join(name)).is_ok_and(|file| file.len() > 0);
        await_condition(is_filled, "it wrote nothing");
    }

    pub(crate) fn close_stdout(&mut self) {
        self.stdout = None;
    }

    /// Returns the process IDs of rank 0 and rank 1, for a run in which rank 0 has started rank 1.
    pub(crate) fn ranks(&self) -> [Pid; 2] {
        let children = self.children();
        assert_eq!(children.len(), 1, "rank 1 is one process of its own");
        [Pid::from_child(&self.child), children[0]]
    }

    /// Waits until the command has a child process, and returns its ID.
    pub(crate) fn await_child(&self) -> Pid {
        self.await_child_matching(|_| true)
    }

    fn await_child_matching(&self, predicate: impl Fn(&Pid) -> bool) -> Pid {
        let start = Instant::now();
        loop {
            if let Some(child) = self.children().into_iter().rfind(&predicate) {
                return child;
            }
            assert!(start.elapsed() < WAIT_TIMEOUT, "it started nothing");
        }
    }

    /// Waits for a child process that stays alive for half a second, and so is past its startup. Returns its ID.
    pub(crate) fn await_long_lived_child(&self) -> Pid {
        let start = Instant::now();
        loop {
            let child = self.await_child();
            thread::sleep(Duration::from_millis(500));
            if self.children().contains(&child) {
                return child;
            }
            assert!(start.elapsed() < WAIT_TIMEOUT, "nothing that it started has lasted");
        }
    }

    fn children(&self) -> Vec<Pid> {
        let parent = self.child.id().to_string();
        process_tree(self.pid()).into_iter().filter(|&pid| status(pid, "PPid").as_ref() == Some(&parent)).collect()
    }

    /// Waits for a two-rank run in child processes, and sends SIGSTOP to its first `count` ranks. Returns the process
    /// IDs of both ranks.
    pub(crate) fn stop_child_ranks(&self, count: usize) -> Vec<Pid> {
        loop {
            let ranks = process_tree(self.await_child());
            // A rank binds itself to one CPU only after it has connected to its peer.
            let is_bound =
                |&pid: &Pid| status(pid, "Cpus_allowed_list").is_some_and(|cpus| cpus.parse::<usize>().is_ok());
            if ranks.len() == 2 && ranks.iter().all(is_bound) {
                ranks[..count].iter().for_each(|&pid| _ = kill_process(pid, Signal::STOP));
                let state = || status(ranks[0], "State").unwrap_or("Z".into());
                await_condition(|| state().starts_with(['T', 'Z']), "it did not stop");
                if state().starts_with('T') {
                    return ranks;
                }
            }
        }
    }

    /// Returns the process ID of a rank, after that process has called `exec`. Stopping it any earlier would block its
    /// parent in the kernel, where no timeout applies.
    pub(crate) fn await_rank(&self, rank: usize) -> Pid {
        let identity = format!(r#"FERRY_INTERNAL_RANK={{"rank":{rank},"#);
        let has_identity = |pid: &Pid| {
            fs::read_to_string(format!("/proc/{}/environ", pid.as_raw_nonzero()))
                .is_ok_and(|all| all.contains(&identity))
        };
        if rank == 0 { self.pid() } else { self.await_child_matching(has_identity) }
    }

    pub(crate) fn signal(&self, rank: usize, signal: Signal) {
        kill_process(self.await_rank(rank), signal).unwrap();
    }

    /// Reads the remaining output and waits for the command. This also waits for every rank, because each one holds
    /// standard error open.
    pub(crate) fn finish(mut self) -> FinishedCommand {
        self.stdout.iter_mut().for_each(|stdout| _ = stdout.read_to_string(&mut self.stdout_text).unwrap());
        self.stderr.read_to_string(&mut self.stderr_text).unwrap();
        let (status, TestCommand { dir, line, .. }) = (self.child.wait().unwrap(), self.test_command);
        FinishedCommand {
            stdout: self.stdout_text,
            stderr: self.stderr_text,
            code: status.code(),
            signal: status.signal(),
            dir,
            line,
        }
    }
}

impl FinishedCommand {
    /// Asserts the exit code. `None` means that a signal killed the process.
    #[track_caller]
    pub(crate) fn exited(self, code: Option<i32>) -> Self {
        assert_eq!(self.code, code, "{}\n{}{}", self.line, self.stdout, self.stderr);
        self
    }

    /// Asserts that standard error contains `text`.
    #[track_caller]
    pub(crate) fn stderr_has(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{}: expected `{text}` in\n{}", self.line, self.stderr);
        self
    }

    /// Asserts that standard output contains `text`.
    #[track_caller]
    pub(crate) fn stdout_has(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "{}: expected `{text}` in\n{}", self.line, self.stdout);
        self
    }

    /// Asserts that standard output is empty, and that standard error has exactly one error and contains `cause`.
    #[track_caller]
    pub(crate) fn fails_with(self, cause: &str) -> Self {
        assert_eq!((self.stdout.as_str(), self.stderr.matches("error:").count()), ("", 1), "{}", self.line);
        self.stderr_has(cause)
    }

    /// Builds another command that runs in the same working directory.
    pub(crate) fn then(self, line: &str) -> TestCommand {
        let mut next = TestCommand { dir: self.dir, ..ferry(line) };
        next.command.current_dir(&next.dir);
        next
    }

    /// Returns the lines of standard output that do not start with `#`, split into columns.
    pub(crate) fn rows(&self) -> Vec<Vec<&str>> {
        self.stdout.lines().filter(|line| !line.starts_with('#')).map(|row| row.split_whitespace().collect()).collect()
    }

    /// Returns the message size of each printed row, in bytes.
    pub(crate) fn sizes(&self) -> Vec<usize> {
        self.rows().iter().map(|row| row[0].parse().unwrap()).collect()
    }

    pub(crate) fn file(&self, name: &str) -> String {
        fs::read_to_string(self.dir.path().join(name)).unwrap()
    }

    /// Returns one string for each item of a top-level array of a JSON file, such as `runs`. The string holds the
    /// values at the JSON `pointers`, separated by spaces and without quotes.
    pub(crate) fn json_fields(&self, file: &str, list: &str, pointers: &[&str]) -> Vec<String> {
        let record: Value = serde_json::from_str(&self.file(file)).unwrap();
        let item =
            |item: &Value| pointers.iter().map(|field| item.pointer(field).unwrap().to_string()).collect::<Vec<_>>();
        record[list].as_array().unwrap().iter().map(|each| item(each).join(" ").replace('"', "")).collect()
    }

    /// Returns the first run in the record that `--json r.json` wrote.
    pub(crate) fn recorded_run(&self) -> Value {
        serde_json::from_str::<Value>(&self.file("r.json")).unwrap()["runs"][0].take()
    }
}

/// Returns a field of `/proc/PID/status`, or `None` if the process no longer exists.
pub(crate) fn status(pid: Pid, field: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().into()))
}

/// Waits until a process has exited. A zombie counts as exited.
pub(crate) fn await_exit(pid: Pid) {
    await_condition(|| status(pid, "State").is_none_or(|state| state.starts_with('Z')), "a rank outlived its run");
}

fn await_condition(condition: impl Fn() -> bool, timeout_message: &str) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < WAIT_TIMEOUT, "{timeout_message}");
        thread::sleep(Duration::from_millis(5));
    }
}
