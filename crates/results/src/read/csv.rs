//! Reads ferrybench's CSV format, even after a spreadsheet has sorted its rows, moved its columns or saved it in
//! another locale.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use csv::{ReaderBuilder, StringRecord, Trim};
use itertools::Itertools;

use super::csv_line::Line;
use super::{Cause, MAX_TABLES, Reading, beyond, cells, percent, whole};
use crate::patterns::patterns;
use crate::text::clean;

const REQUIRED: [&str; 3] = ["benchmark", "size", "value"];

patterns! {
    LIKELY = r#"(?i-u)\bbenchmark\b[\s"]*(?:[,;\t|]|$)"#;
}

/// The header line of a CSV file.
pub(super) struct Header {
    delimiter: u8,
    /// The number of columns.
    pub(super) width: usize,
    /// The indices of the columns that have each name. Names are in lower case, with `_` for spaces and hyphens.
    pub(super) places: BTreeMap<String, Vec<usize>>,
    /// The index, name and percent of each percentile column, from left to right. A repeated name is listed once.
    pub(super) percentiles: Vec<(usize, String, f64)>,
}

impl Header {
    /// Parses `line` as a header and detects its delimiter. Returns `None` unless it names all required columns.
    pub(super) fn of(line: &str) -> Option<Self> {
        // Building a CSV parser for every line of a log would be too slow, so cheaper tests come first.
        let has_names = |delimiter: &u8| has_required(line.split(char::from(*delimiter)));
        let delimiter = LIKELY.is_match(line).then_some(*b",;\t|")?.into_iter().find(has_names)?;
        let cells = records(line.as_bytes(), delimiter).next()?.ok()?;
        Some(Self::new(delimiter, &cells))
    }

    fn new(delimiter: u8, cells: &StringRecord) -> Self {
        let names = cells.iter().map(|cell| clean(cell.trim_matches('"')).to_lowercase().replace([' ', '-'], "_"));
        let places: BTreeMap<_, _> = names.zip(0..).into_group_map().into_iter().collect();
        let percentiles = places.iter().filter_map(|(name, places)| Some((places[0], name.clone(), percent(name)?)));
        let percentiles = percentiles.sorted_by_key(|&(place, ..)| place).collect();
        Self { delimiter, width: cells.len(), places, percentiles }
    }

    fn check(self, line: usize) -> Result<Self, Cause> {
        match REQUIRED.into_iter().find(|name| self.places.get(*name).is_some_and(|places| places.len() > 1)) {
            Some(name) => Err(Cause::Bad(format!("line {line} names two columns '{name}'"))),
            None => Ok(self),
        }
    }
}

/// Reads the rest of a CSV file into tables. `header` was found on line `start`, and `text` is all that follows it.
///
/// Each further header line starts a new section, so concatenated files keep their tables apart.
pub(super) fn read(reading: &mut Reading, header: Header, start: usize, text: impl Read) -> Result<(), Cause> {
    let (text, mut header) = (whole(text, "a CSV")?, header.check(start)?);
    let decimal_mark = decimal_mark(&text, &header);
    let (mut section, mut tables, mut open) = (0, Vec::new(), BTreeMap::new());
    let (mut number, mut counted) = (start + 1, 0);
    let mut width = header.width;
    for cells in records(&text, header.delimiter) {
        let cells = cells.map_err(|error| Cause::Bad(error.to_string()))?;
        // Count lines here: the `csv` crate counts only LF, and its position is before any empty lines above a row.
        let from = cells.position().map_or(counted, |position| position.byte() as usize);
        let to = from + text[from..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        (number, counted) = (number + line_ends(&text[counted..to]), to);
        if has_required(cells.iter()) {
            (section, header) = (section + 1, Header::new(header.delimiter, &cells).check(number)?);
            continue;
        }
        let line = Line { header: &header, cells: &cells, number, decimal_mark };
        if !line.is_row() {
            if cells.iter().any(|cell| !cell.is_empty()) {
                reading.notes.add(format!("left out line {number}, which is no row"));
            }
            continue;
        }
        let is_last = || memchr::memchr2(b'\r', b'\n', &text[to..]).is_none();
        if cells.len() < width.min(header.width) && is_last() {
            reading.notes.add(format!("left out line {number}, in which the file ends"));
            break;
        }
        width = cells.len();
        let (key, (point, decimals)) = (line.key(section)?, line.point()?);
        // A repeated size starts a new table.
        let (index, round, sizes) = open.entry(key.clone()).or_insert((0, 0, BTreeSet::new()));
        if sizes.is_empty() || sizes.contains(&point.size) {
            (*index, *round, *sizes) = (tables.len(), *round + usize::from(key.number > 0), BTreeSet::new());
            tables.push(((section, *round, key.number), line.table(key, reading)?));
        }
        if tables.len() > MAX_TABLES {
            return Err(beyond(MAX_TABLES, "tables"));
        }
        reading.count_row()?;
        sizes.insert(point.size);
        let table = &mut tables[*index].1;
        table.decimals = table.decimals.max(decimals.clamp(0, 9) as usize);
        table.points.push(point);
    }
    if tables.is_empty() {
        reading.notes.add(format!("nothing follows the header on line {start}"));
    }
    tables.into_iter().sorted_by_key(|(order, _)| *order).try_for_each(|(_, mut table)| {
        table.points.sort_by_key(|point| point.size);
        reading.keep(table)
    })
}

fn has_required<'a>(cells: impl Iterator<Item = &'a str>) -> bool {
    let place = |cell: &str| REQUIRED.iter().position(|name| cell.trim_matches([' ', '"']).eq_ignore_ascii_case(name));
    cells.filter_map(place).fold(0, |found, place| found | 1 << place) == (1 << REQUIRED.len()) - 1
}

fn records(text: &[u8], delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .delimiter(delimiter)
        .from_reader(text)
        .into_records()
}

fn line_ends(text: &[u8]) -> usize {
    memchr::memchr2_iter(b'\r', b'\n', text).count() - memchr::memmem::find_iter(text, "\r\n").count()
}

/// Returns the decimal mark of the first unambiguous `value` cell. Without one, a comma-separated file uses a point.
fn decimal_mark(text: &[u8], header: &Header) -> Option<char> {
    let mut rows = records(text, header.delimiter).flatten();
    let shown = rows.find_map(|cells| {
        let line = Line { header, cells: &cells, number: 0, decimal_mark: None };
        line.cell("value").filter(|_| line.is_row()).and_then(cells::decimal_mark)
    });
    shown.or((header.delimiter == b',').then_some('.'))
}
