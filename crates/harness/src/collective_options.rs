//! The options that only the collective benchmarks have.

use std::fmt;

use strum::{Display, EnumString, VariantNames};

/// OSU's default for `-M`, in bytes.
pub const DEFAULT_MEMORY_LIMIT: usize = 512 << 20;

/// The part of a [`Plan`](crate::Plan) that applies to collectives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CollectiveOptions {
    /// Whether the calls pass `MPI_IN_PLACE`.
    pub in_place: bool,
    /// The root of each call.
    pub root: Root,
    /// The longest buffer, in bytes. Larger message sizes are left out.
    pub memory_limit: usize,
    /// The number of calls of `MPI_Test` during the computation that a nonblocking call overlaps.
    pub test_calls: usize,
    /// Where that computation runs.
    pub compute: ComputeTarget,
}

/// The choice of the root of a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    /// Always this rank.
    Fixed(usize),
    /// The next rank in each iteration.
    Rotating,
}

/// The processors that compute while a nonblocking call is in progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum ComputeTarget {
    Cpu,
    Gpu,
    Both,
}

impl Default for CollectiveOptions {
    fn default() -> Self {
        let (root, compute) = (Root::Fixed(0), ComputeTarget::Cpu);
        Self { in_place: false, root, memory_limit: DEFAULT_MEMORY_LIMIT, test_calls: 0, compute }
    }
}

impl Root {
    /// Returns the root in the iteration with this index.
    pub(crate) fn in_iteration(self, index: u64, ranks: usize) -> usize {
        match self {
            Self::Fixed(root) => root,
            Self::Rotating => (index % ranks as u64) as usize,
        }
    }
}

impl fmt::Display for Root {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Fixed(root) => write!(out, "{root}"),
            Self::Rotating => write!(out, "rotate"),
        }
    }
}
