//! The stress test of the user's MPI library through the collective and one-sided benchmarks.
//!
//! A cell is one benchmark with its buffers and settings. A [`BenchmarkTrial`] runs that benchmark's own loop for a few
//! calls, with every call checked, at a size and with options that are drawn from the seed.

mod minimize;
mod round;
mod schedule;
mod trial;

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use ferrybench_bindings::mpi::Datatype;
use ferrybench_bootstrap::Group;
use ferrybench_record::Note;
use ferrybench_record::stress::{CellOutcome, StressCell};
use ferrybench_transport::TransportSettings;

use self::round::Round;
use self::schedule::Schedule;
pub use self::trial::BenchmarkTrial;
use super::{OnStatus, StressRound, skipped_cell};
use crate::error::{Error, Result};
use crate::placement::PlacedRanks;
use crate::plan::{BufferLocation, PlacementSpec, Plan};
use crate::workload::{Sizes, WorkloadInfo};

/// The configuration of one cell that tests a benchmark. It must be the same on every rank.
#[derive(Clone)]
pub struct BenchmarkConfig {
    /// The benchmark whose calls are tested.
    pub workload: &'static WorkloadInfo,
    /// The settings of the `mpi` transport.
    pub settings: TransportSettings,
    /// The message sizes in bytes. Default: 0 to the benchmark's default maximum.
    pub sizes: Option<RangeInclusive<usize>>,
    /// The longest buffer of a collective, in bytes. Larger message sizes are left out.
    pub memory_limit: usize,
    /// A trial to run in place of the scheduled ones (`--replay`). It overrides `sizes`.
    pub replay: Option<BenchmarkTrial>,
}

/// Runs rounds of benchmarks on all ranks, which keep their CPUs and GPUs from one cell to the next.
pub struct BenchmarkStressRunner<'a> {
    placed: PlacedRanks<'a>,
    spec: &'a PlacementSpec,
    timeout: Duration,
}

impl BenchmarkConfig {
    /// Returns an error message if a message may have more elements than MPI can count.
    pub fn check(&self) -> std::result::Result<(), String> {
        let (size, datatype) = (*self.sizes().end(), self.replay.map_or(Datatype::Char, |trial| trial.datatype));
        match size > datatype.max_message_bytes() {
            true => Err(format!("MPI counts elements in an int, so {size} B is too large for {datatype}")),
            false => Ok(()),
        }
    }

    fn sizes(&self) -> RangeInclusive<usize> {
        let Sizes::UpTo(max) = self.workload.sizes else { return 0..=0 };
        self.replay.map(|trial| trial.size..=trial.size).or(self.sizes.clone()).unwrap_or(0..=max)
    }
}

impl<'a> BenchmarkStressRunner<'a> {
    /// Assigns each rank its GPU and binds it to its CPU. Collective.
    pub fn place(group: &'a Group, spec: &'a PlacementSpec, timeout: Duration) -> Result<Self> {
        Ok(Self { placed: PlacedRanks::new(group, spec)?, spec, timeout })
    }

    /// Runs one round in one cell and returns its result, which is complete on rank 0. Collective.
    ///
    /// `on_status` is called periodically with the result so far. A benchmark that cannot run on these ranks and
    /// buffers gives a skipped cell. After an error, this runner must not be used again.
    pub fn run_round(&self, config: &BenchmarkConfig, round: StressRound, on_status: OnStatus) -> Result<StressCell> {
        let (info, ranks, buffers) = (config.workload, self.placed.world.size(), self.spec.buffers);
        let skipped = |why: String| Ok(skipped_cell(&Error::unavailable(why)));
        if let Some(why) = info.why_unable_to_run(buffers, ranks) {
            return skipped(why);
        }
        let mut base = Plan::new(info.benchmark(), self.spec.clone(), config.settings.clone(), self.timeout);
        (base.min_size, base.max_size) = config.sizes().into_inner();
        base.collective.memory_limit = config.memory_limit;
        let (max_size, sizes_left_out) = match largest_size(&base, ranks) {
            Ok(limited) => limited,
            Err(error) => return skipped(error.to_string()),
        };
        let is_on_gpu = buffers == [BufferLocation::Device; 2];
        let schedule = Schedule { info, sizes: base.min_size..=max_size, ranks, is_on_gpu };
        if let Some(trial) = config.replay.filter(|&trial| schedule.adapt(trial) != Some(trial)) {
            return skipped(format!("the trial {trial} does not suit this benchmark, these buffers or {ranks} ranks"));
        }
        let notes = sizes_left_out.into_iter().collect();
        let round = Round {
            placed: &self.placed,
            base: &base,
            schedule: &schedule,
            replay: config.replay,
            parameters: round,
            cell: StressCell { outcome: CellOutcome::Pass, notes, ..StressCell::default() },
            on_status,
            last_report: Instant::now(),
            first_rejection: None,
        };
        round.run()
    }
}

/// Returns the largest size of `plan` that is within its memory limit, and a warning if that is not its maximum.
fn largest_size(plan: &Plan, ranks: usize) -> Result<(usize, Option<Note>)> {
    let only_maximum = Plan { min_size: plan.max_size, ..plan.clone() };
    if only_maximum.within_memory_limit(ranks).is_ok() {
        return Ok((plan.max_size, None));
    }
    // The limit applies to the sizes that double from the minimum, so continue them to one that is not below the maximum.
    let (limited, note) = Plan { max_size: 2 * plan.max_size, ..plan.clone() }.within_memory_limit(ranks)?;
    Ok((limited.max_size, note))
}
