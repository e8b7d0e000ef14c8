//! Tests of which GPU, NIC and path each rank gets with no options, on the emulator's descriptions of real machines.

use ferrybench_emulator::{Machine, OfiEmulator};
use itertools::Itertools;
use serde_json::Value;

use crate::support::{FinishedCommand, ferry, program};

/// A machine, and what the ranks get on it if there is one for each GPU.
pub(in crate::environments) struct Case {
    pub(in crate::environments) machine: Machine,
    /// The transport between the device buffers of two nodes.
    transport: &'static str,
    /// The NIC of each of a node's ranks, with device buffers.
    nics: &'static str,
}

pub(in crate::environments) const CASES: [Case; 7] = [
    Case {
        machine: Machine::HGX_H100,
        transport: "gdr",
        nics: "mlx5_0 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_9 mlx5_10 mlx5_11",
    },
    Case {
        machine: Machine::HGX_B200,
        transport: "gdr",
        nics: "mlx5_0 mlx5_1 mlx5_2 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_7",
    },
    Case {
        machine: Machine::PCIE_SERVER,
        transport: "gdr",
        nics: "mlx5_0 mlx5_1 mlx5_0 mlx5_1 mlx5_0 mlx5_1 mlx5_0 mlx5_1",
    },
    Case { machine: Machine::QUAD_GH200, transport: "gdr", nics: "mlx5_0 mlx5_1 mlx5_2 mlx5_3" },
    Case {
        machine: Machine::AWS_P5,
        transport: "ofi",
        nics: "rdmap79s0 rdmap97s0 rdmap115s0 rdmap133s0 rdmap147s0 rdmap165s0 rdmap183s0 rdmap201s0",
    },
    Case { machine: Machine::CRAY_EX, transport: "ofi", nics: "cxi3 cxi2 cxi1 cxi0" },
    Case { machine: Machine::NVL72_TRAY, transport: "resident", nics: "" },
];

const ONE_MESSAGE: &str = "-m 8:8 -i 1 -x 0";

impl Case {
    /// Runs a rank for each GPU of `nodes` nodes, and asserts each rank's GPU, NIC and path. `launcher` returns the
    /// command that starts a number of ranks on each node.
    pub(in crate::environments) fn check(&self, nodes: usize, launcher: impl Fn(usize) -> String) {
        let gpus = self.machine.peripherals.gpus;
        let line = format!("ferry_multi_lat {ONE_MESSAGE} D D");
        let record = run_on(self.machine, &launcher(gpus.len()), &line).recorded_run();
        let (transport, nics) = if nodes == 1 { ("resident", "") } else { (self.transport, self.nics) };
        let on_each_node = |text: &str| vec![text; nodes].join(" ").trim().to_owned();
        let expected = [
            on_each_node(&gpus.iter().map(|gpu| gpu.address).join(" ")),
            on_each_node(nics),
            vec![transport; nodes * gpus.len() / 2].join(" "),
        ];
        let actual = [
            fields(&record["ranks"], "/gpu/pci_address"),
            fields(&record["ranks"], "/adapter/name"),
            fields(&record["rows"][0]["pairs"], "/paths/0/transport"),
        ];
        assert_eq!(actual, expected, "{} under {}", self.machine.name, launcher(gpus.len()));
        let codes = fields(&record["coded_notes"], "/code");
        assert!(!codes.contains("fallback") && !codes.contains("shared_gpu"), "{}: {codes}", self.machine.name);
    }
}

/// Runs `line` under `launcher`, with `machine` as every node. Each rank sees the machine's PCI devices in sysfs.
pub(in crate::environments) fn run_on(machine: Machine, launcher: &str, line: &str) -> FinishedCommand {
    let (mut launched, mut args) =
        (ferry(&format!("/usr/bin/env {launcher} unshare --mount bash -c")), line.split(' '));
    let script = r#"devices=/sys/bus/pci/devices
        mount --bind "${FERRY_EMULATED_DIRECTORY//\"}$devices" $devices && exec "$@" --json r.json"#;
    launched.command.args([script, "bash"]).arg(program(args.next().unwrap())).args(args);
    launched.on_machine(machine).exits(0)
}

/// Returns the text at `pointer` in each item of a JSON array that has one, separated by spaces.
fn fields(list: &Value, pointer: &str) -> String {
    list.as_array().unwrap().iter().filter_map(|item| item.pointer(pointer)?.as_str()).join(" ")
}

/// Returns the Open MPI command that starts `ranks` ranks on each of `nodes` nodes.
fn mpirun(nodes: usize, ranks: usize) -> String {
    let hosts = ["node-a", "node-b"][..nodes].iter().map(|host| format!("{host}:{ranks}")).join(",");
    format!("mpirun.openmpi --allow-run-as-root --bind-to none --mca plm_rsh_agent on-node --host {hosts}")
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn every_rank_gets_its_gpu_its_nic_and_the_direct_path_under_mpirun() {
    for (case, nodes) in CASES.iter().cartesian_product([1, 2]) {
        case.check(nodes, |ranks| mpirun(nodes, ranks));
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn gpus_without_a_nic_in_their_numa_node_share_the_others_evenly() {
    // This is the topology of Polaris.
    let nics = Vec::from_iter(Machine::CRAY_EX.peripherals.ofi_nics.iter().copied().step_by(2)).leak();
    let machine = Machine { libfabric: Some(OfiEmulator { nics, ..OfiEmulator::CXI }), ..Machine::CRAY_EX };
    Case { machine, transport: "ofi", nics: "cxi0 cxi2 cxi2 cxi0" }.check(2, |ranks| mpirun(2, ranks));
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_note_says_that_a_rank_uses_only_one_of_several_nics_of_its_gpu() {
    for (machine, has_note) in [(Machine::AWS_P5, true), (Machine::CRAY_EX, false)] {
        let run = run_on(machine, &mpirun(2, 1), &format!("ferry_bw {ONE_MESSAGE} -W 1 D D"));
        assert_eq!(run.stdout.contains("# Note: each rank uses one of the 4 NICs"), has_note, "{}", run.stdout);
    }
}

/// All real CPUs count as the first NUMA node, so this is the case of a launcher that binds to consecutive cores.
#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn ranks_with_host_buffers_on_one_numa_node_leave_no_rail_idle() {
    for (machine, transport, nics) in [
        (Machine::HGX_H100, "verbs", CASES[0].nics),
        (Machine::QUAD_GH200, "verbs", "mlx5_0 mlx5_1 mlx5_2 mlx5_3"),
        (Machine::NVL72_TRAY, "verbs", "mlx5_0 mlx5_1 mlx5_4 mlx5_5"),
        (Machine::CRAY_EX, "ofi", "cxi0 cxi1 cxi2 cxi3"),
        (Machine::AWS_P5, "ofi", "rdmap79s0 rdmap80s0 rdmap81s0 rdmap82s0"),
    ] {
        let launcher = mpirun(2, nics.split(' ').count());
        let record = run_on(machine, &launcher, &format!("ferry_multi_lat {ONE_MESSAGE}")).recorded_run();
        assert_eq!(fields(&record["ranks"], "/adapter/name"), [nics; 2].join(" "), "{}", machine.name);
        assert_eq!(record["rows"][0]["pairs"][0]["paths"][0]["transport"], transport, "{}", machine.name);
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_rank_that_may_not_run_next_to_its_gpu_gets_a_warning() {
    let run = |machine, options| run_on(machine, &mpirun(1, 2), &format!("ferry_latency {ONE_MESSAGE} {options}"));
    run(Machine::QUAD_GH200, "D D").stdout_has("# Warning: no CPU in the affinity mask of rank 1 is NUMA-local");
    run(Machine::CRAY_EX, "D D").stdout_has("mask of rank 0 (and of 1 more)").stdout_has("--cpu-bind=none");
    for (machine, options) in [(Machine::HGX_H100, "D D"), (Machine::CRAY_EX, "H H")] {
        assert!(!run(machine, options).stdout.contains("affinity mask"), "{}", machine.name);
    }
}

#[test]
#[ignore = "needs scripts/testing/environments/nodes"]
fn a_trial_chooses_between_gpudirect_rdma_and_staging_only_on_machines_without_pcie_switches() {
    let line = "ferry_bw -c -m 512:16K -W 4 -i 2 -x 0 D D";
    for (machine, direct) in [(Machine::PCIE_SERVER, "gdr"), (Machine::CRAY_EX, "ofi")] {
        let run = run_on(machine, &mpirun(2, 1), line)
            .stdout_has("# Note: a trial chose the path, because GPUDirect RDMA may cross a PCIe root complex: ");
        assert!(run.rows().len() == 6 && run.rows().iter().all(|row| row[2] == "Pass"), "{}", run.stdout);
        let largest = if run.stdout.contains(", and is not used") { direct } else { "staged" };
        let transports = fields(&run.recorded_run()["rows"], "/pairs/0/paths/0/transport");
        assert!(transports.starts_with(direct) && transports.ends_with(largest), "{}", run.stdout);
    }
    for machine in [Machine::HGX_H100, Machine::QUAD_GH200, Machine::AWS_P5] {
        assert!(!run_on(machine, &mpirun(2, 1), line).stdout.contains("trial"), "{}", machine.name);
    }
}
