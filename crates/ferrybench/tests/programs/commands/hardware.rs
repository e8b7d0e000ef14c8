//! Tests of the inventory and the findings that follow from the facts of `ferry doctor`, on the emulator's machines with
//! and without faults.

use ferrybench_doctor::facts::{Facts, RankFacts};
use ferrybench_doctor::node;
use ferrybench_emulator::{DeviceFault, GpuEmulator, LinkLayer, Machine, Peripherals};
use itertools::Itertools;

use crate::support::{FinishedCommand, TestCommand, ferry, program};

const HGX: Machine = Machine::HGX_H100;
const PCIE: Machine = Machine::SWITCHED_PCIE_SERVER;
const HGX_RAILS: &str = "mlx5_0 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_9 mlx5_10 mlx5_11";
const EIGHT_RAILS: &str = "mlx5_0 mlx5_1 mlx5_2 mlx5_3 mlx5_4 mlx5_5 mlx5_6 mlx5_7";

fn doctor(machine: Machine) -> TestCommand {
    ferry("ferry doctor --json f.json").on_one_cpu().on_machine(machine)
}

fn facts(run: &FinishedCommand, file: &str) -> RankFacts {
    Facts::read(run.file(file).as_bytes()).unwrap().ranks.remove(0)
}

/// Returns each finding as its severity, its code, its devices and its text.
fn findings(before: &RankFacts, after: &RankFacts) -> Vec<String> {
    let all = node::findings(before, after).into_iter();
    all.map(|one| {
        let severity = if one.is_fault { "fault" } else { "warning" };
        format!("{severity} {:?} [{}] {}", one.code, one.devices.iter().join(", "), one.text)
    })
    .collect()
}

fn nearest_ports(facts: &RankFacts) -> String {
    node::inventory(facts).gpus.iter().map(|gpu| gpu.nearest_port.as_deref().unwrap_or("-")).join(" ")
}

/// Asserts the doctor's exit code, and that the fault gives exactly one finding. Returns the facts.
#[track_caller]
fn assert_found(machine: Machine, fault: DeviceFault, code: i32, expected: &str) -> RankFacts {
    let facts = facts(&doctor(machine.with_fault(fault)).exits(code), "f.json");
    assert_eq!(findings(&facts, &facts), [expected], "{}", machine.name);
    facts
}

#[test]
fn a_healthy_machine_has_no_finding_and_each_gpu_has_the_rail_of_the_transports() {
    let efa = "rdmap79s0 rdmap97s0 rdmap115s0 rdmap133s0 rdmap147s0 rdmap165s0 rdmap183s0 rdmap201s0";
    let connectx_8 = Machine { peripherals: Peripherals::CONNECTX_8_TRAY, ..Machine::NVL72_TRAY };
    for (machine, rails, nearest) in [
        (HGX, 8, HGX_RAILS),
        (PCIE, 8, EIGHT_RAILS),
        (Machine::HGX_B200, 8, EIGHT_RAILS),
        (Machine::PCIE_SERVER, 2, &["mlx5_0 mlx5_1"; 4].join(" ")),
        (Machine::QUAD_GH200, 4, "mlx5_0 mlx5_1 mlx5_2 mlx5_3"),
        (Machine::AWS_P5, 32, efa),
        (Machine::CRAY_EX, 4, "cxi3 cxi2 cxi1 cxi0"),
        (Machine::NVL72_TRAY, 4, "mlx5_0 mlx5_1 mlx5_4 mlx5_5"),
        (connectx_8, 4, "ibP2p3s0 ibp3s0 ibP18p3s0 ibP16p3s0"),
    ] {
        let facts = facts(&doctor(machine).exits(0), "f.json");
        let inventory = node::inventory(&facts);
        assert_eq!(findings(&facts, &facts), [""; 0], "{}", machine.name);
        assert_eq!(nearest_ports(&facts), nearest, "{}", machine.name);
        assert_eq!(inventory.ports.iter().filter(|port| port.is_rail).count(), rails, "{}", machine.name);
        assert_eq!(inventory.gpus.iter().flat_map(|gpu| &gpu.serial).unique().count(), machine.gpus.gpus as usize);
        let link = (!machine.gpus.is_coherent).then(|| format!("PCIe {} x16", machine.gpus.pcie_generation));
        assert!(inventory.gpus.iter().all(|gpu| gpu.pci.link.map(|link| link.to_string()) == link), "{inventory:?}");
    }
}

#[test]
fn the_facts_have_the_identity_and_the_counters_and_say_what_could_not_be_read() {
    let run = doctor(HGX).exits(0).stdout_has("; VBIOS 96.00.74.00.01").stdout_has("; firmware 28.39.1002");
    let devices = facts(&run, "f.json").devices;
    let (health, nic) = (&devices.gpus[3].health, &devices.adapters[0]);
    assert!(run.stdout.contains(&format!("; serial {}", health.serial.as_ref().unwrap())));
    assert_eq!((health.has_ecc, health.is_slowed, health.repair_is_pending), (Some(true), Some(false), Some(false)));
    let counters = ["ecc_corrected_aggregate", "remapped_rows_correctable", "nvlink_crc_errors", "hw_power_brake_ns"];
    assert_eq!(counters.map(|name| health.counters[name]), [3, 1, 0, 0]);
    assert_eq!(nic.board_id.as_deref(), Some("MT_0000000838"));
    assert_eq!(["link_downed", "lifespan"].map(|name| nic.ports[0].counters.get(name)), [Some(&1), None]);
    assert_eq!(devices.unread, []);

    let without_sysfs = Machine { gpus: GpuEmulator::with_gpus(2), peripherals: Peripherals::NONE, ..HGX };
    let facts = facts(&doctor(without_sysfs).exits(0), "f.json");
    let unread = facts.devices.unread.iter().map(|fact| format!("{} {}", fact.device, fact.what));
    assert_eq!(unread.collect_vec(), ["GPU 0 aer_counts", "GPU 1 aer_counts"]);
    assert_eq!(node::inventory(&facts).gpus[1].pci.link.unwrap().to_string(), "PCIe 4 x16");
}

#[test]
fn a_narrow_link_and_an_nvlink_that_is_down_name_their_gpu() {
    for machine in [HGX, PCIE] {
        let facts = assert_found(machine, DeviceFault::GpuAtX8(3), 1, "fault PcieLink [GPU 3] its link is x8 of x16");
        assert_eq!(node::inventory(&facts).gpus[3].pci.link.unwrap().to_string(), "PCIe 5 x8");
    }
    let expected = "fault NvlinkDown [GPU 5] it has 17 NVLinks up, and other GPUs have 18";
    assert_found(HGX, DeviceFault::NvlinkDown(5), 0, expected);
}

#[test]
fn a_missing_gpu_is_a_fault_and_is_named_by_its_address_or_its_rails() {
    for machine in [HGX, PCIE] {
        let expected =
            "fault MissingGpu [the GPU at ffff:03:00.0] it is on the PCIe bus, but the driver does not list it";
        let facts = assert_found(machine, DeviceFault::GpuNotListed(3), 1, expected);
        assert_eq!(node::inventory(&facts).missing_gpus, ["ffff:03:00.0"]);
    }
    let expected = "fault MissingGpu [] a GPU is missing beside mlx5_5 on the PCIe switch switch-03, which has 0 GPUs \
        where the others have 1; the PCIe bus has 7 of the 8 GPUs of an NVSwitch system";
    assert_found(HGX, DeviceFault::GpuOffTheBus(3), 1, expected);
    let expected = "fault MissingGpu [] a GPU is missing beside mlx5_2, mlx5_3 on the PCIe switch switch-01, which \
        has 1 GPU where the others have 2; the PCIe bus has 7 GPUs";
    assert_found(PCIE, DeviceFault::GpuOffTheBus(3), 1, expected);
}

/// Returns the machine with only its first `count` GPUs on the bus.
fn with_first_gpus(machine: Machine, count: usize) -> Machine {
    let peripherals = Peripherals { gpus: &machine.peripherals.gpus[..count], ..machine.peripherals };
    Machine { gpus: GpuEmulator { gpus: count as u32, ..machine.gpus }, peripherals, ..machine }
}

#[test]
fn the_loss_of_half_or_all_of_the_gpus_is_found_except_in_a_virtual_machine() {
    let of_pcie = "beside mlx5_4, mlx5_5, mlx5_6, mlx5_7 on the PCIe switches switch-02, switch-03, which have 0 GPUs \
        in all where the others have 2 each; the PCIe bus has 4 GPUs";
    for (machine, count, code, start, end) in [
        (HGX, 4, 1, "fault MissingGpu [] 4 GPUs are missing beside mlx5_6,", "4 of the 8 GPUs of an NVSwitch system"),
        (HGX, 0, 1, "fault MissingGpu []", "0 of the 8 GPUs of an NVSwitch system"),
        (Machine::HGX_B200, 4, 1, "fault MissingGpu [] 4 GPUs are missing", "4 of the 8 GPUs of an NVSwitch system"),
        (PCIE, 4, 0, "warning MissingGpu [] 4 GPUs are missing", of_pcie),
    ] {
        let mut facts = facts(&doctor(with_first_gpus(machine, count)).exits(code), "f.json");
        let found = findings(&facts, &facts);
        assert!(matches!(&found[..], [one] if one.starts_with(start) && one.ends_with(end)), "{found:?}");
        facts.system.is_virtual = true;
        assert_eq!(findings(&facts, &facts), [""; 0], "{}", machine.name);
    }
}

#[test]
fn a_rack_tray_with_an_hca_that_resembles_the_nvswitch_bridge_lacks_no_gpus() {
    let mut facts = facts(&doctor(Machine::NVL72_TRAY).exits(0), "f.json");
    facts.devices.adapters.iter_mut().find(|nic| nic.name == "mlx5_2").unwrap().manages_nvswitches = true;
    assert_eq!(findings(&facts, &facts), [""; 0]);
    // With x86 CPUs, the same devices are an HGX B200 that has lost half of its GPUs.
    facts.devices.gpus.iter_mut().for_each(|gpu| gpu.is_coherent = false);
    let found = findings(&facts, &facts);
    assert!(found.iter().any(|finding| finding.starts_with("fault MissingGpu")), "{found:?}");
}

#[test]
fn fewer_gpus_than_the_other_node_are_a_fault_only_with_a_rail_for_each_of_its_gpus() {
    let facts_of = |command: TestCommand| facts(&command.exits(0), "f.json");
    let is_fault = |own, peer| node::fewer_gpus_than_peer(own, peer).map(|finding| finding.is_fault);
    let (full, half) = (facts_of(doctor(PCIE)), facts_of(doctor(with_first_gpus(PCIE, 4))));
    let part_of_full = facts_of(doctor(PCIE).with_env([("CUDA_VISIBLE_DEVICES", "0,1,2,3")]));
    let mut smaller = half.clone();
    smaller.devices.adapters.truncate(4);
    let mut other_model = half.clone();
    other_model.devices.gpus.iter_mut().for_each(|gpu| gpu.name = "another model".into());
    let without_gpus = facts_of(doctor(with_first_gpus(PCIE, 0)));
    let nodes = [&half, &without_gpus, &smaller, &other_model, &part_of_full, &full];
    assert_eq!(nodes.map(|own| is_fault(own, &full)), [Some(true), Some(true), Some(false), None, None, None]);
    assert_eq!([is_fault(&full, &half), is_fault(&half, &part_of_full)], [None, Some(true)]);
    assert_eq!(findings(&smaller, &smaller), [""; 0]);
}

#[test]
fn hidden_gpus_are_only_a_warning_and_do_not_hide_a_missing_one() {
    let in_cgroup = Machine { gpus: GpuEmulator { has_device_cgroup: true, ..HGX.gpus }, ..HGX };
    let broken = HGX.with_fault(DeviceFault::GpuNotListed(7));
    for (machine, faults, cause) in
        [(HGX, 0, "CUDA_VISIBLE_DEVICES"), (in_cgroup, 0, "cgroup"), (broken, 1, "CUDA_VIS")]
    {
        let run = doctor(machine).with_env([("CUDA_VISIBLE_DEVICES", "4,1,2")]).exits(faults);
        let facts = facts(&run, "f.json");
        let found = findings(&facts, &facts);
        let [.., warning] = &found[..] else { panic!("no warning") };
        assert!(found.len() == 1 + faults as usize && warning.starts_with("warning MissingGpu"), "{found:?}");
        assert!(warning.contains(cause) && warning.contains(&format!("leaves out {} GPUs", 5 - faults)), "{warning}");
        assert_eq!(nearest_ports(&facts), "mlx5_6 mlx5_3 mlx5_4");
    }
}

#[test]
fn a_rail_at_half_rate_is_named_and_stays_with_its_gpu() {
    let roce = Machine { peripherals: Peripherals { network: Some(LinkLayer::Roce), ..HGX.peripherals }, ..HGX };
    let tray = "mlx5_0 mlx5_1 mlx5_4 mlx5_5";
    for (machine, nearest) in [(HGX, HGX_RAILS), (roce, HGX_RAILS), (PCIE, EIGHT_RAILS), (Machine::NVL72_TRAY, tray)] {
        let expected = "fault PortRate [mlx5_5] its port runs at 200 Gb/s, and the fastest rail at 400 Gb/s";
        assert_eq!(nearest_ports(&assert_found(machine, DeviceFault::PortAtHalfRate("mlx5_5"), 0, expected)), nearest);
    }
}

#[test]
fn a_rail_that_is_down_is_a_fault_and_an_unused_storage_port_is_not() {
    let without_storage = HGX.with_fault(DeviceFault::PortDown("mlx5_1")).with_fault(DeviceFault::PortDown("mlx5_8"));
    for machine in [without_storage, PCIE] {
        let facts =
            assert_found(machine, DeviceFault::PortDown("mlx5_4"), 0, "fault PortDown [mlx5_4] its port is down");
        assert!(!nearest_ports(&facts).contains("mlx5_4"));
    }
}

#[test]
fn a_nic_on_the_far_socket_is_named() {
    for (machine, place) in [
        (HGX, "GPU 1, whose PCIe switch has 0 rails, and the others have 1"),
        (PCIE, "GPUs 2-3, whose PCIe switch has 1 rail, and the others have 2"),
    ] {
        let expected = format!("fault FarNic [mlx5_3] it is on the far socket for {place}");
        assert_found(machine, DeviceFault::NicOnFarSocket("mlx5_3"), 0, &expected);
    }
}

#[test]
fn counters_that_rise_between_two_runs_name_their_devices() {
    for machine in [HGX, PCIE] {
        let machine = machine.with_fault(DeviceFault::GpuErrors(6)).with_fault(DeviceFault::PortErrors("mlx5_4"));
        let mut twice = ferry("/bin/sh -c").on_one_cpu().on_machine(machine);
        twice.command.arg(r#""$0" doctor --json a.json && "$0" doctor --json b.json"#).arg(program("ferry"));
        let run = twice.exits(0);
        let found = findings(&facts(&run, "a.json"), &facts(&run, "b.json"));
        let [gpu, port] = &found[..] else { panic!("{found:?}") };
        assert_eq!(gpu, "fault ErrorCounter [GPU 6] its count of PCIe replays rose by 100 during the test");
        assert!(port.starts_with("fault ErrorCounter [mlx5_4] its counter symbol_error rose by "), "{port}");
    }
}

#[test]
fn validation_finds_the_emulated_gpu_that_corrupts() {
    let machine = HGX.with_fault(DeviceFault::GpuCorrupts(2));
    for (options, code) in [
        ("--gpus 0,2 H D", 1),
        ("--gpus 0,2 --transport ipc D D", 1),
        ("--gpus 0,2 --transport resident D D", 1),
        ("--gpus 0,1 --transport ipc D D", 0),
    ] {
        ferry(&format!("ferry_bw -m 4096:4096 -i 2 -x 0 -W 2 {options}")).on_one_cpu().on_machine(machine).exits(code);
    }
}
