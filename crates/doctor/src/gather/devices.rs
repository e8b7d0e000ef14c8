//! Lists the GPUs and NICs, without creating a CUDA context or registering memory.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{env, fs};

use ferrybench_memory::{GpuInfo, Monitor, verbs};
use ferrybench_system::{RdmaDevice, pci, read};
use itertools::Itertools;

use super::bus;
use crate::bounds::MAX_DEVICES;
use crate::facts::{Adapter, Devices, Gpu, Hop, Port};

const ADAPTERS: &str = "/sys/class/infiniband";

/// Adds the GPUs to `devices` and returns this rank's GPU. `has_other_ranks` is true if other ranks of the doctor may
/// be using the GPUs.
pub(super) fn list_gpus(devices: &mut Devices, local_rank: usize, has_company: bool) -> Option<GpuInfo> {
    let mut visible = GpuInfo::visible()
        .inspect_err(|error| {
            (devices.gpu_obstacle, devices.driver_fails) = (Some(error.to_string()), GpuInfo::driver_fails());
        })
        .ok()?;
    visible.truncate(MAX_DEVICES);
    let monitor = Monitor::open();
    let describe = |info: &GpuInfo| {
        let (links, status) = (monitor.links(info), monitor.status(info));
        let peers = visible.iter().filter(|other| other.index != info.index && info.has_peer(other).unwrap_or(false));
        let mut bus = bus::of(&folder(info), false);
        bus.hops.extend(bus.hops.is_empty().then(|| Hop { address: info.pci_address.clone(), ..Hop::default() }));
        Gpu {
            name: info.name.clone(),
            uuid: info.uuid.clone(),
            bus,
            peers: peers.map(|other| other.index).collect(),
            nvlinks: links.nvlinks,
            nvlinks_down: links.nvlinks_down,
            is_coherent: links.is_coherent,
            is_too_old: info.require_supported().is_err(),
            supports_rdma: status.supports_rdma,
            mps: info.mps,
            is_exclusive: status.is_exclusive,
            other_processes: status.processes.and_then(|all| strangers(&all, has_company)),
            bar1_bytes: status.bar1,
            is_mig: status.is_mig,
            is_vgpu: status.is_vgpu,
        }
    };
    devices.gpus = visible.iter().map(describe).collect();
    let own = visible.swap_remove(local_rank % visible.len());
    (devices.own_gpu, devices.cuda_version) = (Some(own.index), Some(own.cuda_version.clone()));
    devices.stand_ins.extend(own.is_stand_in().then(|| "the GPU is emulated".into()));
    Some(own)
}

pub(super) fn folder(gpu: &GpuInfo) -> PathBuf {
    Path::new(pci::DEVICES).join(&gpu.pci_address)
}

/// Counts the processes that are neither ferrybench nor MPS. In a container, a PID from NVML may not exist. Such a
/// process could be another rank of the doctor, so with `has_other_ranks` the count is then unknown.
fn strangers(processes: &[u32], has_company: bool) -> Option<usize> {
    let ours = env::current_exe().ok();
    let is_stranger = |process: &u32| {
        let is_ours = fs::read_link(format!("/proc/{process}/exe")).ok() == ours;
        match read(format!("/proc/{process}/comm")) {
            Some(name) => Some(!is_ours && !name.starts_with("nvidia-cuda-mps")),
            None => (!has_company).then_some(true),
        }
    };
    processes.iter().map(|process| is_stranger(process).map(usize::from)).sum()
}

/// Adds the NICs to `devices`. Returns the HCAs that could be opened, each with its index in `devices.adapters`.
pub(super) fn list_adapters(devices: &mut Devices) -> Vec<(usize, Rc<verbs::Adapter>)> {
    let opened = verbs::Adapter::open_all().map(|all| {
        all.into_iter().map(|(name, adapter)| (name, adapter.map_err(|error| error.to_string()))).collect_vec()
    });
    let all = opened.unwrap_or_else(|error| {
        devices.adapter_obstacle = Some(error.to_string());
        let in_kernel = fs::read_dir(ADAPTERS).into_iter().flatten().flatten();
        in_kernel.map(|entry| (entry.file_name().to_string_lossy().into(), Err(error.to_string()))).collect()
    });
    let mut open = Vec::new();
    for (name, adapter) in all.into_iter().sorted_by_key(|(name, _)| (name.len(), name.clone())).take(MAX_DEVICES) {
        let device = RdmaDevice(adapter.as_ref().map_or(Path::new(ADAPTERS).join(&name), |open| open.folder.clone()));
        let ports =
            adapter.iter().flat_map(|open| open.ports()).map(|(port, gids)| describe_port(&device, &port, &gids));
        open.extend(adapter.iter().map(|adapter| (devices.adapters.len(), adapter.clone())));
        devices.adapters.push(Adapter {
            name,
            ports: ports.collect(),
            is_foreign: read(device.0.join("node_type")).is_some_and(|kind| !kind.ends_with("CA")),
            is_software: device.is_software(),
            bus: bus::of(&device.0.join("device"), true),
            obstacle: adapter.err(),
            registrations: Vec::new(),
        });
    }
    let slingshot =
        fs::read_dir("/sys/class/cxi").into_iter().flatten().flatten().sorted_by_key(|entry| entry.file_name());
    devices.adapters.extend(slingshot.take(MAX_DEVICES - devices.adapters.len()).map(|entry| Adapter {
        name: entry.file_name().to_string_lossy().into(),
        obstacle: Some("it is a Slingshot adapter".into()),
        is_foreign: true,
        bus: bus::of(&entry.path().join("device"), true),
        ..Adapter::default()
    }));
    devices
        .stand_ins
        .extend(open.iter().any(|(_, open)| open.is_stand_in()).then(|| "the RDMA adapter is emulated".into()));
    open
}

fn describe_port(device: &RdmaDevice, port: &verbs::Port, gids: &[verbs::Gid]) -> Port {
    let state =
        |file| Some(read(device.0.join(format!("ports/{}/{file}", port.number)))?.split_once(": ")?.1.to_owned());
    let is_routable =
        |gid: &&verbs::Gid| device.is_roce_v2(port.number, gid.index) && !gid.value.is_unicast_link_local();
    Port {
        number: port.number,
        is_active: port.active,
        state: ["state", "phys_state"].into_iter().filter_map(state).join(", "),
        is_ethernet: port.ethernet,
        gigabits: device.gigabits(port.number).filter(|_| port.active && !device.is_software()),
        mtu: port.mtu,
        routable_gids: gids.iter().filter(is_routable).count(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_invisible_process_is_counted_only_without_other_ranks() {
        let (ours, unseen) = (std::process::id(), u32::MAX);
        assert_eq!([false, true].map(|has_company| strangers(&[ours, 1], has_company)), [Some(1); 2]);
        assert_eq!([false, true].map(|has_company| strangers(&[ours, unseen], has_company)), [Some(1), None]);
    }
}
