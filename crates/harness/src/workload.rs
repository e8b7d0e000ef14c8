//! The interface between the runner and a benchmark.
//!
//! A workload is the implementation of a benchmark. The runner owns the sizes, the iteration counts and the record (the
//! JSON result file), which has one row for each size. A workload owns its buffers, its timed loop and its validation,
//! so there is no dynamic call inside a timed region.

use std::collections::BTreeMap;

use ferrybench_record::{
    Benchmark, BenchmarkFamily, LineRate, Metric, Note, PairRecord, PathsBySize, RankTimes, Timing, Verification,
};
use ferrybench_transport::PathInfo;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::placement::PlacedRanks;
use crate::plan::{IterationCounts, Plan};

/// The definition of a benchmark, from which its subcommand, its printed table and its suite cases are derived.
pub struct WorkloadInfo {
    /// The name of the subcommand, such as `bw`. It is also the name in the record, and OSU's name without `osu_`.
    pub name: &'static str,
    /// The one-line description for `--help`.
    pub about: &'static str,
    /// The group of benchmarks that it belongs to.
    pub family: BenchmarkFamily,
    /// The numbers of ranks that the benchmark runs on.
    pub ranks: RankCount,
    /// The message sizes that it measures.
    pub sizes: Sizes,
    /// What each row holds, with the main metric first. The column headings are derived from them.
    pub metrics: &'static [Metric],
    /// The options that the benchmark implements, beyond those that every benchmark has.
    pub options: &'static [WorkloadOption],
    /// The default counts for messages up to 8 KiB, and those for larger messages.
    pub default_counts: [IterationCounts; 2],
    /// Whether `ferry suite` runs the benchmark.
    pub is_in_suite: bool,
    /// The constructor of the workload.
    pub create: Create,
}

/// Connects the ranks and allocates the buffers for all sizes of a plan, or rejects the plan. The last argument is the
/// seed of the data patterns, which is the same on every rank. Collective.
pub type Create = for<'a> fn(&'a PlacedRanks<'a>, &'a Plan, u32) -> Result<(Box<dyn Workload + 'a>, Description)>;

/// The message sizes of a benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizes {
    /// Those of `-m`, which by default end at this number of bytes.
    UpTo(usize),
    /// Only the size of one element of the datatype, as for an atomic operation.
    OneElement,
    /// No size, as for a barrier. The one row has size 0.
    None,
}

/// The numbers of ranks that a benchmark accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RankCount {
    /// Exactly two.
    Two,
    /// Any even number.
    Even,
    /// Two or more.
    Any,
}

/// A command-line option that only some benchmarks implement. The others hide and reject it. Each variant converts to
/// the option's clap id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, strum::VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum WorkloadOption {
    /// `-R`, which omits the columns of all metrics but the first.
    PrintRate,
    /// `-V`, which repeats the sweep for several window sizes.
    VaryWindow,
    /// `-p`, which OSU accepts and ignores.
    NumPairs,
    /// `-W`, for [`Plan::window`]. Without this option, the window is one message.
    WindowSize,
    /// `-b`, for [`Plan::buffer_num`].
    BufferNum,
    /// `-z`, for [`Plan::percentiles`].
    TailLat,
    /// `--touch`, for [`Plan::touch`].
    Touch,
    /// `--initiator`, for [`Plan::initiated_by`].
    Initiator,
    /// `--require`, for the requirements of [`Plan::placement`].
    Require,
    /// `-f`, which prints all columns of a collective.
    Full,
    /// `-M`, for [`CollectiveOptions::memory_limit`](crate::CollectiveOptions::memory_limit).
    MemLimit,
    /// `-l`, for [`CollectiveOptions::in_place`](crate::CollectiveOptions::in_place).
    InPlace,
    /// `-k`, for [`CollectiveOptions::root`](crate::CollectiveOptions::root).
    RootRank,
    /// `-t`, for [`CollectiveOptions::test_calls`](crate::CollectiveOptions::test_calls).
    NumTestCalls,
    /// `-r`, for [`CollectiveOptions::compute`](crate::CollectiveOptions::compute).
    CudaTarget,
    /// `-a`, which is accepted and ignored.
    ArraySize,
    /// `-w`, for [`OneSidedOptions::creation`](crate::OneSidedOptions::creation).
    WinOptions,
    /// `-s`, for [`OneSidedOptions::synchronization`](crate::OneSidedOptions::synchronization).
    SyncOption,
}

/// One rank's side of a benchmark that has been set up.
pub trait Workload {
    /// Runs the warm-up and the timed iterations of one size, and validates the data that they moved. Collective.
    fn measure(&mut self, size: usize, counts: IterationCounts) -> Result<RankResult>;

    /// Computes the values of a row from every rank's [`RankResult::timings`]. It is called only on rank 0.
    fn summarize(&self, size: usize, timings_by_rank: Vec<Vec<Timing>>) -> Summary;

    /// Names the step that the last [`measure`](Self::measure) reached, such as `timed iteration 3`, for an error.
    fn stage(&self) -> String;

    /// Deregisters and frees the buffers. After an error it is not called, and the workload is leaked. Collective.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// What a workload adds to the record of its run. The notes and the NIC of every rank are recorded, and the rest is
/// taken from rank 0.
#[derive(Default)]
pub struct Description {
    /// The parameters that distinguish variants of the benchmark, such as the operation of a reduction.
    pub params: BTreeMap<String, String>,
    /// Notes on what the results really measure. The runner removes duplicates.
    pub notes: Vec<Note>,
    /// This rank's NIC, and the library and tuning values in use. Its notes are not recorded unless they are in `notes`.
    pub path_info: PathInfo,
    /// The bottleneck link, if it is known.
    pub line_rate: Option<LineRate>,
    /// The paths (the transport and mechanism at each size) of each pair of ranks, for the printed header. It is empty
    /// if the benchmark has no pairs.
    pub paths: Vec<PathsBySize>,
}

/// What one rank measured at one size.
#[derive(Serialize, Deserialize)]
pub struct RankResult {
    /// The times of each timed part of an iteration. It is empty on a rank that times nothing.
    pub timings: Vec<Timing>,
    /// The data that this rank validated.
    pub verification: Verification,
}

/// The result of all ranks at one size.
pub struct Summary {
    /// The values, in the order of [`WorkloadInfo::metrics`].
    pub values: Vec<f64>,
    /// The result of each pair of ranks. It is empty if the benchmark has no pairs.
    pub pairs: Vec<PairRecord>,
    /// The result of each rank for a collective. For a one-sided benchmark, it has only the count and the percentiles.
    pub rank_times: Option<RankTimes>,
}

impl WorkloadInfo {
    /// Returns the name in the form that plans and records hold.
    pub fn benchmark(&self) -> Benchmark {
        self.name.to_owned().try_into().expect("a workload has a valid name")
    }
}
