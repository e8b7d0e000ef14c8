//! The record as CSV: one line for each row of each run. No cell holds text that a user chose.

use std::io::{self, Write};

use crate::record::{Record, Run};

const COLUMNS: [&str; 16] = [
    "table",
    "benchmark",
    "buffers",
    "transport",
    "size",
    "value",
    "unit",
    "validation",
    "path",
    "path_back",
    "window",
    "buffer_num",
    "host_memory",
    "checked",
    "iterations",
    "status",
];

impl Record {
    /// Writes the fixed columns, and then one for each percentile that a run asked for.
    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut percents: Vec<_> = self.runs.iter().flat_map(|run| run.options.percentiles.clone()).collect();
        percents.sort_by(f64::total_cmp);
        percents.dedup();
        let mut out = csv::Writer::from_writer(out);
        let headings = percents.iter().map(|percent| format!("p{percent}"));
        out.write_record(COLUMNS.map(String::from).into_iter().chain(headings))?;
        for (table, run) in (1..).zip(&self.runs) {
            for row in &run.rows {
                let pair = row.pairs.first();
                let path = |way: usize| pair.map(|pair| pair.paths[way].transport.clone()).unwrap_or_default();
                let cells: [String; COLUMNS.len()] = [
                    format!("{table}"),
                    run.benchmark.to_string(),
                    run.buffers.clone(),
                    run.options.transport.clone(),
                    row.size.to_string(),
                    number(row.value),
                    row.unit.clone(),
                    row.verification.verdict().into(),
                    path(0),
                    path(1),
                    run.options.window.to_string(),
                    run.options.buffer_num.clone(),
                    run.options.host_memory.clone(),
                    if run.options.validation { "all" } else { "sample" }.into(),
                    pair.map(|pair| pair.timing.iterations.to_string()).unwrap_or_default(),
                    status(run).into(),
                ];
                let tails = percents.iter().map(|&percent| number(run.percentile(row, percent)));
                out.write_record(cells.into_iter().chain(tails))?;
            }
        }
        out.flush()
    }
}

/// Four decimals, because the table's two would round a fast latency by several percent.
fn number(value: f64) -> String {
    format!("{value:.4}")
}

fn status(run: &Run) -> &'static str {
    match (&run.not_a_result, run.complete) {
        (Some(_), _) => "not-a-result",
        (None, true) => "complete",
        (None, false) => "incomplete",
    }
}
