//! Rules about the ports of RDMA devices: their state, GIDs and MTU, and whether messages get through them.

use ferrybench_results::text::{list, list_any};
use itertools::Itertools;

use super::Severity::{Fault, Note, Unknown, Warning};
use super::registration::names;
use super::{Case, Finding};
use crate::facts::{Outcome, Port, Rank};

/// The rate in Gb/s from which an Ethernet port is assumed to be meant for RDMA. Many slower ports offer RoCE that
/// nobody has configured.
const FABRIC: f64 = 100.0;

pub(super) fn ports(case: &Case) -> Option<Vec<Finding>> {
    let devices = &case.rank.devices;
    if devices.adapters.is_empty() {
        devices.adapter_obstacle.as_ref()?;
        let is_one_node = case.facts.ranks.iter().all(|other| other.node() == case.rank.node());
        let title = "there is no RDMA adapter, and within one node none is needed";
        return match is_one_node {
            true if case.has_gpu() => {
                Some(vec![Note.finding(title, "Its GPUs talk by CUDA IPC, or through host memory.", "")])
            }
            true => None,
            false => {
                Some(vec![Note.finding("there is no RDMA adapter, so messages between nodes go over TCP", "", "")])
            }
        };
    }
    let (foreign, own): (Vec<_>, Vec<_>) = devices.adapters.iter().partition(|adapter| adapter.is_foreign);
    let mut findings = Vec::new();
    let has_foreign = !foreign.is_empty();
    if has_foreign {
        let title = format!("whether {} works", names(foreign));
        findings.push(Unknown.finding(title, "It is neither InfiniBand nor RoCE, so only an MPI can use it.", ""));
    }
    let closed = own.iter().filter_map(|&adapter| Some((adapter.obstacle.as_ref()?, adapter))).into_group_map();
    findings.extend(closed.into_iter().map(|(why, adapters)| {
        let fix = "Install rdma-core with its providers, and give the job or container /dev/infiniband.";
        Warning.finding(
            format!("{} cannot be used, so messages between nodes may go over TCP", names(adapters)),
            why,
            fix,
        )
    }));
    let ports = || {
        own.iter().flat_map(|adapter| {
            adapter.ports.iter().map(move |port| (format!("{}:{}", adapter.name, port.number), port))
        })
    };
    let has_active = case.rank.active_ports().next().is_some();
    for ((is_ethernet, state), down) in
        ports().filter(|(_, port)| !port.is_active).into_group_map_by(|(_, port)| (port.is_ethernet, &port.state))
    {
        let fix = match (is_ethernet, state.contains("LinkUp")) {
            (false, true) => "The link is up, but no subnet manager has taken it on: start opensm, or the switch's.",
            (false, false) => {
                "Check the cable and the switch's port. A port that is not meant to be used needs nothing."
            }
            (true, _) => {
                "Bring its interface up (`rdma link` names it), and check the cable. A port that is not meant to be used needs nothing."
            }
        };
        // An unplugged Ethernet port is common, so it can be a fault only if some rank has an active port.
        let is_needed = !is_ethernet || case.facts.ranks.iter().any(|rank| rank.active_ports().next().is_some());
        let severity = if is_needed && !has_active && !has_foreign { Fault } else { Warning };
        let others = if has_active { "Another port is active." } else { "No port is active." };
        let evidence = if state.is_empty() { others.into() } else { format!("Its state is {state}. {others}") };
        findings.push(severity.finding(
            format!("a port is down: {}", list(down.iter().map(|(name, _)| name), 8)),
            evidence,
            fix,
        ));
    }
    let those = |is: fn(&Port) -> bool| {
        list_any(ports().filter(|(_, port)| port.is_active && is(port)).map(|(name, _)| name), 8)
    };
    findings.extend(those(|port| port.is_ethernet && port.routable_gids == 0).map(|names| {
        let fix = "Give its interface an IP address, in the job's network namespace.";
        Warning.finding(format!("{names} has no routable RoCE v2 GID"), "Its messages cannot pass a router.", fix)
    }));
    findings.extend(those(|port| port.mtu < 2048).map(|names| {
        let fix = "For RoCE, raise the MTU of the interfaces and the switches to 4200 or more.";
        Note.finding(format!("{names} has a small MTU"), "Packets under 2048 B cost several percent of the link.", fix)
    }));
    findings.extend(messages(case));
    Some(findings)
}

/// Returns the findings that follow from the trials of the `verbs` transport.
fn messages(case: &Case) -> Vec<Finding> {
    let is_ready = |rank: &Rank| rank.active_adapters().any(|adapter| !adapter.refuses_plain_memory());
    let is_fabric = |port: &Port| !port.is_ethernet || (!case.rank.system.is_virtual && port.gigabits >= Some(FABRIC));
    let has_fabric = case.rank.active_ports().any(is_fabric);
    let fix = "Compare the GIDs, partitions and MTUs of both ends. --nic and --gid-index try others.";
    let refused = case.refused("verbs", is_ready).map(|trial| match trial.lost_a_message {
        true => if has_fabric { Fault } else { Warning }.finding(
            "ports are active, but RDMA moves nothing",
            &trial.detail,
            fix,
        ),
        false => Warning.finding("ports are active, but RDMA cannot be tried", &trial.detail, fix),
    });
    let detours = case.tried("verbs").filter_map(|trial| trial.detour.as_ref());
    let detours = detours
        .map(|why| Warning.finding("the nearest port is active, but moves nothing, so RDMA takes another", why, fix));
    let has_crossed =
        case.tried("verbs").any(|trial| trial.outcome == Outcome::Works && case.facts.is_between_nodes(trial));
    let untried = (has_crossed && case.rank.active_ports().count() > 1).then(|| {
        Note.finding(
            "only one port of each node was tried between nodes",
            "",
            "--nic tries another, and `ferry matrix` that of every rank.",
        )
    });
    refused.chain(detours).chain(untried).collect()
}
