//! The tools: all subcommands of `ferry` other than the individual benchmarks.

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

/// The tools that run on several ranks, so that a launcher may start one copy per rank.
pub(crate) const WITH_RANKS: [&str; 6] = ["suite", "verify", "matrix", "doctor", "limits", "tune"];

#[derive(clap::Subcommand)]
pub(crate) enum Tool {
    /// Run latency, bw and bibw over every buffer pair and transport that this machine supports, and write a report
    Suite(Box<suite::Arguments>),
    /// Stress test every transport and buffer pair for data corruption, and classify what is found
    Verify(Box<verify::Arguments>),
    /// Measure every pair of GPUs on this node, or of ranks under a launcher, and report slow links and ranks
    Matrix(Box<matrix::Arguments>),
    /// Measure this machine's raw copy latency and bandwidth, without the overhead of a transport
    Limits(limits::Arguments),
    /// Find the best protocol thresholds and chunk size for this machine, and write them to a profile
    Tune(Box<tune::Arguments>),
    /// Check which devices and transports work on this machine, or on every rank of a job, and explain failures
    Doctor(Box<doctor::Arguments>),
    /// Find anomalies in ferrybench or OSU results, list likely causes, and suggest runs that tell them apart
    Explain(inputs::Files),
    /// Check ferrybench or OSU results for regressions against a baseline, or against pass criteria
    Compare(compare::Arguments),
    /// Plot results as an HTML report or as a single chart
    Report(report::Arguments),
    /// Convert ferrybench or OSU results to CSV on standard output
    Convert(inputs::Files),
    /// Write man pages and shell completions for bash, zsh and fish
    Generate(generate::Arguments),
}

impl Tool {
    /// Runs the tool and returns the exit code. `programs` returns the clap definitions that `ferry generate` needs.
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

/// Joins the two values of `--buffers D H` into one argument, so that a pair can be written as in the benchmarks.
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
