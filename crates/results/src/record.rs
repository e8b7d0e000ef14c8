//! The top level of the JSON record, the file in which commands store their results. `docs/formats.md` describes each
//! field.
//!
//! Every later release must be able to read the records that this release writes. The record therefore has its own
//! types, and does not reuse those of the crates that collect the data. A new field needs a default. Any other change
//! needs a new format version and a migration.
#![allow(missing_docs)]

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::benchmark::Benchmark;
use crate::expect::Check;
use crate::floor::Floor;
use crate::hunt::{Hunt, Outcome};
use crate::matrix::Matrix;
pub use crate::run::*;

pub(crate) const FORMAT: &str = "ferrybench";
pub(crate) const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    format: String,
    format_version: u32,
    pub runs: Vec<Run>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<Skip>,
    #[serde(rename = "hunts", default, skip_serializing_if = "Vec::is_empty")]
    pub hunts: Vec<Hunt>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub matrices: Vec<Matrix>,
    #[serde(rename = "floors", default, skip_serializing_if = "Vec::is_empty")]
    pub floors: Vec<Floor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suite: Option<Suite>,
    /// The results of checking the pass criteria of `--expect`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expectations: Vec<Check>,
}

/// The status of a `ferry suite` run as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suite {
    /// Whether the suite attempted every planned run.
    pub complete: bool,
}

/// A case of a suite that produced no run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skip {
    pub benchmark: Benchmark,
    pub buffers: String,
    pub transport: String,
    /// True if the case ended with an error, and false if the machine does not support it.
    #[serde(rename = "broke")]
    pub broke: bool,
    pub reason: String,
}

impl Record {
    pub fn new(runs: Vec<Run>) -> Self {
        let (format, format_version) = (FORMAT.into(), FORMAT_VERSION);
        let (skipped, hunts, matrices, floors, suite, expectations) = Default::default();
        Self { format, format_version, runs, skipped, hunts, matrices, floors, suite, expectations }
    }

    pub fn of_hunt(hunt: Hunt) -> Self {
        Self { hunts: vec![hunt], ..Self::new(Vec::new()) }
    }

    pub fn of_matrix(matrix: Matrix) -> Self {
        Self { matrices: vec![matrix], ..Self::new(Vec::new()) }
    }

    pub fn of_floor(floor: Floor) -> Self {
        Self { floors: vec![floor], ..Self::new(Vec::new()) }
    }

    /// Returns whether the command ended before it had attempted every run. A record without a suite status counts as
    /// unfinished if its last run aborted.
    pub fn is_unfinished(&self) -> bool {
        let ends_early = || self.runs.last().is_some_and(|run| !run.complete && run.has_broken());
        self.suite.map_or_else(ends_early, |suite| !suite.complete)
    }

    /// Returns whether all runs, stress tests and matrices completed without an error, and no stress test failed.
    pub fn is_sound(&self) -> bool {
        self.runs.iter().all(|run| run.complete && run.error.is_none())
            && self
                .hunts
                .iter()
                .all(|hunt| hunt.error.is_none() && hunt.count(Outcome::Broke) == 0 && !hunt.has_failed())
            && self.matrices.iter().all(|matrix| matrix.complete && matrix.error.is_none())
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        writeln!(out)
    }
}
