//! The record of `ferry matrix`: figures for every pair of ranks. `docs/formats.md` explains each field.
//!
//! The rules of the record hold here too. A thousand ranks have half a million cells, so those share their text.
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

/// The most ranks of a matrix.
pub const MAX_RANKS: usize = 1024;
/// The most kinds of pair in one that is read. Each cell's is searched for.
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
    /// Those that measured every pair once.
    pub rounds: usize,
    pub ranks: Vec<Rank>,
    pub mpi: Option<Mpi>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    pub kinds: Vec<Usual>,
    pub slow_ranks: Vec<SlowRank>,
    pub cells: Vec<Cell>,
}

/// What is usual for one kind of pair.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Usual {
    pub kind: Arc<str>,
    pub pairs: usize,
    pub latency_us: f64,
    pub bw_mb_s: f64,
}

/// A rank that is slow with nearly all its partners of some kinds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlowRank {
    pub rank: usize,
    pub slow_with: usize,
    pub partners: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// The lower first.
    pub ranks: [usize; 2],
    pub verdict: Verdict,
    pub measurements: u8,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub figures: Option<Figures>,
    /// Why it has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub kind: Arc<str>,
    /// The transports that ran for the latency and for the bandwidth.
    pub paths: [Arc<str>; 2],
    pub latency_us: f64,
    /// From the first rank, and to it.
    pub bw_mb_s: [f64; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Verdict {
    Usual,
    /// No other pair is of its kind, or the run was cut short.
    Unjudged,
    Slow,
    Failed,
    WrongData,
}

impl Matrix {
    /// How many cells have this verdict.
    pub fn count(&self, verdict: Verdict) -> usize {
        self.cells.iter().filter(|cell| cell.verdict == verdict).count()
    }

    /// Whether a pair is slow, failed or got wrong data.
    pub(crate) fn has_findings(&self) -> bool {
        self.cells.iter().any(|cell| !matches!(cell.verdict, Verdict::Usual | Verdict::Unjudged))
    }

    /// Writes a line for each pair.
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

    /// What is wrong with one that was read, if it cannot be shown.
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

    /// The two benchmarks, each with its size.
    pub(crate) fn subjects(&self) -> [(Benchmark, usize); 2] {
        [(Benchmark::Latency, self.latency_size), (Benchmark::Bw, self.bw_size)]
    }
}

impl Cell {
    /// Takes in a further measurement. Noise only ever slows a pair down, so the best figures count.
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
    /// The latency, or the bandwidth from the first rank (0) or to it (1).
    pub(crate) fn of(&self, kind: Benchmark, way: usize) -> f64 {
        if kind.is_time() { self.latency_us } else { self.bw_mb_s[way] }
    }

    /// The latency, or the lower bandwidth.
    pub(crate) fn worst(&self, kind: Benchmark) -> f64 {
        self.of(kind, 0).min(self.of(kind, 1))
    }
}
