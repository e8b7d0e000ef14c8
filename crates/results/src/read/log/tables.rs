//! Holds the tables of a log that are still being read, and routes each title, heading and row to the right one.
//!
//! Each output stream (a rank, a host or a container) has its own open table, which keeps interleaved output apart.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::context::{Context, Death, Subject, Surroundings};
use super::marks::Writer;
use super::outcome::{self, Budget, Origin};
use super::pieces::Piece;
use super::untitled::History;
use crate::read::draft::Draft;
use crate::read::rows::{Fit, Place};
use crate::read::syntax::{Column, Line, Row};
use crate::read::{Cause, Reading};
use crate::text::count;

/// The maximum number of streams that have an open table. When it is reached, all open tables are closed.
const MAX_WRITERS: usize = 4096;

/// A table that is still being read, with what the surrounding lines said about it.
pub(super) struct Open {
    pub(super) draft: Draft,
    pub(super) surroundings: Surroundings,
    /// Whether other text preceded the title on its line, so that the title alone does not prove that a benchmark ran.
    pub(super) is_quoted: bool,
}

/// The open table of each stream, and the state that is needed to finish the tables of one log.
pub(super) struct Tables<'a, 'b> {
    pub(super) reading: &'a mut Reading<'b>,
    pub(super) context: Context,
    pub(super) budget: Budget,
    /// Whether the log has had any title or heading so far.
    pub(super) any_headed: bool,
    open: BTreeMap<Writer, Open>,
    /// The stream that printed the latest title or heading, until a row follows.
    awaiting: Option<Writer>,
    /// Maps a stream to the stream whose table it continues. A logger's prefix can change between header and rows.
    aliases: BTreeMap<Writer, Writer>,
    history: History,
    /// The origin of each table that was passed to the sink, in the same order.
    origins: Vec<Origin>,
    /// The number of tables that were skipped because they have no title, and the first line of the first one.
    untitled: Option<(usize, usize)>,
    /// The number of isolated rows that belong to no table, and the line of the first one.
    strays: Option<(usize, usize)>,
}

impl<'a, 'b> Tables<'a, 'b> {
    pub(super) fn new(reading: &'a mut Reading<'b>) -> Self {
        Self {
            reading,
            context: Context::default(),
            budget: Budget::default(),
            any_headed: false,
            open: BTreeMap::new(),
            awaiting: None,
            aliases: BTreeMap::new(),
            history: History::default(),
            origins: Vec::new(),
            untitled: None,
            strays: None,
        }
    }

    /// Returns the open table that the lines of `stream` currently go to.
    pub(super) fn of(&self, writer: &Writer) -> Option<&Draft> {
        self.open.get(self.aliases.get(writer).unwrap_or(writer)).map(|open| &open.draft)
    }

    /// Returns the stream whose table `segment` belongs to. If the segment completes a table that another stream began
    /// and that has no rows yet, its own stream becomes an alias of that one.
    pub(super) fn owner(&mut self, piece: &Piece) -> Writer {
        let writer = piece.full_writer();
        if matches!(piece.line, Line::Title(_)) {
            self.aliases.remove(&writer);
            return writer;
        }
        let awaiting = self.awaiting.as_ref().filter(|&other| *other != writer && other.lane == writer.lane);
        let awaiting =
            awaiting.filter(|other| other.host.is_none() || writer.host.is_none() || other.host == writer.host);
        if let Some((other, open)) = awaiting.and_then(|other| self.open.get_key_value(other)) {
            let own = self.open.get(&writer).map(|open| &open.draft);
            let completes = match &piece.line {
                Line::Row(row) => row.laid_out && !own.is_some_and(Draft::is_headed),
                Line::Heading(_) => open.draft.columns.is_none() && !own.is_some_and(Draft::awaits_rows),
                Line::Datatype(_) | Line::Buffers(_) | Line::Pairs(..) => !own.is_some_and(Draft::awaits_rows),
                _ => false,
            };
            if completes && self.aliases.len() < MAX_WRITERS {
                self.aliases.insert(writer.clone(), other.clone());
            }
        }
        self.aliases.get(&writer).cloned().unwrap_or(writer)
    }

    /// Adds a segment to the open table of `stream`, or starts a new table with it.
    pub(super) fn take(&mut self, writer: Writer, piece: Piece, place: Place) -> Result<(), Cause> {
        let open = self.open.get_mut(&writer).map(|open| &mut open.draft);
        let draft = match (piece.line, open) {
            (Line::Noise, _) | (Line::Comment(_) | Line::ValidationError(_), None) => return Ok(()),
            (Line::ValidationError(size), Some(draft)) => {
                return match draft.rows.fail(size) {
                    Fit::Added => self.reading.count_row(),
                    // Skipping this line would let a table with a validation failure pass.
                    Fit::Doubtful(why) => Err(Cause::Bad(format!("line {} {why}", place.line))),
                    Fit::Ignored | Fit::Other => Ok(()),
                };
            }
            (Line::Row(row), open) => {
                // After unrecognized text, only a row with OSU's alignment can start a table.
                let may_start =
                    !piece.is_embedded || (row.laid_out && piece.prefix.is_some_and(|prefix| prefix.trim() != "#"));
                let fit = open.map_or(Fit::Other, |draft| draft.add(&row, place));
                return match fit {
                    Fit::Other if may_start => self.start_with_row(writer, &row, place),
                    Fit::Other => {
                        self.doubt(&piece.writer, &row, place.line);
                        Ok(())
                    }
                    fit => self.count(&writer, fit, place.line),
                };
            }
            (Line::Title(title), _) => Draft::new(Some(title), place.line),
            (line, Some(draft)) if draft.takes(&line) => {
                let is_first_heading = !draft.is_headed() && matches!(line, Line::Heading(_));
                draft.describe(line);
                if is_first_heading {
                    self.enter(&writer);
                }
                return Ok(());
            }
            (line, before) => {
                let mut draft = before.map_or(Draft::new(None, place.line), |before| before.next(place.line));
                draft.describe(line);
                draft
            }
        };
        self.start(writer, draft, piece.is_embedded)
    }

    fn start_with_row(&mut self, writer: Writer, row: &Row, place: Place) -> Result<(), Cause> {
        let mut draft = Draft::new(None, place.line);
        if !matches!(draft.add(row, place), Fit::Added) {
            if row.laid_out {
                self.doubt(&writer, row, place.line);
            }
            return Ok(());
        }
        self.start(writer, draft, false)?;
        self.reading.count_row()
    }

    /// Adds a note about a skipped row, if it has OSU's alignment or would continue the open table.
    fn doubt(&mut self, writer: &Writer, row: &Row, line: usize) {
        let fits =
            self.of(writer).is_some_and(|draft| draft.is_headed() && draft.is_read() && draft.rows.continues(row.size));
        if row.laid_out || fits {
            self.reading.notes.add(format!("left out line {line}, which has other text around its row"));
        }
    }

    /// Updates the row count, the notes and the context after a row was offered to the table of `stream`.
    fn count(&mut self, writer: &Writer, fit: Fit, line: usize) -> Result<(), Cause> {
        let Some(Open { draft, .. }) = self.open.get_mut(writer) else { return Ok(()) };
        for displaced in std::mem::take(&mut draft.rows.displaced) {
            self.reading.reader.rows -= 1;
            self.reading.notes.add(format!("left out line {displaced}, which is not laid out like the rows after it"));
        }
        if matches!(fit, Fit::Added) {
            if !draft.is_headed() && draft.rows.points.len() == 2 {
                self.enter(writer);
            }
            self.awaiting.take_if(|awaiting| awaiting == writer);
        }
        self.account(fit, line)
    }

    /// Counts an added row against the row limit, or adds a note that says why a suspicious row was skipped.
    pub(super) fn account(&mut self, fit: Fit, line: usize) -> Result<(), Cause> {
        match fit {
            Fit::Added => return self.reading.count_row(),
            Fit::Doubtful(why) => self.reading.notes.add(format!("left out line {line}, {why}")),
            Fit::Ignored | Fit::Other => {}
        }
        Ok(())
    }

    fn start(&mut self, writer: Writer, draft: Draft, is_quoted: bool) -> Result<(), Cause> {
        if self.open.len() >= MAX_WRITERS {
            self.close_where(|_| true)?;
        }
        let (is_headed, surroundings) = (draft.is_headed(), self.context.surroundings(&writer));
        if let Some(before) = self.open.insert(writer.clone(), Open { draft, surroundings, is_quoted }) {
            self.close(before)?;
        }
        if is_headed {
            self.enter(&writer);
        }
        Ok(())
    }

    /// Makes the table of `stream` the one that the following output is attributed to.
    fn enter(&mut self, writer: &Writer) {
        let Some(open) = self.open.get_mut(writer) else { return };
        self.context.enter(writer, &mut open.surroundings);
        self.any_headed |= open.draft.is_headed();
        self.awaiting = open.draft.awaits_rows().then(|| writer.clone());
    }

    pub(super) fn is_awaiting(&self) -> bool {
        self.awaiting.is_some()
    }

    /// Removes and returns the table that has a title or heading but no rows yet, because its rows follow as a grid.
    pub(super) fn take_awaiting(&mut self) -> Option<Open> {
        self.open.remove(&self.awaiting.take()?)
    }

    /// Returns the table that a crash message or warning refers to: that of the line's own host, or else the latest.
    fn in_trouble(&mut self, writer: &Writer) -> Option<&mut Open> {
        let Subject::Table(latest) = &self.context.subject else { return None };
        let host = latest.host.as_ref().and(writer.host.as_ref());
        let own = host.map(|host| Writer { lane: 0, labels: format!("{host}:"), host: Some(host.clone()) });
        let key = own.as_ref().filter(|own| self.open.contains_key(own)).unwrap_or(latest);
        self.open.get_mut(key)
    }

    pub(super) fn take_death(&mut self, writer: &Writer, death: Death) {
        if let Some(open) = self.in_trouble(writer) {
            open.surroundings.death.get_or_insert(death);
        }
    }

    /// Attaches a network warning to the current table if that has no rows yet, and otherwise keeps it for the next.
    /// An MPI warns while it initializes or connects, so a warning after the first rows is most likely the next run's.
    pub(super) fn take_network_warning(&mut self, writer: &Writer, quote: String) {
        match self.in_trouble(writer).filter(|open| open.draft.rows.points.is_empty()) {
            Some(open) => _ = open.surroundings.network_warning.get_or_insert(quote),
            None => _ = self.context.network_warning.get_or_insert(quote),
        }
    }

    /// Closes the table of a stream that starts another benchmark, unless that table is still waiting for its rows.
    pub(super) fn end_run(&mut self, writer: &Writer) -> Result<(), Cause> {
        self.give_warning_to_last();
        let owner = self.aliases.get(writer).unwrap_or(writer);
        let ended = self.open.get(owner).is_some_and(|open| !open.draft.awaits_rows()).then(|| self.open.remove(owner));
        ended.flatten().map_or(Ok(()), |open| self.close(open))
    }

    /// Attaches a network warning that no table followed to the latest table, whose run must have printed it late.
    fn give_warning_to_last(&mut self) {
        let Some(warning) = self.context.network_warning.take() else { return };
        if let Some(open) = self.open.values_mut().max_by_key(|open| open.draft.start) {
            open.surroundings.network_warning.get_or_insert(warning);
        }
    }

    pub(super) fn close_where(&mut self, has_ended: impl Fn(&Writer) -> bool) -> Result<(), Cause> {
        let ended: BTreeMap<_, _>;
        (ended, self.open) = std::mem::take(&mut self.open).into_iter().partition(|(writer, _)| has_ended(writer));
        ended.into_values().sorted_by_key(|open| open.surroundings.number).try_for_each(|open| self.close(open))
    }

    /// Identifies the benchmark of a finished table and passes the table to the sink, or records why it is skipped.
    pub(super) fn close(&mut self, Open { mut draft, surroundings, is_quoted }: Open) -> Result<(), Cause> {
        let (start, rows, chosen) = (draft.start, draft.rows.points.len(), self.reading.reader.untitled);
        // A script may contain a title because it searches for one or prints one.
        if is_quoted && rows == 0 && draft.columns.is_none() && surroundings.death.is_none() {
            return Ok(());
        }
        let obstacle = draft.obstacle();
        let is_untitled = obstacle.is_none() && draft.is_untitled();
        let guess = is_untitled.then(|| self.history.identify(&mut draft, surroundings.caption, chosen)).flatten();
        let kind = guess.as_ref().map(|guess| guess.kind).or(draft.title.as_ref().and_then(|title| title.kind));
        // A document may use a title as a section heading, so one without a version does not prove that a run started.
        let is_certain = draft.title.as_ref().is_some_and(|title| title.has_version);
        let has_run = rows > 0 || is_certain || draft.columns.is_some() || surroundings.death.is_some();
        let Some(kind) = kind.filter(|_| obstacle.is_none() && has_run) else {
            self.reading.reader.rows -= rows;
            if obstacle.is_some() {
                self.history.record(&draft, None);
            }
            let wrong_unit =
                chosen.filter(|&kind| is_untitled && draft.unit().is_some_and(|unit| unit != Column::of(kind)));
            let wrong_unit =
                wrong_unit.map(|kind| format!("left out the table at line {start}, whose unit is not that of {kind}"));
            match obstacle.or(wrong_unit) {
                Some(note) => self.reading.notes.add(note),
                None if is_untitled => self.untitled.get_or_insert((0, start)).0 += 1,
                None if rows > 0 => self.strays.get_or_insert((0, start)).0 += 1,
                None => {}
            }
            return Ok(());
        };
        let (inherited_buffers, note) = guess.map_or((None, None), |guess| (guess.buffers, guess.note));
        let surplus = draft.rows.surplus.filter(|_| draft.columns.is_some() || !(kind.has_pairs() || draft.is_ours()));
        let surplus = surplus.map(|line| {
            format!("read only the first figure of each row from line {line}: no heading names the others")
        });
        note.into_iter().chain(surplus).for_each(|note| self.reading.notes.add(note));

        let host_only = draft.buffers.is_none() && draft.title.as_ref().is_some_and(|title| title.host_only);
        let buffers = draft.buffers.clone().or(host_only.then(|| "H H".into())).or(inherited_buffers.clone());
        self.history.record(&draft, buffers);
        self.origins.push(Origin { start, surroundings, is_ours: draft.is_ours(), host_only, inherited_buffers });
        let table = draft.finish(&self.reading.source, kind);
        self.reading.keep(table)
    }

    /// Closes all tables and matches them with their commands. Returns whether the log had any supported table.
    pub(super) fn finish(mut self) -> Result<bool, Cause> {
        self.give_warning_to_last();
        self.close_where(|_| true)?;
        if let Some((tables, line)) = self.untitled {
            let tables = count(tables, "table");
            self.reading
                .notes
                .add(format!("left out {tables} with no title, from line {line}; --benchmark says what ran"));
        }
        if let Some((rows, line)) = self.strays.filter(|_| self.any_headed) {
            let rows = count(rows, "line");
            self.reading.notes.add(format!("left out {rows} like a row that no table goes with, from line {line}"));
        }
        let has_tables = !self.origins.is_empty();
        outcome::settle(self.reading, self.origins, self.context, &mut self.budget)?;
        Ok(has_tables)
    }
}
