//! `ferry convert`: prints results of any supported input format as CSV.

use ferrybench_results::Results;

use super::inputs::Files;
use crate::failure::Failure;
use crate::stdout;

pub(super) fn run(files: &Files) -> Result<(), Failure> {
    let mut all = Results::default();
    files.read()?.into_iter().for_each(|results| all.append(results));
    stdout::print(|out| all.write_csv(out))
}
