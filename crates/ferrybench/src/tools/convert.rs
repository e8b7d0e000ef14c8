//! `ferry convert`: any readable result as CSV.

use std::path::PathBuf;

use ferrybench_results::Results;

use super::inputs::Inputs;
use crate::failure::Failure;
use crate::output;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Records, CSV, printed tables or OSU logs; folders of them; or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let mut all = Results::default();
    arguments.inputs.read(&arguments.files)?.into_iter().for_each(|results| all.append(results));
    output::print(|out| all.write_csv(out))
}
