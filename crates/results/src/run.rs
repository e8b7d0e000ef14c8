//! A run as [the record](crate::record) holds it, under that module's rules.
#![allow(missing_docs)]

use std::collections::BTreeMap;
use std::fmt;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::benchmark::Benchmark;
use crate::timing::Timing;

/// One sweep over the sizes, by one set of processes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub version: String,
    pub benchmark: Benchmark,
    pub buffers: String,
    pub repeat: u32,
    pub started: String,
    pub complete: bool,
    pub error: Option<String>,
    /// Why the figures are no measurement, if they are none.
    pub not_a_result: Option<String>,
    pub options: Options,
    pub ranks: Vec<Rank>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mpi: Option<Mpi>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ceiling: Option<Ceiling>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    pub rows: Vec<Row>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    pub min_size: usize,
    pub max_size: usize,
    pub iterations: Option<u64>,
    pub warmup: Option<u64>,
    #[serde(default)]
    pub time_per_size_s: Option<f64>,
    pub window: usize,
    pub buffer_num: String,
    pub validation: bool,
    pub validation_warmup: usize,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub touch: bool,
    pub percentiles: Vec<f64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub datatype: Option<String>,
    pub transport: String,
    pub chunk: usize,
    pub link: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tuning: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    pub host_memory: String,
    pub gpus: Option<Vec<usize>>,
    pub cpus: Option<Vec<usize>>,
    pub require: Vec<String>,
    pub timeout_s: f64,
    pub seed: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rank {
    pub rank: usize,
    pub host: String,
    pub kernel: String,
    pub architecture: String,
    pub memory: String,
    pub cpu: Cpu,
    pub gpu: Option<Gpu>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<Adapter>,
}

/// The user's MPI, as rank 0 had it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mpi {
    pub version: String,
    pub library: String,
    pub variables: BTreeMap<String, String>,
}

/// The narrowest link that the bytes have to cross.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ceiling {
    pub link: String,
    /// Each way.
    pub mb_s: f64,
}

/// An RDMA adapter or a network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Adapter {
    pub name: String,
    pub details: String,
}

/// The hardware thread that a rank was bound to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cpu {
    pub model: Option<String>,
    pub id: usize,
    pub core: usize,
    pub socket: usize,
    pub cache_bytes: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub index: usize,
    pub name: String,
    pub uuid: String,
    pub pci_address: String,
    pub memory_bytes: usize,
    pub cache_bytes: usize,
    pub driver: Option<String>,
    pub cuda_version: String,
    pub mps: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub size: usize,
    pub value: f64,
    pub unit: String,
    pub warmup: u64,
    pub pairs: Vec<Pair>,
    pub verification: Verification,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pair {
    /// The rank that holds the clock, and its peer.
    pub ranks: [usize; 2],
    pub value: f64,
    pub percentiles: BTreeMap<String, f64>,
    pub timing: Timing,
    /// From the first rank to the second, and back.
    pub paths: [Path; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Path {
    pub from: usize,
    pub to: usize,
    pub transport: String,
    pub mechanism: String,
    pub driver: Option<usize>,
    pub proven: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verification {
    pub messages_moved: u64,
    pub messages_checked: u64,
    pub bytes_checked: u64,
    /// The first that each rank found.
    pub mismatches: Vec<Mismatch>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mismatch {
    pub rank: usize,
    pub sender: usize,
    pub size: usize,
    pub stage: String,
    pub message: u64,
    pub message_bytes: usize,
    pub offset: i64,
    pub extent: u64,
    pub bad_bytes: u64,
    pub expected: String,
    pub actual: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub kind: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub evidence: String,
}

impl Run {
    /// Whether it ended badly, and not for wrong data.
    pub fn has_broken(&self) -> bool {
        self.error.is_some() && self.rows.iter().all(|row| row.verification.passed())
    }

    /// The path of each row, pair and direction.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.rows.iter().flat_map(|row| &row.pairs).flat_map(|pair| &pair.paths)
    }

    /// A percentile of the figures of a row's iterations. Each pair's counts as its mean does.
    pub(crate) fn percentile(&self, row: &Row, percent: f64) -> f64 {
        let figure = |nanoseconds| self.benchmark.figure(row.size, self.options.window, nanoseconds);
        let sum: f64 = row.pairs.iter().map(|pair| pair.timing.percentile(percent, figure)).sum();
        sum / if self.benchmark == Benchmark::MbwMr { row.pairs.len().min(1) } else { row.pairs.len() } as f64
    }

    /// The messages a second of all pairs, if the benchmark counts them.
    pub(crate) fn message_rate(&self, row: &Row) -> Option<f64> {
        let times = row.pairs.iter().map(|pair| pair.timing.mean_ns()).collect_vec();
        (self.benchmark == Benchmark::MbwMr).then(|| 1e6 * self.benchmark.total(1, self.options.window, &times))
    }
}

impl Options {
    /// Such as `gdr-limit 8192, relaxed-ordering on`.
    pub(crate) fn tuning_text(&self) -> String {
        self.tuning.iter().map(|(option, value)| format!("{option} {value}")).join(", ")
    }
}

impl Mpi {
    /// Such as `UCX_RNDV_THRESH=8192 UCX_TLS=rc`.
    pub(crate) fn variables_text(&self) -> String {
        let text = self.variables.iter().map(|(name, value)| format!("{name}={value}")).join(" ");
        if text.is_empty() { "none".into() } else { text }
    }
}

impl Path {
    /// Whether its messages pass through host memory in chunks.
    pub fn is_staged(&self) -> bool {
        ["staged", "gdrcopy"].contains(&self.transport.as_str())
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "CPU {} (core {}, socket {})", self.id, self.core, self.socket)
    }
}

impl Verification {
    pub fn passed(&self) -> bool {
        self.mismatches.is_empty()
    }

    pub(crate) fn verdict(&self) -> &'static str {
        if self.passed() { "Pass" } else { "Fail" }
    }
}
