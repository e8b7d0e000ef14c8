//! Orders the pairs of HCA ports that two ranks try.
//!
//! The selection is a pure function of what the ranks have exchanged, so both get the same answer.

use std::mem;

use ferrybench_system::{NvswitchManagement, RankedPort};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::addressing::{Addressing, address_ports};
use super::port::PortCandidate;
use super::port_preference::rank_ports;

/// The usable ports of one rank, in any order.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RankPorts {
    pub(super) ports: Vec<PortCandidate>,
    pub(super) local_rank: usize,
    pub(super) has_gpu: bool,
}

/// Two ports that might reach each other.
#[derive(Debug)]
pub(super) struct PortPair {
    /// The index of each port in its rank's list.
    pub(super) indices: [usize; 2],
    pub(super) addressing: Addressing,
    /// Whether these are the best ports of both ranks.
    pub(super) is_preferred: bool,
    /// The reason why the preferred pair is not tried first, if it is not.
    pub(super) skip_reason: Option<String>,
}

/// Returns the pairs of ports that might reach each other, in the order in which to try them. `by_gid` forces
/// addressing by GID on InfiniBand too.
///
/// Each rank's best port comes first, even across subnets, because most fabrics route between their rails. The other
/// pairs are ordered for the case that this one does not: compute rails first, then ports in one subnet, and then
/// ports of the same name, which are usually on the same rail.
pub(super) fn port_pairs(ranks: &[RankPorts; 2], on_one_node: bool, by_gid: bool) -> Result<Vec<PortPair>, String> {
    // Within a node, both ranks rotate their ports alike, so that the pair needs only one.
    let local_ranks = [ranks[0].local_rank, ranks[usize::from(!on_one_node)].local_rank];
    let ranked = [0, 1].map(|side| rank_ports(&ranks[side].ports, local_ranks[side], ranks[side].has_gpu));
    let ports = |ends: [RankedPort; 2]| [0, 1].map(|side| &ranks[side].ports[ends[side].index]);
    let preferred = [ranked[0][0], ranked[1][0]];
    let skip_reason = address_ports(ports(preferred), by_gid).map_or_else(Some, |addressing| addressing.doubt);

    let pairs = ranked[0].iter().enumerate().cartesian_product(ranked[1].iter().enumerate());
    let possible = pairs.filter_map(|((i, &first), (j, &second))| {
        let [ours, theirs] = ports([first, second]);
        let addressing = address_ports([ours, theirs], by_gid).ok()?;
        let (is_preferred, is_on_rails) = (i + j == 0, first.is_rail && second.is_rail);
        let nearness = (!addressing.is_one_subnet, ours.name != theirs.name, first.level + second.level, i + j);
        let cost = (addressing.doubt.is_some(), !is_preferred, !is_on_rails, nearness);
        let (indices, skip_reason) = ([first.index, second.index], skip_reason.clone());
        Some((cost, PortPair { indices, addressing, is_preferred, skip_reason }))
    });
    let mut possible = possible.sorted_by_key(|(cost, _)| *cost).map(|(_, pair)| pair).collect_vec();
    // The ports of an NVSwitch management bridge all fail alike, so one trial of them is enough.
    let mut has_bridge_trial = false;
    possible.retain(|pair| {
        let is_bridge =
            |side: usize| ranks[side].ports[pair.indices[side]].nvswitch_management != NvswitchManagement::No;
        !(is_bridge(0) || is_bridge(1)) || !mem::replace(&mut has_bridge_trial, true)
    });
    match skip_reason {
        Some(why) if possible.is_empty() => {
            let [first, second] = ranks.each_ref().map(|rank| rank.ports.iter().map(PortCandidate::summary).join(", "));
            Err(format!(
                "the two ranks have no compatible ports: the first has {first}, and the second {second}; {why}"
            ))
        }
        _ => Ok(possible),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a rank that has GPU `gpu` on a node with a rail for each of eight GPUs, and these other ports.
    fn rank_with_rails(gpu: usize, rail: impl Fn(usize) -> PortCandidate, others: &[PortCandidate]) -> RankPorts {
        let rails =
            (0..8).map(|index| PortCandidate { name: index.to_string(), ..rail(index).beside_gpu(index == gpu) });
        RankPorts { ports: rails.chain(others.iter().cloned()).collect(), local_rank: gpu, has_gpu: true }
    }

    fn host_rank(ports: &[PortCandidate], local_rank: usize) -> RankPorts {
        RankPorts { ports: ports.into(), local_rank, has_gpu: false }
    }

    fn roce(address: &str) -> PortCandidate {
        PortCandidate::roce("roce", 400.0, &[&format!("::ffff:{address}")])
    }

    fn infiniband(gid: &str) -> PortCandidate {
        PortCandidate::infiniband("ib", 400.0, gid)
    }

    fn first_pairs(ranks: [RankPorts; 2], on_one_node: bool, count: usize) -> Vec<[usize; 2]> {
        port_pairs(&ranks, on_one_node, false).unwrap().iter().take(count).map(|pair| pair.indices).collect()
    }

    #[test]
    fn after_the_nearest_ports_come_those_of_one_rail() {
        let per_rail_subnets = |gpu| rank_with_rails(gpu, |rail| roce(&format!("10.{rail}.0.1")), &[]);
        assert_eq!(first_pairs([0, 4].map(per_rail_subnets), false, 3), [[0, 4], [0, 0], [4, 4]]);
        let one_default_prefix = |gpu| rank_with_rails(gpu, |_| infiniband("fe80::1"), &[]);
        assert_eq!(first_pairs([0, 4].map(one_default_prefix), false, 3), [[0, 4], [0, 0], [4, 4]]);
    }

    #[test]
    fn a_common_subnet_counts_for_more_than_a_common_name() {
        let shifted = |by| rank_with_rails(0, |rail| roce(&format!("10.{}.0.1", (rail + by) % 8)), &[]);
        assert_eq!(first_pairs([0, 4].map(shifted), false, 3), [[0, 0], [0, 4], [4, 0]]);
    }

    #[test]
    fn infiniband_ports_in_different_subnets_cost_no_trial() {
        let prefixes = |gpu| rank_with_rails(gpu, |rail| infiniband(&format!("fe80:0:0:{rail}::1")), &[]);
        let pairs = first_pairs([0, 4].map(prefixes), false, 64);
        assert!(pairs[0] == [0, 0] && pairs.len() == 8, "{pairs:?}");
        let managers = |gpu| {
            let mut rank = rank_with_rails(gpu, |_| infiniband("fe80::1"), &[]);
            rank.ports.iter_mut().zip(1..).for_each(|(rail, sm_lid)| rail.port.sm_lid = sm_lid);
            rank
        };
        assert_eq!(first_pairs([0, 4].map(managers), false, 2), [[0, 0], [4, 4]]);
    }

    #[test]
    fn routed_rails_come_before_a_storage_subnet() {
        let node = |node| {
            let storage = roce(&format!("192.0.2.{node}"));
            rank_with_rails(0, |rail| roce(&format!("10.{rail}.{node}.1")), &[storage])
        };
        let pairs = first_pairs([1, 2].map(node), false, 65);
        assert_eq!((&pairs[..2], pairs[64]), (&[[0, 0], [1, 1]][..], [8, 8]));
    }

    #[test]
    fn skipping_the_preferred_ports_has_a_reason() {
        let node = |pkey| rank_with_rails(0, |_| infiniband("fe80::1").with_pkeys(&[pkey]), &[roce("192.0.2.1")]);
        let pair = port_pairs(&[0x8001, 0x8002].map(node), false, false).unwrap().remove(0);
        assert_eq!(pair.indices, [8, 8]);
        assert!(pair.skip_reason.unwrap().starts_with("0 and 0 share no partition"));

        let node = |sm_lid| {
            let mut rank = rank_with_rails(0, |_| infiniband("fe80::1"), &[roce("192.0.2.1")]);
            rank.ports[..8].iter_mut().for_each(|rail| rail.port.sm_lid = sm_lid);
            rank
        };
        let pairs = port_pairs(&[1, 2].map(node), false, false).unwrap();
        assert!(pairs[0].indices == [8, 8] && pairs[1].is_preferred, "{:?}", &pairs[..2]);
        assert_eq!(pairs[0].skip_reason.as_deref(), Some("0 and 0 have different subnet managers, at LIDs 1 and 2"));
    }

    #[test]
    fn each_rank_has_its_own_rail_between_nodes_and_a_pair_shares_one_within_a_node() {
        let rails = ["a", "b", "c", "d"].map(|name| PortCandidate { name: name.into(), ..infiniband("fe80::1") });
        let first = |local_ranks: [usize; 2], on_one_node| {
            first_pairs(local_ranks.map(|local_rank| host_rank(&rails, local_rank)), on_one_node, 1)[0]
        };
        assert_eq!([first([2, 2], false), first([1, 3], false), first([1, 3], true)], [[2, 2], [1, 3], [1, 1]]);
    }

    #[test]
    fn both_ports_must_have_the_same_link_layer() {
        let (ethernet, infiniband) = (roce("192.0.2.1"), infiniband("fe80::1"));
        let ranks = [host_rank(&[ethernet.clone(), infiniband.clone()], 0), host_rank(&[infiniband], 0)];
        assert_eq!(first_pairs(ranks.clone(), false, 2), [[1, 0]]);
        let [_, infiniband_only] = ranks;
        let error = port_pairs(&[host_rank(&[ethernet], 0), infiniband_only], false, false).unwrap_err();
        assert!(error.contains("RoCE v2, GID 1 = ::ffff:192.0.2.1") && error.contains("InfiniBand, LID 7"), "{error}");
    }
}
