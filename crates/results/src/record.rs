//! The JSON record. `docs/formats.md` explains each field.
//!
//! Every later release has to open what this one writes. So these types are the record's own, and
//! not those of the crates that gather the facts; a new field needs a default; and any other change
//! needs a new format version and a migration.
#![allow(missing_docs)]

use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::benchmark::Benchmark;
use crate::floor::Floor;
use crate::hunt::Hunt;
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
        let (skipped, hunts, matrices, floors) = Default::default();
        Self { format: FORMAT.into(), format_version: FORMAT_VERSION, runs, skipped, hunts, matrices, floors }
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

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        writeln!(out)
    }
}
