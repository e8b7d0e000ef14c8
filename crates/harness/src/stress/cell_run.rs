//! Runs one round of a stress test in one cell: executes the trials, and classifies and minimizes their failures.
//!
//! A cell is one combination of transport, buffers and settings, a trial is one checked exchange, and a round is a
//! sequence of trials. Each kind of corruption that occurs is reported as one finding.

use std::iter;
use std::time::{Duration, Instant};

use ferrybench_bootstrap::Group;
use ferrybench_record::stress::{CellOutcome, CorruptionFinding, StressCell};
use ferrybench_record::{Mismatch, NoteCode};
use ferrybench_validate::Corruption;
use strum::EnumCount;

use super::cell_buffers::CellBuffers;
use super::executor::ExchangeResult;
use super::minimize::{Reproducer, minimize};
use super::schedule::{Scenario, Schedule};
use super::trial::Trial;
use super::{OnStatus, RoundKind, StressConfig, StressRound};
use crate::error::Result;

/// The time limit for minimizing one failure.
pub(super) const MINIMIZE_TIME_LIMIT: Duration = Duration::from_secs(20);
/// The interval between status reports. The parent process treats ranks that stop reporting as hung.
pub(super) const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// The shortest message, in bytes, whose kind of corruption can be classified reliably.
pub(super) const MIN_CLASSIFIABLE_SIZE: usize = 64;
/// The sizes in bytes at which a failure of a shorter message is retried in order to classify it.
pub(super) const CLASSIFICATION_SIZES: [usize; 2] = [4096, MIN_CLASSIFIABLE_SIZE];
/// The number of retries at each size to get a mismatch that can be classified.
const CLASSIFICATION_RETRIES: usize = 8;
/// A round ends after this many consecutive trials have been skipped because a known failure explains them.
const MAX_CONSECUTIVE_SKIPS: usize = 2000;
/// The number of times that the first round runs the trial that `--replay` names.
pub(super) const REPLAY_RUNS: u32 = 20;

const PARTIAL_NOTE: &str =
    "a partial cell ran every scenario, but --duration was too short for every size; raise it for a full test";

/// The state of one round in one cell. Both ranks hold one and make the same decisions.
pub(super) struct CellRun<'a, 'b> {
    buffers: &'b mut CellBuffers<'a>,
    schedule: &'b Schedule,
    config: &'b StressConfig,
    /// The parts of the result that are known before the round: all but the outcome, the counters and the findings.
    cell: StressCell,
    /// The failures so far, one for each kind of corruption.
    failures: Vec<(Mismatch, Reproducer)>,
    /// The failure that is being classified or minimized. Status reports include it, in case that work aborts the run.
    pending: Option<(Mismatch, Reproducer)>,
    on_status: OnStatus<'b>,
    last_report: Instant,
}

impl<'a, 'b> CellRun<'a, 'b> {
    pub(super) fn new(
        buffers: &'b mut CellBuffers<'a>,
        schedule: &'b Schedule,
        config: &'b StressConfig,
        cell: StressCell,
        on_status: OnStatus<'b>,
    ) -> Self {
        let (failures, last_report) = (Vec::new(), Instant::now());
        Self { buffers, schedule, config, cell, failures, pending: None, on_status, last_report }
    }

    /// Runs the trials of a round, except those that are expected to repeat a failure that has already been found.
    /// Collective.
    pub(super) fn run(mut self, StressRound { kind, seed, deadline }: StressRound) -> Result<StressCell> {
        let (schedule, group) = (self.schedule, self.buffers.executor.context.group);
        let with_scenario = |(scenario, trial)| (Some(scenario), trial);
        let trials: Box<dyn Iterator<Item = _>> = match (self.config.replay, kind) {
            (_, RoundKind::Rerun(all)) => {
                let adapted = all.iter().filter_map(|(trial, runs)| Some((schedule.adapt(trial.parse().ok()?)?, runs)));
                Box::new(adapted.flat_map(|(trial, &runs)| iter::repeat_n((None, trial), runs as usize)))
            }
            (Some(trial), RoundKind::First) => Box::new(iter::repeat_n((None, trial), REPLAY_RUNS as usize)),
            (Some(trial), RoundKind::Random) => Box::new(iter::repeat((None, trial))),
            (None, RoundKind::First) => Box::new(schedule.first_round(seed).into_iter().map(with_scenario)),
            (None, RoundKind::Random) => Box::new(schedule.random_trials(seed).map(with_scenario)),
        };
        // Whatever the deadline, a first round runs its first trials, which include one of each scenario.
        let is_first = matches!(kind, RoundKind::First);
        let (required, mut consecutive_skips) = (if is_first { Scenario::COUNT } else { 0 }, 0);
        for (number, (scenario, trial)) in trials.enumerate() {
            let is_known = self.failures.iter().any(|(_, reproducer)| reproducer.explains(&trial));
            consecutive_skips = if is_known { consecutive_skips + 1 } else { 0 };
            if consecutive_skips > MAX_CONSECUTIVE_SKIPS || (!self.config.minimize && !self.failures.is_empty()) {
                break;
            }
            match deadline {
                _ if is_known => {}
                Some(deadline) if number >= required && deadline_passed(group, deadline)? => {
                    if is_first {
                        self.cell.notes.add(NoteCode::PartialFirstRound.warning(PARTIAL_NOTE));
                    }
                    break;
                }
                _ => self.run_trial(scenario, trial).map_err(|error| error.at(format!("in the trial {trial}")))?,
            }
        }
        Ok(self.snapshot())
    }

    /// Runs and counts one trial. A failure is merged into the known one of its kind, or else recorded as a new one.
    fn run_trial(&mut self, scenario: Option<Scenario>, trial: Trial) -> Result<()> {
        let result = self.execute(&trial, true)?;
        let name = match scenario {
            Some(Scenario::RunningKernel) if !result.read_by_kernel => Scenario::Sizes.to_string(),
            Some(scenario) => scenario.to_string(),
            None => "replay".into(),
        };
        *self.buffers.executor.counts.trials.entry(name).or_default() += 1;
        let Some(mismatch) = result.mismatch else { return Ok(()) };

        self.pending = Some((mismatch.clone(), Reproducer::unminimized(trial)));
        self.report_status();
        let mismatch = self.classify(trial, mismatch)?;
        let is_same_kind = |known: &Mismatch| mismatch.size < MIN_CLASSIFIABLE_SIZE || known.kind == mismatch.kind;
        if let Some((_, reproducer)) = self.failures.iter_mut().find(|(known, _)| is_same_kind(known)) {
            reproducer.merge(&trial);
        } else {
            let reproducer = if self.config.minimize { self.minimize(trial)? } else { Reproducer::unminimized(trial) };
            self.failures.push((mismatch, reproducer));
        }
        self.pending = None;
        self.report_status();
        Ok(())
    }

    /// Executes a trial once, after sending a status report if one is due.
    fn execute(&mut self, trial: &Trial, diagnose: bool) -> Result<ExchangeResult> {
        if self.last_report.elapsed() > REPORT_INTERVAL {
            self.report_status();
        }
        self.buffers.run(trial, diagnose)
    }

    /// Retries a failed trial until its corruption can be classified, at larger sizes if the message is too short.
    /// Returns the mismatch of the last retry that failed, or else the original one.
    fn classify(&mut self, trial: Trial, mut mismatch: Mismatch) -> Result<Mismatch> {
        let sizes = if trial.size < MIN_CLASSIFIABLE_SIZE { &CLASSIFICATION_SIZES[..] } else { &[trial.size] };
        let may_use = |size| size == trial.size || self.config.replay.is_some() || self.schedule.sizes.contains(&size);
        let sizes = sizes.iter().filter(|&&size| may_use(size));
        for retry in sizes.flat_map(|&size| [Trial { size, ..trial }; CLASSIFICATION_RETRIES]) {
            if mismatch.size >= MIN_CLASSIFIABLE_SIZE && mismatch.kind != Corruption::Unknown.to_string() {
                break;
            }
            mismatch = self.execute(&retry, true)?.mismatch.unwrap_or(mismatch);
        }
        Ok(mismatch)
    }

    fn minimize(&mut self, failed: Trial) -> Result<Reproducer> {
        let (Schedule { sizes, capacity, .. }, deadline) = (self.schedule, Instant::now() + MINIMIZE_TIME_LIMIT);
        let mut cut_short = false;
        let reproducer = minimize(failed, sizes, *capacity, &mut |trial| {
            cut_short = deadline_passed(self.buffers.executor.context.group, deadline)?;
            if cut_short { Ok(None) } else { Ok(Some(self.execute(trial, false)?.mismatch.is_some())) }
        })?;
        Ok(Reproducer { cut_short, ..reproducer })
    }

    fn report_status(&mut self) {
        let cell = self.snapshot();
        (self.on_status)(&cell);
        self.last_report = Instant::now();
    }

    /// Returns the result of the round so far.
    fn snapshot(&self) -> StressCell {
        let findings = self.failures.iter().chain(&self.pending).map(|(mismatch, reproducer)| CorruptionFinding {
            mismatch: mismatch.clone(),
            conditions: reproducer.conditions.iter().map(ToString::to_string).collect(),
            smallest_size: reproducer.trial.size,
            cut_short: reproducer.cut_short,
            found_by: reproducer.found_by.to_string(),
            repeats: reproducer.repeats,
            failed_repeats: reproducer.failed_repeats,
            trial: Some(reproducer.trial.to_string()),
            replay: String::new(),
        });
        let (findings, counts): (Vec<_>, _) = (findings.collect(), self.buffers.executor.counts.clone());
        let outcome = if findings.is_empty() { CellOutcome::Pass } else { CellOutcome::Fail };
        StressCell { outcome, counts, findings, ..self.cell.clone() }
    }
}

/// Returns whether the deadline has passed on rank 0, so that all ranks get the same answer. Collective.
pub(super) fn deadline_passed(group: &Group, deadline: Instant) -> Result<bool> {
    Ok(group.broadcast(Instant::now() >= deadline)?)
}
