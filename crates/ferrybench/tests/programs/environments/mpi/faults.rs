//! Tests with an MPI library that corrupts data, crashes or hangs. The PMPI wrapper in `faulty.c` injects the faults.

use std::sync::LazyLock;

use ferrybench_emulator::GpuEmulator;
use serde_json::json;

use super::{build_library, source};
use crate::environments::{HYDRA, OPEN_MPI};
use crate::support::{BENCHMARKS, TestCommand, ferry, launched_by};

/// Each launcher, with the path of `faulty.c` compiled for its MPI. The libraries are built on first use.
static FAULTY_LIBRARIES: LazyLock<[(&str, String); 2]> = LazyLock::new(|| {
    [(OPEN_MPI[0], "openmpi"), (HYDRA[0], "mpich")].map(|(launcher, name)| {
        (launcher, build_library(&format!("mpicc.{name}"), &format!("libfaulty-{name}.so"), &[&source("faulty.c")]))
    })
});

/// Returns the command for Open MPI and for MPICH, each with the wrapper set to inject `fault`.
fn with_fault(fault: &str, line: &str) -> [TestCommand; 2] {
    FAULTY_LIBRARIES.each_ref().map(|(launcher, library)| {
        launched_by(launcher, &format!("{line} --mpi-library {library}")).with_env([("FAULTY_MPI", fault)])
    })
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn the_mpi_call_counts_match_osus() {
    // The untimed pass adds 16 single messages in each direction, or two windows of 3 messages.
    for (line, calls) in [
        ("latency", "rank 0: Send 116, Recv 116, Isend 0, Irecv 0, Waitall 0, of ints 0"),
        ("latency -T mpi_int", "rank 1: Send 116, Recv 116, Isend 0, Irecv 0, Waitall 0, of ints 116"),
        ("bw -W 3", "rank 0: Send 0, Recv 100, Isend 306, Irecv 6, Waitall 104, of ints 0"),
        ("bw -W 1", "rank 1: Send 100, Recv 0, Isend 16, Irecv 116, Waitall 132, of ints 0"),
        ("bibw -W 3", "rank 1: Send 0, Recv 0, Isend 306, Irecv 306, Waitall 204, of ints 0"),
        ("mbw_mr -W 3", "rank 0: Send 0, Recv 100, Isend 306, Irecv 6, Waitall 104, of ints 0; Barrier 201\n"),
        ("multi_lat", "rank 0: Send 116, Recv 116, Isend 0, Irecv 0, Waitall 0, of ints 0; Barrier 101\n"),
    ] {
        for run in with_fault("count", &format!("ferry {line} --transport mpi -m 8:8 -i 90 -x 10")) {
            run.exits(0).stderr_has(calls).stdout_has("# NOT A RESULT: the MPI library is wrapped by a test");
        }
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn validation_detects_every_kind_of_corruption() {
    for (fault, found) in
        [("swap", "swapped"), ("flip", "flipped"), ("reply", "rank 0 holds wrong data"), ("overrun", "guard byte")]
    {
        for benchmark in BENCHMARKS {
            for run in with_fault(fault, &format!("ferry_{benchmark} --transport mpi -c -m 16K:32K -i 3 -x 0")) {
                assert_eq!(run.exits(1).stderr_has(found).rows()[0][2], "Fail");
            }
        }
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_preloaded_wrapper_is_what_gets_called() {
    for (launcher, library) in &*FAULTY_LIBRARIES {
        let launcher = format!("{launcher} env LD_PRELOAD={library} FAULTY_MPI=swap");
        launched_by(&launcher, "ferry_latency --transport mpi -m 16K:16K -i 3").exits(1).stdout_has("libfaulty-");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_stress_test_finds_the_one_setting_that_corrupts_data() {
    for (launcher, library) in &*FAULTY_LIBRARIES {
        let options =
            "--transport mpi -m 0:32K -W 4 --duration 0.1 --seed 1 --json r.json --vary env:FAULTY_MPI=,swap,fine";
        let mut stress = ferry(&format!("ferry verify H H {options} --mpi-library {library}"));
        stress.command.args(["--launch", launcher]);
        let stress = stress.exits(1).stdout_has("FAULTY_MPI=swap").stdout_has("swapped");
        assert_eq!(
            stress.json_fields("r.json", "hunts", &["/cells/0/outcome", "/cells/1/outcome", "/cells/2/outcome"]),
            ["pass fail pass"]
        );
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn an_mpi_call_that_crashes_hangs_or_fails_is_reported_and_the_rows_are_kept() {
    for (fault, rank, cause) in [
        ("crash", "1", ") crashed with SIGSEGV inside MPI_Recv"),
        ("crash", "0", ") crashed with SIGSEGV inside MPI_Recv"),
        ("exit", "1", ") ended the process inside MPI_Recv"),
        ("quit", "1", ") ended the process inside MPI_Recv"),
        ("abort", "1", ") aborted inside MPI_Recv"),
        ("abort", "0", ") aborted inside MPI_Recv"),
        ("hang", "1", "has not returned for 2 s (--timeout)"),
        ("error", "0", "MPI_Send failed with error"),
    ] {
        for run in with_fault(fault, "ferry_latency --transport mpi -m 4K:8K -i 3 --timeout 2 --json r.json") {
            let run = run.with_env([("FAULTY_RANK", rank)]).exits(4).stderr_has(cause).stdout_has("# INCOMPLETE: ");
            assert_eq!(
                (run.sizes(), &run.recorded_run()["complete"], &run.recorded_run()["rows"][0]["size"]),
                (vec![4096], &json!(false), &json!(4096))
            );
        }
    }
    for run in with_fault("error", "ferry matrix H H --transport mpi -m 8K:8K") {
        run.exits(4).stderr_has("MPI_Send failed with error");
    }
    for run in with_fault("boast", "ferry_latency --transport mpi -m 8:8 D H") {
        run.emulating(GpuEmulator::with_gpus(1)).exits(4).stderr_has(
            "crashed with SIGSEGV inside MPI_Send, at size 8; this is typical of an MPI library that is given \
                device memory and is not CUDA-aware",
        );
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_library_that_aborts_on_one_rank_as_it_starts_exits_3() {
    for run in ["abort-in-init", "abort-again"]
        .into_iter()
        .flat_map(|fault| with_fault(fault, "ferry_latency --transport mpi"))
    {
        run.exits(3).stderr_has("rank 1: the MPI library aborted inside MPI_Init");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_suite_and_a_stress_test_keep_their_results_when_mpi_crashes() {
    for suite in with_fault("crash", "ferry suite --out out --buffers HH --transport shm,mpi -m 4K:8K -i 2") {
        let suite = suite.exits(4).stderr_has("latency H H mpi: rank 1: the MPI library (");
        let runs = suite.json_fields("out/results.json", "runs", &["/options/transport", "/complete"]);
        assert_eq!(runs, ["shm true", "shm true", "shm true", "mpi false"]);
    }
    for stress in with_fault("crash", "ferry verify H H --transport shm,mpi -m 0:16K --duration 0.1 --json r.json") {
        let stress = stress.exits(4).stderr_has("crashed with SIGSEGV");
        assert_eq!(stress.json_fields("r.json", "hunts", &["/cells/0/outcome", "/cells/1/outcome"]), ["pass broke"]);
    }
    for suite in with_fault("swap", "ferry suite --out out --buffers HH --transport mpi -m 4K:8K -i 2") {
        suite.exits(1).stdout_has("Runs: 0 passed, 3 failed");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn the_doctor_blames_the_mpi_library_when_the_native_transports_work() {
    let doctors =
        |fault| with_fault(fault, "ferry doctor --json f.json").map(|run| run.emulating(GpuEmulator::with_gpus(2)));
    let control = "The driver distinguishes device pointers from host pointers, and the built-in transports work \
        between D D buffers (staged, ipc, resident). So the fault is in the MPI library.";
    for doctor in doctors("boast") {
        let run = doctor
            .exits(4)
            .stdout_has("FAULT: the MPI library fails (D D)")
            .stdout_has("crashed with SIGSEGV")
            .stdout_has(control);
        run.then("ferry doctor --from f.json").exits(1).stdout_has(control);
    }
    for doctor in doctors("swap") {
        doctor
            .exits(1)
            .stdout_has("FAULT: the MPI library delivers wrong data (H H)")
            .stdout_has("warning: the MPI library does not accept device memory");
    }
    for doctor in doctors("error") {
        doctor.exits(4).stdout_has("FAULT: the MPI library fails (H H)").stdout_has("MPI_Send failed with error");
    }
}
