//! A printed table while it is being read: which lines belong to it, and what it comes to.

use std::sync::Arc;

use super::header::Header;
use super::rows::{Fit, Place, Rows};
use super::syntax::{Column, Line, Row, Suite, Title};
use crate::benchmark::Benchmark;
use crate::table::{Fact, Facts, Form, Status, Table};
use crate::text::clean_whole;

/// What OSU sends unless it is told otherwise.
const USUAL_DATATYPE: &str = "MPI_CHAR";
/// The most tables under one title.
const MAX_DATATYPES: usize = 16;

#[derive(Default)]
pub(super) struct Draft {
    /// The number of its first line.
    pub(super) start: usize,
    pub(super) title: Option<Title>,
    earlier: Option<Earlier>,
    pub(super) columns: Option<Vec<Column>>,
    pub(super) buffers: Option<String>,
    pub(super) facts: Facts,
    /// Whether it is a column of a table with a header, whatever that says.
    pub(super) is_column: bool,
    header: Header,
    pub(super) rows: Rows,
}

/// The tables before one that has no title. It belongs with them if it has a new datatype, as with `-T all`.
#[derive(Clone)]
struct Earlier {
    title: Title,
    buffers: Option<String>,
    facts: Facts,
    datatypes: Vec<String>,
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

    pub(super) fn is_headed(&self) -> bool {
        self.title.is_some() || self.columns.is_some() || self.is_column
    }

    /// Whether it has a title or a heading, and no row yet.
    pub(super) fn awaits_rows(&self) -> bool {
        self.is_headed() && self.rows.points.is_empty()
    }

    pub(super) fn is_ours(&self) -> bool {
        self.title.as_ref().is_some_and(|title| title.suite == Suite::Ferrybench)
    }

    /// Whether it is a table that lacks only a title. A lone line of two numbers could be anything.
    pub(super) fn is_untitled(&self) -> bool {
        self.title.is_none() && self.rows.points.len() >= if self.is_headed() || self.rows.laid_out { 1 } else { 2 }
    }

    /// The column after the sizes, if it has a heading.
    pub(super) fn unit(&self) -> Option<Column> {
        self.columns.as_ref().map(|columns| columns.first().copied().unwrap_or(Column::Other))
    }

    /// Whether a line that is no row describes this table, and not the next.
    pub(super) fn takes(&self, line: &Line) -> bool {
        match (line, self.title.as_ref().and_then(|title| title.kind)) {
            (Line::Comment(_), _) => true,
            (Line::Heading(columns), Some(kind)) if columns.first() != Some(&Column::of(kind)) => false,
            _ => self.rows.points.is_empty(),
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
                self.facts.insert(Fact::Pairs, clean_whole(pairs));
                self.facts.extend(window.map(|window| (Fact::Window, clean_whole(window))));
            }
            Line::Comment(text) if self.is_ours() => self.header.read(text),
            Line::Comment(_) | Line::Title(_) | Line::Row(_) | Line::ValidationError(_) | Line::Noise => {}
        }
    }

    /// Adds a row that belongs.
    pub(super) fn add(&mut self, row: &Row, place: Place) -> Fit {
        if self.has_varied_window() {
            return Fit::Ignored;
        }
        let headed = self.is_headed();
        match self.rows.add(row, self.columns.as_deref().unwrap_or_default(), headed, place) {
            Fit::Doubtful(_) if !self.is_read() => Fit::Ignored,
            fit => fit,
        }
    }

    /// Why it is no table that we read, if it has a title or rows that show this.
    pub(super) fn obstacle(&self) -> Option<String> {
        let line = self.start;
        match &self.title {
            Some(Title { kind: None, name, .. }) => Some(format!("left out '{name}', which is another test")),
            Some(_) if self.has_varied_window() => Some(format!("left out the matrix of windows at line {line}")),
            _ if self.is_read() || self.rows.points.is_empty() => None,
            _ => Some(format!("left out the table at line {line}, whose columns are not OSU's")),
        }
    }

    pub(super) fn finish(self, source: &Arc<str>, kind: Benchmark) -> Table {
        let mut table = Table::new(source, Form::Printed, kind);
        (table.buffers, table.facts, table.points) = (self.buffers, self.facts, self.rows.points);
        (table.decimals, table.status) = (self.rows.decimals.clamp(2, 9), self.rows.cut.then_some(Status::Incomplete));
        let Some(title) = self.title else { return table };
        table.facts.insert(Fact::Program, title.program);
        table.accelerator = title.accelerator;
        if title.suite == Suite::Ferrybench {
            self.header.apply(&mut table);
            return table;
        }
        table.buffers = table.buffers.or(title.host_only.then(|| "H H".into()));
        let checked = if table.points.iter().any(|point| point.passed.is_some()) { "validation" } else { "none" };
        table.facts.extend([(Fact::Transport, "mpi".into()), (Fact::Checked, checked.into())]);
        if title.suite == Suite::Osu {
            table.facts.entry(Fact::Datatype).or_insert(USUAL_DATATYPE.into());
        }
        table
    }

    /// Whether nothing so far says that it is a table of another shape or benchmark.
    pub(super) fn is_read(&self) -> bool {
        self.title.as_ref().is_none_or(|title| title.kind.is_some())
            && self.unit().is_none_or(Column::is_figure)
            && !self.has_varied_window()
    }

    /// Whether it is `-V`'s matrix of rates, which one of message rates follows.
    fn has_varied_window(&self) -> bool {
        self.facts.get(&Fact::Window).is_some_and(|window| window == "varied")
    }
}
