//! A printed table while it is being read: which lines belong to it, and what it comes to.

use std::sync::Arc;

use super::header::Header;
use super::is_figure;
use super::syntax::{Column, Line, Row, Title};
use crate::table::{Detail, Fact, Facts, Form, Kind, Point, Status, Table};
use crate::text::clean;

/// What OSU sends unless it is told otherwise.
const USUAL_DATATYPE: &str = "MPI_CHAR";
/// The most tables under one title.
const MAX_DATATYPES: usize = 16;

#[derive(Default)]
pub(super) struct Draft {
    /// The number of its first line.
    pub(super) start: usize,
    title: Option<Title>,
    earlier: Option<Earlier>,
    columns: Option<Vec<Column>>,
    buffers: Option<String>,
    facts: Facts,
    header: Header,
    points: Vec<Point>,
    decimals: usize,
    /// The cells of its last row.
    width: usize,
    laid_out: bool,
    cut: bool,
}

/// The tables before one that has no title. It belongs with them if it has a new datatype, as with `-T all`.
#[derive(Clone)]
struct Earlier {
    title: Title,
    buffers: Option<String>,
    facts: Facts,
    datatypes: Vec<String>,
}

/// What came of offering a row to a table.
pub(super) enum Fit {
    Added,
    /// It is noise, or a row of a table that we do not read.
    Ignored,
    /// It may be a row of this table, and cannot be trusted for this reason.
    Doubtful(&'static str),
    /// It may start another table.
    Other,
}

impl Draft {
    pub(super) fn new(title: Option<Title>, start: usize) -> Self {
        Self { start, title, ..Self::default() }
    }

    /// The table that follows this one with no title between.
    pub(super) fn next(&self, start: usize) -> Self {
        let mut datatypes = self.earlier.as_ref().map(|earlier| earlier.datatypes.clone()).unwrap_or_default();
        datatypes.push(self.facts.get(&Fact::Datatype).map_or(USUAL_DATATYPE, String::as_str).into());
        let title = self.title.clone().filter(|_| datatypes.len() < MAX_DATATYPES);
        let earlier =
            title.map(|title| Earlier { title, buffers: self.buffers.clone(), facts: self.facts.clone(), datatypes });
        Self { start, earlier, columns: self.columns.clone(), ..Self::default() }
    }

    /// A label such as `node7:`, as pdsh and clush write it, names a host.
    pub(super) fn written_by(&mut self, writer: &str) {
        if let Some((host, _)) = writer.split_once(':').filter(|_| writer.starts_with(char::is_alphabetic)) {
            self.facts.insert(Fact::Host, clean(host));
        }
    }

    pub(super) fn rows(&self) -> usize {
        self.points.len()
    }

    pub(super) fn is_headed(&self) -> bool {
        self.title.is_some() || self.columns.is_some()
    }

    /// Whether it is a table that lacks only a title. A lone line of two numbers could be anything.
    pub(super) fn is_untitled(&self) -> bool {
        self.title.is_none() && self.rows() >= if self.is_headed() || self.laid_out { 1 } else { 2 }
    }

    /// Whether a line that is no row describes this table, and not the next.
    pub(super) fn takes(&self, line: &Line) -> bool {
        match (line, self.title.as_ref().and_then(|title| title.kind)) {
            (Line::Comment(_) | Line::ValidationError, _) => true,
            (Line::Heading(columns), Some(kind)) if columns.first() != Some(&figure_column(kind)) => false,
            _ => self.points.is_empty(),
        }
    }

    pub(super) fn describe(&mut self, line: Line) {
        match line {
            Line::Heading(columns) => self.columns = Some(columns),
            Line::Buffers(buffers) => self.buffers = Some(buffers),
            Line::Datatype(datatype) => {
                if let Some(earlier) = self.earlier.clone().filter(|earlier| !earlier.datatypes.contains(&datatype)) {
                    (self.title, self.buffers, self.facts) = (Some(earlier.title), earlier.buffers, earlier.facts);
                }
                self.facts.insert(Fact::Datatype, datatype);
            }
            Line::Pairs(pairs, window) => {
                self.facts.insert(Fact::Pairs, clean(pairs));
                self.facts.extend(window.map(|window| (Fact::Window, clean(window))));
            }
            Line::ValidationError => self.points.last_mut().into_iter().for_each(|point| point.passed = Some(false)),
            Line::Comment(text) if self.title.as_ref().is_some_and(|title| title.ours) => self.header.read(text),
            Line::Comment(_) | Line::Title(_) | Line::Row(_) | Line::Noise => {}
        }
    }

    /// Adds a row that belongs. The file ended within it if it is `cut`.
    pub(super) fn add(&mut self, row: &Row, cut: bool) -> Fit {
        let last = self.points.last().map(|point| point.size);
        // Sizes double, though a reader may have left some out.
        let follows = match last {
            None | Some(0) => row.size.is_power_of_two() || (row.size, last) == (0, None),
            Some(last) => row.size > last && row.size.is_multiple_of(last) && (row.size / last).is_power_of_two(),
        };
        let is_next = last.map_or(follows && self.is_headed(), |last| last.saturating_mul(2).max(1) == row.size);
        let Some((value, decimals, glued)) = figure(row.cells[0]) else {
            let alone = row.cells.len() == 1 && self.is_headed() && self.is_read();
            self.cut |= alone && is_next && cut;
            return if alone && is_next {
                Fit::Doubtful("whose figure is cut short or no number")
            } else {
                Fit::Ignored
            };
        };
        let is_cell = |cell: &&str| verdict(cell).is_some() || cell.parse::<f64>().is_ok();
        let pure = !glued && row.cells[1..].iter().all(is_cell);
        if !(pure || (decimals == 2 && row.laid_out && is_next)) {
            return Fit::Ignored;
        }
        let restarts = last.is_some_and(|last| row.size <= last);
        if restarts || !(follows || row.laid_out || (last.is_none() && self.is_headed())) {
            let again = self.points.first().is_some_and(|first| row.size <= first.size);
            return match () {
                () if !self.is_headed() || (again && (row.laid_out || decimals == 2)) => Fit::Other,
                () if self.is_read() => Fit::Doubtful("whose size does not follow the row before"),
                () => Fit::Ignored,
            };
        }
        if cut && (decimals < self.decimals.max(2) || row.cells.len() < self.width || glued) {
            self.cut = true;
            return Fit::Doubtful("in which the file ends");
        }
        (self.decimals, self.width) = (self.decimals.max(decimals), row.cells.len());
        self.laid_out |= row.laid_out;
        let passed = row.cells.iter().find_map(|cell| verdict(cell));
        self.points.push(Point { size: row.size, value, passed, detail: self.detail(&row.cells).boxed() });
        Fit::Added
    }

    /// The table, or a note that says why there is none. Without a note, it was noise or lacks a title.
    pub(super) fn finish(self, source: &Arc<str>, untitled: Option<Kind>) -> Result<Table, Option<String>> {
        let line = self.start;
        let kind = match &self.title {
            Some(Title { kind: None, name, .. }) => {
                return Err(Some(format!("left out '{name}', which is another test")));
            }
            Some(_) if !self.is_read() => return Err(Some(format!("left out the matrix of windows at line {line}"))),
            Some(_) if self.points.is_empty() => return Err(Some(format!("the table at line {line} has no rows"))),
            Some(title) => title.kind,
            None if self.is_read() && self.is_untitled() => untitled,
            None if self.points.is_empty() || !self.is_headed() => None,
            None => return Err(Some(format!("left out the table at line {line}, whose columns are not OSU's"))),
        };
        let kind = kind.ok_or(None)?;
        if self.columns.as_ref().is_some_and(|columns| columns.first() != Some(&figure_column(kind))) {
            return Err(Some(format!("left out the table at line {line}, whose unit is not that of {kind}")));
        }

        let mut table = Table::new(source, Form::Printed, kind);
        (table.buffers, table.facts, table.points) = (self.buffers, self.facts, self.points);
        (table.decimals, table.status) = (self.decimals.clamp(2, 9), self.cut.then_some(Status::Incomplete));
        let Some(title) = self.title else { return Ok(table) };
        table.facts.insert(Fact::Program, title.program);
        if title.ours {
            self.header.apply(&mut table);
        } else {
            table.buffers = table.buffers.or(title.host_only.then(|| "H H".into()));
            let checked = if table.points.iter().any(|point| point.passed.is_some()) { "validation" } else { "none" };
            table.facts.extend([(Fact::Transport, "mpi".into()), (Fact::Checked, checked.into())]);
            table.facts.entry(Fact::Datatype).or_insert(USUAL_DATATYPE.into());
        }
        Ok(table)
    }

    /// Whether nothing so far says that it is a table of another shape or benchmark.
    fn is_read(&self) -> bool {
        self.title.as_ref().is_none_or(|title| title.kind.is_some())
            && self.columns.as_ref().is_none_or(|columns| matches!(columns.first(), Some(Column::Time | Column::Rate)))
            && self.facts.get(&Fact::Window).is_none_or(|window| window != "varied")
    }

    fn detail(&self, cells: &[&str]) -> Detail {
        let mut detail = Detail::default();
        // Our row that failed has one cell more than its heading.
        let columns = self.columns.iter().filter(|columns| cells.len() >= columns.len()).flatten();
        for (column, cell) in columns.zip(cells) {
            match (column, cell.parse().ok().filter(|&value| is_figure(value))) {
                (Column::Messages, rate) => detail.message_rate = rate,
                (&Column::Percentile(percent), Some(value)) => detail.percentiles.push((percent, value)),
                _ => {}
            }
        }
        detail
    }
}

fn figure_column(kind: Kind) -> Column {
    if kind.is_time() { Column::Time } else { Column::Rate }
}

/// The number that a cell starts with, its decimals, and whether other text is glued to it.
fn figure(cell: &str) -> Option<(f64, usize, bool)> {
    let (whole, rest) = cell.split_once('.')?;
    let decimals = rest.bytes().take_while(u8::is_ascii_digit).count();
    let value = cell[..whole.len() + 1 + decimals].parse().ok().filter(|&value| decimals > 0 && is_figure(value))?;
    Some((value, decimals, decimals < rest.len()))
}

pub(super) fn verdict(cell: &str) -> Option<bool> {
    [true, false].into_iter().find(|&passed| cell.eq_ignore_ascii_case(if passed { "pass" } else { "fail" }))
}
