//! The command-line programs of ferrybench. They parse the arguments, start the ranks, call the harness to measure, and
//! print and save the results.
//!
//! This library exists only so that the programs can share their code. It has no stable API.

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

use command::Invocation;
use ferrybench_ranks::{is_child_rank, launcher_rank};

/// Runs the program and returns its exit code. `subcommand` is `None` for `ferry`, and `Some("bw")` for `ferry_bw`.
#[doc(hidden)]
pub fn main(subcommand: Option<&str>) -> ExitCode {
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let has_ranks = command::has_ranks(subcommand, &args);
    output::catch_sigxfsz();
    // The processes that ferrybench starts itself need no signal handling, because their parent saves and reports.
    if has_ranks && !fresh::is_child_run() && !is_child_rank() {
        interruption::install(launcher_rank().is_none_or(|rank| rank == 0));
    }
    let code = match command::parse(subcommand, args.clone()) {
        Ok(Invocation::Benchmark(job)) if job.repeats > job.repeats_per_launch() && !fresh::is_child_run() => {
            repeat::run(&job)
        }
        Ok(Invocation::Benchmark(job)) => sweep::run(&job),
        Ok(Invocation::Tool(tool)) => tool.run(command::programs),
        Err(error) if has_ranks => refusal::report(&error),
        Err(error) => {
            if error.use_stderr() && args.first().is_some_and(|word| word == "compare") {
                tools::invalidate_earlier_output(&args, &failure::usage_error_line(&error));
            }
            // clap exits with 0 for --help and --version, and with 2 for a usage error.
            error.exit()
        }
    };
    interruption::exit_if_signalled();
    code.into()
}
