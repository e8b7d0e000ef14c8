//! Schedules a stress test: decides which cells run in which processes and for how long, and records those that abort.
//!
//! Every cell first gets one round of all scenarios. The cells that pass then share the remaining time. Finally they
//! run the trials that failed in other cells, so that a setting is not blamed for a failure that the other cells missed
//! by chance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrybench_ranks::Group;
use ferrybench_results::hunt::{Cell, Hunt, Outcome};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::errand::{Errand, News, Task};
use super::grid::Grid;
use super::outlet::Outlet;
use super::progress::Progress;
use super::{replay, worker};
use crate::errands::{Launch, Stop};
use crate::failure::{Exit, Failure};
use crate::rites::LastRites;
use crate::starter::Starter;
use crate::{interruption, mpi};

/// The most cells in one worker request. A request must fit in one command-line argument.
const BATCH: usize = 32;
/// The most failed trials of other cells in one worker request.
const SUSPECTS: usize = 64;
/// The cells get no further round if each would have less time than this.
const WORTHWHILE: Duration = Duration::from_millis(50);

/// The next batch of cells, which rank 0 broadcasts. The cells are indices into the grid, which every rank has.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) cells: Vec<usize>,
    pub(super) seed: u32,
    pub(super) task: Task,
}

/// The state of a stress test on rank 0.
pub(super) struct Rounds<'a> {
    pub(super) hunt: &'a mut Hunt,
    pub(super) grid: &'a Grid,
    pub(super) starter: Starter<'a, Order>,
    pub(super) errand: &'a dyn Fn(&Order) -> Errand,
    pub(super) outlet: &'a Arc<Outlet>,
    /// Whether each cell needs its own processes.
    pub(super) apart: bool,
    pub(super) timeout: Duration,
    pub(super) progress: Progress,
}

/// How far one pair of processes has got with its batch of cells.
struct Reach {
    /// The results of the batch's cells before this round.
    before: Vec<Cell>,
    /// Whether the ranks have been placed.
    placed: bool,
    /// The number of cells that have finished.
    done: usize,
    stop: Option<Stop>,
}

impl Rounds<'_> {
    /// Runs all rounds, or only the first if there is no `deadline`. Fails if the test cannot continue, and leaves the
    /// remaining cells unchanged.
    pub(super) fn run(mut self, deadline: Option<Instant>) -> Result<(), Failure> {
        self.round(Outcome::Skipped, |_, _| Some(Task::First))?;
        let Some(deadline) = deadline else { return Ok(()) };
        self.round(Outcome::Pass, |batch, waiting| {
            let share = deadline.saturating_duration_since(Instant::now()) / waiting as u32;
            (share >= WORTHWHILE).then(|| Task::Sequel(share * batch as u32))
        })?;
        let suspects = self.suspects();
        self.round(Outcome::Pass, |_, _| (!suspects.is_empty()).then(|| Task::Again(suspects.clone())))
    }

    /// Returns the trials that failed again when repeated, each with its number of repeats. One finding of each kind
    /// comes first, so that no kind is lost when the list is truncated.
    fn suspects(&self) -> Vec<(String, u32)> {
        let findings = self.hunt.cells.iter().flat_map(|cell| &cell.findings).filter(|found| found.failed_repeats > 0);
        let unlike = findings.clone().unique_by(|found| (&found.mismatch.kind, &found.conditions));
        let trials =
            unlike.chain(findings).flat_map(|found| found.trials().map(|trial| (trial.clone(), found.repeats)));
        trials.unique().take(SUSPECTS).collect()
    }

    /// Runs one round in every cell whose outcome is `selected`. `kind` receives the batch size and the number of
    /// waiting cells, and returns the kind of round, or `None` to stop.
    fn round(&mut self, so: Outcome, task: impl Fn(usize, usize) -> Option<Task>) -> Result<(), Failure> {
        let lives = self.grid.cells.iter().map(|cell| cell.for_life()).collect_vec();
        let mut waiting = self.hunt.cells.iter().positions(|cell| cell.outcome == so).collect_vec();
        while let Some(&first) = waiting.first() {
            let alike = waiting.iter().copied().filter(|&cell| lives[cell] == lives[first]).collect_vec();
            let batch = &alike[..alike.len().min(if self.apart { 1 } else { BATCH })];
            let Some(task) = task(batch.len(), waiting.len()) else { break };
            let order = Order { cells: batch.into(), seed: self.hunt.seed, task };
            let Reach { placed, done, stop, .. } =
                match self.starter.group.filter(|_| self.grid.cells[first].mpi().is_some()) {
                    Some(group) => self.stay(group, order, batch)?,
                    None => self.follow(order, batch)?,
                };

            // If the machine cannot place these ranks, it cannot place those of any cell with the same process key.
            let stricken = match &stop {
                None => &[],
                Some(stop) if !placed && stop.unavailable => &alike[..],
                Some(_) if !placed => batch,
                Some(_) => &batch[done.min(batch.len() - 1)..][..1],
            };
            for (&number, stop) in stricken.iter().cartesian_product(&stop) {
                let outcome =
                    if stop.unavailable && so == Outcome::Skipped { Outcome::Skipped } else { Outcome::Broke };
                strike(&mut self.hunt.cells[number], outcome, stop.reason.clone());
                self.progress.end(self.hunt, number);
            }
            waiting.retain(|cell| !batch[..done].contains(cell) && !stricken.contains(cell));
        }
        Ok(())
    }

    /// Runs a batch in worker processes, and records their events.
    fn follow(&mut self, order: Order, batch: &[usize]) -> Result<Reach, Failure> {
        let mut reach = self.set_out(batch);
        let seen = self.starter.announce(order).and_then(|command| {
            let mut launch = Launch::start(command, self.timeout)?;
            while let Some(news) = launch.hear() {
                self.hear(news, batch, &mut reach);
            }
            let when = if reach.placed { "during the hunt" } else { "before any rank had started to hunt" };
            launch.end(reach.done == batch.len(), when)
        });
        if let (Err(failure), Some(&number)) = (&seen, batch.get(reach.done))
            && interruption::check().is_err()
        {
            cut_short(&mut self.hunt.cells[number], failure);
        }
        Ok(Reach { stop: reach.stop.or(seen?), ..reach })
    }

    /// Runs a batch over MPI in this process. If MPI aborts, no further cell can run.
    fn stay(&mut self, group: &Group, order: Order, batch: &[usize]) -> Result<Reach, Failure> {
        let (errand, mut reach) = ((self.errand)(&self.starter.name(order)?), self.set_out(batch));
        let mut rites = None;
        let outcome = mpi::in_place(group, |pair| {
            worker::take_part(pair, &errand, Instant::now(), || (), &mut |news| {
                self.hear(news, batch, &mut reach);
                let (outlet, mut hunt, number) =
                    (self.outlet.clone(), self.hunt.clone(), batch[reach.done.min(batch.len() - 1)]);
                drop(rites.take());
                rites = Some(LastRites::new(move |failure| {
                    cut_short(&mut hunt.cells[number], failure);
                    // After a signal no message is needed, because the signal thread prints its own.
                    let messages =
                        interruption::check().map_or(Vec::new(), |()| vec!["no further cell could run".into()]);
                    outlet.conclude(hunt, Err(Failure { exit: Exit::Broke, messages }))
                }));
            })
        });
        match outcome {
            Ok(()) => Ok(reach),
            Err(failure) if failure.exit == Exit::Unavailable => {
                Ok(Reach { stop: Some(Stop { unavailable: true, reason: failure.text() }), ..reach })
            }
            Err(failure) => {
                let failure = interruption::check_after_death().err().unwrap_or(failure);
                cut_short(&mut self.hunt.cells[batch[reach.done.min(batch.len() - 1)]], &failure);
                Err(failure)
            }
        }
    }

    fn set_out(&self, batch: &[usize]) -> Reach {
        self.progress.show(self.hunt, batch[0]);
        let before = batch.iter().map(|&number| self.hunt.cells[number].clone()).collect();
        Reach { before, placed: false, done: 0, stop: None }
    }

    /// Applies a worker's event to the record, updates the progress display, and saves a checkpoint if needed.
    fn hear(&mut self, news: News, batch: &[usize], reach: &mut Reach) {
        let is_worth_saving = match (&news, batch.get(reach.done)) {
            (News::Standing(cell), Some(&number)) => cell.findings.len() > self.hunt.cells[number].findings.len(),
            _ => true,
        };
        match (news, batch.get(reach.done)) {
            (News::Placed, _) => reach.placed = true,
            (News::Standing(cell), Some(&number)) => self.update(number, &reach.before[reach.done], cell),
            (News::Done(cell), Some(&number)) => {
                self.update(number, &reach.before[reach.done], cell);
                self.progress.end(self.hunt, number);
                reach.done += 1;
            }
            (News::Stopped { unavailable, reason }, _) => reach.stop = Some(Stop { unavailable, reason }),
            _ => {}
        }
        if let Some(&current) = batch.get(reach.done) {
            self.progress.show(self.hunt, current);
            if is_worth_saving {
                self.outlet.draft(self.hunt, current);
            }
        }
    }

    /// Combines this round's result, `now`, with the cell's result `before` the round, and stores it.
    fn update(&mut self, number: usize, before: &Cell, mut now: Cell) {
        for finding in &mut now.findings {
            finding.replay =
                replay::command(self.hunt, &self.grid.cells[number], finding, self.starter.group.is_some());
        }
        now.tally.add(&before.tally);
        self.hunt.cells[number] = match (before.outcome, now.outcome) {
            // A cell that passed earlier and is now unsupported counts as aborted.
            (Outcome::Pass, Outcome::Skipped) => Cell { outcome: Outcome::Broke, reason: now.reason, ..before.clone() },
            (_, Outcome::Skipped) => Cell { reason: now.reason, ..before.clone() },
            _ => Cell { settings: before.settings.clone(), planted: before.planted.clone(), ..now },
        };
    }
}

/// Marks a cell that could not finish because the test ended early. It counts as aborted, or as skipped after a signal.
pub(super) fn cut_short(cell: &mut Cell, failure: &Failure) {
    match interruption::check() {
        Ok(()) => strike(cell, Outcome::Broke, failure.text()),
        Err(_) if cell.outcome == Outcome::Fail => {}
        Err(interrupted) => strike(cell, Outcome::Skipped, interrupted.text()),
    }
}

/// Records why a cell stopped. A cell that has found corrupted data stays failed.
fn strike(cell: &mut Cell, outcome: Outcome, reason: String) {
    cell.reason = Some(reason);
    if cell.outcome != Outcome::Fail {
        cell.outcome = outcome;
    }
}
