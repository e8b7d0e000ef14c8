//! `ferry convert`: prints results of any supported input format as CSV.

use ferrybench_analysis::ResultSet;
use ferrybench_report::csv;

use super::inputs::InputFiles;
use crate::output::stdout;
use crate::shutdown::failure::Failure;

pub(super) fn run(files: &InputFiles) -> Result<(), Failure> {
    let mut all = ResultSet::default();
    files.read()?.into_iter().for_each(|results| all.append(results));
    stdout::print(|out| csv::write_results(&all, out))
}
