//! Rules about the PCIe path between two devices: ACS, the IOMMU, and the distances between GPUs, NICs and CPUs. Some
//! rules also use the outcome of the trials, which are short validated transfers.

use ferrybench_record::text::format_list;
use itertools::Itertools;

use super::finding::DoctorFinding;
use super::finding::Severity::{Fault, Note, Unknown, Warning};
use super::input::{RuleInput, Transport};
use crate::facts::TrialOutcome;
use crate::format::format_gpus;
use crate::topology::{Distance, PcieDevice};

/// Returns the pairs that would use PCIe P2P: each GPU with each NIC, and GPUs with no NVLink between them.
fn p2p_pairs<'a>(devices: &'a [PcieDevice<'a>]) -> impl Iterator<Item = (&'a PcieDevice<'a>, &'a PcieDevice<'a>)> {
    let pairs = devices.iter().tuple_combinations::<(_, _)>();
    pairs.filter(|(first, second)| {
        first.gpu.is_some_and(|ours| second.gpu.is_none_or(|theirs| ours.nvlinks_to(theirs) == 0))
    })
}

/// Reports bridges on which ACS redirects P2P traffic to the root complex. It is a fault if a P2P trial also failed.
pub(super) fn check_acs(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let devices = input.rank.pcie_devices();
    let on_a_switch =
        p2p_pairs(&devices).filter(|(first, second)| input.rank.distance(first.bus, second.bus) <= Distance::Pxb);
    let branches = on_a_switch.flat_map(|(first, second)| first.bus.unshared_hops(second.bus));
    let bridges =
        branches.filter_map(|hops| Some(hops.split_last()?.1)).flatten().unique_by(|hop| &hop.address).collect_vec();
    let bridges_with =
        |state| bridges.iter().filter(|hop| hop.acs_redirects == state).map(|hop| &hop.address).collect_vec();
    let (redirecting, unread) = (bridges_with(Some(true)), bridges_with(None));
    if input.rank.system.is_virtual && p2p_pairs(&devices).next().is_some() {
        let fix = "Leave ACS on, because device passthrough needs it. Ask the provider whether the HCAs use ATS.";
        return Some(vec![Unknown.finding(
            "whether ACS redirects traffic between devices",
            "A virtual machine cannot see the physical PCIe bridges.",
            fix,
        )]);
    }
    if bridges.is_empty() {
        return None;
    }
    let finding = if !redirecting.is_empty() {
        let failed = input.failed_p2p_trial().map(|trial| format!(" The {} test transfer failed.", trial.transport));
        Some(if failed.is_some() { Fault } else { Warning }.finding(
            "ACS redirects traffic between devices on one PCIe switch through the root complex",
            format!("Redirection is enabled on {}.{}", format_list(redirecting, 16), failed.unwrap_or_default()),
            match input.rank.own_gpu().is_some_and(|(_, gpu)| gpu.is_coherent) {
                true => "Check these bridges against the platform's documentation: Grace systems need ACS on some \
                    bridges.",
                false => "Turn ACS off in the firmware, or on each of those bridges with `setpci -s BRIDGE ECAP_ACS+0x6.w=0000`.",
            },
        ))
    } else {
        unread.first().map(|_| {
            let evidence = format!("Only root can read the ACS setting of {}.", format_list(&unread, 16));
            Unknown.finding(
                "whether ACS redirects traffic between devices",
                evidence,
                "Run ferry doctor as root, or run `lspci -vvv | grep ACSCtl` as root.",
            )
        })
    };
    Some(finding.into_iter().collect())
}

/// Reports devices whose DMA an IOMMU translates. The outcome of the P2P trials sets the severity.
pub(super) fn check_iommu(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let devices = input.rank.pcie_devices();
    p2p_pairs(&devices).next()?;
    let translated =
        devices.iter().filter(|device| device.bus.iommu.as_ref().is_some_and(|kind| kind.starts_with("DMA")));
    let translated = format_list(translated.map(|device| &device.name), 16);
    if translated.is_empty() {
        let is_unknown = devices.iter().any(|device| device.bus.iommu.is_none());
        let unknown = Unknown.finding(
            "whether IOMMU translation is enabled",
            "This kernel does not report the type of every device's IOMMU group.",
            "",
        );
        return Some(is_unknown.then_some(unknown).into_iter().collect());
    }
    let has_passed = input.works(Transport::Gdr)
        || input
            .trials_of(Transport::Ipc)
            .any(|trial| input.crosses_pcie(trial) && trial.outcome == TrialOutcome::Works);
    let (severity, effect) = match input.failed_p2p_trial() {
        Some(trial) => {
            (Fault, format!("The {} test transfer failed, as it does when P2P writes are dropped.", trial.transport))
        }
        None if has_passed => (Note, "A validated transfer between devices succeeded nevertheless.".into()),
        None => {
            (Warning, "That slows transfers between devices, and on some machines drops them without an error.".into())
        }
    };
    let fix = match input.rank.system.architecture.as_str() {
        "aarch64" => "Unless the platform's documentation says otherwise, boot with iommu.passthrough=1.",
        _ => "Boot with iommu=pt.",
    };
    Some(vec![severity.finding("IOMMU translation is enabled", format!("It applies to {translated}. {effect}"), fix)])
}

/// Reports GPUs that share no PCIe switch with a NIC, and a rank that is bound to a different socket than its GPU.
pub(super) fn check_distances(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let (rank, (own, gpu)) = (input.rank, input.rank.own_gpu()?);
    let mut findings = Vec::new();
    let nics = rank.active_nics().filter(|nic| !nic.is_software).collect_vec();
    let nearest = |index: &usize| {
        let bus = &rank.devices.gpus[*index].bus;
        nics.iter().map(|nic| (bus.crosses_sockets_to(&nic.bus), rank.distance(bus, &nic.bus))).min()
    };
    let names = format_list(nics.iter().map(|nic| &nic.name), 8);
    let fix = "For ranks that communicate between nodes, use the GPUs that share a PCIe switch with an HCA, or add \
        an HCA next to these GPUs.";
    // A GPU with a coherent CPU link is not behind a PCIe switch, so it is reported only if every NIC is on another
    // socket.
    let is_judged =
        |index: &usize| !rank.devices.gpus[*index].is_coherent || nearest(index).is_some_and(|(crosses, _)| crosses);
    for (nearest, far) in (0..rank.devices.gpus.len()).filter(is_judged).into_group_map_by(nearest) {
        let far = format_gpus(far);
        findings.extend(match nearest {
            None | Some((_, Distance::Pix | Distance::Pxb)) => None,
            Some((true, _)) => Some(Warning.finding(
                format!("no HCA is on the same socket as {far}"),
                format!("The path to {names} crosses sockets, where GPUDirect RDMA is often slower than staging."),
                fix,
            )),
            Some((_, Distance::Unknown)) => Some(Unknown.finding(
                format!("the PCIe distance from {far} to an HCA"),
                "The kernel does not report where they are in the PCIe tree.",
                "",
            )),
            Some(_) if rank.system.is_virtual => Some(Unknown.finding(
                format!("the PCIe distance from {far} to an HCA"),
                "A virtual machine's PCIe tree does not reflect the hardware.",
                "",
            )),
            Some((_, distance)) => Some(Note.finding(
                format!("no HCA shares a PCIe switch with {far}"),
                format!(
                    "The path to {names} goes through a root complex ({distance}), which can limit GPUDirect RDMA."
                ),
                fix,
            )),
        });
    }
    if findings.is_empty() && gpu.bus.socket.is_none() && rank.cpus.sockets.len() > 1 {
        findings.push(Unknown.finding("which socket a GPU is on", "The kernel does not report its NUMA node.", ""));
    }
    let sockets = &rank.cpus.usable_sockets;
    findings.extend(gpu.bus.socket.filter(|socket| !sockets.is_empty() && !sockets.contains(socket)).map(|socket| {
        Warning.finding(
            "a rank is bound to a different socket than its GPU",
            format!(
                "GPU {own} is on socket {socket}, and the rank may run only on socket {}.",
                sockets.iter().join(" and ")
            ),
            "Bind each rank to cores that are NUMA-local to its GPU: srun --gpu-bind=closest, or mpirun --map-by \
             with a list of cores.",
        )
    }));
    Some(findings)
}
