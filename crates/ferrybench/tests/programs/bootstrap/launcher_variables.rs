//! Tests of single-node launches in which the ranks get only environment variables, with no PMI service. The tests set
//! those variables themselves. Tests with real launchers are under `environments`.

use std::fs;

use ferrybench_emulator::GpuEmulator;
use rustix::process::Signal;
use rustix::thread::gettid;
use serde_json::json;

use crate::support::{FinishedCommand, TestCommand, ferry};

/// Builds one task's command with the variables that `srun --mpi=none` sets. `local` is its node-local rank.
pub(crate) fn slurm_task(line: &str, rank: usize, local: usize, tasks: usize) -> TestCommand {
    // The ranks find each other by the job ID, so each test's thread needs its own.
    let job = gettid().as_raw_nonzero().to_string();
    let [rank, local, tasks] = [rank, local, tasks].map(|number| number.to_string());
    ferry(line).with_env([
        ("SLURM_JOB_ID", &*job),
        ("SLURM_STEP_ID", "0"),
        ("SLURM_PROCID", &rank),
        ("SLURM_LOCALID", &local),
        ("SLURM_STEP_NUM_TASKS", &tasks),
        ("SLURM_STEP_NUM_NODES", "1"),
        ("SLURM_STEP_NODELIST", "localhost"),
        // An empty PATH keeps the program from calling a real `scancel` with this made-up job ID.
        ("PATH", ""),
    ])
}

/// Runs all tasks at once and returns rank 0's output. Asserts that all exit with `code` and only rank 0 prints.
pub(crate) fn run_tasks(code: i32, tasks: impl IntoIterator<Item = TestCommand>) -> FinishedCommand {
    let mut tasks = tasks.into_iter();
    let (first, others) = (tasks.next().unwrap().start(), tasks.map(TestCommand::start).collect::<Vec<_>>());
    for other in others {
        let other = other.finish().assert_exit_code(Some(code));
        assert_eq!((&*other.stdout, &*other.stderr), ("", ""));
    }
    first.finish().assert_exit_code(Some(code))
}

/// Runs one command line as a simulated Slurm job step with the given number of tasks.
fn run_step(code: i32, line: &str, tasks: usize) -> FinishedCommand {
    run_tasks(code, (0..tasks).map(|rank| slurm_task(line, rank, rank, tasks)))
}

#[test]
fn only_rank_0_prints() {
    assert_eq!(run_step(0, "ferry_bw -m 2 -i 2 --repeat 2", 2).sizes(), [1, 2, 1, 2]);
    run_step(0, "ferry_bw --help", 2).stdout_has("Usage");
    run_step(1, "ferry_bw -c -m 2 --inject flip:1:0", 2).stderr_has("holds wrong data");
    run_step(2, "ferry_bw -m lots", 2).fails_with("not a size");
    run_step(2, "ferry_bw --json no/such/folder", 2).fails_with("cannot write");
    run_step(3, "ferry_bw --transport ipc", 2).fails_with("it needs a device buffer");
    run_step(3, "ferry_bw", 3).fails_with("this command needs 2 ranks, but the launcher started 3");
    run_step(3, "ferry_mbw_mr", 3).fails_with("this command needs an even number of ranks");
    run_step(2, "ferry_mbw_mr --ranks 2", 4).fails_with("is for 2 ranks, and 4 were started");
    assert_eq!(
        run_step(0, "ferry_multi_lat -m 1 -i 2 --repeat 2", 4).stdout_has("this run does not measure MPI").sizes(),
        [1, 1]
    );
}

#[test]
fn one_ranks_bad_command_line_stops_the_other() {
    run_tasks(2, [slurm_task("ferry_bw", 0, 0, 2), slurm_task("ferry_bw -m lots", 1, 1, 2)])
        .fails_with("rank 1: invalid value 'lots'");
}

#[test]
fn a_single_task_starts_its_own_peer() {
    assert_eq!(slurm_task("ferry_bw -m 2 -i 2", 0, 0, 1).exits(0).sizes(), [1, 2]);
}

#[test]
fn the_gpu_follows_the_local_rank() {
    let line = "ferry_latency -m 1 -i 1 -x 0 --json r.json D D";
    let record = run_tasks(
        0,
        [(0, 5), (1, 1)].map(|(rank, local)| slurm_task(line, rank, local, 2).emulating(GpuEmulator::with_gpus(3))),
    )
    .recorded_run();
    assert_eq!([0, 1].map(|rank| record["ranks"][rank]["gpu"]["index"].clone()), [json!(2), json!(1)]);
}

#[test]
fn a_rank_that_never_connects_is_named() {
    slurm_task("ferry_bw --timeout 0.2", 0, 0, 2).exits(4).fails_with("rank 1 of 2 did not connect");
    slurm_task("ferry_bw --timeout 0.2", 1, 1, 2).exits(4).fails_with("rank 1 did not reach rank 0");
    let wrapped = ferry("ferry_bw").with_env([("PMI_FD", "77"), ("PMI_RANK", "0"), ("PMI_SIZE", "2")]);
    wrapped.exits(3).fails_with("PMI_FD is 77, which is not an open socket");
}

#[test]
fn every_command_exits_3_under_a_launcher_that_it_cannot_bootstrap_from() {
    let commands = ["ferry_bw", "ferry_mbw_mr --repeat 2", "ferry suite --out out", "ferry doctor", "ferry matrix"];
    for line in commands.into_iter().chain(["ferry verify", "ferry tune --out profile", "ferry limits"]) {
        for (name, value) in
            [("PALS_RANKID", "0"), ("ALPS_APP_PE", "1"), ("OMPI_COMM_WORLD_SIZE", "2"), ("PBS_TASKNUM", "2")]
        {
            let run = ferry(line).with_env([(name, value)]).exits(3).fails_with(&format!("({name} is set)"));
            assert_eq!(fs::read_dir(&run.stderr_has("--listen and --connect").dir).unwrap().count(), 0);
        }
    }
}

#[test]
fn listen_and_connect_work_under_an_unsupported_launcher() {
    let copy = |rank, side: &str| {
        ferry(&format!("ferry_bw -m 2 -i 2 --repeat 2 --token secret {side}")).with_env([("PALS_RANKID", rank)])
    };
    let mut listener = copy("0", "--listen 127.0.0.1:0").start();
    copy("1", &format!("--connect {}", listener.await_address())).exits(0);
    assert_eq!(listener.finish().assert_exit_code(Some(0)).sizes(), [1, 2, 1, 2]);
}

#[test]
fn a_running_rank_has_no_listening_socket() {
    let running = ferry("ferry_latency -i 1000000000 --transport tcp").start_and_await_header();
    let lines = |table: &str| fs::read_to_string(format!("/proc/net/{table}")).unwrap_or_default();
    let (tcp, unix) = (lines("tcp") + &lines("tcp6"), lines("unix"));
    let field = |line: &str, index| line.split_whitespace().nth(index).unwrap_or_default().to_owned();
    // State 0A is TCP_LISTEN, and the flag 00010000 marks a listening Unix socket.
    let listening = tcp.lines().filter(|line| field(line, 3) == "0A").map(|line| field(line, 9));
    let listening =
        listening.chain(unix.lines().filter(|line| field(line, 3) == "00010000").map(|line| field(line, 6)));
    let listening: Vec<_> = listening.map(|inode| format!("socket:[{inode}]")).collect();
    for rank in running.ranks() {
        let open = fs::read_dir(format!("/proc/{}/fd", rank.as_raw_nonzero())).unwrap();
        let open: Vec<_> =
            open.map(|entry| fs::read_link(entry.unwrap().path()).unwrap().display().to_string()).collect();
        assert!(
            open.iter().any(|file| file.starts_with("socket:")) && !open.iter().any(|file| listening.contains(file))
        );
    }
    running.signal(1, Signal::KILL);
    running.finish().assert_exit_code(Some(4));
}
