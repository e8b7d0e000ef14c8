//! The stored form of `ferry matrix`: the latency and bandwidth of every pair of ranks. Each pair belongs to a class,
//! and is judged against the other pairs of that class. `docs/formats.md` describes each field.
//!
//! These types are part of the JSON [`Record`](crate::record::Record), so its compatibility rules apply. A thousand
//! ranks have half a million pairs, so the cells share their strings through `Arc<str>`.
#![allow(missing_docs)]

mod judge;
mod sheets;

use std::io::{self, Write};
use std::sync::Arc;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub(crate) use self::sheets::WIDEST;
use crate::benchmark::{Benchmark, is_figure};
use crate::run::{Mpi, Rank};
use crate::spreadsheet::{defuse, into_io};

/// The maximum number of ranks in a matrix.
pub const MAX_RANKS: usize = 1024;
/// The maximum number of pair classes in a matrix from a file. It bounds the linear search for each cell's class.
const MAX_KINDS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Matrix {
    pub version: String,
    pub started: String,
    pub elapsed_s: f64,
    pub complete: bool,
    pub error: Option<String>,
    pub not_a_result: Option<String>,
    pub buffers: String,
    pub transport: String,
    pub latency_size: usize,
    pub bw_size: usize,
    pub window: usize,
    pub threshold_percent: f64,
    /// The number of rounds that it took to measure every pair once.
    pub rounds: usize,
    pub ranks: Vec<Rank>,
    pub mpi: Option<Mpi>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    #[serde(rename = "kinds")]
    pub kinds: Vec<Usual>,
    pub slow_ranks: Vec<SlowRank>,
    pub cells: Vec<Cell>,
}

/// The typical latency and bandwidth of one class of pairs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usual {
    #[serde(rename = "kind")]
    pub kind: Arc<str>,
    pub pairs: usize,
    pub latency_us: f64,
    pub bw_mb_s: f64,
}

/// A rank that is slow with `slow_with` of its `partners`. Only classes in which it has a slow pair are counted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlowRank {
    pub rank: usize,
    pub slow_with: usize,
    pub partners: usize,
}

/// The result of one pair of ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// The two ranks, with the lower one first.
    pub ranks: [usize; 2],
    pub verdict: Verdict,
    pub measurements: u8,
    #[serde(rename = "figures", default, skip_serializing_if = "Option::is_none")]
    pub figures: Option<Figures>,
    /// The reason why the pair has no `values`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Arc<str>>,
}

/// The measured latency and bandwidth of one pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    #[serde(rename = "kind")]
    pub kind: Arc<str>,
    /// The transport that was used for the latency, followed by the one that was used for the bandwidth.
    pub paths: [Arc<str>; 2],
    pub latency_us: f64,
    /// The bandwidth from the lower rank, followed by the bandwidth to it.
    pub bw_mb_s: [f64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    #[serde(rename = "usual")]
    #[strum(serialize = "usual")]
    Usual,
    /// The pair is the only one in its class, or the matrix ended early.
    Unjudged,
    Slow,
    Failed,
    WrongData,
}

impl Matrix {
    /// Returns the number of pairs with the given verdict.
    pub fn count(&self, verdict: Verdict) -> usize {
        self.cells.iter().filter(|cell| cell.verdict == verdict).count()
    }

    /// Returns whether any pair is slow, could not be measured or failed validation.
    pub(crate) fn has_findings(&self) -> bool {
        self.cells.iter().any(|cell| !matches!(cell.verdict, Verdict::Usual | Verdict::Unjudged))
    }

    /// Writes the matrix as CSV, with one line for each pair.
    pub(crate) fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut out = csv::Writer::from_writer(out);
        let headings =
            "rank_a,rank_b,host_a,host_b,verdict,latency_us,bw_mb_s,bw_back_mb_s,latency_path,bw_path,kind,reason";
        out.write_record(headings.split(',').chain(["status"])).map_err(into_io)?;
        let status = if self.complete { "complete" } else { "incomplete" };
        let status = if self.not_a_result.is_some() { "not-a-result" } else { status };
        for Cell { ranks, verdict, figures, reason, .. } in &self.cells {
            let figures = figures.as_ref().map(|Figures { kind, paths, latency_us, bw_mb_s: [forth, back] }| {
                let [latency, forth, back] = [latency_us, forth, back].map(|figure| format!("{figure:.4}"));
                [latency, forth, back, paths[0].to_string(), paths[1].to_string(), kind.to_string()]
            });
            let who =
                ranks.map(|rank| rank.to_string()).into_iter().chain(ranks.map(|rank| self.ranks[rank].host.clone()));
            let cells = who.chain([verdict.to_string()]).chain(figures.unwrap_or_default());
            let cells = cells.chain([reason.as_deref().unwrap_or_default().into(), status.into()]);
            out.write_record(cells.map(defuse)).map_err(into_io)?;
        }
        out.flush()
    }

    /// Checks that a matrix from a file is consistent enough to display. The error completes a sentence about the
    /// matrix.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let (count, pairs) = (self.ranks.len(), || self.cells.iter().map(|cell| cell.ranks));
        let is_sound = |cell: &Cell| match (&cell.figures, cell.verdict) {
            (figures, Verdict::Failed | Verdict::WrongData) => figures.is_none(),
            (None, _) => false,
            (Some(figures), _) => {
                figures.bw_mb_s.iter().chain([&figures.latency_us]).all(|&figure| figure > 0.0 && is_figure(figure))
            }
        };
        let flaws = [
            (!(2..=MAX_RANKS).contains(&count), "has too few ranks, or too many"),
            (pairs().any(|[first, second]| first >= second || second >= count), "names a pair that it cannot have"),
            (self.slow_ranks.iter().any(|slow| slow.rank >= count), "names a rank that it lacks"),
            (!self.slow_ranks.iter().map(|slow| slow.rank).all_unique(), "has a slow rank twice"),
            (self.kinds.len() > MAX_KINDS, "has more kinds of pair than a matrix may"),
            (!pairs().all_unique(), "has a pair twice"),
            (self.complete && 2 * self.cells.len() + count != count * count, "is complete, and yet lacks pairs"),
            (!self.cells.iter().all(is_sound), "has figures that do not go with their verdict"),
        ];
        flaws.into_iter().find(|(is_flawed, _)| *is_flawed).map_or(Ok(()), |(_, flaw)| Err(flaw))
    }

    /// Returns the two benchmarks that a matrix runs, each with its message size in bytes.
    pub(crate) fn subjects(&self) -> [(Benchmark, usize); 2] {
        [(Benchmark::Latency, self.latency_size), (Benchmark::Bw, self.bw_size)]
    }
}

impl Cell {
    /// Merges another measurement of the same pair. Noise can only slow a pair down, so the best values are kept. If
    /// either measurement has no values, the new one replaces the old one.
    pub fn improve(&mut self, again: Self) {
        match (&mut self.figures, &again.figures) {
            (Some(ours), Some(new)) => {
                ours.latency_us = ours.latency_us.min(new.latency_us);
                ours.bw_mb_s = [0, 1].map(|way| ours.bw_mb_s[way].max(new.bw_mb_s[way]));
            }
            _ => *self = Self { measurements: self.measurements, ..again },
        }
        self.measurements += 1;
    }
}

impl Figures {
    /// Returns the latency, or the bandwidth from the lower rank (direction 0) or to it (direction 1).
    pub(crate) fn of(&self, kind: Benchmark, way: usize) -> f64 {
        if kind.is_time() { self.latency_us } else { self.bw_mb_s[way] }
    }

    /// Returns the latency, or the bandwidth of the slower direction.
    pub(crate) fn worst(&self, kind: Benchmark) -> f64 {
        self.of(kind, 0).min(self.of(kind, 1))
    }
}
