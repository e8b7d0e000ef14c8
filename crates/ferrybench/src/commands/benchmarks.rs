//! Defines and parses the command line of each benchmark, which runs as a subcommand of `ferry` or as its own program.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches};
use ferrybench_record::Benchmark;
use ferrybench_report::tables::osu_table;

use crate::cli::{BenchmarkArgs, BenchmarkJob, osu_syntax};

pub(crate) const VERSION: &str = env!("CARGO_PKG_VERSION");
pub(crate) const ALL: [Benchmark; 5] =
    [Benchmark::Latency, Benchmark::Bw, Benchmark::Bibw, Benchmark::MbwMr, Benchmark::MultiLat];
const EXIT_CODES: &str = "Exit codes: 0 success; 1 a check failed (corrupted data, a regression or an anomaly); \
                          2 bad usage or unreadable input; 3 not supported on this machine; \
                          4 the run aborted (a rank died, a timeout expired or a driver failed).";

/// Returns the benchmark with this subcommand name, such as `bw`.
pub(crate) fn from_name(name: &str) -> Option<Benchmark> {
    ALL.into_iter().find(|benchmark| name == benchmark.to_string())
}

/// Parses a benchmark's arguments. `bin_name` is the name that help and error messages show, such as `ferry bw`.
pub(crate) fn parse(benchmark: Benchmark, bin_name: String, args: Vec<OsString>) -> Result<BenchmarkJob, clap::Error> {
    let mut command = command(benchmark).bin_name(bin_name).no_binary_name(true);
    let args = osu_syntax::translate(args).map_err(|why| command.error(ErrorKind::UnknownArgument, why))?;
    let arguments = BenchmarkArgs::from_arg_matches(&command.try_get_matches_from_mut(args)?)?;
    arguments.into_job(benchmark).map_err(|why| command.error(ErrorKind::ArgumentConflict, why))
}

/// Returns the clap definition of a benchmark's command line.
pub(crate) fn command(benchmark: Benchmark) -> Command {
    // As in OSU, -v prints the title line. clap prints a name, a space and a version, so the title is split into those.
    let title = osu_table::title_line(benchmark, VERSION);
    let (name, version) = title.split_once(' ').unwrap_or_default();
    let command = Command::new(benchmark.to_string()).display_name(name).version(version.to_owned());
    let command = BenchmarkArgs::augment_args(with_version_and_exit_codes(command)).about(about(benchmark));
    BenchmarkArgs::inapplicable_options(benchmark)
        .fold(command, |command, name| command.mut_arg(name, |option| option.hide(true)))
}

/// Adds OSU's `-v` option and the list of exit codes to a command.
pub(crate) fn with_version_and_exit_codes(command: Command) -> Command {
    let flag = Arg::new("version").short('v').long("version").action(ArgAction::Version).help("Print the version");
    command.disable_version_flag(true).arg(flag).after_help(EXIT_CODES)
}

fn about(benchmark: Benchmark) -> &'static str {
    match benchmark {
        Benchmark::Latency => "Measure one-way latency with a ping-pong, the same test as osu_latency",
        Benchmark::Bw => "Measure unidirectional bandwidth, the same test as osu_bw",
        Benchmark::Bibw => "Measure bidirectional bandwidth, the same test as osu_bibw",
        Benchmark::MbwMr => "Measure bandwidth and message rate of several pairs at once, the same test as osu_mbw_mr",
        Benchmark::MultiLat => "Measure latency of several pairs at once, the same test as osu_multi_lat",
        Benchmark::Other(_) => "",
    }
}

#[cfg(test)]
mod tests {
    use ferrybench_harness::{BufferLocation, BufferNum, Plan};

    use super::*;

    fn plan(line: &str) -> Plan {
        let mut args = line.split(' ');
        let benchmark = args.next().and_then(from_name).unwrap();
        parse(benchmark, line.into(), args.map(Into::into).collect()).unwrap().plan().clone()
    }

    #[test]
    fn short_long_and_abbreviated_flags_give_the_same_plan() {
        let lines = [
            "bw -m 2:16 -i 7 -x 3 -W 5 -b multiple -c -u 2 -z95,99.9 -d cuda D H",
            "bw -m2:16 -i7 -x3 -W5 -bMULTIPLE -c -u2 -z 95,99.9 -dCUDA d h",
            "bw --message-size 2:16 --iterations 7 --warmup 3 --window-size 5 --buffer-num multiple --validation \
             --validation-warmup 2 --tail-lat=95,99.9 --accelerator cuda D H",
            "bw D H --mes=2:16 --iter 7 --warm 3 --win 5 --buf multiple --validation --validation-w 2 --tail 95,99.9",
            "bw -m 1 -i 1 -z -m 2:16 -i 7 -x 3 -W 5 -b multiple -c -u 2 -cz95,99.9 D H",
        ];
        for plan in lines.map(plan) {
            assert_eq!(plan.sizes().collect::<Vec<_>>(), [2, 4, 8, 16]);
            assert_eq!((plan.iterations, plan.warmup, plan.window), (Some(7), Some(3), 5));
            assert_eq!((plan.buffer_num, plan.validation, plan.validation_warmup), (BufferNum::Multiple, true, 2));
            assert_eq!(plan.percentiles, [95.0, 99.9]);
            assert_eq!(plan.placement.buffers, [BufferLocation::Device, BufferLocation::Host]);
        }
    }

    #[test]
    fn z_without_a_value_does_not_consume_the_buffer_arguments() {
        for plan in ["latency -z D D", "latency --tail-lat D D", "latency -cz D D", "latency D D -z"].map(plan) {
            assert_eq!(
                (plan.percentiles, plan.placement.buffers),
                (vec![50.0, 90.0, 99.0], [BufferLocation::Device; 2])
            );
        }
    }

    #[test]
    fn sizes_double_from_the_minimum() {
        let sizes = |range| plan(&format!("latency -m {range}")).sizes().collect::<Vec<_>>();
        assert_eq!(sizes("8"), [1, 2, 4, 8]);
        assert_eq!(sizes("0:4"), [0, 1, 2, 4]);
        assert_eq!(sizes("3:25"), [3, 6, 12, 24]);
        assert_eq!(plan("bw").sizes().count(), 23);
    }
}
