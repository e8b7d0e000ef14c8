//! The values of `--benchmark` in `ferry suite` and `ferry verify`: names of benchmarks, and of groups of them.

use ferrybench_harness::{WorkloadInfo, workloads};
use ferrybench_record::BenchmarkFamily;
use itertools::Itertools;

/// The name of each group, with the family that it stands for.
const GROUPS: [(&str, BenchmarkFamily); 3] = [
    (COLLECTIVES, BenchmarkFamily::BlockingCollective),
    ("nonblocking", BenchmarkFamily::NonblockingCollective),
    ("one-sided", BenchmarkFamily::OneSided),
];
/// The name of the group of the blocking collectives.
pub(super) const COLLECTIVES: &str = "collectives";
const ALL: &str = "all";

/// One value of `--benchmark`.
#[derive(Clone)]
pub(super) struct BenchmarkName {
    /// The name in lower case.
    pub(super) text: String,
    /// The benchmarks that it stands for. There is at least one.
    workloads: Vec<&'static WorkloadInfo>,
}

impl BenchmarkName {
    /// Parses the name of a benchmark for which `is_offered` holds, or of a group, in any letter case.
    pub(super) fn parse(text: &str, is_offered: fn(&WorkloadInfo) -> bool) -> Result<Self, String> {
        let (text, offered) = (text.to_lowercase(), || workloads().filter(|workload| is_offered(workload)));
        let is_meant = |workload: &&WorkloadInfo| {
            text == workload.name || text == ALL || GROUPS.contains(&(text.as_str(), workload.family))
        };
        let workloads = offered().filter(is_meant).collect_vec();
        if workloads.is_empty() {
            let pt2pt =
                offered().filter(|workload| workload.family == BenchmarkFamily::Pt2pt).map(|workload| workload.name);
            let names = pt2pt.chain(GROUPS.map(|(name, _)| name)).chain([ALL]).join(", ");
            return Err(format!("expected {names}, or a collective or one-sided benchmark that `ferry --help` lists"));
        }
        Ok(Self { text, workloads })
    }

    /// Returns the benchmark if the name is not that of a group.
    pub(super) fn single(&self) -> Option<&'static WorkloadInfo> {
        Some(self.workloads[0]).filter(|workload| workload.name == self.text)
    }
}

/// Returns the benchmarks that `names` stand for, in order and without duplicates.
pub(super) fn expand(names: &[BenchmarkName]) -> Vec<&'static WorkloadInfo> {
    names.iter().flat_map(|name| name.workloads.iter().copied()).unique_by(|workload| workload.name).collect()
}
