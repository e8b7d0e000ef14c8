//! Tests under a real Slurm, with `sbatch` and with the `none`, `pmi2` and `pmix` plugins of `srun --mpi`.

use std::fs;
use std::os::unix::fs::symlink;

use ferrybench_emulator::Peripherals;
use rustix::process::{Signal, kill_process};

use super::process_of;
use crate::support::{Ferry, await_end, ferry, program, under};

const SERVICES: [&str; 3] = ["none", "pmi2", "pmix"];
const SHORT: &str = "-m 8:8 -i 2 -x 0";

fn srun(service: &str, nodes: usize, line: &str) -> Ferry {
    under(&format!("srun --mpi={service} -N{nodes} -n2"), line)
}

#[test]
#[ignore = "needs scripts/labs/slurm"]
fn the_ranks_connect_with_every_mpi_plugin_and_pass_on_their_exit_code() {
    for service in SERVICES {
        let line = format!("ferry_bw -c {SHORT}");
        srun(service, 1, &line).exits(0).prints("8 B: shm (").prints("Pass");
        let apart = srun(service, 2, &line).with(Peripherals::NONE).exits(0);
        let apart = apart.prints("# Rank 1: host node-b").prints("8 B: tcp (").prints("Pass");
        assert!(!apart.stderr.contains("FERRY_TOKEN"), "{}", apart.stderr);
        srun(service, 2, &format!("{line} --inject flip:1:0")).exits(1).says("holds wrong data");
    }
}

#[test]
#[ignore = "needs scripts/labs/slurm"]
fn each_mpi_plugin_selects_a_compatible_mpi_library() {
    let line = format!("ferry_bw --transport mpi -c {SHORT}");
    for nodes in [1, 2] {
        srun("pmix", nodes, &line).exits(0).prints("# MPI: Open MPI").prints("Pass");
        srun("pmi2", nodes, &line).exits(0).prints("# MPI: MPICH").prints("Pass");
        srun("none", nodes, &line).exits(3).says("give srun --mpi=pmix for Open MPI");
    }
}

#[test]
#[ignore = "needs scripts/labs/slurm"]
fn an_mpi_that_cannot_start_exits_3() {
    let line = format!("ferry_bw --transport mpi {SHORT}");
    for nodes in [1, 2] {
        for (service, options, setting) in [
            ("pmix", "", Some(("OMPI_MCA_pml", "nonesuch"))),
            ("pmi2", "", Some(("UCX_TLS", "nonesuch"))),
            ("pmi2", "--mpi-library libmpi.so.40", None),
            ("none", "--mpi-library libmpi.so.40", None),
        ] {
            let run = srun(service, nodes, &format!("{line} {options}")).with_variables(setting);
            run.exits(3).says("inside MPI_Init").says("give srun --mpi=pmix for Open MPI");
        }
    }
}

#[test]
#[ignore = "needs scripts/labs/slurm"]
fn nodes_without_a_shared_home_directory_need_a_token_or_pmi() {
    let run = |options: &str| {
        let mut step = ferry(&format!("/usr/bin/env srun -N2 --ntasks-per-node 2 {options} sh -c"));
        let own_home = r#"export HOME=$PWD/$SLURMD_NODENAME; mkdir -p "$HOME"; exec "$@""#;
        step.command.args([own_home, "sh"]).arg(program("ferry_mbw_mr")).args(SHORT.split(' '));
        step
    };
    run("--mpi=none --time 1").exits(3).says("no secret in common").says("set FERRY_TOKEN");
    run("--mpi=none").with_variables([("FERRY_TOKEN", "secret")]).exits(0);
    run("--mpi=pmi2").exits(0);
}

#[test]
#[ignore = "needs scripts/labs/slurm"]
fn an_open_mpi_on_the_library_path_is_used_by_default_only_under_pmix() {
    let module = tempfile::tempdir().unwrap();
    symlink("/usr/lib/x86_64-linux-gnu/libmpi.so.40", module.path().join("libmpi.so.40")).unwrap();
    let loaded = [("LD_LIBRARY_PATH", module.path().to_str().unwrap()), ("CUDA_VISIBLE_DEVICES", "")];
    for service in SERVICES {
        let suite = srun(service, 2, &format!("ferry suite --out out --buffers HH --benchmark bw {SHORT}"));
        let transports =
            suite.with_variables(loaded).exits(0).listed("out/results.json", "runs", &["/options/transport"]);
        assert_eq!(transports.contains(&"mpi".into()), service == "pmix", "{service}: {transports:?}");
        let doctor = srun(service, 2, "ferry doctor").with_variables(loaded).exits(0);
        assert_eq!(doctor.stdout.contains("for Open MPI give srun --mpi=pmix"), service != "pmix");
    }
}

#[test]
#[ignore = "needs scripts/labs/slurm"]
fn a_multi_node_job_whose_pairs_are_intra_node_gets_a_warning() {
    for (placement, is_mixed_up) in
        [("-N2 --ntasks-per-node 2", false), ("-N2 --ntasks-per-node 2 -m cyclic", true), ("-N1 -n4", false)]
    {
        let run = under(&format!("srun {placement}"), &format!("ferry_mbw_mr {SHORT}")).exits(0);
        assert_eq!(
            run.stdout.contains("# Warning: in 2 of 2 pairs both ranks are on one node"),
            is_mixed_up,
            "{}",
            run.stdout
        );
    }
}

#[test]
#[ignore = "needs scripts/labs/slurm"]
fn a_rank_that_dies_or_stops_ends_the_step() {
    for service in SERVICES {
        for (signal, cause) in [(Signal::KILL, "rank 1"), (Signal::STOP, "no progress from rank 1")] {
            let mut running = srun(service, 2, "ferry_latency -i 1000000000 --timeout 2 --json r.json").start();
            running.await_line("# Size");
            let victim = process_of(1);
            kill_process(victim, signal).unwrap();
            let ended = running.finish().says(cause);
            await_end(victim);
            assert!(ended.code != Some(0) && ended.record()["complete"] == false, "{service}: {}", ended.stderr);
        }
    }
}

#[test]
#[ignore = "needs scripts/labs/slurm"]
fn the_example_job_gates_a_pair_of_nodes_on_its_pass_criteria() {
    let script = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/ferry.sbatch")).unwrap();
    let path = format!("{}:{}", program("").display(), std::env::var("PATH").unwrap());
    for (transport, code) in [("tcp", 0), ("verbs", 1)] {
        let job =
            ferry(&format!("/usr/bin/env sbatch --wait --parsable job limits --buffers HH --benchmark bw {SHORT}"));
        let job = job
            .with_file("job", &script)
            .with_file("limits", &format!("H H bw at 8 at least 0 MB/s, over {transport}"));
        let job = job.with_variables([("PATH", &*path)]).with(Peripherals::NONE).exits(code);
        let hosts = job.listed(&format!("ferry-{}/results.json", job.stdout.trim()), "runs", &["/ranks/1/host"]);
        assert_eq!(hosts, ["node-b"; 6]);
    }
}
