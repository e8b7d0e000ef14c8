//! `ferry compare`: a gate on regressions, and on absolute limits.

use std::path::PathBuf;

use ferrybench_results::compare::{Comparison, Format, THRESHOLD};
use ferrybench_results::expect::Expectations;

use super::inputs::{Inputs, ending, output_apart_from};
use crate::failure::{Exit, Failure};
use crate::stdout;
use crate::values::{self, named};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(override_usage = "ferry compare [OPTIONS] BASE NEW\n       ferry compare [OPTIONS] --expect FILE [BASE] NEW")]
pub(crate) struct Arguments {
    /// The earlier results: a file or a folder
    #[arg(value_name = "BASE")]
    first: PathBuf,
    /// The results to judge
    #[arg(value_name = "NEW", required_unless_present = "expect")]
    second: Option<PathBuf>,
    /// The least rise of a latency, or fall of a bandwidth, that is a regression
    #[arg(long, value_name = "PERCENT", default_value_t = THRESHOLD, value_parser = values::threshold)]
    threshold: f64,
    /// Exit 1 also where noise hides the answer
    #[arg(long)]
    strict: bool,
    /// Limits that NEW has to meet, one a line: "D D bw at 4 MiB at least 20 GB/s, over ipc"
    #[arg(long, value_name = "FILE")]
    expect: Option<PathBuf>,
    /// What to write [default: table, or by the ending of -o: .md, .json or .xml]
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = named::<Format>())]
    format: Option<Format>,
    /// Write it to this file, and print the table
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let paths: Vec<_> = [&arguments.first].into_iter().chain(&arguments.second).cloned().collect();
    let read = || paths.iter().chain(&arguments.expect);
    let file = arguments.output.as_deref().map(|name| output_apart_from(name, read())).transpose()?;
    let expectations = arguments.expect.as_deref().map(Expectations::read).transpose().map_err(Failure::usage)?;
    let mut sides = arguments.inputs.read(&paths)?;
    let (new, base) = (sides.pop().unwrap_or_default(), sides.pop());

    let checks = expectations.map_or(Ok(Vec::new()), |limits| limits.check(&new)).map_err(Failure::usage)?;
    let comparison = Comparison::of(base.as_ref(), &new, arguments.threshold, arguments.strict)
        .map_err(Failure::usage)?
        .expecting(checks);
    let format = arguments.format.unwrap_or(match arguments.output.as_deref().map(ending).as_deref() {
        Some("md") => Format::Markdown,
        Some("json") => Format::Json,
        Some("xml") => Format::Junit,
        _ => Format::Table,
    });
    let printed = stdout::print(|out| comparison.write(if file.is_some() { Format::Table } else { format }, out));
    let written = file.map_or(Ok(()), |file| file.write(|out| comparison.write(format, out)));
    let verdict = if comparison.passed() { Ok(()) } else { Err(Failure { exit: Exit::Found, messages: Vec::new() }) };
    Failure::of_all([verdict, printed, written])
}
