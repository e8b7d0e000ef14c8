//! Describes each GPU and NIC of a bundle in full: what identifies it, its PCIe path, and its counters.

use std::collections::BTreeMap;

use itertools::{Itertools, chain};

use super::text::section;
use crate::facts::{Facts, GpuFacts, NicFacts, PciePath};

/// Returns a section for each device. The ranks of one node may see different devices, so each is listed once.
pub(super) fn describe(facts: &Facts) -> String {
    let sections = facts.ranks.iter().flat_map(|rank| {
        let (host, devices) = (&rank.host, &rank.devices);
        // A GPU's link is at its working speed only for the rank that used it, so that rank describes it.
        let gpus = devices.gpus.iter().enumerate().map(move |(index, gpu)| {
            ((host, 0, gpu.uuid.clone()), gpu.bus.is_awake, section(&format!("{host}: GPU {index}"), gpu_lines(gpu)))
        });
        let nics = devices.adapters.iter().map(move |nic| {
            ((host, 1, nic.name.clone()), false, section(&format!("{host}: {}", nic.name), nic_lines(nic)))
        });
        chain!(gpus, nics)
    });
    let sections = sections.collect_vec();
    let best = sections.iter().rev().into_grouping_map_by(|(key, ..)| key).max_by_key(|_, (_, is_awake, _)| *is_awake);
    let text: String = sections.iter().map(|(key, ..)| key).unique().map(|key| best[key].2.as_str()).collect();
    if text.is_empty() { "No GPU and no RDMA NIC was listed.\n".into() } else { text }
}

fn gpu_lines(gpu: &GpuFacts) -> Vec<String> {
    let (health, yes_or_no) = (&gpu.health, |is_so: Option<bool>| is_so.map(|is| if is { "yes" } else { "no" }.into()));
    let values = [
        ("model", Some(gpu.name.clone())),
        ("UUID", Some(gpu.uuid.clone())),
        ("serial", health.serial.clone()),
        ("part number", health.part_number.clone()),
        ("VBIOS", health.vbios.clone()),
        ("ECC enabled", yes_or_no(health.has_ecc)),
        ("row remapping or page retirement pending", yes_or_no(health.repair_is_pending)),
        ("row remapping has failed", yes_or_no(health.repair_has_failed)),
        ("slowed by hardware or temperature", yes_or_no(health.is_slowed)),
        ("temperature", health.celsius.map(|celsius| format!("{celsius} C"))),
        ("NVLinks", Some(format!("{} up, {} down", gpu.nvlinks.len(), gpu.nvlinks_down))),
    ];
    chain!(values.map(value_line), path_lines(&gpu.bus), counter_lines("", &health.counters)).collect()
}

fn nic_lines(nic: &NicFacts) -> Vec<String> {
    let values = [("model", &nic.model), ("firmware", &nic.firmware), ("board ID", &nic.board_id)];
    let ports = nic.ports.iter().flat_map(|port| {
        let name = format!("port {} ", port.number);
        chain!([format!("{name}state: {}; {}", port.state, port.summary())], counter_lines(&name, &port.counters))
    });
    chain!(values.map(|(name, value)| value_line((name, value.clone()))), path_lines(&nic.bus), ports).collect()
}

fn value_line((name, value): (&str, Option<String>)) -> String {
    format!("{name}: {}", value.as_deref().unwrap_or("unknown"))
}

fn counter_lines(prefix: &str, counters: &BTreeMap<String, u64>) -> Vec<String> {
    counters.iter().map(|(name, count)| format!("{prefix}{name}: {count}")).collect()
}

/// Describes each bridge from the root port down, and then the device.
fn path_lines(bus: &PciePath) -> impl Iterator<Item = String> {
    let hops = bus.hops.iter().map(|hop| {
        let mut parts = chain!(
            hop.link.map(|link| link.name()),
            hop.max_link.map(|link| format!("at most {}", link.name())),
            hop.corrected_errors.map(|count| format!("{count} corrected AER errors")),
            hop.uncorrected_errors.map(|count| format!("{count} uncorrected")),
        );
        format!("PCIe path {}: {}", hop.address, parts.join(", "))
    });
    chain!([value_line(("NUMA node", bus.numa_node.map(|node| node.to_string())))], hops)
}
