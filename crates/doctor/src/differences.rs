//! Builds the report's table of the hardware and software properties that differ between the ranks of a job.

use ferrybench_results::Sheet;
use itertools::Itertools;

use crate::facts::{Facts, Rank};
use crate::rules::mebibytes;

/// Returns one property of a rank as text, or `None` if it is absent or unknown.
type Aspect = fn(&Rank) -> Option<String>;

/// The properties that should be equal on nodes that are expected to perform equally, each with its label.
const ASPECTS: [(&str, Aspect); 17] = [
    ("kernel", |rank| Some(format!("{} {}", rank.system.kernel, rank.system.architecture))),
    ("CPU", |rank| Some(format!("{} x {}", rank.cpus.sockets.len(), rank.cpus.model.as_ref()?))),
    ("governor", |rank| rank.cpus.governor.clone()),
    ("clock source", |rank| rank.cpus.clock_source.clone()),
    ("GPUs", |rank| counted(rank.devices.gpus.iter().map(|gpu| gpu.name.clone()))),
    ("GPU driver", |rank| {
        Some(rank.system.gpu_driver.clone()? + if rank.system.is_open_driver { ", open" } else { "" })
    }),
    ("CUDA", |rank| rank.devices.cuda_version.clone()),
    ("MPS", |rank| Some(if rank.own_gpu()?.1.mps? { "on" } else { "off" }.into())),
    ("NVLinks up", |rank| Some(rank.devices.gpus.iter().map(|gpu| gpu.nvlinks.len()).sum::<usize>().to_string())),
    ("PCIe lanes", |rank| {
        counted(
            rank.on_the_bus()
                .iter()
                .filter_map(|device| Some(format!("{} lanes", device.bus.hops.last()?.link?.lanes))),
        )
    }),
    ("adapters", |rank| Some(rank.devices.adapters.iter().map(|adapter| &adapter.name).join(", "))),
    ("active ports", |rank| counted(rank.active_ports().map(|port| port.summary()))),
    ("IOMMU", |rank| counted(rank.on_the_bus().iter().filter_map(|device| device.bus.iommu.clone()))),
    ("peer memory", |rank| rank.system.peer_memory.map(|module| module.to_string())),
    ("gdrdrv", |rank| rank.system.gdrdrv.map(|module| module.to_string())),
    ("memlock limit", |rank| Some(rank.system.memlock_bytes.map_or("unlimited".into(), mebibytes))),
    ("ptrace scope", |rank| rank.system.ptrace_scope.map(|scope| scope.to_string())),
];

/// Returns the table, or `None` if no property differs. The most common value of each property comes first.
pub(crate) fn sheet(facts: &Facts) -> Option<Sheet> {
    let rows = ASPECTS.iter().flat_map(|&(name, aspect)| {
        let value = |&rank: &usize| aspect(&facts.ranks[rank]).filter(|text| !text.is_empty()).unwrap_or("none".into());
        let groups = (0..facts.ranks.len()).into_group_map_by(value);
        let differs = groups.len() > 1;
        let groups = groups
            .into_iter()
            .filter(move |_| differs)
            .sorted_by_key(|(_, ranks)| (usize::MAX - ranks.len(), ranks[0]));
        groups.map(move |(value, ranks)| [name.into(), value, facts.whereabouts(&ranks)])
    });
    Sheet::of_foreign("Where the ranks differ", ["what", "value", "where"], rows)
}

/// Counts equal items, in the form `4 x A; 1 x B`.
fn counted(items: impl Iterator<Item = String>) -> Option<String> {
    Some(items.sorted().dedup_with_count().map(|(count, item)| format!("{count} x {item}")).join("; "))
}
