//! `ferry verify`: a stress test that looks for data corruption and classifies it.
//!
//! This process starts workers that move the data, so that a crash loses one cell and not the whole test. The exception
//! is MPI under a launcher, which has to run in this process.

mod arguments;
mod errand;
mod grid;
mod outlet;
mod progress;
mod replay;
mod rounds;
mod worker;

use std::process::Command;
use std::sync::Arc;
use std::time::Instant;
use std::{env, io};

use ferrybench_ranks::Group;
use ferrybench_results::hunt::{Axis, Cell, Hunt};
use itertools::Itertools;

pub(crate) use self::arguments::Arguments;
use self::arguments::{ENV, TRANSPORT};
use self::errand::Errand;
use self::grid::{Grid, Setup};
use self::outlet::Outlet;
use self::progress::Progress;
use self::rounds::{Order, Rounds};
use crate::company::Company;
use crate::failure::{Failure, warn};
use crate::headcount::Headcount;
use crate::mpi::{self, Wish};
use crate::network_options::MPI_LIBRARY;
use crate::record_files::RecordFiles;
use crate::starter::Starter;
use crate::{fresh, refusal};

/// Runs `ferry verify` or one of its workers, and returns the exit code.
pub(super) fn run(arguments: &Arguments) -> u8 {
    if let Some(errand) = &arguments.internal_errand {
        return worker::run(errand);
    }
    let grid = match Grid::of(arguments) {
        Ok(grid) => grid,
        Err(why) => return refusal::decline_for(&why),
    };
    if arguments.shells.connects() && arguments.json.is_some() {
        warn("--json has no effect with --connect: the listener writes the record");
    }
    // Open no GPU for MPI: a GPU that this process holds might be unavailable to the cells of other transports.
    let mpi = grid
        .cells
        .iter()
        .find_map(Setup::mpi)
        .filter(|_| arguments.launch.is_none() && arguments.shells.shell().is_none());
    let (terms, mpi) = (terms(arguments, &grid), mpi.map(|wish| Wish { site: None, ..wish }));
    let in_place = |order: &Order, group: &Group| {
        let over_mpi =
            Some(errand(arguments, &grid, order)).filter(|errand| errand.cells.iter().any(|cell| cell.mpi().is_some()));
        over_mpi
            .map(|errand| {
                mpi::in_place(group, |pair| worker::take_part(pair, &errand, Instant::now(), || (), &mut drop))
            })
            .is_some()
    };
    let company = Company { shells: &arguments.shells, timeout: arguments.timeout, terms, size: Headcount::Pair, mpi };
    company.start_runs(&|order| command(arguments, &grid, order), in_place, true, |starter| {
        lead(arguments, &grid, starter)
    })
}

/// Returns the options that must be equal on both ranks, as names and values.
fn terms(arguments: &Arguments, grid: &Grid) -> Vec<(String, Option<String>)> {
    let axes = grid.axes.iter().map(|axis| format!("{}={}", axis.name, axis.values.join(","))).join(" by ");
    let own = [
        ("the benchmark", Some(if arguments.self_test { "verify --self-test" } else { "verify" }.into())),
        ("the grid", Some(axes)),
        ("duration", Some(arguments.duration.as_secs_f64().to_string())),
        ("seed", arguments.seed.map(|seed| seed.to_string())),
        arguments.each.network.profile_term(),
    ];
    own.into_iter().chain(arguments.each.shared()).map(|(name, value)| (name.into(), value)).collect()
}

/// Builds the worker request for a batch from this rank's own options.
fn errand(arguments: &Arguments, grid: &Grid, order: &Order) -> Errand {
    Errand {
        cells: order.cells.iter().filter_map(|&number| grid.cells.get(number).cloned()).collect(),
        seed: order.seed,
        task: order.task.clone(),
        self_test: arguments.self_test,
        timeout: arguments.timeout,
    }
}

/// Returns the command that starts the worker for a batch, through the `--launch` command if there is one.
fn command(arguments: &Arguments, grid: &Grid, order: &Order) -> io::Result<Command> {
    let errand = errand(arguments, grid, order);
    let mut command = match &arguments.launch {
        Some(launcher) => {
            let mut command = Command::new(&launcher.words[0]);
            command.args(&launcher.words[1..]).arg(env::current_exe()?).args(errand.words());
            command
        }
        None => fresh::this_program(errand.words())?,
    };
    errand.set_variables(&mut command);
    Ok(command)
}

/// Runs the whole stress test from rank 0, and prints and saves the result.
fn lead(arguments: &Arguments, grid: &Grid, starter: Starter<Order>) -> Result<(), Failure> {
    if starter.group.is_some() && arguments.launch.is_some() {
        return Err(Failure::usage("--launch starts the ranks itself, so run this once and not under a launcher"));
    }
    let is_read_at_start = |axis: &&Axis| axis.name.starts_with(ENV) || axis.name == MPI_LIBRARY;
    if let Some(axis) =
        grid.axes.iter().find(is_read_at_start).filter(|_| starter.group.is_some() && mpi::running().is_ok())
    {
        return Err(Failure::usage(format!(
            "MPI starts once for each launch, so {} cannot be varied in one; run this without the launcher, \
             and give it that as --launch 'mpirun -np 2'",
            axis.name
        )));
    }
    let files = RecordFiles::named(&arguments.json, &None)?;
    let varied = arguments.vary.iter().filter(|axis| axis.name == TRANSPORT).flat_map(|axis| &axis.values);
    let named = arguments.transport.iter().chain(varied).unique().cloned().collect();
    if !arguments.self_test && grid.cells.iter().any(|cell| cell.options().any(|(name, _)| name == "inject")) {
        warn("a fault is planted (--inject), so this hunt says nothing about the machine");
    }

    let (outlet, mut hunt) = (&Arc::new(Outlet { files, named, start: Instant::now() }), blank(arguments, grid));
    let duration = Some(arguments.duration).filter(|_| !arguments.self_test);
    let apart = arguments.launch.is_some() || grid.axes.iter().any(|axis| axis.name.starts_with(ENV));
    let (progress, errand) =
        (Progress::new(grid.cells.len(), duration), &|order: &Order| errand(arguments, grid, order));
    let rounds = Rounds { hunt: &mut hunt, grid, starter, errand, outlet, apart, timeout: arguments.timeout, progress };
    let led = rounds.run(duration.map(|time| outlet.start + time));
    outlet.conclude(hunt, led)
}

/// Returns the record of a stress test in which no cell has run yet.
fn blank(arguments: &Arguments, grid: &Grid) -> Hunt {
    let cell = |setup: &Setup| Cell {
        settings: grid.axes.iter().map(|axis| (axis.name.clone(), setup.0[&axis.name].clone())).collect(),
        not_a_result: setup.read(false).ok().and_then(|(_, quarry)| quarry.disclaimer()),
        planted: setup.planted().filter(|_| arguments.self_test),
        ..Cell::default()
    };
    let launch = arguments.launch.as_ref().map(|launcher| ("launch".into(), launcher.text.clone()));
    Hunt {
        error: None,
        version: env!("CARGO_PKG_VERSION").into(),
        started: format!("{:.0}", jiff::Timestamp::now()),
        seed: arguments.seed.map_or_else(|| fastrand::u32(..), |seed| seed as u32),
        duration_s: arguments.duration.as_secs_f64(),
        elapsed_s: 0.0,
        self_test: arguments.self_test,
        options: grid.options.clone().into_iter().chain(launch).collect(),
        axes: grid.axes.clone(),
        cells: grid.cells.iter().map(cell).collect(),
    }
}
