//! Runs a benchmark over its sizes. Every rank does so, and rank 0 keeps the logbook.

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

/// Rank 0's logbook, which another thread has to close on a signal, or if MPI does not come back.
#[derive(Clone)]
struct Log(Option<Arc<Mutex<Logbook>>>);

/// Returns the exit code.
pub(crate) fn run(job: &Job) -> u8 {
    Company::of(job).take_part(|group| {
        let logbook = (group.rank() == 0).then(|| Logbook::open(job)).transpose();
        take_part(group, job, logbook.inspect_err(|failure| group.abort(false, failure.text()))?)
    })
}

pub(crate) fn take_part(group: &Group, job: &Job, logbook: Option<Logbook>) -> Result<(), Failure> {
    let log = Log(logbook.map(|logbook| Arc::new(logbook.into())));
    let spare = log.clone();
    let _rites = LastRites::new(move |failure| spare.with(|logbook| logbook.close(Some(failure))).unwrap_or(Ok(())));

    let venue = Venue::new(group, &job.plan().site).inspect_err(|error| error.announce(group));
    // Its pair must not hang up on a rank that has yet to hear why.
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

/// Returns the wrong data that ended it, if any did.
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

/// Adds rows until the sizes end or one fails its checks. Keeps the warnings about `other_runs` up to date.
fn measure(
    venue: &Venue,
    bench: Bench,
    sizes: impl Iterator<Item = usize>,
    log: &Log,
    other_runs: &mut Vec<String>,
) -> Result<Vec<Mismatch>, Error> {
    // Freeing buffers waits for the GPU, which may be what broke. The process's exit waits for nothing.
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
    fn with<T>(&self, work: impl FnOnce(&mut Logbook) -> T) -> Option<T> {
        Some(work(&mut self.0.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}
