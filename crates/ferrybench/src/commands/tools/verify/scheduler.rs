//! Schedules a stress test: decides which cells run in which processes and for how long, and records those that abort.
//!
//! Every cell first gets one round of all scenarios. The cells that pass then share the remaining time. Finally they
//! run the trials that failed in other cells, so that a setting is not blamed for a failure that the other cells missed
//! by chance.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ferrybench_bootstrap::Group;
use ferrybench_record::stress::{CellOutcome, StressCell, StressTest};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::grid::Grid;
use super::progress::StressProgress;
use super::request::{RoundKind, WorkerEvent, WorkerRequest};
use super::result_writer::ResultWriter;
use super::{replay, worker};
use crate::child::Supervisor;
use crate::child::worker_protocol::{Worker, WorkerFailure};
use crate::run::mpi;
use crate::shutdown::failure::{Exit, Failure};
use crate::shutdown::hooks::ShutdownHook;
use crate::shutdown::signals;

/// The most cells in one worker request. A request must fit in one command-line argument.
const MAX_BATCH: usize = 32;
/// The most failed trials of other cells in one worker request.
const MAX_RETRY_TRIALS: usize = 64;
/// The cells get no further round if each would have less time than this.
const MIN_ROUND_TIME: Duration = Duration::from_millis(50);

/// The next batch of cells, which rank 0 broadcasts. The cells are indices into the grid, which every rank has.
#[derive(Serialize, Deserialize)]
pub(super) struct BatchRequest {
    pub(super) cells: Vec<usize>,
    pub(super) seed: u32,
    pub(super) round: RoundKind,
}

/// The state of a stress test on rank 0.
pub(super) struct Scheduler<'a> {
    pub(super) stress: &'a mut StressTest,
    pub(super) grid: &'a Grid,
    pub(super) supervisor: Supervisor<'a, BatchRequest>,
    pub(super) worker_request: &'a dyn Fn(&BatchRequest) -> WorkerRequest,
    pub(super) writer: &'a Arc<ResultWriter>,
    /// Whether each cell needs its own processes.
    pub(super) isolates_cells: bool,
    pub(super) timeout: Duration,
    pub(super) progress: StressProgress,
}

/// How far one pair of processes has got with its batch of cells.
struct BatchProgress {
    /// The results of the batch's cells before this round.
    before: Vec<StressCell>,
    /// Whether the ranks have been placed.
    placed: bool,
    /// The number of cells that have finished.
    done: usize,
    worker_failure: Option<WorkerFailure>,
}

impl Scheduler<'_> {
    /// Runs all rounds, or only the first if there is no `deadline`. Fails if the test cannot continue, and leaves the
    /// remaining cells unchanged.
    pub(super) fn run(mut self, deadline: Option<Instant>) -> Result<(), Failure> {
        self.run_round(CellOutcome::Skipped, |_, _| Some(RoundKind::First))?;
        let Some(deadline) = deadline else { return Ok(()) };
        self.run_round(CellOutcome::Pass, |batch, waiting| {
            let share = deadline.saturating_duration_since(Instant::now()) / waiting as u32;
            (share >= MIN_ROUND_TIME).then(|| RoundKind::Random(share * batch as u32))
        })?;
        let trials_to_retry = self.trials_to_retry();
        self.run_round(CellOutcome::Pass, |_, _| {
            (!trials_to_retry.is_empty()).then(|| RoundKind::Retry(trials_to_retry.clone()))
        })
    }

    /// Returns the trials that failed again when repeated, each with its number of repeats. One finding of each kind
    /// comes first, so that no kind is lost when the list is truncated.
    fn trials_to_retry(&self) -> Vec<(String, u32)> {
        let findings =
            self.stress.cells.iter().flat_map(|cell| &cell.findings).filter(|found| found.failed_repeats > 0);
        let distinct = findings.clone().unique_by(|found| (&found.mismatch.kind, &found.conditions));
        let trials =
            distinct.chain(findings).flat_map(|found| found.trials().map(|trial| (trial.clone(), found.repeats)));
        trials.unique().take(MAX_RETRY_TRIALS).collect()
    }

    /// Runs one round in every cell whose outcome is `selected`. `kind` receives the batch size and the number of
    /// waiting cells, and returns the kind of round, or `None` to stop.
    fn run_round(
        &mut self,
        selected: CellOutcome,
        kind: impl Fn(usize, usize) -> Option<RoundKind>,
    ) -> Result<(), Failure> {
        let process_keys = self.grid.cells.iter().map(|cell| cell.process_key()).collect_vec();
        let mut waiting = self.stress.cells.iter().positions(|cell| cell.outcome == selected).collect_vec();
        while let Some(&first) = waiting.first() {
            let alike = waiting.iter().copied().filter(|&cell| process_keys[cell] == process_keys[first]).collect_vec();
            let batch = &alike[..alike.len().min(if self.isolates_cells { 1 } else { MAX_BATCH })];
            let Some(kind) = kind(batch.len(), waiting.len()) else { break };
            let request = BatchRequest { cells: batch.into(), seed: self.stress.seed, round: kind };
            let BatchProgress { placed, done, worker_failure, .. } =
                match self.supervisor.group.filter(|_| self.grid.cells[first].mpi_config().is_some()) {
                    Some(group) => self.run_in_process(group, request, batch)?,
                    None => self.run_in_worker(request, batch)?,
                };

            // If the machine cannot place these ranks, it cannot place those of any cell with the same process key.
            let affected = match &worker_failure {
                None => &[],
                Some(worker_failure) if !placed && worker_failure.unavailable => &alike[..],
                Some(_) if !placed => batch,
                Some(_) => &batch[done.min(batch.len() - 1)..][..1],
            };
            for (&number, worker_failure) in affected.iter().cartesian_product(&worker_failure) {
                let outcome = if worker_failure.unavailable && selected == CellOutcome::Skipped {
                    CellOutcome::Skipped
                } else {
                    CellOutcome::Aborted
                };
                mark_stopped(&mut self.stress.cells[number], outcome, worker_failure.reason.clone());
                self.progress.end(self.stress, number);
            }
            waiting.retain(|cell| !batch[..done].contains(cell) && !affected.contains(cell));
        }
        Ok(())
    }

    /// Runs a batch in worker processes, and records their events.
    fn run_in_worker(&mut self, request: BatchRequest, batch: &[usize]) -> Result<BatchProgress, Failure> {
        let mut state = self.begin_batch(batch);
        let finished = self.supervisor.start_case(request).and_then(|command| {
            let mut worker = Worker::start(command, self.timeout)?;
            while let Some(event) = worker.recv() {
                self.handle_event(event, batch, &mut state);
            }
            let when = if state.placed { "during the hunt" } else { "before any rank had started to hunt" };
            worker.finish(state.done == batch.len(), when)
        });
        if let (Err(failure), Some(&number)) = (&finished, batch.get(state.done))
            && signals::check().is_err()
        {
            mark_unfinished(&mut self.stress.cells[number], failure);
        }
        Ok(BatchProgress { worker_failure: state.worker_failure.or(finished?), ..state })
    }

    /// Runs a batch over MPI in this process. If MPI aborts, no further cell can run.
    fn run_in_process(
        &mut self,
        group: &Group,
        request: BatchRequest,
        batch: &[usize],
    ) -> Result<BatchProgress, Failure> {
        let (worker_request, mut state) =
            ((self.worker_request)(&self.supervisor.broadcast_case(request)?), self.begin_batch(batch));
        let mut hook = None;
        let outcome = mpi::run_in_process(group, |pair| {
            worker::run_rank(pair, &worker_request, Instant::now(), || (), &mut |event| {
                self.handle_event(event, batch, &mut state);
                let (writer, mut stress, number) =
                    (self.writer.clone(), self.stress.clone(), batch[state.done.min(batch.len() - 1)]);
                drop(hook.take());
                hook = Some(ShutdownHook::new(move |failure| {
                    mark_unfinished(&mut stress.cells[number], failure);
                    // After a signal no message is needed, because the signal thread prints its own.
                    let messages = signals::check().map_or(Vec::new(), |()| vec!["no further cell could run".into()]);
                    writer.finish(stress, Err(Failure { exit: Exit::RuntimeError, messages }))
                }));
            })
        });
        match outcome {
            Ok(()) => Ok(state),
            Err(failure) if failure.exit == Exit::Unavailable => Ok(BatchProgress {
                worker_failure: Some(WorkerFailure { unavailable: true, reason: failure.text() }),
                ..state
            }),
            Err(failure) => {
                let failure = signals::check_after_peer_exit().err().unwrap_or(failure);
                mark_unfinished(&mut self.stress.cells[batch[state.done.min(batch.len() - 1)]], &failure);
                Err(failure)
            }
        }
    }

    fn begin_batch(&self, batch: &[usize]) -> BatchProgress {
        self.progress.show(self.stress, batch[0]);
        let before = batch.iter().map(|&number| self.stress.cells[number].clone()).collect();
        BatchProgress { before, placed: false, done: 0, worker_failure: None }
    }

    /// Applies a worker's event to the record, updates the progress display, and saves a checkpoint if needed.
    fn handle_event(&mut self, event: WorkerEvent, batch: &[usize], state: &mut BatchProgress) {
        let is_worth_saving = match (&event, batch.get(state.done)) {
            (WorkerEvent::Progress(cell), Some(&number)) => {
                cell.findings.len() > self.stress.cells[number].findings.len()
            }
            _ => true,
        };
        match (event, batch.get(state.done)) {
            (WorkerEvent::Placed, _) => state.placed = true,
            (WorkerEvent::Progress(cell), Some(&number)) => self.update(number, &state.before[state.done], cell),
            (WorkerEvent::CellDone(cell), Some(&number)) => {
                self.update(number, &state.before[state.done], cell);
                self.progress.end(self.stress, number);
                state.done += 1;
            }
            (WorkerEvent::Failed { unavailable, reason }, _) => {
                state.worker_failure = Some(WorkerFailure { unavailable, reason })
            }
            _ => {}
        }
        if let Some(&current) = batch.get(state.done) {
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
                replay::command(self.stress, &self.grid.cells[number], finding, self.supervisor.group.is_some());
        }
        now.counts.add(&before.counts);
        self.stress.cells[number] = match (before.outcome, now.outcome) {
            // A cell that passed earlier and is now unsupported counts as aborted.
            (CellOutcome::Pass, CellOutcome::Skipped) => {
                StressCell { outcome: CellOutcome::Aborted, reason: now.reason, ..before.clone() }
            }
            (_, CellOutcome::Skipped) => StressCell { reason: now.reason, ..before.clone() },
            _ => StressCell { settings: before.settings.clone(), injected: before.injected.clone(), ..now },
        };
    }
}

/// Marks a cell that could not finish because the test ended early. It counts as aborted, or as skipped after a signal.
pub(super) fn mark_unfinished(cell: &mut StressCell, failure: &Failure) {
    match signals::check() {
        Ok(()) => mark_stopped(cell, CellOutcome::Aborted, failure.text()),
        Err(_) if cell.outcome == CellOutcome::Fail => {}
        Err(interrupted) => mark_stopped(cell, CellOutcome::Skipped, interrupted.text()),
    }
}

/// Records why a cell stopped. A cell that has found corrupted data stays failed.
fn mark_stopped(cell: &mut StressCell, outcome: CellOutcome, reason: String) {
    cell.reason = Some(reason);
    if cell.outcome != CellOutcome::Fail {
        cell.outcome = outcome;
    }
}
