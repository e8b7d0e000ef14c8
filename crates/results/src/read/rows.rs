//! The rows of a printed table, told from other lines of numbers by their layout and their sizes.

use super::is_figure;
use super::syntax::{Column, Row};
use crate::table::{Detail, Point};

/// The most rows that a failure with none of its own may go before. Each has to move.
const MAX_OVERTAKEN: usize = 1000;
/// Up to this size, every message takes about the same time.
const SMALL: usize = 64;
const OUT_OF_ORDER: &str = "whose size does not follow the row before";

#[derive(Default)]
pub(super) struct Rows {
    pub(super) points: Vec<Point>,
    /// The most that a figure has.
    pub(super) decimals: usize,
    /// Whether any row is in OSU's layout.
    pub(super) laid_out: bool,
    /// Whether the file ended within a row.
    pub(super) cut: bool,
    /// For each row since the last in OSU's layout, whether it holds only numbers and verdicts, and its line.
    loose: Vec<(bool, usize)>,
    /// The lines that were taken for rows until a row in OSU's layout showed otherwise, and have no note yet.
    pub(super) displaced: Vec<usize>,
    /// The first line that has more figures than its heading has columns.
    pub(super) surplus: Option<usize>,
    /// The line of the last row.
    last_line: usize,
    /// The cells of the last row.
    width: usize,
}

/// Where in its file a row stands.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) line: usize,
    /// Whether the file ended within it.
    pub(super) cut: bool,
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

impl Rows {
    /// Adds a row that belongs. A table that is not `headed` has only its rows to show that it is one.
    pub(super) fn add(&mut self, row: &Row, columns: &[Column], headed: bool, Place { line, cut }: Place) -> Fit {
        let passed = row.cells.iter().find_map(|cell| verdict(cell));
        let Some((value, decimals, glued)) = figure(row.cells[0]) else {
            let is_plain = row.cells.len() == 1 || row.cells[0].contains([',', '.', 'n']) || row.laid_out;
            let is_row = headed && (self.continues(row.size) || row.laid_out) && (is_plain || passed.is_some());
            self.cut |= is_row && cut;
            return match (is_row, passed) {
                (true, Some(false)) => self.fail(Some(row.size)),
                (true, _) => Fit::Doubtful("whose figure is cut short or no number"),
                (false, _) => Fit::Ignored,
            };
        };
        let pure = !glued && row.cells[1..].iter().all(|cell| verdict(cell).is_some() || cell.parse::<f64>().is_ok());
        // Remarks and other output may follow a figure, but then it has to look like OSU's.
        if !pure && !(headed && decimals == 2 && (row.laid_out || (!glued && self.continues(row.size)))) {
            let is_row = headed && (self.continues(row.size) || !glued);
            return if is_row { Fit::Doubtful("which has other text after its figure") } else { Fit::Ignored };
        }
        if row.laid_out {
            self.drop_impostors(row.size);
        }
        let ascends = self.points.last().is_none_or(|last| last.size < row.size);
        if !(self.continues(row.size) || (ascends && (row.laid_out || (headed && self.points.is_empty())))) {
            // After other lines, a run may also start again at a later size.
            let is_apart = row.laid_out && line > self.last_line + 1;
            let restarts = is_apart || self.points.first().is_some_and(|first| row.size <= first.size);
            let is_alike = row.laid_out || (!self.laid_out && decimals == self.decimals);
            return if !headed || (restarts && is_alike) { Fit::Other } else { Fit::Doubtful(OUT_OF_ORDER) };
        }
        if cut && (decimals < self.decimals.max(2) || row.cells.len() < self.width) {
            self.cut = true;
            return Fit::Doubtful("in which the file ends");
        }
        if self.laid_out && !row.laid_out && decimals != self.decimals {
            return Fit::Doubtful("which is not laid out like the rows before");
        }

        (self.decimals, self.width) = (self.decimals.max(decimals), if pure { row.cells.len() } else { 1 });
        self.laid_out |= row.laid_out;
        if row.laid_out {
            self.loose.clear()
        } else {
            self.loose.push((pure, line))
        }
        if row.cells.iter().filter(|cell| figure(cell).is_some()).count() > columns.len().max(1) && pure {
            self.surplus.get_or_insert(line);
        }
        self.last_line = line;
        self.points.push(Point { size: row.size, value, passed, detail: detail(columns, &row.cells).boxed() });
        Fit::Added
    }

    /// Adds a row that is certain to be one, as in a Markdown table.
    pub(super) fn push(&mut self, point: Point, decimals: usize) -> Fit {
        if self.points.last().is_some_and(|last| last.size >= point.size) {
            return Fit::Doubtful(OUT_OF_ORDER);
        }
        self.decimals = self.decimals.max(decimals);
        self.points.push(point);
        Fit::Added
    }

    /// Whether the figures of small messages grow in step with their size, as a rate does and a latency does not.
    /// None unless there are enough such sizes to tell.
    pub(super) fn shape(&self) -> Option<Column> {
        let mut small = self.points.iter().take_while(|point| point.size <= SMALL).filter(|point| point.size > 0);
        let (first, last) = (small.next()?, small.last()?);
        let span = (last.size / first.size) as f64;
        (span >= 4.0).then(|| if last.value > first.value * span.sqrt() { Column::Rate } else { Column::Time })
    }

    /// Marks a size as failed, or else the last one. If it has no row, it gets one with a figure of 0.
    pub(super) fn fail(&mut self, size: Option<usize>) -> Fit {
        let Some(size) = size.or(self.points.last().map(|last| last.size)) else { return Fit::Ignored };
        self.loose.clear();
        match self.points.binary_search_by_key(&size, |point| point.size) {
            Ok(at) => {
                self.points[at].passed = Some(false);
                Fit::Ignored
            }
            Err(at) if self.points.len() - at > MAX_OVERTAKEN => {
                Fit::Doubtful("names a failed size that has no row, and lies far before the last")
            }
            Err(at) => {
                self.points.insert(at, Point { size, value: 0.0, passed: Some(false), detail: None });
                Fit::Added
            }
        }
    }

    /// Sizes double, though a reader may have left some out.
    pub(super) fn continues(&self, size: usize) -> bool {
        match self.points.last().map(|last| last.size) {
            None => size == 0 || size.is_power_of_two(),
            Some(0) => size.is_power_of_two(),
            Some(last) => size > last && size.is_multiple_of(last) && (size / last).is_power_of_two(),
        }
    }

    /// A row in OSU's layout shows that loose lines before it were noise, if they are in its way or hold words.
    fn drop_impostors(&mut self, size: usize) {
        while let Some((last, &(pure, line))) = self.points.last().zip(self.loose.last())
            && (last.size >= size || !pure)
            && !last.failed()
        {
            self.points.pop();
            self.loose.pop();
            self.displaced.push(line);
        }
    }
}

pub(super) fn detail(columns: &[Column], cells: &[&str]) -> Detail {
    let mut detail = Detail::default();
    // Our row that failed has one cell more than its heading.
    for (column, cell) in columns.iter().zip(cells).filter(|_| cells.len() >= columns.len()) {
        match (column, cell.parse().ok().filter(|&value| is_figure(value))) {
            (Column::Messages, rate) => detail.message_rate = rate,
            (&Column::Percentile(percent), Some(value)) => detail.percentiles.push((percent, value)),
            _ => {}
        }
    }
    detail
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
