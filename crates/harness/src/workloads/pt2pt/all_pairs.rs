//! The workload of every pt2pt benchmark: pairs up the ranks, runs all pairs at once, and combines their results.

use std::slice;

use ferrybench_record::{Mismatch, PairRecord, PathsBySize, Timing};
use ferrybench_transport::{Direction, PathInfo};
use itertools::Itertools;

use super::connected_pair::ConnectedPair;
use super::layout::BufferSizes;
use super::path_trial::{self, ChosenPath};
use super::{gpu_initiated, notes, pair_placement};
use crate::error::Result;
use crate::placement::{PlacedRanks, require_host_memory};
use crate::plan::{IterationCounts, Plan, Processor};
use crate::workload::{Description, RankResult, Summary, Workload};
use crate::{cpu_warm_up, line_rate};

/// The percentiles that every record (JSON result file) holds, in addition to those that the user requests.
const DEFAULT_PERCENTILES: [f64; 5] = [0.0, 50.0, 90.0, 99.0, 100.0];

struct AllPairs<'a> {
    plan: &'a Plan,
    connected: ConnectedPair<'a>,
    /// The paths (the transport and mechanism at each size) of each pair. It is empty except on rank 0.
    paths: Vec<PathsBySize>,
    /// The wrong data that this rank saw in the trial of the paths. It fails the first row.
    trial_mismatches: Vec<Mismatch>,
}

pub(super) fn create<'a>(
    placed: &'a PlacedRanks,
    plan: &'a Plan,
    seed: u32,
) -> Result<(Box<dyn Workload + 'a>, Description)> {
    if plan.initiated_by == Processor::Gpu {
        return gpu_initiated::create(placed, plan, seed);
    }
    let (world, placement, plans) = (placed.world, &placed.placement, slice::from_ref(plan));
    let pair = pair_placement::pair_up(placed)?;
    placement.check_requirements(pair, &plan.placement)?;
    require_host_memory(world, &plan.placement, BufferSizes::for_plans(plans).per_rank(), &plan.settings)?;
    let ChosenPath { mut connected, description: described, tuning, mismatches } =
        path_trial::connect(pair, placement, plan, seed)?;
    if plan.benchmark.is_multi_pair() {
        connected.synchronize_with(world, plan)?;
    }

    let (endpoint, pair_count) = (connected.endpoint(), world.size() / 2);
    let path_info = PathInfo { tuning, ..endpoint.path_info().clone() };
    let own_paths: PathsBySize =
        plan.sizes().map(|size| connected.paths(plan, size).map(|paths| (size, paths))).try_collect()?;
    // The line rate is reported only for a single pair, because several pairs may use different links. It is not
    // reported for managed memory, whose pages need not move with the message.
    let line_rate = match own_paths.last() {
        Some((_, [path, _])) if pair_count == 1 && !plan.placement.is_managed() => {
            line_rate::find_bottleneck(pair, placement.gpu.as_ref(), &described.ranks, &path_info, path)?
        }
        _ => None,
    };
    let (ranks, mut paths): (Vec<_>, Vec<_>) = world.gather((placement.rank.clone(), own_paths))?.into_iter().unzip();
    paths.truncate(pair_count);

    let mut notes = Vec::new();
    if pair.rank() == 0 {
        let is_local = endpoint.route(1, Direction::Send, plan.min_size, plan.window)?.is_local;
        notes.extend(described.notes.iter().cloned().chain(notes::same_machine_note(pair)));
        notes.extend(notes::sweep_notes(plan, &described.ranks, is_local, pair_count));
        notes.extend(notes::time_slicing(&ranks).into_iter().chain(notes::pairs_within_nodes(world, &ranks)));
    }
    let description = Description { notes, path_info, line_rate, paths: paths.clone(), ..Description::default() };
    Ok((Box::new(AllPairs { plan, connected, paths, trial_mismatches: mismatches }), description))
}

impl Workload for AllPairs<'_> {
    fn measure(&mut self, size: usize, counts: IterationCounts) -> Result<RankResult> {
        // A run over MPI is compared with OSU, so it has only OSU's warm-up.
        if !self.plan.placement.has_gpu() && !self.plan.settings.is_mpi() {
            cpu_warm_up::run_once();
        }
        let mut result = self.connected.measure(self.plan, size, counts, true)?;
        result.verification.mismatches.splice(..0, self.trial_mismatches.drain(..));
        Ok(result)
    }

    fn summarize(&self, size: usize, timings_by_rank: Vec<Vec<Timing>>) -> Summary {
        summarize(self.plan, &self.paths, size, timings_by_rank)
    }

    fn stage(&self) -> String {
        self.connected.stage()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.connected.finish()
    }
}

/// Combines the timings of all pairs at one size. `paths` holds the paths of each pair.
pub(super) fn summarize(plan: &Plan, paths: &[PathsBySize], size: usize, timings_by_rank: Vec<Vec<Timing>>) -> Summary {
    let Plan { benchmark, window, ref percentiles, .. } = *plan;
    let to_value = |nanoseconds| benchmark.pair_value(size, window, nanoseconds);
    // Only the initiators have a timing, and they are in the order of the pairs.
    let pairs = timings_by_rank.into_iter().flatten().zip(paths).map(|(timing, paths)| {
        let (_, paths) = paths.iter().find(|(known, _)| *known == size).expect("a size of the plan").clone();
        let percents = DEFAULT_PERCENTILES.iter().chain(percentiles);
        let percentiles =
            percents.map(|&percent| (format!("p{percent}"), timing.percentile(percent, to_value))).collect();
        let ranks = [paths[0].from, paths[0].to];
        PairRecord { ranks, value: to_value(timing.mean_ns()), percentiles, timing, paths }
    });
    let pairs = pairs.collect_vec();
    let times = pairs.iter().map(|pair| pair.timing.mean_ns()).collect_vec();
    let mut values = vec![benchmark.aggregate_value(size, window, &times)];
    values.extend(benchmark.secondary_values(window, &pairs).into_values());
    Summary { values, pairs, rank_times: None }
}
