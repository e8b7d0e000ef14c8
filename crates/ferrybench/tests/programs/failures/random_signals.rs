//! Kills, stops or interrupts either rank at a seeded random moment of a size sweep. The other rank must report the
//! cause and exit with code 4 in time, and every printed row must be in the result files.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{fs, thread};

use fastrand::Rng;
use rustix::process::{Pid, Signal, getpid, kill_process, set_child_subreaper};

use crate::support::{
    FinishedCommand, RunningCommand, TestCommand, await_exit, ferry, in_parallel, is_soak, on_real_gpu,
};

const HOST_PATHS: [&str; 5] =
    ["H H", "--transport shm H H", "--host-memory pageable H H", "--transport tcp H H", "--transport tcp -c -u 0 H H"];
const DEVICE_PATHS: [&str; 6] = [
    "--transport resident D D",
    "--transport resident D H",
    "--transport resident H D",
    "--transport ipc D D",
    "--transport staged D D",
    "D H",
];
/// The options of a sweep that takes several seconds, so that the signal arrives well before its end.
const SWEEP: &str = "-T all -x 0 -i 500 --time-per-size 0.2 --json r.json --csv r.csv";
/// The time within which the manual says that a rank exits, after its peer has died or `--timeout` has passed.
const MAX_EXIT_DELAY: Duration = Duration::from_secs(2);

/// One random choice of benchmark, launch method, signal, target rank and moment.
#[derive(Debug)]
struct SignalCase {
    line: String,
    has_gpu: bool,
    uses_listen_connect: bool,
    victim: usize,
    signal: Signal,
    /// When to send the signal: the size whose row to wait for, if any, and the delay after that.
    moment: (Option<usize>, Duration),
    timeout: Duration,
}

/// A run whose two ranks have both started. It has a second command if it uses `--listen` and `--connect`.
struct StartedRun {
    first: RunningCommand,
    second: Option<RunningCommand>,
    ranks: [Pid; 2],
}

impl SignalCase {
    fn from_seed(seed: u64, paths: &[&str], has_gpu: bool) -> Self {
        let mut random = Rng::with_seed(seed);
        let line = format!(
            "ferry_{} {}",
            random.choice(["latency", "bw -W 4", "bibw -W 4"]).unwrap(),
            random.choice(paths).unwrap()
        );
        let signal = random.choice([Signal::KILL, Signal::KILL, Signal::INT, Signal::INT, Signal::STOP]).unwrap();
        let size = random.choice([None, Some(1), Some(4), Some(16)]).unwrap();
        // GPU initialization counts against `--timeout`, so a real GPU needs a longer one. Both are in milliseconds.
        let stall_timeout_ms = if has_gpu && on_real_gpu() { 4000 } else { 1200 };
        Self {
            line,
            has_gpu,
            // A listener cannot detect that its peer died before connecting, so such cases wait for a row first.
            uses_listen_connect: size.is_some() && random.bool(),
            victim: random.usize(..2),
            signal,
            moment: (size, Duration::from_micros(random.u64(..20_000))),
            timeout: Duration::from_millis(if signal == Signal::STOP { stall_timeout_ms } else { 100_000 }),
        }
    }

    fn command(&self, options: &str) -> TestCommand {
        let command = ferry(&format!("{} {options}", self.line));
        if self.has_gpu { command.with_gpu() } else { command }
    }

    fn start(&self) -> StartedRun {
        let rank = |options: &str| {
            self.command(&format!("{SWEEP} --timeout {} {options}", self.timeout.as_secs_f64())).start()
        };
        if !self.uses_listen_connect {
            let first = rank("");
            return StartedRun { ranks: [0, 1].map(|rank| first.await_rank(rank)), first, second: None };
        }
        let mut first = rank("--token secret --listen 127.0.0.1:0");
        let second = rank(&format!("--token secret --connect {}", first.await_address()));
        StartedRun { ranks: [first.pid(), second.pid()], first, second: Some(second) }
    }

    /// Runs and checks the case.
    fn run(&self) {
        let StartedRun { mut first, second, ranks } = self.start();
        if let Some(size) = self.moment.0 {
            first.await_line(&format!("{size} "));
        }
        thread::sleep(self.moment.1);

        kill_process(ranks[self.victim], self.signal).unwrap();
        let start = Instant::now();
        await_exit(ranks[1 - self.victim]);
        let is_stall = self.signal == Signal::STOP;
        let delay = start.elapsed().saturating_sub(if is_stall { self.timeout } else { Duration::ZERO });
        assert!(delay < MAX_EXIT_DELAY, "the survivor took {delay:?}");
        // A stopped rank 0 reaps its child once it is resumed, so the child's exit code must be read before that.
        let child_code = if self.victim == 0 && second.is_none() { zombie_exit_code(ranks[1]) } else { None };
        // A stopped rank is killed only by its parent rank. One that has no such parent must be resumed to exit.
        if is_stall && (self.uses_listen_connect || self.victim == 0) {
            kill_process(ranks[self.victim], Signal::CONT).unwrap();
        }

        let (first, second) = (first.finish(), second.map(RunningCommand::finish));
        ranks.into_iter().for_each(await_exit);
        let (code, stderr) = match (self.victim, &second) {
            (1, _) => (first.code, &first.stderr),
            (_, Some(second)) => (second.code, &second.stderr),
            (_, None) => (child_code, &first.stderr),
        };
        assert_eq!(code, Some(4), "{stderr}");
        let cause = format!("rank {}{}", self.victim, if is_stall { " for " } else { " died" });
        assert!(stderr.contains(&cause) && !stderr.contains("panicked"), "expected `{cause}` in\n{stderr}");
        self.check_files(&first);
        assert_eq!(self.command("-m 8:8 -i 2 -x 0").exits(0).sizes(), [8]);
    }

    /// Asserts that the result files contain every printed row and are marked incomplete.
    fn check_files(&self, run: &FinishedCommand) {
        let rank_0_killed = (self.victim, self.signal) == (0, Signal::KILL);
        let mut names = fs::read_dir(&run.dir).unwrap().map(|entry| entry.unwrap().file_name());
        assert!(rank_0_killed || names.all(|name| name == "r.json" || name == "r.csv"));
        let printed = run.sizes();
        if printed.is_empty() {
            return;
        }
        let record = run.json("r.json");
        let runs = record["runs"].as_array().unwrap();
        let rows = runs.iter().flat_map(|run| run["rows"].as_array().unwrap());
        let saved: Vec<_> = rows.map(|row| row["size"].as_u64().unwrap() as usize).collect();
        assert!(saved.starts_with(&printed), "{printed:?} were printed, and {saved:?} saved");
        assert!(runs.last().is_some_and(|last| last["complete"] == false && last["error"].is_string()));
        let csv = run.file("r.csv");
        assert!(csv.lines().count() > printed.len(), "{csv}");
        assert!(self.has_gpu || csv.lines().last().unwrap().contains(",incomplete,"), "{csv}");
        assert!(rank_0_killed || run.stdout.contains("# INCOMPLETE: "), "{}", run.stdout);
    }
}

/// Returns the exit code of a process that has exited but has not been reaped, or `None` if a signal killed it.
fn zombie_exit_code(zombie: Pid) -> Option<i32> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", zombie.as_raw_nonzero())).expect("rank 1 is a zombie");
    // The last field is the status in the form that `waitpid` returns.
    ExitStatus::from_raw(stat.split_whitespace().next_back().unwrap().parse().unwrap()).code()
}

/// Runs the cases for the seeds `0..count`, with `concurrency` of them in parallel. Unless `FERRY_TEST_SOAK` is set, it
/// runs only the first sixth of them.
fn run_cases(count: u64, concurrency: u64, paths: &[&str], has_gpu: bool) {
    let count = if is_soak() { count } else { count / 6 };
    // This process adopts a rank 1 whose parent has died, so that its exit code can be read.
    set_child_subreaper(Some(getpid())).unwrap();
    in_parallel(0..concurrency, |first_seed| {
        for seed in (first_seed..count).step_by(concurrency as usize) {
            // The case gets a thread of its own only so that a failure prints it.
            in_parallel([(seed, SignalCase::from_seed(seed, paths, has_gpu))], |(_, case)| case.run());
        }
    });
}

#[test]
fn with_host_buffers_the_survivor_exits_4_and_no_row_is_lost() {
    run_cases(200, 3, &HOST_PATHS, false);
}

#[test]
fn with_device_buffers_the_survivor_exits_4_and_no_row_is_lost() {
    run_cases(36, if on_real_gpu() { 1 } else { 2 }, &DEVICE_PATHS, true);
}
