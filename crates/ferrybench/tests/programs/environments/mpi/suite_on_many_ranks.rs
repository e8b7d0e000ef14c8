//! Tests of `ferry suite` under an MPI launcher with more than two ranks, and of its collective cases.

use std::thread;
use std::time::Duration;

use ferrybench_emulator::{GpuEmulator, Peripherals};
use rustix::process::{Signal, kill_process};
use serde_json::json;

use super::collectives::{LAUNCHERS, WRAPPERS};
use crate::environments::{OPEN_MPI, hydra_on, rank_pid};
use crate::support::{FinishedCommand, TestCommand, launched_by, status};

const SHORT: &str = "-m 8:16 -i 2 -x 0";

fn suite(launcher: &str, options: &str) -> TestCommand {
    launched_by(launcher, &format!("ferry suite --out out {options}"))
}

/// Returns the suite over MPI on three ranks of Open MPI and of MPICH, each with the wrapper set to inject `fault`.
fn with_fault(fault: &str, options: &str) -> [TestCommand; 2] {
    [0, 1].map(|mpi| {
        let options = format!("--buffers HH --transport mpi -i 2 -x 0 --mpi-library {} {options}", WRAPPERS[mpi]);
        suite(&LAUNCHERS[mpi], &options).with_env([("FAULTY_MPI", fault)])
    })
}

fn runs(suite: &FinishedCommand, pointers: &[&str]) -> Vec<String> {
    suite.json_fields("out/results.json", "runs", pointers)
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn three_ranks_run_the_pt2pt_cases_on_a_pair_and_five_collectives_on_all() {
    for launcher in &*LAUNCHERS {
        let command = suite(launcher, &format!("{SHORT} --buffers HH,DD --transport shm,mpi --expect limits"));
        let command = command.emulating(GpuEmulator::with_gpus(1)).with_peripherals(Peripherals::NONE);
        let run = command.with_file("limits", "H H latency at 8 at least 0 us, over shm").exits(0);
        let run = run.stdout_has("Note: of the 3 ranks, rank 0 on ").stdout_has("at least 0 us");
        let record = run.json("out/results.json");
        let sizes = record["runs"].as_array().unwrap().iter().map(|run| run["ranks"].as_array().unwrap().len());
        assert_eq!(sizes.collect::<Vec<_>>(), [2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 3]);
        let names = runs(&run, &["/benchmark"]).join(" ");
        assert_eq!(names, "latency bw bibw latency bw bibw allgather allreduce alltoall barrier bcast");
        let skipped = run.json_fields("out/results.json", "skipped", &["/benchmark", "/buffers", "/reason"]);
        for name in ["allgather", "allreduce", "alltoall", "bcast"] {
            let is_explained = |why: &String| why.starts_with(&format!("{name} D D")) && why.contains("not CUDA-aware");
            assert!(skipped.iter().any(is_explained), "{skipped:?}");
        }
        assert_eq!(record["suite"]["complete"], json!(true));
        run.then("ferry report out -o again.html").exits(0);
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn the_pair_spans_two_nodes_and_the_record_has_its_world_ranks() {
    let options = format!("{SHORT} --buffers HH --benchmark bw,bcast --transport tcp,mpi --require distinct-nodes");
    let run = suite(&hydra_on("node-a:2,node-b:1", 3), &options).exits(0);
    let pair = "rank 0 on node-a and rank 2 on node-b run the pt2pt cases";
    let run = run.stdout_has(pair);
    assert!(run.file("out/report.html").contains(pair));
    let places = runs(&run, &["/benchmark", "/options/transport", "/ranks/1/rank", "/ranks/1/host"]);
    assert_eq!(places, ["bw tcp 2 node-b", "bw mpi 2 node-b", "bcast mpi 1 node-a"]);
    run.then("ferry convert out").exits(0).stdout_has("node-b");
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn two_ranks_run_a_collective_only_if_it_is_named() {
    let options = format!("{SHORT} --buffers HH --transport mpi");
    let run = suite(OPEN_MPI[0], &options).exits(0);
    assert_eq!(runs(&run, &["/benchmark"]), ["latency", "bw", "bibw"]);
    assert!(!run.stdout.contains("pt2pt cases"));
    let run = suite(OPEN_MPI[0], &format!("{options} --benchmark ireduce,scatter --repeat 2")).exits(0);
    assert_eq!(runs(&run, &["/benchmark", "/repeat"]), ["scatter 1", "ireduce 1", "scatter 2", "ireduce 2"]);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_collective_above_the_memory_limit_is_skipped() {
    let run = suite(&LAUNCHERS[0], "--benchmark alltoall,barrier --buffers HH -m 256M:256M -i 2 -x 0").exits(0);
    let run = run.stdout_has("on 3 ranks a buffer has 768 MiB").stdout_has("1 passed, 0 failed or aborted, 1 skipped");
    assert_eq!(runs(&run, &["/benchmark"]), ["barrier"]);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn wrong_data_in_one_collective_exits_1_and_the_others_still_run() {
    for command in with_fault("flip", "--benchmark allreduce,scatter -m 64:64") {
        let run = command.exits(1).stderr_has("allreduce H H mpi: rank 2 holds wrong data");
        assert_eq!(runs(&run.stdout_has("Runs: 1 passed, 1 failed"), &["/benchmark"]), ["allreduce", "scatter"]);
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_rank_that_stops_in_a_collective_ends_the_suite_and_the_results_are_kept() {
    for command in with_fault("stop", "--benchmark latency,allgather,allreduce,bcast -m 4K:8K --timeout 2") {
        let run = command.exits(4).stderr_has("has not returned for 2 s");
        let saved = runs(&run, &["/benchmark", "/complete", "/rows/0/size"]);
        assert_eq!(saved, ["latency true 4096", "allgather true 4096", "allreduce false 4096"]);
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_rank_outside_the_pair_sleeps_past_the_timeout_and_a_signal_saves_the_results() {
    let options = "--buffers HH --benchmark latency --transport mpi -m 8:8 -i 1000000000 --timeout 3";
    let running = suite(&LAUNCHERS[0], options).start();
    running.await_path("out/.ferry-suite.lock");
    let switches = || status(rank_pid(2), "voluntary_ctxt_switches").unwrap();
    let sleeps_for = |seconds| {
        let before = switches();
        thread::sleep(Duration::from_secs(seconds));
        switches() == before
    };
    // A rank that waited for a control message in the usual way would wake all the time, and give up after 6 s.
    assert!((0..60).any(|_| sleeps_for(1)) && sleeps_for(6));
    kill_process(rank_pid(0), Signal::TERM).unwrap();
    let run = running.finish().stderr_has("interrupted by SIGTERM");
    assert_eq!(runs(&run, &["/benchmark", "/complete"]), ["latency false"]);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_one_sided_benchmark_runs_on_two_ranks_and_is_skipped_on_three() {
    let options = format!("{SHORT} --buffers HH --benchmark bcast,put_bw,fop_latency");
    assert_eq!(runs(&suite(OPEN_MPI[0], &options).exits(0), &["/benchmark"]), ["bcast", "put_bw", "fop_latency"]);
    let run = suite(&LAUNCHERS[0], &options).exits(0).stdout_has("needs a job of exactly 2 ranks");
    assert_eq!(runs(&run, &["/benchmark"]), ["bcast"]);
}
