//! Parses grids, which are tables that may have one column for each run: Markdown and other tables with `|` between
//! their cells, and OSU tables into which further columns were pasted. Each run becomes a result table of its own.

mod columns;
mod header;

use self::columns::Grid;
use self::header::Header;
use super::marks::Writer;
use super::pieces::Piece;
use super::tables::{Open, Tables};
use super::untitled::{Caption, Named};
use crate::read::Cause;
use crate::read::draft::Draft;
use crate::read::rows::Fit;
use crate::read::syntax::Line;

/// If no heading mentions sizes, a column with this many powers of two may hold message sizes.
const PERHAPS_SIZES: usize = 3;
/// If no heading mentions sizes, a column with this many powers of two is assumed to hold message sizes.
const SURELY_SIZES: usize = 8;

/// The state of parsing the grids of one log. At most one grid is open at a time.
#[derive(Default)]
pub(super) struct Grids {
    /// The `|`-separated lines that no row has followed yet.
    header: Header,
    /// The previous line, if it had a `|` but was not split into cells. It is a header if a separator line follows.
    last_line: String,
    /// The stream, text and line number of an OSU-style heading that names several runs, until its first row.
    heading: Option<(Writer, String, usize)>,
    open: Option<OpenGrid>,
}

struct OpenGrid {
    grid: Grid,
    /// The table that a title or heading above the grid had started, or an empty one. Every run inherits from it.
    above: Open,
    /// The stream that prints the rows, or `None` if the rows are `|`-separated.
    writer: Option<Writer>,
    /// Whether a title or a heading shows that the rows are message sizes.
    is_by_size: bool,
    has_header: bool,
}

impl Grids {
    /// Parses `line` if it consists of `|`-separated cells, and returns whether it does.
    pub(super) fn read_line(&mut self, line: &str, number: usize, tables: &mut Tables) -> Result<bool, Cause> {
        let Some(cells) = header::cells_of(line) else {
            self.last_line.clear();
            self.last_line.push_str(if line.contains('|') { line } else { "" });
            if (self.open.is_some() || !self.header.is_empty()) && line.contains(char::is_alphanumeric) {
                self.header = Header::default();
                if self.open.as_ref().is_some_and(|open| open.writer.is_none()) {
                    self.close(tables)?;
                }
            }
            return Ok(false);
        };
        let last_line = std::mem::take(&mut self.last_line);
        if header::is_rule(&cells) && !last_line.is_empty() {
            self.header.push(&last_line.split('|').collect::<Vec<_>>(), number - 1);
        }
        if !header::is_row(&cells) {
            self.header.push(&cells, number);
            return Ok(true);
        }
        let mut header = std::mem::take(&mut self.header);
        if self.open.is_none() || header.is_new_table() {
            self.close(tables)?;
            if header.is_empty() {
                header.start = number;
            }
            self.start(&header, &cells, None, tables);
        }
        self.add(&cells, number, tables).map(|()| true)
    }

    /// Consumes an OSU-style heading or row if it belongs to a table with several runs, and returns whether it does.
    pub(super) fn take(
        &mut self,
        piece: &Piece,
        writer: &Writer,
        number: usize,
        tables: &mut Tables,
    ) -> Result<bool, Cause> {
        match &piece.line {
            Line::Row(row) if self.heading.is_some() || self.open.is_some() => {
                let (size, has_figure) = (row.size.to_string(), row.cells.iter().any(|cell| cell.contains(['.', ','])));
                let cells: Vec<_> = [size.as_str()].into_iter().chain(row.cells.iter().copied()).collect();
                if let Some((_, text, start)) = self.heading.take_if(|(own, ..)| own == writer && has_figure) {
                    self.start(
                        &Header::of_heading(&text, start, row.cells.len()),
                        &cells,
                        Some(writer.clone()),
                        tables,
                    );
                }
                match self.open.as_ref().is_some_and(|open| open.writer.as_ref() == Some(writer)) {
                    true if has_figure => self.add(&cells, number, tables)?,
                    true => tables.account(Fit::Doubtful("whose figure has no decimals"), number)?,
                    false => return Ok(false),
                }
                Ok(true)
            }
            Line::Title(_) => self.close(tables).map(|()| false),
            Line::Heading(columns) => {
                self.close(tables)?;
                let is_titled = tables.of(writer).is_some_and(|draft| draft.awaits_rows() && draft.is_read());
                let figures = columns.iter().filter(|column| column.is_figure()).count();
                let names_runs = figures > 1 || (is_titled && !columns.first().is_some_and(|first| first.is_figure()));
                self.heading = names_runs.then(|| (writer.clone(), piece.text.into(), number));
                Ok(names_runs)
            }
            _ => Ok(false),
        }
    }

    fn start(&mut self, header: &Header, first: &[&str], writer: Option<Writer>, tables: &mut Tables) {
        let is_by_size = header.names_sizes() || tables.is_awaiting();
        let mut above = tables.take_awaiting().unwrap_or_else(|| {
            let surroundings = tables.context.surroundings(writer.as_ref().unwrap_or(&Writer::default()));
            Open { draft: Draft::default(), surroundings, is_quoted: false }
        });
        if is_by_size {
            tables.context.enter(&Writer::default(), &mut above.surroundings);
        }
        let (grid, has_header) = (Grid::new(header, first, &above.draft), !header.is_empty());
        self.open = Some(OpenGrid { grid, above, writer, is_by_size, has_header });
    }

    fn add(&mut self, cells: &[&str], number: usize, tables: &mut Tables) -> Result<(), Cause> {
        let Some(open) = &mut self.open else { return Ok(()) };
        for fit in open.grid.add(cells) {
            match fit {
                Fit::Doubtful(_) if !open.is_by_size && !open.grid.has_powers_of_two(PERHAPS_SIZES) => {}
                fit => tables.account(fit, number)?,
            }
        }
        Ok(())
    }

    /// Closes the open grid and passes on its runs as tables, unless its rows do not seem to be message sizes.
    pub(super) fn close(&mut self, tables: &mut Tables) -> Result<(), Cause> {
        self.heading = None;
        let Some(OpenGrid { grid, mut above, is_by_size, has_header, .. }) = self.open.take() else { return Ok(()) };
        // Rows without a header may be the rest of a table that other text interrupted.
        let fewest = if !has_header && tables.any_headed { 1 } else { PERHAPS_SIZES };
        if !is_by_size && !grid.has_powers_of_two(fewest) {
            tables.reading.reader.rows -= grid.runs.iter().map(|run| run.draft.rows.points.len()).sum::<usize>();
            return Ok(());
        }
        if !is_by_size && !grid.has_powers_of_two(SURELY_SIZES) {
            // Ignore any program named above, so that an untitled grid is read only if `--benchmark` is given.
            above.surroundings.caption = Caption { program: Some(Named::AnotherTest), ..Caption::default() };
        }
        grid.notes.into_iter().for_each(|note| tables.reading.notes.add(note));
        let mut drafts = grid.runs.into_iter().map(|run| run.draft).filter(|draft| !draft.rows.points.is_empty());
        drafts.try_for_each(|draft| {
            tables.any_headed = true;
            tables.close(Open { draft, surroundings: above.surroundings.clone(), is_quoted: false })
        })
    }
}
