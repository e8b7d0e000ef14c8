//! Formats sizes and lists of hosts, ranks, GPUs and ports, for both the findings and the rest of the report.

use std::collections::HashSet;

use ferrybench_record::text::format_list;
use itertools::Itertools;

use crate::facts::{Facts, NicFacts, PortFacts};

/// The most host names that one list shows.
const MAX_HOSTS: usize = 6;

impl Facts {
    /// Lists the hosts of `ranks`. The rank numbers are added unless `ranks` includes every rank on those hosts.
    pub(crate) fn describe_ranks(&self, ranks: &[usize]) -> String {
        let hosts: HashSet<_> = ranks.iter().map(|&rank| &self.ranks[rank].host).collect();
        let is_all = self.ranks.iter().filter(|rank| hosts.contains(&rank.host)).count() == ranks.len();
        let hosts = format_list(ranks.iter().map(|&rank| &self.ranks[rank].host), MAX_HOSTS);
        let plural = if ranks.len() > 1 { "s" } else { "" };
        if is_all { hosts } else { format!("rank{plural} {} of {hosts}", format_ranges(ranks.iter().copied())) }
    }
}

impl PortFacts {
    pub(crate) fn summary(&self) -> String {
        let rate = self.gigabits.map(|gigabits| format!(" of {gigabits} Gb/s")).unwrap_or_default();
        format!("{}{rate} with MTU {}", if self.is_ethernet { "RoCE" } else { "InfiniBand" }, self.mtu)
    }
}

/// Formats numbers in the kernel's list notation, such as `0-3,8`.
pub(crate) fn format_ranges(numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers = numbers.into_iter().sorted().dedup().collect_vec();
    let range =
        |run: &[usize]| if run.len() == 1 { run[0].to_string() } else { format!("{}-{}", run[0], run[run.len() - 1]) };
    numbers.chunk_by(|low, high| high - low == 1).map(range).join(",")
}

/// Formats GPU indices, such as `GPU 0` or `GPUs 0-3,5`.
pub(crate) fn format_gpus(numbers: impl IntoIterator<Item = usize>) -> String {
    let numbers = numbers.into_iter().unique().collect_vec();
    format!("GPU{} {}", if numbers.len() > 1 { "s" } else { "" }, format_ranges(numbers))
}

/// Formats a size in whole MiB, or in whole KiB if it is below 1 MiB.
pub(crate) fn format_size(bytes: u64) -> String {
    if bytes < 1 << 20 { format!("{} KiB", bytes >> 10) } else { format!("{} MiB", bytes >> 20) }
}

/// Lists the names of NICs.
pub(crate) fn nic_names<'a>(nics: impl IntoIterator<Item = &'a NicFacts>) -> String {
    format_list(nics.into_iter().map(|nic| &nic.name), 8)
}
