//! The command-line options that only the collective benchmarks have.

use ferrybench_harness::{BufferLocation, CollectiveOptions, ComputeTarget, DEFAULT_MEMORY_LIMIT, Root};

use super::values::{self, count, named};

const MAX_TEST_CALLS: usize = 1_000_000;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct CollectiveArgs {
    /// Print all of OSU's columns, such as the times of the fastest and the slowest rank
    #[arg(short = 'f', long)]
    pub(crate) full: bool,
    /// Leave out the sizes at which one buffer would be larger than this [default: 512M]
    #[arg(short = 'M', long, value_name = "BYTES", value_parser = values::size)]
    mem_limit: Option<usize>,
    /// Pass MPI_IN_PLACE
    #[arg(short = 'l', long)]
    in_place: bool,
    /// Root of the calls: fixed:RANK, or rotate for the next rank in each iteration [default: fixed:0]
    #[arg(short = 'k', long, value_name = "ROOT", value_parser = root)]
    root_rank: Option<Root>,
    /// Number of calls of MPI_Test during the computation
    #[arg(short = 't', long, value_name = "N", default_value = "0", value_parser = count::<0, MAX_TEST_CALLS>)]
    num_test_calls: usize,
    /// Where the computation runs
    #[arg(short = 'r', long, value_name = "WHERE", default_value = "cpu", ignore_case = true)]
    #[arg(value_parser = named::<ComputeTarget>())]
    cuda_target: ComputeTarget,
    /// Accepted for compatibility with OSU; the computation on the GPU takes as long as the call, and uses no array
    #[arg(short = 'a', long, value_name = "N", value_parser = count::<1, { usize::MAX }>)]
    array_size: Option<usize>,
}

impl CollectiveArgs {
    /// Returns the options for ranks whose buffers are in `location`. The error is a usage message.
    pub(crate) fn resolve(&self, location: BufferLocation) -> Result<CollectiveOptions, String> {
        if self.cuda_target != ComputeTarget::Cpu && location == BufferLocation::Host {
            return Err(format!("-r {} needs buffers on the GPU; add -d cuda", self.cuda_target));
        }
        Ok(CollectiveOptions {
            in_place: self.in_place,
            root: self.root_rank.unwrap_or(Root::Fixed(0)),
            memory_limit: self.mem_limit.unwrap_or(DEFAULT_MEMORY_LIMIT),
            test_calls: self.num_test_calls,
            compute: self.cuda_target,
        })
    }
}

fn root(text: &str) -> Result<Root, &'static str> {
    let text = text.to_ascii_lowercase();
    let fixed = text.strip_prefix("fixed:").and_then(|rank| rank.parse().ok()).map(Root::Fixed);
    fixed.or((text == "rotate").then_some(Root::Rotating)).ok_or("expected fixed:RANK, as in fixed:0, or rotate")
}
