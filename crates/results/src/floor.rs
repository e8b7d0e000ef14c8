//! The record of raw copy results: the latency and bandwidth that each copy mechanism reaches by itself, without a
//! transport's protocol. `ferry limits` and `ferry suite` measure them.
#![allow(missing_docs)]

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::benchmark::Benchmark;
use crate::printed::rank_lines;
use crate::run::Rank;
use crate::sheet::Sheet;
use crate::text;

/// The message sizes, in bytes, that the summary table shows.
const QUOTED: [usize; 3] = [8, 64 << 10, 4 << 20];

/// The raw copy results of one buffer pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Floor {
    pub version: String,
    pub buffers: String,
    pub started: String,
    pub not_a_result: Option<String>,
    pub ranks: Vec<Rank>,
    /// The number of messages in a window.
    pub window: usize,
    /// Notes that explain what the results measure.
    #[serde(default)]
    pub notes: Vec<String>,
    pub curves: Vec<Curve>,
}

/// The results of one copy mechanism in the traffic pattern of one benchmark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Curve {
    pub benchmark: Benchmark,
    pub buffer_num: String,
    pub mechanism: String,
    pub rows: Vec<Row>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub size: usize,
    /// The latency in microseconds, or the bandwidth in MB/s.
    pub value: f64,
}

impl Floor {
    /// Returns a table of each curve at [`SUMMARY_SIZES`] and at the largest size, or `None` if there are no curves.
    pub fn sheet(&self) -> Option<Sheet> {
        let all = || self.curves.iter().flat_map(|curve| &curve.rows).map(|row| row.size);
        let sizes = all().filter(|size| QUOTED.contains(size)).chain(all().max()).sorted().dedup().collect_vec();
        let rows = self.curves.iter().map(|curve| {
            let slots = if curve.buffer_num == "single" { String::new() } else { format!(" -b {}", curve.buffer_num) };
            let figures = sizes.iter().map(|&size| {
                let row = curve.rows.iter().find(|row| row.size == size);
                row.map_or("-".into(), |row| text::figure(curve.benchmark, row.value))
            });
            [format!("{}{slots}", curve.benchmark), curve.mechanism.clone()].into_iter().chain(figures).collect()
        });
        let headings =
            ["benchmark".into(), "mechanism".into()].into_iter().chain(sizes.iter().copied().map(text::size));
        let disclaimer = self.not_a_result.iter().map(|why| format!("NOT A RESULT: {why}"));
        let notes =
            disclaimer.chain(rank_lines(&self.ranks)).chain(self.notes.iter().cloned()).map(|note| text::clean(&note));
        Some(Sheet::foreign(&format!("Floors of {}", self.buffers), headings, rows)?.with_notes(notes))
    }
}
