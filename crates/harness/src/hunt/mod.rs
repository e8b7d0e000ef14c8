//! The stress test behind `ferry verify`: seeded trials that exercise the known causes of data corruption.
//!
//! A cell is one combination of transport, buffers and settings. A [`Trial`] is one checked exchange between two
//! ranks. [`StressRunner`] runs a round of trials in one cell, and minimizes each failure to a small reproducer.

mod chase;
mod condition;
mod courier;
mod field;
mod narrow;
mod room;
mod schedule;
mod trial;

use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::time::Instant;

use ferrybench_ranks::Group;
use ferrybench_results::hunt::{Band, Cell, Finding, Outcome};
use ferrybench_results::printed;
use ferrybench_transport::{Buffers, Endpoint, Settings};
use itertools::Itertools;

use self::chase::Chase;
use self::courier::Courier;
use self::field::Field;
use self::room::Room;
use self::schedule::Schedule;
pub use self::trial::{Streams, Trial};
use crate::error::{Error, Result};
use crate::notes;
use crate::placement::{Placement, require_host_memory};
use crate::plan::{Location, Plan, Site};
use crate::station::{self, Description, Station};

/// The upper bound, in bytes, of the default size range, however high the protocol thresholds are set.
const LONGEST: usize = 256 << 20;

/// The configuration of one cell of a stress test. It must be the same on both ranks.
#[derive(Clone, Debug)]
pub struct Quarry {
    /// The transport under test, and its settings.
    pub settings: Settings,
    /// The message sizes in bytes. Default: 0 to twice the highest protocol threshold, and at most 256 MiB.
    pub sizes: Option<RangeInclusive<usize>>,
    /// The number of messages in a full window.
    pub window: usize,
    /// The only kind of CUDA stream on which test kernels write sources. Default: both kinds are tested.
    pub streams: Option<Streams>,
    /// A trial to run in place of the scheduled ones (`--replay`). It overrides `sizes` and `window`.
    pub replay: Option<Trial>,
    /// If true, each failure is minimized and the round continues. If false, the first failure ends the round.
    pub narrows: bool,
}

/// Selects the trials that one call of [`StressRunner::run_round`] runs.
#[derive(Clone, Copy)]
pub enum Round<'a> {
    /// Covers every boundary size and every scenario, with no time limit.
    First,
    /// Runs random trials until the given deadline has passed on rank 0.
    Until(Instant),
    /// Runs trials that have already failed, such as those of another cell, each for the given number of times.
    Again(&'a [(Trial, u32)]),
}

/// Runs stress test rounds on two ranks, which keep their CPUs and GPUs from one cell to the next.
pub struct Hunter<'a> {
    group: &'a Group,
    site: &'a Site,
    placement: Placement,
    on_progress: fn(),
}

impl Quarry {
    /// Returns an error message if not even one message of the replayed trial fits in the buffers of its layout.
    pub fn check(&self) -> std::result::Result<(), String> {
        let unfit = self.replay.filter(|trial| self.room().window(trial) == 0);
        unfit.map_or(Ok(()), |trial| Err(format!("a message of {} B does not fit in {}", trial.size, trial.layout)))
    }

    /// Returns the reason why this cell's result will not describe the machine, such as an injected fault. Emulated
    /// devices are not covered, because they are only detected after connecting.
    pub fn disclaimer(&self) -> Option<String> {
        notes::disclaimer(&self.settings, Vec::new())
    }

    fn sizes(&self) -> RangeInclusive<usize> {
        let usual = || 0..=(2 * self.settings.highest_limit()).min(LONGEST);
        self.replay.map(|trial| trial.size..=trial.size).or(self.sizes.clone()).unwrap_or_else(usual)
    }

    fn window(&self) -> usize {
        self.replay.map_or(self.window, |trial| trial.window)
    }

    /// Sizes the buffers. A replayed trial also gets space for the longer messages that classify its corruption.
    fn room(&self) -> Room {
        let to_name_it = self.replay.map_or(0, |_| chase::TELLING_SIZES[0]);
        Room::new(to_name_it.max(*self.sizes().end()), self.window())
    }
}

impl<'a> Hunter<'a> {
    /// Assigns each rank its GPU and binds it to its CPU for the rest of the process. Collective.
    ///
    /// Later rounds call `on_progress` whenever data has moved.
    pub fn place(group: &'a Group, site: &'a Site, on_progress: fn()) -> Result<Self> {
        let placement = Placement::settle(group, site)?;
        placement.enforce(group, site)?;
        Ok(Self { group, site, placement, on_progress })
    }

    /// Runs one round in one cell and returns its result. Collective.
    ///
    /// `on_status` is called periodically with the result so far. A configuration that the transport does not support
    /// gives a skipped cell. After an error, this runner must not be used again.
    pub fn hunt(&self, quarry: &Quarry, seed: u32, round: Round, tell: &mut dyn FnMut(&Cell)) -> Result<Cell> {
        if quarry.replay.is_some_and(|trial| trial.needs_gpu()) && !self.site.buffers.contains(&Location::Device) {
            return Ok(skipped("the trial needs a device buffer".into()));
        }
        let mut cell = self.connect_and_chase(quarry, seed, round, tell)?;
        let standing = cell.clone();
        for finding in cell.findings.iter_mut().filter(|finding| finding.repeats > 0) {
            finding.trial = self.trial_to_replay(quarry, seed, finding, &mut |_| tell(&standing))?;
        }
        Ok(cell)
    }

    /// Returns the simplest trial of a finding that also fails on a new connection, if any does. Collective.
    ///
    /// A failure can depend on the messages that preceded it, which a user's `--replay` does not send.
    fn trial_to_replay(
        &self,
        quarry: &Quarry,
        seed: u32,
        finding: &Finding,
        tell: &mut dyn FnMut(&Cell),
    ) -> Result<Option<String>> {
        for text in finding.trials().filter(|_| finding.failed_repeats > 0) {
            let trial = text.parse().expect("a trial reads back");
            let alone = Quarry { replay: Some(trial), narrows: false, ..quarry.clone() };
            let runs = [(trial, finding.repeats.max(chase::REPLAYS))];
            if self.connect_and_chase(&alone, seed, Round::Again(&runs), tell)?.outcome == Outcome::Fail {
                return Ok(Some(text.clone()));
            }
        }
        Ok(None)
    }

    /// Opens a new connection, runs a round over it and closes it. Collective.
    fn connect_and_chase(&self, quarry: &Quarry, seed: u32, round: Round, tell: &mut dyn FnMut(&Cell)) -> Result<Cell> {
        let (group, rank, room, range) = (self.group, self.group.rank(), quarry.room(), quarry.sizes());
        require_host_memory(group, self.site, room.per_rank(), &quarry.settings)?;
        let buffers = Buffers { memory: self.site.memory(group), bytes: room.per_rank() };
        let (station, endpoint, Description { ranks, stand_ins }) =
            match Station::connect(group, &self.placement, buffers, &quarry.settings, (*range.start(), 1)) {
                Err(error) if error.is_refusal() => return Ok(skipped(error.to_string())),
                connected => connected?,
            };

        let sizes = schedule::ladder(&range, group.gather(endpoint.limits(1 - rank)?)?.concat());
        let on_device = self.site.buffers.iter().positions(|&place| place == Location::Device).collect();
        let schedule = Schedule { sizes, room, window: quarry.window(), on_device, streams: quarry.streams };
        let library = station::mpi(&endpoint).into_iter().flat_map(|mpi| printed::mpi_lines(&mpi));
        let notes = endpoint.account().choices().chain(library).chain(notes::one_machine(group)).collect();
        let not_a_result = notes::disclaimer(&quarry.settings, stand_ins);
        let cell = Cell { not_a_result, ranks, bands: bands(&endpoint, group, &schedule)?, notes, ..Cell::default() };

        let pattern = u64::from(seed) << 1 | u64::from(matches!(round, Round::First));
        // Freeing buffers waits for the GPU, which may have hung. After an error they are leaked to the process's exit.
        let mut field =
            ManuallyDrop::new(Field::new(Courier::new(station, endpoint, pattern, self.on_progress)?, room)?);
        let cell = Chase::new(&mut field, &schedule, quarry, cell, tell).run(seed, round)?;
        tell(&cell);
        ManuallyDrop::into_inner(field).close().map_err(|error: Error| error.at("while freeing the buffers".into()))?;
        // A rank must not release shared resources while its peer may still be using them.
        group.barrier()?;
        Ok(cell)
    }
}

fn skipped(reason: String) -> Cell {
    Cell { outcome: Outcome::Skipped, reason: Some(reason), ..Cell::default() }
}

/// Returns the size ranges that each transport path serves, for single messages and full windows in both directions.
fn bands(endpoint: &Endpoint, pair: &Group, schedule: &Schedule) -> Result<Vec<Band>> {
    let mut bands: Vec<Band> = Vec::new();
    for (from, batch) in (0..Plan::RANKS).cartesian_product([1, schedule.window]) {
        let path = |&size: &usize| Ok::<_, Error>((size, station::path(endpoint, pair, from, size, batch)?));
        let paths: Vec<_> = schedule.sizes.iter().map(path).try_collect()?;
        for alike in paths.chunk_by(|first, second| first.1 == second.1) {
            let band = Band { min_size: alike[0].0, max_size: alike[alike.len() - 1].0, path: alike[0].1.clone() };
            bands.extend((!bands.contains(&band)).then_some(band));
        }
    }
    Ok(bands)
}
