//! Builds the report's table of the hardware and software properties that differ between the ranks of a job.

use std::cmp::Reverse;
use std::collections::HashMap;

use ferrybench_report::TextTable;
use itertools::Itertools;

use crate::facts::{Facts, RankFacts};
use crate::format::format_size;

/// Returns one property of a rank as text, or `None` if it is absent or unknown.
type Property = fn(&RankFacts) -> Option<String>;

/// The properties that should be equal on nodes that are expected to perform equally, each with its label.
const PROPERTIES: [(&str, Property); 20] = [
    ("kernel", |rank| Some(format!("{} {}", rank.system.kernel, rank.system.architecture))),
    ("CPU", |rank| Some(format!("{} x {}", rank.cpus.sockets.len(), rank.cpus.model.as_ref()?))),
    ("governor", |rank| rank.cpus.governor.clone()),
    ("clock source", |rank| rank.cpus.clock_source.clone()),
    ("GPUs", |rank| count_equal(rank.devices.gpus.iter().map(|gpu| gpu.name.clone()))),
    ("GPU driver", |rank| {
        Some(rank.system.gpu_driver.clone()? + if rank.system.is_open_driver { ", open" } else { "" })
    }),
    ("VBIOS", |rank| count_equal(rank.devices.gpus.iter().filter_map(|gpu| gpu.health.vbios.clone()))),
    ("CUDA", |rank| rank.devices.cuda_version.clone()),
    ("NCCL", |rank| Some(rank.devices.nccl.as_ref()?.version.clone())),
    ("MPS", |rank| Some(if rank.own_gpu()?.1.mps? { "on" } else { "off" }.into())),
    ("NVLinks up", |rank| Some(rank.devices.gpus.iter().map(|gpu| gpu.nvlinks.len()).sum::<usize>().to_string())),
    ("PCIe lanes", |rank| {
        let links = rank.pcie_devices().into_iter().filter_map(|device| device.bus.hops.last()?.link);
        count_equal(links.map(|link| format!("{} lanes", link.lanes)))
    }),
    ("HCAs", |rank| Some(rank.devices.adapters.iter().map(|adapter| &adapter.name).join(", "))),
    ("HCA firmware", |rank| count_equal(rank.network_nics().filter_map(|nic| nic.firmware.clone()))),
    ("active ports", |rank| count_equal(rank.active_ports().map(|port| port.summary()))),
    ("IOMMU", |rank| count_equal(rank.pcie_devices().iter().filter_map(|device| device.bus.iommu.clone()))),
    ("peer memory", |rank| rank.system.peer_memory.map(|module| module.to_string())),
    ("gdrdrv", |rank| rank.system.gdrdrv.map(|module| module.to_string())),
    ("memlock limit", |rank| Some(rank.system.memlock_bytes.map_or("unlimited".into(), format_size))),
    ("ptrace scope", |rank| rank.system.ptrace_scope.map(|scope| scope.to_string())),
];

/// Returns the table, or `None` if no property differs. The most common value of each property comes first.
pub(crate) fn table(facts: &Facts) -> Option<TextTable> {
    let rows = PROPERTIES.iter().flat_map(|&(name, property)| {
        let value =
            |&rank: &usize| property(&facts.ranks[rank]).filter(|text| !text.is_empty()).unwrap_or("none".into());
        let groups = (0..facts.ranks.len()).into_group_map_by(value);
        let differing = if groups.len() > 1 { groups } else { HashMap::new() };
        let groups = differing.into_iter().sorted_by_key(|(_, ranks)| (Reverse(ranks.len()), ranks[0]));
        groups.map(move |(value, ranks)| [name.into(), value, facts.describe_ranks(&ranks)])
    });
    TextTable::sanitized("Where the ranks differ", ["what", "value", "where"], rows)
}

/// Counts equal items, in the form `4 x A; 1 x B`.
fn count_equal(items: impl Iterator<Item = String>) -> Option<String> {
    Some(items.sorted().dedup_with_count().map(|(count, item)| format!("{count} x {item}")).join("; "))
}
