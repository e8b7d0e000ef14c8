//! Tests with an MPI library that corrupts data, crashes or hangs. The PMPI wrapper in `faulty.c` injects the faults.

use std::process::Command;
use std::sync::LazyLock;

use ferrybench_emulator::Emulator;
use serde_json::json;

use crate::labs::{HYDRA, OPEN_MPI};
use crate::support::{BENCHMARKS, Ferry, ferry, under};

/// Each launcher, with the path of `faulty.c` compiled for its MPI. The libraries are built on first use.
pub(super) static WRAPPED: LazyLock<[(&str, String); 2]> = LazyLock::new(|| {
    [(OPEN_MPI[0], "openmpi"), (HYDRA[0], "mpich")].map(|(launcher, name)| {
        let library = format!("{}/libfaulty-{name}.so", env!("CARGO_TARGET_TMPDIR"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/labs/mpi/faulty.c");
        let flags = ["-shared", "-fPIC", "-Wall", "-Werror", source, "-o", &library];
        assert!(Command::new(format!("mpicc.{name}")).args(flags).status().unwrap().success());
        (launcher, library)
    })
});

/// Returns the command for Open MPI and for MPICH, each with the wrapper set to inject `fault`.
fn with_fault(fault: &str, line: &str) -> [Ferry; 2] {
    WRAPPED.each_ref().map(|(launcher, library)| {
        under(launcher, &format!("{line} --mpi-library {library}")).with_variables([("FAULTY_MPI", fault)])
    })
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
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
            run.exits(0).says(calls).prints("# NOT A RESULT: the MPI library is wrapped by a test");
        }
    }
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn validation_detects_every_kind_of_corruption() {
    for (fault, found) in
        [("swap", "swapped"), ("flip", "flipped"), ("reply", "rank 0 holds wrong data"), ("overrun", "guard byte")]
    {
        for benchmark in BENCHMARKS {
            for run in with_fault(fault, &format!("ferry_{benchmark} --transport mpi -c -m 16K:32K -i 3 -x 0")) {
                assert_eq!(run.exits(1).says(found).rows()[0][2], "Fail");
            }
        }
    }
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_preloaded_wrapper_is_what_gets_called() {
    for (launcher, library) in &*WRAPPED {
        let launcher = format!("{launcher} env LD_PRELOAD={library} FAULTY_MPI=swap");
        under(&launcher, "ferry_latency --transport mpi -m 16K:16K -i 3").exits(1).prints("libfaulty-");
    }
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_stress_test_finds_the_one_setting_that_corrupts_data() {
    for (launcher, library) in &*WRAPPED {
        let options =
            "--transport mpi -m 0:32K -W 4 --duration 0.1 --seed 1 --json r.json --vary env:FAULTY_MPI=,swap,fine";
        let mut hunt = ferry(&format!("ferry verify H H {options} --mpi-library {library}"));
        hunt.command.args(["--launch", launcher]);
        let hunt = hunt.exits(1).prints("FAULTY_MPI=swap").prints("swapped");
        assert_eq!(
            hunt.listed("r.json", "hunts", &["/cells/0/outcome", "/cells/1/outcome", "/cells/2/outcome"]),
            ["pass fail pass"]
        );
    }
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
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
            let run = run.with_variables([("FAULTY_RANK", rank)]).exits(4).says(cause).prints("# INCOMPLETE: ");
            assert_eq!(
                (run.sizes(), &run.record()["complete"], &run.record()["rows"][0]["size"]),
                (vec![4096], &json!(false), &json!(4096))
            );
        }
    }
    for run in with_fault("error", "ferry matrix H H --transport mpi -m 8K:8K") {
        run.exits(4).says("MPI_Send failed with error");
    }
    for run in with_fault("boast", "ferry_latency --transport mpi -m 8:8 D H") {
        run.emulating(Emulator::with_gpus(1))
            .exits(4)
            .says("crashed with SIGSEGV inside MPI_Send; an MPI that is not CUDA-aware");
    }
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_library_that_aborts_on_one_rank_as_it_starts_exits_3() {
    for run in ["abort-in-init", "abort-again"]
        .into_iter()
        .flat_map(|fault| with_fault(fault, "ferry_latency --transport mpi"))
    {
        run.exits(3).says("rank 1: the MPI library aborted inside MPI_Init");
    }
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn a_suite_and_a_stress_test_keep_their_results_when_mpi_crashes() {
    for suite in with_fault("crash", "ferry suite --out out --buffers HH --transport shm,mpi -m 4K:8K -i 2") {
        let suite = suite.exits(4).says("latency H H mpi: rank 1: the MPI library (");
        let runs = suite.listed("out/results.json", "runs", &["/options/transport", "/complete"]);
        assert_eq!(runs, ["shm true", "shm true", "shm true", "mpi false"]);
    }
    for hunt in with_fault("crash", "ferry verify H H --transport shm,mpi -m 0:16K --duration 0.1 --json r.json") {
        let hunt = hunt.exits(4).says("crashed with SIGSEGV");
        assert_eq!(hunt.listed("r.json", "hunts", &["/cells/0/outcome", "/cells/1/outcome"]), ["pass broke"]);
    }
    for suite in with_fault("swap", "ferry suite --out out --buffers HH --transport mpi -m 4K:8K -i 2") {
        suite.exits(1).prints("Runs: 0 passed, 3 failed");
    }
}

#[test]
#[ignore = "needs scripts/labs/nodes"]
fn the_doctor_blames_the_mpi_library_when_the_native_transports_work() {
    let doctors =
        |fault| with_fault(fault, "ferry doctor --json f.json").map(|run| run.emulating(Emulator::with_gpus(2)));
    let control = "The driver tells device pointers from host pointers, and our own paths work between D D buffers \
                   (staged, ipc, resident). So the fault is in the MPI.";
    for doctor in doctors("boast") {
        let run = doctor.exits(4).prints("FAULT: the MPI breaks (D D)").prints("crashed with SIGSEGV").prints(control);
        run.then("ferry doctor --from f.json").exits(1).prints(control);
    }
    for doctor in doctors("swap") {
        doctor
            .exits(1)
            .prints("FAULT: the MPI delivers wrong data (H H)")
            .prints("warning: the MPI does not take device memory");
    }
    for doctor in doctors("error") {
        doctor.exits(4).prints("FAULT: the MPI breaks (H H)").prints("MPI_Send failed with error");
    }
}
