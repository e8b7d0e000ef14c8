//! Decides from the program name and the arguments which benchmark or tool to run.

use std::ffi::OsString;

use clap::error::ErrorKind;
use clap::{Command, FromArgMatches, Subcommand};

use crate::benchmarks::{self, VERSION};
use crate::job::Job;
use crate::osu_name;
use crate::tools::{self, Tool};

/// A parsed command line.
pub(crate) enum Task {
    Benchmark(Box<Job>),
    Tool(Tool),
}

/// Returns whether the command runs on several ranks, so that a launcher may have started one copy per rank.
pub(crate) fn has_ranks(program: Option<&str>, words: &[OsString]) -> bool {
    osu_name::get().is_some()
        || name(program, words)
            .is_some_and(|name| tools::WITH_RANKS.contains(&name) || benchmarks::named(name).is_some())
}

/// Parses the arguments that follow the program name. `program` is the fixed subcommand of a program such as
/// `ferry_bw`, and `None` for `ferry`.
pub(crate) fn parse(program: Option<&str>, mut words: Vec<OsString>) -> Result<Task, clap::Error> {
    if let Some(called) = osu_name::get() {
        // A name such as `osu_bw_cuda` matches no benchmark, so the program that it links to decides.
        let Some(benchmark) = benchmarks::named(osu_name::benchmark(&called)).or(program.and_then(benchmarks::named))
        else {
            let names = benchmarks::ALL.map(|benchmark| format!("osu_{benchmark}")).join(", ");
            let why = format!("ferrybench has no {called}; of OSU's benchmarks it has {names}\n");
            return Err(clap::Error::raw(ErrorKind::InvalidSubcommand, why));
        };
        return Ok(Task::Benchmark(benchmarks::parse(benchmark, called, words)?.into()));
    }
    let Some(benchmark) = name(program, &words).and_then(benchmarks::named) else {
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
    Ok(Task::Benchmark(benchmarks::parse(benchmark, called, words)?.into()))
}

/// Returns the clap definition of every installed program, for man pages and shell completions.
pub(crate) fn programs() -> Vec<Command> {
    let benchmarks = benchmarks::ALL.map(|benchmark| benchmarks::command(benchmark).name(format!("ferry_{benchmark}")));
    [ferry()].into_iter().chain(benchmarks).collect()
}

fn name<'a>(program: Option<&'a str>, words: &'a [OsString]) -> Option<&'a str> {
    program.or_else(|| words.first()?.to_str())
}

/// Returns the clap definition of `ferry` with all its subcommands.
fn ferry() -> Command {
    let command = Tool::augment_subcommands(Command::new("ferry").bin_name("ferry").no_binary_name(true));
    benchmarks::as_a_program(command.display_name("ferrybench").version(VERSION))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .subcommands(benchmarks::ALL.map(benchmarks::command))
        .arg_required_else_help(true)
}

#[cfg(test)]
mod tests {
    #[test]
    fn clap_definitions_are_consistent() {
        super::ferry().debug_assert();
    }
}
