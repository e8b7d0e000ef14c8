//! Loads the result files that a command line names, and defines the options that supply what a file does not record.

use std::path::{Path, PathBuf};
use std::{fs, slice};

use ferrybench_analysis::ResultSet;
use ferrybench_analysis::archive::{Archive, ArchiveOptions};
use ferrybench_analysis::read::{FileKind, Loader, assign_buffers, assign_ranks};
use ferrybench_record::{Benchmark, buffer_pair};
use itertools::Itertools;

use crate::cli::values::count;
use crate::output::OutputFile;
use crate::shutdown::failure::{Failure, note, warn};

const FALLBACK_HEADING: &str = "For input files that lack this information";

/// The options that supply the buffer locations, the benchmark or the number of ranks of a table that does not state them.
#[derive(clap::Args)]
pub(super) struct InputArgs {
    /// Buffer locations of the tables: one pair such as DD or "D H", or a list in table order such as DD,DH
    #[arg(long, value_name = "PAIR,...", value_parser = buffer_pair::parse_pair_list, help_heading = FALLBACK_HEADING)]
    buffers: Vec<Vec<String>>,
    /// Benchmark of a table that has no title line, such as latency, bw or allreduce
    #[arg(long, value_name = "NAME", value_parser = known_benchmark, help_heading = FALLBACK_HEADING)]
    benchmark: Option<Benchmark>,
    /// Number of ranks of a collective, which OSU does not print
    #[arg(long, value_name = "N", value_parser = count::<2, { u32::MAX as usize }>, help_heading = FALLBACK_HEADING)]
    ranks: Option<usize>,
}

fn known_benchmark(name: &str) -> Result<Benchmark, &'static str> {
    let expected = "expected latency, bw, bibw, mbw_mr, multi_lat, or a collective or one-sided benchmark with sizes";
    Benchmark::known(name).filter(Benchmark::has_size).ok_or(expected)
}

/// The arguments of a command that only reads results.
#[derive(clap::Args)]
pub(crate) struct InputFiles {
    /// JSON records, CSV files, printed tables or OSU logs, or directories of them; use - for standard input
    #[arg(value_name = "FILE", required = true)]
    pub(super) files: Vec<PathBuf>,
    #[command(flatten)]
    inputs: InputArgs,
}

impl InputFiles {
    /// Returns the results of each file or directory, in the order given.
    pub(super) fn read(&self) -> Result<Vec<ResultSet>, Failure> {
        self.inputs.read(&self.files)
    }

    /// Works like [`Self::read`], and also loads stress tests and matrices.
    pub(super) fn read_for_report(&self) -> Result<Vec<ResultSet>, Failure> {
        self.inputs.read_for_report(&self.files)
    }
}

impl InputArgs {
    /// Returns the results of each of `paths`, in the same order.
    pub(super) fn read(&self, paths: &[PathBuf]) -> Result<Vec<ResultSet>, Failure> {
        self.read_with(Loader::new(self.benchmark), paths)
    }

    /// Works like [`Self::read`], and also loads the stress tests and matrices that only a report can show.
    pub(super) fn read_for_report(&self, paths: &[PathBuf]) -> Result<Vec<ResultSet>, Failure> {
        self.read_with(Loader::new(self.benchmark).with_report_only_results(), paths)
    }

    /// Works like [`Self::read`], and also loads matrices. The histograms of records are kept on request.
    pub(super) fn read_with_matrices(
        &self,
        paths: &[PathBuf],
        keeps_histograms: bool,
    ) -> Result<Vec<ResultSet>, Failure> {
        self.read_with(Loader::new(self.benchmark).with_matrices().with_histograms(keeps_histograms), paths)
    }

    fn read_with(&self, mut reader: Loader, paths: &[PathBuf]) -> Result<Vec<ResultSet>, Failure> {
        let mut inputs: Vec<_> =
            paths.iter().map(|path| reader.load_path(path)).try_collect().map_err(Failure::usage)?;
        inputs.iter().flat_map(|input| &input.notes).for_each(|text| note(text));
        self.warn_of_unused(self.assign(&mut inputs).map_err(Failure::usage)?);
        inputs.iter_mut().for_each(ResultSet::remove_duplicates);
        Ok(inputs)
    }

    /// Loads `paths` as an archive. The options apply to each file on its own.
    pub(super) fn read_archive(&self, paths: &[PathBuf], options: ArchiveOptions) -> Result<Archive, Failure> {
        let (options, mut used) = (ArchiveOptions { untitled_benchmark: self.benchmark, ..options }, [false; 2]);
        let archive = Archive::load(paths, &options, |results| {
            let [buffers, ranks] = self.assign(slice::from_mut(results))?;
            used = [used[0] || buffers, used[1] || ranks];
            Ok(())
        });
        archive.inspect(|_| self.warn_of_unused(used)).map_err(Failure::usage)
    }

    /// Applies `--buffers` and `--ranks`, and returns whether each had an effect.
    fn assign(&self, inputs: &mut [ResultSet]) -> Result<[bool; 2], String> {
        let buffers = !self.buffers.is_empty() && assign_buffers(inputs, &self.buffers.concat())?;
        Ok([buffers, self.ranks.is_some_and(|ranks| assign_ranks(inputs, ranks))])
    }

    fn warn_of_unused(&self, [used_buffers, used_ranks]: [bool; 2]) {
        if !self.buffers.is_empty() && !used_buffers {
            warn("--buffers had no effect: the buffers of every table are known");
        }
        if self.ranks.is_some() && !used_ranks {
            warn("--ranks had no effect: no table of a collective lacks the number of ranks");
        }
    }
}

/// Opens an output file. Fails if it is one of the `inputs`, or an existing file of another kind.
pub(super) fn open_output_not_among<'a>(
    name: &Path,
    kind: FileKind,
    inputs: impl IntoIterator<Item = &'a PathBuf>,
) -> Result<OutputFile, Failure> {
    if fs::canonicalize(name).is_ok_and(|output| inputs.into_iter().flat_map(fs::canonicalize).contains(&output)) {
        return Err(Failure::usage(format!("{} is an input; write to another file", name.display())));
    }
    OutputFile::open(name, kind)
}

/// Returns the file name's extension in lower case, or an empty string if it has none.
pub(super) fn extension(name: &Path) -> String {
    name.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}
