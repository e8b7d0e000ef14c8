//! All that was read from some files: their tables, and the runs that should have given a table and did not.

use crate::benchmark::Benchmark;
use crate::table::Table;

/// What some files hold.
#[derive(Clone, Debug, Default)]
pub struct Results {
    pub(crate) tables: Vec<Table>,
    pub(crate) skipped: Vec<Absence>,
    pub(crate) hunts: Vec<crate::hunt::Hunt>,
    pub(crate) matrices: Vec<crate::matrix::Matrix>,
    pub(crate) floors: Vec<Table>,
    /// About what was left out in reading them.
    pub notes: Vec<String>,
}

/// A case of a suite that left no run.
#[derive(Clone, Debug)]
pub(crate) struct Absence {
    pub(crate) host: Option<String>,
    pub(crate) kind: Benchmark,
    pub(crate) buffers: String,
    pub(crate) transport: String,
    pub(crate) broke: bool,
    pub(crate) reason: String,
}

impl Results {
    /// Whether it holds something that only a report shows.
    pub(crate) fn has_exhibits(&self) -> bool {
        !self.hunts.is_empty() || !self.matrices.is_empty() || !self.floors.is_empty()
    }

    /// The cases of a benchmark and its buffers that left no run on a host.
    pub(crate) fn absences(&self, subject: (Benchmark, &str), host: Option<&str>) -> impl Iterator<Item = &Absence> {
        self.skipped
            .iter()
            .filter(move |case| (case.kind, case.buffers.as_str()) == subject && case.host.as_deref() == host)
    }
}
