//! Runs the rounds of `ferry matrix`. Rank 0 assigns the pairs of each round, and each pair measures independently.
//!
//! Each pair has its own control connection, so the failure of one pair does not affect the others.

use std::time::Duration;

use ferrybench_memory::mpi::World;
use ferrybench_ranks::Group;
use ferrybench_results::matrix::{Cell, Figures, Matrix, Verdict};
use ferrybench_results::printed::UNPROVEN;
use ferrybench_results::record::{Adapter, Mismatch, Rank};
use ferrybench_results::{Benchmark, Timing};
use ferrybench_transport::Direction;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::heartbeat::{Heartbeat, Step, time_to_connect};
use super::{Shared, lock};
use crate::duet::{Duet, Piece};
use crate::error::{Error, Result};
use crate::layout::Room;
use crate::placement::{Placement, require_host_memory, shared_gpu};
use crate::plan::Plan;
use crate::{notes, station};

/// The approximate time for which each result is measured.
const BUDGET: Duration = Duration::from_millis(20);
/// The most timed iterations for one result.
const MOST_ITERATIONS: u64 = 1000;
/// The time beyond the timeout that ranks are allowed for connecting, and rank 0 for judging and saving the cells.
const LEAST_WORK: Duration = Duration::from_secs(15);
/// The time per byte on the slowest link that the other ranks still wait for. This corresponds to 1 Mbit/s.
const SLOWEST_BYTE: Duration = Duration::from_micros(8);

/// One rank's state while it measures a matrix of all pairs.
pub struct Survey<'a> {
    group: &'a Group,
    heartbeat: Heartbeat<'a>,
    placement: Placement,
    /// The plans for latency, for bandwidth from the pair's rank 0, and for bandwidth in the reverse direction.
    plans: [Plan; 3],
    has_broken: std::cell::Cell<bool>,
    /// Whether any ranks share a core. It is set only on rank 0.
    pub is_crowded: bool,
}

/// The instruction that rank 0 sends to each rank at the start of a round.
#[derive(Clone, Copy, Serialize, Deserialize)]
enum Order {
    Measure { peer: usize, seed: u32 },
    Wait,
    Stop,
}

/// The outcome that each rank sends to rank 0 at the end of a round.
#[derive(Default, Serialize, Deserialize)]
struct Reading {
    figures: Option<Figures>,
    mismatch: Option<Mismatch>,
    failure: Option<String>,
    /// Whether the failure was a run-time error, as opposed to a transport that does not support the pair.
    has_broken: bool,
    adapter: Option<Adapter>,
    notes: Vec<String>,
    stand_ins: Vec<String>,
}

impl<'a> Survey<'a> {
    /// Places the ranks. On rank 0, it also returns the matrix record, still without cells. Collective.
    ///
    /// `plan` is a bandwidth plan. Bandwidth is measured at its largest size, and latency at its smallest.
    pub fn place(group: &'a Group, plan: &Plan) -> Result<(Self, Option<Matrix>)> {
        let latency = Plan { benchmark: Benchmark::Latency, window: 1, max_size: plan.min_size, ..plan.clone() };
        let bw = Plan { min_size: plan.max_size, ..plan.clone() };
        let plans = [latency, bw.clone(), Plan { leader: 1, ..bw }];
        let heartbeat = Heartbeat::start(group, plan.timeout)?;
        let placement = Placement::settle(group, &plan.site)?;
        require_host_memory(group, &plan.site, Room::of(&plans).per_rank(), &plan.settings)?;
        let ranks = group.collect(placement.rank.clone())?;

        let other_runs = placement.reservation.warnings(group)?;
        let crowding = notes::crowding(group, &ranks);
        let is_crowded = crowding.is_some();
        let matrix = (group.rank() == 0).then(|| Matrix {
            version: env!("CARGO_PKG_VERSION").into(),
            started: format!("{:.0}", jiff::Timestamp::now()),
            buffers: plan.site.pair(),
            transport: plan.settings.transport.clone(),
            latency_size: plan.min_size,
            bw_size: plan.max_size,
            window: plan.window,
            notes: plan
                .settings
                .profile_in_effect()
                .iter()
                .map(|profile| format!("the profile is {profile}"))
                .collect(),
            warnings: crowding.into_iter().chain(other_runs).collect(),
            mpi: World::get().map(|world| station::library(&world.about)),
            ranks,
            ..Matrix::default()
        });
        Ok((Self { group, heartbeat, placement, plans, has_broken: false.into(), is_crowded }, matrix))
    }

    /// Runs one round on rank 0, and returns a cell for each pair. Notes and NIC details go directly into `matrix`.
    pub fn lead(&self, pairs: &[[usize; 2]], matrix: &Shared) -> Result<Vec<Cell>> {
        let mut orders = vec![Order::Wait; self.group.size()];
        for &[first, second] in pairs {
            let seed = fastrand::u32(..);
            (orders[first], orders[second]) =
                (Order::Measure { peer: second, seed }, Order::Measure { peer: first, seed });
        }
        let partner = |order: &Order| if let Order::Measure { peer, .. } = *order { Some(peer) } else { None };
        let partners = orders.iter().map(partner).collect_vec();
        let mut readings = self.round(self.group.scatter(orders)?, &partners)?;
        self.has_broken.set(self.has_broken.get() || readings.iter().any(|reading| reading.has_broken));

        let matrix = &mut *lock(matrix);
        for (rank, reading) in matrix.ranks.iter_mut().zip(&mut readings) {
            rank.adapter = rank.adapter.take().or(reading.adapter.take());
        }
        let notes = readings.iter().flat_map(|reading| &reading.notes);
        matrix.notes = matrix.notes.iter().chain(notes).unique().take(20).cloned().collect();
        let stand_ins = readings.iter().flat_map(|reading| reading.stand_ins.clone()).collect();
        matrix.not_a_result = matrix.not_a_result.take().or(notes::disclaimer(&self.plans[0].settings, stand_ins));
        Ok(pairs.iter().map(|&ranks| cell(ranks, ranks.map(|rank| &readings[rank]))).collect())
    }

    /// Returns whether any pair has failed with a run-time error, as opposed to being unsupported by the transport.
    pub fn has_broken(&self) -> bool {
        self.has_broken.get()
    }

    /// Ends the other ranks' [`run_worker`](Self::run_worker), and returns the warnings about other runs on their
    /// nodes.
    pub fn dismiss(&self) -> Result<Vec<String>> {
        self.group.scatter(vec![Order::Stop; self.group.size()])?;
        self.placement.reservation.warnings(self.group)
    }

    /// Runs the rounds that rank 0 requests, until it stops the workers. Every rank except rank 0 calls this.
    pub fn follow(&self) -> Result<()> {
        let between_rounds = Step { work: LEAST_WORK, ..Step::default() };
        loop {
            match self.heartbeat.wait(&between_rounds, || self.group.scatter(Vec::new()))? {
                Order::Stop => return self.placement.reservation.warnings(self.group).map(drop),
                order => self.round(order, &[])?,
            };
        }
    }

    /// Runs one round, and returns all ranks' results on rank 0, which alone passes `partners`. Collective.
    ///
    /// A pair's failure is part of its result. This fails only if the job as a whole cannot continue.
    fn round(&self, order: Order, partners: &[Option<usize>]) -> Result<Vec<Reading>> {
        let (room, is_mpi) = (Room::of(&self.plans).per_rank(), self.plans[0].settings.is_mpi());
        let work =
            LEAST_WORK + SLOWEST_BYTE.mul_f64(4.0 * (room + self.plans[1].window * self.plans[1].max_size) as f64);
        let [measuring, connecting] = [false, true].map(|connects| Step { partners, connects, work });
        let mut reading = Reading::default();

        // Pairing is a separate step, because rank 0 relays the other ranks' setup messages and cannot while it
        // measures.
        let paired = self.heartbeat.in_step(&connecting, || {
            let Order::Measure { peer, seed } = order else { return Ok(None) };
            self.group.set_slack(time_to_connect(self.group, [self.group.rank(), peer]));
            let pair = self.group.pair_with(peer);
            self.group.set_slack(Duration::ZERO);
            Ok(reading.unless_failed(pair.map(|pair| (pair, seed)).map_err(Error::from), None))
        })?;
        let pair = paired.as_ref().map(|(pair, _)| pair);
        let mut duet = self.heartbeat.in_step(&connecting, || {
            let connected = paired.as_ref().map(|(pair, seed)| self.connect(pair, *seed, &mut reading));
            Ok(connected.and_then(|connected| reading.unless_failed(connected, pair)))
        })?;
        // Each plan is a separate step, so that no pair measures latency while another measures bandwidth.
        for plan in &self.plans {
            duet = self.heartbeat.in_step(&measuring, || {
                let Some(mut playing) = duet.take().filter(|_| reading.mismatch.is_none()) else { return Ok(None) };
                match measure(&mut playing, plan, &mut reading) {
                    // An MPI error ends the job, because the peer may be inside an MPI call that will never return.
                    Err(error) if is_mpi => Err(error),
                    measured => Ok(reading.unless_failed(measured.map(|()| playing), pair)),
                }
            })?;
        }
        self.heartbeat.in_step(&measuring, || Ok(reading.unless_failed(duet.map_or(Ok(()), Duet::finish), pair)))?;
        Ok(self.group.collect(reading)?)
    }

    /// Connects a pair, and stores its paths, class, NIC and notes in the round's result.
    fn connect<'p>(&self, pair: &'p Group, seed: u32, reading: &mut Reading) -> Result<Duet<'p>> {
        let (duet, description) = Duet::connect(pair, &self.placement, &self.plans, seed)?;
        let path = |plan: &Plan| Ok::<_, Error>(duet.paths(plan, plan.max_size)?[0].clone());
        let paths = [path(&self.plans[0])?, path(&self.plans[1])?];
        let is_local = duet.endpoint().route(1 - pair.rank(), Direction::Send, self.plans[1].max_size, 1)?.local;
        let unproven = paths.iter().filter(|path| !path.proven).map(|path| format!("{} [{UNPROVEN}]", path.transport));
        let one_gpu = shared_gpu(&description.ranks)
            .filter(|_| is_local)
            .map(|_| "a pair on one GPU measures its memory and not a link".into());
        reading.notes = duet.endpoint().account().notes.iter().cloned().chain(unproven).chain(one_gpu).collect();
        let kind = self.kind(pair, &description.ranks, &paths[1].transport).into();
        let paths = paths.map(|path| path.transport.into());
        reading.figures = Some(Figures { kind, paths, latency_us: 0.0, bw_mb_s: [0.0; 2] });
        (reading.adapter, reading.stand_ins) = (description.ranks[pair.rank()].adapter.clone(), description.stand_ins);
        Ok(duet)
    }

    /// Describes what makes this pair faster or slower than others by design. Only pairs of one class are compared.
    ///
    /// Between nodes the transport is not part of the class, because the matrix must flag a pair that fell back to TCP.
    fn kind(&self, pair: &Group, ranks: &[Rank], path: &str) -> String {
        let (nodes, [first, second]) = ([pair.node(0), pair.node(1)], [&ranks[0], &ranks[1]]);
        let is_one_node = nodes[0].is_same(nodes[1]);
        let place = match (is_one_node, first.cpu.socket == second.cpu.socket) {
            (false, _) => "between nodes".into(),
            (true, true) => format!("within a socket, over {path}"),
            (true, false) => format!("between sockets, over {path}"),
        };
        let own = self.placement.gpu.as_ref().zip(ranks[1 - pair.rank()].gpu.as_ref());
        let link = own.and_then(|(own, other)| own.info().link_rank(&other.uuid)).filter(|_| is_one_node);
        let gpus =
            ranks.iter().filter_map(|rank| Some(rank.gpu.as_ref()?.name.as_str())).sorted().dedup().join(" and ");
        let is_one_core = nodes[0].shares_kernel(nodes[1]) && first.cpu.core == second.cpu.core;
        let details = [
            shared_gpu(ranks).map(|_| "on one GPU".into()),
            link.map(|rank| format!("link class {rank}")),
            Some(gpus).filter(|gpus| !gpus.is_empty()),
            is_one_core.then(|| "on one core".into()),
        ];
        [place].into_iter().chain(details.into_iter().flatten()).join(", ")
    }
}

impl Reading {
    /// Returns the value of `outcome`. On an error, it records the failure, notifies the peer and returns `None`.
    fn unless_failed<T>(&mut self, outcome: Result<T>, pair: Option<&Group>) -> Option<T> {
        let keep = |error: &Error| {
            pair.iter().for_each(|pair| error.announce(pair));
            (self.failure, self.has_broken) = (Some(error.to_string()), pair.is_none() || !error.is_unavailable());
        };
        outcome.inspect_err(keep).ok()
    }
}

/// Measures one plan, and stores the same result on both ranks. A first timed iteration determines how many more fit in
/// the time budget. Collective over the pair.
fn measure(duet: &mut Duet, plan: &Plan, reading: &mut Reading) -> Result<()> {
    let (pair, size) = (duet.pair, plan.max_size);
    let mut play = |counts, has_pass| {
        duet.play(Piece { plan, size, counts, has_pass }, |timing, tally| {
            let median = timing.map(|timing: Timing| timing.percentile(50.0, |time| time));
            let both = pair.gather((median, tally.mismatches))?;
            reading.mismatch = reading.mismatch.take().or(both.iter().find_map(|(_, found)| found.first().cloned()));
            Ok(both[plan.leader].0.expect("the leading rank timed at least one iteration"))
        })
    };
    let probe = play((1, 1), plan.leader == 0)?;
    let iterations = ((BUDGET.as_nanos() as f64 / probe) as u64).min(MOST_ITERATIONS);
    let nanoseconds = if iterations > 0 { play((iterations / 10, iterations.max(3)), false)? } else { probe };
    let (figure, figures) = (plan.benchmark.figure(size, plan.window, nanoseconds), reading.figures.as_mut());
    match figures.expect("a connected pair has figures") {
        figures if plan.benchmark == Benchmark::Latency => figures.latency_us = figure,
        figures => figures.bw_mb_s[plan.leader] = figure,
    }
    Ok(())
}

/// Builds a pair's cell from the results of both ranks. Wrong data takes precedence over a failure.
fn cell(ranks: [usize; 2], readings: [&Reading; 2]) -> Cell {
    let wrong = readings.iter().find_map(|reading| Some((Verdict::WrongData, reading.mismatch.as_ref()?.to_string())));
    let trouble =
        wrong.or_else(|| readings.iter().find_map(|reading| Some((Verdict::Failed, reading.failure.clone()?))));
    let figures = readings[0].figures.clone().filter(|_| trouble.is_none());
    let (verdict, reason) = trouble.map_or((Verdict::Unjudged, None), |(verdict, why)| (verdict, Some(why.into())));
    Cell { ranks, verdict, measurements: 1, figures, reason }
}
