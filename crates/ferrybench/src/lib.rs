//! The ferrybench programs: arguments in, a plan out, and printing. They measure nothing themselves.
//!
//! This library exists so that the programs can share it. It is not an interface.

mod arguments;
mod command;
mod doubts;
mod failure;
mod osu_syntax;
mod output;
mod sweep;
mod values;

use std::process::ExitCode;

/// Runs `ferry`, or one of its subcommands as a program of its own.
#[doc(hidden)]
pub fn main(subcommand: Option<&str>) -> ExitCode {
    match command::parse(subcommand, std::env::args_os().skip(1).collect()) {
        Ok(job) => sweep::run(&job).map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS),
        // Help and the version exit 0, and bad usage 2.
        Err(error) => error.exit(),
    }
}
