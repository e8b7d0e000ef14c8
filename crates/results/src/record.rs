//! The JSON record. `docs/formats.md` explains each field.
//!
//! Every later release has to open what this one writes. So these types are the record's own, and
//! not those of the crates that gather the facts; a new field needs a default; and any other change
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
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub hunts: Vec<Hunt>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub matrices: Vec<Matrix>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub floors: Vec<Floor>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suite: Option<Suite>,
    /// The verdicts on the lines of `--expect`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expectations: Vec<Check>,
}

/// What the record of a suite says of the suite as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Suite {
    /// Whether every planned run was tried.
    pub complete: bool,
}

/// A case of a suite that left no run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Skip {
    pub benchmark: Benchmark,
    pub buffers: String,
    pub transport: String,
    /// Whether something broke, rather than the machine lacks something.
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

    /// Whether its command ended before it had tried every run. A record that does not say so shows it in its last run.
    pub fn is_unfinished(&self) -> bool {
        let ends_early = || self.runs.last().is_some_and(|run| !run.complete && run.has_broken());
        self.suite.map_or_else(ends_early, |suite| !suite.complete)
    }

    /// Whether everything in it ran to its end, and no wrong data arrived.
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
