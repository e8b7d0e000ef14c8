//! The `--gpus` and `--cpus` options of the tools that run on exactly two ranks.

use itertools::Itertools;

use crate::cli::values;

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
    /// Returns the list of GPUs and the list of CPUs, each in rank order.
    pub(super) fn lists(self) -> [Option<Vec<usize>>; 2] {
        [self.gpus, self.cpus].map(|pair| pair.map(Vec::from))
    }

    /// Returns both options as long names and values.
    pub(super) fn options(self) -> [(&'static str, Option<String>); 2] {
        [("gpus", self.gpus), ("cpus", self.cpus)].map(|(name, pair)| (name, pair.map(|pair| pair.iter().join(","))))
    }
}
