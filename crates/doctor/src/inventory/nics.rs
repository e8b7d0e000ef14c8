//! Lists the NICs and reads their counters, without registering memory.

use std::fs;
use std::path::Path;
use std::rc::Rc;

use ferrybench_bindings::{ofi, verbs};
use ferrybench_system::{NvswitchManagement, RdmaDevice, has_efa_or_slingshot, pci, read_trimmed};
use itertools::Itertools;

use super::pcie;
use crate::bounds::MAX_DEVICES;
use crate::facts::{DeviceFacts, NicFacts, OfiNicFacts, PortFacts};

const RDMA_SYSFS: &str = "/sys/class/infiniband";

/// Adds the EFA and Slingshot NICs to `devices`.
pub(super) fn list_ofi_nics(devices: &mut DeviceFacts) {
    devices.has_efa_or_slingshot = has_efa_or_slingshot();
    if !devices.has_efa_or_slingshot && ofi::named_library().is_none() {
        return;
    }
    let domains = ofi::DomainInfo::list(&ofi::NATIVE_PROVIDERS, false);
    let domains = domains.inspect_err(|error| devices.ofi_error = Some(error.to_string())).unwrap_or_default();
    if domains.iter().any(ofi::DomainInfo::is_emulated) {
        devices.emulation_notes.push("libfabric is emulated".into());
    }
    let describe = |domain: ofi::DomainInfo| {
        let lacks_vni = domain.lacks_vni();
        let ofi::DomainDescription { nic: name, provider, gigabits, is_down, pci_address, .. } = domain.description;
        let bus = pci_address.map(|address| pcie::read_path(&pci::device_directory(&address), true));
        OfiNicFacts { name, provider, gigabits, is_down, lacks_vni, bus: bus.unwrap_or_default() }
    };
    devices.ofi_nics = domains.into_iter().map(describe).unique_by(|nic| nic.name.clone()).take(MAX_DEVICES).collect();
}

/// Adds the NICs to `devices`. Returns the HCAs that could be opened, each with its index in `devices.adapters`.
pub(super) fn list_nics(devices: &mut DeviceFacts) -> Vec<(usize, Rc<verbs::Hca>)> {
    let opened = verbs::Hca::open_all()
        .map(|all| all.into_iter().map(|(name, hca)| (name, hca.map_err(|error| error.to_string()))).collect_vec());
    let all = opened.unwrap_or_else(|error| {
        devices.verbs_error = Some(error.to_string());
        let in_kernel = fs::read_dir(RDMA_SYSFS).into_iter().flatten().flatten();
        in_kernel.map(|entry| (entry.file_name().to_string_lossy().into(), Err(error.to_string()))).collect()
    });
    let (mut open, mut management) = (Vec::new(), Vec::new());
    for (name, hca) in all.into_iter().sorted_by_key(|(name, _)| (name.len(), name.clone())).take(MAX_DEVICES) {
        let device = RdmaDevice(hca.as_ref().map_or(Path::new(RDMA_SYSFS).join(&name), |open| open.sysfs_dir.clone()));
        let ports = hca.iter().flat_map(|open| open.ports()).map(|(port, gids)| describe_port(&device, &port, &gids));
        let ports = ports.collect_vec();
        let is_infiniband = ports.iter().any(|port| !port.is_ethernet);
        management.push(if is_infiniband { device.nvswitch_management() } else { NvswitchManagement::No });
        open.extend(hca.iter().map(|hca| (devices.adapters.len(), hca.clone())));
        let data_direct = hca.as_ref().ok().and_then(|hca| hca.data_direct_function().ok());
        devices.adapters.push(NicFacts {
            name,
            ports,
            is_unsupported: read_trimmed(device.0.join("node_type")).is_some_and(|kind| !kind.ends_with("CA")),
            is_software: device.is_software(),
            manages_nvswitches: false,
            bus: pcie::read_path(&device.0.join("device"), true),
            model: device.model(),
            firmware: device.firmware(),
            board_id: device.board_id(),
            data_direct: data_direct.map(|function| pcie::read_path(&device.sysfs_root().join(function), true)),
            open_error: hca.err(),
            registrations: Vec::new(),
        });
    }
    // The transports use a device that only looks like the management bridge if there is no other.
    let has_others = management.contains(&NvswitchManagement::No);
    for (nic, verdict) in devices.adapters.iter_mut().zip(management) {
        nic.manages_nvswitches =
            verdict == NvswitchManagement::Yes || (verdict == NvswitchManagement::Likely && has_others);
    }
    let slingshot =
        fs::read_dir("/sys/class/cxi").into_iter().flatten().flatten().sorted_by_key(|entry| entry.file_name());
    devices.adapters.extend(slingshot.take(MAX_DEVICES - devices.adapters.len()).map(|entry| NicFacts {
        name: entry.file_name().to_string_lossy().into(),
        open_error: Some("it is a Slingshot NIC".into()),
        is_unsupported: true,
        bus: pcie::read_path(&entry.path().join("device"), true),
        ..NicFacts::default()
    }));
    if open.iter().any(|(_, hca)| hca.is_emulated()) {
        devices.emulation_notes.push("the HCA is emulated".into());
    }
    open
}

/// Adds the counters of the ports of the NIC with this index to `devices`, and notes what sysfs does not say about it.
pub(super) fn read_counters(devices: &mut DeviceFacts, index: usize) {
    let nic = &mut devices.adapters[index];
    let (name, device) = (nic.name.clone(), RdmaDevice::named(&nic.name));
    let absent =
        [("firmware", &nic.firmware), ("board_id", &nic.board_id)].into_iter().filter(|(_, value)| value.is_none());
    let mut unread = absent.map(|(what, _)| (what, "sysfs does not have it".to_owned())).collect_vec();
    unread.extend(pcie::why_aer_is_unread(&nic.bus));
    unread.extend(nic.open_error.clone().map(|why| ("counters", why)));
    for port in &mut nic.ports {
        for directory in ["counters", "hw_counters"] {
            match device.port_counters(port.number, directory) {
                Ok(counters) if counters.is_empty() => unread.push((directory, "the driver gives no values".into())),
                Ok(counters) => port.counters.extend(counters),
                Err(error) => unread.push((directory, format!("sysfs: {}", error.kind()))),
            }
        }
    }
    unread.into_iter().unique().for_each(|(what, why)| devices.note_unread(&name, what, why));
}

fn describe_port(device: &RdmaDevice, port: &verbs::HcaPort, gids: &[verbs::Gid]) -> PortFacts {
    let state = |file| {
        Some(read_trimmed(device.0.join(format!("ports/{}/{file}", port.number)))?.split_once(": ")?.1.to_owned())
    };
    let is_routable =
        |gid: &&verbs::Gid| device.is_roce_v2(port.number, gid.index) && !gid.value.is_unicast_link_local();
    let subnet = |gid: &verbs::Gid| format!("{:016x} {}", gid.value.to_bits() >> 64, port.sm_lid);
    PortFacts {
        number: port.number,
        is_active: port.active,
        state: ["state", "phys_state"].into_iter().filter_map(state).join(", "),
        is_ethernet: port.ethernet,
        gigabits: device.gigabits(port.number).filter(|_| port.active && !device.is_software()),
        mtu: port.mtu,
        routable_gids: gids.iter().filter(is_routable).count(),
        subnet: gids.first().filter(|_| !port.ethernet).map(subnet),
        counters: Default::default(),
    }
}
