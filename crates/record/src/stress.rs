//! The stored form of a stress test for data corruption (`ferry verify`). The settings that it varies form a grid, with
//! one cell for each combination. In each cell it runs trials, each of which is one exchange of validated messages.
//!
//! These types are part of the JSON [`Record`](crate::record::Record), so its compatibility rules apply.
//! `docs/formats.md` describes each field.
#![allow(missing_docs)]

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::cause::Cause;
use crate::mismatch::Mismatch;
use crate::note::{NoteCode, Notes};
use crate::run::{PathRecord, RankRecord};
use crate::text::sanitize;

/// The maximum number of cells in the grid.
pub const MAX_CELLS: usize = 4096;
/// The maximum number of axes of the grid.
pub const MAX_AXES: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StressTest {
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
    pub axes: Vec<StressAxis>,
    /// One cell for each combination of the axes' values, with the last axis changing fastest.
    pub cells: Vec<StressCell>,
}

/// A setting that the stress test varies, with the values that it tries.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StressAxis {
    pub name: String,
    pub values: Vec<String>,
}

/// The result of the trials with one combination of settings.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StressCell {
    /// The cell's value on each axis, by the name of the axis.
    pub settings: BTreeMap<String, String>,
    pub outcome: CellOutcome,
    /// The reason why the cell was skipped or aborted. A cell can also abort after it has found corruption.
    pub reason: Option<String>,
    /// The same reason with a machine-readable code.
    #[serde(default)]
    pub cause: Option<Cause>,
    /// In a self-test, the kind of corruption that was injected.
    #[serde(rename = "planted")]
    pub injected: Option<String>,
    pub ranks: Vec<RankRecord>,
    #[serde(rename = "bands")]
    pub path_ranges: Vec<PathRange>,
    #[serde(flatten)]
    pub notes: Notes,
    #[serde(rename = "tally")]
    pub counts: TrialCounts,
    pub findings: Vec<CorruptionFinding>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CellOutcome {
    Pass,
    Fail,
    #[default]
    Skipped,
    #[serde(rename = "broke")]
    Aborted,
}

/// A range of message sizes, in bytes, that use the same path (transport and copy mechanism).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PathRange {
    pub min_size: usize,
    pub max_size: usize,
    pub path: PathRecord,
}

/// How many trials ran in a cell, and how much data they validated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrialCounts {
    /// The number of trials, by the name of their scenario (the usage pattern that a trial tests).
    pub trials: BTreeMap<String, u64>,
    pub messages_checked: u64,
    pub bytes_checked: u64,
    /// The number of reallocations in which both ranks got a previously freed address again.
    pub addresses_repeated: u64,
}

/// One kind of corruption that was found in a cell, and how to reproduce it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CorruptionFinding {
    /// One corrupted message, with the kind of its corruption.
    pub mismatch: Mismatch,
    /// The conditions without which the corruption was not seen, such as `only above 32,768 B`.
    pub conditions: Vec<String>,
    pub smallest_size: usize,
    /// Whether the search for the simplest failing trial ran out of time, in which case `conditions` may be incomplete.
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

impl StressTest {
    /// Returns the number of cells with the given outcome.
    pub fn count_cells(&self, outcome: CellOutcome) -> usize {
        self.cells.iter().filter(|cell| cell.outcome == outcome).count()
    }

    /// Returns whether corruption was found. A self-test injects corruption on purpose, so it fails only if a cell's
    /// finding differs from what was injected.
    pub fn has_failed(&self) -> bool {
        let found_corruption = self.count_cells(CellOutcome::Fail) > 0;
        if self.self_test { self.cells.iter().any(StressCell::differs_from_injected) } else { found_corruption }
    }

    /// Returns the display name of a cell, such as `D D, staged, chunk=4K` or `allreduce, H H, mpi`.
    pub fn cell_name(&self, cell: &StressCell) -> String {
        let position_of = |name: &str| ["benchmark", "buffers", "transport"].iter().position(|first| *first == name);
        let axes =
            self.axes.iter().map(|axis| &axis.name).sorted_by_key(|name| position_of(name).unwrap_or(usize::MAX));
        let parts = axes.map(|name| match position_of(name) {
            Some(_) => cell.axis_value(name).to_owned(),
            None => format!("{name}={}", cell.axis_value(name)),
        });
        sanitize(&parts.format(", ").to_string())
    }

    /// Checks that a stress test from a file is consistent enough to display. The error is a phrase without a subject,
    /// such as "has a cell whose ...".
    pub fn validate(&self) -> Result<(), &'static str> {
        let combinations = self.axes.iter().fold(1_usize, |count, axis| count.saturating_mul(axis.values.len()));
        if self.axes.len() > MAX_AXES || self.cells.len() > MAX_CELLS {
            Err("has too many axes or cells")
        } else if self.axes.is_empty() || self.cells.is_empty() || combinations != self.cells.len() {
            Err("does not have one cell for each combination of its settings")
        } else if self.cells.iter().any(|cell| (cell.outcome == CellOutcome::Fail) == cell.findings.is_empty()) {
            Err("has a cell whose findings and outcome disagree")
        } else {
            Ok(())
        }
    }
}

impl StressCell {
    /// Returns whether the cell passed, but ran only a part of its first round.
    pub fn is_partial(&self) -> bool {
        self.outcome == CellOutcome::Pass && self.notes.iter().any(|note| note.code == NoteCode::PartialFirstRound)
    }

    pub fn axis_value(&self, axis: &str) -> &str {
        self.settings.get(axis).filter(|value| !value.is_empty()).map_or("(unset)", String::as_str)
    }

    pub fn has_verdict(&self) -> bool {
        matches!(self.outcome, CellOutcome::Pass | CellOutcome::Fail)
    }

    /// Returns whether the cell's first finding differs from the injected fault. This includes a missed fault and a
    /// false alarm.
    pub fn differs_from_injected(&self) -> bool {
        self.has_verdict() && self.findings.first().map(|finding| &finding.mismatch.kind) != self.injected.as_ref()
    }
}

impl CorruptionFinding {
    /// Returns the trials that have shown the corruption, with the simplest first.
    pub fn trials(&self) -> impl Iterator<Item = &String> {
        self.trial.iter().chain([&self.found_by]).dedup()
    }
}

impl TrialCounts {
    pub fn add(&mut self, other: &Self) {
        let sum = |total: &mut u64, more: u64| *total = total.saturating_add(more);
        other.trials.iter().for_each(|(name, &count)| sum(self.trials.entry(name.clone()).or_default(), count));
        sum(&mut self.messages_checked, other.messages_checked);
        sum(&mut self.bytes_checked, other.bytes_checked);
        sum(&mut self.addresses_repeated, other.addresses_repeated);
    }

    pub fn trial_count(&self) -> u64 {
        self.trials.values().fold(0, |total, &count| total.saturating_add(count))
    }
}
