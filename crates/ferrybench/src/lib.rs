//! The ferrybench programs: arguments in, a plan out, and printing. They measure nothing themselves.
//!
//! This library exists so that the programs can share it. It is not an interface.

mod arguments;
mod command;
mod doubts;
mod failure;
mod fresh;
mod osu_syntax;
mod output;
mod record_files;
mod repeat;
mod sweep;
mod tools;
mod values;

use std::process::ExitCode;

use command::Task;

/// Runs `ferry`, or one of its subcommands as a program of its own.
#[doc(hidden)]
pub fn main(subcommand: Option<&str>) -> ExitCode {
    let outcome = match command::parse(subcommand, std::env::args_os().skip(1).collect()) {
        Ok(Task::Benchmark(job)) if job.repeats > 1 && !fresh::is_this_run() => repeat::run(&job),
        Ok(Task::Benchmark(job)) => sweep::run(&job),
        Ok(Task::Tool(tool)) => tool.run(),
        // Help and the version exit 0, and bad usage 2.
        Err(error) => error.exit(),
    };
    outcome.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
