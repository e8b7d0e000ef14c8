//! The rules that turn facts into findings. Each rule runs once for each rank. The outcome of a validated transfer
//! takes precedence over what a configuration flag suggests.

mod bus;
mod gpus;
mod host;
mod links;
mod ports;
mod registration;
mod transfers;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

use crate::facts::{Facts, Outcome, Rank, Trial};

/// A rule returns `None` if it does not apply to the rank, and an empty list if it finds nothing.
type Check = fn(&Case) -> Option<Vec<Finding>>;

/// All rules, with the names that the report prints. The first 16 cover the most often reported causes of low
/// performance, starting with the most frequent.
const CHECKS: [(&str, Check); 19] = [
    ("registering GPU memory", registration::device_memory),
    ("ACS", bus::acs),
    ("distances", bus::distances),
    ("isolation", gpus::isolation),
    ("IOMMU", bus::iommu),
    ("sharing a GPU", gpus::sharing),
    ("registering host memory", registration::host_memory),
    ("ports and GIDs", ports::ports),
    ("BAR1", gpus::bar1),
    ("link widths and speeds", links::links),
    ("GDRCopy", transfers::gdrcopy),
    ("relaxed ordering", links::ordering),
    ("/dev/shm", host::shm),
    ("cross-memory attach", host::cross_memory),
    ("MIG and vGPU", gpus::partitions),
    ("CPUs and clocks", host::cpus),
    ("the GPU's driver", gpus::driver),
    ("transfers", transfers::failures),
    ("MPI", transfers::mpi),
];

/// The findings of all rules for one set of facts.
pub struct Diagnosis<'a> {
    pub(crate) facts: &'a Facts,
    /// The findings, starting with the most severe, each with the ranks that it applies to.
    pub(crate) findings: Vec<(Finding, Vec<usize>)>,
    /// The names of the rules that applied and found nothing.
    pub(crate) clear: Vec<&'static str>,
    /// The names of the rules that applied to no rank.
    pub(crate) idle: Vec<&'static str>,
}

/// The severity of a finding. The variants are ordered from most to least severe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Severity {
    /// Something that is installed does not work.
    #[strum(to_string = "FAULT")]
    Fault,
    /// Something works, but slowly or with restrictions.
    Warning,
    /// The facts are not enough to decide.
    Unknown,
    Note,
}

/// One entry in the findings section of the report.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Finding {
    pub(crate) severity: Severity,
    pub(crate) title: String,
    pub(crate) evidence: String,
    /// The recommended action. It is empty if there is nothing to do.
    pub(crate) fix: String,
}

/// What a rule examines: one rank, with the other ranks and the trials that concern it.
struct Case<'a> {
    facts: &'a Facts,
    rank: &'a Rank,
    /// All ranks on the same machine, including this one.
    neighbours: &'a [&'a Rank],
    /// The trials in which this rank took part.
    trials: &'a [&'a Trial],
}

impl<'a> Diagnosis<'a> {
    /// Runs every rule on every rank, and merges identical findings.
    pub fn of(facts: &'a Facts) -> Self {
        let machines = facts.ranks.iter().into_group_map_by(|rank| rank.machine());
        let mut trials = vec![Vec::new(); facts.ranks.len()];
        facts.trials.iter().for_each(|trial| trial.ranks.iter().dedup().for_each(|&rank| trials[rank].push(trial)));
        let (mut found, mut has_found) = (BTreeMap::<_, BTreeSet<_>>::new(), HashMap::<_, bool>::new());
        for (number, (rank, trials)) in facts.ranks.iter().zip(&trials).enumerate() {
            let case = Case { facts, rank, neighbours: &machines[rank.machine()], trials };
            for (place, (name, check)) in CHECKS.into_iter().enumerate() {
                let Some(findings) = check(&case) else { continue };
                *has_found.entry(name).or_default() |= !findings.is_empty();
                findings.into_iter().for_each(|finding| {
                    _ = found.entry((finding.severity, place, finding)).or_default().insert(number)
                });
            }
        }
        let those =
            |wanted| CHECKS.iter().map(|&(name, _)| name).filter(|name| has_found.get(name) == wanted).collect();
        let findings = found.into_iter().map(|((.., finding), ranks)| (finding, ranks.into_iter().collect())).collect();
        Self { facts, findings, clear: those(Some(&false)), idle: those(None) }
    }

    /// Returns the title of the first fault and the number of faults, or `None` if there is no fault.
    pub fn faults(&self) -> Option<(&str, usize)> {
        let (worst, _) = self.findings.first().filter(|(finding, _)| finding.severity == Severity::Fault)?;
        Some((&worst.title, self.count(Severity::Fault)))
    }

    pub(crate) fn count(&self, severity: Severity) -> usize {
        self.findings.iter().filter(|(finding, _)| finding.severity == severity).count()
    }
}

impl Severity {
    fn finding(self, title: impl Into<String>, evidence: impl Into<String>, fix: impl Into<String>) -> Finding {
        Finding { severity: self, title: title.into(), evidence: evidence.into(), fix: fix.into() }
    }
}

impl<'a> Case<'a> {
    fn is_launched(&self) -> bool {
        self.facts.ranks.len() > 1
    }

    fn has_gpu(&self) -> bool {
        !self.rank.devices.gpus.is_empty()
    }

    fn tried(&self, transport: &str) -> impl Iterator<Item = &'a Trial> {
        self.trials.iter().copied().filter(move |trial| trial.transport == transport)
    }

    fn works(&self, transport: &str) -> bool {
        self.tried(transport).any(|trial| trial.outcome == Outcome::Works)
    }

    /// Returns the trials in which `transport` was unavailable although both ranks satisfy `equipped`.
    fn refused(&self, transport: &str, equipped: fn(&Rank) -> bool) -> impl Iterator<Item = &'a Trial> {
        let is_equipped = move |trial: &Trial| trial.ranks.iter().all(|&rank| equipped(&self.facts.ranks[rank]));
        self.tried(transport).filter(move |trial| trial.outcome == Outcome::Unavailable && is_equipped(trial))
    }

    /// Returns whether the trial used two different GPUs with no NVLink between them. Without a launcher, a trial uses
    /// GPUs 0 and 1.
    fn crosses_pcie(&self, trial: &Trial) -> bool {
        let ends = match self.is_launched() {
            true => trial.ranks.map(|rank| self.facts.ranks[rank].own_gpu().map(|(_, gpu)| gpu)),
            false => [0, 1].map(|index| self.rank.devices.gpus.get(index)),
        };
        ends[0].zip(ends[1]).is_some_and(|(first, second)| first.uuid != second.uuid && first.nvlinks_to(second) == 0)
    }

    /// Returns the kinds of namespace in which this rank differs from some other rank on its machine.
    fn apart(&self) -> Vec<&'a str> {
        let differs = |(kind, own): &(&String, &String)| {
            self.neighbours.iter().any(|other| other.system.namespaces.get(*kind) != Some(own))
        };
        self.rank.system.namespaces.iter().filter(differs).map(|(kind, _)| kind.as_str()).collect()
    }

    /// Returns a trial in which a P2P transfer over PCIe failed, between two GPUs or between a GPU and an HCA.
    fn failed_peer_transfer(&self) -> Option<&'a Trial> {
        let between_gpus =
            self.tried("ipc").filter(|trial| self.crosses_pcie(trial) && trial.outcome > Outcome::Unavailable);
        between_gpus
            .chain(self.tried("gdr").filter(|trial| trial.outcome > Outcome::Unavailable))
            .chain(registration::blocked(self))
            .next()
    }
}

/// Formats a size in whole MiB, or in whole KiB if it is below 1 MiB.
pub(crate) fn mebibytes(bytes: u64) -> String {
    if bytes < 1 << 20 { format!("{} KiB", bytes >> 10) } else { format!("{} MiB", bytes >> 20) }
}
