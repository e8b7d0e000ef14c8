//! Our CSV, also after a spreadsheet has sorted it, moved its columns or saved it in another language.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use csv::{ReaderBuilder, StringRecord, Trim};
use itertools::Itertools;

use super::{Cause, MAX_TABLES, Reading, beyond, cells, whole};
use crate::buffers;
use crate::csv::restore;
use crate::patterns::patterns;
use crate::table::{Detail, Fact, Facts, Form, Kind, Point, Table, UNKNOWN};
use crate::text::{clean, shorten};

const REQUIRED: [&str; 3] = ["benchmark", "size", "value"];

patterns! {
    LIKELY = r#"(?i-u)\bbenchmark\b[\s"]*(?:[,;\t|]|$)"#;
}

#[derive(Clone)]
pub(super) struct Header {
    delimiter: u8,
    names: Vec<String>,
}

/// A line under its header.
struct Line<'a> {
    header: &'a Header,
    cells: &'a StringRecord,
    number: usize,
    decimal_mark: Option<char>,
}

/// What the rows of one table share. Files that were joined each start a section, and count from 1 again.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    section: usize,
    number: usize,
    kind: Kind,
    buffers: Option<String>,
    facts: Facts,
    file: Option<String>,
}

impl Header {
    /// Reads a line that is a header.
    pub(super) fn of(line: &str) -> Option<Self> {
        LIKELY
            .is_match(line)
            .then_some(*b",;\t|")?
            .into_iter()
            .find_map(|delimiter| Self::from_cells(delimiter, &records(line.as_bytes(), delimiter).next()?.ok()?))
    }

    fn from_cells(delimiter: u8, cells: &StringRecord) -> Option<Self> {
        let has = |name: &&str| cells.iter().any(|cell| cell.trim_matches('"').eq_ignore_ascii_case(name));
        let names = || cells.iter().map(|cell| cell.trim_matches('"').to_lowercase().replace([' ', '-'], "_"));
        REQUIRED.iter().all(has).then(|| Self { delimiter, names: names().collect() })
    }

    fn check(self, line: usize) -> Result<Self, Cause> {
        match REQUIRED.into_iter().find(|name| self.names.iter().filter(|other| other == name).count() > 1) {
            Some(name) => Err(Cause::Bad(format!("line {line} names two columns '{name}'"))),
            None => Ok(self),
        }
    }
}

/// Reads what follows the header, which is on line `start`.
pub(super) fn read(reading: &mut Reading, header: Header, start: usize, text: impl Read) -> Result<(), Cause> {
    let (text, mut header) = (whole(text, "a CSV")?, header.check(start)?);
    let decimal_mark = decimal_mark(&text, &header);
    let (mut section, mut tables, mut open) = (0, Vec::new(), BTreeMap::new());
    let (mut number, mut counted) = (start + 1, 0);
    for cells in records(&text, header.delimiter) {
        let cells = cells.map_err(|error| Cause::Bad(error.to_string()))?;
        // The library counts only LF, and starts a record before the empty lines above it.
        let from = cells.position().map_or(counted, |position| position.byte() as usize);
        let to = from + text[from..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        (number, counted) = (number + line_ends(&text[counted..to]), to);
        if let Some(again) = Header::from_cells(header.delimiter, &cells) {
            (section, header) = (section + 1, again.check(number)?);
            continue;
        }
        let line = Line { header: &header, cells: &cells, number, decimal_mark };
        if !line.is_row() {
            if cells.iter().any(|cell| !cell.is_empty()) {
                reading.notes.add(format!("left out line {number}, which is no row"));
            }
            continue;
        }
        let (key, (point, decimals)) = (line.key(section)?, line.point()?);
        // A size that comes again starts another table.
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

/// That of the first figure to show one. Where commas part the cells, it is otherwise a point.
fn decimal_mark(text: &[u8], header: &Header) -> Option<char> {
    let mut rows = records(text, header.delimiter).flatten();
    let shown = rows.find_map(|cells| {
        let line = Line { header, cells: &cells, number: 0, decimal_mark: None };
        line.cell("value").filter(|_| line.is_row()).and_then(cells::decimal_mark)
    });
    shown.or((header.delimiter == b',').then_some('.'))
}

impl Line<'_> {
    fn cell(&self, name: &str) -> Option<&str> {
        let cell = self.cells.get(self.header.names.iter().position(|other| other == name)?)?;
        // After `, ` the quotes are part of the cell.
        Some(cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell))
            .filter(|cell| !cell.is_empty())
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(clean(&restore(self.cell(name)?))).filter(|text| !text.is_empty())
    }

    /// A cell that may be empty, read by `parse`.
    fn parsed<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, &'static str>) -> Result<Option<T>, Cause> {
        let wrong = |cell, why: &str| {
            Cause::Bad(format!("line {}: the {name} '{}' {why}", self.number, shorten(&clean(cell), 40)))
        };
        self.cell(name).map(|cell| parse(cell).map_err(|why| wrong(cell, why))).transpose()
    }

    fn required<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, &'static str>) -> Result<T, Cause> {
        self.parsed(name, parse)?.ok_or_else(|| Cause::Bad(format!("line {} has no {name}", self.number)))
    }

    /// Whether it is meant as a row, and not as a gap, a total or a remark.
    fn is_row(&self) -> bool {
        self.kind().is_ok()
            || self.cell("unit").is_some()
            || (self.cell("benchmark").is_some() && self.required("size", cells::whole).is_ok())
    }

    fn kind(&self) -> Result<Kind, Cause> {
        self.required("benchmark", |cell| cell.parse().map_err(|_| "is not latency, bw, bibw, mbw_mr or multi_lat"))
    }

    fn key(&self, section: usize) -> Result<Key, Cause> {
        let known = |text: &String| !text.eq_ignore_ascii_case(UNKNOWN);
        let fact = |fact: Fact| {
            let text = self.text(&fact.to_string()).filter(|text| fact != Fact::Transport || known(text))?;
            let text = match fact {
                Fact::Host => text,
                Fact::Datatype => text.to_uppercase(),
                Fact::Window | Fact::Pairs | Fact::Chunk | Fact::Gpus => {
                    cells::whole(&text).map_or(text.to_lowercase(), |number| number.to_string())
                }
                _ => text.to_lowercase(),
            };
            Some((fact, text))
        };
        Ok(Key {
            section,
            number: self.parsed("table", cells::whole)?.unwrap_or_default(),
            kind: self.kind()?,
            buffers: self.text("buffers").filter(known).map(|text| buffers::pair(&text).unwrap_or(text)),
            facts: Fact::IDENTITY.into_iter().filter_map(fact).collect(),
            file: self.text("file"),
        })
    }

    fn table(&self, key: Key, reading: &Reading) -> Result<Table, Cause> {
        let status =
            self.parsed("status", |cell| cell.parse().map_err(|_| "is not complete, incomplete or not-a-result"))?;
        let source = key.file.map_or(reading.source.clone(), Into::into);
        Ok(Table { buffers: key.buffers, facts: key.facts, status, ..Table::new(&source, Form::Csv, key.kind) })
    }

    /// The row, and the decimals of its figure.
    fn point(&self) -> Result<(Point, i32), Cause> {
        // A unit in its place also shows that the figure before it is whole.
        if self.header.names.iter().any(|name| name == "unit") {
            let unit = self.kind()?.unit();
            let is_right = |cell: &str| cell.replace(['µ', 'μ'], "u").eq_ignore_ascii_case(unit) && cell != "Mb/s";
            self.required("unit", |cell| is_right(cell).then_some(()).ok_or("is not its benchmark's: us, or MB/s"))?;
        }
        let figure = |name: &str| {
            Ok::<_, Cause>(self.parsed(name, |cell| cells::figure(cell, self.decimal_mark))?.map(|(value, _)| value))
        };
        let mut detail = Detail {
            paths: ["path", "path_back"].map(|name| self.text(name).map(|path| path.to_lowercase())),
            iterations: self.parsed("iterations", cells::whole)?.map(|count| count as u64),
            message_rate: figure("message_rate")?,
            ..Detail::default()
        };
        for name in &self.header.names {
            let percent = name.strip_prefix('p').and_then(|percent| percent.parse().ok());
            if let Some(percent) = percent.filter(|percent| (0.0..=100.0).contains(percent)) {
                detail.percentiles.extend(figure(name)?.map(|value| (percent, value)));
            }
        }
        let passed = self.parsed("validation", |cell| super::draft::verdict(cell).ok_or("is not Pass or Fail"))?;
        let size = self.required("size", cells::whole)?;
        let (value, decimals) = self.required("value", |cell| cells::figure(cell, self.decimal_mark))?;
        Ok((Point { size, value, passed, detail: detail.boxed() }, decimals))
    }
}
