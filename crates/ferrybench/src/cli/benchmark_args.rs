//! The command-line options of the benchmarks, and their conversion into a [`BenchmarkJob`].
//!
//! A [`WorkloadInfo`] is the definition of one benchmark, with its defaults and the options that it accepts. A [`Plan`]
//! holds the settings of one sweep over the message sizes.

use std::path::PathBuf;
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{ArgMatches, Args, Command};
use ferrybench_bindings::mpi::Datatype;
use ferrybench_harness::{
    BufferLocation, BufferNum, Family, PlacementSpec, Plan, Processor, RankCount, Requirement, Sizes, WorkloadInfo,
    WorkloadOption,
};
use ferrybench_transport::{MPI, TransportSettings};
use itertools::Itertools;
use strum::VariantArray;

use super::collective_args::CollectiveArgs;
use super::job::{BenchmarkJob, VARIED_WINDOWS};
use super::manual_launch::ManualLaunchArgs;
use super::network_args::NetworkArgs;
use super::rank_rule::RankRule;
use super::transport_args::{PLACEMENT_HEADING, TransportArgs};
use super::values::{DEFAULT_WINDOW, MAX_ITERATIONS, MAX_REPEATS, count, named};
use super::{osu_name, values};

const OSU: &str = "OSU-compatible options";
const MEASUREMENT_HEADING: &str = "Measurement";
pub(crate) const OUTPUT_HEADING: &str = "Output";

/// The options outside OSU's, the measurement and the output that have an effect on a benchmark that runs only over MPI.
const APPLIES_TO_MPI: [&str; 6] = ["timeout", "host_memory", "mpi_library", "gpus", "cpus", "require"];

/// The value of SRC or DST. `None` stands for OSU's plain `M`, which is run as `MH` with a warning.
type BufferArg = Option<BufferLocation>;

/// The options of all benchmarks. Those that do not apply to a benchmark are hidden from its help and rejected.
#[derive(Args)]
#[command(allow_negative_numbers = true, args_override_self = true)]
pub(crate) struct BenchmarkArgs {
    /// Buffer location of rank 0, or of the lower half of the ranks: H (host), D (device), MD (managed, used by the
    /// GPU) or MH (managed, used by the CPU) [default: H]
    #[arg(value_name = "SRC", value_parser = values::any_location, requires = "destination")]
    source: Option<BufferArg>,
    /// Buffer location of rank 1, or of the upper half of the ranks [default: H]
    #[arg(value_name = "DST", value_parser = values::any_location)]
    destination: Option<BufferArg>,

    /// Message sizes in bytes, doubling from MIN to MAX; the suffixes K, M and G are powers of 1024
    #[arg(short, long, value_name = "[MIN:]MAX", default_value = "1:4M", value_parser = values::sizes, help_heading = OSU)]
    message_size: (usize, usize),
    // The help of `iterations`, `warmup` and `ranks` depends on the benchmark, and is set in `add_to`.
    #[arg(short, long, value_name = "N", value_parser = count::<1, MAX_ITERATIONS>, help_heading = OSU)]
    iterations: Option<usize>,
    #[arg(short = 'x', long, value_name = "N", value_parser = count::<0, MAX_ITERATIONS>, help_heading = OSU)]
    warmup: Option<usize>,
    /// Number of messages sent back to back in each iteration [default: 64]
    #[arg(short = 'W', long, value_name = "N", value_parser = count::<1, { Plan::MAX_WINDOW }>, help_heading = OSU)]
    window_size: Option<usize>,
    /// Use one buffer for all messages of a window (single), or one for each message (multiple)
    #[arg(short, long, value_name = "KIND", default_value = "single", ignore_case = true)]
    #[arg(value_parser = named::<BufferNum>(), help_heading = OSU)]
    buffer_num: BufferNum,
    /// Validate every byte of every message, and print a Validation column
    #[arg(short = 'c', long, help_heading = OSU)]
    validation: bool,
    /// With -c, the number of untimed exchanges before each iteration
    #[arg(short = 'u', long, value_name = "N", default_value = "5", value_parser = count::<0, 10>, help_heading = OSU)]
    validation_warmup: usize,
    /// Print percentile columns, as in -z or -z95,99.9 [default: 50,90,99]
    #[arg(short = 'z', long, value_name = "P,...", num_args = 0..=1, require_equals = true, value_delimiter = ',')]
    #[arg(default_missing_value = "50,90,99", action = clap::ArgAction::Set)]
    #[arg(value_parser = values::percentile, help_heading = OSU)]
    tail_lat: Vec<f64>,
    /// Accepted for compatibility with OSU; only SRC and DST decide where the buffers are
    #[arg(short = 'd', long, value_name = "cuda|managed", value_parser = values::accelerator, help_heading = OSU)]
    accelerator: Option<BufferLocation>,
    /// MPI datatype of the messages: mpi_char, mpi_int, mpi_float or all; each type gets its own table
    #[arg(short = 'T', long = "type", value_name = "TYPE", value_parser = values::datatypes, help_heading = OSU)]
    datatypes: Vec<Vec<Datatype>>,
    /// Print the message rate (1) or omit it (0) [default: 1]
    #[arg(short = 'R', long, value_name = "0|1", value_parser = count::<0, 1>, help_heading = OSU)]
    print_rate: Option<usize>,
    /// Repeat the benchmark with window sizes 1, 2, 4, ... 128
    #[arg(short = 'V', long, conflicts_with = "window_size", help_heading = OSU)]
    vary_window: bool,
    /// Accepted for compatibility with OSU; it has no effect, because all ranks are always paired
    #[arg(short = 'p', long, value_name = "N", value_parser = count::<1, { usize::MAX }>, help_heading = OSU)]
    num_pairs: Option<usize>,
    #[command(flatten, next_help_heading = OSU)]
    collective: CollectiveArgs,

    /// Run the benchmark N times, each time in new processes (with --transport mpi, in the same processes)
    #[arg(long, value_name = "N", default_value = "1", value_parser = count::<1, MAX_REPEATS>, help_heading = MEASUREMENT_HEADING)]
    repeat: usize,
    /// Reduce the iteration count so that each size takes at most about this long
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds, help_heading = MEASUREMENT_HEADING)]
    time_per_size: Option<Duration>,
    /// Make the sender write and the receiver read every message, inside the timed region
    #[arg(long, help_heading = MEASUREMENT_HEADING)]
    touch: bool,
    /// What starts the transfers: the CPU, or a kernel that writes into the peer's buffer (D D within a node)
    #[arg(long, value_name = "WHO", default_value = "cpu", ignore_case = true)]
    #[arg(value_parser = named::<Processor>(), help_heading = MEASUREMENT_HEADING)]
    initiator: Processor,

    #[command(flatten)]
    transport_args: TransportArgs,
    #[arg(long, value_name = "N", value_parser = count::<2, { Plan::MAX_RANKS }>, help_heading = PLACEMENT_HEADING)]
    ranks: Option<usize>,
    /// Exit with code 3 unless the ranks of each pair are placed like this
    #[arg(long, value_name = "WHAT,...", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = named::<Requirement>(), help_heading = PLACEMENT_HEADING)]
    require: Vec<Requirement>,

    #[command(flatten)]
    network: NetworkArgs,
    #[command(flatten)]
    manual_launch: ManualLaunchArgs,

    /// Write the full record of the run to FILE as JSON
    #[arg(long, value_name = "FILE", help_heading = OUTPUT_HEADING)]
    json: Option<PathBuf>,
    /// Write the result rows to FILE as CSV
    #[arg(long, value_name = "FILE", help_heading = OUTPUT_HEADING)]
    csv: Option<PathBuf>,
}

impl BenchmarkArgs {
    /// Adds the options to the command of a benchmark, with that benchmark's defaults in their help.
    pub(crate) fn add_to(command: Command, workload: &WorkloadInfo) -> Command {
        let [small, large] = workload.default_counts;
        let counts_help = |kind, small, large| {
            let above = if large == small { String::new() } else { format!("; above 8 KiB, {large}") };
            format!("{kind} iterations per size [default: {small}{above}]")
        };
        let parity = if workload.ranks == RankCount::Even { ", which must be even" } else { "" };
        let ranks_help = format!("Number of ranks to start on this node{parity} [default: 2, or the launcher's count]");
        let (needs_mpi, is_collective) = (workload.family != Family::Pt2pt, workload.family.is_collective());
        let hidden: Vec<&str> = inapplicable_options(workload).map(Into::into).collect();
        Self::augment_args(command).mut_args(|option| match option.get_id().as_str() {
            "iterations" => option.help(counts_help("Timed", small.timed, large.timed)),
            "warmup" => option.help(counts_help("Warm-up", small.warmup, large.warmup)),
            "ranks" => option.help(&ranks_help).hide(workload.ranks == RankCount::Two || needs_mpi),
            "message_size" => match workload.sizes {
                Sizes::UpTo(max) => option
                    .default_value(format!("1:{}M", max >> 20))
                    .value_parser(move |text: &str| values::sizes_up_to(max, text)),
                _ => option
                    .help("Accepted for compatibility with OSU; this benchmark has one row")
                    .hide_default_value(true),
            },
            "accelerator" if is_collective => option.help("Put the buffers in device (cuda) or managed memory"),
            "source" | "destination" if is_collective => option.hide(true),
            "transport" if needs_mpi => {
                option.help("Library that is measured [default: mpi]").hide_possible_values(true)
            }
            id if needs_mpi
                && !option.is_positional()
                && !APPLIES_TO_MPI.contains(&id)
                && is_for_transports(&option) =>
            {
                option.hide(true)
            }
            id if hidden.contains(&id) => option.hide(true),
            _ => option,
        })
    }

    /// Fails with a usage message if an option was given that the benchmark does not implement.
    pub(crate) fn reject_inapplicable_options(workload: &WorkloadInfo, matches: &ArgMatches) -> Result<(), String> {
        let is_given = |option: &WorkloadOption| matches.value_source(option.into()) == Some(ValueSource::CommandLine);
        let Some(option) = inapplicable_options(workload).find(is_given) else { return Ok(()) };
        let only_mbw_mr = |option| format!("OSU's {option} is not supported here: it applies only to mbw_mr");
        let benchmark = workload.benchmark().single_pair_benchmark();
        Err(match option {
            WorkloadOption::PrintRate => only_mbw_mr("-R (--print-rate)"),
            WorkloadOption::NumPairs => only_mbw_mr("-p (--num-pairs)"),
            WorkloadOption::VaryWindow => only_mbw_mr("-V (--vary-window)") + "; -v prints the version",
            WorkloadOption::WindowSize => format!("-W (--window-size) does not apply to {benchmark}"),
            WorkloadOption::Full => "OSU's -f (--full) is not supported here: it applies only to collectives".into(),
            WorkloadOption::MemLimit => {
                "OSU's -M (--mem-limit) is not supported here: it applies only to collectives".into()
            }
            WorkloadOption::NumTestCalls => {
                "OSU's -t (--num-test-calls) is not supported here: it applies only to nonblocking collectives".into()
            }
            other => format!("--{} does not apply to {}", <&str>::from(other).replace('_', "-"), workload.name),
        })
    }

    /// Checks the options against each other and builds the job. The error is a usage message.
    pub(crate) fn into_job(self, workload: &WorkloadInfo) -> Result<BenchmarkJob, String> {
        let rank_rule = self.rank_rule(workload)?;
        let buffer_args = [self.source, self.destination];
        let (buffers, mut warnings) = (self.buffers(workload)?, Vec::new());
        let (placement, settings) = if workload.family == Family::Pt2pt {
            self.transport_args.resolve(buffers, &self.network)?
        } else {
            if values::transport_from_env()?.is_some_and(|name| name != MPI) {
                warnings.push("FERRY_TRANSPORT has no effect: this benchmark always measures your MPI library");
            }
            self.transport_args.resolve_for_mpi(workload.name, buffers, &self.network)?
        };
        if settings.is_mpi() && self.manual_launch.role().is_some() {
            let why = "transport mpi needs a launcher, so it cannot be used with --listen or --connect";
            return Err(format!("{why}{}", osu_name::mpi_hint()));
        }
        if self.accelerator.is_some() && self.source.is_none() && !workload.family.is_collective() {
            warnings.push("-d cuda does not select the buffers, so this run uses H H; add D D for device buffers");
        }
        if buffer_args.contains(&Some(None)) {
            warnings.push("M means MH, as in OSU: managed memory that the CPU accesses; use MD for access by the GPU");
        }
        if self.num_pairs.is_some() {
            warnings.push(
                "-p has no effect, as in OSU: all ranks are paired; set their number with --ranks or the launcher",
            );
        }
        if self.network.mpi_library.is_some() && !settings.is_mpi() {
            warnings.push("--mpi-library has no effect without --transport mpi");
        }
        let placement = PlacementSpec { require: self.require.clone(), ..placement };
        let has_window = workload.options.contains(&WorkloadOption::WindowSize);
        let base = Plan {
            iterations: self.iterations.map(|count| count as u64),
            warmup: self.warmup.map(|count| count as u64),
            time_per_size: self.time_per_size,
            window: if has_window { self.window_size.unwrap_or(DEFAULT_WINDOW) } else { 1 },
            buffer_num: self.buffer_num,
            validation: self.validation,
            validation_warmup: if self.initiator == Processor::Cpu { self.validation_warmup } else { 0 },
            touch: self.touch,
            initiated_by: self.initiator,
            percentiles: self.tail_lat.clone(),
            collective: self.collective.resolve(buffers[0])?,
            ..Plan::new(workload.benchmark(), placement, settings, self.transport_args.timeout)
        };
        Ok(BenchmarkJob {
            plans: self.plans(&base, workload.sizes)?,
            rank_rule,
            varies_window: self.vary_window,
            prints_all_columns: if workload.family.is_collective() {
                self.collective.full
            } else {
                self.print_rate != Some(0)
            },
            repeats: self.repeat as u32,
            network: self.network,
            manual_launch: self.manual_launch,
            json: self.json,
            csv: self.csv,
            warnings,
        })
    }

    /// Returns the buffer locations of the lower and the upper half of the ranks. As in OSU, `-d` selects those of a
    /// collective, and SRC and DST those of any other benchmark.
    fn buffers(&self, workload: &WorkloadInfo) -> Result<[BufferLocation; 2], String> {
        let is_collective = workload.family.is_collective();
        let default = self.accelerator.filter(|_| is_collective).unwrap_or(BufferLocation::Host);
        let buffers = [self.source, self.destination]
            .map(|place| place.map_or(default, |place| place.unwrap_or(BufferLocation::ManagedOnHost)));
        let contradicts = self.accelerator.is_some_and(|location| location != buffers[0]);
        if is_collective && (buffers[0] != buffers[1] || contradicts || buffers[0] == BufferLocation::ManagedOnHost) {
            return Err(format!(
                "all buffers of {} are of one kind: host by default, -d cuda, or -d managed",
                workload.name
            ));
        }
        Ok(buffers)
    }

    /// Returns the rule for the number of ranks. Fails if the options request a number that the benchmark cannot use.
    fn rank_rule(&self, workload: &WorkloadInfo) -> Result<RankRule, String> {
        let count = workload.ranks;
        if count == RankCount::Two && self.ranks.is_some() {
            return Err(format!(
                "{} needs exactly 2 ranks; --ranks is for mbw_mr, multi_lat and matrix",
                workload.name
            ));
        }
        match self.transport_args.rank_count(if count == RankCount::Two { Some(2) } else { self.ranks })? {
            Some(ranks) if count == RankCount::Even && ranks % 2 == 1 => {
                Err(format!("ranks run in pairs, and {ranks} is odd"))
            }
            requested => Ok(RankRule { count, requested }),
        }
    }

    /// Returns a copy of `base` for each combination of datatype and window size. A datatype is left out if no message
    /// size is a multiple of its element size.
    fn plans(&self, base: &Plan, sizes: Sizes) -> Result<Vec<Plan>, String> {
        let mut datatypes = self.datatypes.iter().flatten().copied().map(Some).unique().collect_vec();
        if sizes == Sizes::None {
            datatypes = vec![None];
        } else if datatypes.is_empty() {
            datatypes.push(base.settings.is_mpi().then_some(Datatype::Char));
        }
        let traffic = base.benchmark.into();
        let windows = if self.vary_window { &VARIED_WINDOWS[..] } else { &[base.window] };
        let plans = datatypes.into_iter().cartesian_product(windows).map(|(datatype, &window)| {
            let (min_size, max_size) = match sizes {
                Sizes::UpTo(_) => self.message_size,
                Sizes::OneElement | Sizes::None => [datatype.map_or(0, Datatype::bytes); 2].into(),
            };
            let settings = TransportSettings { datatype, traffic, ..base.settings.clone() };
            Plan { min_size, max_size, window, settings, ..base.clone() }
        });
        let plans = plans.filter(|plan| plan.sizes().next().is_some()).collect_vec();
        plans.iter().try_for_each(Plan::check)?;
        if plans.is_empty() {
            return Err("no size in the range of -m is a multiple of the size of the -T datatype".into());
        }
        Ok(plans)
    }
}

/// Returns whether an option configures a transport or the launch of the ranks.
fn is_for_transports(option: &clap::Arg) -> bool {
    option.get_help_heading().is_some_and(|heading| ![OSU, MEASUREMENT_HEADING, OUTPUT_HEADING].contains(&heading))
}

fn inapplicable_options(workload: &WorkloadInfo) -> impl Iterator<Item = WorkloadOption> {
    WorkloadOption::VARIANTS.iter().copied().filter(|option| !workload.options.contains(option))
}
