//! The rules that turn facts into findings. Each rule runs once for each rank. The outcome of a validated transfer
//! takes precedence over what a configuration flag suggests.

mod gpus;
mod host;
mod links;
mod pcie;
mod ports;
mod registration;
mod transfers;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

use crate::facts::{Facts, RankFacts, TransportTrial, TrialOutcome};

/// A rule returns `None` if it does not apply to the rank, and an empty list if it finds nothing.
type Rule = fn(&RuleInput) -> Option<Vec<DoctorFinding>>;

/// All rules, with the names that the report prints. The first 16 cover the most often reported causes of low
/// performance, starting with the most frequent.
const RULES: [(&str, Rule); 19] = [
    ("registering GPU memory", registration::check_device_memory),
    ("ACS", pcie::check_acs),
    ("distances", pcie::check_distances),
    ("isolation", gpus::check_isolation),
    ("IOMMU", pcie::check_iommu),
    ("sharing a GPU", gpus::check_sharing),
    ("registering host memory", registration::check_host_memory),
    ("ports and GIDs", ports::check_ports),
    ("BAR1", gpus::check_bar1),
    ("link widths and speeds", links::check_links),
    ("GDRCopy", transfers::check_gdrcopy),
    ("relaxed ordering", links::check_relaxed_ordering),
    ("/dev/shm", host::check_shm),
    ("cross-memory attach", host::check_cma),
    ("MIG and vGPU", gpus::check_mig_and_vgpu),
    ("CPUs and clocks", host::check_cpus),
    ("the GPU's driver", gpus::check_driver),
    ("transfers", transfers::check_failures),
    ("MPI", transfers::check_mpi),
];

/// The findings of all rules for one set of facts.
pub struct Diagnosis<'a> {
    pub(crate) facts: &'a Facts,
    /// The findings, starting with the most severe, each with the ranks that it applies to.
    pub(crate) findings: Vec<(DoctorFinding, Vec<usize>)>,
    /// The names of the rules that applied and found nothing.
    pub(crate) passed_rules: Vec<&'static str>,
    /// The names of the rules that applied to no rank.
    pub(crate) inapplicable_rules: Vec<&'static str>,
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
pub(crate) struct DoctorFinding {
    pub(crate) severity: Severity,
    pub(crate) title: String,
    pub(crate) evidence: String,
    /// The recommended action. It is empty if there is nothing to do.
    pub(crate) fix: String,
}

/// What a rule examines: one rank, with the other ranks and the trials that concern it.
struct RuleInput<'a> {
    facts: &'a Facts,
    rank: &'a RankFacts,
    /// All ranks on the same machine, including this one.
    machine_ranks: &'a [&'a RankFacts],
    /// The trials in which this rank took part.
    trials: &'a [&'a TransportTrial],
}

impl<'a> Diagnosis<'a> {
    /// Runs every rule on every rank, and merges identical findings.
    pub fn of(facts: &'a Facts) -> Self {
        let machines = facts.ranks.iter().into_group_map_by(|rank| rank.machine_id());
        let mut trials = vec![Vec::new(); facts.ranks.len()];
        facts.trials.iter().for_each(|trial| trial.ranks.iter().dedup().for_each(|&rank| trials[rank].push(trial)));
        let (mut found, mut has_found) = (BTreeMap::<_, BTreeSet<_>>::new(), HashMap::<_, bool>::new());
        for (number, (rank, trials)) in facts.ranks.iter().zip(&trials).enumerate() {
            let input = RuleInput { facts, rank, machine_ranks: &machines[rank.machine_id()], trials };
            for (rule_index, (name, rule)) in RULES.into_iter().enumerate() {
                let Some(findings) = rule(&input) else { continue };
                *has_found.entry(name).or_default() |= !findings.is_empty();
                findings.into_iter().for_each(|finding| {
                    _ = found.entry((finding.severity, rule_index, finding)).or_default().insert(number)
                });
            }
        }
        let rules_with =
            |wanted| RULES.iter().map(|&(name, _)| name).filter(|name| has_found.get(name) == wanted).collect();
        let findings = found.into_iter().map(|((.., finding), ranks)| (finding, ranks.into_iter().collect())).collect();
        Self { facts, findings, passed_rules: rules_with(Some(&false)), inapplicable_rules: rules_with(None) }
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
    fn finding(self, title: impl Into<String>, evidence: impl Into<String>, fix: impl Into<String>) -> DoctorFinding {
        DoctorFinding { severity: self, title: title.into(), evidence: evidence.into(), fix: fix.into() }
    }
}

impl<'a> RuleInput<'a> {
    fn is_launched(&self) -> bool {
        self.facts.ranks.len() > 1
    }

    fn has_gpu(&self) -> bool {
        !self.rank.devices.gpus.is_empty()
    }

    fn trials_of(&self, transport: &str) -> impl Iterator<Item = &'a TransportTrial> {
        self.trials.iter().copied().filter(move |trial| trial.transport == transport)
    }

    fn works(&self, transport: &str) -> bool {
        self.trials_of(transport).any(|trial| trial.outcome == TrialOutcome::Works)
    }

    /// Returns the trials in which `transport` was unavailable although both ranks satisfy `equipped`.
    fn unavailable_trials(
        &self,
        transport: &str,
        equipped: fn(&RankFacts) -> bool,
    ) -> impl Iterator<Item = &'a TransportTrial> {
        let is_equipped =
            move |trial: &TransportTrial| trial.ranks.iter().all(|&rank| equipped(&self.facts.ranks[rank]));
        self.trials_of(transport).filter(move |trial| trial.outcome == TrialOutcome::Unavailable && is_equipped(trial))
    }

    /// Returns whether the trial used two different GPUs with no NVLink between them. Without a launcher, a trial uses
    /// GPUs 0 and 1.
    fn crosses_pcie(&self, trial: &TransportTrial) -> bool {
        let ends = match self.is_launched() {
            true => trial.ranks.map(|rank| self.facts.ranks[rank].own_gpu().map(|(_, gpu)| gpu)),
            false => [0, 1].map(|index| self.rank.devices.gpus.get(index)),
        };
        ends[0].zip(ends[1]).is_some_and(|(first, second)| first.uuid != second.uuid && first.nvlinks_to(second) == 0)
    }

    /// Returns the kinds of namespace in which this rank differs from some other rank on its machine.
    fn differing_namespaces(&self) -> Vec<&'a str> {
        let differs = |(kind, own): &(&String, &String)| {
            self.machine_ranks.iter().any(|other| other.system.namespaces.get(*kind) != Some(own))
        };
        self.rank.system.namespaces.iter().filter(differs).map(|(kind, _)| kind.as_str()).collect()
    }

    /// Returns a trial in which a P2P transfer over PCIe failed, between two GPUs or between a GPU and an HCA.
    fn failed_p2p_trial(&self) -> Option<&'a TransportTrial> {
        let between_gpus =
            self.trials_of("ipc").filter(|trial| self.crosses_pcie(trial) && trial.outcome > TrialOutcome::Unavailable);
        between_gpus
            .chain(self.trials_of("gdr").filter(|trial| trial.outcome > TrialOutcome::Unavailable))
            .chain(registration::lost_gdr_trials(self))
            .next()
    }
}

/// Formats a size in whole MiB, or in whole KiB if it is below 1 MiB.
pub(crate) fn format_size(bytes: u64) -> String {
    if bytes < 1 << 20 { format!("{} KiB", bytes >> 10) } else { format!("{} MiB", bytes >> 20) }
}
