//! The benchmarks, and the registry that lists them.

pub(crate) mod pt2pt;

use ferrybench_record::Benchmark;

use crate::workload::WorkloadInfo;

/// Every benchmark, in the order in which `ferry --help` lists them and the suite runs them.
pub const WORKLOADS: &[WorkloadInfo] = &[pt2pt::LATENCY, pt2pt::BW, pt2pt::BIBW, pt2pt::MBW_MR, pt2pt::MULTI_LAT];

/// Returns the definition of a benchmark. Panics if the benchmark is not in [`WORKLOADS`].
pub fn workload_of(benchmark: Benchmark) -> &'static WorkloadInfo {
    WORKLOADS.iter().find(|workload| workload.name == benchmark.name()).expect("a registered benchmark")
}
