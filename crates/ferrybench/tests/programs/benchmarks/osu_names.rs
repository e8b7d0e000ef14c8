//! Tests of the programs when they are called through links with OSU's names and no MPI is available. Tests with a
//! real MPI are under `environments`.

use std::os::unix::fs::symlink;

use crate::support::{TestCommand, ferry, program};

/// Builds a command from `line`, and creates its first word as a symlink to the program `target`.
fn via_symlink(target: &str, line: &str) -> TestCommand {
    let run = ferry(&format!("/usr/bin/env ./{line}"));
    symlink(program(target), run.dir.path().join(line.split(' ').next().unwrap())).unwrap();
    run
}

#[test]
fn without_mpi_osu_names_exit_3_and_suggest_the_native_transports() {
    via_symlink("ferry", "osu_allreduce").exits(3).fails_with("needs an MPI launcher");
    for (target, line) in [("ferry_bw", "osu_bw"), ("ferry", "osu_latency --repeat 2"), ("ferry_bw", "osu_bw_cuda")] {
        let run = via_symlink(target, line).exits(3).fails_with("needs an MPI launcher");
        run.stderr_has("add --transport auto or set FERRY_TRANSPORT=auto");
    }
    via_symlink("ferry_bw", "osu_bw --listen 127.0.0.1:0").exits(2).fails_with("add --transport auto");
}

#[test]
fn the_option_or_the_variable_chooses_another_transport_and_the_name_chooses_the_benchmark() {
    for target in ["ferry", "ferry_bibw", "ferry_latency"] {
        let by_option = via_symlink(target, "osu_bibw -m 1 -i 2 --transport shm --repeat 2");
        let by_variable = via_symlink(target, "osu_bibw -m 2 -i 2").with_env([("FERRY_TRANSPORT", "auto")]);
        for run in [by_option, by_variable] {
            assert_eq!(run.exits(0).stdout_has("Bi-Directional Bandwidth").stdout_has("B: shm (").rows().len(), 2);
        }
        via_symlink(target, "osu_bibw --help").exits(0).stdout_has("Usage: osu_bibw [OPTIONS]");
    }
}

#[test]
fn an_unsupported_osu_benchmark_is_rejected_by_name() {
    let run = via_symlink("ferry", "osu_latency_mt").exits(2).fails_with("ferrybench has no osu_latency_mt");
    assert!(run.stderr.len() < 120, "{}", run.stderr);
}
