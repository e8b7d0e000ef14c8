//! Decides whether a benchmark suits the buffers and ranks of a tool that runs many benchmarks in one job.

use ferrybench_record::BenchmarkFamily;

use crate::plan::{BufferLocation, Plan};
use crate::workload::{RankCount, WorkloadInfo};

impl WorkloadInfo {
    /// Returns whether the benchmark calls the user's MPI library on all ranks of the job, as all but the pt2pt
    /// benchmarks do.
    pub fn uses_all_ranks(&self) -> bool {
        self.family != BenchmarkFamily::Pt2pt
    }

    /// Returns why the benchmark cannot run with `buffers` on a job of `ranks` ranks, or `None` if it can.
    pub fn why_unable_to_run(&self, buffers: [BufferLocation; 2], ranks: usize) -> Option<String> {
        if self.family.is_collective() && buffers[0] != buffers[1] {
            Some("all buffers of a collective are of one kind".into())
        } else if self.uses_all_ranks() && self.ranks == RankCount::Two && ranks != Plan::RANKS_PER_PAIR {
            Some(format!("the benchmark needs a job of exactly 2 ranks, and the launcher started {ranks}"))
        } else {
            None
        }
    }
}
