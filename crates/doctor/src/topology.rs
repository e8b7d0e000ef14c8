//! Computes the distance between two devices from their PCIe paths, in the terms of `nvidia-smi topo -m`, and
//! finds the slowest link of a path.

use ferrybench_record::inventory::PcieMode;
use ferrybench_system::pci;

use crate::facts::{Facts, GpuFacts, NicFacts, NvlinkEnd, PcieHop, PcieLink, PciePath, RankFacts, TransportTrial};

/// The kind of path between two devices. The variants are ordered from nearest to farthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumMessage)]
#[strum(serialize_all = "UPPERCASE")]
pub(crate) enum Distance {
    #[strum(message = "through one PCIe switch")]
    Pix,
    #[strum(message = "through several PCIe switches")]
    Pxb,
    #[strum(message = "through a host bridge")]
    Phb,
    #[strum(message = "between host bridges of one NUMA node")]
    Node,
    #[strum(message = "between NUMA nodes")]
    Sys,
    #[strum(to_string = "?", message = "unknown")]
    Unknown,
}

/// A GPU or a NIC of one rank.
pub(crate) struct PcieDevice<'a> {
    /// The name that the report uses, such as `GPU 0` or `mlx5_0`.
    pub(crate) name: String,
    pub(crate) bus: &'a PciePath,
    pub(crate) gpu: Option<&'a GpuFacts>,
    pub(crate) nic: Option<&'a NicFacts>,
}

/// The slowest link on a device's PCIe path.
pub(crate) struct Bottleneck<'a> {
    /// The switch or the device at the lower end of the link.
    pub(crate) hop: &'a PcieHop,
    pub(crate) now: PcieLink,
    /// The best link that both ends support.
    pub(crate) best: PcieLink,
    /// The best link that the device supports.
    pub(crate) wanted: PcieLink,
    /// Whether the link was read at its working speed.
    pub(crate) is_awake: bool,
    /// Whether the upper end of the link is known. If it is not, `best` is only what the device supports.
    pub(crate) is_slot_known: bool,
}

impl RankFacts {
    /// Returns the rank's GPUs, followed by its NICs except those that are implemented in software or manage
    /// NVSwitches.
    pub(crate) fn pcie_devices(&self) -> Vec<PcieDevice<'_>> {
        let gpus = self.devices.gpus.iter().enumerate();
        let gpus = gpus.map(|(index, gpu)| (format!("GPU {index}"), gpu));
        let gpus = gpus.map(|(name, gpu)| PcieDevice { name, bus: &gpu.bus, gpu: Some(gpu), nic: None });
        let nics = self.network_nics().filter(|nic| !nic.is_software);
        gpus.chain(nics.map(|nic| PcieDevice { name: nic.name.clone(), bus: &nic.bus, gpu: None, nic: Some(nic) }))
            .collect()
    }

    pub(crate) fn distance(&self, first: &PciePath, second: &PciePath) -> Distance {
        if first.root.is_empty() || second.root.is_empty() {
            return Distance::Unknown;
        }
        if first.root != second.root {
            return match (first.numa_node.zip(second.numa_node), self.cpus.sockets.len()) {
                (Some((first, second)), _) if first != second => Distance::Sys,
                (Some(_), _) | (None, 1) => Distance::Node,
                (None, _) => Distance::Unknown,
            };
        }
        // A PCIe switch appears as two hops: its upstream port and its downstream port.
        match first.unshared_hops(second).map(<[PcieHop]>::len) {
            [ours, _] if ours == first.hops.len() => Distance::Phb,
            [..=2, ..=2] => Distance::Pix,
            _ => Distance::Pxb,
        }
    }
}

impl GpuFacts {
    /// Returns the number of NVLinks between this GPU and `other`, whether direct or through a switch.
    pub(crate) fn nvlinks_to(&self, other: &Self) -> usize {
        let count = |from: &Self, to: &Self| NvlinkEnd::count_to(&from.nvlinks, to.bus.address());
        count(self, other).min(count(other, self))
    }
}

impl PciePath {
    pub(crate) fn address(&self) -> &str {
        self.hops.last().map_or("", |hop| &hop.address)
    }

    /// Returns the hops of each of the two paths below their last common bridge.
    pub(crate) fn unshared_hops<'a>(&'a self, other: &'a Self) -> [&'a [PcieHop]; 2] {
        let shared =
            self.hops.iter().zip(&other.hops).take_while(|(ours, theirs)| ours.address == theirs.address).count();
        [&self.hops[shared..], &other.hops[shared..]]
    }

    /// Returns the number of host bridges and bridges that are upstream of both devices.
    pub(crate) fn shared_bridges(&self, other: &Self) -> usize {
        let is_same_root = !self.root.is_empty() && self.root == other.root;
        if is_same_root { 1 + self.hops.len() - self.unshared_hops(other)[0].len() } else { 0 }
    }

    /// Returns the address of the topmost PCIe switch above the device, which is the hop below the root port.
    pub(crate) fn top_switch(&self) -> Option<&str> {
        self.hops.get(1).filter(|_| self.hops.len() > 2).map(|hop| &*hop.address)
    }

    /// Returns the slowest link of the path, if it is slower than the device supports.
    ///
    /// Each link has two entries in `hops`: the downstream port above it, and the switch or device below it. The bridges
    /// of a virtual machine are emulated, so there only the device itself is checked.
    pub(crate) fn bottleneck(&self, is_virtual: bool) -> Option<Bottleneck<'_>> {
        let wanted = self.hops.last()?.max_link?;
        let hops = if is_virtual { &self.hops[self.hops.len() - 1..] } else { &self.hops };
        let links = hops.rchunks(2).enumerate().filter_map(|(above, ends)| {
            let (hop, now) = ends.last().and_then(|hop| Some((hop, hop.link?)))?;
            let best = ends.iter().filter_map(|end| end.max_link).reduce(|a, b| PcieLink {
                gigatransfers: a.gigatransfers.min(b.gigatransfers),
                lanes: a.lanes.min(b.lanes),
            })?;
            // An idle device may have lowered the speed of its own link. For that link, use the current width with the
            // highest speed that both ends support.
            let is_awake = self.is_awake || above > 0;
            let now = if is_awake { now } else { PcieLink { lanes: now.lanes, ..best } };
            Some(Bottleneck { hop, now, best, wanted, is_awake, is_slot_known: hops.len() > 1 })
        });
        links.min_by(|a, b| a.now.rate().total_cmp(&b.now.rate())).filter(|link| link.now.rate() < wanted.rate())
    }

    pub(crate) fn crosses_sockets_to(&self, other: &Self) -> bool {
        self.socket.zip(other.socket).is_some_and(|(ours, theirs)| ours != theirs)
    }
}

impl PcieLink {
    /// Returns the line rate in MB/s in each direction.
    pub(crate) fn rate(self) -> f64 {
        pci::line_rate(self.gigatransfers, self.lanes)
    }

    /// Returns the generation and the width, or `None` if the speed is that of no generation.
    pub(crate) fn mode(self) -> Option<PcieMode> {
        let index = pci::GENERATIONS.iter().position(|&speed| speed == self.gigatransfers)?;
        Some(PcieMode { generation: index as u32 + 1, lanes: self.lanes })
    }

    pub(crate) fn name(self) -> String {
        pci::link_name(self.gigatransfers, self.lanes)
    }
}

impl Facts {
    pub(crate) fn is_between_nodes(&self, trial: &TransportTrial) -> bool {
        self.ranks[trial.ranks[0]].node_id() != self.ranks[trial.ranks[1]].node_id()
    }
}
