//! Loads results from files, directories and standard input.
//!
//! Each input format has a module: `record` for ferrybench's JSON record, `csv` for its CSV, and `osu` for logs with
//! tables printed by OSU or ferrybench. The format is detected from a file's contents, and never from its name.

mod cells;
mod csv;
mod csv_line;
mod document;
mod draft;
mod floors;
mod folder;
mod header;
mod kind;
mod lines;
mod log;
mod notes;
mod record;
mod rows;
mod runs;
mod settle;
mod syntax;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytesBuilder;

pub use self::document::Format;
pub use self::kind::FileKind;
use self::notes::Notes;
pub use self::settle::settle_buffers;
use crate::benchmark::{Benchmark, is_figure};
use crate::record::Ceiling;
use crate::results::Results;
use crate::table::{Form, Table};
use crate::text::{clean, list};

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
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    /// The input has no result rows. Holds what it contains instead, and an explanation for the user.
    #[error("no rows to read: {1}")]
    NoRows(Contents, String),
    /// The input is damaged or exceeds a limit.
    #[error("{0}")]
    Bad(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// What a file without result rows contains instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Contents {
    Empty,
    /// Results that were skipped, such as those of an unsupported OSU test.
    LeftOut,
    Unknown,
}

/// Loads results in any supported format. The limits on tables and rows apply to the total of all that it loads.
#[derive(Default)]
pub struct Reader {
    /// The benchmark that is assumed for a table without a title, from `--benchmark`.
    untitled: Option<Benchmark>,
    /// Whether results that only `ferry report` shows are accepted: stress tests, matrices and raw copy results.
    takes_exhibits: bool,
    tables: usize,
    rows: usize,
}

/// Collects the results and notes of the file that is being read, and counts them against the loader's limits.
struct Reading<'a> {
    reader: &'a mut Reader,
    source: Arc<str>,
    results: Results,
    notes: Notes,
}

impl Reader {
    /// Creates a loader that reads a table without a title as `untitled_benchmark`. With `None`, the benchmark is
    /// inferred from the rest of the log if possible, and otherwise the table is skipped.
    pub fn new(untitled: Option<Benchmark>) -> Self {
        Self { untitled, ..Self::default() }
    }

    /// Makes the loader keep stress tests and matrices, and accept a file that holds only those or raw copy results.
    /// Only `ferry report` shows them.
    pub fn with_exhibits(self) -> Self {
        Self { takes_exhibits: true, ..self }
    }

    /// Loads a file, a directory with all its subdirectories, or standard input if `path` is `-`.
    pub fn path(&mut self, path: &Path) -> Result<Results, ReadError> {
        match path.to_str() {
            Some("-") => self.stream("standard input", io::stdin()),
            _ if path.is_dir() => self.folder(path),
            _ => self.file(path).and_then(|results| self.require_rows(&path.to_string_lossy(), results)),
        }
    }

    /// Loads `input` as if it were a file called `name`. It is an error if the input has no result rows.
    pub fn stream(&mut self, name: &str, input: impl Read) -> Result<Results, ReadError> {
        self.runs(name, input).and_then(|results| self.require_rows(name, results))
    }

    /// Loads `input`, and succeeds even if every run in it aborted before its first row.
    fn runs(&mut self, name: &str, input: impl Read) -> Result<Results, ReadError> {
        let (source, notes) = (clean(name).into(), Notes::default());
        let reading = Reading { reader: self, source, results: Results::default(), notes };
        reading.read(input).map_err(|cause| ReadError { file: clean(name), cause })
    }

    fn has_rows(&self, results: &Results) -> bool {
        results.tables.iter().any(|table| !table.points.is_empty()) || (self.takes_exhibits && results.has_exhibits())
    }

    fn require_rows(&self, name: &str, results: Results) -> Result<Results, ReadError> {
        if self.has_rows(&results) {
            return Ok(results);
        }
        let why = list(results.missing_runs().map(|run| run.reason), 3);
        Err(ReadError { file: clean(name), cause: Cause::NoRows(Contents::Unknown, why) })
    }

    fn file(&mut self, path: &Path) -> Result<Results, ReadError> {
        let open = || match File::open(path)? {
            file if file.metadata()?.len() > MAX_FILE_BYTES => Err(too_long(MAX_FILE_BYTES, "a file")),
            file => Ok(file),
        };
        self.runs(&path.to_string_lossy(), open().map_err(|cause| ReadError::new(path, cause))?)
    }
}

impl Reading<'_> {
    /// Reads the whole input. It is an error if that holds neither result rows nor evidence of a missing run.
    fn read(mut self, input: impl Read) -> Result<Results, Cause> {
        let mut input = input.take(MAX_FILE_BYTES + 1);
        let read = self.read_text(BufReader::with_capacity(1 << 16, decode(&mut input)));
        if input.limit() == 0 {
            return Err(too_long(MAX_FILE_BYTES, "a file"));
        }
        read?;

        let notes = self.notes.finish();
        if !self.reader.has_rows(&self.results) && self.results.missing_runs().next().is_none() {
            let none = "it holds no table of latency, bw, bibw, mbw_mr or multi_lat, from OSU or ferrybench";
            return Err(match notes.is_empty() {
                true => Cause::NoRows(Contents::Unknown, none.into()),
                false => Cause::NoRows(Contents::LeftOut, list(notes, 3)),
            });
        }
        if self.results.tables.last().is_some_and(|last| last.form == Form::Csv && last.has_broken()) {
            self.results.unfinished.push(self.source.clone());
        }
        self.results.notes = notes.iter().map(|note| format!("{}: {note}", self.source)).collect();
        Ok(self.results)
    }

    /// Detects the format from the first 4 KiB, and runs its reader. The log reader detects CSV itself.
    fn read_text(&mut self, mut text: impl BufRead) -> Result<(), Cause> {
        let mut head = Vec::new();
        text.by_ref().take(4096).read_to_end(&mut head)?;
        let text = head.as_slice().chain(text);
        match head.trim_ascii() {
            [] if head.len() < 4096 => Err(Cause::NoRows(Contents::Empty, "it is empty".into())),
            start if record::starts(start) => record::read(self, &whole(text, "a record")?),
            _ => log::read(self, text),
        }
    }

    /// Counts one row, and fails once the total exceeds [`MAX_ROWS`].
    fn count_row(&mut self) -> Result<(), Cause> {
        self.reader.rows += 1;
        if self.reader.rows > MAX_ROWS { Err(beyond(MAX_ROWS, "rows")) } else { Ok(()) }
    }

    /// Adds a finished table, and fails once the total exceeds [`MAX_TABLES`].
    fn keep(&mut self, mut table: Table) -> Result<(), Cause> {
        self.reader.tables += 1;
        table.points.shrink_to_fit();
        self.results.tables.push(table);
        if self.reader.tables > MAX_TABLES { Err(beyond(MAX_TABLES, "tables")) } else { Ok(()) }
    }
}

impl ReadError {
    fn new(path: &Path, cause: Cause) -> Self {
        Self { file: clean(&path.to_string_lossy()), cause }
    }
}

/// Wraps `bytes` in a reader that yields valid UTF-8. A byte order mark selects UTF-16 or is removed, and invalid bytes
/// become U+FFFD.
pub fn decode(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes)
}

/// Reads all of `text` into memory, up to [`MAX_PARSED_BYTES`]. `what` names the format in the error.
fn whole(text: impl Read, what: &str) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    text.take(MAX_PARSED_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_PARSED_BYTES { Err(too_long(MAX_PARSED_BYTES, what)) } else { Ok(bytes) }
}

/// Returns the line rate of `link`, or `None` if `mb_s` is not a plausible positive bandwidth in MB/s.
fn ceiling(link: &str, mb_s: f64) -> Option<Ceiling> {
    (is_figure(mb_s) && mb_s > 0.0).then(|| Ceiling { link: clean(link), mb_s })
}

/// Returns the percent in a lower-case column name such as `p99.9`.
fn percent(name: &str) -> Option<f64> {
    name.strip_prefix('p')?.parse().ok().filter(|percent| (0.0..=100.0).contains(percent))
}

fn too_long(limit: u64, what: &str) -> Cause {
    Cause::Bad(format!("it is longer than the limit of {} MiB for {what}", limit >> 20))
}

fn beyond(limit: usize, noun: &str) -> Cause {
    Cause::Bad(format!("more than the limit of {limit} {noun}; read fewer at a time"))
}
