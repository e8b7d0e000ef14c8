//! Selects the HCA port and the GID that each of two ranks uses.
//!
//! The selection is deterministic, so both ranks get the same answer from the same lists of ports.

use std::cmp::Reverse;

use ferrybench_bindings::verbs::{Gid, HcaPort};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// An HCA port that a rank could use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PortCandidate {
    /// The port's name, in the form that `--nic` accepts.
    pub(super) name: String,
    pub(super) port: HcaPort,
    /// The port's GIDs, each with a flag that is true for RoCE v2.
    pub(super) gids: Vec<(Gid, bool)>,
    pub(super) gigabits: Option<f64>,
    /// Whether the device implements RDMA in software, as Soft-RoCE does.
    pub(super) is_software: bool,
    /// Whether the rank has a PCIe-attached GPU that shares no PCIe switch with this HCA.
    pub(super) far_from_gpu: bool,
}

/// The index of a port in its rank's list, and the GID to use. There is no GID if the port is addressed by LID.
pub(super) type PortChoice = (usize, Option<Gid>);

/// The kind of address in a RoCE GID, with the most widely routable first. Two GIDs must have the same scope to
/// connect.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum GidScope {
    Ipv4,
    Ipv6,
    LinkLocalIpv4,
    LinkLocalIpv6,
    RoceV1,
}

/// Returns the pairs of ports that might reach each other, best first. Each rank's candidates must be sorted best
/// first. `by_gid` forces addressing by GID on InfiniBand too.
pub(super) fn compatible_port_pairs(
    candidates: &[Vec<PortCandidate>; 2],
    by_gid: bool,
) -> Result<Vec<[PortChoice; 2]>, String> {
    let pairs = candidates[0].iter().enumerate().cartesian_product(candidates[1].iter().enumerate());
    let possible = pairs.filter_map(|((i, first), (j, second))| {
        let [ours, theirs] = gids(first, second, by_gid)?;
        Some([(i, ours), (j, theirs)])
    });
    // Ports at the same index of both lists are the most likely to be on the same rail.
    let possible = possible.sorted_by_key(|&[(i, _), (j, _)]| (i.max(j), i != j)).collect_vec();
    if possible.is_empty() {
        let [first, second] = candidates.each_ref().map(|ports| ports.iter().map(PortCandidate::summary).join(", "));
        let ports = format!("the first has {first}, and the second {second}");
        return Err(format!("the two ranks have no compatible ports: {ports}"));
    }
    Ok(possible)
}

/// Returns the GIDs with which two ports should connect, or `None` if they cannot. Ports that use LIDs get no GIDs.
fn gids(first: &PortCandidate, second: &PortCandidate, by_gid: bool) -> Option<[Option<Gid>; 2]> {
    if first.port.ethernet != second.port.ethernet {
        return None;
    } else if !(by_gid || first.port.needs_gid || second.port.needs_gid) {
        return Some([None; 2]);
    }
    let same_scope =
        first.gids.iter().cartesian_product(&second.gids).filter(|(ours, theirs)| gid_scope(ours) == gid_scope(theirs));
    // Prefer the addresses with the longest common prefix, which are the most likely to be in one subnet.
    let best = same_scope.min_by_key(|(ours, theirs)| {
        let common_prefix_bits = (ours.0.value.to_bits() ^ theirs.0.value.to_bits()).leading_zeros();
        (gid_scope(ours), Reverse(if first.port.ethernet { common_prefix_bits } else { 0 }))
    });
    best.map(|(ours, theirs)| [Some(ours.0), Some(theirs.0)])
}

fn gid_scope(&(gid, is_v2): &(Gid, bool)) -> GidScope {
    match gid.value.to_ipv4_mapped() {
        _ if !is_v2 => GidScope::RoceV1,
        Some(address) if address.is_link_local() => GidScope::LinkLocalIpv4,
        Some(_) => GidScope::Ipv4,
        None if gid.value.is_unicast_link_local() => GidScope::LinkLocalIpv6,
        None => GidScope::Ipv6,
    }
}

impl PortCandidate {
    /// Describes the port's address as text: the link type, the LID on InfiniBand, and `gid` if one is used.
    pub(super) fn describe_address(&self, gid: Option<Gid>) -> String {
        let kind = match self.gids.iter().find(|(own, _)| Some(*own) == gid) {
            _ if !self.port.ethernet => format!("InfiniBand, LID {}", self.port.lid),
            Some((_, true)) => "RoCE v2".into(),
            _ => "RoCE v1".into(),
        };
        kind + &gid.map(|gid| format!(", GID {} = {}", gid.index, gid.value)).unwrap_or_default()
    }

    /// Describes the port and its first few addresses, for error messages.
    pub(super) fn summary(&self) -> String {
        let gids = self.gids.iter().take(if self.port.ethernet { 8 } else { 1 });
        format!("{} ({})", self.name, gids.map(|&(gid, _)| self.describe_address(Some(gid))).join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a RoCE port whose GID table is filled as mlx5 does it: each address once for v1 and once for v2.
    fn roce(addresses: &[&str]) -> PortCandidate {
        let entries = addresses.iter().flat_map(|address| [(address, false), (address, true)]);
        let gids = (0..).zip(entries).map(|(index, (at, is_v2))| (Gid { index, value: at.parse().unwrap() }, is_v2));
        let gids = gids.collect();
        let port = HcaPort {
            number: 1,
            active: true,
            ethernet: true,
            needs_gid: true,
            lid: 0,
            pkey_index: 0,
            mtu: 1024,
            max_message_bytes: 1 << 30,
        };
        PortCandidate { name: "roce".into(), port, gids, gigabits: None, is_software: false, far_from_gpu: false }
    }

    fn infiniband() -> PortCandidate {
        let mut candidate = roce(&["fe80::1"]);
        candidate.gids.truncate(1);
        candidate.port = HcaPort { ethernet: false, needs_gid: false, lid: 7, ..candidate.port };
        candidate
    }

    fn chosen(first: &[PortCandidate], second: &[PortCandidate], by_gid: bool) -> [(usize, Option<u8>); 2] {
        compatible_port_pairs(&[first.into(), second.into()], by_gid).unwrap()[0]
            .map(|(port, gid)| (port, gid.map(|gid| gid.index)))
    }

    #[test]
    fn roce_selects_a_routable_v2_gid_with_a_common_scope() {
        let dual = roce(&["fe80::1", "2001:db8::1", "::ffff:169.254.0.1", "::ffff:198.51.100.1", "::ffff:192.0.2.1"]);
        for (other, expected) in [
            (roce(&["fe80::2", "::ffff:192.0.2.2"]), [9, 3]),
            (roce(&["fe80::2", "2001:db8::2"]), [3, 3]),
            (roce(&["fe80::2", "::ffff:169.254.0.2", "2001:db8::2"]), [3, 5]),
            (roce(&["fe80::2"]), [1, 1]),
        ] {
            assert_eq!(chosen(std::slice::from_ref(&dual), &[other], false), expected.map(|index| (0, Some(index))));
        }
    }

    #[test]
    fn infiniband_uses_lids_unless_a_gid_is_required_or_requested() {
        let mut virtual_function = infiniband();
        virtual_function.port.needs_gid = true;
        assert_eq!(chosen(&[infiniband()], &[infiniband()], false), [(0, None); 2]);
        assert_eq!(chosen(&[infiniband()], &[infiniband()], true), [(0, Some(0)); 2]);
        assert_eq!(chosen(&[infiniband()], &[virtual_function], false), [(0, Some(0)); 2]);
    }

    #[test]
    fn both_ports_must_have_the_same_link_layer() {
        let ethernet = || roce(&["::ffff:192.0.2.1"]);
        assert_eq!(chosen(&[ethernet(), infiniband()], &[infiniband()], false), [(1, None), (0, None)]);
        let error = compatible_port_pairs(&[vec![ethernet()], vec![infiniband()]], false).unwrap_err();
        assert!(error.contains("RoCE v2, GID 1 = ::ffff:192.0.2.1") && error.contains("InfiniBand, LID 7"), "{error}");
    }
}
