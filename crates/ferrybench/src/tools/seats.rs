//! `--gpus` and `--cpus` of the tools that have two ranks.

use itertools::Itertools;

use crate::values;

#[derive(Clone, Copy, clap::Args)]
pub(super) struct Seats {
    /// The GPUs of rank 0 and rank 1
    #[arg(long, value_name = "A,B", value_parser = values::pair)]
    gpus: Option<[usize; 2]>,
    /// The CPUs of rank 0 and rank 1
    #[arg(long, value_name = "A,B", value_parser = values::pair)]
    cpus: Option<[usize; 2]>,
}

impl Seats {
    /// The GPUs and the CPUs, by rank.
    pub(super) fn lists(self) -> [Option<Vec<usize>>; 2] {
        [self.gpus, self.cpus].map(|pair| pair.map(Vec::from))
    }

    /// The same, as options by name.
    pub(super) fn options(self) -> [(&'static str, Option<String>); 2] {
        [("gpus", self.gpus), ("cpus", self.cpus)].map(|(name, pair)| (name, pair.map(|pair| pair.iter().join(","))))
    }
}
