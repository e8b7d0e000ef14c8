//! Puts the ports of one rank in order of preference, and tells the node's compute rails from its other ports.

use std::cmp::Reverse;

use itertools::Itertools;

use crate::{Locality, NvswitchManagement, assign_nic};

/// What decides how suitable an active port is for a rank.
#[derive(Clone, Debug)]
pub struct PortTraits<'a> {
    /// The port's name.
    pub name: &'a str,
    /// The port's number on its device.
    pub number: u8,
    /// The PCI address of the physical function.
    pub address: Option<&'a str>,
    /// Whether the link layer is Ethernet and not InfiniBand.
    pub is_ethernet: bool,
    /// The rate in whole Gb/s, or 0 if it is unknown.
    pub rate: u32,
    /// A text that is the same for the ports of one InfiniBand subnet.
    pub subnet: String,
    /// Whether the device implements RDMA in software.
    pub is_software: bool,
    /// Whether the port manages the node's NVSwitches.
    pub nvswitch_management: NvswitchManagement,
    /// The locality to the rank's GPU or CPU.
    pub locality: Locality,
    /// For each rank of the node, whether it is NUMA-local to the port.
    pub is_numa_local: Vec<bool>,
    /// Whether the port shares a PCIe switch with the rank's GPU.
    pub is_beside_own_gpu: bool,
    /// Whether the port shares a PCIe switch with any GPU of the node.
    pub is_beside_any_gpu: bool,
}

/// A port's position in its rank's order of preference.
#[derive(Clone, Copy, Debug)]
pub struct RankedPort {
    /// The index of the port in the rank's list.
    pub index: usize,
    /// The number of classes of ports that are better. Equally good ports have the same level.
    pub level: usize,
    /// Whether the port is a compute rail, as opposed to a port for storage or management.
    pub is_rail: bool,
}

/// Returns the ports, best first. Equally good ports are rotated by `local_rank`, so that a node's ranks use all of
/// them.
///
/// The order of criteria is: hardware before software, compute rails before other ports, on the GPU's PCIe switch,
/// highest rate, InfiniBand before RoCE, and closest to the GPU (or to the rank's CPU if it has no GPU). A rank
/// without a GPU, or whose GPU is close to no port, starts with the port that [`assign_nic`] gives it among those that
/// differ only in how close they are.
pub fn rank_ports(ports: &[PortTraits], local_rank: usize, has_gpu: bool) -> Vec<RankedPort> {
    let is_rail = find_rails(ports);
    let in_subnet_of =
        |port: &PortTraits| ports.iter().filter(|other| !other.is_ethernet && other.subnet == port.subnet).count();
    let largest_subnet = ports.iter().map(in_subnet_of).max().unwrap_or(0);
    let cost = |&index: &usize| {
        let port = &ports[index];
        let kind = (port.is_software, port.nvswitch_management, !is_rail[index]);
        let speed = (!port.is_beside_own_gpu, Reverse(port.rate), port.is_ethernet);
        // A storage port may look like a rail in all but its InfiniBand subnet, which has few of the node's ports.
        (kind, speed, Reverse(port.locality), 2 * in_subnet_of(port) < largest_subnet)
    };
    // PCI addresses order the rails alike on all nodes, even if their names differ. The second ports of dual-port cards
    // come last, because they share the PCIe links of the first.
    let position = |&index: &usize| {
        let port = &ports[index];
        let (slot, function) = slot_and_function(port);
        (port.number, function, slot.len(), slot)
    };
    let mut order = (0..ports.len()).sorted_by_key(|index| (cost(index), position(index))).collect_vec();
    let mut ranked = Vec::new();
    for (level, equals) in order.chunk_by_mut(|a, b| cost(a) == cost(b)).enumerate() {
        equals.rotate_left(local_rank % equals.len());
        ranked.extend(equals.iter().map(|&index| RankedPort { index, level, is_rail: is_rail[index] }));
    }
    if !has_gpu || ports[ranked[0].index].locality == Locality::default() {
        let best = (0..ports.len()).sorted_by_key(position).min_set_by_key(|index| {
            let (kind, speed, _locality, is_in_small_subnet) = cost(index);
            (kind, speed, is_in_small_subnet)
        });
        let is_numa_local = best.iter().map(|&index| ports[index].is_numa_local.clone()).collect_vec();
        let assigned = best[assign_nic(&is_numa_local, local_rank)];
        ranked.sort_by_key(|port| port.index != assigned);
    }
    ranked
}

/// Returns the PCI address of a port's card and its function number. A port that is not on PCI is a card of its own.
fn slot_and_function<'a>(port: &PortTraits<'a>) -> (&'a str, &'a str) {
    port.address.and_then(|address| address.split_once('.')).unwrap_or((port.name, ""))
}

/// Returns for each port whether it is a compute rail.
///
/// Nothing in sysfs says what a port is for. The rails are taken to be the set of similar cards that has the most
/// bandwidth in all. Cards are similar if they agree in link layer, in rate, and in being on a GPU's PCIe switch.
pub fn find_rails(ports: &[PortTraits]) -> Vec<bool> {
    let is_eligible = |port: &PortTraits| !port.is_software && port.nvswitch_management == NvswitchManagement::No;
    let kind = |port: &PortTraits| (port.is_ethernet, port.rate, port.is_beside_any_gpu);
    let weight = |port: &PortTraits| {
        let similar = ports.iter().filter(|other| is_eligible(other) && kind(other) == kind(port));
        let cards = similar.unique_by(|other| slot_and_function(other).0).count();
        (cards as u32 * port.rate, !port.is_ethernet, port.rate)
    };
    let Some(rail) = ports.iter().filter(|port| is_eligible(port)).max_by_key(|port| weight(port)) else {
        return vec![false; ports.len()];
    };
    // A slower InfiniBand port on the GPU's own switch is a rail with a degraded link, which the results should show.
    // A slower Ethernet port there is more often meant for storage.
    let is_own_rail = |port: &PortTraits| {
        let is_fast_enough = !port.is_ethernet || port.rate >= rail.rate;
        port.is_beside_own_gpu && port.is_ethernet == rail.is_ethernet && is_fast_enough
    };
    ports.iter().map(|port| is_eligible(port) && (weight(port) == weight(rail) || is_own_rail(port))).collect()
}
