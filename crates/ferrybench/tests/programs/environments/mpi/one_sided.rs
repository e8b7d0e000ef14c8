//! Tests of the one-sided benchmarks, over Debian's Open MPI and MPICH. The PMPI wrapper in `faulty_one_sided.c` injects
//! the faults and traces the calls.

use std::os::unix::fs::symlink;
use std::sync::LazyLock;

use ferrybench_emulator::GpuEmulator;
use ferrybench_harness::{Sizes, WorkloadInfo, synchronizations_of, workloads};
use ferrybench_record::BenchmarkFamily;
use itertools::iproduct;
use serde_json::json;

use super::{LAUNCHERS, build_library, source};
use crate::environments::{HYDRA, OPEN_MPI};
use crate::support::{FinishedCommand, TestCommand, ferry, is_soak, launched_by, program};

pub(super) const CREATIONS: [&str; 3] = ["create", "allocate", "dynamic"];

/// The wrapper, compiled for the MPI of each of the [`LAUNCHERS`].
static WRAPPERS: LazyLock<[String; 2]> = LazyLock::new(|| {
    let source = source("faulty_one_sided.c");
    ["openmpi", "mpich"]
        .map(|name| build_library(&format!("mpicc.{name}"), &format!("libfaulty-one-sided-{name}.so"), &[&source]))
});

pub(super) fn one_sided() -> impl Iterator<Item = &'static WorkloadInfo> {
    workloads().filter(|workload| workload.family == BenchmarkFamily::OneSided)
}

/// Returns each benchmark with each of its values of `-s`.
fn all_cases() -> impl Iterator<Item = (&'static WorkloadInfo, String)> {
    one_sided().flat_map(|info| synchronizations_of(info.benchmark()).iter().map(move |each| (info, each.to_string())))
}

/// Returns the command for the MPI with this index, with the wrapper set to inject `fault`.
fn with_fault(mpi: usize, fault: &str, line: &str) -> TestCommand {
    let line = format!("ferry {line} --json r.json --mpi-library {}", WRAPPERS[mpi % 2]);
    launched_by(LAUNCHERS[mpi % 2].0, &line).with_env([("FAULTY_MPI", fault)])
}

/// Runs a command that must fail validation, and asserts that one of its mismatches starts with `expected`: the rank, the
/// buffer, the sender, the kind and the offset.
#[track_caller]
fn finds(command: TestCommand, expected: &str) -> FinishedCommand {
    let run = command.exits(1).stdout_has("# FAILED: rank ");
    assert!(run.rows().last().unwrap().contains(&"Fail"), "{}", run.stdout);
    let rows = run.recorded_run()["rows"].take();
    let mismatches = rows.as_array().unwrap().last().unwrap()["verification"]["mismatches"].as_array().unwrap();
    let mut found = mismatches.iter().map(|mismatch| {
        ["rank", "buffer", "sender", "kind", "offset"].map(|key| mismatch[key].to_string().replace('"', "")).join(" ")
    });
    assert!(found.any(|found| found.starts_with(expected)), "expected `{expected}` in\n{}", run.stdout);
    run
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn every_benchmark_passes_with_every_synchronization_and_creation() {
    assert_eq!((one_sided().count(), all_cases().count()), (9, 50));
    for ((case, (info, synchronization)), (mpi, (launcher, _))) in
        iproduct!(all_cases().enumerate(), LAUNCHERS.into_iter().enumerate())
    {
        // Unless this is a soak test, the creations take turns. put_bibw has too few synchronizations for that.
        let takes_turns = !is_soak() && info.name != "put_bibw";
        for turn in 0..if takes_turns { 1 } else { CREATIONS.len() } {
            let creation = CREATIONS[(case + case / 6 + mpi + turn) % CREATIONS.len()];
            let options =
                format!("-w {creation} -s {synchronization} -c -i 2 -x 0 -m 20004:20004 -T all --json r.json");
            let run = launched_by(launcher, &format!("ferry {} {options}", info.name)).exits(0);
            let (rows, datatypes) = (run.rows(), if info.name == "cas_latency" { 2 } else { 3 });
            assert!(rows.len() == datatypes && rows.iter().all(|row| row[2] == "Pass"), "{}", run.stdout);
            assert_eq!(run.sizes()[..2], if info.sizes == Sizes::OneElement { [1, 4] } else { [20004; 2] });
            let params = json!({"window_creation": creation, "synchronization": synchronization});
            assert_eq!(run.recorded_run()["params"], params);
        }
    }
}

/// Returns the calls that OSU 7.4 makes on the window of each rank, in one warm-up and two timed iterations with `-W 2`.
pub(super) fn osu_calls(benchmark: &str, synchronization: &str) -> [String; 2] {
    let (operation, test) = benchmark.rsplit_once('_').unwrap();
    let op = if test == "latency" { format!(" {operation}") } else { format!(" {operation} {operation}") };
    let lock = |is_exclusive| if is_exclusive { " exclusive" } else { " shared" };
    let iterations = match (synchronization, test) {
        ("flush" | "flush_local", _) => {
            let (lock, iteration) = (lock(operation == "get_acc"), format!("{op} {synchronization}"));
            // This one call is not OSU's. It is outside the timer, and orders the warm-up before the timed loop.
            let extra =
                if synchronization == "flush_local" && ["put", "get"].contains(&operation) { " flush" } else { "" };
            return [format!("{lock}{iteration}{extra}{iteration}{iteration} unlock"), String::new()];
        }
        ("lock", _) => [format!("{}{op} unlock", lock(["get_acc", "fop", "cas"].contains(&operation))), String::new()],
        ("lock_all", _) => [format!(" lock_all{op} unlock_all"), String::new()],
        ("fence", "latency") => [format!(" fence{op} fence fence"), format!(" fence fence{op} fence")],
        ("fence", "bw") => [format!(" fence{op} fence"), " fence fence".into()],
        ("fence", _) => [(); 2].map(|()| format!(" fence{op} fence")),
        (_, "latency") => [format!(" start{op} complete post wait"), format!(" post wait start{op} complete")],
        (_, "bw") => [format!(" start{op} complete"), " post wait".into()],
        _ => [(); 2].map(|()| format!(" post start{op} complete wait")),
    };
    iterations.map(|iteration| iteration.repeat(3))
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn the_calls_and_their_order_are_osus() {
    for (case, (WorkloadInfo { name, .. }, synchronization)) in all_cases().enumerate() {
        let (creation, window) = (CREATIONS[case % CREATIONS.len()], if name.ends_with("bw") { "-W 2" } else { "" });
        let line = format!("{name} -w {creation} -s {synchronization} -m 8:8 -T mpi_int -i 2 -x 1 {window}");
        let mut run = with_fault(case + case / 6, "trace", &line).exits(0);
        for (rank, calls) in osu_calls(name, &synchronization).iter().enumerate() {
            run = run.stderr_has(&format!("rank {rank}: {creation}{calls} free\n"));
        }
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn osus_name_prints_osus_lines_between_two_nodes() {
    let links = tempfile::tempdir().unwrap();
    let link = links.path().join("osu_get_acc_latency");
    symlink(program("ferry"), &link).unwrap();
    // More iterations than a char can count show that the sum stays exact.
    let line = format!("{} -w dynamic -s pscw -m 0:1 -i 150 -x 2 -z50 --json r.json", link.display());
    let run = launched_by(HYDRA[1], &line).exits(0).stdout_has("host node-b").stdout_has(
        "# Window creation: MPI_Win_create_dynamic\n# Synchronization: MPI_Win_post/start/complete/wait\n\
         # Rank 0 Memory on HOST (H) and Rank 1 Memory on HOST (H)\n",
    );
    let run = run.stdout_has("# Datatype: MPI_CHAR.\n# Size          Latency (us)  P50 Tail Lat(us)\n");
    assert_eq!(run.sizes(), [0, 1]);
    let verification = run.recorded_run()["rows"][1]["verification"].take();
    assert_eq!([&verification["messages_moved"], &verification["messages_checked"]], [2 * 152, 2]);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn damage_to_one_operation_is_named_with_c() {
    let cases = [
        ("drop", "put_latency", "0", "1 window 0 missing 0"),
        ("drop", "put_latency -s pscw", "1", "0 window 1 missing 0"),
        ("drop", "put_bibw -W 4 -s fence", "1", "0 window 1 missing 2048"),
        ("flip", "put_bw -W 2 -s lock_all", "0", "1 window 0 bit flip 512"),
        ("overrun", "put_latency -s lock -w create", "0", "1 window 0 overrun 1024"),
        ("overrun", "get_latency -w dynamic", "0", "0 origin 1 overrun 1024"),
        ("shift", "get_latency -s flush_local", "0", "0 origin 1 misplaced 0"),
        ("stale", "get_latency -s fence", "1", "1 origin 0 stale 0"),
        ("scribble", "put_latency", "0", "0 origin 0 overwritten 0"),
        ("defer", "put_latency", "0", "1 window 0 missing 0"),
        ("defer", "put_latency -s flush_local", "0", "1 window 0 missing 0"),
        ("twice", "acc_latency -T mpi_int", "0", "1 window 0 counted twice"),
        ("drop", "acc_latency -s fence", "1", "0 window 1 missing 0"),
        ("stale", "get_acc_latency -T mpi_int", "0", "0 result 1 stale"),
        ("misfetch", "fop_latency -T mpi_int -s lock", "0", "0 result 1 bit flip 2"),
        ("misfetch", "cas_latency -T mpi_int -s pscw", "1", "1 result 0 bit flip 2"),
        ("drop", "cas_latency -T mpi_int", "0", "1 window 0 missing 0"),
    ];
    for (case, (fault, line, rank, expected)) in cases.into_iter().enumerate() {
        let command = with_fault(case, fault, &format!("{line} -c -m 1K:1K -i 5 -x 0"));
        finds(command.with_env([("FAULTY_RANK", rank), ("FAULTY_FIRST", "3"), ("FAULTY_LAST", "3")]), expected);
    }
    let swaps = with_fault(1, "always-swap", "cas_latency -T mpi_int -c -i 2 -x 0");
    finds(swaps, "1 window 0 overwritten 0").stderr_has("(timed iteration 2)");
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn without_c_the_timed_loop_cannot_pass_on_what_the_warm_up_left() {
    let cases = [
        ("put_latency -m 1:1", "3", "1 window 0 missing 0"),
        ("put_bw -W 2 -s flush_local -m 1K:1K", "5", "1 window 0 missing 0"),
        ("get_latency -s pscw -m 1:1", "3", "0 origin 1 missing 0"),
        ("get_bw -W 2 -s lock -m 1K:1K", "5", "0 origin 1 missing 0"),
        ("get_acc_latency -m 1K:1K", "3", "0 result 1 missing 0"),
        ("fop_latency -T mpi_int", "3", "0 result 1 missing 0"),
        ("cas_latency", "3", "0 result 1 missing 0"),
    ];
    for (case, (line, first_timed, expected)) in cases.into_iter().enumerate() {
        finds(
            with_fault(case, "drop", &format!("{line} -i 4 -x 2")).with_env([("FAULTY_FIRST", first_timed)]),
            expected,
        );
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn without_c_one_sum_that_is_lost_or_applied_twice_is_found() {
    let lines = ["acc_latency -m 16K:16K", "get_acc_latency -m 4:4 -T mpi_float", "fop_latency -T mpi_int"];
    let faults = [("drop", "1 window 0 missing"), ("twice", "1 window 0 counted twice")];
    for (case, (line, (fault, expected))) in iproduct!(lines, faults).enumerate() {
        let operation = (15 + case).to_string();
        let command = with_fault(case / 3, fault, &format!("{line} -i 30 -x 2"));
        finds(command.with_env([("FAULTY_FIRST", &*operation), ("FAULTY_LAST", &*operation)]), expected)
            .stderr_has("one of the operations before the last");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn gpu_buffers_are_filled_and_checked_by_kernels() {
    let on_gpu = |command: TestCommand| command.emulating(GpuEmulator::with_gpus(2));
    for line in [
        "put_bibw -W 3 -c MD MH",
        "get_bw -W 3 H MD",
        "get_acc_latency -w allocate -T mpi_float MD MD",
        "cas_latency M H",
    ] {
        let run = on_gpu(launched_by(HYDRA[0], &format!("ferry {line} -m 4K:8K -i 5 -x 1 --json r.json"))).exits(0);
        let run = run.stdout_has("managed memory on GPU").stdout_has("# Window creation: MPI_Win_create\n");
        let run = run.stdout_has("# Note: MPI_Win_allocate returns host memory");
        assert_eq!(run.recorded_run()["params"]["window_creation"], "create");
    }
    finds(on_gpu(with_fault(1, "flip", "put_latency -m 1K:1K -i 2 MD MD")), "1 window 0 bit flip 512");
    on_gpu(launched_by(OPEN_MPI[0], "ferry put_latency H D")).exits(3).fails_with("is not CUDA-aware");
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn what_the_library_or_the_machine_cannot_do_exits_3() {
    for mpi in 0..2 {
        let no_window = with_fault(mpi, "no-window", "put_latency").with_env([("FAULTY_RANK", "1")]).exits(3);
        no_window.stderr_has("cannot create a window of 8192 bytes: MPI_Win_allocate failed");
        with_fault(mpi, "unsupported", "fop_latency")
            .exits(3)
            .stderr_has("does not support this call: MPI_Fetch_and_op");
    }
    let small_shm = "mount -t tmpfs -o size=64M shm /dev/shm && exec \"$@\"";
    for (launcher, _) in LAUNCHERS {
        let command = launched_by(&format!("unshare --mount sh small-shm {launcher}"), "ferry put_bw");
        let run = command.with_file("small-shm", small_shm).exits(3);
        run.stderr_has("268443648 bytes").stderr_has("check the free space in /dev/shm");
    }
    launched_by(HYDRA[0], "ferry put_bw -m 1G -W 8192").exits(3).stderr_has("they need 25165824 MiB of host memory");
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn an_origin_that_fails_or_stops_ends_the_job_and_the_rows_are_kept() {
    let line = "put_latency -m 1:2 -i 2 -x 0 --timeout 2";
    let run = with_fault(0, "error", line).with_env([("FAULTY_FIRST", "3")]).exits(4).stderr_has("MPI_Put failed");
    assert_eq!(run.stderr_has("at size 2, in the timed loop").sizes(), [1]);
    let stopped =
        with_fault(1, "stop", &format!("{line} -s fence")).with_env([("FAULTY_RANK", "1"), ("FAULTY_FIRST", "3")]);
    assert_eq!(
        stopped.exits(4).stderr_has("MPI_Win_fence has not returned for 2 s (--timeout), at size 2").sizes(),
        [1]
    );
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_passive_target_waits_for_a_loop_that_is_longer_than_the_timeout() {
    assert_eq!(with_fault(1, "slow", "put_latency -m 1 -i 40 -x 0 --timeout 3").exits(0).sizes(), [1]);
}

#[test]
fn options_that_a_benchmark_lacks_are_usage_errors() {
    for (line, cause) in [
        ("put_bibw -s flush", "put_bibw has no -s flush; use pscw or fence"),
        ("cas_latency -T mpi_float", "MPI has no compare-and-swap of floats"),
        ("put_latency -W 2", "-W (--window-size) does not apply to put_latency"),
        ("put_bw -u 1", "-u (--validation-warmup) does not apply to put_bw"),
        ("get_bw --transport shm", "get_bw measures your MPI library"),
        ("latency -w create", "--win-options does not apply to latency"),
        ("allreduce -s fence", "--sync-option does not apply to allreduce"),
    ] {
        ferry(&format!("ferry {line}")).exits(2).fails_with(cause);
    }
}
