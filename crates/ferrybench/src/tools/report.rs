//! `ferry report`: a page of plots, or one chart.

use std::path::PathBuf;

use ferrybench_results::read::FileKind;
use ferrybench_results::report::{Choice, Report};

use super::inputs::{Inputs, ending, output_apart_from};
use crate::failure::{Failure, note};
use crate::values;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Arguments {
    /// Results, as for convert, or records of hunts and matrices. Repeats in one file or folder make one curve
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// A page (.html), or one chart (.svg or .png)
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Plot the ratio to these results too; one chart shows the ratio alone
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// The least change that a page calls a regression, as for compare
    #[arg(long, value_name = "PERCENT", value_parser = values::threshold)]
    #[arg(requires = "baseline")]
    threshold: Option<f64>,
    /// Which one chart: a benchmark, and perhaps buffers or a transport, as in "bw D H" or "latency auto"
    #[arg(long, value_name = "WORDS", value_parser = Choice::parse)]
    chart: Option<Choice>,
    #[command(flatten)]
    inputs: Inputs,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let ending = ending(&arguments.output);
    match (ending.as_str(), &arguments.chart) {
        ("html" | "htm", None) | ("svg" | "png", _) => {}
        ("html" | "htm", Some(_)) => {
            return Err(Failure::usage("--chart applies to .svg and .png; a page has every chart"));
        }
        _ => return Err(Failure::usage(format!("{} does not end in .html, .svg or .png", arguments.output.display()))),
    }
    let paths: Vec<_> = arguments.files.iter().chain(&arguments.baseline).cloned().collect();
    let file = output_apart_from(
        &arguments.output,
        if ending.starts_with("htm") { FileKind::Page } else { FileKind::Chart },
        &paths,
    )?;
    let results = arguments.inputs.read_with_exhibits(&paths)?;
    let names = short_names(&arguments.files);
    let inputs: Vec<_> = names.iter().map(String::as_str).zip(&results).collect();
    let report = Report::new(&inputs, results.get(inputs.len())).map_err(Failure::usage)?;
    if ending.starts_with("htm") {
        return file.write(|out| report.with_threshold(arguments.threshold).write_html(out));
    }
    let picture = report.picture(arguments.chart.as_ref()).map_err(Failure::usage)?;
    picture.left_out.iter().for_each(|text| note(text));
    file.write(|out| if ending == "svg" { picture.write_svg(out) } else { picture.write_png(out) })
}

/// The paths without the folders that they all start with.
fn short_names(paths: &[PathBuf]) -> Vec<String> {
    let is_shared = |folder: &&std::path::Path| paths.iter().all(|path| path.starts_with(folder) && path != folder);
    let shared = paths[0].ancestors().find(is_shared).unwrap_or("".as_ref());
    paths.iter().map(|path| path.strip_prefix(shared).unwrap_or(path).to_string_lossy().into()).collect()
}
