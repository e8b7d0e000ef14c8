//! Tests under the real Open MPI and Hydra launchers, on one node and on two nodes that namespaces simulate.

mod conformance;
pub(super) mod machines;
mod nccl;
mod nvlink_domain;
mod shared_secret;
mod whole_node;

use ferrybench_emulator::{GpuEmulator, PeripheralFault, Peripherals};
use rustix::process::{Signal, kill_process};

use super::{HYDRA, OPEN_MPI, in_nested_nodes, rank_pid};
use crate::commands::FIRST_ROUND_ONLY;
use crate::support::{BENCHMARKS, NO_GPUDIRECT, TestCommand, await_exit, ferry, launched_by, program};

const SHORT: &str = "-m 8:8 -i 2 -x 0";

/// Builds a command that Hydra runs with one rank on each of two nodes.
fn on_two_nodes(line: &str, peripherals: Peripherals) -> TestCommand {
    launched_by(HYDRA[1], line).with_peripherals(peripherals)
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn every_benchmark_is_checked_over_tcp_under_both_launchers() {
    for launcher in [OPEN_MPI[1], HYDRA[1]] {
        for benchmark in BENCHMARKS {
            let line = format!("ferry_{benchmark} -c -u 1 -i 2 -x 1 -m 0:1M --require distinct-nodes");
            let run = launched_by(launcher, &line).with_peripherals(Peripherals::NONE).exits(0);
            let run =
                run.stdout_has("# Rank 1: host node-b, ").stdout_has("# Adapter of rank 1: wire-b (TCP from 10.78.0.2");
            let run = run.stdout_has("# Note: this runs over TCP, because RDMA cannot be used: ");
            assert!(run.rows().len() == 22 && run.rows().iter().all(|row| row[2] == "Pass"), "{}", run.stdout);
        }
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn on_one_node_the_ranks_share_memory_and_take_a_gpu_each() {
    for launcher in [OPEN_MPI[0], HYDRA[0], "mpiexec.hydra -pmi-port -n 2", "mpiexec.hydra -pmi-port -n 1"] {
        assert_eq!(launched_by(launcher, &format!("ferry_bw {SHORT}")).exits(0).stdout_has("8 B: shm (").sizes(), [8]);
        let on_gpus = launched_by(launcher, &format!("ferry_bw {SHORT} D D")).emulating(GpuEmulator::with_gpus(2));
        on_gpus.exits(0).stdout_has("device memory on GPU 0").stdout_has("device memory on GPU 1");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn auto_takes_the_best_inter_node_path_and_explains_each_fallback() {
    let blocked = Peripherals { fault: Some(PeripheralFault::Acs), gdrcopy: None, ..Peripherals::ALL };
    for (buffers, peripherals, path, why) in [
        ("H H", Peripherals::ALL, "8 B: verbs (", ""),
        ("D D", Peripherals::ALL, "8 B: gdr (", ""),
        (
            "D D",
            NO_GPUDIRECT,
            "CPU writes device memory, over verbs)",
            "staging through host memory: emu0 cannot register",
        ),
        ("D H", blocked, "pinned host memory, over verbs)", "ACS"),
        (
            "H D",
            Peripherals { network: None, ..Peripherals::ALL },
            "CPU writes device memory, over tcp)",
            "over TCP, because",
        ),
        ("D D", Peripherals::NONE, "pinned host memory, over tcp)", "auto also stages small messages: GDRCopy"),
    ] {
        let run = on_two_nodes(&format!("ferry_latency -c {SHORT} {buffers}"), peripherals)
            .emulating(GpuEmulator::with_gpus(2));
        let run = run.exits(0).stdout_has(path).stdout_has(why);
        assert!(!run.stdout.contains("on GPU 1"), "each rank is the first of its node");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn intra_node_transports_are_rejected_between_nodes() {
    for options in ["shm", "ipc D D", "resident D H", "staged --link shm D D"] {
        let run = on_two_nodes(&format!("ferry_bw --transport {options}"), Peripherals::NONE)
            .emulating(GpuEmulator::with_gpus(1));
        run.exits(3).fails_with("the ranks are on different nodes, node-a and node-b");
    }
    on_two_nodes("ferry_bw --nic mlx5_9", Peripherals::ALL)
        .exits(3)
        .fails_with("no HCA or port mlx5_9")
        .stderr_has("TCP cannot be used either");
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_suite_and_repeats_run_between_nodes() {
    let suite =
        launched_by(OPEN_MPI[1], &format!("ferry suite --out out --buffers HH --repeat 2 --nic wire-a,wire-b {SHORT}"));
    let suite = suite
        .with_peripherals(Peripherals::NONE)
        .exits(0)
        .stdout_has("Runs: 24 passed, 0 failed or aborted, 24 skipped");
    assert_eq!(suite.json_fields("out/results.json", "runs", &["/ranks/1/host"]), ["node-b"; 24]);
    assert_eq!(on_two_nodes(&format!("ferry_bw --repeat 3 {SHORT}"), Peripherals::NONE).exits(0).sizes(), [8; 3]);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_stress_test_runs_between_nodes_under_a_launcher_and_with_the_launch_option() {
    let line =
        format!("ferry verify {FIRST_ROUND_ONLY} -m 64:4K -W 4 --transport auto --vary buffers=HH,DD --vary env:A=0,1");
    for launcher in [OPEN_MPI[1], HYDRA[1]] {
        let mut with_launch_option = ferry(&line);
        with_launch_option.command.args(["--launch", launcher]);
        for stress in [launched_by(launcher, &line), with_launch_option] {
            let run = stress.emulating(GpuEmulator::with_gpus(1)).with_peripherals(Peripherals::NONE).exits(0);
            assert_eq!(run.cell_fields(&["/outcome", "/ranks/1/host"]), ["pass node-b"; 4]);
        }
    }
    launched_by(HYDRA[1], "ferry verify --launch mpirun").exits(2).fails_with("not under a launcher");
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn the_launcher_passes_on_rank_0s_exit_code_and_its_files() {
    for launcher in [OPEN_MPI[1], HYDRA[1]] {
        let wrong = launched_by(launcher, &format!("ferry_bw -c {SHORT} --inject flip:1:0 --json r.json")).exits(1);
        assert!(wrong.recorded_run()["error"].is_string() && wrong.stderr.matches("holds wrong data").count() == 1);
        launched_by(launcher, "ferry_bw -m lots").exits(2).fails_with("not a size");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_rank_that_dies_or_stops_ends_the_job() {
    for launcher in [OPEN_MPI[1], HYDRA[1]] {
        for signal in [Signal::KILL, Signal::STOP] {
            let running =
                launched_by(launcher, "ferry_latency -i 1000000000 --timeout 2 --json r.json").start_and_await_header();
            let victim = rank_pid(1);
            kill_process(victim, signal).unwrap();
            let ended = running.finish();
            await_exit(victim);
            assert_ne!(ended.code, Some(0));
            if signal == Signal::STOP {
                let record = ended.assert_exit_code(Some(4)).recorded_run();
                assert!(record["error"].as_str().unwrap().starts_with("no progress from rank 1"));
            }
        }
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn ctrl_c_under_a_launcher_keeps_the_rows() {
    for launcher in [OPEN_MPI[0], HYDRA[0]] {
        for options in ["", "--repeat 3", "--transport mpi"] {
            let line = format!("ferry_bw -x 0 -i 20000 --time-per-size 0.5 --json r.json {options}");
            let mut running = launched_by(launcher, &line).start();
            running.await_line("2 ");
            running.signal(0, Signal::INT);
            let record = running.finish().recorded_run();
            assert!(record["error"].as_str().unwrap().starts_with("interrupted by SIG"), "{launcher} {line}: {record}");
            assert_eq!(record["rows"][1]["size"], 2);
        }
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_link_that_goes_down_times_out_both_ranks_and_keeps_the_rows() {
    let set_link = |state: &str| ferry(&format!("/usr/bin/env ip link set wire-a {state}")).start().finish();
    for benchmark in BENCHMARKS {
        let line = format!("ferry_{benchmark} -m 64M -i 200 --timeout 2 --token secret --transport tcp");
        let mut listener = ferry(&format!("{line} --listen 0.0.0.0:7002 --json r.json")).start();
        let connector = format!("/usr/bin/env on-node node-b {} --connect node-a:7002", program(&line).display());
        let connector = ferry(&connector).start();
        listener.await_line("4 ");
        set_link("down").assert_exit_code(Some(0));
        let other = connector.finish();
        listener.await_stderr("error: ");
        set_link("up").assert_exit_code(Some(0));
        other.assert_exit_code(Some(4)).stderr_has("no progress from rank 0 for 2 s");
        let run =
            listener.finish().assert_exit_code(Some(4)).stdout_has("# INCOMPLETE: no progress from rank 1 for 2 s");
        assert_eq!(run.json_fields("r.json", "runs", &["/complete", "/rows/2/size"]), ["false 4"]);
    }
    assert_eq!(on_two_nodes(&format!("ferry_bw {SHORT}"), Peripherals::NONE).exits(0).sizes(), [8]);
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_rank_that_never_starts_ends_the_job() {
    for launcher in ["mpiexec.hydra -n 1", "mpirun.openmpi --allow-run-as-root --oversubscribe -np 1"] {
        launched_by(launcher, "ferry_bw --timeout 1 : -np 1 sleep 1000")
            .exits(4)
            .stderr_has("could not exchange addresses through the launcher");
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn listen_and_connect_and_torchrun_bootstrap_across_nodes() {
    let on_node_b = |command_line: String| {
        ferry(&format!("/usr/bin/env on-node node-b {command_line}")).with_peripherals(Peripherals::NONE).start()
    };
    let mut listener =
        ferry(&format!("ferry_bw {SHORT} --listen 0.0.0.0:7000")).with_peripherals(Peripherals::NONE).start();
    on_node_b(listener.await_stderr("--connect node-a:7000")).finish().assert_exit_code(Some(0));
    listener.finish().assert_exit_code(Some(0)).stdout_has("8 B: tcp (a socket)");

    let torchrun = "TORCHELASTIC_RUN_ID=none WORLD_SIZE=2 LOCAL_WORLD_SIZE=1 MASTER_ADDR=node-a MASTER_PORT=29500";
    let home = tempfile::tempdir().unwrap();
    for secret in [&*format!("HOME={}", home.path().display()), "HOME=/no/such/folder FERRY_TOKEN=secret"] {
        let first = launched_by(&format!("{torchrun} {secret} RANK=0"), &format!("ferry_bw {SHORT}")).start();
        let second = format!("{torchrun} {secret} RANK=1 {} {SHORT}", program("ferry_bw").display());
        on_node_b(second).finish().assert_exit_code(Some(0));
        assert!(!first.finish().assert_exit_code(Some(0)).stdout_has("8 B: tcp (").stderr.contains("FERRY_TOKEN"));
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn containers_of_one_node_use_the_network_and_say_why() {
    let line = format!("ferry_bw {SHORT} --token secret");
    let listener = ferry(&format!("{line} --listen 127.0.0.1:7001")).with_peripherals(Peripherals::NONE).start();
    let contained = launched_by("unshare --pid --fork --mount-proc", &format!("{line} --connect 127.0.0.1:7001"));
    contained.exits(0);
    listener
        .finish()
        .assert_exit_code(Some(0))
        .stdout_has("auto falls back to the network: the ranks share a node, but not its PID");
    launched_by(&format!("{} unshare --pid --fork --mount-proc", HYDRA[0]), &line)
        .with_peripherals(Peripherals::NONE)
        .exits(0)
        .stdout_has("8 B: tcp (");
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn tcp_uses_the_named_interfaces_and_rejects_an_unreachable_one() {
    // A nested environment adds a second link in the same subnet (`twin`). It also gives both nodes an interface in a
    // common subnet that does not connect them (`dead`).
    let network_setup = r#"set -e
        ip link add twin-a type veth peer name twin-b netns "$NODES_DIR/node-b.net"
        for node in a:1 b:2; do on-node "node-${node%:*}" "
            ip address add 10.78.0.1${node#*:}/24 dev twin-${node%:*} && ip link set twin-${node%:*} up
            ip link add dead type veth peer name end && ip address add 10.79.0.${node#*:}/24 dev dead
            ip link set dead up && ip link set end up && echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
            echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null"
        done
        for link in a:dead b:dead a:twin-a b:twin-b; do
            until on-node "node-${link%:*}" ip link show "${link#*:}" | grep -q 'state UP'; do sleep 0.1; done
        done
        "$@"
        awk '$1 == "twin-a:" && $10 > 50e6 { print "the twin carried it" }' /proc/net/dev"#;
    let run = |options: &str| {
        let line = format!("ferry_bw -m 1M:1M -i 1 -x 0 --transport tcp {options}");
        in_nested_nodes(2, network_setup, &launched_by(HYDRA[1], &line))
    };
    run("--nic twin-a,twin-b").exits(0).stdout_has("rank 0: twin-a (").stdout_has("the twin carried it");
    run("--nic dead").exits(3).fails_with("cannot reach rank 0 over TCP (10.79.0.1:");
}
