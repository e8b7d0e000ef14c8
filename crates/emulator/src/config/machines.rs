//! Whole nodes of real clusters: their CPUs, their GPUs and their NICs.
//!
//! `peripherals/machines.rs` has the PCIe topology of each node, and names the sources for it.

use super::gpu::{GpuEmulator, NvlinkDomain};
use super::peripherals::Peripherals;
use crate::ofi::OfiEmulator;

/// A node of a real cluster.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    /// The name, for the messages of tests.
    pub name: &'static str,
    /// The CPUs. They are not emulated, so only a pure function can be tested with them.
    pub cpus: CpuTopology,
    /// The GPUs and their driver.
    pub gpus: GpuEmulator,
    /// The NICs, and the places of the NICs and the GPUs in the PCIe topology.
    pub peripherals: Peripherals,
    /// The libfabric, if the node's NICs need it.
    pub libfabric: Option<OfiEmulator>,
}

/// The CPUs of a node. Linux numbers the first hardware threads of all cores before the second ones.
#[derive(Clone, Copy, Debug)]
pub struct CpuTopology {
    /// The number of sockets.
    pub sockets: usize,
    /// The number of NUMA nodes that have CPUs, in the whole node.
    pub numa_nodes: usize,
    /// The number of cores in the whole node.
    pub cores: usize,
    /// The number of cores that share a last-level cache.
    pub cores_per_cache: usize,
    /// The number of hardware threads of each core.
    pub threads_per_core: usize,
}

/// Two Xeons of 56 cores, as in NVIDIA's user guides for the DGX H100 and the DGX B200.
const TWO_XEONS: CpuTopology =
    CpuTopology { sockets: 2, numa_nodes: 2, cores: 112, cores_per_cache: 56, threads_per_core: 2 };

/// Returns `sockets` Grace CPUs, which have 72 cores each and no SMT.
const fn grace(sockets: usize) -> CpuTopology {
    CpuTopology { sockets, numa_nodes: sockets, cores: 72 * sockets, cores_per_cache: 72, threads_per_core: 1 }
}

/// Returns a node whose GPUs have `nvlinks` NVLinks each. Like all recent GPUs, they claim to order RDMA writes.
const fn node(name: &'static str, cpus: CpuTopology, nvlinks: u32, peripherals: Peripherals) -> Machine {
    let gpus = GpuEmulator {
        nvlinks,
        version: 12_080,
        orders_writes: true,
        pcie_generation: 5,
        crosses_root_complex: true,
        ..GpuEmulator::with_gpus(peripherals.gpus.len() as u32)
    };
    Machine { name, cpus, gpus, peripherals, libfabric: None }
}

impl Machine {
    /// A DGX H100, which is an HGX H100 with eight rails and NICs for storage.
    pub const HGX_H100: Self = node("HGX H100", TWO_XEONS, 18, Peripherals::HGX_H100);

    /// An HGX B200 with eight rails.
    pub const HGX_B200: Self = node("HGX B200", TWO_XEONS, 18, Peripherals::HGX_B200);

    /// A two-socket server with eight PCIe GPUs, no NVLink and no PCIe switch.
    pub const PCIE_SERVER: Self = node("PCIe server", TWO_XEONS, 0, Peripherals::EIGHT_PCIE_GPUS);

    /// A two-socket server with eight PCIe GPUs, eight rails and no NVLink. Each PCIe switch has two GPUs and two rails.
    pub const SWITCHED_PCIE_SERVER: Self =
        node("switched PCIe server", TWO_XEONS, 0, Peripherals::SWITCHED_PCIE_SERVER);

    /// A node of four GH200 superchips, with six NVLinks between each two GPUs.
    pub const QUAD_GH200: Self = node("quad GH200", grace(4), 18, Peripherals::QUAD_GH200).coherent();

    /// An AWS p5.48xlarge, which has two AMD EPYC 7R13 and an HGX H100 baseboard.
    pub const AWS_P5: Self = {
        let cpus = CpuTopology { sockets: 2, numa_nodes: 2, cores: 96, cores_per_cache: 8, threads_per_core: 2 };
        node("AWS p5", cpus, 18, Peripherals::AWS_P5).with_libfabric(OfiEmulator::EFA)
    };

    /// An HPE Cray EX node like those of Perlmutter. It has an AMD EPYC 7763 that is split into four NUMA nodes, and
    /// four A100 with four NVLinks between each two.
    pub const CRAY_EX: Self = {
        let cpus = CpuTopology { sockets: 1, numa_nodes: 4, cores: 64, cores_per_cache: 8, threads_per_core: 2 };
        let mut node = node("Cray EX", cpus, 12, Peripherals::CRAY_EX).with_libfabric(OfiEmulator::CXI);
        node.gpus.pcie_generation = 4;
        node
    };

    /// A compute tray of a GB200 NVL72 on which IMEX is set up.
    pub const NVL72_TRAY: Self = {
        let mut tray = node("NVL72 tray", grace(2), 18, Peripherals::GB200_TRAY).coherent();
        tray.gpus.nvlink_domain = Some(NvlinkDomain { has_imex_channel: true, has_imex_daemon: true });
        tray
    };

    const fn coherent(mut self) -> Self {
        self.gpus.is_coherent = true;
        self
    }

    const fn with_libfabric(self, libfabric: OfiEmulator) -> Self {
        Self { libfabric: Some(OfiEmulator { nics: self.peripherals.ofi_nics, ..libfabric }), ..self }
    }
}
