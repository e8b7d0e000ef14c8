//! The facts about one GPU or NIC, and about its place in the PCIe tree.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{GpuHealth, NvlinkEnd, RegistrationKind};
use crate::bounds::{MAX_DEVICE_ENTRIES, bounded};

facts! {
    pub struct GpuFacts {
        pub name: String,
        pub uuid: String,
        pub bus: PciePath,
        /// The indices of the GPUs to which the driver allows P2P access from this one.
        #[serde(deserialize_with = "bounded::<_, _, MAX_DEVICE_ENTRIES>")]
        pub peers: Vec<usize>,
        /// The remote end of each active NVLink.
        #[serde(deserialize_with = "bounded::<_, _, MAX_DEVICE_ENTRIES>")]
        pub nvlinks: Vec<NvlinkEnd>,
        pub nvlinks_down: usize,
        /// The rate of one NVLink in each direction, in MB/s.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub nvlink_mb_s: Option<u32>,
        /// The cluster UUID and the clique of the GPU's NVLink domain, if that domain may span nodes.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub nvlink_domain: Option<String>,
        /// Whether the GPU reaches the CPU over a coherent link, such as NVLink-C2C, instead of PCIe.
        pub is_coherent: bool,
        /// Whether the GPU is too old for ferrybench's kernels.
        pub is_too_old: bool,
        pub supports_rdma: bool,
        pub mps: Option<bool>,
        /// Whether the compute mode is not the default, so that several processes cannot use the GPU.
        pub is_exclusive: bool,
        /// The number of processes on the GPU, other than ferrybench and MPS.
        pub other_processes: Option<usize>,
        /// The total and the free size of BAR1, the PCIe aperture for device memory.
        pub bar1_bytes: Option<[u64; 2]>,
        pub is_mig: Option<bool>,
        pub is_vgpu: Option<bool>,
        pub health: GpuHealth,
    }

    /// A GPU that is on the PCIe bus, but that CUDA does not list.
    pub struct UnlistedGpu {
        pub bus: PciePath,
        /// The kernel driver that is bound to it, such as `nvidia` or `vfio-pci`.
        pub driver: Option<String>,
        /// Whether it has the PCI device ID of a GPU that CUDA lists.
        pub is_like_listed: bool,
        /// Whether it no longer answers reads of its configuration space.
        pub is_unresponsive: bool,
        /// Whether the process may open its device file, which a container or a device cgroup can prevent.
        pub may_open: bool,
        /// Whether NVML lists it. NVML ignores `CUDA_VISIBLE_DEVICES`.
        pub is_in_nvml: Option<bool>,
        pub is_mig: Option<bool>,
    }

    /// A value that the inventory could not read.
    pub struct UnreadFact {
        /// The device, such as `GPU 0` or `mlx5_0`.
        pub device: String,
        /// The name of the value or of a group of values, such as `serial` or `hw_counters`.
        pub what: String,
        pub why: String,
    }

    /// An RDMA device or a Slingshot NIC.
    pub struct NicFacts {
        pub name: String,
        /// The reason why the device cannot be opened.
        #[serde(rename = "obstacle")]
        pub open_error: Option<String>,
        /// Whether the device is neither InfiniBand nor RoCE, so that the verbs transports cannot use it.
        #[serde(rename = "is_foreign")]
        pub is_unsupported: bool,
        /// Whether the device is implemented in software, such as Soft-RoCE.
        pub is_software: bool,
        /// Whether the device manages the node's NVSwitches, and so reaches no other node.
        pub manages_nvswitches: bool,
        /// The model, such as `MT4129`.
        pub model: Option<String>,
        pub firmware: Option<String>,
        /// The board ID, which Mellanox calls the PSID.
        pub board_id: Option<String>,
        pub bus: PciePath,
        /// The place of the Data Direct function, through which a ConnectX-8 reaches a GPU.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub data_direct: Option<PciePath>,
        #[serde(deserialize_with = "bounded::<_, _, MAX_DEVICE_ENTRIES>")]
        pub ports: Vec<PortFacts>,
        #[serde(deserialize_with = "bounded::<_, _, MAX_DEVICE_ENTRIES>")]
        pub registrations: Vec<RegistrationResult>,
    }

    /// A NIC whose native interface is libfabric.
    pub struct OfiNicFacts {
        pub name: String,
        pub provider: String,
        pub gigabits: Option<f64>,
        pub is_down: bool,
        /// Whether this is a Slingshot NIC for which the rank has no virtual network identifier (VNI).
        pub lacks_vni: bool,
        pub bus: PciePath,
    }

    pub struct PortFacts {
        pub number: u8,
        pub is_active: bool,
        /// The logical and physical port states as sysfs gives them, such as `INIT, LinkUp`.
        pub state: String,
        pub is_ethernet: bool,
        /// The link rate in Gb/s.
        pub gigabits: Option<f64>,
        pub mtu: u32,
        /// The number of RoCE v2 GIDs that are not link-local.
        pub routable_gids: usize,
        /// On InfiniBand, the subnet prefix and the LID of the subnet manager.
        pub subnet: Option<String>,
        /// The values in the port's sysfs directories `counters` and `hw_counters`, by their file names.
        pub counters: BTreeMap<String, u64>,
    }

    /// The result of registering one kind of memory as an MR.
    pub struct RegistrationResult {
        pub memory: RegistrationKind,
        pub bytes: u64,
        /// The error, or `None` if the registration succeeded.
        pub error: Option<String>,
    }

    /// The position of a device in the PCIe tree.
    pub struct PciePath {
        /// The host bridge, such as `pci0000:10`.
        pub root: String,
        /// The bridges below the host bridge from the top down, followed by the device itself.
        #[serde(deserialize_with = "bounded::<_, _, MAX_DEVICE_ENTRIES>")]
        pub hops: Vec<PcieHop>,
        pub numa_node: Option<usize>,
        pub socket: Option<usize>,
        /// The type of the device's IOMMU group, such as `DMA-FQ` or `identity`, or `none` if it has no group.
        pub iommu: Option<String>,
        /// Whether the link was read at its working speed. An idle GPU lowers its link speed to save power.
        pub is_awake: bool,
    }

    /// One bridge or endpoint on a PCIe path.
    pub struct PcieHop {
        pub address: String,
        /// The current speed and width of the link.
        pub link: Option<PcieLink>,
        /// The highest speed and width that this end of the link supports.
        #[serde(rename = "best_link")]
        pub max_link: Option<PcieLink>,
        /// The total of correctable errors that AER has counted since boot.
        pub corrected_errors: Option<u64>,
        /// The same for uncorrectable errors, both fatal and non-fatal.
        pub uncorrected_errors: Option<u64>,
        /// Whether ACS redirects P2P traffic to the root complex. Only root can read this field and the two below.
        #[serde(rename = "redirects")]
        pub acs_redirects: Option<bool>,
        pub relaxed_ordering: Option<bool>,
        pub read_request_bytes: Option<u32>,
    }

    /// The speed and width of a PCIe link.
    #[derive(Copy)]
    pub struct PcieLink {
        /// The speed of each lane in GT/s.
        pub gigatransfers: f64,
        pub lanes: u32,
    }
}
