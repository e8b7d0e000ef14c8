//! How far apart two devices are, in the words of `nvidia-smi topo -m`.

use ferrybench_memory::nvlinks_to;
use ferrybench_system::pci;

use crate::facts::{Bus, Facts, Gpu, Hop, Link, Rank, Trial};

/// From the nearest.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::Display, strum::EnumIter, strum::EnumMessage,
)]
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

/// A GPU or an adapter of one rank.
pub(crate) struct Device<'a> {
    /// Such as `GPU 0` or `mlx5_0`.
    pub(crate) name: String,
    pub(crate) bus: &'a Bus,
    pub(crate) gpu: Option<&'a Gpu>,
}

impl Rank {
    /// Its GPUs, and then the adapters that sit on a bus.
    pub(crate) fn on_the_bus(&self) -> Vec<Device<'_>> {
        let gpus = self.devices.gpus.iter().enumerate();
        let gpus = gpus.map(|(index, gpu)| Device { name: format!("GPU {index}"), bus: &gpu.bus, gpu: Some(gpu) });
        let adapters = self.devices.adapters.iter().filter(|adapter| !adapter.is_software);
        gpus.chain(adapters.map(|adapter| Device { name: adapter.name.clone(), bus: &adapter.bus, gpu: None }))
            .collect()
    }

    pub(crate) fn distance(&self, first: &Bus, second: &Bus) -> Distance {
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
        // A switch is two hops: its port towards the root, and its port towards the device.
        match first.below_the_fork(second).map(<[Hop]>::len) {
            [ours, _] if ours == first.hops.len() => Distance::Phb,
            [..=2, ..=2] => Distance::Pix,
            _ => Distance::Pxb,
        }
    }
}

impl Gpu {
    /// How many NVLinks it has to another.
    pub(crate) fn nvlinks_to(&self, other: &Self) -> usize {
        nvlinks_to(&self.nvlinks, other.bus.address()).min(nvlinks_to(&other.nvlinks, self.bus.address()))
    }
}

impl Bus {
    pub(crate) fn address(&self) -> &str {
        self.hops.last().map_or("", |hop| &hop.address)
    }

    /// The hops of each that are not the other's too.
    pub(crate) fn below_the_fork<'a>(&'a self, other: &'a Self) -> [&'a [Hop]; 2] {
        let shared =
            self.hops.iter().zip(&other.hops).take_while(|(ours, theirs)| ours.address == theirs.address).count();
        [&self.hops[shared..], &other.hops[shared..]]
    }

    pub(crate) fn crosses_sockets_to(&self, other: &Self) -> bool {
        self.socket.zip(other.socket).is_some_and(|(ours, theirs)| ours != theirs)
    }
}

impl Link {
    /// In MB/s each way.
    pub(crate) fn rate(self) -> f64 {
        pci::link_rate(self.gigatransfers, self.lanes)
    }

    pub(crate) fn name(self) -> String {
        pci::link_name(self.gigatransfers, self.lanes)
    }
}

impl Facts {
    pub(crate) fn is_between_nodes(&self, trial: &Trial) -> bool {
        self.ranks[trial.ranks[0]].node() != self.ranks[trial.ranks[1]].node()
    }
}
