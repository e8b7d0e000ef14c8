//! Tests the findings of the whole-node test on conditions that the emulator does not have.

use ferrybench_doctor::facts::*;
use ferrybench_doctor::node;
use itertools::Itertools;

use crate::machines::{X16, assert_report_contains, healthy_server, problems};

type Change = fn(&mut RankFacts);

const X8: PcieLink = PcieLink { lanes: 8, ..X16 };
const GEN_3: PcieLink = PcieLink { gigatransfers: 8.0, ..X16 };

fn server() -> RankFacts {
    healthy_server().ranks.remove(0)
}

fn findings(before: &RankFacts, after: &RankFacts) -> Vec<String> {
    let all = node::findings(before, after).into_iter();
    all.map(|one| {
        format!("{} [{}] {}", if one.is_fault { "fault" } else { "warning" }, one.devices.iter().join(", "), one.text)
    })
    .collect()
}

/// Asserts that the findings start with the expected texts.
#[track_caller]
fn assert_findings(found: Vec<String>, expected: &[&str]) {
    let matches =
        found.len() == expected.len() && found.iter().zip(expected).all(|(one, start)| one.starts_with(start));
    assert!(matches, "{found:?}, not {expected:?}");
}

fn put_in_slot(gpu: &mut GpuFacts, link: PcieLink) {
    (gpu.bus.hops[2].max_link, gpu.bus.hops[3].link) = (Some(link), Some(link));
}

/// Gives the first GPUs of `rank` these numbers of active NVLinks, out of 12.
fn connect(rank: &mut RankFacts, end: NvlinkEnd, active: &[usize]) {
    for (gpu, &up) in rank.devices.gpus.iter_mut().zip(active) {
        (gpu.nvlinks, gpu.nvlinks_down) = (vec![end.clone(); up], 12 - up);
    }
}

#[test]
fn a_design_is_told_from_a_fault() {
    let cases: [(Change, &[&str]); 16] = [
        (|_| {}, &[]),
        (|rank| rank.devices.gpus.iter_mut().for_each(|gpu| put_in_slot(gpu, GEN_3)), &[]),
        (
            |rank| put_in_slot(&mut rank.devices.gpus[2], GEN_3),
            &["fault [GPU 2] its link is PCIe 3.0 x16 of PCIe 4.0 x16, which"],
        ),
        (
            |rank| {
                rank.devices.gpus[..2].iter_mut().for_each(|gpu| gpu.bus.hops[1].link = Some(X8));
                rank.devices.adapters[0].bus.hops[1].link = Some(X8);
            },
            &["fault [GPU 0, GPU 1, mlx5_0] the upstream link of the PCIe switch 0000:21:00.0 is x8 of x16"],
        ),
        (
            |rank| (rank.devices.gpus[1].bus.is_awake, rank.devices.gpus[1].bus.hops[3].link) = (false, Some(X8)),
            &["warning [GPU 1] its link could not be read under load"],
        ),
        (
            |rank| (rank.system.is_virtual, rank.devices.gpus[1].bus.hops[3].link) = (true, Some(X8)),
            &["fault [GPU 1] its link is x8 of x16"],
        ),
        (|rank| (rank.system.is_virtual, rank.devices.gpus[1].bus.hops[1].link) = (true, Some(X8)), &[]),
        (|rank| connect(rank, NvlinkEnd::Unknown, &[12, 12, 0, 0]), &[]),
        (
            |rank| connect(rank, NvlinkEnd::Unknown, &[12, 12, 8, 8]),
            &["fault [GPU 2] it has 8", "fault [GPU 3] it has 8"],
        ),
        (|rank| connect(rank, NvlinkEnd::Switch, &[12, 0]), &["fault [GPU 1] it has 0 NVLinks up"]),
        (|rank| connect(rank, NvlinkEnd::Switch, &[8, 8]), &["warning [GPU 0, GPU 1] it has 8 NVLinks up and 4 down"]),
        (|rank| rank.devices.adapters.truncate(2), &[]),
        (|rank| rank.devices.adapters.truncate(3), &["warning [GPU 6, GPU 7] a NIC is missing"]),
        (|rank| rank.devices.adapters[0].ports.push(PortFacts { number: 2, ..PortFacts::default() }), &[]),
        (
            |rank| rank.devices.adapters.iter_mut().for_each(|nic| nic.ports[0].is_active = false),
            &["fault [mlx5_0] its port is down", "fault [mlx5_1]", "fault [mlx5_2]", "fault [mlx5_3]"],
        ),
        (|rank| rank.devices.gpus[4].health.repair_is_pending = Some(true), &["fault [GPU 4] a row or a page"]),
    ];
    for (change, expected) in cases {
        let mut rank = server();
        change(&mut rank);
        assert_findings(findings(&rank, &rank), expected);
    }
}

#[test]
fn the_inventory_has_no_link_for_an_idle_gpu() {
    let mut rank = server();
    (rank.devices.gpus[1].bus.is_awake, rank.devices.gpus[1].bus.hops[3].link) = (false, Some(GEN_3));
    let gpus = node::inventory(&rank).gpus;
    assert_eq!([gpus[0].pci.link, gpus[1].pci.link], [gpus[0].pci.max_link, None]);
}

fn set(rank: &mut RankFacts, counter: GpuCounter, value: u64) {
    rank.devices.gpus[5].health.counters.insert(<&str>::from(counter).into(), value);
}

#[test]
fn only_what_changed_during_the_test_counts() {
    let mut before = server();
    for counter in [GpuCounter::PcieReplays, GpuCounter::EccUncorrectedVolatile, GpuCounter::HwPowerBrakeNs] {
        set(&mut before, counter, 500);
    }
    let cases: [(Change, &[&str]); 12] = [
        (|_| {}, &[]),
        (|rank| set(rank, GpuCounter::PcieReplays, 0), &[]),
        (|rank| set(rank, GpuCounter::NvlinkRecoveries, 9), &[]),
        (|rank| set(rank, GpuCounter::PcieReplays, 502), &["warning [GPU 5] its count of PCIe replays rose by 2"]),
        (|rank| set(rank, GpuCounter::EccUncorrectedVolatile, 501), &["fault [GPU 5] its count of uncorrected ECC"]),
        (
            |rank| set(rank, GpuCounter::HwPowerBrakeNs, 2_000_000_500),
            &["fault [GPU 5] the power brake lowered its clocks for 2.00 s"],
        ),
        (
            |rank| rank.devices.gpus[5].health.is_slowed = Some(true),
            &["warning [GPU 5] a hardware or thermal slowdown"],
        ),
        (
            |rank| rank.devices.gpus[5].bus.hops[3].uncorrected_errors = Some(1),
            &["fault [GPU 5] the count of uncorrected PCIe"],
        ),
        (|rank| rank.devices.gpus[5].bus.hops[3].link = Some(X8), &["fault [GPU 5] its link is x8 of x16"]),
        (|rank| drop(rank.devices.gpus.remove(2)), &["fault [GPU 2] the driver no longer lists it"]),
        (|rank| rank.devices.adapters[1].ports[0].is_active = false, &["fault [mlx5_1] its port is down"]),
        (
            |rank| rank.devices = DeviceFacts { interrupted: Some("while starting".into()), ..DeviceFacts::default() },
            &["fault [] the inventory of the devices is incomplete: while starting"],
        ),
    ];
    for (change, expected) in cases {
        let mut after = before.clone();
        change(&mut after);
        assert_findings(findings(&before, &after), expected);
    }
}

#[test]
fn the_doctor_has_a_fault_for_an_unlisted_gpu_unless_it_may_be_hidden() {
    let nvidia = UnlistedGpu {
        driver: Some("nvidia".into()),
        is_like_listed: true,
        is_in_nvml: Some(false),
        ..Default::default()
    };
    for (gpu, is_missing) in [
        (nvidia.clone(), false),
        (UnlistedGpu { may_open: true, ..nvidia.clone() }, true),
        (UnlistedGpu { is_unresponsive: true, ..nvidia.clone() }, true),
        (UnlistedGpu { is_in_nvml: Some(true), ..nvidia.clone() }, true),
        (UnlistedGpu { is_in_nvml: Some(true), is_mig: Some(true), ..nvidia.clone() }, false),
        (UnlistedGpu { driver: Some("vfio-pci".into()), ..nvidia.clone() }, false),
        (UnlistedGpu { driver: None, ..nvidia.clone() }, true),
        (UnlistedGpu { driver: None, is_like_listed: false, ..nvidia.clone() }, false),
    ] {
        let mut facts = healthy_server();
        let devices = &mut facts.ranks[0].devices;
        devices.unlisted_gpus = vec![UnlistedGpu { bus: devices.gpus.remove(7).bus, ..gpu.clone() }];
        assert_eq!(problems(&facts), Vec::from_iter(is_missing.then_some("FAULT: a GPU is missing")), "{gpu:?}");
        if is_missing {
            assert_report_contains(&facts, &["evidence: For the GPU at 0000:84:00.0, "]);
        }
    }
}
