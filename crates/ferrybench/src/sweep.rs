//! Runs a benchmark over all its message sizes. Every rank measures, and rank 0 records the results.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, PoisonError};

use ferrybench_harness::{Bench, Error, Plan, Venue};
use ferrybench_ranks::{Group, launcher_rank};
use ferrybench_results::record::{Mismatch, Run};
use itertools::Itertools;

use crate::company::Company;
use crate::doubts;
use crate::failure::{Exit, Failure};
use crate::interruption;
use crate::job::Job;
use crate::logbook::Logbook;
use crate::mpi;
use crate::rites::LastRites;

/// The recorder of rank 0, or `None` on other ranks. It is shared with the thread that closes it on a signal or when
/// MPI hangs.
#[derive(Clone)]
struct Log(Option<Arc<Mutex<Logbook>>>);

/// Connects the ranks, runs `job` and returns the exit code. Collective.
pub(crate) fn run(job: &Job) -> u8 {
    Company::of(job).take_part(|group| {
        let logbook = (group.rank() == 0).then(|| Logbook::open(job)).transpose();
        take_part(group, job, logbook.inspect_err(|failure| group.abort(false, failure.text()))?)
    })
}

/// Places the ranks of `group` and runs every sweep of `job`, until one fails. Only rank 0 has a `recorder`.
/// Collective.
pub(crate) fn take_part(group: &Group, job: &Job, logbook: Option<Logbook>) -> Result<(), Failure> {
    let log = Log(logbook.map(|logbook| Arc::new(logbook.into())));
    let spare = log.clone();
    let _rites = LastRites::new(move |failure| spare.with(|logbook| logbook.close(Some(failure))).unwrap_or(Ok(())));

    let venue = Venue::new(group, &job.plan().site).inspect_err(|error| error.announce(group));
    // The placed ranks are not dropped on failure, because closing the pair's connection would hide the real error from
    // the other rank.
    let mut venue = ManuallyDrop::new(venue.map_err(|error| Failure::from(&error))?);
    let mut sweeps = (1..=job.repeats_in_place()).cartesian_product(&job.plans);
    let outcome = sweeps.try_for_each(|(repeat, plan)| match sweep(&venue, job, plan, repeat, &log) {
        Ok(wrong) if wrong.is_empty() => Ok(()),
        Ok(wrong) => Err(Failure { exit: Exit::Found, messages: wrong.iter().map(ToString::to_string).collect() }),
        Err(error) => {
            venue.announce(&error);
            Err(Failure::from(&error))
        }
    });
    venue.release();
    interruption::take_over();
    let closed = log.with(|logbook| logbook.close(outcome.as_ref().err()));
    Failure::of_all([outcome].into_iter().chain(closed))
}

/// Runs one plan over its sizes. Returns the data mismatches that ended the sweep, if any. Collective.
fn sweep(venue: &Venue, job: &Job, plan: &Plan, repeat: u32, log: &Log) -> Result<Vec<Mismatch>, Error> {
    let set_up = Bench::set_up(venue, plan).inspect_err(|_| _ = log.with(|logbook| logbook.miss(repeat, plan)));
    let (bench, mut run, paths) = set_up?;
    let is_launched = launcher_rank().is_some() && job.shells.shell().is_none();
    run.notes.extend((is_launched && !plan.settings.is_mpi()).then(|| mpi::NOT_MEASURED.into()));
    run.notes.extend((job.repeats_in_place() > 1).then(|| mpi::SHARED_PROCESSES.into()));
    run.warnings.extend(job.warnings.iter().map(ToString::to_string));
    log.with(|logbook| logbook.begin(Run { repeat, ..run }, &paths));

    let (mut sizes, mut other_runs) = (plan.sizes(), Vec::new());
    let outcome = measure(venue, bench, &mut sizes, log, &mut other_runs);
    let complete = outcome.is_ok() && sizes.next().is_none();
    let late_warnings = |run: &Run| {
        other_runs.retain(|warning| !run.warnings.contains(warning));
        other_runs.into_iter().chain(doubts::about(run, job)).collect()
    };
    log.with(|logbook| logbook.end(complete, late_warnings));
    outcome
}

/// Measures and records `sizes` until one fails validation, and returns its mismatches. After each size, `other_runs`
/// is set to the warnings about other ferrybench runs on the same nodes. Collective.
fn measure(
    venue: &Venue,
    bench: Bench,
    sizes: impl Iterator<Item = usize>,
    log: &Log,
    other_runs: &mut Vec<String>,
) -> Result<Vec<Mismatch>, Error> {
    // The buffers are leaked on failure: freeing them waits for the GPU, which may hang, and exiting does not.
    let mut bench = ManuallyDrop::new(bench);
    for size in sizes {
        let row = bench.measure(size)?;
        let wrong = row.verification.mismatches.clone();
        log.with(|logbook| logbook.add(row));
        if !wrong.is_empty() {
            return Ok(wrong);
        }
        *other_runs = venue.other_runs()?;
    }
    ManuallyDrop::into_inner(bench).finish().map(|()| Vec::new())
}

impl Log {
    /// Calls `work` with the locked recorder. Returns `None` on ranks other than rank 0.
    fn with<T>(&self, work: impl FnOnce(&mut Logbook) -> T) -> Option<T> {
        Some(work(&mut self.0.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}
