//! The options of `ferry matrix`.

use std::path::PathBuf;

use ferrybench_harness::{BufferNum, Location, Plan};
use ferrybench_results::Benchmark;

use crate::arguments::OUTPUT;
use crate::company::Company;
use crate::headcount::Headcount;
use crate::job;
use crate::mpi::Wish;
use crate::network_options::NetworkOptions;
use crate::path_options::{PLACE, PathOptions};
use crate::shells::Shells;
use crate::values::{self, count};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Arguments {
    /// Every rank's buffers: D D or H H [default: D D if every rank has a GPU]
    #[arg(value_name = "BUFFERS", value_parser = values::location, num_args = 0..=2)]
    buffers: Vec<Location>,
    /// The size for the latency, and the one for the bandwidth
    #[arg(short, long, value_name = "[MIN:]MAX", default_value = "8:4M", value_parser = values::sizes)]
    message_size: (usize, usize),
    /// Messages in a window
    #[arg(short = 'W', long, value_name = "N", default_value = "8", value_parser = count::<1, { Plan::MAX_WINDOW }>)]
    window_size: usize,
    /// Check every byte of every message
    #[arg(short = 'c', long)]
    validation: bool,
    /// Measure one pair at a time
    #[arg(long)]
    pub(super) serial: bool,
    /// How much slower than is usual for its kind a pair may be [default: 50, or 200 if ranks share cores]
    #[arg(long, value_name = "PERCENT", value_parser = values::threshold)]
    pub(super) threshold: Option<f64>,
    /// Limits for every pair, one a line: "D D bw at 4 MiB at least 20 GB/s"
    #[arg(long, value_name = "FILE")]
    pub(super) expect: Option<PathBuf>,

    #[command(flatten)]
    path: PathOptions,
    /// Start this many ranks on this node [default: one for each GPU, or those of the launcher]
    #[arg(long, value_name = "N", value_parser = count::<2, { Plan::MAX_RANKS }>, help_heading = PLACE)]
    ranks: Option<usize>,
    #[command(flatten)]
    network: NetworkOptions,

    /// Write the record, which `ferry report` shows
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub(super) json: Option<PathBuf>,
    /// Write a line for each pair
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub(super) csv: Option<PathBuf>,
    /// Write the report, with its heat maps
    #[arg(long, value_name = "FILE", help_heading = OUTPUT)]
    pub(super) html: Option<PathBuf>,
}

impl Arguments {
    /// Those that were named.
    pub(super) fn buffers(&self) -> Option<Location> {
        self.buffers.first().copied()
    }

    /// That of the bandwidth, from the size of the latency.
    pub(super) fn plan(&self, buffers: Location) -> Result<Plan, String> {
        if self.buffers.iter().any(|&other| other != self.buffers[0]) {
            return Err("every rank of a matrix has the same buffers: D D or H H".into());
        } else if self.message_size.1 == 0 {
            return Err("a bandwidth needs a size above 0".into());
        }
        let (site, settings) = self.path.choose([buffers; 2], &self.network)?;
        let plan = Plan {
            benchmark: Benchmark::Bw,
            site,
            leader: 0,
            min_size: self.message_size.0,
            max_size: self.message_size.1,
            iterations: None,
            warmup: None,
            time_per_size: None,
            window: self.window_size,
            buffer_num: BufferNum::Single,
            validation: self.validation,
            validation_warmup: 1,
            touch: false,
            percentiles: Vec::new(),
            settings,
            timeout: self.path.timeout,
        };
        Plan { min_size: plan.max_size, ..plan.clone() }.check().map(|()| plan)
    }

    pub(super) fn company<'a>(&self, shells: &'a Shells) -> Result<Company<'a>, String> {
        let plan = self.plan(self.buffers().unwrap_or(Location::Device))?;
        let own = [
            ("the benchmark", Some("matrix".into())),
            ("the pair of buffers", self.buffers().map(|_| plan.site.pair())),
        ];
        let (terms, size) = (job::terms(&plan, &self.network, own), Headcount::Any(self.path.ranks(self.ranks)?));
        let mpi =
            plan.settings.is_mpi().then(|| Wish { library: self.network.mpi_library.clone(), site: Some(plan.site) });
        Ok(Company { shells, timeout: plan.timeout, terms, size, mpi })
    }
}
