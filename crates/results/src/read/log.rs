//! Finds printed tables, OSU's and ours, among whatever else a log holds.
//!
//! Each writer's lines are followed apart from the others', so that interleaved output stays apart.

use std::collections::BTreeMap;
use std::io::BufRead;

use itertools::Itertools;

use super::draft::Draft;
use super::rows::Fit;
use super::syntax::{self, Line, Row};
use super::{Cause, Reading, csv, record};
use crate::patterns::patterns;
use crate::text::count;

/// The most writers whose tables are open at once.
const MAX_WRITERS: usize = 4096;

patterns! {
    HALF_A_HEADER = r#"(?i-u)\b(?:benchmark|buffers)[,;\t" ]+(?:buffers|transport)[,;\t" ]+(?:transport|size|value)\b"#;
}

struct Log<'a, 'b> {
    reading: &'a mut Reading<'b>,
    /// By their writers' labels.
    open: BTreeMap<String, Draft>,
    /// The first line of each table that was kept.
    starts: Vec<usize>,
    /// Whether a title or a heading has been seen.
    has_tables: bool,
    /// How many tables were left out for want of a title, and the first line of the first.
    untitled: Option<(usize, usize)>,
    /// What may have been meant as results, if there turn out to be none.
    near_miss: Option<String>,
}

pub(super) fn read(reading: &mut Reading, text: impl BufRead) -> Result<(), Cause> {
    let mut log =
        Log { reading, open: BTreeMap::new(), starts: Vec::new(), has_tables: false, untitled: None, near_miss: None };
    let mut lines = super::lines::Lines::new(text);
    while lines.advance()? {
        let raw = lines.text();
        // The shortest line that matters is a row such as `1 0.5`.
        if raw.len() < 5 {
            continue;
        }
        if let Some(header) = (!log.has_tables).then(|| csv::Header::of(raw)).flatten() {
            return csv::read(log.reading, header, lines.number, lines.rest());
        }
        let line = syntax::plain(raw);
        let (writer, text) = syntax::unwrap(&line);
        // Joining a file that lacks its last line end to another puts a title right after a row.
        let after_row = text.starts_with(|c: char| c.is_ascii_digit()).then(|| text.find('#')).flatten();
        let (row, text) = text.split_at(after_row.unwrap_or(0));
        if !row.is_empty() {
            log.take(writer.clone(), syntax::classify(row.trim_end()), lines.number, true)?;
        }
        let line = syntax::classify(text);
        if !log.has_tables && log.near_miss.is_none() && matches!(line, Line::Noise) {
            log.near_miss = near_miss(text).map(|what| format!("line {} {what}", lines.number));
        }
        log.take(writer, line, lines.number, lines.cut)?;
    }
    log.finish()
}

fn near_miss(text: &str) -> Option<&'static str> {
    if text.starts_with('{') && record::starts(text.as_bytes()) {
        return Some("starts a record among other text; save the record as a file of its own");
    }
    HALF_A_HEADER.is_match(text).then_some("is like the header of our CSV, but lacks one of benchmark, size and value")
}

impl Log<'_, '_> {
    fn take(&mut self, writer: String, line: Line, number: usize, cut: bool) -> Result<(), Cause> {
        let open = self.open.get_mut(&writer);
        let mut draft = match (line, open) {
            (Line::Noise, _) | (Line::Comment(_) | Line::ValidationError(_), None) => return Ok(()),
            (Line::ValidationError(size), Some(draft)) => {
                return match draft.fail(size) {
                    Fit::Added => self.reading.count_row(),
                    // Left out, it would let the table pass.
                    Fit::Doubtful(why) => Err(Cause::Bad(format!("line {number} {why}"))),
                    Fit::Ignored | Fit::Other => Ok(()),
                };
            }
            (Line::Row(row), _) => return self.take_row(writer, &row, number, cut),
            (Line::Title(title), _) => Draft::new(Some(title), number),
            (line, Some(draft)) if draft.takes(&line) => {
                self.has_tables |= matches!(line, Line::Heading(_));
                draft.describe(line);
                return Ok(());
            }
            (line, before) => {
                let mut draft = before.map_or(Draft::new(None, number), |before| before.next(number));
                draft.describe(line);
                draft
            }
        };
        self.has_tables |= draft.is_headed();
        draft.written_by(&writer);
        self.start(writer, draft)
    }

    fn take_row(&mut self, writer: String, row: &Row, number: usize, cut: bool) -> Result<(), Cause> {
        let fit = self.open.get_mut(&writer).map_or(Fit::Other, |draft| draft.add(row, cut));
        match fit {
            Fit::Added => return self.reading.count_row(),
            Fit::Ignored => {}
            Fit::Doubtful(why) => self.reading.notes.add(format!("left out line {number}, {why}")),
            Fit::Other => {
                let mut draft = Draft::new(None, number);
                if let Fit::Added = draft.add(row, cut) {
                    draft.written_by(&writer);
                    self.start(writer, draft)?;
                    return self.reading.count_row();
                }
            }
        }
        Ok(())
    }

    fn start(&mut self, writer: String, draft: Draft) -> Result<(), Cause> {
        if self.open.len() >= MAX_WRITERS {
            self.close_all()?;
        }
        self.open.insert(writer, draft).map_or(Ok(()), |before| self.close(before))
    }

    fn close(&mut self, draft: Draft) -> Result<(), Cause> {
        let (start, rows, untitled) = (draft.start, draft.rows(), draft.is_untitled());
        match draft.finish(&self.reading.source, self.reading.reader.untitled) {
            Ok(table) => {
                self.starts.push(start);
                return self.reading.keep(table);
            }
            Err(Some(why)) => self.reading.notes.add(why),
            Err(None) if untitled => self.untitled.get_or_insert((0, start)).0 += 1,
            Err(None) => {}
        }
        self.reading.reader.rows -= rows;
        Ok(())
    }

    fn close_all(&mut self) -> Result<(), Cause> {
        let open = std::mem::take(&mut self.open).into_values();
        open.sorted_by_key(|draft| draft.start).try_for_each(|draft| self.close(draft))
    }

    fn finish(mut self) -> Result<(), Cause> {
        self.close_all()?;
        if let Some((tables, line)) = self.untitled {
            let tables = count(tables, "table");
            self.reading
                .notes
                .add(format!("left out {tables} with no title, from line {line}; --benchmark says what ran"));
        }
        self.near_miss.into_iter().filter(|_| self.starts.is_empty()).for_each(|what| self.reading.notes.add(what));
        let tables = self.starts.into_iter().zip(std::mem::take(&mut self.reading.results.tables));
        self.reading.results.tables = tables.sorted_by_key(|(start, _)| *start).map(|(_, table)| table).collect();
        Ok(())
    }
}
