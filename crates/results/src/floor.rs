//! A machine's floors: what its mechanisms reach bare, with no transport around them. They are part of the record.
#![allow(missing_docs)]

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::benchmark::Benchmark;
use crate::printed::rank_lines;
use crate::run::Rank;
use crate::sheet::Sheet;
use crate::text;

/// The sizes at which figures are usually quoted.
const QUOTED: [usize; 3] = [8, 64 << 10, 4 << 20];

/// Those of one pair of buffers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Floor {
    pub version: String,
    pub buffers: String,
    pub started: String,
    pub not_a_result: Option<String>,
    pub ranks: Vec<Rank>,
    /// The messages of a window.
    pub window: usize,
    /// What the figures measure.
    #[serde(default)]
    pub notes: Vec<String>,
    pub curves: Vec<Curve>,
}

/// One mechanism in the pattern of one benchmark.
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
    /// In the benchmark's unit.
    pub value: f64,
}

impl Floor {
    /// Each curve at the usual sizes, and at the largest.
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
