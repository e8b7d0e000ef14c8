//! The record of a hunt for corruption, under the same rules as that of a [run](crate::record).
#![allow(missing_docs)]

mod sheets;
mod stories;

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub use self::stories::Story;
use crate::run::{Mismatch, Path, Rank};
use crate::text::clean;

/// The most cells of a grid.
pub const MAX_CELLS: usize = 4096;
/// The most settings that span one.
pub const MAX_AXES: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hunt {
    pub version: String,
    pub started: String,
    pub seed: u32,
    pub duration_s: f64,
    pub elapsed_s: f64,
    pub self_test: bool,
    /// Why it ended early, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Those that were given, by name. A cell's settings come after them.
    pub options: BTreeMap<String, String>,
    pub axes: Vec<Axis>,
    /// One for each combination of the axes' values, with the last axis changing fastest.
    pub cells: Vec<Cell>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    pub name: String,
    pub values: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// Its value on each axis.
    pub settings: BTreeMap<String, String>,
    pub outcome: Outcome,
    /// Why it was skipped or broke, which it may have done after a finding too.
    pub reason: Option<String>,
    /// Why it says nothing about the machine, if it does not.
    pub not_a_result: Option<String>,
    /// In a self-test, the kind of corruption that was planted.
    pub planted: Option<String>,
    pub ranks: Vec<Rank>,
    pub bands: Vec<Band>,
    pub notes: Vec<String>,
    pub tally: Tally,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Pass,
    Fail,
    #[default]
    Skipped,
    Broke,
}

/// Sizes that take one path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Band {
    pub min_size: usize,
    pub max_size: usize,
    pub path: Path,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// By what they provoke.
    pub trials: BTreeMap<String, u64>,
    pub messages_checked: u64,
    pub bytes_checked: u64,
    /// The reallocations in which both ranks got a freed address again.
    pub addresses_repeated: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// One of the messages, with the kind of its corruption.
    pub mismatch: Mismatch,
    /// What it was not seen without, such as `only above 32,768 B`.
    pub conditions: Vec<String>,
    pub smallest_size: usize,
    /// Whether narrowing ran out of time, so that it may need more than is said.
    pub cut_short: bool,
    /// The trial that failed first.
    pub found_by: String,
    /// How often that was run again, and how often it failed.
    pub repeats: u32,
    pub failed_repeats: u32,
    /// The plainest trial that shows it by itself, if one does.
    pub trial: Option<String>,
    pub replay: String,
}

impl Hunt {
    /// How many cells ended so.
    pub fn count(&self, outcome: Outcome) -> usize {
        self.cells.iter().filter(|cell| cell.outcome == outcome).count()
    }

    /// Whether wrong data arrived or, in a self-test, the checks were wrong.
    pub fn has_failed(&self) -> bool {
        self.cells.iter().any(|cell| if self.self_test { cell.is_misjudged() } else { cell.outcome == Outcome::Fail })
    }

    /// Such as `D D, staged, chunk=4K`.
    pub fn name(&self, cell: &Cell) -> String {
        let place = |name: &str| ["buffers", "transport"].iter().position(|first| *first == name);
        let axes = self.axes.iter().map(|axis| &axis.name).sorted_by_key(|name| place(name).unwrap_or(usize::MAX));
        let words = axes.map(|name| match place(name) {
            Some(_) => cell.value(name).to_owned(),
            None => format!("{name}={}", cell.value(name)),
        });
        clean(&words.format(", ").to_string())
    }

    /// Why a file's hunt cannot be shown, if it cannot.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let combinations = self.axes.iter().fold(1_usize, |count, axis| count.saturating_mul(axis.values.len()));
        if self.axes.len() > MAX_AXES || self.cells.len() > MAX_CELLS {
            Err("has more axes or cells than a hunt may")
        } else if self.axes.is_empty() || self.cells.is_empty() || combinations != self.cells.len() {
            Err("does not have one cell for each combination of its settings")
        } else if self.cells.iter().any(|cell| (cell.outcome == Outcome::Fail) == cell.findings.is_empty()) {
            Err("has a cell whose findings and outcome disagree")
        } else {
            Ok(())
        }
    }
}

impl Cell {
    fn value(&self, axis: &str) -> &str {
        self.settings.get(axis).filter(|value| !value.is_empty()).map_or("(unset)", String::as_str)
    }

    fn has_verdict(&self) -> bool {
        matches!(self.outcome, Outcome::Pass | Outcome::Fail)
    }

    /// Whether what it found first is not what was planted.
    fn is_misjudged(&self) -> bool {
        self.has_verdict() && self.findings.first().map(|finding| &finding.mismatch.kind) != self.planted.as_ref()
    }
}

impl Finding {
    /// Those that have shown it, the plainest first.
    pub fn trials(&self) -> impl Iterator<Item = &String> {
        self.trial.iter().chain([&self.found_by]).dedup()
    }
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        let sum = |total: &mut u64, more: u64| *total = total.saturating_add(more);
        other.trials.iter().for_each(|(name, &count)| sum(self.trials.entry(name.clone()).or_default(), count));
        sum(&mut self.messages_checked, other.messages_checked);
        sum(&mut self.bytes_checked, other.bytes_checked);
        sum(&mut self.addresses_repeated, other.addresses_repeated);
    }

    pub(crate) fn trial_count(&self) -> u64 {
        self.trials.values().fold(0, |total, &count| total.saturating_add(count))
    }
}
