//! The `--gpus` and `--cpus` options of the tools that run on exactly two ranks.

use ferrybench_harness::PlacementSpec;
use itertools::Itertools;

use crate::cli::{NamedOption, values};

#[derive(Clone, Copy, clap::Args)]
pub(super) struct PlacementArgs {
    /// GPU indices of rank 0 and rank 1 [default: the local rank modulo the number of GPUs]
    #[arg(long, value_name = "A,B", value_parser = values::pair)]
    gpus: Option<[usize; 2]>,
    /// CPUs to bind rank 0 and rank 1 to [default: distinct cores, NUMA-local to each rank's GPU]
    #[arg(long, value_name = "A,B", value_parser = values::pair)]
    cpus: Option<[usize; 2]>,
}

impl PlacementArgs {
    /// Returns `placement` with these GPUs and CPUs.
    pub(super) fn apply(self, placement: PlacementSpec) -> PlacementSpec {
        PlacementSpec { gpus: self.gpus.map(Vec::from), cpus: self.cpus.map(Vec::from), ..placement }
    }

    /// Returns whether either option was given.
    pub(super) fn is_given(self) -> bool {
        self.gpus.is_some() || self.cpus.is_some()
    }

    /// Returns both options as long names and values.
    pub(super) fn options(self) -> [NamedOption; 2] {
        [("gpus", self.gpus), ("cpus", self.cpus)].map(|(name, pair)| (name, pair.map(|pair| pair.iter().join(","))))
    }
}
