//! Lists the HCA ports that this rank could use, in order of preference.

use std::cmp::Reverse;
use std::rc::Rc;

use ferrybench_bindings::verbs::Hca;
use ferrybench_memory::Gpu;
use ferrybench_system::{RdmaDevice, current_cpu};
use itertools::Itertools;

use super::port_selection::PortCandidate;

/// Returns the usable ports, best first, or the reason why there are none. `nic` and `gid_index` restrict the list.
///
/// The order of criteria is: hardware before software, on the GPU's PCIe switch, highest line rate, and closest to the
/// GPU (or to this thread's CPU if there is no GPU).
pub(super) fn usable_ports(
    gpu: Option<&Gpu>,
    nic: Option<&str>,
    gid_index: Option<u8>,
) -> Result<Vec<(PortCandidate, Rc<Hca>)>, String> {
    let hcas = Hca::open_all().map_err(|error| error.to_string())?;
    let names = hcas.iter().map(|(name, _)| name).join(", ");
    let (wanted, wanted_port) = nic.map(|nic| nic.split_once(':').unwrap_or((nic, ""))).unzip();
    let (mut usable, mut reasons) = (Vec::new(), Vec::new());
    for (name, hca) in hcas.into_iter().filter(|(name, _)| wanted.is_none_or(|wanted| wanted == name)) {
        let Ok(hca) = hca.map_err(|error| reasons.push(format!("{name}: {error}"))) else { continue };
        let device = RdmaDevice(hca.sysfs_dir.clone());
        let locality = device.locality(gpu.map(|gpu| &*gpu.info().pci_address), current_cpu());
        for (port, gids) in hca.ports() {
            let number = port.number;
            if wanted_port.is_some_and(|wanted| !wanted.is_empty() && wanted != number.to_string()) {
                continue;
            }
            let gids = gids.into_iter().map(|gid| (gid, port.ethernet && device.is_roce_v2(number, gid.index)));
            let candidate = PortCandidate {
                name: if number == 1 { name.clone() } else { format!("{name}:{number}") },
                gids: gids.collect(),
                port,
                gigabits: device.gigabits(number),
                is_software: device.is_software(),
                far_from_gpu: gpu.is_some_and(|gpu| !gpu.info().is_coherent()) && !locality.shares_switch(),
            };
            match check_port(candidate, gid_index) {
                Ok(candidate) => usable.push((candidate, hca.clone(), locality)),
                Err(reason) => reasons.push(reason),
            }
        }
    }
    if usable.is_empty() {
        return Err(match nic {
            Some(nic) if reasons.is_empty() => {
                format!("there is no HCA or port {nic}; the available ones are: {names}")
            }
            _ => format!("no RDMA port can be used: {}", reasons.join("; ")),
        });
    }
    usable.sort_by_key(|(port, _, locality)| {
        let rate = port.gigabits.map(|rate| rate as u32);
        (port.is_software, port.far_from_gpu, Reverse(rate), Reverse(*locality), port.name.clone())
    });
    Ok(usable.into_iter().map(|(candidate, hca, _)| (candidate, hca)).collect())
}

/// Keeps only the GID that `gid_index` selects, if given. Fails if the port is down or lacks a GID that it needs.
fn check_port(mut candidate: PortCandidate, gid_index: Option<u8>) -> Result<PortCandidate, String> {
    if !candidate.port.active {
        let check = if candidate.port.ethernet { "its interface is up" } else { "a subnet manager is running" };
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
