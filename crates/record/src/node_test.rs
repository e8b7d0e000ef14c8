//! The verdicts of `ferry suite --whole-node`. The measurements behind them are the runs and the matrices of the same
//! record.
#![allow(missing_docs)]

use serde::{Deserialize, Serialize};

use crate::inventory::{Device, Inventory};
use crate::metric::Unit;

/// The test of one node. A job on two nodes has one for each.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeTest {
    pub inventory: Inventory,
    pub links: Vec<LinkResult>,
    /// The findings, starting with the faults.
    pub findings: Vec<NodeFinding>,
    /// One sentence for each part of the test that the node lacks the hardware or the software for.
    pub not_tested: Vec<String>,
}

/// One figure of a node: a path between two devices, or between a device and host memory or the other node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LinkResult {
    pub kind: LinkTest,
    /// Whether all other paths of this kind were in use at the same time.
    pub all_at_once: bool,
    /// The devices, as [`LinkTest`] lists them.
    pub devices: Vec<Device>,
    /// The best value of the repeats, or `None` if no run gave a valid value.
    pub value: Option<f64>,
    pub unit: Unit,
    /// The line rate of the path, in the same unit.
    pub line_rate: Option<f64>,
    pub verdict: LinkVerdict,
}

/// What a [`LinkResult`] measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkTest {
    /// The bandwidth between the host buffers of two ranks, on a node without a GPU. It lists no devices.
    HostToHost,
    /// The bandwidth from the host memory of a GPU's NUMA node to the GPU. Its device is that GPU.
    FromHost,
    /// The same in the other direction.
    ToHost,
    /// The bandwidth from the first of two GPUs to the second.
    GpuToGpu,
    /// The bandwidth from a GPU through a port and back into the GPU. Its devices are the GPU and the port, or
    /// only the port if the buffers are in host memory.
    Loopback,
    /// The rate of small messages on that path.
    LoopbackMessageRate,
    /// The bandwidth from a GPU through a port to the same GPU of the other node. Its devices are this node's two.
    Rail,
    /// The rate of small messages on that path.
    RailMessageRate,
    /// The busbw of NCCL's allreduce on all GPUs of the node. It lists no devices.
    Allreduce,
    /// The same for alltoall.
    Alltoall,
    /// The busbw of NCCL's allreduce on all GPUs of both nodes. It lists no devices.
    AllreduceBetweenNodes,
    /// The same for alltoall.
    AlltoallBetweenNodes,
}

/// The verdict on a [`LinkResult`], ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkVerdict {
    Ok,
    /// The data arrived, but there is neither a line rate nor another path to compare the speed with.
    NotJudged,
    /// The path is slower than it should be, but its ranks lacked NUMA-local cores of their own, or shared the
    /// hardware with another run.
    Inconclusive,
    Slow,
    /// The run aborted, or the path could not be connected.
    Failed,
    WrongData,
}

/// Something that is wrong with a node, or that may be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeFinding {
    pub code: FindingCode,
    /// Whether the node fails because of it. Otherwise it is a warning.
    pub is_fault: bool,
    /// The devices at fault. It is empty if the finding is about the node as a whole.
    pub devices: Vec<Device>,
    /// What was found, without the names of those devices, as in `its link is x8 of x16`.
    pub text: String,
}

/// The class of a [`NodeFinding`]. The names are stored in the record, and are listed in `docs/formats.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingCode {
    WrongData,
    MissingGpu,
    FailedRun,
    Slow,
    /// Devices that are fast alone are slow when all run at once.
    SharedBottleneck,
    PcieLink,
    NvlinkDown,
    PortDown,
    PortRate,
    /// A GPU's NIC is on another socket.
    FarNic,
    /// An error counter rose during the test.
    ErrorCounter,
    /// A GPU was slowed by its hardware or its temperature during the test.
    Throttled,
    /// A GPU's memory has rows or pages that wait to be remapped or retired, or could not be.
    MemoryRepair,
    /// NCCL used sockets between the nodes, or ran without GPUDirect RDMA.
    NcclPath,
    /// A code that this release does not know.
    #[serde(other)]
    Other,
}

impl LinkTest {
    pub fn is_between_nodes(self) -> bool {
        matches!(self, Self::Rail | Self::RailMessageRate | Self::AllreduceBetweenNodes | Self::AlltoallBetweenNodes)
    }
}

impl NodeTest {
    /// Names the devices at fault, as in `a fault in GPU 3 (serial 1650123456789, 0000:5d:00.0)`, if there is a fault.
    pub fn fault_summary(&self) -> Option<String> {
        let faults = self.findings.iter().filter(|finding| finding.is_fault);
        let devices = faults.flat_map(|fault| &fault.devices).map(|device| self.inventory.describe(device));
        let named = crate::text::format_nonempty_list(devices, 4).map(|names| format!(" in {names}"));
        self.has_fault().then(|| format!("a fault{}", named.unwrap_or_default()))
    }

    pub fn has_fault(&self) -> bool {
        self.findings.iter().any(|finding| finding.is_fault)
    }
}
