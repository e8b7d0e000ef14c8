//! `ferry baseline`: writes the pass criteria of `--expect` from the results of good nodes.

use std::path::PathBuf;

use ferrybench_analysis::ResultSet;
use ferrybench_analysis::expect::baseline::Baseline;
use ferrybench_analysis::read::FileKind;
use ferrybench_record::text::sanitize;

use super::inputs::{InputArgs, open_output_not_among};
use crate::output::{Backup, stdout};
use crate::shutdown::failure::{Failure, note, warn};

#[derive(clap::Args)]
pub(crate) struct BaselineArgs {
    /// Results of good nodes: files or directories, in any format that compare reads
    #[arg(value_name = "RESULTS", required = true)]
    files: Vec<PathBuf>,
    /// File to write; an earlier one from this command is backed up [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    inputs: InputArgs,
}

pub(super) fn run(arguments: &BaselineArgs) -> Result<(), Failure> {
    let open = |name| open_output_not_among(name, FileKind::Baseline, &arguments.files);
    let file = arguments.output.as_deref().map(open).transpose()?;
    let mut results = ResultSet::default();
    arguments.inputs.read_with_matrices(&arguments.files, false)?.into_iter().for_each(|input| results.append(input));
    results.remove_duplicates();
    let baseline = Baseline::new(results).map_err(Failure::usage)?;
    baseline.warnings.iter().for_each(|warning| warn(warning));
    let Some((file, name)) = file.zip(arguments.output.as_deref()) else {
        return stdout::print(|out| out.write_all(baseline.text.as_bytes()));
    };
    // The user may have edited the earlier file, so its backup is always kept.
    let backup = Backup::new([&file]);
    backup.create()?;
    let written = file.write(|out| out.write_all(baseline.text.as_bytes()));
    backup.finish(written.is_err());
    written.inspect(|()| note(&sanitize(&format!("wrote {} to {}", baseline.summary, name.display()))))
}
