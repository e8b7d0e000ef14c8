//! The benchmarks, and the registry that lists them.

pub(crate) mod collective;
pub(crate) mod one_sided;
pub(crate) mod pt2pt;

use ferrybench_record::Benchmark;

use crate::workload::WorkloadInfo;

/// Returns every benchmark, in the order in which `ferry --help` lists them and the suite runs them.
pub fn workloads() -> impl Iterator<Item = &'static WorkloadInfo> {
    [pt2pt::WORKLOADS, collective::WORKLOADS, one_sided::WORKLOADS].into_iter().flatten()
}

/// Returns the definition of a benchmark. Panics if it is not among the [`workloads`].
pub fn workload_of(benchmark: Benchmark) -> &'static WorkloadInfo {
    workloads().find(|workload| workload.name == benchmark.name()).expect("a registered benchmark")
}
