//! Implements `--repeat` for a benchmark: runs the same command line several times in new processes, and merges the
//! results into one record.

use std::env;

use ferrybench_results::printed;
use ferrybench_results::record::{Record, Run};
use itertools::Itertools;

use crate::company::Company;
use crate::failure::{Exit, Failure};
use crate::job::Job;
use crate::logbook::last_windows;
use crate::record_files::RecordFiles;
use crate::starter::Starter;
use crate::{fresh, stdout};

/// Runs all repeats of `job`, and returns the exit code. Collective.
pub(crate) fn run(job: &Job) -> u8 {
    Company::of(job).start_runs(
        &|_| fresh::this_program(env::args_os().skip(1)),
        |_, _| false,
        false,
        |starter| lead(job, starter),
    )
}

/// Starts the repeats from rank 0 and saves their record. Stops at the first repeat that fails.
fn lead(job: &Job, starter: Starter) -> Result<(), Failure> {
    let files = RecordFiles::open(job)?;
    let (mut runs, mut outcome, mut unprinted) = (Vec::new(), Ok(()), Vec::new());
    for repeat in 1..=job.repeats {
        if repeat > 1 {
            files.draft(|| Record::new(runs.clone()));
        }
        let ending = starter.run(0);
        if ending.was_killed {
            unprinted = end_of_table(job, &ending.runs);
        }
        runs.extend(ending.runs.into_iter().map(|run| Run { repeat, ..run }));
        if let Some(failure) = ending.failure {
            // Mark the record as incomplete, so that the repeats so far are not mistaken for all of them. A record with
            // corrupted data is already marked as failed.
            let is_short = |last: &&mut Run| last.complete && last.repeat < job.repeats && failure.exit != Exit::Found;
            if let Some(last) = runs.last_mut().filter(is_short) {
                let why =
                    [format!("repeat {} measured nothing", last.repeat + 1)].iter().chain(&failure.messages).join(": ");
                (last.complete, last.error) = (false, Some(why));
            }
            outcome = Err(failure);
            break;
        }
    }
    drop(starter);
    let written = if runs.is_empty() { Ok(()) } else { files.write(&Record::new(runs)) };
    Failure::of_all([outcome, written, stdout::print_lines(unprinted)])
}

/// Returns the lines that a killed child run could not print: its pending `-V` table and the `INCOMPLETE` comment.
fn end_of_table(job: &Job, runs: &[Run]) -> Vec<String> {
    let windows = if job.varies_window { last_windows(runs, job.prints_rate) } else { Vec::new() };
    let why = runs.last().and_then(|run| run.error.as_ref());
    windows.into_iter().chain(why.map(|why| printed::comment(&format!("INCOMPLETE: {why}")))).collect()
}
