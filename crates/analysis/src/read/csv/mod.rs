//! Reads ferrybench's CSV format, even after a spreadsheet has sorted its rows, moved its columns or saved it in
//! another locale.

mod line;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use csv::{ReaderBuilder, StringRecord, Trim};
use ferrybench_record::patterns;
use ferrybench_record::text::sanitize;
use itertools::Itertools;

use self::line::CsvLine;
use super::{FileSink, MAX_TABLES, ReadErrorKind, count_limit_error, numbers, parse_percentile_name, read_to_memory};

const REQUIRED_COLUMNS: [&str; 3] = ["benchmark", "size", "value"];

patterns! {
    LIKELY_HEADER = r#"(?i-u)\bbenchmark\b[\s"]*(?:[,;\t|]|$)"#;
}

/// The header line of a CSV file.
pub(super) struct CsvHeader {
    delimiter: u8,
    /// The number of columns.
    pub(super) width: usize,
    /// The indices of the columns that have each name. Names are in lower case, with `_` for spaces and hyphens.
    pub(super) column_indices: BTreeMap<String, Vec<usize>>,
    /// The index, name and percent of each percentile column, from left to right. A repeated name is listed once.
    pub(super) percentiles: Vec<(usize, String, f64)>,
}

impl CsvHeader {
    /// Parses `line` as a header and detects its delimiter. Returns `None` unless it names all required columns.
    pub(super) fn parse(line: &str) -> Option<Self> {
        // Building a CSV parser for every line of a log would be too slow, so cheaper tests come first.
        let has_names = |delimiter: &u8| has_required_columns(line.split(char::from(*delimiter)));
        let delimiter = LIKELY_HEADER.is_match(line).then_some(*b",;\t|")?.into_iter().find(has_names)?;
        let cells = parse_records(line.as_bytes(), delimiter).next()?.ok()?;
        Some(Self::new(delimiter, &cells))
    }

    fn new(delimiter: u8, cells: &StringRecord) -> Self {
        let names = cells.iter().map(|cell| sanitize(cell.trim_matches('"')).to_lowercase().replace([' ', '-'], "_"));
        let column_indices: BTreeMap<_, _> = names.zip(0..).into_group_map().into_iter().collect();
        let percentiles = column_indices
            .iter()
            .filter_map(|(name, column_indices)| Some((column_indices[0], name.clone(), parse_percentile_name(name)?)));
        let percentiles = percentiles.sorted_by_key(|&(index, ..)| index).collect();
        Self { delimiter, width: cells.len(), column_indices, percentiles }
    }

    fn reject_duplicate_columns(self, line: usize) -> Result<Self, ReadErrorKind> {
        match REQUIRED_COLUMNS
            .into_iter()
            .find(|name| self.column_indices.get(*name).is_some_and(|places| places.len() > 1))
        {
            Some(name) => Err(ReadErrorKind::Invalid(format!("line {line} names two columns '{name}'"))),
            None => Ok(self),
        }
    }
}

/// Reads the rest of a CSV file into tables. `header` was found on line `start`, and `text` is all that follows it.
///
/// Each further header line starts a new section, so concatenated files keep their tables apart.
pub(super) fn read(sink: &mut FileSink, header: CsvHeader, start: usize, text: impl Read) -> Result<(), ReadErrorKind> {
    let (text, mut header) = (read_to_memory(text, "a CSV")?, header.reject_duplicate_columns(start)?);
    let decimal_mark = decimal_mark(&text, &header);
    let (mut section, mut tables, mut open) = (0, Vec::new(), BTreeMap::new());
    let (mut line_number, mut counted_bytes) = (start + 1, 0);
    let mut width = header.width;
    for cells in parse_records(&text, header.delimiter) {
        let cells = cells.map_err(|error| ReadErrorKind::Invalid(error.to_string()))?;
        // Count lines here: the `csv` crate counts only LF, and its position is before any empty lines above a row.
        let from = cells.position().map_or(counted_bytes, |position| position.byte() as usize);
        let to = from + text[from..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        (line_number, counted_bytes) = (line_number + count_line_endings(&text[counted_bytes..to]), to);
        if has_required_columns(cells.iter()) {
            (section, header) =
                (section + 1, CsvHeader::new(header.delimiter, &cells).reject_duplicate_columns(line_number)?);
            continue;
        }
        let line = CsvLine { header: &header, cells: &cells, line_number, decimal_mark };
        if !line.is_row() {
            if cells.iter().any(|cell| !cell.is_empty()) {
                sink.notes.add(format!("left out line {line_number}, which is no row"));
            }
            continue;
        }
        let is_last = || memchr::memchr2(b'\r', b'\n', &text[to..]).is_none();
        if cells.len() < width.min(header.width) && is_last() {
            sink.notes.add(format!("left out line {line_number}, in which the file ends"));
            break;
        }
        width = cells.len();
        let (key, (point, decimals)) = (line.table_key(section)?, line.parse_point()?);
        // A repeated size starts a new table.
        let (index, occurrence, sizes) = open.entry(key.clone()).or_insert((0, 0, BTreeSet::new()));
        if sizes.is_empty() || sizes.contains(&point.size) {
            (*index, *occurrence, *sizes) =
                (tables.len(), *occurrence + usize::from(key.table_number > 0), BTreeSet::new());
            tables.push(((section, *occurrence, key.table_number), line.new_table(key, sink)?));
        }
        if tables.len() > MAX_TABLES {
            return Err(count_limit_error(MAX_TABLES, "tables"));
        }
        sink.count_row()?;
        sizes.insert(point.size);
        let table = &mut tables[*index].1;
        table.decimals = table.decimals.max(decimals.clamp(0, 9) as usize);
        table.points.push(point);
    }
    if tables.is_empty() {
        sink.notes.add(format!("nothing follows the header on line {start}"));
    }
    tables.into_iter().sorted_by_key(|(order, _)| *order).try_for_each(|(_, mut table)| {
        table.points.sort_by_key(|point| point.size);
        sink.add_table(table)
    })
}

fn has_required_columns<'a>(cells: impl Iterator<Item = &'a str>) -> bool {
    let index =
        |cell: &str| REQUIRED_COLUMNS.iter().position(|name| cell.trim_matches([' ', '"']).eq_ignore_ascii_case(name));
    cells.filter_map(index).fold(0, |found, index| found | 1 << index) == (1 << REQUIRED_COLUMNS.len()) - 1
}

fn parse_records(text: &[u8], delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .delimiter(delimiter)
        .from_reader(text)
        .into_records()
}

fn count_line_endings(text: &[u8]) -> usize {
    memchr::memchr2_iter(b'\r', b'\n', text).count() - memchr::memmem::find_iter(text, "\r\n").count()
}

/// Returns the decimal mark of the first unambiguous `value` cell. Without one, a comma-separated file uses a point.
fn decimal_mark(text: &[u8], header: &CsvHeader) -> Option<char> {
    let mut rows = parse_records(text, header.delimiter).flatten();
    let detected = rows.find_map(|cells| {
        let line = CsvLine { header, cells: &cells, line_number: 0, decimal_mark: None };
        line.cell("value").filter(|_| line.is_row()).and_then(numbers::detect_decimal_mark)
    });
    detected.or((header.delimiter == b',').then_some('.'))
}
