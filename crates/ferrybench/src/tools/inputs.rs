//! Reading the results that a command line names, with the options that say what a file does not.

use std::fs;
use std::path::{Path, PathBuf};

use ferrybench_results::read::{FileKind, Reader, settle_buffers};
use ferrybench_results::{Benchmark, Results, buffers};

use crate::failure::{Failure, note, warn};
use crate::output::Output;
use crate::values::named;

const UNSAID: &str = "Where a file does not say";

#[derive(clap::Args)]
pub(super) struct Inputs {
    /// The buffers of its tables: one pair such as DD or "D H", or a list in table order such as DD,DH
    #[arg(long, value_name = "PAIR,...", value_parser = buffers::pairs, help_heading = UNSAID)]
    buffers: Vec<Vec<String>>,
    /// The benchmark of a table that has no title
    #[arg(long, value_name = "NAME", ignore_case = true, value_parser = named::<Benchmark>(), help_heading = UNSAID)]
    benchmark: Option<Benchmark>,
}

/// All that a command takes which only reads results.
#[derive(clap::Args)]
pub(crate) struct Files {
    /// Records, CSV, printed tables or OSU logs; folders of them; or - for standard input
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    inputs: Inputs,
}

impl Files {
    /// The results in each.
    pub(super) fn read(&self) -> Result<Vec<Results>, Failure> {
        self.inputs.read(&self.files)
    }
}

impl Inputs {
    /// The results in each of `paths`.
    pub(super) fn read(&self, paths: &[PathBuf]) -> Result<Vec<Results>, Failure> {
        self.read_with(Reader::new(self.benchmark), paths)
    }

    /// With any hunts for corruption, and matrices.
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

/// Opens an output file, unless it would replace one that is read, or one of another kind.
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

/// What follows the last dot of a file's name, in lower case.
pub(super) fn ending(name: &Path) -> String {
    name.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
