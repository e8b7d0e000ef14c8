//! Runs a size sweep on one rank: places and connects the ranks, starts the record, and measures one size at a time.

use std::slice;

use ferrybench_ranks::Group;
use ferrybench_results::Timing;
use ferrybench_results::printed::Paths;
use ferrybench_results::record::{Pair, Path, Row, Run};
use ferrybench_transport::Direction;
use itertools::Itertools;

use crate::affinity::Reservation;
use crate::duet::{Duet, Piece};
use crate::error::{Error, Result};
use crate::layout::Room;
use crate::notes;
use crate::placement::{Placement, require_host_memory};
use crate::plan::{Plan, Site};
use crate::station::{self, Description};
use crate::{ceiling, checker};

/// The percentiles that every record holds, in addition to those that the user requests.
const USUAL_PERCENTS: [f64; 5] = [0.0, 50.0, 90.0, 99.0, 100.0];

/// Ranks that have been given their GPUs, CPUs and peers. As in OSU, rank `r` of the lower half is paired with rank `r
/// + size / 2`.
pub struct Venue<'a> {
    everybody: &'a Group,
    /// The group of this rank's pair. `None` if there are only two ranks, so that `world` is the pair.
    pair: Option<Group>,
    pub(crate) placement: Placement,
}

/// Measures the sizes of one plan on connected pairs of ranks.
pub struct Bench<'a> {
    plan: &'a Plan,
    duet: Duet<'a>,
    /// The slowest pair's mean iteration time at the previous size, in nanoseconds. It is the same on every rank.
    pace: Option<f64>,
}

impl<'a> Venue<'a> {
    /// Gives each rank its GPU, its CPU and its peer, and checks the placement requirements. Collective.
    pub fn new(everybody: &'a Group, site: &Site) -> Result<Self> {
        let open = || {
            let (placement, size) = (Placement::settle(everybody, site)?, everybody.size());
            let pair = (size > Plan::RANKS).then(|| everybody.pair_with((everybody.rank() + size / 2) % size));
            let venue = Self { everybody, pair: pair.transpose()?, placement };
            everybody.barrier()?;
            venue.placement.enforce(venue.pair(), site)?;
            Ok(venue)
        };
        open().map_err(in_set_up)
    }

    /// Notifies the other ranks that this rank is aborting with `error`.
    pub fn announce(&self, error: &Error) {
        [self.everybody].into_iter().chain(&self.pair).for_each(|group| error.announce(group));
    }

    /// Releases the claims on CPUs and GPUs, so that other runs can use them. Dropping the value also does this.
    pub fn release(&mut self) {
        self.placement.reservation = Reservation::default();
    }

    /// Returns, on rank 0, warnings about other runs that have affected the ranks since they were placed. Collective.
    pub fn other_runs(&self) -> Result<Vec<String>> {
        self.placement.reservation.warnings(self.everybody).map_err(|error| error.at("between two sizes".into()))
    }

    pub(crate) fn pair(&self) -> &Group {
        self.pair.as_ref().unwrap_or(self.everybody)
    }
}

/// Adds "while setting up" to an error, unless the error only says that something is unavailable.
fn in_set_up(error: Error) -> Error {
    if error.is_unavailable() { error } else { error.at("while setting up".into()) }
}

impl<'a> Bench<'a> {
    /// Connects the pairs and allocates their buffers. Anything unsupported is rejected here. Collective.
    ///
    /// Also returns the run's record, still without rows, and the paths of each pair. Only rank 0's record and paths
    /// describe all ranks.
    pub fn set_up(venue: &'a Venue, plan: &'a Plan) -> Result<(Self, Run, Vec<Paths>)> {
        Self::connect(venue, plan).map_err(in_set_up)
    }

    fn connect(venue: &'a Venue, plan: &'a Plan) -> Result<(Self, Run, Vec<Paths>)> {
        let started = format!("{:.0}", jiff::Timestamp::now());
        let (everybody, pair, plans) = (venue.everybody, venue.pair(), slice::from_ref(plan));
        require_host_memory(everybody, &plan.site, Room::of(plans).per_rank(), &plan.settings)?;
        let seed = everybody.broadcast(fastrand::u32(..))?;
        let (mut duet, Description { mut ranks, stand_ins }) = Duet::connect(pair, &venue.placement, plans, seed)?;
        if plan.benchmark.has_pairs() {
            duet.join(everybody, plan)?;
        }

        let (endpoint, pairs) = (duet.endpoint(), everybody.size() / 2);
        let local = endpoint.route(1 - pair.rank(), Direction::Send, plan.min_size, plan.window)?.local;
        let notes = endpoint.account().notes.iter().cloned().chain(notes::one_machine(pair));
        let notes = notes.chain(notes::notes(plan, &ranks, local, pairs)).collect_vec();
        let paths: Paths = plan.sizes().map(|size| Ok::<_, Error>((size, duet.paths(plan, size)?))).try_collect()?;
        // No line rate applies to several pairs, which each have their own link, or to managed memory, whose pages need
        // not move with the message.
        let longest = paths.last().filter(|_| pairs == 1 && !plan.site.is_managed());
        let gpu = venue.placement.gpu.as_ref();
        let ceiling = longest.map(|(_, [path, _])| ceiling::of(pair, gpu, &ranks, endpoint.account(), path));
        let ceiling = ceiling.transpose()?.flatten();
        let all = everybody.collect((ranks.swap_remove(pair.rank()), notes, stand_ins, paths))?;
        let (ranks, notes, stand_ins, mut paths): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = all.into_iter().multiunzip();
        paths.truncate(pairs);
        let warnings = [
            notes::crowding(everybody, &ranks),
            notes::time_slicing(&ranks),
            notes::pairs_within_nodes(everybody, &ranks),
        ];

        let run = Run {
            version: env!("CARGO_PKG_VERSION").into(),
            benchmark: plan.benchmark,
            buffers: plan.site.pair(),
            repeat: 1,
            started,
            complete: false,
            error: None,
            not_a_result: notes::disclaimer(&plan.settings, stand_ins.concat()),
            options: plan.options(seed, endpoint.account()),
            notes: notes.into_iter().take(pairs).flatten().unique().collect(),
            warnings: warnings.into_iter().flatten().chain(venue.placement.reservation.warnings(everybody)?).collect(),
            ranks,
            mpi: station::mpi(endpoint),
            ceiling,
            rows: Vec::new(),
        };
        Ok((Self { plan, duet, pace: None }, run, paths))
    }

    /// Times and validates one size. Every rank gets the same row, but only rank 0's has the per-pair results.
    /// Collective.
    pub fn measure(&mut self, size: usize) -> Result<Row> {
        let (plan, everybody, counts) = (self.plan, self.duet.everybody, self.plan.counts(size, self.pace));
        let (paths, mut pairs) = (self.duet.paths(plan, size)?, Vec::new());
        let (times, verification) = self.duet.play(Piece { plan, size, counts, has_pass: true }, |timing, tally| {
            Ok(everybody.decide((timing.map(|timing| describe(plan, size, timing, paths)), tally), |all| {
                let (timed, tallies): (Vec<_>, _) = all.into_iter().unzip();
                pairs.extend(timed.into_iter().flatten());
                (pairs.iter().map(|pair: &Pair| pair.timing.mean_ns()).collect_vec(), checker::sum(tallies))
            })?)
        })?;
        self.pace = times.iter().copied().reduce(f64::max);
        let (value, unit) = (plan.benchmark.total(size, plan.window, &times), plan.benchmark.unit().into());
        Ok(Row { size, value, unit, warmup: counts.0, pairs, verification })
    }

    /// Deregisters and frees the buffers. Collective.
    pub fn finish(self) -> Result<()> {
        self.duet.finish()
    }
}

/// Converts one pair's iteration times into its result and percentiles, in the benchmark's unit.
fn describe(plan: &Plan, size: usize, timing: Timing, paths: [Path; 2]) -> Pair {
    let figure = |nanoseconds| plan.benchmark.figure(size, plan.window, nanoseconds);
    let percents = USUAL_PERCENTS.iter().chain(&plan.percentiles);
    let percentiles = percents.map(|&percent| (format!("p{percent}"), timing.percentile(percent, figure))).collect();
    Pair { ranks: [paths[0].from, paths[0].to], value: figure(timing.mean_ns()), percentiles, timing, paths }
}
