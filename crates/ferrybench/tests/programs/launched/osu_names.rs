//! Tests of the programs when they are called through links with OSU's names and no MPI is available. Tests with a
//! real MPI are under `environments`.

use std::os::unix::fs::symlink;

use crate::support::{Ferry, ferry, program};

/// Builds a command from `line`, and creates its first word as a symlink to the program `target`.
fn linked(target: &str, line: &str) -> Ferry {
    let run = ferry(&format!("/usr/bin/env ./{line}"));
    symlink(program(target), run.folder.path().join(line.split(' ').next().unwrap())).unwrap();
    run
}

#[test]
fn without_mpi_osu_names_exit_3_and_suggest_the_native_transports() {
    for (target, line) in [("ferry_bw", "osu_bw"), ("ferry", "osu_latency --repeat 2"), ("ferry_bw", "osu_bw_cuda")] {
        let run = linked(target, line).exits(3).refuses("needs an MPI's launcher");
        run.says("add --transport auto or set FERRY_TRANSPORT=auto");
    }
    linked("ferry_bw", "osu_bw --listen 127.0.0.1:0").exits(2).refuses("add --transport auto");
}

#[test]
fn the_option_or_the_variable_chooses_another_transport_and_the_name_chooses_the_benchmark() {
    for target in ["ferry", "ferry_bibw", "ferry_latency"] {
        let by_option = linked(target, "osu_bibw -m 1 -i 2 --transport shm --repeat 2");
        let by_variable = linked(target, "osu_bibw -m 2 -i 2").with_variables([("FERRY_TRANSPORT", "auto")]);
        for run in [by_option, by_variable] {
            assert_eq!(run.exits(0).prints("Bi-Directional Bandwidth").prints("B: shm (").rows().len(), 2);
        }
        linked(target, "osu_bibw --help").exits(0).prints("Usage: osu_bibw [OPTIONS]");
    }
}

#[test]
fn an_unsupported_osu_benchmark_is_rejected_by_name() {
    linked("ferry", "osu_allreduce").exits(2).refuses("ferrybench has no osu_allreduce");
}
