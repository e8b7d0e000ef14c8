//! Builds one result table from the title, heading, header lines and rows that OSU or ferrybench printed.

use std::sync::Arc;

use super::header::Header;
use super::rows::{Fit, Place, Rows};
use super::syntax::{Column, Line, Row, Suite, Title};
use crate::benchmark::Benchmark;
use crate::table::{Fact, Facts, Form, Status, Table};
use crate::text::clean_whole;

/// The MPI datatype that OSU uses without `-T`.
const USUAL_DATATYPE: &str = "MPI_CHAR";
/// The maximum number of tables, one for each datatype, that share one title.
const MAX_DATATYPES: usize = 16;

/// A printed table whose lines are still being read.
#[derive(Default)]
pub(super) struct Draft {
    /// The number of the table's first line in the log.
    pub(super) start: usize,
    pub(super) title: Option<Title>,
    earlier: Option<Earlier>,
    /// The columns after the size column, once a heading has been read.
    pub(super) columns: Option<Vec<Column>>,
    pub(super) buffers: Option<String>,
    pub(super) facts: Facts,
    /// Whether the table is one column of a grid. Such a table counts as having a heading, even if that has no unit.
    pub(super) is_column: bool,
    header: Header,
    pub(super) rows: Rows,
}

/// The tables directly above an untitled table. With `-T all`, OSU prints one title and then a table for each datatype,
/// so an untitled table inherits this state if its datatype is not in `datatypes`.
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

    /// Starts the table that follows this one at line `start` without a title of its own.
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

    /// Returns whether the table has a title or a heading but no row yet.
    pub(super) fn awaits_rows(&self) -> bool {
        self.is_headed() && self.rows.points.is_empty()
    }

    pub(super) fn is_ours(&self) -> bool {
        self.title.as_ref().is_some_and(|title| title.suite == Suite::Ferrybench)
    }

    /// Returns whether the table has no title but enough rows to be a table. One row is enough only with a heading or
    /// in OSU's alignment, because a single line of two numbers could be any output.
    pub(super) fn is_untitled(&self) -> bool {
        self.title.is_none() && self.rows.points.len() >= if self.is_headed() || self.rows.laid_out { 1 } else { 2 }
    }

    /// Returns the type of the first column after the size, or `None` if the table has no heading.
    pub(super) fn unit(&self) -> Option<Column> {
        self.columns.as_ref().map(|columns| columns.first().copied().unwrap_or(Column::Other))
    }

    /// Returns whether `line`, which is not a row, belongs to this table instead of starting the next one.
    pub(super) fn takes(&self, line: &Line) -> bool {
        match (line, self.title.as_ref().and_then(|title| title.kind)) {
            (Line::Comment(_), _) => true,
            (Line::Heading(columns), Some(kind)) if columns.first() != Some(&Column::of(kind)) => false,
            _ => self.rows.points.is_empty(),
        }
    }

    /// Records what a heading or a `#` line states about the table.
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

    /// Adds `row` if it fits this table. Suspicious rows of an unsupported table are ignored without a note.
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

    /// Returns the note that explains why the table is skipped, if its title or its columns are unsupported.
    pub(super) fn obstacle(&self) -> Option<String> {
        let line = self.start;
        match &self.title {
            Some(Title { kind: None, name, .. }) => Some(format!("left out '{name}', which is another test")),
            Some(_) if self.has_varied_window() => Some(format!("left out the matrix of windows at line {line}")),
            _ if self.is_read() || self.rows.points.is_empty() => None,
            _ => Some(format!("left out the table at line {line}, whose columns are not OSU's")),
        }
    }

    /// Converts the builder into a table. One that OSU printed gets the transport `mpi`, and OSU's defaults.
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

    /// Returns false if the lines so far show a benchmark or a layout that is not supported.
    pub(super) fn is_read(&self) -> bool {
        self.title.as_ref().is_none_or(|title| title.kind.is_some())
            && self.unit().is_none_or(Column::is_figure)
            && !self.has_varied_window()
    }

    /// Returns whether this is the output of `osu_mbw_mr -V`: a matrix of bandwidths, and then one of message rates.
    fn has_varied_window(&self) -> bool {
        self.facts.get(&Fact::Window).is_some_and(|window| window == "varied")
    }
}
