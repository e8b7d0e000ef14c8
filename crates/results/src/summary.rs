//! The summary of a set of results: one headline value for each series, and the cases that did not run.

use itertools::Itertools;

use crate::headroom::Headroom;
use crate::printed::UNPROVEN;
use crate::results::Results;
use crate::series::{self, Series};
use crate::sheet::{Sheet, merge};
use crate::table::Status;
use crate::text::{self, plain_reason};

/// The message size, in bytes, at which the summary shows latencies.
const SMALL: usize = 8;

impl Results {
    /// Returns the tables of headline values, of MPI efficiency, and of aborted and skipped cases.
    pub fn summary(&self) -> Result<Vec<Sheet>, String> {
        let series = series::pool(&self.tables)?;
        let named = series.iter().map(|series| (series.variant.clone(), series)).collect_vec();
        let Headroom { by_size, bands } = Headroom::of(&series);
        Ok(by_size.into_iter().chain(headlines(&named)).chain(bands).chain(self.skips()).collect())
    }

    /// Returns a table of the aborted cases and a table of the skipped cases. An empty table is omitted.
    pub(crate) fn skips(&self) -> Vec<Sheet> {
        let sheet = |broke, title| {
            let cases = self.skipped.iter().filter(|case| case.broke == broke);
            let rows = cases.map(|case| {
                [&*case.buffers, &case.transport, &case.kind.to_string(), &plain_reason(&case.reason)].map(String::from)
            });
            let rows = [2, 1, 0].into_iter().fold(rows.collect(), merge);
            Sheet::of(title, ["buffers", "transport", "benchmark", "why"], rows.into_iter())
        };
        [sheet(true, "Broke before it measured"), sheet(false, "Skipped")].into_iter().flatten().collect()
    }
}

/// Returns the table of headline values, with a row for each buffer pair and label and a column for each benchmark.
pub(crate) fn headlines(labelled: &[(String, &Series)]) -> Option<Sheet> {
    let kinds = labelled.iter().map(|(_, series)| series.kind).sorted().dedup();
    let columns = kinds.filter_map(|kind| {
        let of_kind = labelled.iter().filter(|(_, series)| series.kind == kind);
        let sizes = of_kind.filter_map(|(_, series)| quoted_size(series)).counts();
        Some((kind, sizes.into_iter().max_by_key(|&(size, count)| (count, size))?.0))
    });
    let columns = columns.collect_vec();
    let key = |(label, series): &(String, &Series)| (series.buffers.to_owned(), label.clone());
    let rows = labelled.iter().map(key).unique().sorted_by(|first, second| first.0.cmp(&second.0)).map(|wanted| {
        let row = labelled
            .iter()
            .filter(|item| (item.1.buffers, &item.0) == (&wanted.0, &wanted.1))
            .map(|(_, series)| *series)
            .collect_vec();
        let figures = columns.iter().map(|&(kind, size)| {
            row.iter().find(|series| series.kind == kind).map_or("-".into(), |series| headline(series, size))
        });
        [wanted.0.clone(), wanted.1.clone()].into_iter().chain(figures).chain([data(&row).into()]).collect()
    });
    let headings = columns.iter().map(|&(kind, size)| format!("{kind}, {}", text::size(size)));
    let headings = ["buffers".into(), "transport".into()].into_iter().chain(headings).chain(["data".into()]);
    (!labelled.is_empty()).then(|| Sheet {
        title: "Summary".into(),
        headings: headings.collect(),
        rows: rows.collect(),
        footnotes: caveats(labelled),
    })
}

/// Returns footnotes on how the headline values could be misread, each with the buffer pairs that it applies to.
fn caveats(labelled: &[(String, &Series)]) -> Vec<String> {
    let caveat = |applies: fn(&Series) -> bool, text: &str| {
        let buffers = labelled.iter().filter(|(_, series)| applies(series)).map(|(_, series)| series.buffers);
        Some(buffers.sorted().dedup().join(", "))
            .filter(|buffers| !buffers.is_empty())
            .map(|buffers| format!("{buffers}: {text}"))
    };
    let caveats = [
        caveat(|series| series.shares_gpu(), "both ranks use one GPU, so this is no link between two."),
        caveat(
            |series| series.remarks_on("cache"),
            "the buffers can fit in a cache; the notes of each run say up to which size.",
        ),
        caveat(|series| series.remarks_on(UNPROVEN), "ferrybench's tests have never run this path on real hardware."),
    ];
    caveats.into_iter().flatten().collect()
}

/// Returns the size of the headline value: the first size of 8 B or more for a latency, and otherwise the largest size.
fn quoted_size(series: &Series) -> Option<usize> {
    let small = series.rows.range(SMALL..).next().filter(|_| series.kind.is_time());
    small.or(series.rows.last_key_value()).map(|(&size, _)| size)
}

fn headline(series: &Series, wanted: usize) -> String {
    let size = if series.rows.contains_key(&wanted) { Some(wanted) } else { quoted_size(series) };
    let other = size.filter(|&size| size != wanted).map(|size| format!(" at {}", text::size(size)));
    match size.and_then(|size| series.median(size)) {
        _ if series.failed() => "FAILED".into(),
        Some(value) => text::figure(series.kind, value) + &other.unwrap_or_default(),
        None => "no rows".into(),
    }
}

/// Returns the cell that says whether the series of one row completed and passed validation.
fn data(row: &[&Series]) -> &'static str {
    let tables = || row.iter().flat_map(|series| &series.tables);
    if row.iter().any(|series| series.failed()) {
        "FAILED"
    } else if tables().any(|table| table.status == Some(Status::Incomplete) || table.points.is_empty()) {
        "INCOMPLETE"
    } else if tables().flat_map(|table| &table.points).all(|point| point.passed.is_some()) {
        "verified"
    } else {
        "not checked"
    }
}
