//! Tests of `ferry suite --whole-node`, on emulated nodes with eight GPUs and eight rails, and on smaller ones.

use ferrybench_emulator::{DeviceFault, GpuEmulator, Machine, NcclEmulator, OfiEmulator, OfiFault, Peripherals};
use itertools::Itertools;
use serde_json::Value;

use crate::support::{FinishedCommand, TestCommand, ferry};

const HGX: Machine = Machine::HGX_H100;
const PCIE: Machine = Machine::SWITCHED_PCIE_SERVER;
/// The emulator's speed is never judged, so one iteration of small messages is enough.
pub(crate) const WHOLE_NODE: &str = "ferry suite --whole-node -o out -m 2K -i 1 -x 0";

fn test(machine: Machine) -> TestCommand {
    ferry(WHOLE_NODE).on_machine(machine).on_one_cpu()
}

impl FinishedCommand {
    /// Returns the number of figures of each test on a node, with a star if they were measured at once.
    pub(crate) fn figure_counts(&self, node: usize) -> String {
        let record = self.json("out/results.json");
        let name = |link: &Value| {
            link["kind"].as_str().unwrap().to_owned() + if link["all_at_once"] == true { "*" } else { "" }
        };
        let names = record["node_tests"][node]["links"].as_array().unwrap().iter().map(name).sorted();
        names.dedup_with_count().map(|(count, name)| format!("{name} {count}")).join(", ")
    }

    /// Returns the code and the devices of each fault of a node.
    pub(crate) fn faults(&self, node: usize) -> Vec<String> {
        let record = self.json("out/results.json");
        let findings = record["node_tests"][node]["findings"].as_array().unwrap().iter();
        let faults = findings.filter(|finding| finding["is_fault"] == true);
        faults.map(|fault| format!("{} {}", fault["code"], fault["devices"]).replace(['"', '{', '}'], "")).collect()
    }

    fn verdict(&self) -> &str {
        self.stdout.lines().last().unwrap()
    }
}

#[test]
fn a_healthy_node_passes_with_every_path_measured_and_validated() {
    for machine in [HGX, PCIE] {
        let run = test(machine).emulating_nccl(NcclEmulator::DEFAULT).exits(0).stdout_has("NOT A RESULT");
        assert!(run.verdict().starts_with("PASS: no fault in 130 figures"), "{}", run.stdout);
        let expected = "allreduce 1, alltoall 1, from_host 8, from_host* 8, gpu_to_gpu 56, gpu_to_gpu* 8, loopback 8, \
            loopback* 8, loopback_message_rate 8, loopback_message_rate* 8, to_host 8, to_host* 8";
        assert_eq!(run.figure_counts(0), expected);

        let record = run.json("out/results.json");
        let runs = record["runs"].as_array().unwrap();
        assert!(runs.iter().all(|run| run["options"]["validation"] == true));
        let gpus = record["node_tests"][0]["inventory"]["gpus"].as_array().unwrap();
        let at_once = runs.iter().find(|run| run["params"]["nics"] == "all").unwrap();
        for (rank, gpu) in at_once["ranks"].as_array().unwrap().iter().zip(gpus.iter().cycle()) {
            assert_eq!((&rank["gpu"]["uuid"], &rank["adapter"]["name"]), (&gpu["uuid"], &gpu["nearest_port"]));
        }
        assert!(run.file("out/report.html").contains("<svg"));
    }
}

/// The faults are on different devices, so each must be named, and no other device.
#[test]
fn each_fault_is_named_by_its_device() {
    use DeviceFault::{GpuAtX8, GpuErrors, GpuNotListed, NvlinkDown, PortAtHalfRate, PortErrors};
    let faults = [GpuAtX8(3), GpuNotListed(7), GpuErrors(1), PortAtHalfRate("mlx5_5"), PortErrors("mlx5_0")];
    let common = ["missing_gpu [missing_gpu:ffff:07:00.0]", "pcie_link [gpu:3]", "port_rate [port:mlx5_5]"];
    let common = [&common[..], &["error_counter [gpu:1]", "error_counter [port:mlx5_0]"]].concat();
    for (machine, own) in [(HGX.with_fault(NvlinkDown(5)), Some("nvlink_down [gpu:5]")), (PCIE, None)] {
        let run = test(faults.into_iter().fold(machine, Machine::with_fault)).exits(1);
        let expected = common.iter().copied().chain(own).sorted().collect_vec();
        assert_eq!(run.faults(0).iter().sorted().collect_vec(), expected);
        let serial = run.json("out/results.json")["node_tests"][0]["inventory"]["gpus"][3]["serial"].clone();
        let gpu = format!("GPU 3 (serial {}, ffff:03:00.0)", serial.as_str().unwrap());
        assert!(run.verdict().starts_with("FAIL: ") && run.verdict().contains(&gpu), "{}", run.stdout);
        run.stdout_has(&format!("FAULT {gpu}: its link is x8 of x16\n"));
    }
}

#[test]
fn a_gpu_that_corrupts_and_a_nic_on_the_far_socket_are_named() {
    for machine in [HGX, PCIE] {
        let machine = machine.with_fault(DeviceFault::GpuCorrupts(6)).with_fault(DeviceFault::NicOnFarSocket("mlx5_3"));
        let run = test(machine).emulating_nccl(NcclEmulator::DEFAULT).exits(1).stdout_has("wrong data from the host");
        assert_eq!(run.faults(0), ["wrong_data [gpu:6]", "far_nic [port:mlx5_3]"]);
    }
}

#[test]
fn a_faulty_node_fails_every_later_verdict_on_its_record() {
    let one_gpu = Machine { gpus: GpuEmulator { gpus: 1, ..HGX.gpus }, peripherals: Peripherals::NONE, ..HGX };
    let run = test(one_gpu.with_fault(DeviceFault::GpuErrors(0))).exits(1);
    let run = run.then("ferry compare --expect limits.txt out").with_file("limits.txt", "1 GPU\n").exits(1);
    let mut run = run.stdout_has("a fault in GPU 0 (serial ");
    // These commands leave out emulated runs, so the notes that mark them are removed.
    let mut record = run.json("out/results.json");
    for run in record["runs"].as_array_mut().unwrap() {
        run.as_object_mut().unwrap().retain(|key, _| !["coded_notes", "not_a_result"].contains(&key.as_str()));
    }
    for command in ["trend", "fleet"] {
        run = run
            .then(&format!("ferry {command} r.json"))
            .with_file("r.json", &record.to_string())
            .exits(1)
            .stdout_has("a fault in GPU 0 (serial ");
    }
}

#[test]
fn a_node_with_one_gpu_or_none_runs_what_there_is() {
    let run = ferry(WHOLE_NODE).with_gpu().with_peripherals(Peripherals::NONE).exits(0);
    assert_eq!(run.figure_counts(0), "from_host 1, to_host 1");
    run.stdout_has("Not tested: pairs of GPUs, because the node has one GPU").stdout_has("Not tested: the NICs");

    let without_gpus = || ferry(WHOLE_NODE).emulating(GpuEmulator::with_gpus(0));
    let run = without_gpus().with_peripherals(Peripherals::NONE).exits(0).stdout_has("Not tested: the GPUs: no GPU");
    assert_eq!(run.figure_counts(0), "host_to_host 1");

    let rails = Peripherals { gpus: &[], hcas: &PCIE.peripherals.hcas[..2], ..PCIE.peripherals };
    let run = without_gpus().with_peripherals(rails).exits(0);
    let expected = "host_to_host 1, loopback 2, loopback* 2, loopback_message_rate 2, loopback_message_rate* 2";
    assert_eq!(run.figure_counts(0), expected);
}

/// All real CPUs are in the emulator's NUMA node 0, so a rank that is placed on the other one gets a warning.
#[test]
fn a_rail_with_host_buffers_has_its_ranks_on_its_numa_node_and_a_line_rate() {
    let peripherals = Peripherals { gpus: &[], ..Peripherals::PCIE_SERVER };
    let run = test(Machine { gpus: GpuEmulator::with_gpus(0), peripherals, ..PCIE }).exits(0);
    let record = run.json("out/results.json");
    let alone = record["runs"].as_array().unwrap().iter().filter(|run| run["params"]["nic"].is_string());
    let is_far = alone.map(|run| run["coded_notes"].to_string().contains("is NUMA-local to its NIC"));
    assert_eq!(is_far.collect_vec(), [false, true]);
    let links = record["node_tests"][0]["links"].as_array().unwrap().iter();
    let links = links.filter(|link| link["kind"] == "loopback" && link["all_at_once"] == false);
    // Both ports have 200 Gb/s, but the second is on a card with PCIe 3.0 x16.
    assert_eq!(links.map(|link| link["line_rate"].as_f64().unwrap().round()).collect_vec(), [25_000.0, 15_754.0]);
}

#[test]
fn an_efa_loopback_has_a_line_rate_only_if_it_cannot_bypass_the_nic() {
    let nics = &Peripherals::AWS_P5.ofi_nics[..1];
    let peripherals = Peripherals { gpus: &[], nvswitches: 0, ofi_nics: nics, ..Peripherals::AWS_P5 };
    for (fault, line_rate) in [(None, Some(12_500.0)), (Some(OfiFault::NoSharedMemoryOption), None)] {
        let libfabric = Some(OfiEmulator { nics, fault, ..OfiEmulator::EFA });
        let run = test(Machine { gpus: GpuEmulator::with_gpus(0), peripherals, libfabric, ..Machine::AWS_P5 }).exits(0);
        let record = run.json("out/results.json");
        let links = record["node_tests"][0]["links"].as_array().unwrap().iter();
        let loopbacks = links.filter(|link| link["kind"] == "loopback");
        assert_eq!(loopbacks.map(|link| link["line_rate"].as_f64()).collect_vec(), [line_rate]);
    }
}

#[test]
fn a_missed_criterion_fails_a_node_without_a_fault() {
    let command = ferry(&format!("{WHOLE_NODE} --expect limits.txt")).with_file("limits.txt", "8 GPUs\n");
    let run = command.emulating(GpuEmulator::with_gpus(1)).with_peripherals(Peripherals::NONE).exits(1);
    assert_eq!(run.verdict(), "FAIL: missed 1 of 1 pass criteria");
}

#[test]
fn a_gpu_whose_runs_abort_is_named() {
    let faulty = GpuEmulator { fault_after: 3, ..GpuEmulator::with_gpus(1) };
    let run = ferry(WHOLE_NODE).emulating(faulty).with_peripherals(Peripherals::NONE).exits(1);
    assert_eq!(run.faults(0), ["failed_run [gpu:0]"]);
    run.stdout_has("Not tested: 1 run with a GPU whose own run had failed");
}

#[test]
fn a_node_whose_gpus_have_no_driver_fails() {
    let run = test(Machine {
        gpus: GpuEmulator::with_gpus(0),
        peripherals: Peripherals { hcas: &[], ..HGX.peripherals },
        ..HGX
    })
    .exits(1);
    assert_eq!(run.faults(0), ["missing_gpu []"]);
}

#[test]
fn in_the_exclusive_compute_mode_the_loopback_has_host_buffers() {
    let peripherals =
        Peripherals { gpus: &PCIE.peripherals.gpus[..1], hcas: &PCIE.peripherals.hcas[..1], ..PCIE.peripherals };
    let run =
        test(Machine { gpus: GpuEmulator { gpus: 1, is_exclusive: true, ..PCIE.gpus }, peripherals, ..PCIE }).exits(0);
    assert_eq!(run.json_fields("out/results.json", "runs", &["/buffers"]), ["H D", "D H", "H H"]);
    run.stdout_has("Not tested: the loopback of device buffers");
}

#[test]
fn a_tiny_message_size_is_no_fault() {
    let command = ferry("ferry suite --whole-node -o out -m 0:0 -i 1 -x 0").emulating(GpuEmulator::with_gpus(2));
    let run = command.emulating_nccl(NcclEmulator::DEFAULT).with_peripherals(Peripherals::NONE).on_one_cpu().exits(0);
    assert!(run.figure_counts(0).starts_with("allreduce 1, alltoall 1"));
}

#[test]
fn the_directory_is_named_after_the_host_by_default() {
    let command = ferry("ferry suite --whole-node -m 2K -i 1 -x 0").emulating(GpuEmulator::with_gpus(0));
    let run = command.with_peripherals(Peripherals::NONE).exits(0);
    let host = ferrybench_system::NodeIdentity::local().host;
    assert_eq!(run.json_fields(&format!("ferry-{host}/results.json"), "node_tests", &["/inventory/host"]), [host]);
}

#[test]
fn options_that_select_devices_or_cases_are_refused() {
    for option in ["--gpus 0,1", "--nic mlx5_0", "--transport ipc", "--benchmark bw"] {
        ferry(&format!("{WHOLE_NODE} {option}")).exits(2).stderr_has("cannot be used with");
    }
}
