//! The cells and footnotes of the summary tables. The headline value of a series is the latency of a small message, or
//! the bandwidth of the largest.

use ferrybench_analysis::ResultSeries;
use ferrybench_record::{BetterDirection, NoteCode};
use itertools::Itertools;

use crate::text_table::Cell;

/// The message size, in bytes, at which the summary shows latencies.
const HEADLINE_LATENCY_SIZE: usize = 8;

/// Returns footnotes on how the headline values could be misread, each with the buffer pairs that it applies to.
pub(super) fn caveats(all: &[&ResultSeries]) -> Vec<String> {
    let caveat = |applies: fn(&ResultSeries) -> bool, text: &str| {
        let buffers = all.iter().filter(|series| applies(series)).map(|series| series.buffers);
        let buffers = buffers.sorted().dedup().join(", ");
        (!buffers.is_empty()).then(|| format!("{buffers}: {text}"))
    };
    let caveats = [
        caveat(
            |series| series.shares_gpu() && !series.subject.benchmark.is_collective(),
            "both ranks use one GPU, so this does not measure a link between GPUs.",
        ),
        caveat(
            |series| {
                series.subject.benchmark.is_collective()
                    && (series.shares_gpu() || series.has_note(|code| *code == NoteCode::SharedGpu))
            },
            "ranks of a collective share a GPU, so some or all of its data crosses no link.",
        ),
        caveat(
            |series| series.has_note(|code| matches!(code, NoteCode::FitsInCache { .. })),
            "the buffers can fit in a cache; the notes of each run give the largest size that fits.",
        ),
        caveat(
            |series| series.has_note(|code| *code == NoteCode::UntestedPath),
            "a path that ran is not tested by the project on such hardware.",
        ),
    ];
    caveats.into_iter().flatten().collect()
}

/// Returns the size of the headline value: the first size of 8 B or more for a time, and otherwise the largest size.
pub(super) fn headline_size(series: &ResultSeries) -> Option<usize> {
    let is_time = series.subject.metric.better == BetterDirection::Lower;
    let small = series.rows.range(HEADLINE_LATENCY_SIZE..).next().filter(|_| is_time);
    small.or(series.rows.last_key_value()).map(|(&size, _)| size)
}

pub(super) fn headline_cell(series: &ResultSeries, wanted: usize) -> Cell {
    let size = if series.rows.contains_key(&wanted) { Some(wanted) } else { headline_size(series) };
    let other = size.filter(|&size| size != wanted).map(|size| series.subject.at_size(size));
    match size.and_then(|size| series.median(size)) {
        _ if series.failed() => Cell::failure("FAILED"),
        Some(value) => (series.subject.metric.format(value) + &other.unwrap_or_default()).into(),
        None => "no rows".into(),
    }
}

/// Returns the cell that says whether the series of one row completed and passed validation.
pub(super) fn validation_cell(row: &[&ResultSeries]) -> Cell {
    let tables = || row.iter().flat_map(|series| &series.tables);
    if row.iter().any(|series| series.failed()) {
        Cell::failure("FAILED")
    } else if tables().any(|table| table.has_aborted()) {
        Cell::failure("INCOMPLETE")
    } else if tables().flat_map(|table| &table.points).all(|point| point.passed.is_some()) {
        "validated".into()
    } else {
        "not checked".into()
    }
}
