//! Rules about individual PCIe links and NVLinks: speed, width, errors, relaxed ordering and the read request size.

use ferrybench_record::text::format_nonempty_list;
use itertools::Itertools;

use super::finding::DoctorFinding;
use super::finding::Severity::{Fault, Note, Unknown, Warning};
use super::input::RuleInput;
use crate::facts::{GpuFacts, PcieHop};
use crate::topology::{Bottleneck, PcieDevice};

/// The number of corrected errors at which the doctor warns. A healthy link corrects only a few in its lifetime.
const CORRECTED_ERROR_THRESHOLD: u64 = 1000;
/// The PCIe specification's default for MaxReadReq. A smaller value splits reads into too many requests.
const DEFAULT_READ_REQUEST_BYTES: u32 = 512;

/// Reports PCIe links that are slow, unreadable or have many errors, and NVLinks that are down.
pub(super) fn check_links(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let devices = input.rank.pcie_devices();
    if devices.is_empty() {
        return None;
    }
    // An idle GPU lowers its link speed, and each rank puts load only on its own GPU. Skip a GPU whose link another
    // rank has read under load, because the rule checks it when it runs for that rank.
    let is_covered_by_other_rank = |device: &PcieDevice| {
        let is_awake_elsewhere =
            |gpu: &GpuFacts| input.gpus_in_use().any(|own| own.uuid == gpu.uuid && own.bus.is_awake);
        !device.bus.is_awake && device.gpu.is_some_and(is_awake_elsewhere)
    };
    let is_idle = |device: &PcieDevice| device.nic.is_some_and(|nic| !nic.is_active() && !nic.is_unsupported);
    let on_pcie = devices.iter().filter(|device| {
        device.gpu.is_none_or(|gpu| !gpu.is_coherent) && !is_covered_by_other_rank(device) && !is_idle(device)
    });
    let on_pcie = || on_pcie.clone();
    let mut findings =
        on_pcie().filter_map(|device| bottleneck_link(device, input.rank.system.is_virtual)).collect_vec();
    let is_slow =
        |hop: &PcieHop| hop.link.zip(hop.max_link).is_some_and(|(now, best)| now.gigatransfers < best.gigatransfers);
    let asleep = on_pcie().filter(|device| !device.bus.is_awake && device.bus.hops.last().is_some_and(is_slow));
    if let Some(names) = format_nonempty_list(asleep.map(|device| &device.name), 16) {
        let evidence = "It is below the maximum, which is normal for an idle GPU.";
        let fix = "Run ferry doctor with one rank for each GPU.";
        findings.push(Unknown.finding(format!("the PCIe speed of {names}"), evidence, fix));
    }
    let unread = on_pcie().filter(|device| device.bus.hops.last().and_then(|hop| hop.link.and(hop.max_link)).is_none());
    if let Some(names) = format_nonempty_list(unread.map(|device| &device.name), 16) {
        let fix = "For a GPU, `nvidia-smi -q` reports it.";
        findings.push(Unknown.finding(format!("the PCIe link of {names}"), "The kernel does not report it.", fix));
    }
    for hop in devices.iter().flat_map(|device| &device.bus.hops).unique_by(|hop| &hop.address) {
        let Some(errors @ CORRECTED_ERROR_THRESHOLD..) = hop.corrected_errors else { continue };
        let title = format!("the PCIe link of {} has errors", hop.address);
        let evidence =
            format!("It has had {errors} corrected errors since boot, and each one causes a retransmission.");
        findings.push(Warning.finding(title, evidence, "Reseat the card, its riser or its cable."));
    }
    let uses_nvlink = input.rank.devices.gpus.iter().any(|gpu| !gpu.nvlinks.is_empty());
    for device in &devices {
        let Some(gpu) = device.gpu.filter(|gpu| uses_nvlink && gpu.nvlinks_down > 0) else { continue };
        let evidence = format!("{} are up, and {} down.", gpu.nvlinks.len(), gpu.nvlinks_down);
        let fix = "Unless this is by design, check the NVLink bridges, the fabric manager and `nvidia-smi nvlink -s`.";
        findings.push(Warning.finding(format!("{} has NVLinks down", device.name), evidence, fix));
    }
    Some(findings)
}

/// Reports the bottleneck link on a device's PCIe path, if it is slower than the device supports.
fn bottleneck_link(device: &PcieDevice, is_virtual: bool) -> Option<DoctorFinding> {
    let Bottleneck { hop, now, best, wanted, is_awake, is_slot_known } = device.bus.bottleneck(is_virtual)?;
    let (runs, share) = (if is_awake { "runs at" } else { "can reach" }, 100.0 * now.rate() / wanted.rate());
    let (address, speed, device_speed) = (&hop.address, now.name(), wanted.name());
    let evidence =
        format!("The link upstream of {address} {runs} {speed}, which is {share:.0}% of the device's {device_speed}.");
    let slower = format!("{} has a slower PCIe link than it supports", device.name);
    Some(if !is_slot_known {
        Note.finding(slower, evidence, "")
    } else if now.rate() < best.rate() {
        let title = format!("{} has a degraded PCIe link", device.name);
        let evidence = format!("{evidence} Both ends of the link support {}.", best.name());
        let fix = "Reseat the card, its riser or its cable, and check the slot's settings in the firmware.";
        if is_awake { Fault } else { Warning }.finding(title, evidence, fix)
    } else {
        let fix = "If the machine has a slot with the card's full speed and width, move the card there.";
        Warning.finding(slower, evidence, fix)
    })
}

/// Reports HCAs that have relaxed ordering disabled or a small maximum read request.
pub(super) fn check_relaxed_ordering(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let hcas = input.rank.active_nics().filter(|hca| !hca.is_software);
    let hcas = hcas.filter_map(|hca| Some((&hca.name, hca.bus.hops.last()?))).collect_vec();
    if hcas.is_empty() {
        return None;
    }
    let matching_hcas = |predicate: fn(&PcieHop) -> bool| {
        format_nonempty_list(hcas.iter().filter(|(_, hop)| predicate(hop)).map(|(name, _)| name), 8)
    };
    let compare = "Which is faster depends on the platform: compare `ferry_bw --transport verbs --relaxed-ordering on` and `off`.";
    let mut findings = Vec::new();
    if let Some(names) = matching_hcas(|hop| hop.relaxed_ordering == Some(false)) {
        let evidence =
            "Its Device Control register disables it, which on some CPUs costs more than half the bandwidth.";
        let fix = format!("Enable it in the firmware. {compare}");
        findings.push(Warning.finding(format!("relaxed ordering is off on {names}"), evidence, fix));
    }
    if let Some(names) = matching_hcas(|hop| matches!(hop.read_request_bytes, Some(..DEFAULT_READ_REQUEST_BYTES))) {
        let evidence = format!("Its MaxReadReq is under {DEFAULT_READ_REQUEST_BYTES} B.");
        let fix = "Raise the maximum read request size in the firmware.";
        findings.push(Warning.finding(format!("{names} has a small PCIe read request size"), evidence, fix));
    }
    if let Some(names) = matching_hcas(|hop| hop.relaxed_ordering.is_none()) {
        let title = format!("relaxed ordering and the read request size of {names}");
        findings.push(Unknown.finding(title, "Only root on the host can read them.", compare));
    }
    Some(findings)
}
