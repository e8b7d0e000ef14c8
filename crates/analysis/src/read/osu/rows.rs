//! Collects the rows of a printed table, and tells them from other lines of numbers by their alignment and sizes.
//!
//! A row is *aligned* if its value ends in the column where OSU's output format puts it. An aligned row is trusted more
//! than an unaligned one, which could be any line that starts with two numbers.

use ferrybench_record::benchmark::is_valid_value;

use super::syntax::{ColumnKind, PrintedRow};
use crate::read::log::lines::LinePosition;
use crate::read::numbers::parse_pass_fail;
use crate::table::{DataPoint, PointDetail};

/// A validation failure at a size without a row inserts one. At most this many later rows are moved for that, which
/// bounds the cost.
const MAX_SHIFTED_ROWS: usize = 1000;
/// The message size, in bytes, up to which every message takes about the same time.
const SMALL_MESSAGE_BYTES: usize = 64;
const OUT_OF_ORDER: &str = "whose size does not follow the row before";
const TEXT_AFTER_VALUE: &str = "which has other text after its value";

/// The rows that one printed table has so far, in ascending order of size.
#[derive(Default)]
pub(super) struct RowCollector {
    pub(super) points: Vec<DataPoint>,
    /// The largest number of decimal places in any value.
    pub(super) decimals: usize,
    /// Whether any row is aligned.
    pub(super) has_aligned_row: bool,
    /// Whether the file ended in the middle of a row.
    pub(super) is_truncated: bool,
    /// For each row since the last aligned one: whether it holds only numbers and `Pass` or `Fail`, and its line
    /// number.
    unaligned: Vec<(bool, usize)>,
    /// The line numbers of rows that a later aligned row showed to be noise, and that have no note yet.
    pub(super) retracted_lines: Vec<usize>,
    /// The first line that has more values than the heading has columns.
    pub(super) extra_values_line: Option<usize>,
    /// The line number of the last row.
    last_line: usize,
    /// The number of cells after the size in the last row. It is used to detect a truncated row.
    width: usize,
}

/// The outcome of offering a row to a table.
pub(super) enum RowOutcome {
    Added,
    /// No row was added and no note is needed: the line is noise, or belongs to an unsupported table.
    Ignored,
    /// The line may be a row of this table, but was skipped for the given reason.
    Suspicious(&'static str),
    /// The line does not continue this table, but may start another one.
    OtherTable,
}

impl RowCollector {
    /// Adds `row` if it continues the table. `headed` says whether the table has a title or heading. Without either,
    /// only the rows show that it is a table, so the test is stricter.
    pub(super) fn add(
        &mut self,
        row: &PrintedRow,
        columns: &[ColumnKind],
        headed: bool,
        LinePosition { line, is_unterminated }: LinePosition,
    ) -> RowOutcome {
        let passed = row.cells.iter().find_map(|cell| parse_pass_fail(cell));
        let Some((value, decimals, has_suffix)) = parse_leading_value(row.cells[0]) else {
            let is_plain = row.cells.len() == 1 || row.cells[0].contains([',', '.', 'n']) || row.is_aligned;
            let is_row = headed && (self.is_next_size(row.size) || row.is_aligned) && (is_plain || passed.is_some());
            self.is_truncated |= is_row && is_unterminated;
            return match (is_row, passed) {
                (true, Some(false)) => self.mark_failed(Some(row.size)),
                (true, _) => RowOutcome::Suspicious("whose value is truncated or not a number"),
                (false, _) => RowOutcome::Ignored,
            };
        };
        let is_numeric = !has_suffix
            && row.cells[1..].iter().all(|cell| parse_pass_fail(cell).is_some() || cell.parse::<f64>().is_ok());
        // Comments or other output may follow a value, but only if the row otherwise looks like one of OSU's.
        let is_next_size = self.is_next_size(row.size);
        if !is_numeric && !(headed && decimals == 2 && (row.is_aligned || (!has_suffix && is_next_size))) {
            let is_row = headed && (is_next_size || !has_suffix);
            return if is_row { RowOutcome::Suspicious(TEXT_AFTER_VALUE) } else { RowOutcome::Ignored };
        }
        if row.is_aligned {
            self.retract_unaligned_rows(row.size);
        }
        let ascends = self.points.last().is_none_or(|last| last.size < row.size);
        if !(self.is_next_size(row.size) || (ascends && (row.is_aligned || (headed && self.points.is_empty())))) {
            // The row starts a new run if its size is back at this table's first. After other lines in between, an
            // aligned row of any size does too.
            let is_apart = row.is_aligned && line > self.last_line + 1;
            let restarts = is_apart || self.points.first().is_some_and(|first| row.size <= first.size);
            let is_alike = row.is_aligned || (!self.has_aligned_row && decimals == self.decimals);
            let may_start_table = !headed || (restarts && is_alike);
            return if may_start_table { RowOutcome::OtherTable } else { RowOutcome::Suspicious(OUT_OF_ORDER) };
        }
        let has_further = columns.iter().any(|column| matches!(column, ColumnKind::Further(_)));
        let lacks_cells = row.cells.len() < if has_further { self.width.max(columns.len()) } else { self.width };
        let ends_in_value =
            row.cells.last().and_then(|cell| cell.split_once('.')).is_some_and(|(_, rest)| rest.len() < 2);
        if is_unterminated && (decimals < self.decimals.max(2) || lacks_cells || (has_further && ends_in_value)) {
            self.is_truncated = true;
            return RowOutcome::Suspicious("which is cut off by the end of the file");
        }
        if self.has_aligned_row && !row.is_aligned && decimals != self.decimals {
            return RowOutcome::Suspicious("which is not laid out like the rows before");
        }

        (self.decimals, self.width) = (self.decimals.max(decimals), if is_numeric { row.cells.len() } else { 1 });
        self.has_aligned_row |= row.is_aligned;
        if row.is_aligned {
            self.unaligned.clear()
        } else {
            self.unaligned.push((is_numeric, line))
        }
        let values = row.cells.iter().filter_map(|cell| parse_leading_value(cell));
        if is_numeric && values.count() > columns.len().max(1) {
            self.extra_values_line.get_or_insert(line);
        }
        self.last_line = line;
        let detail = parse_detail(columns, &row.cells).boxed();
        self.points.push(DataPoint { size: row.size, value, passed, detail });
        RowOutcome::Added
    }

    /// Adds a row that is known to be one, as in a Markdown table. Only the order of sizes is checked.
    pub(super) fn push(&mut self, point: DataPoint, decimals: usize) -> RowOutcome {
        if self.points.last().is_some_and(|last| last.size >= point.size) {
            return RowOutcome::Suspicious(OUT_OF_ORDER);
        }
        self.decimals = self.decimals.max(decimals);
        self.points.push(point);
        RowOutcome::Added
    }

    /// Infers whether the values are bandwidths or latencies. For small messages, bandwidth grows in proportion to size
    /// and latency does not. Returns `None` if there are too few small sizes to tell.
    pub(super) fn infer_value_column(&self) -> Option<ColumnKind> {
        let mut small =
            self.points.iter().take_while(|point| point.size <= SMALL_MESSAGE_BYTES).filter(|point| point.size > 0);
        let (first, last) = (small.next()?, small.last()?);
        let span = (last.size / first.size) as f64;
        (span >= 4.0)
            .then(|| if last.value > first.value * span.sqrt() { ColumnKind::Bandwidth } else { ColumnKind::Latency })
    }

    /// Marks the row of `size`, or else the last row, as failed. A size without a row gets one with the value 0.
    pub(super) fn mark_failed(&mut self, size: Option<usize>) -> RowOutcome {
        let Some(size) = size.or(self.points.last().map(|last| last.size)) else { return RowOutcome::Ignored };
        self.unaligned.clear();
        match self.points.binary_search_by_key(&size, |point| point.size) {
            Ok(at) => {
                self.points[at].passed = Some(false);
                RowOutcome::Ignored
            }
            Err(at) if self.points.len() - at > MAX_SHIFTED_ROWS => {
                RowOutcome::Suspicious("names a failed size that has no row and is far smaller than the last size")
            }
            Err(at) => {
                self.points.insert(at, DataPoint { size, value: 0.0, passed: Some(false), detail: None });
                RowOutcome::Added
            }
        }
    }

    /// Returns whether `size` can be the next size. Sizes double, but whoever quoted the table may have omitted rows.
    pub(super) fn is_next_size(&self, size: usize) -> bool {
        match self.points.last().map(|last| last.size) {
            None => size == 0 || size.is_power_of_two(),
            Some(0) => size.is_power_of_two(),
            Some(last) => size > last && size.is_multiple_of(last) && (size / last).is_power_of_two(),
        }
    }

    /// Removes the latest unaligned rows that an aligned row of `size` shows to be noise: those that contain words or
    /// whose size is not smaller. A failed row is never removed.
    fn retract_unaligned_rows(&mut self, size: usize) {
        while let Some((last, &(is_numeric, line))) = self.points.last().zip(self.unaligned.last())
            && (last.size >= size || !is_numeric)
            && !last.failed()
        {
            self.points.pop();
            self.unaligned.pop();
            self.retracted_lines.push(line);
        }
    }
}

/// Extracts the message rate, the iteration count and the percentiles from the cells that follow the size.
pub(super) fn parse_detail(columns: &[ColumnKind], cells: &[&str]) -> PointDetail {
    let mut parsed = PointDetail::default();
    // More cells than columns are allowed, because a failed row that ferrybench printed has one extra cell.
    for (column, cell) in columns.iter().zip(cells).filter(|_| cells.len() >= columns.len()) {
        match (column, cell.parse().ok().filter(|&value| is_valid_value(value))) {
            (ColumnKind::MessageRate, rate) => parsed.message_rate = rate,
            (ColumnKind::Iterations, _) => parsed.iterations = cell.parse().ok(),
            (&ColumnKind::Percentile(percent), Some(value)) => parsed.percentiles.push((percent, value)),
            _ => {}
        }
    }
    parsed
}

/// Parses the decimal number that `cell` starts with. Returns it, its count of decimal places, and whether other text
/// follows it without a space.
fn parse_leading_value(cell: &str) -> Option<(f64, usize, bool)> {
    let (integer_part, rest) = cell.split_once('.')?;
    let decimals = rest.bytes().take_while(u8::is_ascii_digit).count();
    let value = cell[..integer_part.len() + 1 + decimals].parse().ok()?;
    (decimals > 0 && is_valid_value(value)).then_some((value, decimals, decimals < rest.len()))
}
