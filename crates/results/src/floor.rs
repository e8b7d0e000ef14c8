//! The record of raw copy results: the latency and bandwidth that each copy mechanism reaches by itself, without a
//! transport's protocol. `ferry limits` and `ferry suite` measure them.
#![allow(missing_docs)]

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::benchmark::Benchmark;
use crate::printed::rank_lines;
use crate::run::RankRecord;
use crate::sheet::TextTable;
use crate::text;

/// The message sizes, in bytes, that the summary table shows.
const SUMMARY_SIZES: [usize; 3] = [8, 64 << 10, 4 << 20];

/// The raw copy results of one buffer pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawCopyRecord {
    pub version: String,
    pub buffers: String,
    pub started: String,
    pub not_a_result: Option<String>,
    pub ranks: Vec<RankRecord>,
    /// The number of messages in a window.
    pub window: usize,
    /// Notes that explain what the results measure.
    #[serde(default)]
    pub notes: Vec<String>,
    pub curves: Vec<RawCopyCurve>,
}

/// The results of one copy mechanism in the traffic pattern of one benchmark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawCopyCurve {
    pub benchmark: Benchmark,
    pub buffer_num: String,
    pub mechanism: String,
    pub rows: Vec<RawCopyRow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawCopyRow {
    pub size: usize,
    /// The latency in microseconds, or the bandwidth in MB/s.
    pub value: f64,
}

impl RawCopyRecord {
    /// Returns a table of each curve at [`SUMMARY_SIZES`] and at the largest size, or `None` if there are no curves.
    pub fn summary_table(&self) -> Option<TextTable> {
        let all = || self.curves.iter().flat_map(|curve| &curve.rows).map(|row| row.size);
        let sizes = all().filter(|size| SUMMARY_SIZES.contains(size)).chain(all().max()).sorted().dedup().collect_vec();
        let rows = self.curves.iter().map(|curve| {
            let slots = if curve.buffer_num == "single" { String::new() } else { format!(" -b {}", curve.buffer_num) };
            let values = sizes.iter().map(|&size| {
                let row = curve.rows.iter().find(|row| row.size == size);
                row.map_or("-".into(), |row| text::format_value(curve.benchmark, row.value))
            });
            [format!("{}{slots}", curve.benchmark), curve.mechanism.clone()].into_iter().chain(values).collect()
        });
        let headings =
            ["benchmark".into(), "mechanism".into()].into_iter().chain(sizes.iter().copied().map(text::format_size));
        let disclaimer = self.not_a_result.iter().map(|why| format!("NOT A RESULT: {why}"));
        let notes = disclaimer
            .chain(rank_lines(&self.ranks))
            .chain(self.notes.iter().cloned())
            .map(|note| text::sanitize(&note));
        Some(
            TextTable::sanitized_dynamic(&format!("Floors of {}", self.buffers), headings, rows)?.with_footnotes(notes),
        )
    }
}
