//! `--repeat` on one benchmark: its command line again and again, into one record.

use std::env;

use ferrybench_results::record::{Record, Run};
use itertools::Itertools;

use crate::company::Company;
use crate::drafts::Drafts;
use crate::failure::Failure;
use crate::fresh::{self, Starter};
use crate::job::Job;
use crate::record_files::RecordFiles;

/// Returns the exit code.
pub(crate) fn run(job: &Job) -> u8 {
    Company::of(job).start_runs(
        &|_| fresh::this_program(env::args_os().skip(1)),
        |_, _| false,
        false,
        |starter| lead(job, starter),
    )
}

/// Stops at the first run that fails.
fn lead(job: &Job, starter: Starter) -> Result<(), Failure> {
    let files = RecordFiles::open(job)?;
    let (mut runs, mut outcome, mut drafts) = (Vec::new(), Ok(()), Drafts::new());
    for repeat in 1..=job.repeats {
        if repeat > 1 {
            files.draft(&mut drafts, || Record::new(runs.clone()));
        }
        let ending = starter.run(0);
        runs.extend(ending.runs.into_iter().map(|run| Run { repeat, ..run }));
        if let Some(failure) = ending.failure {
            // The repeats before it must not pass for all of them.
            if let Some(last) = runs.last_mut().filter(|last| last.repeat < repeat) {
                let why = [format!("repeat {repeat} measured nothing")].iter().chain(&failure.messages).join(": ");
                (last.complete, last.error) = (false, Some(why));
            }
            outcome = Err(failure);
            break;
        }
    }
    drop(starter);
    let written = if runs.is_empty() { Ok(()) } else { files.write(&Record::new(runs)) };
    Failure::of_all([outcome, written])
}
