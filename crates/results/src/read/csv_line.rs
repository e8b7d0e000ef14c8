//! Parses one data line of ferrybench's CSV format into a result row and the key of the table that the row belongs to.

use csv::StringRecord;

use super::csv::Header;
use super::rows::verdict;
use super::{Cause, Reading, cells};
use crate::benchmark::Benchmark;
use crate::buffers;
use crate::spreadsheet::restore;
use crate::table::{Detail, Fact, Facts, Form, Point, Table, UNKNOWN};
use crate::text::{clean, clean_whole, shorten};

/// A line of a CSV file, with the header that names its cells.
pub(super) struct Line<'a> {
    pub(super) header: &'a Header,
    pub(super) cells: &'a StringRecord,
    pub(super) number: usize,
    pub(super) decimal_mark: Option<char>,
}

/// The cells that all rows of one table have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    /// The number of header lines above this row's own header. Each concatenated file numbers its tables from 1.
    section: usize,
    /// The `table` cell, or 0 if there is none.
    pub(super) number: usize,
    kind: Benchmark,
    buffers: Option<String>,
    facts: Facts,
    file: Option<String>,
}

impl Line<'_> {
    /// Returns the cell in the first column called `name`, or `None` if it is absent or empty.
    pub(super) fn cell(&self, name: &str) -> Option<&str> {
        let cell = self.cells.get(self.header.places.get(name)?[0])?.trim_matches(char::is_control);
        // The `csv` crate keeps the quotes if a space follows the delimiter.
        Some(cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell))
            .filter(|cell| !cell.is_empty())
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(clean_whole(&restore(self.cell(name)?)).replace('\u{a0}', " ")).filter(|text| !text.is_empty())
    }

    /// Parses the cell in column `name`, or returns `None` if it is empty. An error names the line and the column.
    fn parsed<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, &'static str>) -> Result<Option<T>, Cause> {
        let wrong = |cell, why: &str| {
            Cause::Bad(format!("line {}: the {name} '{}' {why}", self.number, shorten(&clean(cell), 40)))
        };
        self.cell(name).map(|cell| parse(cell).map_err(|why| wrong(cell, why))).transpose()
    }

    fn required<T>(&self, name: &str, parse: impl Fn(&str) -> Result<T, &'static str>) -> Result<T, Cause> {
        self.parsed(name, parse)?.ok_or_else(|| Cause::Bad(format!("line {} has no {name}", self.number)))
    }

    /// Returns whether the line is meant as a result row, and is not a blank line, a total or a comment.
    pub(super) fn is_row(&self) -> bool {
        self.kind().is_ok()
            || self.cell("unit").is_some()
            || (self.cell("benchmark").is_some() && self.required("size", cells::whole).is_ok())
    }

    fn kind(&self) -> Result<Benchmark, Cause> {
        self.required("benchmark", |cell| cell.parse().map_err(|_| "is not latency, bw, bibw, mbw_mr or multi_lat"))
    }

    pub(super) fn key(&self, section: usize) -> Result<Key, Cause> {
        let known = |text: &String| !text.eq_ignore_ascii_case(UNKNOWN);
        let fact = |fact: Fact| {
            let text = self.text(&fact.to_string()).filter(|text| fact != Fact::Transport || known(text))?;
            let text = match fact {
                Fact::Host
                | Fact::Adapter
                | Fact::Mpi
                | Fact::MpiVariables
                | Fact::Gpu
                | Fact::GpuAddress
                | Fact::Options
                | Fact::Label => text,
                Fact::Touch | Fact::Mps if text.eq_ignore_ascii_case("off") => return None,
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
            buffers: self
                .text("buffers")
                .filter(known)
                .map(|text| buffers::pair(&text).unwrap_or_else(|| clean(&text))),
            facts: Fact::IDENTITY.into_iter().chain([Fact::GpuAddress, Fact::MissingRuns]).filter_map(fact).collect(),
            file: self.text("file").map(|name| clean(&name)),
        })
    }

    /// Creates the empty table that this line is the first row of.
    pub(super) fn table(&self, key: Key, reading: &Reading) -> Result<Table, Cause> {
        let status =
            self.parsed("status", |cell| cell.parse().map_err(|_| "is not complete, incomplete or not-a-result"))?;
        let source = key.file.map_or(reading.source.clone(), Into::into);
        Ok(Table { buffers: key.buffers, facts: key.facts, status, ..Table::new(&source, Form::Csv, key.kind) })
    }

    /// Parses the result row, and returns it with the number of decimal places of its value.
    pub(super) fn point(&self) -> Result<(Point, i32), Cause> {
        // A unit in the right column also proves that the value before it was not split at a decimal comma.
        if self.header.places.contains_key("unit") {
            let unit = self.kind()?.unit();
            let is_right = |cell: &str| cell.replace(['µ', 'μ'], "u").eq_ignore_ascii_case(unit) && cell != "Mb/s";
            self.required("unit", |cell| is_right(cell).then_some(()).ok_or("is not its benchmark's: us, or MB/s"))?;
        } else if self.cells.iter().skip(self.header.width).any(|cell| !cell.is_empty()) {
            return Err(Cause::Bad(format!(
                "line {} has more cells than the header; quote a decimal comma",
                self.number
            )));
        }
        let figure = |name: &str| {
            Ok::<_, Cause>(self.parsed(name, |cell| cells::figure(cell, self.decimal_mark))?.map(|(value, _)| value))
        };
        let mut detail = Detail {
            paths: ["path", "path_back"].map(|name| self.text(name).map(|path| clean(&path).to_lowercase())),
            iterations: self.parsed("iterations", cells::whole)?.map(|count| count as u64),
            message_rate: figure("message_rate")?,
            ..Detail::default()
        };
        for (_, name, percent) in self.header.percentiles.iter().take_while(|(place, ..)| *place < self.cells.len()) {
            detail.percentiles.extend(figure(name)?.map(|value| (*percent, value)));
        }
        let passed = self.parsed("validation", |cell| verdict(cell).ok_or("is not Pass or Fail"))?;
        let size = self.required("size", cells::whole)?;
        let (value, decimals) = self.required("value", |cell| cells::figure(cell, self.decimal_mark))?;
        Ok((Point { size, value, passed, detail: detail.boxed() }, decimals))
    }
}
