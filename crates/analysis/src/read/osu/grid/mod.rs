//! Parses grids, which are tables that may have one column for each run: Markdown and other tables with `|` between
//! their cells, and OSU tables into which further columns were pasted. Each run becomes a result table of its own.

mod columns;
mod header;

use self::columns::Grid;
use self::header::GridHeader;
use super::open_tables::{OpenTable, OpenTables};
use super::rows::RowOutcome;
use super::segments::Segment;
use super::syntax::LineKind;
use super::table_builder::TableBuilder;
use super::untitled::{Caption, NamedProgram};
use crate::read::log::prefixes::LogStream;

/// If no heading mentions sizes, a column with this many powers of two may hold message sizes.
const MIN_POSSIBLE_SIZES: usize = 3;
/// If no heading mentions sizes, a column with this many powers of two is assumed to hold message sizes.
const MIN_CERTAIN_SIZES: usize = 8;

/// The state of parsing the grids of one log. At most one grid is open at a time.
#[derive(Default)]
pub(super) struct GridParser {
    /// The `|`-separated lines that no row has followed yet.
    header: GridHeader,
    /// The previous line, if it had a `|` but was not split into cells. It is a header if a separator line follows.
    last_line: String,
    /// A `# Size ...` line that names several runs. It is kept here until its first row arrives.
    heading: Option<PendingHeading>,
    open: Option<OpenGrid>,
}

struct PendingHeading {
    stream: LogStream,
    text: String,
    line: usize,
}

struct OpenGrid {
    grid: Grid,
    /// The table that a title or heading above the grid had started, or an empty one. Every run inherits from it.
    above: OpenTable,
    /// The stream (the output of one rank, host or container) that has the rows, or `None` if the rows are
    /// `|`-separated.
    stream: Option<LogStream>,
    /// Whether a title or a heading shows that the rows are message sizes.
    has_size_rows: bool,
    has_header: bool,
}

impl GridParser {
    /// Parses `line` if it consists of `|`-separated cells, and returns whether it does.
    pub(super) fn try_parse_line(&mut self, line: &str, line_number: usize, tables: &mut OpenTables) -> bool {
        let Some(cells) = header::split_cells(line) else {
            self.last_line.clear();
            self.last_line.push_str(if line.contains('|') { line } else { "" });
            if (self.open.is_some() || !self.header.is_empty()) && line.contains(char::is_alphanumeric) {
                self.header = GridHeader::default();
                if self.open.as_ref().is_some_and(|open| open.stream.is_none()) {
                    self.close(tables);
                }
            }
            return false;
        };
        let last_line = std::mem::take(&mut self.last_line);
        if header::is_separator(&cells) && !last_line.is_empty() {
            self.header.push(&last_line.split('|').collect::<Vec<_>>(), line_number - 1);
        }
        if !header::is_row(&cells) {
            self.header.push(&cells, line_number);
            return true;
        }
        let mut header = std::mem::take(&mut self.header);
        if self.open.is_none() || header.is_new_table() {
            self.close(tables);
            if header.is_empty() {
                header.start_line = line_number;
            }
            self.open_grid(&header, &cells, None, tables);
        }
        self.add_row(&cells, line_number, tables);
        true
    }

    /// Consumes an OSU-style heading or row if it belongs to a table with several runs, and returns whether it does.
    pub(super) fn try_consume_segment(
        &mut self,
        segment: &Segment,
        stream: &LogStream,
        line: usize,
        tables: &mut OpenTables,
    ) -> bool {
        match &segment.line {
            LineKind::PrintedRow(row) if self.heading.is_some() || self.open.is_some() => {
                let (size, has_value) = (row.size.to_string(), row.cells.iter().any(|cell| cell.contains(['.', ','])));
                let cells: Vec<_> = [size.as_str()].into_iter().chain(row.cells.iter().copied()).collect();
                if let Some(heading) = self.heading.take_if(|heading| heading.stream == *stream && has_value) {
                    let header = GridHeader::from_heading(&heading.text, heading.line, row.cells.len());
                    self.open_grid(&header, &cells, Some(heading.stream), tables);
                }
                match self.open.as_ref().is_some_and(|open| open.stream.as_ref() == Some(stream)) {
                    true if has_value => self.add_row(&cells, line, tables),
                    true => tables.count_or_note_row(RowOutcome::Suspicious("whose value has no decimals"), line),
                    false => return false,
                }
                true
            }
            LineKind::Title(_) => {
                self.close(tables);
                false
            }
            LineKind::Heading(columns) => {
                self.close(tables);
                let is_titled =
                    tables.table_of(stream).is_some_and(|builder| builder.awaits_rows() && builder.is_supported());
                let value_count = columns.iter().filter(|column| column.is_main_result()).count();
                let has_run_columns =
                    value_count > 1 || (is_titled && !columns.first().is_some_and(|first| first.is_main_result()));
                self.heading =
                    has_run_columns.then(|| PendingHeading { stream: stream.clone(), text: segment.text.into(), line });
                has_run_columns
            }
            _ => false,
        }
    }

    fn open_grid(&mut self, header: &GridHeader, first: &[&str], stream: Option<LogStream>, tables: &mut OpenTables) {
        let has_size_rows = header.indicates_size_rows() || tables.is_awaiting_rows();
        let mut above = tables.take_table_awaiting_rows().unwrap_or_else(|| {
            let table_context = tables.context.new_table_context(stream.as_ref().unwrap_or(&LogStream::default()));
            OpenTable { builder: TableBuilder::default(), table_context, title_is_embedded: false }
        });
        if has_size_rows {
            tables.context.enter_table(&LogStream::default(), &mut above.table_context);
        }
        let (grid, has_header) = (Grid::new(header, first, &above.builder), !header.is_empty());
        self.open = Some(OpenGrid { grid, above, stream, has_size_rows, has_header });
    }

    fn add_row(&mut self, cells: &[&str], line_number: usize, tables: &mut OpenTables) {
        let Some(open) = &mut self.open else { return };
        for outcome in open.grid.add_row(cells) {
            match outcome {
                RowOutcome::Suspicious(_)
                    if !open.has_size_rows && !open.grid.has_powers_of_two(MIN_POSSIBLE_SIZES) => {}
                outcome => tables.count_or_note_row(outcome, line_number),
            }
        }
    }

    /// Closes the open grid and passes on its runs as tables, unless its rows do not seem to be message sizes.
    pub(super) fn close(&mut self, tables: &mut OpenTables) {
        self.heading = None;
        let Some(OpenGrid { grid, mut above, has_size_rows, has_header, .. }) = self.open.take() else { return };
        // Rows without a header may be the rest of a table that other text interrupted, so one is enough.
        let min_rows = if !has_header && tables.has_seen_header { 1 } else { MIN_POSSIBLE_SIZES };
        if !has_size_rows && !grid.has_powers_of_two(min_rows) {
            let rows: usize = grid.runs.iter().map(|run| run.builder.rows.points.len()).sum();
            return tables.sink.adjust_row_count(-(rows as isize));
        }
        if !has_size_rows && !grid.has_powers_of_two(MIN_CERTAIN_SIZES) {
            // The rows may not be message sizes, so do not infer a benchmark from the text above. An untitled grid is
            // then read only if `--benchmark` is given.
            above.table_context.caption = Caption { program: Some(NamedProgram::Unsupported), ..Caption::default() };
        }
        grid.notes.into_iter().for_each(|note| tables.sink.note_other_results(note));
        for run in grid.runs.into_iter().filter(|run| !run.builder.rows.points.is_empty()) {
            (tables.has_seen_header, tables.claims_line) = (true, true);
            let table_context = above.table_context.clone();
            tables.close(OpenTable { builder: run.builder, table_context, title_is_embedded: false });
        }
    }
}
