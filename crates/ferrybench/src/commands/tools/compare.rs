//! `ferry compare`: checks results for regressions against a baseline (earlier results), and checks them against the
//! pass criteria of `--expect`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use ferrybench_analysis::compare::Comparison;
use ferrybench_analysis::expect::{self, Expectations};
use ferrybench_analysis::read::FileKind;
use ferrybench_report::comparison::{self, ComparisonFormat};
use itertools::Itertools;

use super::inputs::{InputArgs, extension, open_output_not_among};
use crate::cli::values::{self, named};
use crate::output::{OutputFile, stdout};
use crate::shutdown::failure::{Exit, Failure};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
#[command(override_usage = "ferry compare [OPTIONS] BASE NEW\n       ferry compare [OPTIONS] --expect FILE [BASE] NEW")]
pub(crate) struct CompareArgs {
    /// Baseline results: a file or a directory
    #[arg(value_name = "BASE")]
    first: PathBuf,
    /// New results to check: a file or a directory
    #[arg(value_name = "NEW", required_unless_present = "expect")]
    second: Option<PathBuf>,
    /// Smallest rise in latency or drop in bandwidth that counts as a regression [default: 5 or more, depending on the
    /// noise and the number of repeats; 50 for a matrix]
    #[arg(long, value_name = "PERCENT", value_parser = values::threshold)]
    threshold: Option<f64>,
    /// Also exit with code 1 if a result is inconclusive
    #[arg(long)]
    strict: bool,
    /// Also print both values and their ratio at each size, or for each pair of a matrix
    #[arg(long)]
    by_size: bool,
    /// File of pass criteria for NEW, one per line, as in "D D bw at 4 MiB at least 20 GB/s, over ipc"
    #[arg(long, value_name = "FILE")]
    expect: Option<PathBuf>,
    /// Output format [default: from the extension of -o (.md, .json or .xml); otherwise table]
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = named::<ComparisonFormat>())]
    format: Option<ComparisonFormat>,
    /// Write the comparison to FILE, and print the table on standard output
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    inputs: InputArgs,
}

pub(super) fn run(arguments: &CompareArgs) -> Result<(), Failure> {
    let paths: Vec<_> = [&arguments.first].into_iter().chain(&arguments.second).cloned().collect();
    let open = |name| open_output_not_among(name, FileKind::Comparison, paths.iter().chain(&arguments.expect));
    let file = arguments.output.as_deref().map(open).transpose()?;
    let format = output_format(arguments.format, arguments.output.as_deref());
    // Overwrite any earlier comparison first, so that its verdict is not left in the file if this one fails or is
    // killed.
    let write_error =
        |cause: &str| file.iter().for_each(|file| file.write_provisional(|out| format.write_error(cause, out)));
    write_error("ferry compare did not finish");
    let comparison = compare(arguments, &paths).inspect_err(|failure| write_error(&failure.text()))?;

    let printed_format = if file.is_some() { ComparisonFormat::Table } else { format };
    let write = if arguments.by_size { comparison::write_by_size } else { comparison::write };
    let printed = stdout::print(|out| write(&comparison, printed_format, out));
    let written = file.map_or(Ok(()), |file| file.write(|out| write(&comparison, format, out)));
    let verdict = if comparison.passed() { Ok(()) } else { Err(Failure::with_messages(Exit::CheckFailed, Vec::new())) };
    Failure::merge([verdict, printed, written])
}

fn compare(arguments: &CompareArgs, paths: &[PathBuf]) -> Result<Comparison, Failure> {
    let expectations = arguments.expect.as_deref().map(Expectations::read).transpose().map_err(Failure::usage)?;
    let needs_histograms = expectations.as_ref().is_some_and(Expectations::needs_histograms);
    let mut sides = arguments.inputs.read_with_matrices(paths, needs_histograms)?;
    let (new, base) = (sides.pop().unwrap_or_default(), sides.pop());
    let mut checks = expectations.map_or(Ok(Vec::new()), |criteria| criteria.check(&new)).map_err(Failure::usage)?;
    checks.extend(expect::faulty_nodes(&new));
    let comparison = Comparison::new(base.as_ref(), &new, arguments.threshold, arguments.strict);
    Ok(comparison.map_err(Failure::usage)?.with_expectations(checks))
}

/// Overwrites the `-o` file with an error when the command line cannot be parsed, so that an earlier verdict is not
/// mistaken for a new one.
pub(crate) fn invalidate_earlier_output<'a>(args: &'a [OsString], cause: &str) {
    let value = |short: Option<&str>, long: &str| {
        let args = || args.iter().map(|arg| arg.to_str().unwrap_or_default());
        let apart = args().tuple_windows().find(|&(name, _)| name == long || Some(name) == short);
        let after_short = |arg: &'a str| Some(arg.strip_prefix(short?)?.trim_start_matches('='));
        let joined = |arg: &'a str| arg.strip_prefix(&format!("{long}=")).or(after_short(arg));
        apart.map(|(_, value)| value).or_else(|| args().find_map(joined))
    };
    let Some(name) = value(Some("-o"), "--output").map(PathBuf::from).filter(|name| name.is_file()) else { return };
    let format = output_format(value(None, "--format").and_then(|name| name.to_lowercase().parse().ok()), Some(&name));
    OutputFile::open(&name, FileKind::Comparison)
        .iter()
        .for_each(|file| file.write_provisional(|out| format.write_error(cause, out)));
}

/// Returns the format that `--format` names, or otherwise the one that the output file's extension implies.
fn output_format(named: Option<ComparisonFormat>, output: Option<&Path>) -> ComparisonFormat {
    named.unwrap_or(match output.map(extension).as_deref() {
        Some("md") => ComparisonFormat::Markdown,
        Some("json") => ComparisonFormat::Json,
        Some("xml") => ComparisonFormat::Junit,
        _ => ComparisonFormat::Table,
    })
}
