//! Lists the HCA ports that this rank could use, in order of preference.

use std::cmp::Reverse;
use std::rc::Rc;

use ferrybench_memory::Gpu;
use ferrybench_memory::verbs::Adapter;
use ferrybench_system::{RdmaDevice, current_cpu};
use itertools::Itertools;

use super::choice::Candidate;

/// Returns the usable ports, best first, or the reason why there are none. `nic` and `gid_index` restrict the list.
///
/// The order of criteria is: hardware before software, on the GPU's PCIe switch, highest line rate, and closest to the
/// GPU (or to this thread's CPU if there is no GPU).
pub(super) fn survey(
    gpu: Option<&Gpu>,
    nic: Option<&str>,
    gid_index: Option<u8>,
) -> Result<Vec<(Candidate, Rc<Adapter>)>, String> {
    let adapters = Adapter::open_all().map_err(|error| error.to_string())?;
    let names = adapters.iter().map(|(name, _)| name).join(", ");
    let (wanted, wanted_port) = nic.map(|nic| nic.split_once(':').unwrap_or((nic, ""))).unzip();
    let (mut usable, mut obstacles) = (Vec::new(), Vec::new());
    for (name, adapter) in adapters.into_iter().filter(|(name, _)| wanted.is_none_or(|wanted| wanted == name)) {
        let Ok(adapter) = adapter.map_err(|error| obstacles.push(format!("{name}: {error}"))) else { continue };
        let device = RdmaDevice(adapter.folder.clone());
        let closeness = device.closeness(gpu.map(|gpu| &*gpu.info().pci_address), current_cpu());
        for (port, gids) in adapter.ports() {
            let number = port.number;
            if wanted_port.is_some_and(|wanted| !wanted.is_empty() && wanted != number.to_string()) {
                continue;
            }
            let candidate = Candidate {
                name: if number == 1 { name.clone() } else { format!("{name}:{number}") },
                gids: gids
                    .into_iter()
                    .map(|gid| (gid, port.ethernet && device.is_roce_v2(number, gid.index)))
                    .collect(),
                port,
                gigabits: device.gigabits(number),
                software: device.is_software(),
                far_from_gpu: gpu.is_some_and(|gpu| !gpu.info().is_coherent()) && !closeness.shares_switch(),
            };
            match narrow(candidate, gid_index) {
                Ok(candidate) => usable.push((candidate, adapter.clone(), closeness)),
                Err(obstacle) => obstacles.push(obstacle),
            }
        }
    }
    usable.sort_by_key(|(candidate, _, closeness)| {
        (
            candidate.software,
            candidate.far_from_gpu,
            Reverse(candidate.gigabits.map(|rate| rate as u32)),
            Reverse(*closeness),
            candidate.name.clone(),
        )
    });
    match (usable.is_empty(), nic) {
        (false, _) => Ok(usable.into_iter().map(|(candidate, adapter, _)| (candidate, adapter)).collect()),
        (true, Some(nic)) if obstacles.is_empty() => {
            Err(format!("there is no RDMA adapter or port {nic}; there are: {names}"))
        }
        (true, _) => Err(format!("no RDMA port can be used: {}", obstacles.join("; "))),
    }
}

/// Keeps only the GID that `gid_index` selects, if given. Fails if the port is down or lacks a GID that it needs.
fn narrow(mut candidate: Candidate, gid_index: Option<u8>) -> Result<Candidate, String> {
    if !candidate.port.active {
        let check = if candidate.port.ethernet { "its interface is up" } else { "a subnet manager runs" };
        return Err(format!("{} is not active; check its cable, and that {check}", candidate.name));
    }
    let summary = candidate.summary();
    candidate.gids.retain(|(gid, _)| gid_index.is_none_or(|index| index == gid.index));
    match (candidate.gids.is_empty(), gid_index) {
        (true, Some(index)) => Err(format!("--gid-index {index} is not among the GIDs of {summary}")),
        (true, None) if candidate.port.needs_gid => {
            Err(format!("{} has no GID; its interface needs an address in this network namespace", candidate.name))
        }
        _ => Ok(candidate),
    }
}
