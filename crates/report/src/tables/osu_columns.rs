//! The column headings and the rows of the table that a benchmark prints, in OSU's exact layout.

use ferrybench_record::labels::SYNCHRONIZATION;
use ferrybench_record::{Benchmark, Metric, RowRecord, Run, Unit};

const SIZE_WIDTH: usize = 10;
const WIDTH: usize = 18;
const ITERATIONS_WIDTH: usize = 12;

/// The columns of a nonblocking collective, with whether each is printed only with `-f`.
const NONBLOCKING_COLUMNS: &[(&str, Metric, bool)] = &[
    ("Overall(us)", Metric::OVERALL, false),
    ("Compute(us)", Metric::COMPUTE, false),
    ("Coll. Init(us)", Metric::INIT, true),
    ("MPI_Test(us)", Metric::TEST, true),
    ("MPI_Wait(us)", Metric::WAIT, true),
    ("Pure Comm.(us)", Metric::LATENCY, false),
    ("Min Comm.(us)", Metric::MIN_LATENCY, true),
    ("Max Comm.(us)", Metric::MAX_LATENCY, true),
    ("Overlap(%)", Metric::OVERLAP, false),
];

/// A column after that of the size.
enum Column<'a> {
    Value(String, &'a Metric),
    Iterations,
    Validation,
    Percentile(f64),
}

/// Returns the columns of a run. `is_full` adds those of `-f`, or the message rate of `mbw_mr`.
fn columns(run: &Run, is_full: bool) -> Vec<Column<'_>> {
    let mut columns: Vec<_> = if run.benchmark.is_nonblocking() {
        let printed = NONBLOCKING_COLUMNS.iter().filter(|(_, _, needs_full)| is_full || !needs_full);
        printed.map(|(heading, metric, _)| Column::Value((*heading).into(), metric)).collect()
    } else {
        let printed = run.metrics.iter().filter(|&metric| ![Metric::ALGBW, Metric::BUSBW].contains(metric));
        let values = printed.take(if is_full { usize::MAX } else { 1 });
        let iterations = (is_full && run.benchmark.is_collective()).then_some(Column::Iterations);
        values.map(|metric| Column::Value(heading(run, metric), metric)).chain(iterations).collect()
    };
    columns.extend(run.options.validation.then_some(Column::Validation));
    columns.extend(run.options.percentiles.iter().copied().map(Column::Percentile));
    columns
}

/// Returns OSU's heading for a metric that OSU prints, and otherwise the metric's key and unit.
fn heading(run: &Run, metric: &Metric) -> String {
    match metric {
        _ if *metric == Metric::LATENCY && run.params.contains_key(SYNCHRONIZATION) => "Latency (us)".into(),
        _ if *metric == Metric::LATENCY => "Avg Latency(us)".into(),
        _ if *metric == Metric::MIN_LATENCY => "Min Latency(us)".into(),
        _ if *metric == Metric::MAX_LATENCY => "Max Latency(us)".into(),
        _ if *metric == Metric::BANDWIDTH && run.benchmark == Benchmark::MbwMr => "MB/s".into(),
        _ if *metric == Metric::BANDWIDTH => "Bandwidth (MB/s)".into(),
        _ if *metric == Metric::MESSAGE_RATE => "Messages/s".into(),
        Metric { key, unit, .. } => format!("{key} ({unit})"),
    }
}

/// Formats the line of column headings. `is_full` adds the columns of `-f`, or the message rate of `mbw_mr`.
pub(super) fn heading_line(run: &Run, is_full: bool) -> String {
    let is_time = run.metrics.first().is_some_and(|metric| metric.unit == Unit::Microseconds);
    let cells = columns(run, is_full).into_iter().map(|column| match column {
        Column::Value(heading, _) => (heading, WIDTH),
        Column::Iterations => ("Iterations".into(), ITERATIONS_WIDTH),
        Column::Validation => ("Validation".into(), WIDTH),
        Column::Percentile(percent) => {
            (format!("P{percent} Tail {}", if is_time { "Lat(us)" } else { "BW(MB/s)" }), WIDTH)
        }
    });
    if run.benchmark.has_size() {
        join(format!("{:<SIZE_WIDTH$}", "# Size"), cells)
    } else {
        format!("# {}", join(String::new(), cells).trim_start())
    }
}

/// Formats one row. A row that failed validation ends in `Fail` even if the table has no validation column.
pub fn row(run: &Run, row: &RowRecord, is_full: bool) -> String {
    let number = |value: f64| (format!("{value:.2}"), WIDTH);
    let failed = (!run.options.validation && !row.verification.passed()).then_some(Column::Validation);
    let mut cells = columns(run, is_full).into_iter().chain(failed).filter_map(|column| match column {
        Column::Value(_, metric) if run.metrics.first() == Some(metric) => Some(number(row.value)),
        Column::Value(_, metric) => row.metric(metric).map(number),
        Column::Iterations => row.rank_times.as_ref().map(|times| (times.iterations.to_string(), ITERATIONS_WIDTH)),
        Column::Validation => Some((row.verification.pass_or_fail().into(), WIDTH)),
        Column::Percentile(percent) => Some(number(run.percentile(row, percent))),
    });
    let first = if run.benchmark.has_size() {
        format!("{:<SIZE_WIDTH$}", row.size)
    } else {
        // The first value ends under the end of its heading.
        let width = if run.benchmark.is_nonblocking() { "# Overall(us)" } else { "# Avg Latency(us)" }.len();
        format!("{:>width$}", cells.next().unwrap_or_default().0)
    };
    join(first, cells)
}

/// Appends cells, each right-aligned in its width. Cells that overflow are still separated by a space.
fn join(first: String, cells: impl Iterator<Item = (String, usize)>) -> String {
    cells.fold(first, |line, (cell, width)| format!("{line} {cell:>0$}", width - 1))
}
