//! The rules that turn facts (the observations about each node) into findings (the entries of the report). Each rule
//! runs once for each rank. The outcome of a trial, which is a short validated transfer, takes precedence over what a
//! configuration setting suggests.

mod finding;
mod gpus;
mod hardware;
mod host;
mod input;
mod libfabric;
mod links;
mod nccl;
mod pcie;
mod ports;
mod registration;
mod transfers;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use itertools::Itertools;

pub(crate) use self::finding::{DoctorFinding, Severity};
use self::input::RuleInput;
use crate::facts::Facts;

/// A rule returns `None` if it does not apply to the rank, and an empty list if it finds nothing.
type Rule = fn(&RuleInput) -> Option<Vec<DoctorFinding>>;

/// All rules, with the names that the report prints. The first 16 cover the most often reported causes of low
/// performance, starting with the most frequent.
const RULES: [(&str, Rule); 22] = [
    ("GPU memory registration", registration::check_device_memory),
    ("ACS", pcie::check_acs),
    ("distances", pcie::check_distances),
    ("isolation", gpus::check_isolation),
    ("IOMMU", pcie::check_iommu),
    ("GPU sharing", gpus::check_sharing),
    ("host memory registration", registration::check_host_memory),
    ("ports and GIDs", ports::check_ports),
    ("BAR1", gpus::check_bar1),
    ("link widths and speeds", links::check_links),
    ("GDRCopy", transfers::check_gdrcopy),
    ("relaxed ordering", links::check_relaxed_ordering),
    ("/dev/shm", host::check_shm),
    ("CMA", host::check_cma),
    ("MIG and vGPU", gpus::check_mig_and_vgpu),
    ("CPUs and clocks", host::check_cpus),
    ("GPU driver", gpus::check_driver),
    ("missing GPUs", hardware::check_missing_gpus),
    ("GPU memory repairs", hardware::check_memory_repairs),
    ("transfers", transfers::check_failures),
    ("MPI", transfers::check_mpi),
    ("NCCL", nccl::check_nccl),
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

impl<'a> Diagnosis<'a> {
    /// Runs every rule on every rank, and merges identical findings.
    pub fn of(facts: &'a Facts) -> Self {
        let machines = facts.ranks.iter().into_group_map_by(|rank| rank.machine_id());
        let mut trials = vec![Vec::new(); facts.ranks.len()];
        for trial in &facts.trials {
            trial.ranks.iter().dedup().for_each(|&rank| trials[rank].push(trial));
        }
        let (mut found, mut has_found) = (BTreeMap::<_, BTreeSet<_>>::new(), HashMap::<_, bool>::new());
        for (number, (rank, trials)) in facts.ranks.iter().zip(&trials).enumerate() {
            let input = RuleInput { facts, rank, machine_ranks: &machines[rank.machine_id()], trials };
            for (rule_index, (name, rule)) in RULES.into_iter().enumerate() {
                let Some(findings) = rule(&input) else { continue };
                *has_found.entry(name).or_default() |= !findings.is_empty();
                for finding in findings {
                    found.entry((finding.severity, rule_index, finding)).or_default().insert(number);
                }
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
