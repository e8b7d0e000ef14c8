//! The commands: the tools, and each benchmark both as a subcommand of `ferry` and as a program.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches, Subcommand};
use ferrybench_results::{Benchmark, printed};

use crate::arguments::Arguments;
use crate::job::Job;
use crate::osu_syntax;
use crate::tools::{self, Tool};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const BENCHMARKS: [(Benchmark, &str); 5] = [
    (Benchmark::Latency, "One-way latency of a message and its reply, as osu_latency"),
    (Benchmark::Bw, "Bandwidth of a window of messages, as osu_bw"),
    (Benchmark::Bibw, "Bandwidth of a window each way at once, as osu_bibw"),
    (Benchmark::MbwMr, "Bandwidth and message rate of several pairs at once, as osu_mbw_mr"),
    (Benchmark::MultiLat, "Latency of several pairs at once, as osu_multi_lat"),
];
const EXIT_CODES: &str = "Exit codes: 0 all is well, 1 wrong data, a regression or another finding, 2 bad usage or input, \
                          3 this machine cannot run it, 4 the run broke.";

/// What a command line asks for.
pub(crate) enum Task {
    Benchmark(Box<Job>),
    Tool(Tool),
}

/// Whether a command line is one that a launcher starts once for each rank.
pub(crate) fn has_ranks(program: Option<&str>, words: &[OsString]) -> bool {
    let names = BENCHMARKS.map(|(benchmark, _)| benchmark.to_string());
    program.is_some()
        || words.first().is_some_and(|word| {
            ["suite", "verify", "matrix", "doctor", "limits", "tune"].iter().any(|name| word == name)
                || names.iter().any(|name| word == &**name)
        })
}

/// Reads the words after the program's name. A program that is one subcommand names it.
pub(crate) fn parse(program: Option<&str>, mut words: Vec<OsString>) -> Result<Task, clap::Error> {
    let name = program.or_else(|| words.first()?.to_str());
    let Some((benchmark, about)) = BENCHMARKS.into_iter().find(|(benchmark, _)| name == Some(&benchmark.to_string()))
    else {
        let mut ferry = ferry();
        let matches = ferry.try_get_matches_from_mut(tools::join_buffers(words))?;
        if !matches.subcommand_name().is_some_and(Tool::has_subcommand) {
            return Err(ferry.error(ErrorKind::InvalidSubcommand, "the subcommand has to come first"));
        }
        return Tool::from_arg_matches(&matches).map(Task::Tool);
    };
    let called = if program.is_some() {
        format!("ferry_{benchmark}")
    } else {
        words.remove(0);
        format!("ferry {benchmark}")
    };

    let mut command = subcommand(benchmark, about).bin_name(called).no_binary_name(true);
    let words = osu_syntax::translate(words).map_err(|why| command.error(ErrorKind::UnknownArgument, why))?;
    let arguments = Arguments::from_arg_matches(&command.try_get_matches_from_mut(words)?)?;
    let job = arguments.into_job(benchmark).map_err(|why| command.error(ErrorKind::ArgumentConflict, why))?;
    Ok(Task::Benchmark(job.into()))
}

/// What is wrong with a command line, in one line.
pub(crate) fn cause(error: &clap::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
}

fn ferry() -> Command {
    let command = Tool::augment_subcommands(Command::new("ferry").bin_name("ferry").no_binary_name(true));
    with_version(command.display_name("ferrybench").version(VERSION))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommands(BENCHMARKS.map(|(benchmark, about)| subcommand(benchmark, about)))
        .arg_required_else_help(true)
        .after_help(EXIT_CODES)
}

fn subcommand(benchmark: Benchmark, about: &'static str) -> Command {
    // As in OSU, -v prints the title line. clap prints a name, a space and a version.
    let title = printed::title(benchmark, VERSION);
    let (name, version) = title.split_once(' ').unwrap_or_default();
    let command = Command::new(benchmark.to_string()).display_name(name).version(version.to_owned());
    let command = Arguments::augment_args(with_version(command)).about(about).after_help(EXIT_CODES);
    Arguments::lacked_by(benchmark).fold(command, |command, name| command.mut_arg(name, |option| option.hide(true)))
}

fn with_version(command: Command) -> Command {
    let flag = Arg::new("version").short('v').long("version").action(ArgAction::Version).help("Print the version");
    command.disable_version_flag(true).arg(flag)
}

#[cfg(test)]
mod tests {
    use ferrybench_harness::{BufferNum, Location, Plan};

    use super::*;

    fn plan(line: &str) -> Plan {
        match parse(None, line.split(' ').map(Into::into).collect()) {
            Ok(Task::Benchmark(job)) => job.plan().clone(),
            other => panic!("{line}: {:?}", other.err()),
        }
    }

    #[test]
    fn the_definitions_are_consistent() {
        ferry().debug_assert();
    }

    #[test]
    fn short_long_and_shortened_flags_agree() {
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
            assert_eq!(plan.site.buffers, [Location::Device, Location::Host]);
        }
    }

    #[test]
    fn a_bare_z_leaves_the_buffers_alone() {
        for plan in ["latency -z D D", "latency --tail-lat D D", "latency -cz D D", "latency D D -z"].map(plan) {
            assert_eq!((plan.percentiles, plan.site.buffers), (vec![50.0, 90.0, 99.0], [Location::Device; 2]));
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
