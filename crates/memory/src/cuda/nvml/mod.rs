//! Queries NVML and the CUDA driver for a GPU's PCIe and NVLink connections and for how the GPU is shared. No query
//! needs a CUDA context.

mod fields;
mod health;

use std::fmt;

use cudarc::driver::sys::{CUcomputemode, CUdevice_attribute as Attribute};
use nvml_wrapper::enum_wrappers::device::{GpuVirtualizationMode, P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::sys_exports::field_id::{NVML_FI_DEV_NVLINK_GET_SPEED, NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON};
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

pub use self::health::{GpuCounter, GpuHealth};
use super::driver::GpuInfo;

/// An upper bound on the number of NVLinks of a GPU. NVML rejects the index of a link that does not exist.
const MAX_NVLINKS: u32 = 64;
/// The value of `NVML_NVLINK_DEVICE_TYPE_SWITCH`.
const DEVICE_TYPE_SWITCH: u32 = 2;
/// The value of `NVML_GPU_FABRIC_STATE_COMPLETED`.
const FABRIC_STATE_COMPLETED: u8 = 3;

/// A handle to NVML. If NVML cannot be loaded, the queries still succeed and leave its values empty.
pub struct NvmlMonitor(Result<Nvml, NvmlError>);

/// The remote end of an active NVLink. The JSON file of `ferry doctor` stores it as `switch`, a PCI address or an empty
/// string.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum NvlinkEnd {
    /// An NVSwitch.
    #[serde(rename = "switch")]
    Switch,
    /// NVML does not report the remote end.
    #[default]
    #[serde(rename = "")]
    Unknown,
    /// The device at this PCI address, as in sysfs.
    #[serde(untagged)]
    Device(String),
}

/// The PCIe and NVLink connections of a GPU.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GpuLinks {
    /// The highest PCIe generation that both the GPU and its slot support, and the GPU's maximum number of lanes.
    pub pcie: Option<(u32, u32)>,
    /// Whether the GPU is attached to the CPU by a coherent link, as on Grace Hopper, instead of PCIe.
    pub is_coherent: bool,
    /// The remote end of each active NVLink.
    pub nvlink_ends: Vec<NvlinkEnd>,
    /// The number of NVLinks that are inactive.
    pub nvlinks_down: usize,
    /// The rate of one NVLink in each direction, in MB/s, without the overhead of its line code.
    pub nvlink_mb_s: Option<u32>,
}

/// The identity of an NVLink domain that may span nodes. GPUs can reach each other over NVLink if theirs are equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvlinkDomain {
    cluster_uuid: [u8; 16],
    clique: u32,
}

/// The capabilities of a GPU and how it is shared. A field is `None` if NVML does not report it.
pub struct GpuStatus {
    /// Whether the compute mode prevents a second process from using the GPU.
    pub is_exclusive: bool,
    /// The total and the free size of BAR1, in bytes.
    pub bar1: Option<[u64; 2]>,
    /// Whether MIG mode is enabled.
    pub is_mig: Option<bool>,
    /// Whether this is a vGPU, which is a share of a physical GPU that a hypervisor provides.
    pub is_vgpu: Option<bool>,
    /// The PIDs of the compute processes that run on the GPU.
    pub processes: Option<Vec<u32>>,
}

impl NvmlMonitor {
    /// Loads and initializes NVML, if it is installed.
    pub fn open() -> Self {
        Self(Nvml::init())
    }

    /// Returns the PCIe and NVLink connections of `gpu`.
    pub fn links(&self, gpu: &GpuInfo) -> GpuLinks {
        let is_coherent = gpu.is_coherent();
        let Some(device) = self.device(gpu) else { return GpuLinks { is_coherent, ..GpuLinks::default() } };
        let links = (0..MAX_NVLINKS).map(|number| device.link_wrapper_for(number));
        let (up, down): (Vec<_>, Vec<_>) =
            links.filter_map(|link| Some((link.is_active().ok()?, link))).partition(|(is_up, _)| *is_up);
        let ends = up.iter().map(|(_, link)| match ends_at_switch(&device, link.link()) {
            true => Ok(NvlinkEnd::Switch),
            false => link.remote_pci_info().map(|end| NvlinkEnd::Device(to_sysfs_address(&end.bus_id))),
        });
        let nvlink_ends: Vec<_> = ends.map(Result::unwrap_or_default).collect();
        GpuLinks {
            pcie: max_pcie_link(&device),
            is_coherent,
            nvlink_ends,
            nvlinks_down: down.len(),
            nvlink_mb_s: up.first().and_then(|(_, link)| nvlink_speed(&device, link.link())).map(nvlink_data_rate),
        }
    }

    /// Returns the capabilities of `gpu` and how it is shared.
    pub fn status(&self, gpu: &GpuInfo) -> GpuStatus {
        let device = self.device(gpu);
        let device = device.as_ref();
        let processes = device.and_then(|device| device.running_compute_processes().ok());
        GpuStatus {
            is_exclusive: gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
                != CUcomputemode::CU_COMPUTEMODE_DEFAULT as i32,
            bar1: self.bar1(gpu),
            is_mig: device.and_then(is_mig),
            is_vgpu: device.and_then(|device| Some(device.virtualization_mode().ok()? == GpuVirtualizationMode::Vgpu)),
            processes: processes.map(|all| all.iter().map(|process| process.pid).collect()),
        }
    }

    /// Returns whether NVML lists `gpu`, which may be hidden from this process by `CUDA_VISIBLE_DEVICES`.
    pub fn lists(&self, gpu: &GpuInfo) -> bool {
        self.device(gpu).is_some()
    }

    /// Returns whether NVML lists the GPU at a PCI address, or `None` if NVML cannot be loaded.
    pub fn lists_address(&self, address: &str) -> Option<bool> {
        Some(self.0.as_ref().ok()?.device_by_pci_bus_id(address).is_ok())
    }

    /// Returns whether MIG mode is enabled on the GPU at a PCI address.
    pub fn is_mig_at(&self, address: &str) -> Option<bool> {
        is_mig(&self.0.as_ref().ok()?.device_by_pci_bus_id(address).ok()?)
    }

    /// Returns the generation and the width of the PCIe link of `gpu`: the current ones, and the highest ones.
    pub fn pcie_links(&self, gpu: &GpuInfo) -> [Option<(u32, u32)>; 2] {
        let Some(device) = self.device(gpu) else { return [None; 2] };
        [device.current_pcie_link_gen().ok().zip(device.current_pcie_link_width().ok()), max_pcie_link(&device)]
    }

    /// Returns whether P2P between two GPUs of this node uses NVLink or PCIe switches only, and so avoids the root
    /// complex. Returns `false` if NVML cannot tell.
    pub fn p2p_avoids_root_complex(&self, first: &GpuInfo, second: &GpuInfo) -> bool {
        use TopologyLevel::{Internal, Multiple, Single};
        let (Some(first), Some(second)) = (self.device(first), self.device(second)) else { return false };
        matches!(first.p2p_status(&second, P2pCapabilitiesIndex::NvLink), Ok(P2pStatus::Ok))
            || matches!(first.topology_common_ancestor(second), Ok(Internal | Single | Multiple))
    }

    /// Returns the NVLink domain of `gpu`, if the GPU has joined one that may span nodes.
    pub fn nvlink_domain(&self, gpu: &GpuInfo) -> Option<NvlinkDomain> {
        let device = self.device(gpu)?;
        let call = device.nvml().lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
        // SAFETY: the handle is live, the pointer refers to a local variable, and zeroes are a valid value of its type.
        let (status, info) = unsafe {
            let mut info = std::mem::zeroed();
            (call(device.handle(), &mut info), info)
        };
        // The NVSwitches of a single node report a cluster UUID of zero.
        let has_joined = status == 0 && info.state == FABRIC_STATE_COMPLETED && info.status == 0;
        (has_joined && info.clusterUuid != [0; 16])
            .then_some(NvlinkDomain { cluster_uuid: info.clusterUuid, clique: info.cliqueId })
    }

    pub(crate) fn bar1(&self, gpu: &GpuInfo) -> Option<[u64; 2]> {
        self.device(gpu)?.bar1_memory_info().ok().map(|bar1| [bar1.total, bar1.free])
    }

    /// Finds the NVML device by UUID, or else by PCI address, because a MIG instance has a different UUID from its GPU.
    fn device(&self, gpu: &GpuInfo) -> Option<Device<'_>> {
        let nvml = self.0.as_ref().ok()?;
        nvml.device_by_uuid(&*gpu.uuid).or_else(|_| nvml.device_by_pci_bus_id(&*gpu.pci_address)).ok()
    }
}

fn max_pcie_link(device: &Device) -> Option<(u32, u32)> {
    device.max_pcie_link_gen().ok().zip(device.max_pcie_link_width().ok())
}

fn is_mig(device: &Device) -> Option<bool> {
    match device.mig_mode() {
        Err(NvmlError::NotSupported) => Some(false),
        mode => mode.ok().map(|mode| mode.current != 0),
    }
}

/// Returns the speed that NVML reports for an active NVLink, in MB/s. Hopper and later GPUs have a field whose scope is
/// the link, and earlier ones a field for all links.
fn nvlink_speed(device: &Device, link: u32) -> Option<u32> {
    let query = |(field, scope)| {
        u32::try_from(fields::sum_over_links(device, field, &[scope]).ok()?).ok().filter(|&mb_s| mb_s > 0)
    };
    [(NVML_FI_DEV_NVLINK_GET_SPEED, link), (NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON, 0)].into_iter().find_map(query)
}

/// Converts the speed that NVML reports for an NVLink into its data rate, both in MB/s. For Hopper and Blackwell, NVML
/// reports the signalling rate, of which 1/17 is error correction and line code.
fn nvlink_data_rate(reported: u32) -> u32 {
    match reported {
        26_562 => 25_000,
        53_125 => 50_000,
        other => other,
    }
}

/// Returns whether an NVLink ends at an NVSwitch. It calls NVML directly, because `nvml_wrapper` loses the output value
/// of this function.
fn ends_at_switch(device: &Device, link: u32) -> bool {
    let (call, mut kind) = (device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref(), 0);
    // SAFETY: the handle is live, and the pointer refers to a local variable.
    call.is_ok_and(|call| unsafe { call(device.handle(), link, &mut kind) } == 0) && kind == DEVICE_TYPE_SWITCH
}

impl fmt::Display for NvlinkDomain {
    /// Formats the cluster UUID in hexadecimal, followed by a period and the clique.
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:032x}.{}", u128::from_be_bytes(self.cluster_uuid), self.clique)
    }
}

impl NvlinkEnd {
    /// Counts those of a GPU's links that lead to the GPU at the PCI address `gpu`: the direct links if there are any,
    /// and otherwise the links to an NVSwitch.
    pub fn count_to(ends: &[Self], gpu: &str) -> usize {
        match ends.iter().filter(|end| matches!(end, Self::Device(address) if address == gpu)).count() {
            0 => ends.iter().filter(|&end| *end == Self::Switch).count(),
            direct => direct,
        }
    }
}

/// Converts NVML's PCI address, whose domain has eight digits, into the form that sysfs uses.
fn to_sysfs_address(address: &str) -> String {
    address.strip_prefix("0000").filter(|rest| rest.len() == 12).unwrap_or(address).to_lowercase()
}
