//! The stored form of a stress test for data corruption (`ferry verify`). A stress test runs trials in each cell of a
//! grid of settings.
//!
//! These types are part of the JSON [`Record`](crate::record::Record), so its compatibility rules apply.
//! `docs/formats.md` describes each field.
#![allow(missing_docs)]

mod sheets;
mod stories;

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

pub use self::stories::Story;
use crate::run::{Mismatch, Path, Rank};
use crate::text::clean;

/// The maximum number of cells in the grid.
pub const MAX_CELLS: usize = 4096;
/// The maximum number of axes of the grid.
pub const MAX_AXES: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hunt {
    pub version: String,
    pub started: String,
    pub seed: u32,
    pub duration_s: f64,
    pub elapsed_s: f64,
    pub self_test: bool,
    /// The reason why the stress test ended early, if it did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// The options that the user gave, by name. They apply to every cell, before the cell's own settings.
    pub options: BTreeMap<String, String>,
    pub axes: Vec<Axis>,
    /// One cell for each combination of the axes' values, with the last axis changing fastest.
    pub cells: Vec<Cell>,
}

/// A setting that the stress test varies, with the values that it tries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Axis {
    pub name: String,
    pub values: Vec<String>,
}

/// The result of the trials with one combination of settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// The cell's value on each axis, by the name of the axis.
    pub settings: BTreeMap<String, String>,
    pub outcome: Outcome,
    /// The reason why the cell was skipped or aborted. A cell can also abort after it has found corruption.
    pub reason: Option<String>,
    /// The reason why the outcome says nothing about the machine, such as an emulated GPU or an injected fault.
    pub not_a_result: Option<String>,
    /// In a self-test, the kind of corruption that was injected.
    #[serde(rename = "planted")]
    pub planted: Option<String>,
    pub ranks: Vec<Rank>,
    #[serde(rename = "bands")]
    pub bands: Vec<Band>,
    pub notes: Vec<String>,
    #[serde(rename = "tally")]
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
    #[serde(rename = "broke")]
    Broke,
}

/// A range of message sizes, in bytes, that use the same path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Band {
    pub min_size: usize,
    pub max_size: usize,
    pub path: Path,
}

/// How many trials ran in a cell, and how much data they validated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// The number of trials, by the name of their scenario.
    pub trials: BTreeMap<String, u64>,
    pub messages_checked: u64,
    pub bytes_checked: u64,
    /// The number of reallocations in which both ranks got a previously freed address again.
    pub addresses_repeated: u64,
}

/// One kind of corruption that was found in a cell, and how to reproduce it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// One corrupted message, with the kind of its corruption.
    pub mismatch: Mismatch,
    /// The conditions without which the corruption was not seen, such as `only above 32,768 B`.
    pub conditions: Vec<String>,
    pub smallest_size: usize,
    /// Whether minimization ran out of time, in which case `conditions` may be incomplete.
    pub cut_short: bool,
    /// The trial that failed first.
    pub found_by: String,
    /// How many times the first failing trial was repeated. `failed_repeats` of those repeats failed too.
    pub repeats: u32,
    pub failed_repeats: u32,
    /// The simplest trial that reproduces the corruption by itself, if there is one.
    pub trial: Option<String>,
    /// The command that reproduces the corruption.
    pub replay: String,
}

impl Hunt {
    /// Returns the number of cells with the given outcome.
    pub fn count(&self, outcome: Outcome) -> usize {
        self.cells.iter().filter(|cell| cell.outcome == outcome).count()
    }

    /// Returns whether corruption was found. A self-test fails instead if a cell's finding differs from what was
    /// injected.
    pub fn has_failed(&self) -> bool {
        self.cells.iter().any(|cell| if self.self_test { cell.is_misjudged() } else { cell.outcome == Outcome::Fail })
    }

    /// Returns the display name of a cell, such as `D D, staged, chunk=4K`.
    pub fn name(&self, cell: &Cell) -> String {
        let place = |name: &str| ["buffers", "transport"].iter().position(|first| *first == name);
        let axes = self.axes.iter().map(|axis| &axis.name).sorted_by_key(|name| place(name).unwrap_or(usize::MAX));
        let words = axes.map(|name| match place(name) {
            Some(_) => cell.value(name).to_owned(),
            None => format!("{name}={}", cell.value(name)),
        });
        clean(&words.format(", ").to_string())
    }

    /// Checks that a stress test from a file is consistent enough to display. The error completes a sentence about the
    /// test.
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

    /// Returns whether the cell's first finding differs from the injected fault. This includes a missed fault and a
    /// false alarm.
    fn is_misjudged(&self) -> bool {
        self.has_verdict() && self.findings.first().map(|finding| &finding.mismatch.kind) != self.planted.as_ref()
    }
}

impl Finding {
    /// Returns the trials that have shown the corruption, with the simplest first.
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
