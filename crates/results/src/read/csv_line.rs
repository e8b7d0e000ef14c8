//! One line of a CSV, as a row and the table that it belongs to.

use csv::StringRecord;

use super::csv::Header;
use super::rows::verdict;
use super::{Cause, Reading, cells};
use crate::benchmark::Benchmark;
use crate::buffers;
use crate::spreadsheet::restore;
use crate::table::{Detail, Fact, Facts, Form, Point, Table, UNKNOWN};
use crate::text::{clean, clean_whole, shorten};

/// A line under its header.
pub(super) struct Line<'a> {
    pub(super) header: &'a Header,
    pub(super) cells: &'a StringRecord,
    pub(super) number: usize,
    pub(super) decimal_mark: Option<char>,
}

/// What the rows of one table share. Files that were joined each start a section, and count from 1 again.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    section: usize,
    pub(super) number: usize,
    kind: Benchmark,
    buffers: Option<String>,
    facts: Facts,
    file: Option<String>,
}

impl Line<'_> {
    pub(super) fn cell(&self, name: &str) -> Option<&str> {
        let cell = self.cells.get(self.header.places.get(name)?[0])?.trim_matches(char::is_control);
        // After `, ` the quotes are part of the cell.
        Some(cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell))
            .filter(|cell| !cell.is_empty())
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(clean_whole(&restore(self.cell(name)?)).replace('\u{a0}', " ")).filter(|text| !text.is_empty())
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

    pub(super) fn table(&self, key: Key, reading: &Reading) -> Result<Table, Cause> {
        let status =
            self.parsed("status", |cell| cell.parse().map_err(|_| "is not complete, incomplete or not-a-result"))?;
        let source = key.file.map_or(reading.source.clone(), Into::into);
        Ok(Table { buffers: key.buffers, facts: key.facts, status, ..Table::new(&source, Form::Csv, key.kind) })
    }

    /// The row, and the decimals of its figure.
    pub(super) fn point(&self) -> Result<(Point, i32), Cause> {
        // A unit in its place also shows that the figure before it is whole.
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
