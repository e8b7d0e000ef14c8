//! Lists the GPUs, with those that CUDA does not show, and reads their PCIe links under load.

use std::io::Read;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, fs};

use ferrybench_memory::{Buffer, Gpu, GpuInfo, MemoryKind, NvmlMonitor, Result};
use ferrybench_system::{field_value, pci, read_trimmed, system_path};
use rustix::fs::{Access, access};

use super::pcie;
use crate::bounds::MAX_DEVICES;
use crate::facts::{DeviceFacts, GpuFacts, PcieHop, PcieLink, PciePath, UnlistedGpu};

/// How long a GPU is kept busy, at most, for its PCIe link to reach full speed.
const LINK_WAKE_TIMEOUT: Duration = Duration::from_millis(300);

/// Adds the GPUs to `devices` and returns them, without creating a CUDA context. `has_other_ranks` is true if other
/// ranks of the doctor may be using the GPUs.
pub(super) fn list(
    devices: &mut DeviceFacts,
    nvml: &NvmlMonitor,
    local_rank: usize,
    has_other_ranks: bool,
) -> Vec<GpuInfo> {
    let visible = GpuInfo::visible().inspect_err(|error| devices.gpu_error = Some(error.to_string()));
    devices.driver_fails = visible.is_err() && GpuInfo::driver_init_fails();
    let mut visible = visible.unwrap_or_default();
    visible.truncate(MAX_DEVICES);
    let describe = |info: &GpuInfo| {
        let (links, status) = (nvml.links(info), nvml.status(info));
        let peers =
            visible.iter().filter(|other| other.index != info.index && info.can_access_peer(other).unwrap_or(false));
        GpuFacts {
            name: info.name.clone(),
            uuid: info.uuid.clone(),
            bus: read_path(info, nvml),
            peers: peers.map(|other| other.index).collect(),
            nvlinks: links.nvlink_ends,
            nvlinks_down: links.nvlinks_down,
            nvlink_mb_s: links.nvlink_mb_s,
            nvlink_domain: nvml.nvlink_domain(info).map(|domain| domain.to_string()),
            is_coherent: links.is_coherent,
            is_too_old: info.require_supported().is_err(),
            supports_rdma: info.supports_rdma(),
            mps: info.mps,
            is_exclusive: status.is_exclusive,
            other_processes: status.processes.and_then(|all| count_other_processes(&all, has_other_ranks)),
            bar1_bytes: status.bar1,
            is_mig: status.is_mig,
            is_vgpu: status.is_vgpu,
            health: Default::default(),
        }
    };
    devices.gpus = visible.iter().map(describe).collect();
    if let Some(own) = local_rank.checked_rem(visible.len()).map(|index| &visible[index]) {
        (devices.own_gpu, devices.cuda_version) = (Some(own.index), Some(own.cuda_version.clone()));
        if own.is_emulated() {
            devices.emulation_notes.push("the GPU is emulated".into());
        }
    }
    visible
}

/// Adds the health of `gpu` to `devices`.
pub(super) fn read_health(devices: &mut DeviceFacts, nvml: &NvmlMonitor, gpu: &GpuInfo) {
    let (health, unread) = nvml.health(gpu);
    let (name, facts) = (format!("GPU {}", gpu.index), &mut devices.gpus[gpu.index]);
    facts.health = health;
    let without_aer = pcie::why_aer_is_unread(&facts.bus);
    unread.into_iter().chain(without_aer).for_each(|(what, why)| devices.note_unread(&name, what, why));
}

/// Returns the GPUs that are on the bus but not among the `listed` ones, with what may explain that.
pub(super) fn list_unlisted(listed: &[GpuInfo], nvml: &NvmlMonitor) -> Vec<UnlistedGpu> {
    let model = |address: &str| read_trimmed(pci::device_directory(address).join("device"));
    let describe = |address: String| {
        let directory = pci::device_directory(&address);
        let driver = fs::read_link(directory.join("driver")).ok();
        UnlistedGpu {
            bus: pcie::read_path(&directory, false),
            driver: driver.and_then(|driver| Some(driver.file_name()?.to_string_lossy().into())),
            is_like_listed: listed.iter().any(|gpu| model(&gpu.pci_address) == model(&address)),
            is_unresponsive: is_unresponsive(&directory),
            may_open: may_open(&address),
            is_in_nvml: nvml.lists_address(&address),
            is_mig: nvml.is_mig_at(&address),
        }
    };
    let is_unlisted = |address: &String| listed.iter().all(|gpu| gpu.pci_address != *address);
    pci::gpu_addresses().into_iter().filter(is_unlisted).take(MAX_DEVICES).map(describe).collect()
}

/// Returns whether a read of the device's vendor ID gives all ones, as it does when the device has fallen off the bus.
/// A virtual function always gives that.
fn is_unresponsive(device: &Path) -> bool {
    let mut vendor = [0; 2];
    let is_read = fs::File::open(device.join("config")).and_then(|mut config| config.read_exact(&mut vendor)).is_ok();
    is_read && vendor == [0xff; 2] && !device.join("physfn").exists()
}

/// Returns whether the GPU's device file exists, and its permissions and the device cgroup let this process open it.
fn may_open(address: &str) -> bool {
    let information = read_trimmed(system_path(&format!("proc/driver/nvidia/gpus/{address}/information")));
    let minor = information.as_ref().and_then(|text| field_value(text, "Device Minor"));
    minor.is_some_and(|minor| {
        access(system_path(&format!("dev/nvidia{minor}")), Access::READ_OK | Access::WRITE_OK).is_ok()
    })
}

/// Reads the PCIe path of a GPU. Where sysfs lacks the GPU or its link, NVML supplies the link. The GPU counts as awake
/// if its link has the highest speed and width, because load could not change them.
fn read_path(gpu: &GpuInfo, nvml: &NvmlMonitor) -> PciePath {
    let mut bus = pcie::read_path(&pci::device_directory(&gpu.pci_address), false);
    let mut own = bus.hops.pop().unwrap_or(PcieHop { address: gpu.pci_address.clone(), ..PcieHop::default() });
    if own.link.and(own.max_link).is_none() {
        let link = |(generation, lanes): (u32, u32)| {
            Some(PcieLink { gigatransfers: *pci::GENERATIONS.get(generation.checked_sub(1)? as usize)?, lanes })
        };
        [own.link, own.max_link] = nvml.pcie_links(gpu).map(|mode| mode.filter(|&(_, lanes)| lanes > 0).and_then(link));
    }
    bus.is_awake = own.link.is_some() && own.link == own.max_link;
    bus.hops.push(own);
    bus
}

/// Copies data to the GPU until its link reaches full speed or [`LINK_WAKE_TIMEOUT`] expires, and returns its PCIe
/// path.
pub(super) fn read_path_under_load(gpu: &Gpu, nvml: &NvmlMonitor) -> Result<PciePath> {
    let [host, device] = [MemoryKind::Pinned, MemoryKind::Device].map(|kind| Buffer::new(kind, 4 << 20, Some(gpu)));
    let (host, device, start) = (host?, device?, Instant::now());
    loop {
        (0..8).try_for_each(|_| device.memcpy_htod(0, host.at(0), host.size()))?;
        let bus = read_path(gpu.info(), nvml);
        if bus.hops.last().is_none_or(|hop| hop.link == hop.max_link) || start.elapsed() > LINK_WAKE_TIMEOUT {
            return Ok(PciePath { is_awake: true, ..bus });
        }
    }
}

/// Counts the processes that are neither ferrybench nor MPS. In a container, a PID from NVML may be missing from
/// `/proc`. Such a process is counted, unless `has_other_ranks` is true: it could then be another rank of the doctor,
/// so the result is `None`.
fn count_other_processes(processes: &[u32], has_other_ranks: bool) -> Option<usize> {
    let ours = env::current_exe().ok();
    let is_other = |process: &u32| {
        let is_ours = fs::read_link(format!("/proc/{process}/exe")).ok() == ours;
        match read_trimmed(format!("/proc/{process}/comm")) {
            Some(name) => Some(!is_ours && !name.starts_with("nvidia-cuda-mps")),
            None => (!has_other_ranks).then_some(true),
        }
    };
    processes.iter().map(|process| is_other(process).map(usize::from)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invisible_process_is_counted_only_without_other_ranks() {
        let (ours, unseen) = (std::process::id(), u32::MAX);
        assert_eq!(
            [false, true].map(|has_other_ranks| count_other_processes(&[ours, 1], has_other_ranks)),
            [Some(1); 2]
        );
        assert_eq!(
            [false, true].map(|has_other_ranks| count_other_processes(&[ours, unseen], has_other_ranks)),
            [Some(1), None]
        );
    }
}
