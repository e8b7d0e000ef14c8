//! Runs one round of a stress test in one cell: executes the trials, and classifies and minimizes their failures.

use std::iter;
use std::time::{Duration, Instant};

use ferrybench_memory::Corruption;
use ferrybench_results::hunt::{Cell, Finding, Outcome};
use ferrybench_results::record::Mismatch;

use super::courier::Verdict;
use super::field::Field;
use super::narrow::{Narrowed, narrow};
use super::schedule::{Provocation, Schedule};
use super::trial::Trial;
use super::{Quarry, Round};
use crate::error::Result;

/// The time limit for minimizing one failure.
const NARROWING: Duration = Duration::from_secs(20);
/// The interval between status reports. The parent process treats ranks that stop reporting as hung.
const REPORTS: Duration = Duration::from_millis(250);
/// The shortest message, in bytes, whose kind of corruption can be classified reliably.
const TELLING_SIZE: usize = 64;
/// The sizes in bytes at which a failure of a shorter message is retried in order to classify it.
pub(super) const TELLING_SIZES: [usize; 2] = [4096, TELLING_SIZE];
/// The number of retries at each size to get a mismatch that can be classified.
const TELLING_TRIES: usize = 8;
/// A round ends after this many consecutive trials have been skipped because a known failure explains them.
const EXHAUSTED: usize = 2000;
/// The number of times that the first round runs a replayed trial.
pub(super) const REPLAYS: u32 = 20;

/// The state of one round in one cell. Both ranks hold one and make the same decisions.
pub(super) struct Chase<'a, 'b> {
    field: &'b mut Field<'a>,
    schedule: &'b Schedule,
    quarry: &'b Quarry,
    /// The parts of the result that are known before the round: all but the outcome, the counters and the findings.
    cell: Cell,
    /// The failures so far, one for each kind of corruption.
    found: Vec<(Mismatch, Narrowed)>,
    /// The failure that is being classified or minimized. Status reports include it, in case that work aborts the run.
    pending: Option<(Mismatch, Narrowed)>,
    tell: &'b mut dyn FnMut(&Cell),
    told: Instant,
}

impl<'a, 'b> Chase<'a, 'b> {
    pub(super) fn new(
        field: &'b mut Field<'a>,
        schedule: &'b Schedule,
        quarry: &'b Quarry,
        cell: Cell,
        tell: &'b mut dyn FnMut(&Cell),
    ) -> Self {
        Self { field, schedule, quarry, cell, found: Vec::new(), pending: None, tell, told: Instant::now() }
    }

    /// Runs the trials of a round, except those that a known failure explains. Collective.
    pub(super) fn run(mut self, seed: u32, round: Round) -> Result<Cell> {
        let schedule = self.schedule;
        let named = |(provocation, trial)| (Some(provocation), trial);
        let trials: Box<dyn Iterator<Item = _>> = match (self.quarry.replay, round) {
            (_, Round::Again(trials)) => {
                let adopted = trials.iter().filter_map(|&(trial, runs)| Some((schedule.adopt(trial)?, runs)));
                Box::new(adopted.flat_map(|(trial, runs)| iter::repeat_n((None, trial), runs as usize)))
            }
            (Some(trial), Round::First) => Box::new(iter::repeat_n((None, trial), REPLAYS as usize)),
            (Some(trial), Round::Until(_)) => Box::new(iter::repeat((None, trial))),
            (None, Round::First) => Box::new(schedule.first_round(seed).into_iter().map(named)),
            (None, Round::Until(_)) => Box::new(schedule.sequel(seed).map(named)),
        };
        let mut explained = 0;
        for (provocation, trial) in trials {
            let is_known = self.found.iter().any(|(_, narrowed)| narrowed.explains(&trial));
            explained = if is_known { explained + 1 } else { 0 };
            let is_over = match round {
                _ if explained > EXHAUSTED || (!self.quarry.narrows && !self.found.is_empty()) => true,
                Round::Until(deadline) if !is_known => self.has_passed(deadline)?,
                _ => false,
            };
            if is_over {
                break;
            } else if !is_known {
                self.attempt(provocation, trial).map_err(|error| error.at(format!("in the trial {trial}")))?;
            }
        }
        Ok(self.state())
    }

    /// Runs and counts one trial. A failure is merged into the known one of its kind, or else recorded as a new one.
    fn attempt(&mut self, provocation: Option<Provocation>, trial: Trial) -> Result<()> {
        let verdict = self.try_out(&trial, true)?;
        let name = match provocation {
            Some(Provocation::RunningKernel) if !verdict.watched => Provocation::Sizes.to_string(),
            Some(provocation) => provocation.to_string(),
            None => "replay".into(),
        };
        *self.field.tally.trials.entry(name).or_default() += 1;
        let Some(mismatch) = verdict.mismatch else { return Ok(()) };

        self.pending = Some((mismatch.clone(), Narrowed::bare(trial)));
        self.report();
        let mismatch = self.clearer(trial, mismatch)?;
        match self.found.iter_mut().find(|(known, _)| mismatch.size < TELLING_SIZE || known.kind == mismatch.kind) {
            Some((_, narrowed)) => narrowed.widen(&trial),
            None => {
                let narrowed = if self.quarry.narrows { self.narrow(trial)? } else { Narrowed::bare(trial) };
                self.found.push((mismatch, narrowed));
            }
        }
        self.pending = None;
        self.report();
        Ok(())
    }

    /// Executes a trial once, after sending a status report if one is due.
    fn try_out(&mut self, trial: &Trial, diagnoses: bool) -> Result<Verdict> {
        if self.told.elapsed() > REPORTS {
            self.report();
        }
        self.field.run(trial, diagnoses.then(|| format!("the trial {trial}")).as_deref())
    }

    /// Retries a failed trial until its corruption can be classified, at larger sizes if the message is too short.
    /// Returns the mismatch of the last retry that failed, or else the original one.
    fn clearer(&mut self, trial: Trial, mut mismatch: Mismatch) -> Result<Mismatch> {
        let sizes = if trial.size < TELLING_SIZE { &TELLING_SIZES[..] } else { &[trial.size] };
        let sizes = sizes
            .iter()
            .filter(|&size| *size == trial.size || self.quarry.replay.is_some() || self.schedule.sizes.contains(size));
        for again in sizes.flat_map(|&size| [Trial { size, ..trial }; TELLING_TRIES]) {
            if mismatch.size >= TELLING_SIZE && mismatch.kind != Corruption::Unknown.to_string() {
                break;
            }
            mismatch = self.try_out(&again, true)?.mismatch.unwrap_or(mismatch);
        }
        Ok(mismatch)
    }

    fn narrow(&mut self, failed: Trial) -> Result<Narrowed> {
        let (Schedule { sizes, room, .. }, deadline) = (self.schedule, Instant::now() + NARROWING);
        let mut cut_short = false;
        let narrowed = narrow(failed, sizes, *room, &mut |trial| {
            cut_short = self.has_passed(deadline)?;
            if cut_short { Ok(None) } else { Ok(Some(self.try_out(trial, false)?.mismatch.is_some())) }
        })?;
        Ok(Narrowed { cut_short, ..narrowed })
    }

    /// Returns whether the deadline has passed on rank 0, so that both ranks get the same answer. Collective.
    fn has_passed(&self, deadline: Instant) -> Result<bool> {
        Ok(self.field.courier.station.group.broadcast(Instant::now() > deadline)?)
    }

    fn report(&mut self) {
        let cell = self.state();
        (self.tell)(&cell);
        self.told = Instant::now();
    }

    /// Returns the result of the round so far.
    fn state(&self) -> Cell {
        let findings = self.found.iter().chain(&self.pending).map(|(mismatch, narrowed)| Finding {
            mismatch: mismatch.clone(),
            conditions: narrowed.conditions.iter().map(ToString::to_string).collect(),
            smallest_size: narrowed.trial.size,
            cut_short: narrowed.cut_short,
            found_by: narrowed.found_by.to_string(),
            repeats: narrowed.repeats,
            failed_repeats: narrowed.failed_repeats,
            trial: Some(narrowed.trial.to_string()),
            replay: String::new(),
        });
        let outcome = if self.found.is_empty() && self.pending.is_none() { Outcome::Pass } else { Outcome::Fail };
        Cell { outcome, tally: self.field.tally.clone(), findings: findings.collect(), ..self.cell.clone() }
    }
}
