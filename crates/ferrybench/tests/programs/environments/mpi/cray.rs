//! Tests under a launcher whose ranks can find each other only through the vendor's MPI, such as Cray's PALS and ALPS.
//!
//! Hydra and MPICH simulate the launcher and Cray MPICH. A shell wrapper gives each rank the variables of PALS, and
//! hides Hydra's `PMI_FD` from everything except `MPI_Init`.

use std::os::unix::fs::symlink;
use std::process::Command;

use tempfile::TempDir;

use super::faults::FAULTY_LIBRARIES;
use crate::environments::HYDRA;
use crate::support::{TestCommand, ferry, program};

const SHORT: &str = "-m 8:8 -i 2";

/// Returns a directory for `LD_LIBRARY_PATH` in which the wrapped MPICH has the library name `libmpi.so.12`.
fn cray_mpich() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    symlink(&FAULTY_LIBRARIES[1].1, dir.path().join("libmpi.so.12")).unwrap();
    dir
}

/// Makes a command load the wrapped MPICH from `libraries`, and makes that library report Cray's version string.
fn as_cray(run: TestCommand, libraries: &TempDir) -> TestCommand {
    let banner = "MPI VERSION    : CRAY MPICH version 8.1.28";
    run.with_env([("LD_LIBRARY_PATH", libraries.path().to_str().unwrap()), ("FAULTY_BANNER", banner)])
}

fn under_pals(line: &str) -> TestCommand {
    let wrapper = r#"export PALS_RANKID=$PMI_RANK PALS_LOCAL_RANKID=0 HIDDEN_PMI_FD=$PMI_FD; unset PMI_FD; exec "$@""#;
    let (mut run, mut args) = (ferry(&format!("/usr/bin/env {} bash -c", HYDRA[1])), line.split(' '));
    run.command.args([wrapper, "bash"]).arg(program(args.next().unwrap())).args(args);
    run
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn every_command_bootstraps_through_cray_mpich() {
    let libraries = cray_mpich();
    let run = |line: &str| as_cray(under_pals(line), &libraries);
    run(&format!("ferry_bw {SHORT} --repeat 2")).exits(0).stdout_has("# Rank 1: host node-b").stdout_has("8 B: tcp (");
    run("ferry matrix H H -m 8:64").exits(0).stdout_has("node-b");
    run("ferry doctor --no-mpi").exits(0).stdout_has("node-b");
    let suite = run(&format!("ferry suite --out out --buffers HH --benchmark bw --transport tcp {SHORT}")).exits(0);
    assert!(suite.json_fields("out/results.json", "runs", &["/ranks/1/host"]).iter().all(|host| host == "node-b"));
    let stress = run("ferry verify H H --transport tcp -m 64 --duration 0.1 --json r.json").exits(0);
    assert_eq!(stress.cell_fields(&["/outcome", "/ranks/1/host"]), ["pass node-b"]);
    run("ferry_bw -c -m 8:8 --inject flip:1:0").exits(1).stderr_has("holds wrong data");
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_world_size_of_1_is_trusted_only_from_cray_mpich() {
    let libraries = cray_mpich();
    for options in ["", "--repeat 2"] {
        let alone = || ferry(&format!("ferry_bw {SHORT} {options}")).with_env([("ALPS_APP_PE", "0")]);
        as_cray(alone(), &libraries).exits(0).stdout_has("8 B: shm (");
        alone().exits(3).fails_with("does not match this launcher");
        as_cray(alone(), &libraries).with_env([("PMI_SIZE", "2")]).exits(3).fails_with("rank 0 of 1");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn the_gtl_library_is_loaded_when_gpu_support_is_enabled() {
    let libraries = cray_mpich();
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-xc", "/dev/null", "-Wl,--defsym=cray_gtl=0x1000", "-o"]);
    assert!(compile.arg(libraries.path().join("libmpi_gtl_cuda.so")).status().unwrap().success());
    for (value, code) in [("1", 0), ("0", 3)] {
        let variables = [("ALPS_APP_PE", "0"), ("FAULTY_MPI", "needs-gtl"), ("MPICH_GPU_SUPPORT_ENABLED", value)];
        as_cray(ferry(&format!("ferry_bw {SHORT}")), &libraries).with_env(variables).exits(code);
    }
}
