//! A printed table while it is being read: which lines belong to it, and what it comes to.

use std::sync::Arc;

use super::header::Header;
use super::rows::{Fit, Rows};
use super::syntax::{Column, Line, Row, Title};
use crate::benchmark::Benchmark;
use crate::table::{Fact, Facts, Form, Status, Table};
use crate::text::clean;

/// What OSU sends unless it is told otherwise.
const USUAL_DATATYPE: &str = "MPI_CHAR";
/// Labels that are no hosts.
const LOG_LEVELS: [&str; 7] = ["debug", "info", "log", "out", "output", "stdout", "stderr"];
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
    rows: Rows,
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

    /// A label such as `node7:` or `10.0.0.7:`, as pdsh and clush write it, names a host.
    pub(super) fn written_by(&mut self, writer: &str) {
        let names = writer.split_inclusive(':').filter_map(|label| label.strip_suffix(':'));
        let mut names = names.filter(|name| !name.contains(['[', ']', '<']) && name.parse::<u64>().is_err());
        if let Some(host) = names.find(|name| !LOG_LEVELS.iter().any(|level| name.eq_ignore_ascii_case(level))) {
            self.facts.insert(Fact::Host, clean(host));
        }
    }

    pub(super) fn rows(&self) -> usize {
        self.rows.points.len()
    }

    pub(super) fn is_headed(&self) -> bool {
        self.title.is_some() || self.columns.is_some()
    }

    /// Whether it is a table that lacks only a title. A lone line of two numbers could be anything.
    pub(super) fn is_untitled(&self) -> bool {
        self.title.is_none() && self.rows() >= if self.is_headed() || self.rows.laid_out { 1 } else { 2 }
    }

    /// Whether a line that is no row describes this table, and not the next.
    pub(super) fn takes(&self, line: &Line) -> bool {
        match (line, self.title.as_ref().and_then(|title| title.kind)) {
            (Line::Comment(_), _) => true,
            (Line::Heading(columns), Some(kind)) if columns.first() != Some(&figure_column(kind)) => false,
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
                self.facts.insert(Fact::Pairs, clean(pairs));
                self.facts.extend(window.map(|window| (Fact::Window, clean(window))));
            }
            Line::Comment(text) if self.title.as_ref().is_some_and(|title| title.ours) => self.header.read(text),
            Line::Comment(_) | Line::Title(_) | Line::Row(_) | Line::ValidationError(_) | Line::Noise => {}
        }
    }

    /// Adds a row that belongs. The file ended within it if it is `cut`.
    pub(super) fn add(&mut self, row: &Row, cut: bool) -> Fit {
        if self.has_varied_window() {
            return Fit::Ignored;
        }
        let headed = self.is_headed();
        match self.rows.add(row, self.columns.as_deref().unwrap_or_default(), headed, cut) {
            Fit::Doubtful(_) if !self.is_read() => Fit::Ignored,
            fit => fit,
        }
    }

    /// Takes OSU's word that wrong data arrived.
    pub(super) fn fail(&mut self, size: Option<usize>) -> Fit {
        self.rows.fail(size)
    }

    /// The table, or a note that says why there is none. Without a note, it was noise or lacks a title.
    pub(super) fn finish(self, source: &Arc<str>, untitled: Option<Benchmark>) -> Result<Table, Option<String>> {
        let line = self.start;
        let kind = match &self.title {
            Some(Title { kind: None, name, .. }) => {
                return Err(Some(format!("left out '{name}', which is another test")));
            }
            Some(_) if !self.is_read() => return Err(Some(format!("left out the matrix of windows at line {line}"))),
            Some(_) if self.rows.points.is_empty() => {
                return Err(Some(format!("the table at line {line} has no rows")));
            }
            Some(title) => title.kind,
            None if self.is_read() && self.is_untitled() => untitled,
            None if self.rows.points.is_empty() || !self.is_headed() => None,
            None => return Err(Some(format!("left out the table at line {line}, whose columns are not OSU's"))),
        };
        let kind = kind.ok_or(None)?;
        if self.columns.as_ref().is_some_and(|columns| columns.first() != Some(&figure_column(kind))) {
            return Err(Some(format!("left out the table at line {line}, whose unit is not that of {kind}")));
        }

        let mut table = Table::new(source, Form::Printed, kind);
        (table.buffers, table.facts, table.points) = (self.buffers, self.facts, self.rows.points);
        (table.decimals, table.status) = (self.rows.decimals.clamp(2, 9), self.rows.cut.then_some(Status::Incomplete));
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
            && !self.has_varied_window()
    }

    /// Whether it is `-V`'s matrix of rates, which one of message rates follows.
    fn has_varied_window(&self) -> bool {
        self.facts.get(&Fact::Window).is_some_and(|window| window == "varied")
    }
}

fn figure_column(kind: Benchmark) -> Column {
    if kind.is_time() { Column::Time } else { Column::Rate }
}
