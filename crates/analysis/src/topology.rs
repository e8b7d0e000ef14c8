//! Where the ranks of a run were placed, as far as its file states that.

use ferrybench_record::RankRecord;
use itertools::Itertools;

/// The nodes of a run and the hardware of its ranks.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    /// The number of nodes, or `None` if the file does not state it.
    pub node_count: Option<usize>,
    /// The placement of each rank. It is empty if the file does not say which rank ran where.
    pub ranks: Vec<RankPlacement>,
}

/// The hardware that one rank used. A field is `None` if the rank used no such device, or the file does not name it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RankPlacement {
    /// The index of the rank's node, counted from 0 in the order of the ranks.
    pub node: usize,
    /// The NUMA node of the rank's CPU.
    pub numa_node: Option<usize>,
    /// The hardware thread that the rank was bound to.
    pub cpu: Option<usize>,
    /// The GPU that holds the rank's buffers.
    pub gpu: Option<GpuId>,
    /// The name of the rank's HCA or network interface.
    pub nic: Option<String>,
}

/// The identity of a GPU. Its index alone is not enough: two ranks that each see only their own GPU both call it 0.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuId {
    /// The UUID, which only a JSON record states.
    pub uuid: Option<String>,
    /// The PCI address, or for a CSV file the index. It is unique only within a node.
    pub address: String,
}

impl Topology {
    /// Builds the topology of ranks from a record. Nodes that have the same host name stay apart.
    pub(crate) fn from_ranks<'a>(ranks: impl IntoIterator<Item = &'a RankRecord>) -> Self {
        Self::from_named_nodes(ranks.into_iter().map(|rank| {
            let gpu =
                rank.gpu.as_ref().map(|gpu| GpuId { uuid: Some(gpu.uuid.clone()), address: gpu.pci_address.clone() });
            let nic = rank.nic.as_ref().map(|nic| ferrybench_record::text::sanitize(&nic.name));
            (
                (rank.node, &rank.host),
                RankPlacement { node: 0, numa_node: rank.cpu.numa_node, cpu: Some(rank.cpu.id), gpu, nic },
            )
        }))
    }

    /// Builds a topology from ranks that each come with a name for their node, and numbers those nodes.
    pub(crate) fn from_named_nodes<Name: Ord>(ranks: impl IntoIterator<Item = (Name, RankPlacement)>) -> Self {
        let mut nodes = std::collections::BTreeMap::new();
        let ranks = ranks.into_iter().map(|(name, rank)| {
            let next = nodes.len();
            RankPlacement { node: *nodes.entry(name).or_insert(next), ..rank }
        });
        let ranks = ranks.collect_vec();
        Self { node_count: (!ranks.is_empty()).then_some(nodes.len()), ranks }
    }

    /// Returns whether the ranks are known to have run on more than one node.
    pub fn is_multi_node(&self) -> bool {
        self.node_count > Some(1)
    }

    /// Returns whether all ranks have their buffers on the same GPU, so that the run measures no link. Containers of
    /// one machine are separate nodes, so only a UUID can show that they share a GPU.
    pub fn shares_gpu(&self) -> bool {
        let gpus =
            self.ranks.iter().map(|rank| rank.gpu.as_ref().map(|gpu| (gpu, gpu.uuid.is_none().then_some(rank.node))));
        self.ranks.len() > 1 && { gpus }.all_equal_value().is_ok_and(|gpu| gpu.is_some())
    }

    /// Returns whether two ranks were bound to the same hardware thread.
    pub fn shares_cpu(&self) -> bool {
        !self.ranks.iter().filter_map(|rank| Some((rank.node, rank.cpu?))).all_unique()
    }
}
