//! Decides from the program name and the arguments which benchmark or tool to run.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Command, FromArgMatches, Subcommand};

use super::benchmarks::VERSION;
use super::tools::Tool;
use super::{benchmarks, tools};
use crate::cli::{BenchmarkJob, osu_name};

/// A parsed command line.
pub(crate) enum Invocation {
    Benchmark(Box<BenchmarkJob>),
    Tool(Tool),
}

/// Returns whether the command runs on several ranks, so that a launcher may have started one copy per rank.
pub(crate) fn has_ranks(program: Option<&str>, args: &[OsString]) -> bool {
    osu_name::get().is_some()
        || name(program, args)
            .is_some_and(|name| tools::MULTI_RANK_TOOLS.contains(&name) || benchmarks::from_name(name).is_some())
}

/// Parses the arguments that follow the program name. `program` is the fixed subcommand of a program such as
/// `ferry_bw`, and `None` for `ferry`.
pub(crate) fn parse(program: Option<&str>, mut args: Vec<OsString>) -> Result<Invocation, clap::Error> {
    if let Some(bin_name) = osu_name::get() {
        // A name such as `osu_bw_cuda` matches no benchmark, so the program that it links to decides.
        let Some(benchmark) =
            benchmarks::from_name(osu_name::benchmark(&bin_name)).or(program.and_then(benchmarks::from_name))
        else {
            let names = benchmarks::ALL.map(|benchmark| format!("osu_{benchmark}")).join(", ");
            let why = format!("ferrybench has no {bin_name}; of OSU's benchmarks it has {names}\n");
            return Err(clap::Error::raw(ErrorKind::InvalidSubcommand, why));
        };
        return Ok(Invocation::Benchmark(benchmarks::parse(benchmark, bin_name, args)?.into()));
    }
    let Some(benchmark) = name(program, &args).and_then(benchmarks::from_name) else {
        let mut ferry_command = ferry_command();
        let matches = ferry_command.try_get_matches_from_mut(tools::join_buffers(args))?;
        if !matches.subcommand_name().is_some_and(Tool::has_subcommand) {
            return Err(ferry_command.error(ErrorKind::InvalidSubcommand, "the subcommand has to come first"));
        }
        return Tool::from_arg_matches(&matches).map(Invocation::Tool);
    };
    let bin_name = if program.is_some() {
        format!("ferry_{benchmark}")
    } else {
        args.remove(0);
        format!("ferry {benchmark}")
    };
    Ok(Invocation::Benchmark(benchmarks::parse(benchmark, bin_name, args)?.into()))
}

/// Returns the clap definition of every installed program, for man pages and shell completions.
pub(crate) fn programs() -> Vec<Command> {
    let benchmarks = benchmarks::ALL.map(|benchmark| benchmarks::command(benchmark).name(format!("ferry_{benchmark}")));
    [ferry_command()].into_iter().chain(benchmarks).collect()
}

fn name<'a>(program: Option<&'a str>, args: &'a [OsString]) -> Option<&'a str> {
    program.or_else(|| args.first()?.to_str())
}

/// Returns the clap definition of `ferry` with all its subcommands.
fn ferry_command() -> Command {
    let command = Tool::augment_subcommands(Command::new("ferry").bin_name("ferry").no_binary_name(true));
    benchmarks::with_version_and_exit_codes(command.display_name("ferrybench").version(VERSION))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommands(benchmarks::ALL.map(benchmarks::command))
        .arg_required_else_help(true)
}

#[cfg(test)]
mod tests {
    #[test]
    fn clap_definitions_are_consistent() {
        crate::commands::dispatch::ferry_command().debug_assert();
    }
}
