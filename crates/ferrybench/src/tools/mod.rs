//! The subcommands of `ferry` that are not one benchmark.

mod compare;
mod convert;
mod doctor;
mod explain;
mod generate;
mod inputs;
mod limits;
mod matrix;
mod progress;
mod report;
mod seats;
mod suite;
mod tune;
mod verify;

use std::ffi::OsString;

use ferrybench_results::buffers::is_place;

pub(crate) use self::compare::void_earlier_output;
use crate::failure::conclude;

/// Those that a launcher starts once for each rank.
pub(crate) const WITH_RANKS: [&str; 6] = ["suite", "verify", "matrix", "doctor", "limits", "tune"];

#[derive(clap::Subcommand)]
pub(crate) enum Tool {
    /// Run every benchmark, pair of buffers and transport that this machine can, and write a report
    Suite(Box<suite::Arguments>),
    /// Hunt for corruption over every transport and pair of buffers, and say what kind it is
    Verify(Box<verify::Arguments>),
    /// Measure every pair of GPUs on this node, or of ranks under a launcher, and name what is slow
    Matrix(Box<matrix::Arguments>),
    /// Measure this machine's floors: each mechanism bare, with no transport around it
    Limits(limits::Arguments),
    /// Find where the paths cross on this machine and the best chunk, and write a profile for --profile
    Tune(Box<tune::Arguments>),
    /// Say what works on this machine, or on every rank under a launcher, what does not, and why
    Doctor(Box<doctor::Arguments>),
    /// Say what is wrong with a curve, ours or OSU's, and what would tell its causes apart
    Explain(inputs::Files),
    /// Find regressions between two sets of results, ours or OSU's
    Compare(compare::Arguments),
    /// Plot results, as a page or as one chart
    Report(report::Arguments),
    /// Print any readable result as CSV
    Convert(inputs::Files),
    /// Write man pages, and completions for bash, zsh and fish
    Generate(generate::Arguments),
}

impl Tool {
    /// Returns the exit code. `programs` gives the definition of every command line.
    pub(crate) fn run(self, programs: fn() -> Vec<clap::Command>) -> u8 {
        match self {
            Self::Suite(mut arguments) => suite::run(&mut arguments),
            Self::Matrix(arguments) => matrix::run(&arguments),
            Self::Limits(arguments) => limits::run(&arguments),
            Self::Tune(arguments) => tune::run(&arguments),
            Self::Verify(arguments) => verify::run(&arguments),
            Self::Doctor(arguments) => doctor::run(&arguments),
            Self::Explain(arguments) => conclude(&explain::run(&arguments)),
            Self::Compare(arguments) => conclude(&compare::run(&arguments)),
            Self::Report(arguments) => conclude(&report::run(&arguments)),
            Self::Convert(arguments) => conclude(&convert::run(&arguments)),
            Self::Generate(arguments) => conclude(&generate::run(&arguments, programs())),
        }
    }
}

/// Makes one word of the pair in `--buffers D H`, which is how the benchmarks take it.
pub(crate) fn join_buffers(mut words: Vec<OsString>) -> Vec<OsString> {
    let is_option = |words: &[OsString]| {
        words[0] == "--buffers" && words[1..].iter().all(|word| word.to_str().is_some_and(is_place))
    };
    while let Some(at) = words.windows(3).position(is_option) {
        let receive = words.remove(at + 2);
        words[at + 1].extend([" ".as_ref(), receive.as_os_str()]);
    }
    words
}
