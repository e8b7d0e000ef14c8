//! The top level of the JSON record, the file in which commands store their results. `docs/formats.md` describes each
//! field.
//!
//! Every later release must be able to read the records that this release writes. The record therefore has its own
//! types, and does not reuse those of the crates that collect the data. A new field needs a default. Any other change
//! needs a new format version and a migration.
#![allow(missing_docs)]

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::{Deserialize, Serialize};

use crate::benchmark::Benchmark;
use crate::cause::Cause;
use crate::expectation::ExpectationCheck;
use crate::matrix::Matrix;
use crate::node_test::NodeTest;
use crate::origin::{CommandRecord, Labels};
use crate::raw_copy::RawCopyRecord;
use crate::run::Run;
use crate::stress::{CellOutcome, StressTest};

pub const FORMAT: &str = "ferrybench";
pub const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    format: String,
    pub(crate) format_version: u32,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: Labels,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<CommandRecord>,
    pub runs: Vec<Run>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub skipped: Vec<SkipRecord>,
    #[serde(rename = "hunts", default, skip_serializing_if = "Vec::is_empty")]
    pub stress_tests: Vec<StressTest>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub matrices: Vec<Matrix>,
    #[serde(rename = "floors", default, skip_serializing_if = "Vec::is_empty")]
    pub raw_copies: Vec<RawCopyRecord>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suite: Option<SuiteStatus>,
    /// The verdicts of `ferry suite --whole-node`, one for each node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub node_tests: Vec<NodeTest>,
    /// The results of checking the pass criteria of `--expect`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expectations: Vec<ExpectationCheck>,
}

/// The status of a `ferry suite` run as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SuiteStatus {
    /// Whether the suite attempted every planned run.
    pub complete: bool,
}

/// A case of a suite (one combination of benchmark, parameters, buffers and transport) that produced no run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SkipRecord {
    pub benchmark: Benchmark,
    /// The parameters that the run would have had.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub params: BTreeMap<String, String>,
    pub buffers: String,
    pub transport: String,
    /// True if the case ended with an error, and false if the machine does not support it.
    #[serde(rename = "broke")]
    pub aborted: bool,
    pub reason: String,
    #[serde(default)]
    pub cause: Option<Cause>,
}

impl Record {
    pub fn new(runs: Vec<Run>) -> Self {
        let (format, format_version) = (FORMAT.into(), FORMAT_VERSION);
        let (labels, command, skipped, stress_tests, matrices, raw_copies, suite) = Default::default();
        let (node_tests, expectations) = Default::default();
        Self {
            format,
            format_version,
            labels,
            command,
            runs,
            skipped,
            stress_tests,
            matrices,
            raw_copies,
            suite,
            node_tests,
            expectations,
        }
    }

    pub fn from_stress_test(stress_test: StressTest) -> Self {
        Self { stress_tests: vec![stress_test], ..Self::new(Vec::new()) }
    }

    pub fn from_matrix(matrix: Matrix) -> Self {
        Self { matrices: vec![matrix], ..Self::new(Vec::new()) }
    }

    pub fn from_raw_copy(raw_copy: RawCopyRecord) -> Self {
        Self { raw_copies: vec![raw_copy], ..Self::new(Vec::new()) }
    }

    /// Returns whether the command ended before it had attempted every run. A record without a suite status counts as
    /// unfinished if its last run aborted.
    pub fn is_unfinished(&self) -> bool {
        let ends_early = || self.runs.last().is_some_and(|run| !run.complete && run.has_aborted());
        self.suite.map_or_else(ends_early, |suite| !suite.complete)
    }

    /// Returns whether all runs, stress tests and matrices completed without an error, and no stress test failed.
    pub fn is_successful(&self) -> bool {
        let has_passed = |test: &StressTest| test.count_cells(CellOutcome::Aborted) == 0 && !test.has_failed();
        self.runs.iter().all(|run| run.complete && run.error.is_none())
            && self.stress_tests.iter().all(|test| test.error.is_none() && has_passed(test))
            && self.matrices.iter().all(|matrix| matrix.complete && matrix.error.is_none())
            && !self.node_tests.iter().any(NodeTest::has_fault)
    }

    pub fn write_json(&self, out: &mut dyn Write) -> io::Result<()> {
        serde_json::to_writer(&mut *out, self)?;
        writeln!(out)
    }
}
