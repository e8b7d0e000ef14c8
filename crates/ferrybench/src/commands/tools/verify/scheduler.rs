//! Schedules a stress test: decides which cells run in which processes and for how long, and records those that abort.
//!
//! A *cell* is one combination of buffers, transport and settings. A *trial* is one exchange of messages, and a *round*
//! is a series of trials in one cell. A *batch* is a set of cells that one set of worker processes runs.
//!
//! Every cell first gets one round that covers every scenario (pattern of use). The cells that pass then share the
//! remaining time for random trials. Finally they run the trials that failed in other cells, so that a setting is not
//! blamed for a failure that the other cells missed by chance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrybench_bootstrap::Group;
use ferrybench_harness::stress::RoundKind;
use ferrybench_record::stress::{CellOutcome, StressCell, StressTest};
use itertools::Itertools;

use super::grid::Grid;
use super::progress::StressProgress;
use super::replay;
use super::result_writer::{ResultWriter, mark_stopped, mark_unfinished};
use super::time_budget::TimeBudget;
use super::worker::{Batch, Report};
use crate::child::Supervisor;
use crate::run::mpi;
use crate::shutdown::{Exit, Failure, ShutdownHook, signals};

/// The most cells in one worker request. A request must fit in one command-line argument.
const MAX_BATCH: usize = 32;
/// The most failed trials of other cells in one worker request.
const MAX_RETRY_TRIALS: usize = 64;

/// The failure of a batch, if any, or an error if the test cannot continue.
type BatchOutcome = Result<Option<Failure>, Failure>;

/// The state of a stress test on rank 0.
pub(super) struct Scheduler<'a> {
    pub(super) stress: &'a mut StressTest,
    pub(super) grid: &'a Grid,
    pub(super) supervisor: &'a Supervisor<'a, Batch>,
    pub(super) writer: &'a Arc<ResultWriter>,
    /// Whether each cell needs its own processes.
    pub(super) isolates_cells: bool,
    pub(super) budget: TimeBudget,
    pub(super) progress: StressProgress,
}

/// How far one set of processes has got with its batch of cells.
struct BatchProgress<'a> {
    cells: &'a [usize],
    /// The results of the batch's cells before this round.
    before: Vec<StressCell>,
    start: Instant,
    /// Whether the ranks have been given their GPUs and CPUs.
    placed: bool,
    /// The number of cells that have finished.
    done: usize,
}

impl BatchProgress<'_> {
    /// Returns the cell that is running, or the last one if all have finished.
    fn current(&self) -> usize {
        self.cells[self.done.min(self.cells.len() - 1)]
    }
}

impl Scheduler<'_> {
    /// Runs all rounds, or only the first in a self-test. Fails if the test cannot continue. Cells that are not reached
    /// stay unchanged.
    pub(super) fn run(mut self) -> Result<(), Failure> {
        self.run_round(RoundKind::First)?;
        if self.stress.self_test {
            return Ok(());
        }
        self.run_round(RoundKind::Random)?;
        let trials = self.trials_to_retry();
        if trials.is_empty() { Ok(()) } else { self.run_round(RoundKind::Rerun(trials)) }
    }

    /// Returns the trials that failed again when repeated, each with its number of repeats. The list starts with one
    /// finding of each kind of corruption, so that no kind is lost when it is truncated.
    fn trials_to_retry(&self) -> Vec<(String, u32)> {
        let findings =
            self.stress.cells.iter().flat_map(|cell| &cell.findings).filter(|found| found.failed_repeats > 0);
        let distinct = findings.clone().unique_by(|found| (&found.mismatch.kind, &found.conditions));
        let trials =
            distinct.chain(findings).flat_map(|found| found.trials().map(|trial| (trial.clone(), found.repeats)));
        trials.unique().take(MAX_RETRY_TRIALS).collect()
    }

    /// Runs the first round in every cell, or a later one in those that have passed so far.
    fn run_round(&mut self, kind: RoundKind) -> Result<(), Failure> {
        let (specs, is_first) = (&self.grid.cells, matches!(kind, RoundKind::First));
        let is_selected = |cell: &StressCell| is_first || cell.outcome == CellOutcome::Pass;
        let mut waiting = self.stress.cells.iter().positions(is_selected).collect_vec();
        while let Some(&first) = waiting.first() {
            let alike =
                waiting.iter().copied().filter(|&cell| specs[cell].can_share_processes(&specs[first])).collect_vec();
            let cells = &alike[..alike.len().min(if self.isolates_cells { 1 } else { MAX_BATCH })];
            let time = self.budget.limit(&kind, self.writer.start.elapsed(), cells.len(), waiting.len());
            if time == Some(Duration::ZERO) && !is_first {
                break;
            }
            let batch = Batch { cells: cells.into(), seed: self.stress.seed, kind: kind.clone(), time };
            let before = cells.iter().map(|&number| self.stress.cells[number].clone()).collect();
            let mut state = BatchProgress { cells, before, start: Instant::now(), placed: false, done: 0 };
            self.progress.show(self.stress, first);
            let failure = match self.supervisor.group.filter(|_| specs[first].is_mpi()) {
                Some(group) => self.run_in_process(group, batch, &mut state)?,
                None => self.run_in_worker(batch, &mut state)?,
            };
            waiting.retain(|cell| !cells[..state.done].contains(cell));
            let Some(failure) = failure else { continue };

            // If this placement of the ranks is unavailable, for example because there is no GPU, it is also
            // unavailable to the other cells in `alike`, which have the same placement.
            let unplaced = if failure.is_unavailable() { &alike[..] } else { cells };
            let affected = if state.placed { &[state.current()] } else { unplaced };
            let outcome =
                if failure.is_unavailable() && is_first { CellOutcome::Skipped } else { CellOutcome::Aborted };
            for &number in affected {
                mark_stopped(&mut self.stress.cells[number], outcome, &failure);
                self.progress.end(self.stress, number);
            }
            waiting.retain(|cell| !affected.contains(cell));
        }
        Ok(())
    }

    /// Runs a batch in worker processes.
    fn run_in_worker(&mut self, batch: Batch, state: &mut BatchProgress) -> BatchOutcome {
        let outcome = self.supervisor.run_worker(batch, |report| self.handle_report(report, state));
        let when = if state.placed { "during the stress test" } else { "before any rank had started the stress test" };
        let is_done = state.done == state.cells.len();
        outcome.and_then(|outcome| outcome.failure(is_done, when)).inspect_err(|failure| {
            if !is_done && signals::check().is_err() {
                mark_unfinished(&mut self.stress.cells[state.current()], failure);
            }
        })
    }

    /// Works like [`Self::run_in_worker`], over MPI in this process. If MPI aborts, no further cell can run.
    fn run_in_process(&mut self, group: &Group, batch: Batch, state: &mut BatchProgress) -> BatchOutcome {
        let (batch, cells, mut hook) = (self.supervisor.broadcast_case(batch)?, self.grid.select(state.cells), None);
        let timeout = self.supervisor.timeout;
        let on_report = |report| {
            self.handle_report(report, state);
            let (writer, mut stress, number) = (self.writer.clone(), self.stress.clone(), state.current());
            // Remove the old hook first, or a signal could run both.
            drop(hook.take());
            hook = Some(ShutdownHook::new(move |failure| {
                mark_unfinished(&mut stress.cells[number], failure);
                // After a signal no message is needed, because the signal thread prints its own.
                let messages = signals::check().map_or(Vec::new(), |()| vec!["no further cell could run".into()]);
                writer.finish(stress, Err(Failure::with_messages(Exit::RuntimeError, messages)))
            }));
        };
        let run = |members: &Group| batch.run(members, &cells, Instant::now(), timeout, on_report);
        match mpi::run_in_process(group, cells[0].uses_all_ranks(), run) {
            Err(failure) if !failure.is_unavailable() => {
                let failure = signals::check_after_peer_exit().err().unwrap_or(failure);
                mark_unfinished(&mut self.stress.cells[state.current()], &failure);
                Err(failure)
            }
            outcome => Ok(outcome.err()),
        }
    }

    /// Applies a worker's report to the results, updates the progress display, and saves a checkpoint if needed.
    fn handle_report(&mut self, report: Report, state: &mut BatchProgress) {
        let (Some(before), number) = (state.before.get(state.done), state.current()) else { return };
        let mut is_worth_saving = true;
        match report {
            Report::Placed => {
                state.placed = true;
                self.budget.start_up = self.budget.start_up.max(state.start.elapsed());
            }
            Report::Progress(cell) => {
                is_worth_saving = cell.findings.len() > self.stress.cells[number].findings.len();
                self.update(number, before, cell);
            }
            Report::CellDone(cell) => {
                self.update(number, before, cell);
                self.progress.end(self.stress, number);
                state.done += 1;
            }
        }
        if let Some(&current) = state.cells.get(state.done) {
            self.progress.show(self.stress, current);
            if is_worth_saving {
                self.writer.checkpoint(self.stress, current);
            }
        }
    }

    /// Combines this round's result, `now`, with the cell's result `before` the round, and stores it.
    fn update(&mut self, number: usize, before: &StressCell, mut now: StressCell) {
        for finding in &mut now.findings {
            finding.replay =
                replay::command(self.stress, &self.grid.cells[number], finding, self.supervisor.group.map(Group::size));
        }
        now.counts.add(&before.counts);
        // A round that had no trial to run has not described the ranks.
        if now.ranks.is_empty() {
            now.ranks.clone_from(&before.ranks);
        }
        now.notes.extend(before.notes.iter().cloned());
        self.stress.cells[number] = match (before.outcome, now.outcome) {
            // A cell that passed earlier and is now unsupported counts as aborted.
            (CellOutcome::Pass, CellOutcome::Skipped) => {
                StressCell { outcome: CellOutcome::Aborted, reason: now.reason, cause: now.cause, ..before.clone() }
            }
            (_, CellOutcome::Skipped) => StressCell { reason: now.reason, cause: now.cause, ..before.clone() },
            _ => StressCell { settings: before.settings.clone(), injected: before.injected.clone(), ..now },
        };
    }
}
