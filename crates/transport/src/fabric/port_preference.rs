//! Puts the ports of one rank in order of preference.

use ferrybench_system::{PortTraits, RankedPort};
use itertools::Itertools;

use super::port::PortCandidate;

/// Returns the ports, best first, as [`ferrybench_system::rank_ports`] orders them.
pub(super) fn rank_ports(ports: &[PortCandidate], local_rank: usize, has_gpu: bool) -> Vec<RankedPort> {
    ferrybench_system::rank_ports(&ports.iter().map(traits).collect_vec(), local_rank, has_gpu)
}

fn traits(candidate: &PortCandidate) -> PortTraits<'_> {
    let PortCandidate { name, port, place, .. } = candidate;
    let (prefix, sm_lid) = candidate.infiniband_subnet();
    PortTraits {
        name,
        number: port.number,
        address: place.address.as_deref(),
        is_ethernet: port.ethernet,
        rate: candidate.rate(),
        subnet: format!("{prefix} {sm_lid}"),
        is_software: candidate.is_software,
        nvswitch_management: candidate.nvswitch_management,
        locality: place.locality,
        is_numa_local: place.is_numa_local.clone(),
        is_beside_own_gpu: place.is_beside_own_gpu,
        is_beside_any_gpu: place.is_beside_any_gpu,
    }
}

#[cfg(test)]
mod tests {
    use ferrybench_system::NvswitchManagement;

    use super::*;

    fn infiniband(name: &str, gigabits: f64) -> PortCandidate {
        PortCandidate::infiniband(name, gigabits, "fe80::1")
    }

    fn roce(name: &str, gigabits: f64) -> PortCandidate {
        PortCandidate::roce(name, gigabits, &["::ffff:192.0.2.1"])
    }

    fn at(address: &str, mut port: PortCandidate) -> PortCandidate {
        port.place.address = Some(address.into());
        port
    }

    /// Returns the first choice of each of these local ranks.
    fn first_choices(ports: &[PortCandidate], local_ranks: &[usize], has_gpu: bool) -> String {
        local_ranks.iter().map(|&rank| &ports[rank_ports(ports, rank, has_gpu)[0].index].name).join(" ")
    }

    #[test]
    fn the_ranks_use_all_rails_starting_with_those_of_their_socket() {
        let rails = ["a", "b", "c", "d"].map(|name| infiniband(name, 400.0));
        assert_eq!(first_choices(&rails, &[0, 1, 2, 3, 4], true), "a b c d a");
        for (sockets, expected) in
            [([0, 0, 1, 1], "a b c d"), ([0, 1, 0, 1], "a c b d"), ([1, 1, 0, 0], "c d a b"), ([1; 4], "c d a b")]
        {
            let mut rails = rails.clone();
            for (rail, socket) in rails.iter_mut().zip([0, 0, 1, 1]) {
                rail.place.is_numa_local = sockets.map(|of_rank| of_rank == socket).into();
            }
            assert_eq!(first_choices(&rails, &[0, 1, 2, 3], false), expected);
        }
        assert_eq!(first_choices(&rails[..3], &[0, 2, 4], false), "a c b");
    }

    #[test]
    fn rails_are_ordered_by_pci_address_with_second_ports_last() {
        let ports = [("a", "0000:5e:00.0"), ("b", "0000:5e:00.1"), ("c", "0000:18:00.0"), ("d", "0000:18:00.1")];
        let ports = ports.map(|(name, address)| at(address, infiniband(name, 200.0)));
        assert_eq!(first_choices(&ports, &[0, 1, 2, 3], false), "c a d b");
    }

    #[test]
    fn ports_for_storage_and_management_lose_to_the_rails() {
        let in_other_subnet = PortCandidate::infiniband("storage", 200.0, "fe80:0:0:1::1");
        for (rails_are_roce, other) in [
            (false, infiniband("storage", 200.0)),
            (false, infiniband("storage", 400.0)),
            (false, in_other_subnet.beside_gpu(false)),
            (false, roce("storage", 200.0).beside_gpu(true)),
            (true, roce("management", 25.0).beside_gpu(true)),
            (true, infiniband("storage", 200.0)),
        ] {
            let rail = |name| if rails_are_roce { roce(name, 200.0) } else { infiniband(name, 200.0) };
            let ports = [vec![other], ["a", "b", "c"].map(|name| rail(name).beside_gpu(false)).into()].concat();
            assert_eq!(first_choices(&ports, &[0, 1, 2, 3], true), "a b c a", "{:?}", ports[0]);
        }
        let dual_port =
            [("e0", "0000:18:00.0"), ("e1", "0000:18:00.1")].map(|(name, address)| at(address, roce(name, 100.0)));
        assert_eq!(first_choices(&[&dual_port[..], &[infiniband("ib", 100.0)]].concat(), &[0, 1], false), "ib ib");
    }

    #[test]
    fn a_gpu_keeps_its_own_rail_when_that_is_degraded() {
        let ports = [infiniband("other", 400.0).beside_gpu(false), infiniband("own", 100.0).beside_gpu(true)];
        assert_eq!(first_choices(&ports, &[0], true), "own");
    }

    #[test]
    fn software_devices_and_likely_nvswitch_ports_come_last() {
        let software = PortCandidate { is_software: true, ..roce("rxe0", 400.0) };
        let bridge = PortCandidate { nvswitch_management: NvswitchManagement::Likely, ..infiniband("bridge", 100.0) };
        let ports = [software, bridge, roce("slow", 25.0)];
        assert_eq!(rank_ports(&ports, 0, false).iter().map(|port| port.index).collect_vec(), [2, 1, 0]);
    }
}
