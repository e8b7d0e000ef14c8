//! Prints the doctor's report: the node topology, the trials (short validated transfers over each transport), the
//! differences between ranks, and the findings.

use std::collections::HashMap;
use std::io::{self, Write};

use ferrybench_record::NoteLevel;
use ferrybench_record::text::{count_noun, format_list, sanitize_untruncated};
use ferrybench_report::TextTable;
use itertools::{Itertools, chain};
use strum::EnumMessage;

use crate::differences;
use crate::facts::{
    DEVICE_BUFFERS, Facts, NicFacts, OfiNicFacts, PciePath, PortFacts, RankFacts, TransportTrial, TrialOutcome,
};
use crate::rules::{Diagnosis, Severity};
use crate::topology::{Distance, PcieDevice};

/// The maximum number of different node descriptions that the report shows. Nodes with equal hardware share one.
const MAX_LAYOUTS: usize = 4;

impl Diagnosis<'_> {
    /// Writes the report. All text from the facts is sanitized, so that it cannot control a terminal.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let facts = self.facts;
        let node_count = facts.ranks.iter().map(RankFacts::node_id).unique().count();
        let nodes = count_noun(node_count, "node");
        let ranks = if facts.ranks.len() > 1 { format!("{} ranks on {nodes}", facts.ranks.len()) } else { nodes };
        write_line(out, 0, &format!("ferrybench {} doctor: {ranks}, at {}", facts.version, facts.started))?;
        for note in facts.ranks.iter().flat_map(|rank| &rank.devices.emulation_notes).unique() {
            write_line(out, 0, &format!("{}: {note}", NoteLevel::NotAResult))?;
        }
        if let Some(error) = &facts.error {
            write_line(out, 0, &format!("INCOMPLETE: {error}"))?;
        }
        let layouts =
            (0..facts.ranks.len()).into_group_map_by(|&rank| describe_node(&facts.ranks[rank], node_count == 1));
        for (text, ranks) in layouts.iter().sorted_by_key(|(_, ranks)| ranks[0]).take(MAX_LAYOUTS) {
            write!(out, "\nOn {}\n{text}", sanitize_untruncated(&facts.describe_ranks(ranks)))?;
        }
        if layouts.len() > MAX_LAYOUTS {
            writeln!(out, "\nNot shown: {}", count_noun(layouts.len() - MAX_LAYOUTS, "more node layout"))?;
        }
        for table in trial_table(facts).into_iter().chain(differences::table(facts)) {
            write!(out, "\n{table}")?;
        }
        self.write_findings(out)
    }

    fn write_findings(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\nFindings")?;
        for (finding, ranks) in &self.findings {
            write_line(out, 1, &format!("{}: {}", finding.severity, finding.title))?;
            let location = if self.facts.ranks.len() > 1 { self.facts.describe_ranks(ranks) } else { String::new() };
            let parts = [("where:   ", &location), ("evidence:", &finding.evidence), ("fix:     ", &finding.fix)];
            for (label, text) in parts.into_iter().filter(|(_, text)| !text.is_empty()) {
                write_line(out, 4, &format!("{label} {text}"))?;
            }
        }
        let is_complete =
            self.facts.error.is_none() && self.facts.ranks.iter().all(|rank| rank.devices.interrupted.is_none());
        let not_applicable = if is_complete { "Does not apply" } else { "Not reached, or does not apply" };
        for (label, checks) in [("No problems found", &self.passed_rules), (not_applicable, &self.inapplicable_rules)] {
            if !checks.is_empty() {
                write_line(out, 1, &format!("{label}: {}", checks.join(", ")))?;
            }
        }
        let [faults, warnings, unknown] =
            [Severity::Fault, Severity::Warning, Severity::Unknown].map(|kind| self.count(kind));
        writeln!(out, "\n{}, {}, {unknown} unknown", count_noun(faults, "fault"), count_noun(warnings, "warning"))
    }
}

fn write_line(out: &mut dyn Write, indent: usize, text: &str) -> io::Result<()> {
    writeln!(out, "{:indent$}{}", "", sanitize_untruncated(text))
}

/// Describes a rank's sockets, GPUs, NICs and distance matrix. Nodes with the same hardware give the same text,
/// unless it is to have the serial numbers and the firmware versions, `with_identity`.
fn describe_node(rank: &RankFacts, with_identity: bool) -> String {
    let RankFacts { cpus, devices, .. } = rank;
    let model = cpus.model.as_ref().unwrap_or(&rank.system.architecture);
    let sockets = cpus.sockets.iter().map(|socket| format!("socket {}: {model}, CPUs {}", socket.id, socket.cpus));
    let gpus = devices.gpus.iter().enumerate();
    let identity = |values: [(&str, &Option<String>); 2]| -> String {
        let known = values.into_iter().filter_map(|(label, value)| Some(format!("; {label} {}", value.as_ref()?)));
        known.filter(|_| with_identity).collect()
    };
    let gpus = gpus.map(|(index, gpu)| {
        let identity = identity([("serial", &gpu.health.serial), ("VBIOS", &gpu.health.vbios)]);
        format!("GPU {index}: {}{identity}{}", gpu.name, describe_path(&gpu.bus))
    });
    let none = |what: &str, why: &Option<String>| {
        why.as_ref().map_or(format!("{what}: unknown"), |why| format!("{what}: none ({why})"))
    };
    let no_gpus = devices.gpus.is_empty().then(|| none("GPUs", &devices.gpu_error));
    let no_hcas = devices.adapters.is_empty().then(|| none("HCAs", &devices.verbs_error));
    let hcas = devices.adapters.iter().filter(|nic| !rank.is_ofi_nic(nic));
    let hcas = hcas.map(|nic| describe_nic(nic, &identity([("board", &nic.board_id), ("firmware", &nic.firmware)])));
    let ofi_nics = devices.ofi_nics.iter().map(|nic| describe_ofi_nic(nic, &devices.adapters));
    let nccl = devices.nccl.as_ref().map(|nccl| format!("NCCL: {}, from {}", nccl.version, nccl.library));
    let no_nccl = (devices.nccl_error.is_some() && !devices.gpus.is_empty()).then(|| none("NCCL", &devices.nccl_error));
    let lines = chain!(sockets, gpus, no_gpus, hcas, no_hcas, ofi_nics, nccl, no_nccl);
    let lines = lines.map(|text| format!(" {}\n", sanitize_untruncated(&text)));
    lines.chain(distance_matrix(rank).map(|table| format!("\n{table}"))).collect()
}

fn describe_nic(nic: &NicFacts, identity: &str) -> String {
    let port = |port: &PortFacts| {
        format!("port {} {}", port.number, if port.is_active { port.summary() } else { "down".into() })
    };
    let ports = if nic.open_error.is_some() { "cannot be used".into() } else { nic.ports.iter().map(port).join(", ") };
    let purpose = if nic.manages_nvswitches { "; NVSwitch management" } else { "" };
    let place = if nic.is_software { "; software RDMA".into() } else { describe_path(&nic.bus) };
    format!("{}: {ports}{purpose}{identity}{place}", nic.name)
}

/// Describes a NIC of libfabric, with the PCIe path of the entry in `adapters` that has its name.
fn describe_ofi_nic(
    OfiNicFacts { name, provider, gigabits, is_down, .. }: &OfiNicFacts,
    adapters: &[NicFacts],
) -> String {
    let link =
        if *is_down { ", down".into() } else { gigabits.map(|rate| format!(", {rate} Gb/s")).unwrap_or_default() };
    let path = adapters.iter().find(|nic| nic.name == *name).map(|nic| describe_path(&nic.bus)).unwrap_or_default();
    format!("{name}: libfabric provider {provider}{link}{path}")
}

/// Formats the maximum speed and width of a device's PCIe link, and its path through the PCIe tree, each preceded by a
/// semicolon.
fn describe_path(bus: &PciePath) -> String {
    let steps = [&bus.root].into_iter().chain(bus.hops.iter().map(|hop| &hop.address)).filter(|step| !step.is_empty());
    let link = bus.hops.last().and_then(|hop| hop.max_link).map(|link| link.name());
    let parts = link.into_iter().chain(Some(steps.format(" > ").to_string()).filter(|path| !path.is_empty()));
    parts.map(|part| format!("; {part}")).collect()
}

/// An entry of the distance matrix. The variants are in the order of the legend.
#[derive(PartialEq, Eq, PartialOrd, Ord, strum::Display)]
enum MatrixCell {
    #[strum(to_string = "X")]
    Diagonal,
    #[strum(to_string = "NV{0}")]
    Nvlinks(usize),
    #[strum(to_string = "{0}")]
    Pcie(Distance),
}

/// Builds the table of distances between all GPUs and NICs, in the style of `nvidia-smi topo -m`.
fn distance_matrix(rank: &RankFacts) -> Option<TextTable> {
    let devices = rank.pcie_devices();
    let cell = |from: &PcieDevice, to: &PcieDevice| match from.gpu.zip(to.gpu).map(|(from, to)| from.nvlinks_to(to)) {
        _ if std::ptr::eq(from, to) => MatrixCell::Diagonal,
        Some(nvlinks @ 1..) => MatrixCell::Nvlinks(nvlinks),
        _ => MatrixCell::Pcie(rank.distance(from.bus, to.bus)),
    };
    let cells = devices.iter().cartesian_product(&devices).map(|(from, to)| cell(from, to));
    let legend = cells.sorted().filter_map(|cell| match cell {
        MatrixCell::Diagonal => None,
        MatrixCell::Nvlinks(_) => Some("NV over that many NVLinks".into()),
        MatrixCell::Pcie(distance) => Some(format!("{distance} {}", distance.get_message()?)),
    });
    let legend = legend.dedup().reduce(|first, second| format!("{first}; {second}"));
    // The GPUs come first, so a GPU's position is its index.
    let labels =
        devices.iter().enumerate().map(|(at, device)| device.nic.map_or(format!("GPU{at}"), |nic| nic.name.clone()));
    let rows = devices.iter().zip(labels.clone()).map(|(from, label)| {
        let locality =
            [from.bus.socket, from.bus.numa_node].map(|number| number.map_or("?".into(), |number| number.to_string()));
        [label].into_iter().chain(devices.iter().map(|to| cell(from, to).to_string())).chain(locality).collect_vec()
    });
    let headings = [String::new()].into_iter().chain(labels).chain(["socket", "NUMA"].map(Into::into));
    TextTable::sanitized("Distances", headings, rows).map(|table| table.with_footnotes(legend))
}

/// Builds the table of transport trials. Trials of one transport and buffer kind share a row if they have the same
/// outcome and their details differ only in digits.
fn trial_table(facts: &Facts) -> Option<TextTable> {
    let order = facts.trials.iter().map(|trial| (&trial.transport, &trial.buffers)).unique();
    let groups = facts.trials.iter().into_group_map_by(|&trial| {
        ((&trial.transport, &trial.buffers, facts.is_between_nodes(trial)), trial.outcome, detail_without_digits(trial))
    });
    let places: HashMap<_, _> = order.zip(0..).collect();
    let rows = groups.iter().sorted_by_key(|&(&((transport, buffers, between_nodes), outcome, _), group)| {
        (outcome == TrialOutcome::Untried, between_nodes, places[&(transport, buffers)], outcome, group[0].ranks)
    });
    let rows = rows.map(|(_, group)| {
        let hosts =
            |trial: &&TransportTrial| trial.ranks.iter().map(|&rank| &facts.ranks[rank].host).dedup().join(" to ");
        let TransportTrial { transport, buffers, outcome, detail, .. } = group[0].clone();
        let detail = if group.iter().all(|trial| trial.detail == detail) { detail } else { format!("as in: {detail}") };
        [transport, buffers, outcome.to_string(), format_list(group.iter().map(hosts), 2), detail]
    });
    let nccl = facts.nccl_trial.iter().map(|trial| {
        let hosts = format_list(facts.ranks.iter().map(|rank| &rank.host).unique(), 2);
        ["nccl".into(), DEVICE_BUFFERS.into(), trial.outcome.to_string(), hosts, trial.detail.clone()]
    });
    let headings = ["transport", "buffers", "result", "where", "path or reason"];
    TextTable::sanitized("Transports, each tested with validated messages", headings, rows.chain(nccl))
}

/// Returns a trial's detail without its digits, which differ from node to node.
fn detail_without_digits(trial: &TransportTrial) -> String {
    trial.detail.replace(|c: char| c.is_ascii_digit(), "")
}
