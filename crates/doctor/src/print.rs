//! Prints the doctor's report: the node topology, the transport trials, the differences between ranks, and the
//! findings.

use std::collections::HashMap;
use std::io::{self, Write};

use ferrybench_results::Sheet;
use ferrybench_results::text::{clean_whole, count, list};
use itertools::Itertools;
use strum::{EnumMessage, IntoEnumIterator};

use crate::differences;
use crate::facts::{Adapter, Bus, Facts, Outcome, Port, Rank, Trial};
use crate::rules::{Diagnosis, Severity};
use crate::topology::{Device, Distance};

/// The most distinct node layouts that the report shows.
const MOST_LAYOUTS: usize = 4;

impl Diagnosis<'_> {
    /// Writes the report. All text from the facts is sanitized, so that it cannot control a terminal.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let facts = self.facts;
        let nodes = count(facts.ranks.iter().map(Rank::node).unique().count(), "node");
        let ranks = if facts.ranks.len() > 1 { format!("{} ranks on {nodes}", facts.ranks.len()) } else { nodes };
        line(out, 0, &format!("ferrybench {} doctor: {ranks}, at {}", facts.version, facts.started))?;
        for stand_in in facts.ranks.iter().flat_map(|rank| &rank.devices.stand_ins).unique() {
            line(out, 0, &format!("NOT A RESULT: {stand_in}"))?;
        }
        facts.error.iter().try_for_each(|error| line(out, 0, &format!("INCOMPLETE: {error}")))?;
        let layouts = (0..facts.ranks.len()).into_group_map_by(|&rank| layout(&facts.ranks[rank]));
        for (text, ranks) in layouts.iter().sorted_by_key(|(_, ranks)| ranks[0]).take(MOST_LAYOUTS) {
            write!(out, "\nOn {}\n{text}", clean_whole(&facts.whereabouts(ranks)))?;
        }
        if layouts.len() > MOST_LAYOUTS {
            writeln!(out, "\nNot drawn: {}", count(layouts.len() - MOST_LAYOUTS, "further layout"))?;
        }
        transports(facts)
            .into_iter()
            .chain(differences::sheet(facts))
            .try_for_each(|sheet| write!(out, "\n{sheet}"))?;
        self.write_findings(out)
    }

    fn write_findings(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "\nFindings")?;
        for (finding, ranks) in &self.findings {
            line(out, 1, &format!("{}: {}", finding.severity, finding.title))?;
            let place = if self.facts.ranks.len() > 1 { self.facts.whereabouts(ranks) } else { String::new() };
            let parts = [("where:   ", &place), ("evidence:", &finding.evidence), ("fix:     ", &finding.fix)];
            for (label, text) in parts.into_iter().filter(|(_, text)| !text.is_empty()) {
                line(out, 4, &format!("{label} {text}"))?;
            }
        }
        let is_whole =
            self.facts.error.is_none() && self.facts.ranks.iter().all(|rank| rank.devices.interrupted.is_none());
        let idle = if is_whole { "Does not apply" } else { "Not reached, or does not apply" };
        for (label, checks) in [("Nothing found", &self.clear), (idle, &self.idle)] {
            checks.first().map_or(Ok(()), |_| line(out, 1, &format!("{label}: {}", checks.join(", "))))?;
        }
        let [faults, warnings, unknown] =
            [Severity::Fault, Severity::Warning, Severity::Unknown].map(|kind| self.count(kind));
        writeln!(out, "\n{}, {}, {unknown} unknown", count(faults, "fault"), count(warnings, "warning"))
    }
}

fn line(out: &mut dyn Write, indent: usize, text: &str) -> io::Result<()> {
    writeln!(out, "{:indent$}{}", "", clean_whole(text))
}

/// Describes a rank's sockets, GPUs, NICs and distance matrix. Nodes with the same hardware give the same text.
fn layout(rank: &Rank) -> String {
    let Rank { cpus, devices, .. } = rank;
    let model = cpus.model.as_ref().unwrap_or(&rank.system.architecture);
    let sockets = cpus.sockets.iter().map(|socket| format!("socket {}: {model}, CPUs {}", socket.id, socket.cpus));
    let gpus =
        devices.gpus.iter().enumerate().map(|(index, gpu)| format!("GPU {index}: {}{}", gpu.name, place(&gpu.bus)));
    let none = |is_empty: bool, what: &str, why: &Option<String>| {
        is_empty.then(|| why.as_ref().map_or(format!("{what}: unknown"), |why| format!("{what}: none ({why})")))
    };
    let lines = sockets
        .chain(gpus)
        .chain(none(devices.gpus.is_empty(), "GPUs", &devices.gpu_obstacle))
        .chain(devices.adapters.iter().map(adapter))
        .chain(none(devices.adapters.is_empty(), "adapters", &devices.adapter_obstacle));
    lines
        .map(|text| format!(" {}\n", clean_whole(&text)))
        .chain(matrix(rank).map(|sheet| format!("\n{sheet}")))
        .collect()
}

fn adapter(adapter: &Adapter) -> String {
    let port =
        |port: &Port| format!("port {} {}", port.number, if port.is_active { port.summary() } else { "down".into() });
    let ports =
        if adapter.obstacle.is_some() { "cannot be used".into() } else { adapter.ports.iter().map(port).join(", ") };
    format!(
        "{}: {ports}{}",
        adapter.name,
        if adapter.is_software { "; in software".into() } else { place(&adapter.bus) }
    )
}

/// Formats a device's maximum link and its path through the PCIe tree, each preceded by a semicolon.
fn place(bus: &Bus) -> String {
    let steps = [&bus.root].into_iter().chain(bus.hops.iter().map(|hop| &hop.address)).filter(|step| !step.is_empty());
    let link = bus.hops.last().and_then(|hop| hop.best_link).map(|link| link.name());
    let parts = link.into_iter().chain(Some(steps.format(" > ").to_string()).filter(|path| !path.is_empty()));
    parts.map(|part| format!("; {part}")).collect()
}

/// Builds the table of distances between all GPUs and NICs, in the style of `nvidia-smi topo -m`.
fn matrix(rank: &Rank) -> Option<Sheet> {
    let devices = rank.on_the_bus();
    let cell = |from: &Device, to: &Device| match from.gpu.zip(to.gpu).map(|(from, to)| from.nvlinks_to(to)) {
        _ if std::ptr::eq(from, to) => "X".into(),
        Some(nvlinks @ 1..) => format!("NV{nvlinks}"),
        _ => rank.distance(from.bus, to.bus).to_string(),
    };
    let label = |device: &Device| device.name.replace("GPU ", "GPU");
    let rows = devices.iter().map(|from| {
        let near =
            [from.bus.socket, from.bus.numa_node].map(|number| number.map_or("?".into(), |number| number.to_string()));
        [label(from)].into_iter().chain(devices.iter().map(|to| cell(from, to))).chain(near).collect_vec()
    });
    let rows = rows.collect_vec();
    let is_used = |word: &str| rows.iter().any(|row| row[1..=devices.len()].iter().any(|cell| cell.starts_with(word)));
    let distances = Distance::iter().map(|distance| (distance.to_string(), distance.get_message().unwrap_or_default()));
    let key = [("NV".into(), "over so many NVLinks")].into_iter().chain(distances).filter(|(word, _)| is_used(word));
    let key =
        key.map(|(word, meaning)| format!("{word} {meaning}")).reduce(|first, second| format!("{first}; {second}"));
    let headings =
        [String::new()].into_iter().chain(devices.iter().map(label)).chain(["socket", "NUMA"].map(Into::into));
    Sheet::foreign("Distances", headings, rows.into_iter()).map(|sheet| sheet.with_notes(key))
}

/// Builds the table of transport trials. Trials with the same outcome and similar details share a row.
fn transports(facts: &Facts) -> Option<Sheet> {
    let key = |trial: &Trial| (trial.transport.clone(), trial.buffers.clone(), facts.is_between_nodes(trial));
    let order = facts.trials.iter().map(|trial| (&trial.transport, &trial.buffers)).unique().collect_vec();
    let groups = facts.trials.iter().into_group_map_by(|trial| (key(trial), trial.outcome, shape(trial)));
    let places: HashMap<_, _> = order.into_iter().zip(0..).collect();
    let rows = groups.values().sorted_by_key(|alike| {
        let first = alike[0];
        (
            first.outcome == Outcome::Untried,
            facts.is_between_nodes(first),
            places[&(&first.transport, &first.buffers)],
            first.outcome,
            first.ranks,
        )
    });
    let rows = rows.map(|alike| {
        let hosts = |trial: &&Trial| trial.ranks.iter().map(|&rank| &facts.ranks[rank].host).dedup().join(" to ");
        let Trial { transport, buffers, outcome, detail, .. } = alike[0].clone();
        let detail = if alike.iter().all(|trial| trial.detail == detail) { detail } else { format!("as in: {detail}") };
        [transport, buffers, outcome.to_string(), list(alike.iter().map(hosts), 2), detail]
    });
    Sheet::of_foreign(
        "Transports, each tried with checked messages",
        ["transport", "buffers", "result", "where", "how, or why not"],
        rows,
    )
}

/// Returns a trial's detail without its digits, which differ from node to node.
fn shape(trial: &Trial) -> String {
    trial.detail.replace(|c: char| c.is_ascii_digit(), "")
}
