//! Splits a line of a log into segments, each of which is one title, heading, row or stretch of other text.
//!
//! A line can hold several segments, because terminals join lines by padding them and people paste runs side by side.
//! A table line can also follow a prefix of unknown format. Each of the side-by-side positions is called a pane.

use itertools::Itertools;

use super::marks::{self, Writer};
use crate::patterns::patterns;
use crate::read::rows::verdict;
use crate::read::syntax::{self, Line};

/// How many bytes are examined to decide whether a new segment starts at a position within a line.
const LONGEST_PREFIX: usize = 256;
/// A gap of at least this many spaces is terminal padding, and not the end of a prefix.
const PADDING: &str = "        ";
const WIDER_THAN_A_CELL: &str = "                        ";
/// The maximum number of side-by-side tables.
const MAX_LANES: usize = 64;
const TAB_STOP: usize = 8;

macro_rules! header {
    () => {
        r"#\s*(?i:OSU\s|OMB[ -]Py|ferrybench\s|Size\s|Datatype:|Send Buffer on|\[ pairs:)"
    };
}

patterns! {
    STARTS_HEADER = concat!("(?-u)^", header!());
    STARTS_ROW = r"(?-u)^[0-9]+\s+[0-9]+\.[0-9]";
    /// Matches, anywhere in a line, a header line, a widely spaced row, or any row at the end of the line.
    EMBEDDED = concat!("(?-u)", header!(), r"|[0-9]+ {4,}[0-9]+\.[0-9]{2}|[0-9]+\s+[0-9]+\.[0-9]{2}(?:\s+(?:Pass|Fail))?$");
}

/// A part of a line that is one title, heading, row or stretch of other text.
pub(super) struct Piece<'a> {
    pub(super) writer: Writer,
    pub(super) text: &'a str,
    /// The text including its known prefixes.
    pub(super) raw: &'a str,
    pub(super) line: Line<'a>,
    /// The text before the segment, if it may be a prefix of unknown format.
    pub(super) prefix: Option<&'a str>,
    /// Whether unrecognized text precedes the segment, so that it may be a quotation and not real output.
    pub(super) is_embedded: bool,
}

/// Splits a line into its segments, from left to right.
pub(super) fn split(mut rest: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::with_capacity(1);
    while !rest.is_empty() {
        let (writer, text) = marks::unwrap(rest);
        let mut piece = Piece::first_of(text, writer);
        let raw = rest;
        piece.raw = &raw[..offset(raw, text) + piece.text.len()];
        rest = &text[piece.text.len()..];
        if let Some(start) = piece.embedded() {
            let before = &text[..start];
            let mut inner = Piece::first_of(&text[start..], piece.writer.clone());
            let is_prefix = before.ends_with([' ', '\t', ':', ']', ')', '|', '>', '"']) && !before.ends_with(PADDING);
            (inner.prefix, inner.is_embedded) = (is_prefix.then_some(before), true);
            rest = &text[start + inner.text.len()..];
            pieces.push(Piece {
                text: before.trim_end(),
                raw: &raw[..offset(raw, text) + start],
                line: Line::Noise,
                ..piece
            });
            piece = inner;
        }
        pieces.push(piece);
    }
    pieces
}

impl<'a> Piece<'a> {
    /// Returns the first segment of `text`, whose prefixes have already been stripped.
    fn first_of(text: &'a str, writer: Writer) -> Self {
        let end = if text.starts_with(|c: char| c.is_ascii_digit()) { end_of_row(text) } else { end_of_header(text) };
        let text = text[..end.unwrap_or(text.len())].trim_end();
        Self { writer, text, raw: text, line: syntax::classify(text), prefix: None, is_embedded: false }
    }

    /// Returns the `# ` comment within this segment, treating the text before it as a prefix of unknown format.
    pub(super) fn comment_within(&self) -> Option<Self> {
        let (prefix, text) = self.text.split_at(self.text.contains('#').then(|| self.text.find("# "))??);
        Some(Self { prefix: Some(prefix), ..Self::first_of(text, self.writer.clone()) })
    }

    /// Returns the segment's stream, extended by any prefix of unknown format.
    pub(super) fn full_writer(&self) -> Writer {
        self.prefix.map_or_else(|| self.writer.clone(), |prefix| self.writer.behind(prefix))
    }

    /// Returns the byte offset at which a header line or a row starts inside a segment of other text.
    fn embedded(&self) -> Option<usize> {
        let is_open = match &self.line {
            Line::Row(row) => !row.cells[0].contains('.') || STARTS_HEADER.is_match(after_hash(self.text)),
            line => matches!(line, Line::Noise | Line::Comment(_)),
        };
        // Digits that follow a letter or a size may be part of something else, unless they have OSU's alignment.
        let is_whole = |&start: &usize| {
            let (before, text) = self.text.split_at(start);
            let is_apart = !before.ends_with(char::is_alphanumeric) && !matches!(self.line, Line::Row(_));
            match text.starts_with('#') {
                true => !matches!(syntax::classify(head(text)), Line::Comment(_)),
                false => !before.ends_with(['.', ',']) && (is_apart || syntax::is_laid_out(text)),
            }
        };
        // Most unrelated lines fail this test, which is several times faster than the regular expression.
        let may_match = || {
            let has_figure = self.text.ends_with(|c: char| c.is_ascii_digit()) || self.text.contains("    ");
            has_figure || self.text.contains('#') || self.text.ends_with("Pass") || self.text.ends_with("Fail")
        };
        let found = (is_open && may_match()).then(|| EMBEDDED.find_iter(self.text))?;
        found.map(|found| found.start()).filter(|&start| start > 0).find(is_whole)
    }
}

fn after_hash(text: &str) -> &str {
    text.find('#').map_or("", |hash| &text[hash..])
}

/// Returns at most [`LOOKAHEAD_BYTES`] of `text`, so that a long line is not searched in full at each of its gaps.
fn head(text: &str) -> &str {
    &text[..(0..=LONGEST_PREFIX.min(text.len())).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0)]
}

fn starts_piece(text: &str) -> bool {
    let (_, text) = marks::unwrap(head(text));
    text.starts_with("# ") || STARTS_HEADER.is_match(text) || STARTS_ROW.is_match(text)
}

/// Returns the words of `text`, each with its byte offset.
fn words(text: &str) -> impl Iterator<Item = (usize, &str)> {
    text.split_ascii_whitespace().map(move |word| (offset(text, word), word))
}

/// Returns the byte offset of `part`, which must be a subslice of `whole`.
fn offset(whole: &str, part: &str) -> usize {
    part.as_ptr().addr() - whole.as_ptr().addr()
}

fn follows_wide_gap(text: &str, at: usize) -> bool {
    text[..at].ends_with("  ") || text[..at].trim_end_matches(' ').ends_with('\t')
}

/// Returns the byte offset at which the row at the start of `text` ends, if another segment follows it.
fn end_of_row(text: &str) -> Option<usize> {
    let mut has_remark = false;
    for (number, (at, word)) in words(text).enumerate().skip(1) {
        let point = word.bytes().position(|byte| !byte.is_ascii_digit());
        let figure = point
            .filter(|&point| point > 0 && word.as_bytes()[point] == b'.')
            .map(|point| point + 1 + word[point + 1..].bytes().take_while(u8::is_ascii_digit).take(2).count());
        let cell = figure.or_else(|| word.get(..4).and_then(verdict).map(|_| 4)).filter(|_| !has_remark);
        match cell {
            Some(end) if end == word.len() => {}
            // A row that lost its newline runs into the next row. Extra decimal digits alone do not prove that.
            Some(end) => {
                let rest = &text[at + end..];
                let is_next = match rest.split_ascii_whitespace().next().is_some_and(|word| word.parse::<u64>().is_ok())
                {
                    true => syntax::is_laid_out(rest) && syntax::is_laid_out(&text[..at + end]),
                    false => starts_piece(rest),
                };
                if is_next {
                    return Some(at + end);
                }
                has_remark |= word.parse::<f64>().is_err();
            }
            None if number == 1 => return None,
            None => {
                let is_apart = follows_wide_gap(text, at);
                if word.starts_with('#')
                    || text[..at].ends_with(WIDER_THAN_A_CELL)
                    || ((is_apart || !has_remark) && starts_piece(&text[at..]))
                    || (is_apart && point.is_some() && EMBEDDED.is_match(head(&text[at..])))
                {
                    return Some(at);
                }
                has_remark |= point.is_some();
            }
        }
    }
    None
}

/// Returns the byte offset at which the header line or comment at the start of `text` ends, if another segment follows.
fn end_of_header(text: &str) -> Option<usize> {
    let is_header = text.starts_with("# ") || STARTS_HEADER.is_match(text) || text.starts_with("Size ");
    let mut words = is_header.then(|| words(text))?.skip(if text.starts_with('#') { 2 } else { 1 });
    words.find_map(|(at, word)| {
        let glued = word.find('#').map(|hash| at + hash).filter(|&hash| STARTS_HEADER.is_match(&text[hash..]));
        let may_start = follows_wide_gap(text, at) || text[..at].ends_with(") ");
        (may_start && starts_piece(&text[at..])).then_some(at).or(glued)
    })
}

/// The horizontal positions of tables that are printed side by side. It is empty while there is only one table.
#[derive(Default)]
pub(super) struct Lanes {
    places: Vec<usize>,
    /// The stream of the segment that started each pane.
    writers: Vec<Writer>,
    /// Whether positions are counted in tabs, as in the output of `paste`, instead of in character columns.
    by_tabs: bool,
}

impl Lanes {
    /// Assigns each segment of a line to a pane. Returns true if the line ends the side-by-side layout.
    pub(super) fn assign(&mut self, line: &str, pieces: &mut [Piece]) -> bool {
        if self.places.is_empty() && pieces.len() < 2 {
            return false;
        }
        let mut parts: Vec<_> = pieces.iter_mut().filter(|piece| !matches!(piece.line, Line::Noise)).collect();
        let starts = parts.len() <= MAX_LANES && parts.windows(2).any(|pair| is_beside(pair[0], pair[1], self));
        if starts && parts.len() >= self.places.len() {
            self.by_tabs = line[offset(line, parts[0].text)..offset(line, parts[1].text)].contains('\t');
            self.places = parts.iter().map(|piece| self.place(line, piece)).collect();
            self.writers = parts.iter().map(|piece| piece.writer.clone()).collect();
        }
        if self.places.is_empty() {
            return false;
        }
        let (is_full, mut free) = (parts.len() == self.places.len(), 0);
        for piece in parts.iter_mut().take(MAX_LANES) {
            let place = self.place(line, piece);
            let nearest = (free..self.places.len()).min_by_key(|&lane| self.places[lane].abs_diff(place));
            // A label that only one pane has, other than the first, is more reliable than the position.
            let by_label = self.writers.iter().positions(|writer| *writer == piece.writer).exactly_one().ok();
            let by_label = by_label.filter(|&lane| lane > 0 && !piece.writer.labels.is_empty());
            let lane = by_label.or(nearest.filter(|_| !is_full)).unwrap_or(free);
            // Once the left table has ended, the label of the whole line directly precedes the right table.
            let has_label_of_line = free == 0 && lane > 0 && piece.writer.labels.starts_with(&self.writers[0].labels);
            if let Some(writer) = self.writers.get(lane).filter(|_| has_label_of_line) {
                piece.writer = writer.clone();
            }
            (piece.writer.lane, free) = (lane, lane + 1);
        }
        let has_ended = matches!(&parts[..], [Piece { line: Line::Title(_), writer: Writer { lane: 0, .. }, .. }]);
        if has_ended {
            self.places.clear();
        }
        has_ended
    }

    fn place(&self, line: &str, piece: &Piece) -> usize {
        let before = line[..offset(line, piece.text)].chars();
        match self.by_tabs {
            true => before.filter(|&c| c == '\t').count(),
            false => {
                before.fold(0, |column, c| if c == '\t' { (column / TAB_STOP + 1) * TAB_STOP } else { column + 1 })
            }
        }
    }
}

/// Returns whether two neighboring segments cannot be consecutive lines of one table, and so must be side by side.
fn is_beside(left: &Piece, right: &Piece, lanes: &Lanes) -> bool {
    match (&left.line, &right.line) {
        (Line::Title(_), Line::Title(_)) | (Line::Heading(_), Line::Heading(_)) => true,
        (Line::Row(first), Line::Row(second)) => {
            lanes.places.is_empty() && second.size <= first.size && left.writer == right.writer
        }
        _ => false,
    }
}
