//! Tests that the failure of a child process reaches its parent as a structured message, regardless of what the child
//! writes to standard error.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::process::{Signal, kill_process};

use crate::support::ferry;

#[test]
fn a_launcher_cannot_hide_or_replace_the_failure_of_its_ranks() {
    let script = "\"$@\" 2>/dev/null; echo 'error: from the launcher' >&2; exit 1";
    let mut verify = ferry("ferry verify --transport mpi H H").with_file("launcher", script);
    verify.command.args(["--launch", "sh launcher"]);
    let run = verify.exits(3).stderr_has("none of the requested cases ran: transport mpi needs an MPI launcher");
    assert!(!run.stderr.contains("from the launcher"), "{}", run.stderr);
}

#[test]
fn a_suite_reports_what_rank_1_saw_when_rank_0_died() {
    let suite = ferry("ferry suite -o out --buffers HH --benchmark latency --transport shm -i 1000000000").start();
    kill_process(suite.stop_child_ranks(1)[0], Signal::KILL).unwrap();
    suite
        .finish()
        .assert_exit_code(Some(4))
        .stderr_has("latency H H shm: rank 0 died")
        .stderr_has("rank 0 exited with signal: 9");
}

#[test]
fn a_path_that_a_worker_request_cannot_hold_is_rejected() {
    for line in ["ferry verify --gdrcopy-library", "ferry doctor --gdrcopy-library"] {
        let mut command = ferry(line);
        command.command.arg(OsStr::from_bytes(b"lib\xff.so"));
        command.exits(2).stderr_has("the path of --gdrcopy-library is not UTF-8");
    }
}

#[test]
fn a_child_that_rejects_its_arguments_reports_why() {
    let suite = ferry("ferry suite -o out --transport mpi --benchmark bw --buffers HH -m 4G:4G");
    suite.exits(4).stderr_has("MPI counts elements in an int");
}
