//! The worker process of `ferry doctor`, which runs the steps that may crash or hang.

use std::process;

use ferrybench_doctor::gather::Probe;
use serde::{Deserialize, Serialize};

use super::trials::Series;
use crate::company::Company;
use crate::failure::{Exit, Failure, conclude};
use crate::headcount::Headcount;
use crate::shells::Shells;
use crate::{errands, fresh};

/// The work that a doctor worker is asked to do.
#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    /// Collect the inventory of this rank's devices.
    Devices(Probe),
    /// Try some transports between two ranks.
    Trials(Box<Series>),
}

/// Runs the `encoded` request, and returns the exit code.
pub(super) fn run(word: &str) -> u8 {
    let end_with_starter = || fresh::end_with_starter().map_err(fresh::cannot_start);
    match errands::decode(word) {
        Some(Errand::Devices(probe)) => conclude(&end_with_starter().map(|()| probe.run(&mut |step| tell(&step)))),
        Some(Errand::Trials(series)) if !series.transports.is_empty() => {
            let (shells, timeout) = (&Shells::default(), series.timeout);
            Company { shells, timeout, terms: Vec::new(), size: Headcount::Pair, mpi: None }.take_part(|pair| {
                let is_heard = pair.rank() == 0;
                // Rank 1 needs this too, because it cannot exit by itself if a library hangs while it is being loaded.
                end_with_starter()?;
                series.run(pair, &mut |trial| _ = is_heard.then(|| tell(&trial))).map_err(|error| Failure::from(&error))
            })
        }
        _ => Failure::usage("the doctor was started by another release of ferrybench").report(),
    }
}

fn tell(news: &impl Serialize) {
    // The write fails only if the supervisor is gone, so there is no reason to continue.
    if errands::tell(news).is_err() {
        process::exit(Exit::Broke as i32);
    }
}
