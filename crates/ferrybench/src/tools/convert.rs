//! `ferry convert`: prints results of any supported input format as CSV.

use ferrybench_results::ResultSet;
use ferrybench_results::csv;

use super::inputs::InputFiles;
use crate::failure::Failure;
use crate::stdout;

pub(super) fn run(files: &InputFiles) -> Result<(), Failure> {
    let mut all = ResultSet::default();
    files.read()?.into_iter().for_each(|results| all.append(results));
    stdout::print(|out| csv::write_results(&all, out))
}
