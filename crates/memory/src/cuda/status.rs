//! What the driver and NVML say of a GPU's links and of who else has it. None of it needs a context.

use cudarc::driver::sys::{CUcomputemode, CUdevice_attribute as Attribute};
use nvml_wrapper::enum_wrappers::device::GpuVirtualizationMode;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use super::driver::GpuInfo;

/// Above the NVLinks of any GPU. NVML refuses a number that one lacks.
const MOST_NVLINKS: u32 = 64;
/// `NVML_NVLINK_DEVICE_TYPE_SWITCH`, and our word for it.
const DEVICE_TYPE_SWITCH: u32 = 2;
const SWITCH: &str = "switch";

/// NVML, if it can be loaded. What it does not tell is absent.
pub struct Monitor(Option<Nvml>);

/// How a GPU is connected.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Links {
    /// The highest PCIe generation of the GPU and its slot together, and the GPU's lanes.
    pub pcie: Option<(u32, u32)>,
    /// Whether it reaches the CPU over a coherent link, as on Grace Hopper, and not over PCIe.
    pub is_coherent: bool,
    /// For each NVLink that is up, `switch`, or else the PCI address of its other end as sysfs spells it, or nothing.
    pub nvlinks: Vec<String>,
    /// How many are down.
    pub nvlinks_down: usize,
    /// What one carries each way.
    pub nvlink_mb_s: Option<u32>,
}

/// What a GPU offers, and how it is shared.
pub struct Status {
    /// Whether an adapter may reach its memory.
    pub supports_rdma: bool,
    /// Whether its compute mode keeps a second process out.
    pub is_exclusive: bool,
    /// The bytes of its BAR1: all, and those that are free.
    pub bar1: Option<[u64; 2]>,
    /// Whether it is cut into MIG instances.
    pub is_mig: Option<bool>,
    /// Whether it is a part of a GPU that a hypervisor shares out.
    pub is_vgpu: Option<bool>,
    /// Those that compute on it.
    pub processes: Option<Vec<u32>>,
}

impl Monitor {
    /// Starts NVML.
    pub fn open() -> Self {
        Self(Nvml::init().ok())
    }

    /// Those of a GPU.
    pub fn links(&self, gpu: &GpuInfo) -> Links {
        let is_coherent = gpu.is_coherent();
        let Some(device) = self.device(gpu) else { return Links { is_coherent, ..Links::default() } };
        let links = (0..MOST_NVLINKS).map(|number| device.link_wrapper_for(number));
        let (up, down): (Vec<_>, Vec<_>) =
            links.filter_map(|link| Some((link.is_active().ok()?, link))).partition(|(is_up, _)| *is_up);
        let ends = up.iter().map(|(_, link)| match ends_at_switch(&device, link.link()) {
            true => Ok(SWITCH.into()),
            false => link.remote_pci_info().map(|end| as_in_sysfs(&end.bus_id)),
        });
        let speed = device.field_values_for(&[FieldId(NVML_FI_DEV_NVLINK_SPEED_MBPS_COMMON)]).unwrap_or_default();
        Links {
            pcie: device.max_pcie_link_gen().ok().zip(device.max_pcie_link_width().ok()),
            is_coherent,
            nvlinks: ends.map(Result::unwrap_or_default).collect(),
            nvlinks_down: down.len(),
            nvlink_mb_s: speed.into_iter().find_map(|sample| match sample.ok()?.value {
                Ok(SampleValue::U32(mb_s @ 1..)) => Some(mb_s),
                _ => None,
            }),
        }
    }

    /// That of a GPU.
    pub fn status(&self, gpu: &GpuInfo) -> Status {
        let device = self.device(gpu);
        let device = device.as_ref();
        let is_mig = |device: &Device| match device.mig_mode() {
            Err(nvml_wrapper::error::NvmlError::NotSupported) => Some(false),
            mode => mode.ok().map(|mode| mode.current != 0),
        };
        let processes = device.and_then(|device| device.running_compute_processes().ok());
        Status {
            supports_rdma: gpu.supports_rdma(),
            is_exclusive: gpu.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)
                != CUcomputemode::CU_COMPUTEMODE_DEFAULT as i32,
            bar1: self.bar1(gpu),
            is_mig: device.and_then(is_mig),
            is_vgpu: device.and_then(|device| Some(device.virtualization_mode().ok()? == GpuVirtualizationMode::Vgpu)),
            processes: processes.map(|all| all.iter().map(|process| process.pid).collect()),
        }
    }

    pub(crate) fn bar1(&self, gpu: &GpuInfo) -> Option<[u64; 2]> {
        self.device(gpu)?.bar1_memory_info().ok().map(|bar1| [bar1.total, bar1.free])
    }

    /// A MIG instance has a UUID of its own, and its GPU's address.
    fn device(&self, gpu: &GpuInfo) -> Option<Device<'_>> {
        let nvml = self.0.as_ref()?;
        nvml.device_by_uuid(&*gpu.uuid).or_else(|_| nvml.device_by_pci_bus_id(&*gpu.pci_address)).ok()
    }
}

/// The wrapper's own call loses the answer.
fn ends_at_switch(device: &Device, link: u32) -> bool {
    let (call, mut kind) = (device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref(), 0);
    // SAFETY: the handle is live, and the pointer is to a local.
    call.is_ok_and(|call| unsafe { call(device.handle(), link, &mut kind) } == 0) && kind == DEVICE_TYPE_SWITCH
}

/// How many of the NVLinks that have these `ends` lead to the GPU at an address: straight, or else through a switch.
pub fn nvlinks_to(ends: &[String], gpu: &str) -> usize {
    let counts = [gpu, SWITCH].map(|wanted| ends.iter().filter(|&end| end == wanted && !end.is_empty()).count());
    if counts[0] > 0 { counts[0] } else { counts[1] }
}

/// NVML gives the domain eight digits.
fn as_in_sysfs(address: &str) -> String {
    address.strip_prefix("0000").filter(|rest| rest.len() == 12).unwrap_or(address).to_lowercase()
}
