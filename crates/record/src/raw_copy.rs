//! The record of raw copy results: the latency and bandwidth that each copy mechanism reaches by itself, without a
//! transport's protocol. `ferry limits` and `ferry suite` measure them.
#![allow(missing_docs)]

use serde::{Deserialize, Serialize};

use crate::benchmark::Benchmark;
use crate::note::Notes;
use crate::run::RankRecord;

/// The raw copy results of one buffer pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawCopyRecord {
    pub version: String,
    pub buffers: String,
    pub started: String,
    pub ranks: Vec<RankRecord>,
    /// The number of messages in a window.
    pub window: usize,
    #[serde(flatten)]
    pub notes: Notes,
    pub curves: Vec<RawCopyCurve>,
}

/// The results of one copy mechanism in the traffic pattern of one benchmark.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawCopyCurve {
    pub benchmark: Benchmark,
    pub buffer_num: String,
    pub mechanism: String,
    /// Whether the receiver acknowledges each window, as in the `bw` benchmark. In `bibw`, the next window waits for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub acknowledged: bool,
    pub rows: Vec<RawCopyRow>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RawCopyRow {
    pub size: usize,
    /// The latency in microseconds, or the bandwidth in MB/s.
    pub value: f64,
}
