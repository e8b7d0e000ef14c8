//! `--repeat` on one benchmark: its command line again and again, into one record.

use std::env;

use ferrybench_results::record::{Record, Run};

use crate::arguments::Job;
use crate::failure::Failure;
use crate::fresh;
use crate::record_files::RecordFiles;

/// Stops at the first run that fails.
pub(crate) fn run(job: &Job) -> Result<(), Failure> {
    let files = RecordFiles::open(job)?;
    let (mut runs, mut outcome) = (Vec::new(), Ok(()));
    for repeat in 1..=job.repeats {
        let ending = fresh::run(env::args_os().skip(1), false);
        runs.extend(ending.run.map(|run| Run { repeat, ..run }));
        if let Some(failure) = ending.failure {
            outcome = Err(failure);
            break;
        }
    }
    let written = if runs.is_empty() { Ok(()) } else { files.write(&Record::new(runs)) };
    Failure::of_all([outcome, written])
}
