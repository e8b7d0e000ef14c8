//! Reads logs that contain tables printed by the OSU micro-benchmarks or by ferrybench, among any other output.
//!
//! Each line is split into segments (`segments`), and each segment is classified (`syntax`). Titles, headings and rows
//! go to `open_tables`, or to `grid` if the table has one column for each run. All other text goes to `context`, which
//! tracks commands and crash messages. At the end of the log, `finalize` matches the tables with the commands.

mod command;
mod context;
mod grid;
mod launch;
mod marks;
mod outcome;
mod pieces;
mod shell;
mod tables;
mod trouble;
mod untitled;

use std::io::BufRead;

use self::context::Event;
use self::grid::Grids;
use self::marks::Writer;
use self::pieces::{Lanes, Piece};
use self::tables::Tables;
pub(super) use self::trouble::death;
use super::draft::Draft;
use super::lines::Lines;
use super::rows::{Place, verdict};
use super::syntax::Line;
use super::{Cause, MAX_TABLES, Reading, beyond, csv, record};
use crate::patterns::patterns;

patterns! {
    /// Matches the start of a damaged row: a size followed by OSU's padding, or by a decimal number later in the line.
    CUT_ROW = r"^([0-9]+)(?:  |\s.*[0-9]\.[0-9])";
    /// Matches a line that has some of the column names of ferrybench's CSV format.
    HALF_A_HEADER = r#"(?i-u)\b(?:benchmark|buffers)[,;\t" ]+(?:buffers|transport)[,;\t" ]+(?:transport|size|value)\b"#;
    /// Matches a size and a value in a format that OSU does not print, such as `1,024  2.50` or `8;2,50`.
    LIKE_A_ROW = r#"^"?[0-9][0-9,.']*(?: ?[KMG]?i?B?)"?[\s,;]+"?[-+]?[0-9][0-9,']*[.,][0-9]+(?:$|[\s,;"])"#;
}

/// The state of parsing one log.
struct Log<'a, 'b> {
    tables: Tables<'a, 'b>,
    lanes: Lanes,
    grids: Grids,
    /// A note about the first line that resembled a record or a CSV header. It is shown only if no table is found.
    near_miss: Option<String>,
}

/// Reads the tables of a log. If a CSV header comes before any title or heading, the rest is read as CSV instead.
pub(super) fn read(reading: &mut Reading, text: impl BufRead) -> Result<(), Cause> {
    let mut log =
        Log { tables: Tables::new(reading), lanes: Lanes::default(), grids: Grids::default(), near_miss: None };
    let mut lines = Lines::new(text);
    while lines.advance()? {
        let (raw, place) = (lines.text(), Place { line: lines.number, cut: lines.cut });
        if raw.len() < 2 {
            continue;
        }
        if let Some(header) = (!log.tables.any_headed).then(|| csv::Header::of(raw)).flatten() {
            return csv::read(log.tables.reading, header, lines.number, lines.rest());
        }
        let line = marks::plain(raw);
        let has_tables = match marks::untangle(&line) {
            Some(parts) => {
                parts.iter().try_fold(false, |any, part| Ok::<_, Cause>(log.read_line(part, place)? || any))?
            }
            None => log.read_line(&line, place)?,
        };
        log.tables.budget.spend_bytes(log.tables.context.take_exported_bytes())?;
        if has_tables && lines.is_shortened() {
            log.tables.reading.notes.add(format!("left out the end of line {}, which is too long", place.line));
        }
    }
    log.grids.close(&mut log.tables)?;
    let Log { tables, near_miss, .. } = log;
    if !tables.finish()? {
        near_miss.into_iter().for_each(|what| reading.notes.add(what));
    }
    Ok(())
}

impl Log<'_, '_> {
    /// Parses one line, and returns whether it held part of a table.
    fn read_line(&mut self, line: &str, place: Place) -> Result<bool, Cause> {
        if self.grids.read_line(line, place.line, &mut self.tables)? {
            return Ok(true);
        }
        let mut pieces = pieces::split(line);
        if self.lanes.assign(line, &mut pieces) {
            self.tables.close_where(|writer| writer.lane > 0)?;
        }
        let (mut has_tables, mut left) = (false, None::<Writer>);
        let mut pieces = pieces.into_iter().peekable();
        while let Some(mut piece) = pieces.next() {
            // When a terminal joins the lines of one stream, only the first may still have its label.
            let is_orphan = piece.writer == Writer::default() && matches!(piece.line, Line::Row(_));
            if let Some(left) = left.take().filter(|_| is_orphan && self.tables.of(&piece.writer).is_none()) {
                piece.writer = left;
            }
            if matches!(piece.line, Line::Noise) {
                let is_prefix =
                    |next: &Piece| next.prefix.is_some() && !matches!(&next.line, Line::Row(row) if !row.laid_out);
                if !pieces.peek().is_some_and(is_prefix) {
                    self.read_noise(&piece, place)?;
                }
                continue;
            }
            // Another process may have written into a line of a table, so such lines are searched for messages too.
            let other_text = match &piece.line {
                Line::Comment(_) => (!self.is_ours(&piece)).then_some(piece.text),
                Line::Row(row) => (!row.cells.iter().all(|cell| is_cell(cell))).then_some(""),
                Line::Heading(_) | Line::Title(_) => Some(""),
                _ => None,
            };
            has_tables |= !matches!(piece.line, Line::Comment(_));
            left = (!piece.writer.labels.is_empty()).then(|| piece.writer.clone());
            let raw = piece.raw;
            self.take(piece, place)?;
            if let Some(text) = other_text {
                self.read_text(raw, text, left.as_ref().unwrap_or(&Writer::default()), place.line)?;
            }
        }
        Ok(has_tables)
    }

    fn is_ours(&self, piece: &Piece) -> bool {
        self.tables.of(&piece.full_writer()).is_some_and(Draft::is_ours)
    }

    /// Handles a segment that was not recognized as part of a table.
    fn read_noise(&mut self, piece: &Piece, place: Place) -> Result<(), Cause> {
        // Every `#` line of a ferrybench header matters, so look for one behind an unknown logger prefix.
        if let Some(comment) = piece.comment_within().filter(|comment| self.is_ours(comment)) {
            return self.take(comment, place);
        }
        self.check_noise(piece, place.line);
        self.read_text(piece.raw, piece.text, &piece.writer, place.line)
    }

    /// Passes part of a table to the grid parser, or else to the open table of its stream.
    fn take(&mut self, piece: Piece, place: Place) -> Result<(), Cause> {
        let writer = self.tables.owner(&piece);
        if self.grids.take(&piece, &writer, place.line, &mut self.tables)? {
            return Ok(());
        }
        self.tables.take(writer, piece, place)
    }

    /// Adds a note if unparsed text looks like a row. Before the first table, looks for a record or a CSV header.
    fn check_noise(&mut self, piece: &Piece, number: usize) {
        let text = piece.text;
        if self.tables.any_headed {
            let draft = || self.tables.of(&piece.writer).filter(|draft| draft.is_read());
            // Another process may have written between a size and its value.
            let is_next_size = |draft: &Draft| {
                let size = CUT_ROW.captures(text).and_then(|found| found[1].parse::<usize>().ok());
                draft.rows.points.last().map_or(draft.is_headed() && size.is_some_and(|size| size <= 1), |last| {
                    size == Some(last.size.saturating_mul(2).max(1))
                })
            };
            if text.starts_with(|c: char| c.is_ascii_digit() || c == '"')
                && draft().is_some_and(|draft| LIKE_A_ROW.is_match(text) || is_next_size(draft))
            {
                self.tables
                    .reading
                    .notes
                    .add(format!("left out line {number}, which is not written as OSU writes a row"));
            }
        } else if self.near_miss.is_none() {
            self.near_miss = near_miss(text).map(|what| format!("line {number} {what}"));
        }
    }

    /// Passes other text to the context, and applies any command, crash or warning in it to the open tables. `text` is
    /// `line` without its prefixes.
    fn read_text(&mut self, line: &str, text: &str, writer: &Writer, number: usize) -> Result<(), Cause> {
        let known = self.tables.context.runs.len();
        match self.tables.context.read(line, text, writer, number) {
            Some(Event::Death(death)) => self.tables.take_death(writer, death),
            Some(Event::NetworkWarning(quote)) => self.tables.take_network_warning(writer, quote),
            Some(Event::Command) => {
                let runs = &self.tables.context.runs;
                if runs.len() > MAX_TABLES {
                    return Err(beyond(MAX_TABLES, "commands"));
                }
                self.tables.budget.spend(runs[known..].iter().flat_map(|run| run.facts.values().chain(&run.label)))?;
                self.grids.close(&mut self.tables)?;
                self.tables.end_run(writer)?;
            }
            None => {}
        }
        Ok(())
    }
}

fn is_cell(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') || verdict(word).is_some()
}

/// Returns a hint for the user if `text` looks like a record inside a log, or like an incomplete CSV header.
fn near_miss(text: &str) -> Option<&'static str> {
    if text.starts_with('{') && record::starts(text.as_bytes()) {
        return Some("starts a record among other text; save the record as a file of its own");
    }
    HALF_A_HEADER.is_match(text).then_some("is like the header of our CSV, but lacks one of benchmark, size and value")
}
