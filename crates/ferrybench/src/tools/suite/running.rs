//! Runs a suite from rank 0: first each case in new processes, then the raw copy measurements, and last the MPI cases
//! in this process.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use ferrybench_harness::Location;
use ferrybench_harness::suite::{self, Case, Refusal};
use ferrybench_ranks::Group;
use ferrybench_results::record::{Record, Run, Suite};
use ferrybench_transport::MPI;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::arguments::Arguments;
use super::outcome::Outlet;
use crate::failure::{Exit, Failure, usage_cause};
use crate::logbook::Logbook;
use crate::rites::LastRites;
use crate::starter::{Ending, Starter};
use crate::tools::progress::Progress;
use crate::{benchmarks, mpi, sweep};

/// The next run to start, which rank 0 broadcasts to the other rank.
#[derive(Serialize, Deserialize)]
pub(super) enum Step {
    /// The run that checks `--require`.
    PlacementCheck,
    /// A benchmark run. The value is an index into the suite's cases.
    Case(usize),
    /// A raw copy measurement. The value is an index into `Location::PAIRS`.
    Floors(usize),
}

pub(super) struct Runner<'a> {
    pub(super) arguments: &'a Arguments,
    pub(super) cases: &'a [Case],
    pub(super) starter: Starter<'a, Step>,
    pub(super) outlet: &'a Arc<Outlet>,
}

impl Runner<'_> {
    /// Fails unless the placement of the ranks satisfies `--require`.
    pub(super) fn check_placement(&self) -> Result<(), Failure> {
        let failure = (!self.arguments.require.is_empty()).then(|| self.starter.run(Step::PlacementCheck).failure);
        failure.flatten().map_or(Ok(()), Err)
    }

    /// Runs the whole suite. Returns the record, and the failures of the raw copy measurements.
    pub(super) fn measure(self) -> (Record, Vec<Failure>) {
        let wanted = self.cases.iter().filter(|case| !case.is_pageable || mpi::running().is_ok());
        let (over_mpi, own): (Vec<_>, Vec<_>) = wanted.cloned().partition(|case| case.transport == MPI);
        let repeats = self.arguments.repeat.map(|repeats| repeats as u32);
        let [own, over_mpi] = [own, over_mpi].map(|cases| suite::schedule(&cases, repeats));
        let (mut record, progress) = (Record::new(Vec::new()), Progress::new());
        record.suite = Some(Suite { complete: false });
        let run = |record: &mut Record, schedule: Vec<(Case, u32)>, later: usize| {
            suite::run(record, schedule, |case, repeat, to_follow, so_far| {
                let count = if repeat > 1 || repeats > Some(1) { format!(", repeat {repeat}") } else { String::new() };
                let memory = if case.is_pageable { ", pageable" } else { "" };
                progress.start(
                    &format!("{} {} {}{memory}{count}", case.benchmark, case.pair(), case.transport),
                    to_follow + later,
                );
                self.outlet.draft(so_far);
                let (started, ending) = (Instant::now(), self.run(case, repeat, so_far));
                let is_skipped = ending.failure.as_ref().is_some_and(|failure| failure.exit == Exit::Unavailable);
                progress.end((!is_skipped).then(|| started.elapsed()));
                settle(ending)
            })
        };
        let mut failures = Vec::new();
        // If no run can start after the raw copy measurements, the first MPI case is still tried and recorded as
        // aborted.
        let complete = run(&mut record, own, over_mpi.len())
            && (self.add_floors(&mut record, &mut failures) || (mpi::running().is_ok() && !over_mpi.is_empty()))
            && run(&mut record, over_mpi, 0);
        record.suite = Some(Suite { complete });
        (record, failures)
    }

    /// Measures the raw copy results of each buffer pair that has a benchmark result, and returns whether further runs
    /// can start. They are skipped with `--touch`, which raw copies do not model, and are unavailable between nodes.
    fn add_floors(&self, record: &mut Record, failures: &mut Vec<Failure>) -> bool {
        for (number, pair) in Location::PAIRS.map(|pair| pair.iter().join(" ")).into_iter().enumerate() {
            if self.arguments.touch || record.runs.iter().all(|run| run.buffers != pair || run.has_broken()) {
                continue;
            }
            self.outlet.draft(record);
            let ending = self.starter.run(Step::Floors(number));
            record.floors.extend(ending.floors);
            if let Some(failure) = ending.failure.filter(|failure| failure.exit != Exit::Unavailable) {
                failures.push(failure.of_part(&format!("the floors of {pair}")));
            }
            if ending.is_last {
                return false;
            }
        }
        true
    }

    /// Runs one case: in this process if it uses MPI, and otherwise as a child run.
    fn run(&self, case: &Case, repeat: u32, so_far: &Record) -> Ending {
        let step = Step::Case(self.cases.iter().position(|listed| listed == case).expect("a listed case"));
        let Some(group) = self.starter.group.filter(|_| case.transport == MPI) else { return self.starter.run(step) };
        let kept = Arc::new(OnceLock::<Vec<Run>>::new());
        let (keep, spare) = (kept.clone(), kept.clone());
        let logbook = Logbook::quiet(move |runs| _ = keep.set(runs));
        let (outlet, mut record, lost) = (self.outlet.clone(), so_far.clone(), case.clone());
        let _rites = LastRites::new(move |failure| {
            match spare.get().and_then(|runs| runs.first()) {
                Some(run) => record.runs.push(Run { repeat, ..run.clone() }),
                None => record.skipped.push(lost.skip(Refusal { broke: true, reason: failure.text(), is_last: true })),
            }
            outlet.conclude(record, Vec::new())
        });
        let failure = self.starter.name(step).and_then(|_| in_place(self.arguments, case, group, Some(logbook))).err();
        let is_last = failure.as_ref().is_some_and(|failure| failure.exit == Exit::Broke);
        Ending {
            runs: kept.get().cloned().unwrap_or_default(),
            failure,
            is_last,
            floors: Vec::new(),
            was_killed: false,
        }
    }
}

/// Runs this rank's part of an MPI case in this process. Collective.
pub(super) fn in_place(
    arguments: &Arguments,
    case: &Case,
    group: &Group,
    logbook: Option<Logbook>,
) -> Result<(), Failure> {
    let job = benchmarks::parse(case.benchmark, "ferry".into(), arguments.words(case).split_off(1));
    let job = job.map_err(|error| Failure::new(Exit::Unavailable, usage_cause(&error)))?;
    mpi::in_place(group, |pair| sweep::take_part(pair, &job, logbook))
}

/// Converts an outcome into the run and whether it is the last one, or into the reason that there is no run.
fn settle(Ending { mut runs, failure, is_last, .. }: Ending) -> Result<(Run, bool), Refusal> {
    let refusal = failure.map(|failure| Refusal {
        broke: failure.exit != Exit::Unavailable || is_last,
        reason: failure.text(),
        is_last,
    });
    match (runs.pop(), refusal) {
        // A run that failed after it wrote its record must not count as passed.
        (Some(run), refusal) => {
            Ok((Run { error: run.error.or(refusal.map(|refusal| refusal.reason)), ..run }, is_last))
        }
        (None, refusal) => Err(refusal.expect("a run that left no record has failed")),
    }
}
