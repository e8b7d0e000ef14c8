//! The ferrybench programs: arguments in, a plan out, and printing. They measure nothing themselves.
//!
//! This library exists so that the programs can share it. It is not an interface.

mod arguments;
mod benchmarks;
mod command;
mod company;
mod doubts;
mod drafts;
mod errands;
mod failure;
mod fault;
mod fresh;
mod headcount;
mod interruption;
mod job;
mod journal;
mod logbook;
mod mpi;
mod network_options;
mod osu_name;
mod osu_syntax;
mod output;
mod path_options;
mod record_files;
mod refusal;
mod repeat;
mod rites;
mod shells;
mod starter;
mod stdout;
mod sweep;
mod tools;
mod values;

use std::process::ExitCode;

use command::Task;
use ferrybench_ranks::{has_inherited_seat, launcher_rank};

/// Runs `ferry`, or one of its subcommands as a program of its own.
#[doc(hidden)]
pub fn main(subcommand: Option<&str>) -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let has_ranks = command::has_ranks(subcommand, &words);
    output::survive_size_limit();
    // The processes that we start ourselves have nothing to save, and no reader to tell.
    if has_ranks && !fresh::is_this_run() && !has_inherited_seat() {
        interruption::expect(launcher_rank().is_none_or(|rank| rank == 0));
    }
    let code = match command::parse(subcommand, words.clone()) {
        Ok(Task::Benchmark(job)) if job.repeats > job.repeats_in_place() && !fresh::is_this_run() => repeat::run(&job),
        Ok(Task::Benchmark(job)) => sweep::run(&job),
        Ok(Task::Tool(tool)) => tool.run(command::programs),
        Err(error) if has_ranks => refusal::decline(&error),
        Err(error) => {
            if error.use_stderr() && words.first().is_some_and(|word| word == "compare") {
                tools::void_earlier_output(&words, &failure::usage_cause(&error));
            }
            // Help and the version exit 0, and bad usage 2.
            error.exit()
        }
    };
    interruption::heed();
    code.into()
}
