//! The tools: all subcommands of `ferry` other than the individual benchmarks.

mod archive;
mod baseline;
mod benchmark_names;
mod compare;
mod conformance;
mod convert;
mod doctor;
mod explain;
mod fleet;
mod generate;
mod inputs;
mod limits;
mod links;
mod matrix;
mod placement_args;
mod progress;
mod report;
mod suite;
mod trend;
mod tune;
mod verify;

use std::ffi::OsString;

use ferrybench_record::buffer_pair::is_buffer_kind;

pub(crate) use self::compare::invalidate_earlier_output;
use super::examples;
use crate::shutdown::failure::report_outcome;

/// The tools that run on several ranks, so that a launcher may start one copy per rank.
pub(crate) const MULTI_RANK_TOOLS: [&str; 7] = ["suite", "verify", "matrix", "doctor", "conformance", "limits", "tune"];

#[derive(clap::Subcommand)]
pub(crate) enum Tool {
    /// Run latency, bw and bibw over every buffer pair and transport that this machine supports, and write a report
    #[command(after_help = examples::SUITE)]
    Suite(Box<suite::SuiteArgs>),
    /// Stress test every transport and buffer pair, or your MPI's collectives, and classify any data corruption
    #[command(after_help = examples::VERIFY)]
    Verify(Box<verify::VerifyArgs>),
    /// Measure every pair of GPUs on this node, or of ranks under a launcher, and report slow links and ranks
    #[command(after_help = examples::MATRIX)]
    Matrix(Box<matrix::MatrixArgs>),
    /// Measure this machine's raw copy latency and bandwidth, without the overhead of a transport
    #[command(after_help = examples::LIMITS)]
    Limits(limits::LimitsArgs),
    /// Find the best protocol thresholds and chunk size for this machine, and write them to a profile
    #[command(after_help = examples::TUNE)]
    Tune(Box<tune::TuneArgs>),
    /// Check which devices and transports work on this machine, or on every rank of a job, and explain failures
    #[command(after_help = examples::DOCTOR)]
    Doctor(Box<doctor::DoctorArgs>),
    /// Run the transport conformance tests on this machine's devices, and save the results
    #[command(after_help = examples::CONFORMANCE)]
    Conformance(Box<conformance::ConformanceArgs>),
    /// Find anomalies in ferrybench or OSU results, list likely causes, and suggest runs that tell them apart
    #[command(after_help = examples::EXPLAIN)]
    Explain(inputs::InputFiles),
    /// Check ferrybench or OSU results for regressions, or against pass criteria
    #[command(after_help = examples::COMPARE)]
    Compare(compare::CompareArgs),
    /// Write pass criteria for --expect from the results of good nodes
    #[command(after_help = examples::BASELINE)]
    Baseline(baseline::BaselineArgs),
    /// Find when results became slower, and what changed then
    #[command(after_help = examples::TREND)]
    Trend(trend::TrendArgs),
    /// Find the hosts and links that are slower than the others of their kind
    #[command(after_help = examples::FLEET)]
    Fleet(fleet::FleetArgs),
    /// Plot results as an HTML report or as a single chart
    #[command(after_help = examples::REPORT)]
    Report(report::ReportArgs),
    /// Convert ferrybench or OSU results to CSV, or to gauges for Prometheus
    #[command(after_help = examples::CONVERT)]
    Convert(convert::ConvertArgs),
    /// Create links with the names of OSU's and nccl-tests' programs, for your scripts
    #[command(after_help = examples::LINKS)]
    Links(links::LinksArgs),
    /// Write man pages and shell completions for bash, zsh and fish
    #[command(after_help = examples::GENERATE)]
    Generate(generate::GenerateArgs),
}

impl Tool {
    /// Runs the tool and returns the exit code. `programs` returns the clap definitions that `ferry generate` needs,
    /// and `link_names` are the names that `ferry links` creates.
    pub(crate) fn run(self, programs: fn() -> Vec<clap::Command>, link_names: &[String]) -> u8 {
        match self {
            Self::Suite(mut arguments) => suite::run(&mut arguments),
            Self::Matrix(arguments) => matrix::run(&arguments),
            Self::Limits(arguments) => limits::run(&arguments),
            Self::Tune(arguments) => tune::run(&arguments),
            Self::Verify(mut arguments) => verify::run(&mut arguments),
            Self::Doctor(arguments) => doctor::run(&arguments),
            Self::Conformance(arguments) => conformance::run(&arguments),
            Self::Explain(arguments) => report_outcome(&explain::run(&arguments)),
            Self::Compare(arguments) => report_outcome(&compare::run(&arguments)),
            Self::Baseline(arguments) => report_outcome(&baseline::run(&arguments)),
            Self::Trend(arguments) => report_outcome(&trend::run(&arguments)),
            Self::Fleet(arguments) => report_outcome(&fleet::run(&arguments)),
            Self::Report(arguments) => report_outcome(&report::run(&arguments)),
            Self::Convert(arguments) => report_outcome(&convert::run(&arguments)),
            Self::Links(arguments) => report_outcome(&links::run(&arguments, link_names)),
            Self::Generate(arguments) => report_outcome(&generate::run(&arguments, programs())),
        }
    }
}

/// Joins the two values of `--buffers D H` into one argument, so that a pair can be written as in the benchmarks.
pub(crate) fn join_buffers(mut args: Vec<OsString>) -> Vec<OsString> {
    let is_option = |args: &[OsString]| {
        args[0] == "--buffers" && args[1..].iter().all(|word| word.to_str().is_some_and(is_buffer_kind))
    };
    while let Some(at) = args.windows(3).position(is_option) {
        let receive = args.remove(at + 2);
        args[at + 1].extend([" ".as_ref(), receive.as_os_str()]);
    }
    args
}
