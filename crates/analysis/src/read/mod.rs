//! Loads results from files, directories and standard input.
//!
//! Each input format has a module: `record` for ferrybench's JSON record, `csv` for its CSV, and `osu` for logs with
//! tables printed by OSU or ferrybench. The format is detected from a file's contents, and never from its name.

mod buffers;
mod csv;
mod diagnostics;
mod directory;
mod file_kind;
mod lines;
mod notes;
mod numbers;
mod osu;
mod prefixes;
mod record;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use ferrybench_record::LineRate;
use ferrybench_record::benchmark::{Benchmark, is_valid_value};
use ferrybench_record::text::{decode_utf8, format_list, sanitize};

pub use self::buffers::assign_buffers;
pub use self::file_kind::FileKind;
use self::notes::ReadNotes;
use crate::result_set::ResultSet;
use crate::table::{InputFormat, ResultTable};

const MAX_FILE_BYTES: u64 = 1 << 30;
/// The size limit for a record or a CSV file, which is lower than for a log because it is held in memory whole.
const MAX_PARSED_BYTES: u64 = 256 << 20;
const MAX_TABLES: usize = 250_000;
const MAX_ROWS: usize = 5_000_000;

/// The error for a file or directory from which no results could be loaded. Its message starts with the path.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {cause}")]
pub struct ReadError {
    file: String,
    cause: ReadErrorKind,
}

#[derive(Debug, thiserror::Error)]
enum ReadErrorKind {
    /// The input has no result rows. Holds what it contains instead, and an explanation for the user.
    #[error("no rows to read: {1}")]
    NoRows(RowlessContents, String),
    /// The input is damaged or exceeds a limit.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// What a file without result rows contains instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RowlessContents {
    Empty,
    /// Results that were skipped, such as those of an unsupported OSU test.
    Skipped,
    Unknown,
}

/// Loads results in any supported format. The limits on tables and rows apply to the total of all that it loads.
#[derive(Default)]
pub struct Loader {
    /// The benchmark that is assumed for a table without a title, from `--benchmark`.
    untitled_benchmark: Option<Benchmark>,
    /// Whether results that only `ferry report` shows are accepted: stress tests, matrices and raw copy results.
    keeps_report_only: bool,
    table_count: usize,
    row_count: usize,
}

/// Collects the results and notes of the file that is being read, and counts them against the loader's limits.
struct FileSink<'a> {
    loader: &'a mut Loader,
    source: Arc<str>,
    results: ResultSet,
    notes: ReadNotes,
}

impl Loader {
    /// Creates a loader that reads a table without a title as `untitled_benchmark`. With `None`, the benchmark is
    /// inferred from the rest of the log if possible, and otherwise the table is skipped.
    pub fn new(untitled_benchmark: Option<Benchmark>) -> Self {
        Self { untitled_benchmark, ..Self::default() }
    }

    /// Makes the loader keep stress tests and matrices, and accept a file that holds only those or raw copy results.
    /// Only `ferry report` shows them.
    pub fn with_report_only_results(self) -> Self {
        Self { keeps_report_only: true, ..self }
    }

    /// Loads a file, a directory with all its subdirectories, or standard input if `path` is `-`.
    pub fn load_path(&mut self, path: &Path) -> Result<ResultSet, ReadError> {
        match path.to_str() {
            Some("-") => self.load_stream("standard input", io::stdin()),
            _ if path.is_dir() => self.load_directory(path),
            _ => self.load_file(path).and_then(|results| self.require_rows(&path.to_string_lossy(), results)),
        }
    }

    /// Loads `input` as if it were a file called `name`. It is an error if the input has no result rows.
    pub fn load_stream(&mut self, name: &str, input: impl Read) -> Result<ResultSet, ReadError> {
        self.load_allowing_no_rows(name, input).and_then(|results| self.require_rows(name, results))
    }

    /// Loads `input`, and succeeds even if every run in it aborted before its first row.
    fn load_allowing_no_rows(&mut self, name: &str, input: impl Read) -> Result<ResultSet, ReadError> {
        let (source, notes) = (sanitize(name).into(), ReadNotes::default());
        let sink = FileSink { loader: self, source, results: ResultSet::default(), notes };
        sink.read(input).map_err(|cause| ReadError { file: sanitize(name), cause })
    }

    fn has_rows(&self, results: &ResultSet) -> bool {
        results.tables.iter().any(|table| !table.points.is_empty())
            || (self.keeps_report_only && results.has_report_only_results())
    }

    fn require_rows(&self, name: &str, results: ResultSet) -> Result<ResultSet, ReadError> {
        if self.has_rows(&results) {
            return Ok(results);
        }
        let why = format_list(results.missing_runs().map(|run| run.reason), 3);
        Err(ReadError { file: sanitize(name), cause: ReadErrorKind::NoRows(RowlessContents::Unknown, why) })
    }

    fn load_file(&mut self, path: &Path) -> Result<ResultSet, ReadError> {
        let open = || match File::open(path)? {
            file if file.metadata()?.len() > MAX_FILE_BYTES => Err(size_limit_error(MAX_FILE_BYTES, "a file")),
            file => Ok(file),
        };
        self.load_allowing_no_rows(&path.to_string_lossy(), open().map_err(|cause| ReadError::new(path, cause))?)
    }
}

impl FileSink<'_> {
    /// Reads the whole input. It is an error if that holds neither result rows nor evidence of a missing run.
    fn read(mut self, input: impl Read) -> Result<ResultSet, ReadErrorKind> {
        let mut input = input.take(MAX_FILE_BYTES + 1);
        let read = self.detect_and_read(BufReader::with_capacity(1 << 16, decode_utf8(&mut input)));
        if input.limit() == 0 {
            return Err(size_limit_error(MAX_FILE_BYTES, "a file"));
        }
        read?;

        let notes = self.notes.finish();
        if !self.loader.has_rows(&self.results) && self.results.missing_runs().next().is_none() {
            let none = "it holds no table of latency, bw, bibw, mbw_mr or multi_lat, from OSU or ferrybench";
            return Err(match notes.is_empty() {
                true => ReadErrorKind::NoRows(RowlessContents::Unknown, none.into()),
                false => ReadErrorKind::NoRows(RowlessContents::Skipped, format_list(notes, 3)),
            });
        }
        if self.results.tables.last().is_some_and(|last| last.format == InputFormat::Csv && last.has_aborted()) {
            self.results.unfinished.push(self.source.clone());
        }
        self.results.notes = notes.iter().map(|note| format!("{}: {note}", self.source)).collect();
        Ok(self.results)
    }

    /// Detects the format from the first 4 KiB, and runs its reader. The log reader detects CSV itself.
    fn detect_and_read(&mut self, mut text: impl BufRead) -> Result<(), ReadErrorKind> {
        let mut head = Vec::new();
        text.by_ref().take(4096).read_to_end(&mut head)?;
        let text = head.as_slice().chain(text);
        match head.trim_ascii() {
            [] if head.len() < 4096 => Err(ReadErrorKind::NoRows(RowlessContents::Empty, "it is empty".into())),
            start if record::is_record_start(start) => record::read(self, &read_to_memory(text, "a record")?),
            _ => osu::read(self, text),
        }
    }

    /// Counts one row, and fails once the total exceeds [`MAX_ROWS`].
    fn count_row(&mut self) -> Result<(), ReadErrorKind> {
        self.loader.row_count += 1;
        if self.loader.row_count > MAX_ROWS { Err(count_limit_error(MAX_ROWS, "rows")) } else { Ok(()) }
    }

    /// Adds a finished table, and fails once the total exceeds [`MAX_TABLES`].
    fn add_table(&mut self, mut table: ResultTable) -> Result<(), ReadErrorKind> {
        self.loader.table_count += 1;
        table.points.shrink_to_fit();
        self.results.tables.push(table);
        if self.loader.table_count > MAX_TABLES { Err(count_limit_error(MAX_TABLES, "tables")) } else { Ok(()) }
    }
}

impl ReadError {
    fn new(path: &Path, cause: ReadErrorKind) -> Self {
        Self { file: sanitize(&path.to_string_lossy()), cause }
    }
}

/// Reads all of `text` into memory, up to [`MAX_PARSED_BYTES`]. `what` names the format in the error.
fn read_to_memory(text: impl Read, what: &str) -> Result<Vec<u8>, ReadErrorKind> {
    let mut bytes = Vec::new();
    text.take(MAX_PARSED_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_PARSED_BYTES { Err(size_limit_error(MAX_PARSED_BYTES, what)) } else { Ok(bytes) }
}

/// Returns the line rate of `link`, or `None` if `mb_s` is not a plausible positive bandwidth in MB/s.
fn checked_line_rate(link: &str, mb_s: f64) -> Option<LineRate> {
    (is_valid_value(mb_s) && mb_s > 0.0).then(|| LineRate { link: sanitize(link), mb_s })
}

/// Returns the percent in a lower-case column name such as `p99.9`.
fn parse_percentile_name(name: &str) -> Option<f64> {
    name.strip_prefix('p')?.parse().ok().filter(|value| (0.0..=100.0).contains(value))
}

fn size_limit_error(limit: u64, what: &str) -> ReadErrorKind {
    ReadErrorKind::Invalid(format!("it is longer than the limit of {} MiB for {what}", limit >> 20))
}

fn count_limit_error(limit: usize, noun: &str) -> ReadErrorKind {
    ReadErrorKind::Invalid(format!("more than the limit of {limit} {noun}; read fewer at a time"))
}
