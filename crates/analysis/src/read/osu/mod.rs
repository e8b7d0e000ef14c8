//! Reads logs that contain tables printed by the OSU micro-benchmarks or by ferrybench, among any other output.
//!
//! Each line is split into segments (`segments`), and each segment is classified (`syntax`). Titles, headings and rows
//! go to `open_tables`, or to `grid` if the table has one column for each run. All other text goes to `context`, which
//! tracks commands and crash messages. At the end of the log, `finalize` matches the tables with the commands.

mod command;
mod context;
mod ferrybench_header;
mod finalize;
mod grid;
mod launcher;
mod open_tables;
mod rows;
mod segments;
mod shell;
mod syntax;
mod table_builder;
mod untitled;

use std::io::BufRead;

use ferrybench_record::patterns;

use self::context::ContextEvent;
use self::grid::GridParser;
use self::open_tables::OpenTables;
use self::rows::LinePosition;
pub(crate) use self::rows::parse_pass_fail;
use self::segments::{Panes, Segment};
use self::syntax::LogLine;
use self::table_builder::TableBuilder;
use super::lines::LineReader;
use super::prefixes::LogStream;
use super::{FileSink, MAX_TABLES, ReadErrorKind, count_limit_error, csv, prefixes, record};

patterns! {
    /// Matches the start of a damaged row: a size followed by OSU's padding, or by a decimal number later in the line.
    INTERRUPTED_ROW = r"^([0-9]+)(?:  |\s.*[0-9]\.[0-9])";
    /// Matches a line that has some of the column names of ferrybench's CSV format.
    PARTIAL_CSV_HEADER = r#"(?i-u)\b(?:benchmark|buffers)[,;\t" ]+(?:buffers|transport)[,;\t" ]+(?:transport|size|value)\b"#;
    /// Matches a size and a value in a format that OSU does not print, such as `1,024  2.50` or `8;2,50`.
    MALFORMED_ROW = r#"^"?[0-9][0-9,.']*(?: ?[KMG]?i?B?)"?[\s,;]+"?[-+]?[0-9][0-9,']*[.,][0-9]+(?:$|[\s,;"])"#;
}

/// The state of parsing one log.
struct LogParser<'a, 'b> {
    tables: OpenTables<'a, 'b>,
    panes: Panes,
    grids: GridParser,
    /// A note about the first line that resembled a record or a CSV header. It is shown only if no table is found.
    format_hint: Option<String>,
}

/// Reads the tables of a log. If a CSV header comes before any title or heading, the rest is read as CSV instead.
pub(super) fn read(sink: &mut FileSink, text: impl BufRead) -> Result<(), ReadErrorKind> {
    let mut log = LogParser {
        tables: OpenTables::new(sink),
        panes: Panes::default(),
        grids: GridParser::default(),
        format_hint: None,
    };
    let mut lines = LineReader::new(text);
    while lines.advance()? {
        let (raw, position) =
            (lines.text(), LinePosition { line: lines.line_number, is_unterminated: lines.is_unterminated });
        if raw.len() < 2 {
            continue;
        }
        if let Some(header) = (!log.tables.has_seen_header).then(|| csv::CsvHeader::parse(raw)).flatten() {
            return csv::read(log.tables.sink, header, lines.line_number, lines.into_rest());
        }
        let line = prefixes::normalize(raw);
        let has_tables = match prefixes::split_open_mpi_tags(&line) {
            Some(parts) => parts
                .iter()
                .try_fold(false, |any, part| Ok::<_, ReadErrorKind>(log.parse_line(part, position)? || any))?,
            None => log.parse_line(&line, position)?,
        };
        log.tables.budget.charge_bytes(log.tables.context.take_exported_bytes())?;
        if has_tables && lines.is_truncated() {
            log.tables.sink.notes.add(format!("left out the end of line {}, which is too long", position.line));
        }
    }
    log.grids.close(&mut log.tables)?;
    let LogParser { tables, format_hint, .. } = log;
    if !tables.finish()? {
        format_hint.into_iter().for_each(|what| sink.notes.add(what));
    }
    Ok(())
}

impl LogParser<'_, '_> {
    /// Parses one line, and returns whether it held part of a table.
    fn parse_line(&mut self, line: &str, position: LinePosition) -> Result<bool, ReadErrorKind> {
        if self.grids.try_parse_line(line, position.line, &mut self.tables)? {
            return Ok(true);
        }
        let mut segments = segments::split(line);
        if self.panes.assign(line, &mut segments) {
            self.tables.close_where(|stream| stream.pane > 0)?;
        }
        let (mut has_tables, mut previous_stream) = (false, None::<LogStream>);
        let mut segments = segments.into_iter().peekable();
        while let Some(mut segment) = segments.next() {
            // When a terminal joins the lines of one stream, only the first may still have its label.
            let is_unlabeled_row =
                segment.stream == LogStream::default() && matches!(segment.line, LogLine::PrintedRow(_));
            if let Some(previous_stream) =
                previous_stream.take().filter(|_| is_unlabeled_row && self.tables.table_of(&segment.stream).is_none())
            {
                segment.stream = previous_stream;
            }
            if matches!(segment.line, LogLine::Noise) {
                let is_prefix = |next: &Segment| {
                    next.unknown_prefix.is_some() && !matches!(&next.line, LogLine::PrintedRow(row) if !row.is_aligned)
                };
                if !segments.peek().is_some_and(is_prefix) {
                    self.handle_noise(&segment, position)?;
                }
                continue;
            }
            // Another process may have written into a line of a table, so such lines are searched for messages too.
            let other_text = match &segment.line {
                LogLine::Comment(_) => (!self.is_in_ferrybench_table(&segment)).then_some(segment.text),
                LogLine::PrintedRow(row) => (!row.cells.iter().all(|cell| is_result_cell(cell))).then_some(""),
                LogLine::Heading(_) | LogLine::Title(_) => Some(""),
                _ => None,
            };
            has_tables |= !matches!(segment.line, LogLine::Comment(_));
            previous_stream = (!segment.stream.labels.is_empty()).then(|| segment.stream.clone());
            let raw = segment.raw;
            self.route_segment(segment, position)?;
            if let Some(text) = other_text {
                self.handle_other_text(
                    raw,
                    text,
                    previous_stream.as_ref().unwrap_or(&LogStream::default()),
                    position.line,
                )?;
            }
        }
        Ok(has_tables)
    }

    fn is_in_ferrybench_table(&self, segment: &Segment) -> bool {
        self.tables.table_of(&segment.full_stream()).is_some_and(TableBuilder::is_ferrybench)
    }

    /// Handles a segment that was not recognized as part of a table.
    fn handle_noise(&mut self, segment: &Segment, position: LinePosition) -> Result<(), ReadErrorKind> {
        // Every `#` line of a ferrybench header matters, so look for one behind an unknown logger prefix.
        if let Some(comment) = segment.embedded_comment().filter(|comment| self.is_in_ferrybench_table(comment)) {
            return self.route_segment(comment, position);
        }
        self.note_unparsed_text(segment, position.line);
        self.handle_other_text(segment.raw, segment.text, &segment.stream, position.line)
    }

    /// Passes part of a table to the grid parser, or else to the open table of its stream.
    fn route_segment(&mut self, segment: Segment, position: LinePosition) -> Result<(), ReadErrorKind> {
        let stream = self.tables.owning_stream(&segment);
        if self.grids.try_consume_segment(&segment, &stream, position.line, &mut self.tables)? {
            return Ok(());
        }
        self.tables.add_segment(stream, segment, position)
    }

    /// Adds a note if unparsed text looks like a row. Before the first table, looks for a record or a CSV header.
    fn note_unparsed_text(&mut self, segment: &Segment, line_number: usize) {
        let text = segment.text;
        if self.tables.has_seen_header {
            let builder = || self.tables.table_of(&segment.stream).filter(|builder| builder.is_supported());
            // Another process may have written between a size and its value.
            let is_next_size = |builder: &TableBuilder| {
                let size = INTERRUPTED_ROW.captures(text).and_then(|found| found[1].parse::<usize>().ok());
                builder
                    .rows
                    .points
                    .last()
                    .map_or(builder.has_title_or_heading() && size.is_some_and(|size| size <= 1), |last| {
                        size == Some(last.size.saturating_mul(2).max(1))
                    })
            };
            if text.starts_with(|c: char| c.is_ascii_digit() || c == '"')
                && builder().is_some_and(|builder| MALFORMED_ROW.is_match(text) || is_next_size(builder))
            {
                self.tables
                    .sink
                    .notes
                    .add(format!("left out line {line_number}, which is not written as OSU writes a row"));
            }
        } else if self.format_hint.is_none() {
            self.format_hint = format_hint(text).map(|what| format!("line {line_number} {what}"));
        }
    }

    /// Passes other text to the context, and applies any command, crash or warning in it to the open tables. `text` is
    /// `line` without its prefixes.
    fn handle_other_text(
        &mut self,
        line: &str,
        text: &str,
        stream: &LogStream,
        line_number: usize,
    ) -> Result<(), ReadErrorKind> {
        let earlier_commands = self.tables.context.runs.len();
        match self.tables.context.parse_line(line, text, stream, line_number) {
            Some(ContextEvent::Crash(crash)) => self.tables.record_crash(stream, crash),
            Some(ContextEvent::NetworkWarning(quote)) => self.tables.record_network_warning(stream, quote),
            Some(ContextEvent::Command) => {
                let commands = &self.tables.context.runs;
                if commands.len() > MAX_TABLES {
                    return Err(count_limit_error(MAX_TABLES, "commands"));
                }
                self.tables.budget.charge(
                    commands[earlier_commands..]
                        .iter()
                        .flat_map(|command| command.facts.values().chain(&command.host_label)),
                )?;
                self.grids.close(&mut self.tables)?;
                self.tables.end_run(stream)?;
            }
            None => {}
        }
        Ok(())
    }
}

fn is_result_cell(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') || parse_pass_fail(word).is_some()
}

/// Returns a hint for the user if `text` looks like a record inside a log, or like an incomplete CSV header.
fn format_hint(text: &str) -> Option<&'static str> {
    if text.starts_with('{') && record::is_record_start(text.as_bytes()) {
        return Some("starts a record among other text; save the record as a file of its own");
    }
    PARTIAL_CSV_HEADER
        .is_match(text)
        .then_some("is like the header of our CSV, but lacks one of benchmark, size and value")
}
