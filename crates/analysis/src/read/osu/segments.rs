//! Splits a line of a log into segments, each of which is one title (`# OSU ...`), column heading (`# Size ...`), row
//! or stretch of other text.
//!
//! A line can hold several segments, because terminals join lines by padding them and people paste runs side by side.
//! A table line can also follow a prefix of unknown format. Each of the side-by-side positions is called a pane.

use ferrybench_record::patterns;
use itertools::Itertools;

use super::syntax::{self, LineKind};
use crate::read::format::LogLine;
use crate::read::log::prefixes::{self, LogStream};
use crate::read::numbers::parse_pass_fail;

/// How many bytes are examined to decide whether a new segment starts at a position within a line.
const LOOKAHEAD_BYTES: usize = 256;
/// A gap of at least this many spaces is terminal padding, and not the end of a prefix.
const PADDING: &str = "        ";
const WIDER_THAN_A_CELL: &str = "                        ";
/// The maximum number of side-by-side tables.
const MAX_PANES: usize = 64;
/// The width of OSU's `Iterations` column.
const ITERATIONS_WIDTH: usize = 12;
const TAB_STOP: usize = 8;

/// A regular expression for the start of a title or of another header line.
const HEADER: &str = r"#\s*(?i:OSU\s|OMB[ -]Py|ferrybench\s|Size\s|Datatype:|Send Buffer on|Rank 0 Memory on|Window creation:|Synchronization:|\[ pairs:)";

patterns! {
    STARTS_HEADER = &["(?-u)^", HEADER].concat();
    STARTS_ROW = r"(?-u)^[0-9]+\s+[0-9]+\.[0-9]";
    /// Matches, anywhere in a line, a header line, a widely spaced row, or any row at the end of the line.
    EMBEDDED = &["(?-u)", HEADER, r"|[0-9]+ {4,}[0-9]+\.[0-9]{2}|[0-9]+\s+[0-9]+\.[0-9]{2}(?:\s+(?:Pass|Fail))?$"].concat();
}

/// A part of a line that is one title, heading, row or stretch of other text.
pub(super) struct Segment<'a> {
    pub(super) stream: LogStream,
    pub(super) text: &'a str,
    /// The text including its known prefixes.
    pub(super) raw: &'a str,
    pub(super) line: LineKind<'a>,
    /// The text before the segment, if it may be a prefix of unknown format.
    pub(super) unknown_prefix: Option<&'a str>,
    /// Whether unrecognized text precedes the segment, so that it may be a quotation and not real output.
    pub(super) is_embedded: bool,
}

/// Splits a line into its segments, from left to right.
pub(super) fn split<'a>(line: &LogLine<'a>) -> Vec<Segment<'a>> {
    let (mut segments, mut rest) = (Vec::with_capacity(1), line.raw);
    while !rest.is_empty() {
        let (stream, text) =
            if segments.is_empty() { (line.stream.clone(), line.text) } else { prefixes::strip_prefixes(rest) };
        let mut segment = Segment::first_in(text, stream);
        let raw = rest;
        segment.raw = &raw[..offset(raw, text) + segment.text.len()];
        rest = &text[segment.text.len()..];
        if let Some(start) = segment.embedded_start() {
            let before = &text[..start];
            let mut inner = Segment::first_in(&text[start..], segment.stream.clone());
            let is_prefix = before.ends_with([' ', '\t', ':', ']', ')', '|', '>', '"']) && !before.ends_with(PADDING);
            (inner.unknown_prefix, inner.is_embedded) = (is_prefix.then_some(before), true);
            rest = &text[start + inner.text.len()..];
            let raw = &raw[..offset(raw, text) + start];
            segments.push(Segment { text: before.trim_end(), raw, line: LineKind::Noise, ..segment });
            segment = inner;
        }
        segments.push(segment);
    }
    segments
}

impl<'a> Segment<'a> {
    /// Returns the first segment of `text`, whose prefixes have already been stripped.
    fn first_in(text: &'a str, stream: LogStream) -> Self {
        let end = if text.starts_with(|c: char| c.is_ascii_digit()) { end_of_row(text) } else { end_of_header(text) };
        let text = text[..end.unwrap_or(text.len())].trim_end();
        Self { stream, text, raw: text, line: syntax::classify(text), unknown_prefix: None, is_embedded: false }
    }

    /// Returns the `# ` comment within this segment, treating the text before it as a prefix of unknown format.
    pub(super) fn embedded_comment(&self) -> Option<Self> {
        let (prefix, text) = self.text.split_at(self.text.contains('#').then(|| self.text.find("# "))??);
        Some(Self { unknown_prefix: Some(prefix), ..Self::first_in(text, self.stream.clone()) })
    }

    /// Returns the segment's stream (the rank, host or container that printed it), including any names in a prefix of
    /// unknown format.
    pub(super) fn full_stream(&self) -> LogStream {
        self.unknown_prefix.map_or_else(|| self.stream.clone(), |prefix| self.stream.with_unknown_prefix(prefix))
    }

    /// Returns the byte offset at which a header line or a row starts inside a segment of other text.
    fn embedded_start(&self) -> Option<usize> {
        let can_embed = match &self.line {
            LineKind::PrintedRow(row) => !row.cells[0].contains('.') || STARTS_HEADER.is_match(from_hash(self.text)),
            line => matches!(line, LineKind::Noise | LineKind::Comment(_)),
        };
        // Digits that follow a letter or a size may be part of something else, unless they have OSU's alignment.
        let is_table_part = |&start: &usize| {
            let (before, text) = self.text.split_at(start);
            let is_apart = !before.ends_with(char::is_alphanumeric) && !matches!(self.line, LineKind::PrintedRow(_));
            match text.starts_with('#') {
                true => !matches!(syntax::classify(lookahead(text)), LineKind::Comment(_)),
                false => !before.ends_with(['.', ',']) && (is_apart || syntax::is_osu_aligned(text)),
            }
        };
        // Most unrelated lines fail this test, which is several times faster than the regular expression.
        let may_match = || {
            let has_value = self.text.ends_with(|c: char| c.is_ascii_digit()) || self.text.contains("    ");
            has_value || self.text.contains('#') || self.text.ends_with("Pass") || self.text.ends_with("Fail")
        };
        let found = (can_embed && may_match()).then(|| EMBEDDED.find_iter(self.text))?;
        found.map(|found| found.start()).filter(|&start| start > 0).find(is_table_part)
    }
}

fn from_hash(text: &str) -> &str {
    text.find('#').map_or("", |hash| &text[hash..])
}

/// Returns at most [`LOOKAHEAD_BYTES`] of `text`, so that a long line is not searched in full at each of its gaps.
fn lookahead(text: &str) -> &str {
    &text[..(0..=LOOKAHEAD_BYTES.min(text.len())).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0)]
}

fn starts_segment(text: &str) -> bool {
    let (_, text) = prefixes::strip_prefixes(lookahead(text));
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
    let mut has_comment = false;
    for (number, (at, word)) in words(text).enumerate().skip(1) {
        let point = word.bytes().position(|byte| !byte.is_ascii_digit());
        let value_end = point
            .filter(|&point| point > 0 && word.as_bytes()[point] == b'.')
            .map(|point| point + 1 + word[point + 1..].bytes().take_while(u8::is_ascii_digit).take(2).count());
        let cell_end =
            value_end.or_else(|| word.get(..4).and_then(parse_pass_fail).map(|_| 4)).filter(|_| !has_comment);
        match cell_end {
            Some(end) if end == word.len() => {}
            // A row that lost its newline runs into the next row. Extra decimal digits alone do not prove that.
            Some(end) => {
                let rest = &text[at + end..];
                let is_size = rest.split_ascii_whitespace().next().is_some_and(|word| word.parse::<u64>().is_ok());
                let is_next = match is_size {
                    true => syntax::is_osu_aligned(rest) && syntax::is_osu_aligned(&text[..at + end]),
                    false => starts_segment(rest),
                };
                if is_next {
                    return Some(at + end);
                }
                has_comment |= word.parse::<f64>().is_err();
            }
            None if number == 1 => return None,
            None if number == 4 && is_iteration_count(&text[..at], word) => {}
            None => {
                let is_apart = follows_wide_gap(text, at);
                if word.starts_with('#')
                    || text[..at].ends_with(WIDER_THAN_A_CELL)
                    || ((is_apart || !has_comment) && starts_segment(&text[at..]))
                    || (is_apart && point.is_some() && EMBEDDED.is_match(lookahead(&text[at..])))
                {
                    return Some(at);
                }
                has_comment |= point.is_some();
            }
        }
    }
    None
}

/// Returns whether `word` is the `Iterations` cell of a collective's row, and not the size of another row. The cells
/// `before` it are then the size, the mean, the minimum and the maximum.
fn is_iteration_count(before: &str, word: &str) -> bool {
    let values = before.split_ascii_whitespace().skip(1).map_while(|cell| cell.parse::<f64>().ok()).collect_tuple();
    let is_aligned = before.len() - before.trim_end().len() + word.len() == ITERATIONS_WIDTH;
    values.is_some_and(|(mean, least, most)| (least..=most).contains(&mean))
        && word.parse::<u64>().is_ok_and(|count| is_aligned || !count.is_power_of_two())
}

/// Returns the byte offset at which the header line or comment at the start of `text` ends, if another segment follows.
fn end_of_header(text: &str) -> Option<usize> {
    let is_header = text.starts_with("# ") || STARTS_HEADER.is_match(text) || text.starts_with("Size ");
    let mut words = is_header.then(|| words(text))?.skip(if text.starts_with('#') { 2 } else { 1 });
    words.find_map(|(at, word)| {
        let attached_header =
            word.find('#').map(|hash| at + hash).filter(|&hash| STARTS_HEADER.is_match(&text[hash..]));
        let may_start = follows_wide_gap(text, at) || text[..at].ends_with(") ");
        (may_start && starts_segment(&text[at..])).then_some(at).or(attached_header)
    })
}

/// The horizontal positions of tables that are printed side by side. It is empty while there is only one table.
#[derive(Default)]
pub(super) struct Panes {
    positions: Vec<usize>,
    /// The stream of the segment that started each pane.
    streams: Vec<LogStream>,
    /// Whether positions are counted in tabs, as in the output of `paste`, instead of in character columns.
    by_tabs: bool,
}

impl Panes {
    /// Assigns each segment of a line to a pane. Returns true if the line ends the side-by-side layout.
    pub(super) fn assign(&mut self, line: &str, segments: &mut [Segment]) -> bool {
        if self.positions.is_empty() && segments.len() < 2 {
            return false;
        }
        let mut parts: Vec<_> =
            segments.iter_mut().filter(|segment| !matches!(segment.line, LineKind::Noise)).collect();
        let starts = parts.len() <= MAX_PANES && parts.windows(2).any(|pair| are_side_by_side(pair[0], pair[1], self));
        if starts && parts.len() >= self.positions.len() {
            self.by_tabs = line[offset(line, parts[0].text)..offset(line, parts[1].text)].contains('\t');
            self.positions = parts.iter().map(|segment| self.position(line, segment)).collect();
            self.streams = parts.iter().map(|segment| segment.stream.clone()).collect();
        }
        if self.positions.is_empty() {
            return false;
        }
        let (is_full, mut next_free) = (parts.len() == self.positions.len(), 0);
        for segment in parts.iter_mut().take(MAX_PANES) {
            let position = self.position(line, segment);
            let nearest = (next_free..self.positions.len()).min_by_key(|&pane| self.positions[pane].abs_diff(position));
            // If the segment's prefix, such as `node2:`, belongs to exactly one pane, that is more reliable than its
            // position. The first pane is an exception, because its prefix may be that of the whole line.
            let by_label = self.streams.iter().positions(|stream| *stream == segment.stream).exactly_one().ok();
            let by_label = by_label.filter(|&pane| pane > 0 && !segment.stream.labels.is_empty());
            let pane = by_label.or(nearest.filter(|_| !is_full)).unwrap_or(next_free);
            // Once the left table has ended, the prefix of the whole line directly precedes the right table. Restore
            // that pane's original stream, so that its table continues.
            let has_label_of_line =
                next_free == 0 && pane > 0 && segment.stream.labels.starts_with(&self.streams[0].labels);
            if let Some(stream) = self.streams.get(pane).filter(|_| has_label_of_line) {
                segment.stream = stream.clone();
            }
            (segment.stream.pane, next_free) = (pane, pane + 1);
        }
        let has_ended =
            matches!(&parts[..], [Segment { line: LineKind::Title(_), stream: LogStream { pane: 0, .. }, .. }]);
        if has_ended {
            self.positions.clear();
        }
        has_ended
    }

    fn position(&self, line: &str, segment: &Segment) -> usize {
        let before = line[..offset(line, segment.text)].chars();
        let advance = |column, c| if c == '\t' { (column / TAB_STOP + 1) * TAB_STOP } else { column + 1 };
        if self.by_tabs { before.filter(|&c| c == '\t').count() } else { before.fold(0, advance) }
    }
}

/// Returns whether two neighboring segments cannot be consecutive lines of one table, and so must be side by side.
fn are_side_by_side(left: &Segment, right: &Segment, panes: &Panes) -> bool {
    match (&left.line, &right.line) {
        (LineKind::Title(_), LineKind::Title(_)) | (LineKind::Heading(_), LineKind::Heading(_)) => true,
        (LineKind::PrintedRow(first), LineKind::PrintedRow(second)) => {
            panes.positions.is_empty() && second.size <= first.size && left.stream == right.stream
        }
        _ => false,
    }
}
