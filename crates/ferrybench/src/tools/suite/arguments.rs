//! The options of `ferry suite`, and the command line that they give each case.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use ferrybench_harness::suite::Case;
use ferrybench_harness::{BufferNum, HostMemory, Location, Requirement};
use ferrybench_ranks::launcher_has_mpi;
use ferrybench_results::Benchmark;
use ferrybench_transport::{Fault, MPI};
use itertools::Itertools;

use crate::company::Company;
use crate::headcount::Headcount;
use crate::mpi::Wish;
use crate::network_options::NetworkOptions;
use crate::shells::Shells;
use crate::tools::limits::Scope;
use crate::tools::seats::Seats;
use crate::values::{self, DEFAULT_TIMEOUT, MAX_ITERATIONS, MAX_REPEATS, count, named};
use crate::{fault, fresh};

/// With this, a suite that repeats its `auto` cases ends within about 90 s on a node with one GPU.
const TIME_PER_SIZE: Duration = Duration::from_millis(25);
const FILTERS: &str = "Filters";
const EACH: &str = "For each run, as in the benchmarks";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Arguments {
    /// The folder for results.json, results.csv and report.html
    #[arg(short, long, value_name = "DIR", required_unless_present = "connect")]
    pub(super) out: Option<PathBuf>,
    /// Run every case this many times, in turns [default: 3 for the transport auto, and 1 for the others]
    #[arg(long, value_name = "N", value_parser = count::<1, MAX_REPEATS>)]
    pub(super) repeat: Option<usize>,
    /// Limits to meet, one a line: "D D bw at 4 MiB at least 20 GB/s, over ipc"
    #[arg(long, value_name = "FILE")]
    pub(super) expect: Option<PathBuf>,
    /// Exit 3 before the first run unless the two ranks are placed so
    #[arg(long, value_name = "WHAT,...", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = named::<Requirement>())]
    pub(super) require: Vec<Requirement>,

    /// Only these benchmarks
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = benchmark(), help_heading = FILTERS)]
    benchmark: Vec<Benchmark>,
    /// Only these pairs of buffers, as in DD,DH
    #[arg(long, value_name = "PAIR,...", value_parser = values::plain_pairs, help_heading = FILTERS)]
    buffers: Vec<Vec<[Location; 2]>>,
    /// Only these transports [default: FERRY_TRANSPORT, or else all; mpi only under its launcher]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = values::transport(), help_heading = FILTERS)]
    transport: Vec<String>,

    /// Sizes double from MIN to MAX bytes
    #[arg(short, long, value_name = "[MIN:]MAX", default_value = "1:4M", value_parser = values::sizes, help_heading = EACH)]
    message_size: (usize, usize),
    /// Timed iterations at every size
    #[arg(short, long, value_name = "N", value_parser = count::<1, MAX_ITERATIONS>, help_heading = EACH)]
    iterations: Option<usize>,
    /// Untimed iterations before them
    #[arg(short = 'x', long, value_name = "N", value_parser = count::<0, MAX_ITERATIONS>, help_heading = EACH)]
    warmup: Option<usize>,
    /// Run fewer iterations where a size would take longer [default: 0.025, without -i]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = EACH)]
    time_per_size: Option<Duration>,
    /// Check every byte of every message
    #[arg(short = 'c', long, help_heading = EACH)]
    validation: bool,
    /// Have the sender write and the receiver read every message, inside the timer
    #[arg(long, help_heading = EACH)]
    pub(super) touch: bool,
    /// The kind of H buffers [default: pinned, but for mpi pageable, as in OSU]
    #[arg(long, value_name = "KIND", ignore_case = true, value_parser = named::<HostMemory>(), help_heading = EACH)]
    host_memory: Option<HostMemory>,
    #[command(flatten, next_help_heading = EACH)]
    seats: Seats,
    /// Give a run up after this long without progress
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = EACH)]
    timeout: Option<Duration>,
    /// Plant a fault, to test the checks
    #[arg(long, value_name = "FAULT", value_parser = fault::parse, help_heading = EACH)]
    inject: Option<Fault>,

    #[command(flatten)]
    network: NetworkOptions,
    #[command(flatten)]
    shells: Shells,
}

impl Arguments {
    pub(super) fn heed_environment(&mut self) -> Result<(), String> {
        self.transport.extend(self.transport.is_empty().then(values::transport_variable).transpose()?.flatten());
        Ok(())
    }

    pub(super) fn cases(&self) -> Vec<Case> {
        fn lets<T: PartialEq>(filter: &[T], item: T) -> bool {
            filter.is_empty() || filter.contains(&item)
        }
        let buffers = self.buffers.concat();
        let has_mpi = self.has_mpi();
        let wanted = |case: &Case| {
            lets(&self.benchmark, case.benchmark)
                && lets(&buffers, case.buffers)
                && lets(&self.transport, case.transport.into())
                && (has_mpi || case.transport != MPI)
                && (!case.is_pageable || (has_mpi && self.host_memory.is_none()))
        };
        Case::all().filter(wanted).collect()
    }

    fn has_mpi(&self) -> bool {
        match self.transport.is_empty() {
            true => self.shells.shell().is_none() && (launcher_has_mpi() || self.network.mpi_library.is_some()),
            false => self.transport.iter().any(|name| name == MPI),
        }
    }

    pub(super) fn company(&self) -> Company<'_> {
        let filter = |names: Vec<String>| (!names.is_empty()).then(|| names.into_iter().sorted().dedup().join(","));
        let filters = [
            ("the benchmark", Some("suite".into())),
            ("--benchmark", filter(self.benchmark.iter().map(ToString::to_string).collect())),
            ("--buffers", filter(self.buffers.iter().flatten().map(|pair| pair.iter().join(" ")).collect())),
            ("--transport", filter(self.transport.clone())),
            ("--require", filter(self.require.iter().map(ToString::to_string).collect())),
            ("validation", Some(self.validation.to_string())),
            ("touch", Some(self.touch.to_string())),
            self.network.profile_term(),
        ];
        let terms = filters.into_iter().chain(self.options()).map(|(name, value)| (name.into(), value)).collect();
        // A GPU that this process held might be one that the runs of other transports cannot have.
        let wish = Wish { library: self.network.mpi_library.clone(), site: None };
        let mpi = (self.has_mpi() && self.shells.shell().is_none()).then_some(wish);
        Company {
            shells: &self.shells,
            timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT),
            terms,
            size: Headcount::Pair,
            mpi,
        }
    }

    /// What follows `ferry` to run a case.
    pub(super) fn words(&self, case: &Case) -> Vec<OsString> {
        let extras = [
            case.is_pageable.then(|| format!("--host-memory={}", HostMemory::Pageable)),
            self.validation.then(|| "-c".into()),
            self.touch.then(|| "--touch".into()),
        ];
        let first = [case.benchmark.to_string(), format!("--transport={}", case.transport)].map(OsString::from);
        let last = extras.into_iter().flatten().chain(case.buffers.map(|place| place.to_string())).map(OsString::from);
        let words = first.into_iter().chain(fresh::words(self.options())).chain(last);
        words.chain(self.network.own_words(case.transport == MPI)).collect()
    }

    /// What follows `ferry` to send one message under `--require`, which is refused if the ranks are placed otherwise.
    pub(super) fn placement_check(&self) -> Vec<OsString> {
        let place = if self.require.contains(&Requirement::DistinctGpus) { Location::Device } else { Location::Host };
        let own = ["latency", "--transport=auto", "--message-size=1:1", "--iterations=1", "--warmup=0"];
        let options = [("require", Some(self.require.iter().join(","))), ("timeout", self.timeout.map(seconds))];
        let options = options.into_iter().chain(self.seats.options()).chain(self.network.shared());
        let words = own.map(OsString::from).into_iter().chain(fresh::words(options));
        words.chain([place; 2].map(|place| place.to_string().into())).chain(self.network.own_words(false)).collect()
    }

    /// That of the floors.
    pub(super) fn scope(&self) -> Scope {
        let Self { message_size, seats, timeout, .. } = *self;
        // The runs of `-c` have a buffer for each message of a window, and all others have one.
        let buffer_num = Some(if self.validation { BufferNum::Multiple } else { BufferNum::Single });
        Scope { message_size, buffer_num, seats, timeout: timeout.unwrap_or(DEFAULT_TIMEOUT) }
    }

    /// Those that every run is given, by name.
    fn options(&self) -> impl Iterator<Item = (&'static str, Option<String>)> {
        let options = [
            ("message-size", Some(format!("{}:{}", self.message_size.0, self.message_size.1))),
            ("iterations", self.iterations.map(|count| count.to_string())),
            ("warmup", self.warmup.map(|count| count.to_string())),
            ("time-per-size", self.time_per_size.or(self.iterations.is_none().then_some(TIME_PER_SIZE)).map(seconds)),
            ("host-memory", self.host_memory.map(|kind| kind.to_string())),
            ("timeout", self.timeout.map(seconds)),
            ("inject", self.inject.map(|fault| fault.to_string())),
        ];
        options.into_iter().chain(self.seats.options()).chain(self.network.shared())
    }
}

fn seconds(time: Duration) -> String {
    time.as_secs_f64().to_string()
}

fn benchmark() -> impl TypedValueParser<Value = Benchmark> {
    let names = Benchmark::OF_ONE_PAIR.map(|benchmark| benchmark.to_string());
    PossibleValuesParser::new(names).try_map(|name| name.to_lowercase().parse::<Benchmark>())
}
