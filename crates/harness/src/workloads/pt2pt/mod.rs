//! The point-to-point (pt2pt) benchmarks, which run between pairs of ranks: latency, bandwidth, and their multi-pair
//! forms. The pairwise tools (`matrix`, `raw` and `stress`) use parts of this module too.

mod all_pairs;
mod buffer_pair;
mod connected_pair;
mod gpu_initiated;
mod iteration_barrier;
mod layout;
pub(crate) mod notes;
pub(crate) mod pair_context;
pub(crate) mod pair_placement;
mod path_trial;
mod pt2pt_loop;
mod timed_loop;
mod touch;
pub(crate) mod validator;

use ferrybench_record::{Benchmark, BenchmarkFamily};

pub(crate) use self::buffer_pair::{BufferPair, RegisteredBuffer};
pub(crate) use self::connected_pair::ConnectedPair;
pub(crate) use self::layout::BufferSizes;
use crate::plan::IterationCounts;
use crate::workload::WorkloadOption::{
    BufferNum, Initiator, NumPairs, PrintRate, Require, TailLat, Touch, VaryWindow, WindowSize,
};
use crate::workload::{RankCount, Sizes, WorkloadInfo};

/// The pt2pt benchmarks.
pub(super) const WORKLOADS: &[WorkloadInfo] = &[LATENCY, BW, BIBW, MBW_MR, MULTI_LAT];

const LATENCY: WorkloadInfo = WorkloadInfo {
    name: "latency",
    about: "Measure one-way latency with a ping-pong, the same test as osu_latency",
    family: BenchmarkFamily::Pt2pt,
    ranks: RankCount::Two,
    sizes: Sizes::UpTo(4 << 20),
    metrics: Benchmark::Latency.pt2pt_metrics(),
    options: &[BufferNum, TailLat, Touch, Require, Initiator],
    default_counts: [IterationCounts { warmup: 100, timed: 10_000 }, IterationCounts { warmup: 10, timed: 1000 }],
    is_in_suite: true,
    create: all_pairs::create,
};

const BW: WorkloadInfo = WorkloadInfo {
    name: "bw",
    about: "Measure unidirectional bandwidth, the same test as osu_bw",
    metrics: Benchmark::Bw.pt2pt_metrics(),
    options: &[BufferNum, TailLat, Touch, Require, Initiator, WindowSize],
    default_counts: [IterationCounts { warmup: 10, timed: 100 }, IterationCounts { warmup: 2, timed: 20 }],
    ..LATENCY
};

const BIBW: WorkloadInfo =
    WorkloadInfo { name: "bibw", about: "Measure bidirectional bandwidth, the same test as osu_bibw", ..BW };

const MBW_MR: WorkloadInfo = WorkloadInfo {
    name: "mbw_mr",
    about: "Measure bandwidth and message rate of several pairs at once, the same test as osu_mbw_mr",
    ranks: RankCount::Even,
    metrics: Benchmark::MbwMr.pt2pt_metrics(),
    options: &[BufferNum, TailLat, Touch, Require, WindowSize, PrintRate, VaryWindow, NumPairs],
    default_counts: [IterationCounts { warmup: 10, timed: 100 }; 2],
    is_in_suite: false,
    ..BW
};

const MULTI_LAT: WorkloadInfo = WorkloadInfo {
    name: "multi_lat",
    about: "Measure latency of several pairs at once, the same test as osu_multi_lat",
    ranks: RankCount::Even,
    options: &[BufferNum, TailLat, Touch, Require],
    is_in_suite: false,
    ..LATENCY
};
