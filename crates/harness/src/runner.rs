//! Runs a size sweep on one rank: places and connects the ranks, starts the record, and measures one size at a time.

use std::slice;

use ferrybench_bootstrap::Group;
use ferrybench_record::{Note, PairRecord, PathRecord, PathsBySize, RowRecord, Run, Timing};
use ferrybench_transport::Direction;
use itertools::Itertools;

use crate::affinity::Reservation;
use crate::error::{Error, Result};
use crate::pair_context::PairDescription;
use crate::placement::{Placement, require_host_memory};
use crate::plan::{PlacementSpec, Plan};
use crate::workloads::pt2pt::validator;
use crate::workloads::{BufferSizes, ConnectedPair, SizeSpec};
use crate::{line_rate, notes, pair_context};

/// The percentiles that every record holds, in addition to those that the user requests.
const DEFAULT_PERCENTILES: [f64; 5] = [0.0, 50.0, 90.0, 99.0, 100.0];

/// Ranks that have been given their GPUs, CPUs and peers. As in OSU, rank `r` of the lower half is paired with rank `r
/// + size / 2`.
pub struct PlacedRanks<'a> {
    world: &'a Group,
    /// The group of this rank's pair. `None` if there are only two ranks, so that `world` is the pair.
    pair: Option<Group>,
    pub(crate) placement: Placement,
}

/// Measures the sizes of one plan on connected pairs of ranks.
pub struct SweepRunner<'a> {
    plan: &'a Plan,
    connected: ConnectedPair<'a>,
    /// The slowest pair's mean iteration time at the previous size, in nanoseconds. It is the same on every rank.
    iteration_ns: Option<f64>,
}

impl<'a> PlacedRanks<'a> {
    /// Gives each rank its GPU, its CPU and its peer, and checks the placement requirements. Collective.
    pub fn new(world: &'a Group, spec: &PlacementSpec) -> Result<Self> {
        let open = || {
            let (placement, size) = (Placement::new(world, spec)?, world.size());
            let pair = (size > Plan::RANKS_PER_PAIR).then(|| world.split_pair((world.rank() + size / 2) % size));
            let placed = Self { world, pair: pair.transpose()?, placement };
            world.barrier()?;
            placed.placement.check_requirements(placed.pair(), spec)?;
            Ok(placed)
        };
        open().map_err(with_setup_context)
    }

    /// Notifies the other ranks that this rank is aborting with `error`.
    pub fn broadcast_abort(&self, error: &Error) {
        [self.world].into_iter().chain(&self.pair).for_each(|group| error.announce(group));
    }

    /// Releases the claims on CPUs and GPUs, so that other runs can use them. Dropping the value also does this.
    pub fn release(&mut self) {
        self.placement.reservation = Reservation::default();
    }

    /// Returns, on rank 0, warnings about other runs that have affected the ranks since they were placed. Collective.
    pub fn other_run_warnings(&self) -> Result<Vec<Note>> {
        self.placement.reservation.warnings(self.world).map_err(|error| error.at("between two sizes".into()))
    }

    pub(crate) fn pair(&self) -> &Group {
        self.pair.as_ref().unwrap_or(self.world)
    }
}

/// Adds "while setting up" to an error, unless the error only says that something is unavailable.
fn with_setup_context(error: Error) -> Error {
    if error.is_unavailable() { error } else { error.at("while setting up".into()) }
}

impl<'a> SweepRunner<'a> {
    /// Connects the pairs and allocates their buffers. Anything unsupported is rejected here. Collective.
    ///
    /// Also returns the run's record, still without rows, and the paths of each pair. Only rank 0's record and paths
    /// describe all ranks.
    pub fn set_up(placed: &'a PlacedRanks, plan: &'a Plan) -> Result<(Self, Run, Vec<PathsBySize>)> {
        Self::connect(placed, plan).map_err(with_setup_context)
    }

    fn connect(placed: &'a PlacedRanks, plan: &'a Plan) -> Result<(Self, Run, Vec<PathsBySize>)> {
        let started = format!("{:.0}", jiff::Timestamp::now());
        let (world, pair, plans) = (placed.world, placed.pair(), slice::from_ref(plan));
        require_host_memory(world, &plan.placement, BufferSizes::for_plans(plans).per_rank(), &plan.settings)?;
        let seed = world.broadcast(fastrand::u32(..))?;
        let (mut connected, PairDescription { mut ranks, notes }) =
            ConnectedPair::connect(pair, &placed.placement, plans, seed)?;
        if plan.benchmark.is_multi_pair() {
            connected.synchronize_with(world, plan)?;
        }

        let (endpoint, pairs) = (connected.endpoint(), world.size() / 2);
        let local = endpoint.route(1 - pair.rank(), Direction::Send, plan.min_size, plan.window)?.is_local;
        let notes = notes.iter().cloned().chain(notes::one_machine(pair));
        let notes = notes.chain(notes::sweep_notes(plan, &ranks, local, pairs)).collect_vec();
        let paths: PathsBySize =
            plan.sizes().map(|size| Ok::<_, Error>((size, connected.paths(plan, size)?))).try_collect()?;
        // No line rate applies to several pairs, which each have their own link, or to managed memory, whose pages need
        // not move with the message.
        let largest_size_paths = paths.last().filter(|_| pairs == 1 && !plan.placement.is_managed());
        let gpu = placed.placement.gpu.as_ref();
        let line_rate = largest_size_paths
            .map(|(_, [path, _])| line_rate::find_bottleneck(pair, gpu, &ranks, endpoint.path_info(), path));
        let line_rate = line_rate.transpose()?.flatten();
        let all = world.gather((ranks.swap_remove(pair.rank()), notes, paths))?;
        let (ranks, notes, mut paths): (Vec<_>, Vec<_>, Vec<_>) = all.into_iter().multiunzip();
        paths.truncate(pairs);
        let warnings = [
            notes::oversubscription(world, &ranks),
            notes::time_slicing(&ranks),
            notes::pairs_within_nodes(world, &ranks),
        ];

        let run = Run {
            version: env!("CARGO_PKG_VERSION").into(),
            benchmark: plan.benchmark,
            params: Default::default(),
            metrics: plan.benchmark.pt2pt_metrics().to_vec(),
            buffers: plan.placement.buffers_label(),
            repeat: 1,
            started,
            complete: false,
            error: None,
            options: plan.options(seed, endpoint.path_info()),
            notes: notes
                .into_iter()
                .take(pairs)
                .flatten()
                .chain(warnings.into_iter().flatten())
                .chain(placed.placement.reservation.warnings(world)?)
                .collect(),
            ranks,
            mpi: pair_context::mpi(endpoint),
            line_rate,
            rows: Vec::new(),
        };
        Ok((Self { plan, connected, iteration_ns: None }, run, paths))
    }

    /// Times and validates one size. Every rank gets the same row, but only rank 0's has the per-pair results.
    /// Collective.
    pub fn measure(&mut self, size: usize) -> Result<RowRecord> {
        let (plan, world, counts) =
            (self.plan, self.connected.world, self.plan.iteration_counts(size, self.iteration_ns));
        let (paths, mut pairs) = (self.connected.paths(plan, size)?, Vec::new());
        let (times, verification) = self.connected.measure(
            SizeSpec { plan, size, counts, has_validation_pass: true },
            |timing, verification| {
                Ok(world.reduce_broadcast(
                    (timing.map(|timing| pair_result(plan, size, timing, paths)), verification),
                    |all| {
                        let (timed, verifications): (Vec<_>, _) = all.into_iter().unzip();
                        pairs.extend(timed.into_iter().flatten());
                        (
                            pairs.iter().map(|pair: &PairRecord| pair.timing.mean_ns()).collect_vec(),
                            validator::sum(verifications),
                        )
                    },
                )?)
            },
        )?;
        self.iteration_ns = times.iter().copied().reduce(f64::max);
        let (value, unit) =
            (plan.benchmark.aggregate_value(size, plan.window, &times), plan.benchmark.pt2pt_metrics()[0].unit);
        Ok(RowRecord {
            size,
            value,
            unit,
            metrics: plan.benchmark.secondary_values(plan.window, &pairs),
            warmup: counts.0,
            pairs,
            verification,
        })
    }

    /// Deregisters and frees the buffers. Collective.
    pub fn finish(self) -> Result<()> {
        self.connected.finish()
    }
}

/// Converts one pair's iteration times into its result and percentiles, in the benchmark's unit.
fn pair_result(plan: &Plan, size: usize, timing: Timing, paths: [PathRecord; 2]) -> PairRecord {
    let to_value = |nanoseconds| plan.benchmark.pair_value(size, plan.window, nanoseconds);
    let percents = DEFAULT_PERCENTILES.iter().chain(&plan.percentiles);
    let percentiles = percents.map(|&percent| (format!("p{percent}"), timing.percentile(percent, to_value))).collect();
    PairRecord { ranks: [paths[0].from, paths[0].to], value: to_value(timing.mean_ns()), percentiles, timing, paths }
}
