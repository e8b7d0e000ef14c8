//! Reads results in every form: our record, our CSV, our printed tables, and OSU's.
//!
//! A file's contents say which it is, and its name does not.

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
/// A record or a CSV is parsed in memory.
const MAX_PARSED_BYTES: u64 = 256 << 20;
const MAX_TABLES: usize = 250_000;
const MAX_ROWS: usize = 5_000_000;

/// Why a file gave no results.
#[derive(Debug, thiserror::Error)]
#[error("{file}: {cause}")]
pub struct ReadError {
    file: String,
    cause: Cause,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("no rows to read: {1}")]
    NoRows(Contents, String),
    #[error("{0}")]
    Bad(String),
    #[error("{0}")]
    Io(#[from] io::Error),
}

/// What a file that has no rows holds instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Contents {
    Empty,
    /// Results that are not read, such as those of another of OSU's tests.
    LeftOut,
    Unknown,
}

/// Reads files, within limits that hold for all of them together.
#[derive(Default)]
pub struct Reader {
    /// The benchmark of a table that has no title.
    untitled: Option<Benchmark>,
    takes_exhibits: bool,
    tables: usize,
    rows: usize,
}

/// One file, as far as it has been read.
struct Reading<'a> {
    reader: &'a mut Reader,
    source: Arc<str>,
    results: Results,
    notes: Notes,
}

impl Reader {
    /// A table that has no title is read as one of the `untitled` benchmark, or else left out.
    pub fn new(untitled: Option<Benchmark>) -> Self {
        Self { untitled, ..Self::default() }
    }

    /// Keeps hunts and matrices too, and accepts a file that holds only those or floors. Only a report shows them.
    pub fn with_exhibits(self) -> Self {
        Self { takes_exhibits: true, ..self }
    }

    /// A file, standard input as `-`, or all results in a folder and those below it.
    pub fn path(&mut self, path: &Path) -> Result<Results, ReadError> {
        match path.to_str() {
            Some("-") => self.stream("standard input", io::stdin()),
            _ if path.is_dir() => self.folder(path),
            _ => self.file(path).and_then(|results| self.require_rows(&path.to_string_lossy(), results)),
        }
    }

    /// What `input` holds, as if it were a file of this name.
    pub fn stream(&mut self, name: &str, input: impl Read) -> Result<Results, ReadError> {
        self.runs(name, input).and_then(|results| self.require_rows(name, results))
    }

    /// The same, even if each of its runs broke before the first row.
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

    /// Counts a row against the limit.
    fn count_row(&mut self) -> Result<(), Cause> {
        self.reader.rows += 1;
        if self.reader.rows > MAX_ROWS { Err(beyond(MAX_ROWS, "rows")) } else { Ok(()) }
    }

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

/// Bytes as UTF-8 text.
pub fn decode(bytes: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(bytes)
}

fn whole(text: impl Read, what: &str) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    text.take(MAX_PARSED_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_PARSED_BYTES { Err(too_long(MAX_PARSED_BYTES, what)) } else { Ok(bytes) }
}

/// None unless a link can have it.
fn ceiling(link: &str, mb_s: f64) -> Option<Ceiling> {
    (is_figure(mb_s) && mb_s > 0.0).then(|| Ceiling { link: clean(link), mb_s })
}

/// The percent that a column's name such as `p99.9` stands for.
fn percent(name: &str) -> Option<f64> {
    name.strip_prefix('p')?.parse().ok().filter(|percent| (0.0..=100.0).contains(percent))
}

fn too_long(limit: u64, what: &str) -> Cause {
    Cause::Bad(format!("it is longer than the limit of {} MiB for {what}", limit >> 20))
}

fn beyond(limit: usize, noun: &str) -> Cause {
    Cause::Bad(format!("more than the limit of {limit} {noun}; read fewer at a time"))
}
