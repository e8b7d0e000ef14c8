//! Collects the rows of a printed table, and tells them from other lines of numbers by their alignment and sizes.
//!
//! A row is *aligned* if its value ends in the column where OSU's output format puts it. An aligned row is trusted more
//! than an unaligned one, which could be any line that starts with two numbers.

use super::is_figure;
use super::syntax::{Column, Row};
use crate::table::{Detail, Point};

/// The maximum number of rows that may follow a row inserted for a validation failure. It bounds the cost of moving
/// them.
const MAX_OVERTAKEN: usize = 1000;
/// The message size, in bytes, up to which every message takes about the same time.
const SMALL: usize = 64;
const OUT_OF_ORDER: &str = "whose size does not follow the row before";

/// The rows that one printed table has so far, in ascending order of size.
#[derive(Default)]
pub(super) struct Rows {
    pub(super) points: Vec<Point>,
    /// The largest number of decimal places in any value.
    pub(super) decimals: usize,
    /// Whether any row is aligned.
    pub(super) laid_out: bool,
    /// Whether the file ended in the middle of a row.
    pub(super) cut: bool,
    /// For each row since the last aligned one: whether it holds only numbers and `Pass` or `Fail`, and its line
    /// number.
    loose: Vec<(bool, usize)>,
    /// The line numbers of rows that a later aligned row showed to be noise, and that have no note yet.
    pub(super) displaced: Vec<usize>,
    /// The first line that has more values than the heading has columns.
    pub(super) surplus: Option<usize>,
    /// The line number of the last row.
    last_line: usize,
    /// The number of cells after the size in the last row. It is used to detect a truncated row.
    width: usize,
}

/// The position of a line in its file.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) line: usize,
    /// Whether the file ended before this line's terminator.
    pub(super) cut: bool,
}

/// The outcome of offering a row to a table.
pub(super) enum Fit {
    Added,
    /// No row was added and no note is needed: the line is noise, or belongs to an unsupported table.
    Ignored,
    /// The line may be a row of this table, but was skipped for the given reason.
    Doubtful(&'static str),
    /// The line does not continue this table, but may start another one.
    Other,
}

impl Rows {
    /// Adds `row` if it continues the table. `headed` says whether the table has a title or heading. Without either,
    /// only the rows show that it is a table, so the test is stricter.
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
        // Comments or other output may follow a value, but only if the row otherwise looks like one of OSU's.
        if !pure && !(headed && decimals == 2 && (row.laid_out || (!glued && self.continues(row.size)))) {
            let is_row = headed && (self.continues(row.size) || !glued);
            return if is_row { Fit::Doubtful("which has other text after its figure") } else { Fit::Ignored };
        }
        if row.laid_out {
            self.drop_impostors(row.size);
        }
        let ascends = self.points.last().is_none_or(|last| last.size < row.size);
        if !(self.continues(row.size) || (ascends && (row.laid_out || (headed && self.points.is_empty())))) {
            // After intervening lines, a new run may also start at a larger size than this table did.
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

    /// Adds a row that is known to be one, as in a Markdown table. Only the order of sizes is checked.
    pub(super) fn push(&mut self, point: Point, decimals: usize) -> Fit {
        if self.points.last().is_some_and(|last| last.size >= point.size) {
            return Fit::Doubtful(OUT_OF_ORDER);
        }
        self.decimals = self.decimals.max(decimals);
        self.points.push(point);
        Fit::Added
    }

    /// Infers whether the values are bandwidths or latencies. For small messages, bandwidth grows in proportion to size
    /// and latency does not. Returns `None` if there are too few small sizes to tell.
    pub(super) fn shape(&self) -> Option<Column> {
        let mut small = self.points.iter().take_while(|point| point.size <= SMALL).filter(|point| point.size > 0);
        let (first, last) = (small.next()?, small.last()?);
        let span = (last.size / first.size) as f64;
        (span >= 4.0).then(|| if last.value > first.value * span.sqrt() { Column::Rate } else { Column::Time })
    }

    /// Marks the row of `size`, or else the last row, as failed. A size without a row gets one with the value 0.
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

    /// Returns whether `size` can be the next size. Sizes double, but whoever quoted the table may have omitted rows.
    pub(super) fn continues(&self, size: usize) -> bool {
        match self.points.last().map(|last| last.size) {
            None => size == 0 || size.is_power_of_two(),
            Some(0) => size.is_power_of_two(),
            Some(last) => size > last && size.is_multiple_of(last) && (size / last).is_power_of_two(),
        }
    }

    /// Removes the latest unaligned rows that an aligned row of `size` shows to be noise: those that contain words or
    /// whose size is not smaller. A failed row is never removed.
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

/// Extracts the message rate and the percentiles from the cells that follow the size.
pub(super) fn detail(columns: &[Column], cells: &[&str]) -> Detail {
    let mut detail = Detail::default();
    // A failed row printed by ferrybench has one more cell than its heading.
    for (column, cell) in columns.iter().zip(cells).filter(|_| cells.len() >= columns.len()) {
        match (column, cell.parse().ok().filter(|&value| is_figure(value))) {
            (Column::Messages, rate) => detail.message_rate = rate,
            (&Column::Percentile(percent), Some(value)) => detail.percentiles.push((percent, value)),
            _ => {}
        }
    }
    detail
}

/// Parses the decimal number that `cell` starts with. Returns it, its count of decimal places, and whether other text
/// follows it without a space.
fn figure(cell: &str) -> Option<(f64, usize, bool)> {
    let (whole, rest) = cell.split_once('.')?;
    let decimals = rest.bytes().take_while(u8::is_ascii_digit).count();
    let value = cell[..whole.len() + 1 + decimals].parse().ok().filter(|&value| decimals > 0 && is_figure(value))?;
    Some((value, decimals, decimals < rest.len()))
}

/// Parses a validation cell: true for `Pass` and false for `Fail`, in any case.
pub(super) fn verdict(cell: &str) -> Option<bool> {
    [true, false].into_iter().find(|&passed| cell.eq_ignore_ascii_case(if passed { "pass" } else { "fail" }))
}
