//! The worker process of `ferry verify`: one rank that runs the cells of a request and reports events to the
//! supervisor.

use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::time::Instant;

use ferrybench_harness::hunt::{Hunter, Quarry, Round};
use ferrybench_harness::{Error, Site};
use ferrybench_ranks::Group;
use itertools::Itertools;

use super::arguments::ENV;
use super::errand::{Errand, News, Task};
use crate::company::Company;
use crate::failure::{Exit, Failure};
use crate::headcount::Headcount;
use crate::shells::Shells;
use crate::{errands, fresh};

/// Runs the `encoded` request, and returns the exit code.
pub(super) fn run(word: &str) -> u8 {
    let errand =
        Errand::read(word).filter(|errand| errand.cells.iter().all(|cell| cell.read(errand.self_test).is_ok()));
    let Some(errand) = errand else {
        return Failure::usage("the hunt was started by another release of ferrybench").report();
    };
    if errand.cells[0].variables().any(|(name, value)| env::var_os(name).as_deref() != value.map(OsStr::new)) {
        return restart(errand).report();
    }
    let (start, shells, mpi) = (Instant::now(), &Shells::default(), errand.cells[0].mpi());
    Company { shells, timeout: errand.timeout, terms: Vec::new(), size: Headcount::Pair, mpi }.take_part(|group| {
        if group.rank() == 0 && fresh::is_this_run() {
            fresh::end_with_starter().map_err(fresh::cannot_start)?;
        }
        let on_progress: fn() = if group.rank() == 0 { errands::keep_alive } else { || () };
        take_part(group, &errand, start, on_progress, &mut |news| {
            // The write fails only if the supervisor is gone, so there is no reason to continue.
            if group.rank() == 0 && errands::tell(&news).is_err() {
                process::exit(Exit::Broke as i32);
            }
        })
    })
}

/// Runs the cells of `request` and passes each event to `emit`. The request's duration counts from `start`. Collective.
pub(super) fn take_part(
    group: &Group,
    errand: &Errand,
    start: Instant,
    on_progress: fn(),
    tell: &mut dyn FnMut(News),
) -> Result<(), Failure> {
    let cells: Vec<_> =
        errand.cells.iter().map(|cell| cell.read(errand.self_test)).try_collect().map_err(Failure::usage)?;
    hunt(group, errand, &cells, start, on_progress, tell).map_err(|error| {
        error.announce(group);
        tell(News::Stopped { unavailable: error.is_unavailable(), reason: error.to_string() });
        Failure::from(&error)
    })
}

/// Executes this program again with the environment variables of `--vary` set, and returns only on failure. Many
/// launchers forward only some variables, and a library may read its variables as soon as it is loaded.
fn restart(mut errand: Errand) -> Failure {
    let mut command = match env::current_exe() {
        Ok(program) => Command::new(program),
        Err(error) => return fresh::cannot_start(error),
    };
    errand.set_variables(&mut command);
    errand.cells.iter_mut().for_each(|cell| cell.0.retain(|name, _| !name.starts_with(ENV)));
    fresh::cannot_start(command.args(errand.words()).exec())
}

fn hunt(
    group: &Group,
    errand: &Errand,
    cells: &[(Site, Quarry)],
    start: Instant,
    on_progress: fn(),
    tell: &mut dyn FnMut(News),
) -> Result<(), Error> {
    let hunter = Hunter::place(group, &cells[0].0, on_progress)?;
    tell(News::Placed);
    for ((_, quarry), left) in cells.iter().zip_eq((1..=cells.len() as u32).rev()) {
        let again;
        let round = match &errand.task {
            Task::First => Round::First,
            Task::Sequel(time) => Round::Until(Instant::now() + time.saturating_sub(start.elapsed()) / left),
            Task::Again(trials) => {
                again = trials.iter().filter_map(|(trial, runs)| Some((trial.parse().ok()?, *runs))).collect_vec();
                Round::Again(&again)
            }
        };
        let cell = hunter.hunt(quarry, errand.seed, round, &mut |cell| tell(News::Standing(cell.clone())))?;
        tell(News::Done(cell));
    }
    Ok(())
}
