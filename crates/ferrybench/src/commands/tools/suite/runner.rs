//! Runs a suite from rank 0: first each case (one benchmark, buffer pair and transport) in new processes, then the raw
//! copy measurements of `ferry limits`, and last the MPI cases, which must run in this process.
//!
//! On more than two ranks, the pt2pt cases and the raw copies run on one pair, and the collectives on all ranks.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use ferrybench_bootstrap::Group;
use ferrybench_harness::suite::{SkipReason, SuiteCase};
use ferrybench_harness::{BufferLocation, Plan, suite};
use ferrybench_record::labels::is_gpu_initiated;
use ferrybench_record::{Note, Record, Run, SuiteStatus};
use ferrybench_transport::MPI;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::arguments::SuiteArgs;
use super::result_writer::ResultWriter;
use crate::child::{ChildOutcome, Supervisor};
use crate::commands::tools::progress::RunProgress;
use crate::run::{Recorder, mpi, sweep};
use crate::shutdown::{Exit, Failure, ShutdownHook};

/// The next run to start, which rank 0 broadcasts to the other ranks.
#[derive(Serialize, Deserialize)]
pub(super) enum SuiteStep {
    /// The run that checks `--require`.
    PlacementCheck,
    /// A benchmark run. The value is an index into the suite's cases.
    Case(usize),
    /// A raw copy measurement. The value is an index into [`BufferLocation::PAIRS`].
    RawCopy(usize),
}

pub(super) struct SuiteRunner<'a> {
    pub(super) arguments: &'a SuiteArgs,
    pub(super) cases: &'a [SuiteCase],
    pub(super) supervisor: Supervisor<'a, SuiteStep>,
    pub(super) writer: &'a Arc<ResultWriter>,
}

impl SuiteRunner<'_> {
    /// Runs the whole suite. Returns the record (all results), and the failures of the raw copy measurements.
    pub(super) fn measure(self) -> (Record, Vec<Failure>) {
        let ranks = self.supervisor.group.map_or(Plan::RANKS_PER_PAIR, Group::size);
        let wanted = self.cases.iter().filter(|case| self.arguments.is_wanted_on(case, ranks));
        let wanted = wanted.filter(|case| !case.is_pageable || mpi::get().is_ok());
        let (over_mpi, builtin): (Vec<_>, Vec<_>) = wanted.cloned().partition(|case| case.transport == MPI);
        let repeats = self.arguments.repeat.map(|repeats| repeats as u32);
        let [builtin, over_mpi] = [builtin, over_mpi].map(|cases| suite::schedule(&cases, repeats));
        let (mut record, progress) = (Record::new(Vec::new()), RunProgress::new());
        record.suite = Some(SuiteStatus { complete: false });
        let run = |record: &mut Record, schedule: Vec<(SuiteCase, u32)>, later: usize| {
            suite::run(record, schedule, |case, repeat, remaining, so_far| {
                let count = if repeat > 1 || repeats > Some(1) { format!(", repeat {repeat}") } else { String::new() };
                progress.start(&format!("{}{count}", case.name()), remaining + later);
                self.writer.checkpoint(so_far);
                let (started, child) = (Instant::now(), self.run_case(case, repeat, so_far));
                if !child.failure.as_ref().is_some_and(Failure::is_unavailable) {
                    progress.end(started.elapsed());
                }
                into_run(child).map(|(run, ends_suite)| (with_note(run, self.pair_note(case)), ends_suite))
            })
        };
        let mut failures = Vec::new();
        // If the raw copy measurements end the suite early, the first MPI case is still attempted, so that the record
        // shows it as aborted.
        let complete = run(&mut record, builtin, over_mpi.len())
            && (self.measure_raw_copies(&mut record, &mut failures) || (mpi::get().is_ok() && !over_mpi.is_empty()))
            && run(&mut record, over_mpi, 0);
        record.suite = Some(SuiteStatus { complete });
        (record, failures)
    }

    /// Measures the raw copy results of each buffer pair that has a host-initiated result, and returns whether further
    /// runs can start. Raw copies are unavailable between nodes. They are skipped with `--touch`, because they do not
    /// write and read the messages as the benchmarks then do.
    fn measure_raw_copies(&self, record: &mut Record, failures: &mut Vec<Failure>) -> bool {
        for (number, pair) in BufferLocation::PAIRS.map(|pair| pair.iter().join(" ")).into_iter().enumerate() {
            let needs_raw_copy =
                |run: &Run| run.buffers == pair && !run.has_aborted() && !is_gpu_initiated(&run.params);
            if self.arguments.touch || !record.runs.iter().any(needs_raw_copy) {
                continue;
            }
            self.writer.checkpoint(record);
            let child = self.supervisor.run(SuiteStep::RawCopy(number));
            record.raw_copies.extend(child.raw_copies);
            if let Some(failure) = child.failure.filter(|failure| !failure.is_unavailable()) {
                failures.push(failure.with_context(&format!("the raw copies of {pair}")));
            }
            if child.stops_further_runs {
                return false;
            }
        }
        true
    }

    /// Returns the note that names the two ranks of a case, if the job has others that take no part in it.
    fn pair_note(&self, case: &SuiteCase) -> Option<Note> {
        self.writer.pair_note.clone().filter(|_| !case.workload().uses_all_ranks())
    }

    /// Runs one case: in this process if it uses MPI, and otherwise as a child run.
    fn run_case(&self, case: &SuiteCase, repeat: u32, so_far: &Record) -> ChildOutcome {
        let step = SuiteStep::Case(self.cases.iter().position(|listed| listed == case).expect("a listed case"));
        let Some(group) = self.supervisor.group.filter(|_| case.transport == MPI) else {
            return self.supervisor.run(step);
        };
        let runs = Arc::new(OnceLock::<Vec<Run>>::new());
        let (writer, mut record, current, saved) = (self.writer.clone(), so_far.clone(), case.clone(), runs.clone());
        let pair_note = self.pair_note(case);
        // This hook saves the suite if MPI hangs or a signal arrives. Hooks run newest first, so by then the hook of
        // `sweep::run_rank` has stored the unfinished run in `saved`.
        let _hook = ShutdownHook::new(move |failure| {
            match saved.get().and_then(|runs| runs.first()) {
                Some(run) => record.runs.push(with_note(Run { repeat, ..run.clone() }, pair_note)),
                None => record.skipped.push(current.skip(skip_reason(failure, true))),
            }
            writer.finish(record, Vec::new())
        });
        let run = |_| run_in_process(self.arguments, case, group, Some(Recorder::quiet(runs.clone())));
        let failure = self.supervisor.broadcast_case(step).and_then(run).err();
        let stops_further_runs = failure.as_ref().is_some_and(|failure| failure.exit == Exit::RuntimeError);
        let runs = runs.get().cloned().unwrap_or_default();
        ChildOutcome { runs, failure, stops_further_runs, ..Default::default() }
    }
}

/// Runs this rank's part of an MPI case in this process. Collective.
pub(super) fn run_in_process(
    arguments: &SuiteArgs,
    case: &SuiteCase,
    group: &Group,
    recorder: Option<Recorder>,
) -> Result<(), Failure> {
    let on_all_ranks = case.workload().uses_all_ranks();
    let ranks = if on_all_ranks { group.size() } else { Plan::RANKS_PER_PAIR };
    let job = case.workload().why_unable_to_run(case.buffers, ranks).map_or_else(|| arguments.job(case, ranks), Err);
    let job = job.map_err(Failure::unavailable)?;
    // The sweep leaves out the sizes above the memory limit. If that leaves none, the case is skipped and not aborted.
    job.plan().within_memory_limit(ranks).map_err(Failure::unavailable)?;
    mpi::run_in_process(group, on_all_ranks, |members| sweep::run_rank(members, &job, recorder))
}

fn with_note(mut run: Run, note: Option<Note>) -> Run {
    run.notes.extend(note);
    run
}

/// Returns the child's run and whether the suite must stop after it, or else the reason why the child produced no run.
fn into_run(outcome: ChildOutcome) -> Result<(Run, bool), SkipReason> {
    let ChildOutcome { mut runs, failure, stops_further_runs: ends_suite, .. } = outcome;
    // A run that failed after it wrote its record must not count as passed.
    if let Some(run) = runs.pop() {
        return Ok((Run { error: run.error.or(failure.as_ref().map(Failure::text)), ..run }, ends_suite));
    }
    Err(skip_reason(&failure.expect("a run that left no record has failed"), ends_suite))
}

fn skip_reason(failure: &Failure, ends_suite: bool) -> SkipReason {
    let failed = !failure.is_unavailable() || ends_suite;
    SkipReason { failed, reason: failure.text(), cause: failure.cause(), ends_suite }
}
