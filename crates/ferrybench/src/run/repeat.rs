//! Implements `--repeat` for a benchmark: runs the same command line several times in new processes, and merges the
//! results into one record.

use std::env;

use ferrybench_record::{Record, Run};
use itertools::Itertools;

use super::rank_context::RankContext;
use super::recorder::last_window_table;
use crate::child::{Supervisor, respawn};
use crate::cli::BenchmarkJob;
use crate::output::{RecordFiles, stdout};
use crate::shutdown::failure::{Exit, Failure};

/// Runs all repeats of `job`, and returns the exit code. Collective.
pub(crate) fn run(job: &BenchmarkJob) -> u8 {
    RankContext::for_job(job).supervise(
        &|_| respawn::child_command(env::args_os().skip(1)),
        |_, _| false,
        false,
        |supervisor| run_root(job, supervisor),
    )
}

/// Starts the repeats from rank 0 and saves their record. Stops at the first repeat that fails.
fn run_root(job: &BenchmarkJob, supervisor: Supervisor) -> Result<(), Failure> {
    let files = RecordFiles::open(job)?;
    let (mut runs, mut outcome, mut unprinted) = (Vec::new(), Ok(()), Vec::new());
    for repeat in 1..=job.repeats {
        if repeat > 1 {
            files.checkpoint(|| Record::new(runs.clone()));
        }
        let child = supervisor.run(0);
        if child.was_killed {
            unprinted = unprinted_lines(job, &child.runs);
        }
        runs.extend(child.runs.into_iter().map(|run| Run { repeat, ..run }));
        if let Some(failure) = child.failure {
            // Mark the record as incomplete, so that the repeats so far are not mistaken for all of them. A record with
            // corrupted data is already marked as failed.
            let lacks_repeats =
                |last: &&mut Run| last.complete && last.repeat < job.repeats && failure.exit != Exit::CheckFailed;
            if let Some(last) = runs.last_mut().filter(lacks_repeats) {
                let why =
                    [format!("repeat {} measured nothing", last.repeat + 1)].iter().chain(&failure.messages).join(": ");
                (last.complete, last.error) = (false, Some(why));
            }
            outcome = Err(failure);
            break;
        }
    }
    drop(supervisor);
    let written = if runs.is_empty() { Ok(()) } else { files.write(&Record::new(runs)) };
    Failure::merge([outcome, written, stdout::print_lines(unprinted)])
}

/// Returns the lines that a killed child run could not print: its pending `-V` table and the `INCOMPLETE` comment.
fn unprinted_lines(job: &BenchmarkJob, runs: &[Run]) -> Vec<String> {
    let windows = if job.varies_window { last_window_table(runs, job.prints_rate) } else { Vec::new() };
    let why = runs.last().and_then(|run| run.error.as_ref());
    windows
        .into_iter()
        .chain(why.map(|why| ferrybench_record::text::comment_line(&format!("INCOMPLETE: {why}"))))
        .collect()
}
