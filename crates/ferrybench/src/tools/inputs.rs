//! Loads the result files that a command line names, and defines the options that supply what a file does not record.

use std::fs;
use std::path::{Path, PathBuf};

use ferrybench_results::read::{FileKind, Reader, settle_buffers};
use ferrybench_results::{Benchmark, Results, buffers};

use crate::failure::{Failure, note, warn};
use crate::output::Output;
use crate::values::named;

const UNSAID: &str = "For input files that lack this information";

/// The options that supply the buffer locations or the benchmark of a table that does not state them.
#[derive(clap::Args)]
pub(super) struct Inputs {
    /// Buffer locations of the tables: one pair such as DD or "D H", or a list in table order such as DD,DH
    #[arg(long, value_name = "PAIR,...", value_parser = buffers::pairs, help_heading = UNSAID)]
    buffers: Vec<Vec<String>>,
    /// Benchmark of a table that has no title line
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = named::<Benchmark>(), help_heading = UNSAID)]
    benchmark: Option<Benchmark>,
}

/// The arguments of a command that only reads results.
#[derive(clap::Args)]
pub(crate) struct Files {
    /// JSON records, CSV files, printed tables or OSU logs, or directories of them; use - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
}

impl Files {
    /// Returns the results of each file or directory, in the order given.
    pub(super) fn read(&self) -> Result<Vec<Results>, Failure> {
        self.inputs.read(&self.files)
    }
}

impl Inputs {
    /// Returns the results of each of `paths`, in the same order.
    pub(super) fn read(&self, paths: &[PathBuf]) -> Result<Vec<Results>, Failure> {
        self.read_with(Reader::new(self.benchmark), paths)
    }

    /// Works like [`Self::read`], and also loads the stress tests and matrices that only a report can show.
    pub(super) fn read_with_exhibits(&self, paths: &[PathBuf]) -> Result<Vec<Results>, Failure> {
        self.read_with(Reader::new(self.benchmark).with_exhibits(), paths)
    }

    fn read_with(&self, mut reader: Reader, paths: &[PathBuf]) -> Result<Vec<Results>, Failure> {
        let mut inputs: Vec<_> =
            paths.iter().map(|path| reader.path(path)).collect::<Result<_, _>>().map_err(Failure::usage)?;
        inputs.iter().flat_map(|input| &input.notes).for_each(|text| note(text));
        if !self.buffers.is_empty() && !settle_buffers(&mut inputs, &self.buffers.concat()).map_err(Failure::usage)? {
            warn("--buffers had no effect: the buffers of every table are known");
        }
        inputs.iter_mut().for_each(Results::drop_copies);
        Ok(inputs)
    }
}

/// Opens an output file. Fails if it is one of the `inputs`, or an existing file of another kind.
pub(super) fn output_apart_from<'a>(
    name: &Path,
    kind: FileKind,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<Output, Failure> {
    let is_replaced = |input: &PathBuf| {
        fs::canonicalize(input).is_ok_and(|input| fs::canonicalize(name).is_ok_and(|name| name == input))
    };
    if inputs.into_iter().any(is_replaced) {
        return Err(Failure::usage(format!("{} is an input; write to another file", name.display())));
    }
    Output::of_kind(name, kind)
}

/// Returns the file name's extension in lower case, or an empty string if it has none.
pub(super) fn ending(name: &Path) -> String {
    name.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
