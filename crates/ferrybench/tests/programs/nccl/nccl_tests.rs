//! Tests that the programs of nccl-tests pass on a correct NCCL with each of their flags, and print the right figures.

use std::time::Duration;

use ferrybench_emulator::{NcclEmulator, SlowRanks};
use itertools::{Itertools, iproduct};

use super::{PROGRAMS, on_processes, on_three_ranks, perf_rows};
use crate::support::{FinishedCommand, TestCommand, ferry, run_in_background};

/// Three sizes. At the first, a rank's block is empty, and at the last, the calls share a slot.
const SWEEP: &str = "-b 8 -e 8K -f 32 -n 3";
const DATATYPES: [&str; 12] =
    ["int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16", "f8e4m3", "f8e5m2"];
const OPERATORS: [&str; 6] = ["sum", "prod", "max", "min", "avg", "mulsum"];

/// Runs a command that must print `rows` rows without a wrong element.
#[track_caller]
fn passes(command: TestCommand, rows: usize) -> FinishedCommand {
    let run = command.exits(0).stdout_has("# Out of bounds values : 0 OK");
    // The result of an in-place sendrecv is not defined.
    let in_place = if run.stdout.contains("sendrecv_perf") { "N/A" } else { "0" };
    let wrong = perf_rows(&run).iter().map(|row| [row[8], row[12]]).collect_vec();
    assert_eq!(wrong, vec![["0", in_place]; rows], "{}", run.stdout);
    run
}

fn with_version(line: &str, version: u32) -> TestCommand {
    ferry(line).with_emulated_nccl(3, NcclEmulator { version, ..NcclEmulator::DEFAULT })
}

#[test]
fn every_program_has_the_columns_and_the_formulas_of_nccl_tests() {
    // Of 4000 B, each of three ranks has a share of 1328 B, which is a multiple of 16.
    for (program, label, bus_factor) in [
        ("all_reduce", "4000 1000 float sum -1", 4.0 / 3.0),
        ("reduce", "4000 1000 float sum 0", 1.0),
        ("broadcast", "4000 1000 float none 0", 1.0),
        ("sendrecv", "4000 1000 float sum -1", 1.0),
        ("reduce_scatter", "3984 332 float sum -1", 2.0 / 3.0),
        ("all_gather", "3984 332 float none -1", 2.0 / 3.0),
        ("alltoall", "3984 332 float none -1", 2.0 / 3.0),
        ("gather", "3984 332 float none 0", 2.0 / 3.0),
        ("scatter", "3984 332 float none 0", 2.0 / 3.0),
    ] {
        let run = passes(on_three_ranks(&format!("ferry {program}_perf -b 4000 -e 4000 --json r.json")), 1);
        assert_eq!(perf_rows(&run)[0][..5].join(" "), label, "{program}");
        let row = &run.recorded_run()["rows"][0];
        let [size, time, algbw, busbw] = ["/size", "/value", "/metrics/algbw", "/metrics/busbw"]
            .map(|key| row.pointer(key).unwrap().as_f64().unwrap());
        assert!((algbw * time - size).abs() < 1e-6 && (busbw / algbw - bus_factor).abs() < 1e-9, "{program}: {row}");
        assert_eq!(row["rank_times"]["mean_us"].as_array().unwrap().len(), 3);
    }
}

#[test]
fn every_reduction_passes_with_every_datatype_and_operator() {
    for program in &PROGRAMS[..3] {
        let run = passes(on_three_ranks(&format!("ferry {program}_perf -d all -o all -b 2001 -e 2001 -n 2 -w 0")), 72);
        let cases = perf_rows(&run).iter().map(|row| (row[2], row[3])).collect_vec();
        assert_eq!(cases, iproduct!(DATATYPES, OPERATORS).collect_vec());
    }
}

#[test]
fn every_other_program_passes_with_every_datatype() {
    for program in &PROGRAMS[3..] {
        let run = passes(on_three_ranks(&format!("ferry {program}_perf -d all -o all -b 2001 -e 2001 -n 2 -w 0")), 12);
        assert_eq!(perf_rows(&run).iter().map(|row| row[2]).collect_vec(), DATATYPES);
    }
}

#[test]
fn every_program_passes_in_graphs_in_groups_and_with_blocking_calls() {
    let flags = ["-G 2 -R 1", "-m 3 -u 3 -c 2", "-z 1 -y 1 --check-every-call"];
    for (program, flags) in iproduct!(PROGRAMS, flags) {
        passes(on_three_ranks(&format!("ferry {program}_perf {SWEEP} {flags}")), 3);
    }
    for flags in ["-z 2", "-z 3 -m 2", "-G 2 --check-every-call", "-R 2", "-x 1 -p 1", "-c 0 -w 0"] {
        passes(on_three_ranks(&format!("ferry all_reduce_perf {SWEEP} {flags}")), 3);
    }
}

#[test]
fn every_program_passes_with_several_gpus_in_a_process() {
    for program in PROGRAMS {
        passes(on_processes(&format!("ferry {program}_perf {SWEEP} -g 3"), 1, 3), 3);
        let in_graphs = ferry(&format!("ferry {program}_perf {SWEEP} -g 2 -G 1 -m 2 --ranks 2"));
        let run = passes(in_graphs.with_emulated_nccl(4, NcclEmulator::DEFAULT), 3);
        assert_eq!(run.stdout.matches("#  Rank ").count(), 4, "{}", run.stdout);
    }
}

#[test]
fn each_gpu_of_a_process_has_its_own_default_stream_and_windows() {
    let command = ferry(&format!("ferry all_gather_perf {SWEEP} -g 3 -y 1 -R 2"));
    let run = passes(command.with_emulated_nccl(4, NcclEmulator::DEFAULT).with_env([("NCCL_TESTS_DEVICE", "1")]), 3);
    let devices = run.stdout.lines().filter_map(|line| line.split(" device ").nth(1)?.split_whitespace().next());
    assert_eq!(devices.collect_vec(), ["1", "2", "3"]);
}

#[test]
fn every_rank_can_be_the_root() {
    for program in ["reduce", "broadcast", "gather", "scatter"] {
        let run = passes(on_three_ranks(&format!("ferry {program}_perf -b 3K -e 3K -n 3 -r -1")), 3);
        assert_eq!(perf_rows(&run).iter().map(|row| row[4]).collect_vec(), ["0", "1", "2"]);
    }
    on_three_ranks("ferry reduce_perf -r 3").exits(2).fails_with("-r names rank 3 as the root");
}

#[test]
fn a_split_job_runs_a_communicator_for_each_group() {
    for (variable, value, groups) in [
        ("NCCL_TESTS_SPLIT", "MOD 2", ["0", "1", "0", "1"]),
        ("NCCL_TESTS_SPLIT", "/ 3", ["0", "0", "0", "1"]),
        ("NCCL_TESTS_SPLIT_MASK", "2", ["0", "0", "2", "2"]),
    ] {
        let command = on_processes(&format!("ferry alltoall_perf {SWEEP}"), 4, 1).with_env([(variable, value)]);
        let run = passes(command, 3);
        let ranks = run.stdout.lines().filter(|line| line.starts_with("#  Rank "));
        assert_eq!(ranks.filter_map(|line| line.split_whitespace().nth(4)).collect_vec(), groups);
        assert_eq!(run.stdout.matches("\n# Group ").count(), 2, "{}", run.stdout);
    }
}

#[test]
fn the_time_of_a_slow_rail_is_recorded_for_its_group() {
    let nccl = NcclEmulator { slow: Some((SlowRanks::Gpu(3), Duration::from_millis(20))), ..NcclEmulator::DEFAULT };
    let command = ferry("ferry all_reduce_perf --ranks 4 -b 1K -e 1K -n 2 -w 0 --json r.json");
    let run = passes(command.with_emulated_nccl(4, nccl).with_env([("NCCL_TESTS_SPLIT_MASK", "0x1")]), 1);
    let group = &run.recorded_run()["rows"][0]["rank_times"]["groups"][1];
    // The process on GPU 3 waits for all of the delay, and is one of two in the mean.
    assert!(group["group"] == 1 && group["latency"].as_f64().unwrap() >= 10_000.0, "{group}");
}

#[test]
fn every_program_passes_on_nccl_2_18() {
    for program in PROGRAMS {
        passes(with_version(&format!("ferry {program}_perf {SWEEP} --ranks 3 -G 1"), 21_805), 3)
            .stdout_has("# NCCL: 2.18.5");
    }
    // This version has no 8-bit floats.
    passes(with_version("ferry all_reduce_perf -g 3 -b 1K -e 1K -n 1 -d all -o mulsum", 21_805), 10);
}

#[test]
fn what_a_version_lacks_is_refused_by_name() {
    for (flags, version, named) in [
        ("-R 1", 21_805, "ncclCommRegister"),
        ("-R 2", 22_605, "ncclCommWindowRegister"),
        ("-d f8e4m3", 22_304, "f8e4m3"),
        ("-x 1", 22_605, "CTAPolicy"),
    ] {
        with_version(&format!("ferry all_reduce_perf {SWEEP} --ranks 3 {flags}"), version).exits(3).fails_with(named);
    }
}

#[test]
fn ranks_can_share_a_gpu_on_old_and_new_versions() {
    for version in [22_809, 23_007] {
        let run = passes(with_version(&format!("ferry all_reduce_perf {SWEEP} --gpus 0,0"), version), 3);
        assert_eq!(run.stderr.contains("only as separate hosts"), version < 23_003, "{}", run.stderr);
    }
    with_version("ferry all_reduce_perf -g 2 --gpus 0,0", 22_809).exits(3).fails_with("needs NCCL 2.30.3");
}

#[test]
fn a_missing_gpu_or_library_is_reported() {
    with_version("ferry all_reduce_perf -g 4", 23_007).exits(3).fails_with("a rank needs GPU 3");
    let command = with_version("ferry all_reduce_perf --nccl-library missing.so", 23_007);
    command.exits(3).fails_with("NCCL cannot be loaded");
}

#[test]
fn an_average_below_the_required_bandwidth_fails() {
    let command = |required| {
        on_three_ranks(&format!("ferry all_reduce_perf {SWEEP}")).with_env([("NCCL_TESTS_MIN_BW", required)])
    };
    command("10000").exits(1).stdout_has(": 0 OK\n").stdout_has(" FAILED\n").stderr_has("NCCL_TESTS_MIN_BW");
    assert_eq!(passes(command("0"), 3).stdout.matches(" OK\n").count(), 2);
}

#[test]
fn the_library_of_the_python_environment_is_found() {
    let packages = tempfile::tempdir().unwrap();
    let library = packages.path().join("nvidia/nccl/lib/libnccl.so.2");
    std::fs::create_dir_all(library.parent().unwrap()).and_then(|()| std::fs::write(&library, "")).unwrap();
    let variables = [("FERRY_NCCL_LIBRARY", ""), ("PYTHONPATH", packages.path().to_str().unwrap())];
    // A library on the loader's path would come first.
    if !std::process::Command::new("/sbin/ldconfig")
        .arg("-p")
        .output()
        .is_ok_and(|out| String::from_utf8_lossy(&out.stdout).contains("libnccl"))
    {
        ferry("ferry all_reduce_perf").with_gpu().with_env(variables).exits(3).fails_with(library.to_str().unwrap());
    }
}

#[test]
fn processes_share_the_only_gpu_only_on_request() {
    let command =
        || ferry(&format!("ferry all_reduce_perf {SWEEP} --ranks 2")).with_emulated_nccl(1, NcclEmulator::DEFAULT);
    command().exits(3).fails_with("see only the same GPU");
    passes(command().with_env([("NCCL_TESTS_DEVICE", "0")]), 3).stdout_has("no link is measured");
}

#[test]
fn the_barrier_makes_no_allreduce_if_nccl_algo_may_exclude_it() {
    // The wrapper fails every in-place call, and only the allreduce of the barrier is one. NCCL is always emulated, because
    // the real one has PAT only between nodes.
    let command = |algorithm| {
        let variables = [("NCCL_ALGO", algorithm), ("FAULTY_MIN_BYTES", "4"), ("FAULTY_WHEN", "in-place")];
        ferry("ferry allgather --transport nccl -m 1K:1K -i 2 -x 1 --ranks 3")
            .with_emulated_nccl(3, NcclEmulator::DEFAULT)
            .with_nccl_fault("error")
            .with_env(variables)
    };
    command("PAT").exits(0);
    command("Ring").exits(4).stderr_has("ncclAllReduce failed");
}

#[test]
fn reductions_that_share_a_slot_in_one_group_are_checked_only_for_corruption() {
    let command = || on_three_ranks("ferry reduce_scatter_perf -b 3K -e 3K -n 1 -m 3 -o all -c 0 --json r.json");
    let record = passes(command(), 6).json("r.json");
    assert_eq!(record["runs"][0]["rows"][0]["verification"]["messages_checked"], 0);
    command().with_nccl_fault("flip").exits(1).stderr_has("out of place");
}

#[test]
fn a_slow_group_does_not_make_the_others_time_out_in_the_warm_up() {
    let _permit = run_in_background();
    let nccl = NcclEmulator { slow: Some((SlowRanks::Gpu(1), Duration::from_millis(200))), ..NcclEmulator::DEFAULT };
    let command = ferry("ferry all_reduce_perf -b 1K -e 1K -n 1 -w 25 -c 0 -T 3 --ranks 4").with_emulated_nccl(4, nccl);
    passes(command.with_env([("NCCL_TESTS_SPLIT_MASK", "1")]), 1);
}
