//! A process that does a part of the examination.

use std::process;

use ferrybench_doctor::gather::Probe;
use serde::{Deserialize, Serialize};

use super::trials::Series;
use crate::company::Company;
use crate::failure::{Exit, Failure, conclude};
use crate::headcount::Headcount;
use crate::shells::Shells;
use crate::{errands, fresh};

#[derive(Serialize, Deserialize)]
pub(super) enum Errand {
    Devices(Probe),
    Trials(Box<Series>),
}

/// Returns the exit code.
pub(super) fn run(word: &str) -> u8 {
    let end_with_starter = || fresh::end_with_starter().map_err(fresh::cannot_start);
    match errands::decode(word) {
        Some(Errand::Devices(probe)) => conclude(&end_with_starter().map(|()| probe.run(&mut |step| tell(&step)))),
        Some(Errand::Trials(series)) if !series.transports.is_empty() => {
            let (shells, timeout) = (&Shells::default(), series.timeout);
            Company { shells, timeout, terms: Vec::new(), size: Headcount::Pair, mpi: None }.take_part(|pair| {
                let is_heard = pair.rank() == 0;
                // Rank 1 too: inside a library that hangs as it loads, it could not even exit.
                end_with_starter()?;
                series.run(pair, &mut |trial| _ = is_heard.then(|| tell(&trial))).map_err(|error| Failure::from(&error))
            })
        }
        _ => Failure::usage("the doctor was started by another release of ferrybench").report(),
    }
}

fn tell(news: &impl Serialize) {
    // Nobody is left to tell.
    if errands::tell(news).is_err() {
        process::exit(Exit::Broke as i32);
    }
}
