//! `ferry verify`: a stress test that looks for data corruption and classifies it.
//!
//! This process starts workers that move the data, so that a crash loses one cell and not the whole test. The exception
//! is MPI under a launcher, which has to run in this process.

mod arguments;
mod grid;
mod progress;
mod replay;
mod request;
mod result_writer;
mod scheduler;
mod worker;

use std::process::Command;
use std::sync::Arc;
use std::time::Instant;
use std::{env, io};

use ferrybench_bootstrap::Group;
use ferrybench_record::stress::{StressAxis, StressCell, StressTest};
use itertools::Itertools;

pub(crate) use self::arguments::VerifyArgs;
use self::arguments::{ENV_PREFIX, TRANSPORT};
use self::grid::{CellSpec, Grid};
use self::progress::StressProgress;
use self::request::WorkerRequest;
use self::result_writer::ResultWriter;
use self::scheduler::{BatchRequest, Scheduler};
use crate::child::{Supervisor, respawn};
use crate::cli::{MPI_LIBRARY, RankRule};
use crate::commands::usage;
use crate::output::RecordFiles;
use crate::run::mpi::MpiConfig;
use crate::run::{RankContext, mpi};
use crate::shutdown::failure::{Failure, warn};

/// Runs `ferry verify` or one of its workers, and returns the exit code.
pub(super) fn run(arguments: &VerifyArgs) -> u8 {
    if let Some(request) = &arguments.internal_errand {
        return worker::run(request);
    }
    let grid = match Grid::new(arguments) {
        Ok(grid) => grid,
        Err(why) => return usage::report_message(&why),
    };
    if arguments.manual_launch.connects() && arguments.json.is_some() {
        warn("--json has no effect with --connect: the listener writes the record");
    }
    // Open no GPU for MPI: a GPU that this process holds might be unavailable to the cells of other transports.
    let mpi = grid
        .cells
        .iter()
        .find_map(CellSpec::mpi_config)
        .filter(|_| arguments.launch.is_none() && arguments.manual_launch.role().is_none());
    let (options_to_match, mpi) =
        (options_to_match(arguments, &grid), mpi.map(|config| MpiConfig { placement: None, ..config }));
    let in_process = |batch: &BatchRequest, group: &Group| {
        let over_mpi = Some(worker_request(arguments, &grid, batch))
            .filter(|request| request.cells.iter().any(|cell| cell.mpi_config().is_some()));
        over_mpi
            .map(|request| {
                mpi::run_in_process(group, |pair| worker::run_rank(pair, &request, Instant::now(), || (), &mut drop))
            })
            .is_some()
    };
    let context = RankContext {
        manual_launch: &arguments.manual_launch,
        timeout: arguments.timeout,
        options_to_match,
        rank_rule: RankRule::Two,
        mpi,
    };
    context.supervise(&|batch| worker_command(arguments, &grid, batch), in_process, true, |supervisor| {
        run_root(arguments, &grid, supervisor)
    })
}

/// Returns the options that must be equal on both ranks, as names and values.
fn options_to_match(arguments: &VerifyArgs, grid: &Grid) -> Vec<(String, Option<String>)> {
    let axes = grid.axes.iter().map(|axis| format!("{}={}", axis.name, axis.values.join(","))).join(" by ");
    let own = [
        ("the benchmark", Some(if arguments.self_test { "verify --self-test" } else { "verify" }.into())),
        ("the grid", Some(axes)),
        ("duration", Some(arguments.duration.as_secs_f64().to_string())),
        ("seed", arguments.seed.map(|seed| seed.to_string())),
        arguments.cell.network.profile_option(),
    ];
    own.into_iter().chain(arguments.cell.shared_options()).map(|(name, value)| (name.into(), value)).collect()
}

/// Builds the worker request for a batch from this rank's own options.
fn worker_request(arguments: &VerifyArgs, grid: &Grid, batch: &BatchRequest) -> WorkerRequest {
    WorkerRequest {
        cells: batch.cells.iter().filter_map(|&number| grid.cells.get(number).cloned()).collect(),
        seed: batch.seed,
        round: batch.round.clone(),
        self_test: arguments.self_test,
        timeout: arguments.timeout,
    }
}

/// Returns the command that starts the worker for a batch, through the `--launch` command if there is one.
fn worker_command(arguments: &VerifyArgs, grid: &Grid, batch: &BatchRequest) -> io::Result<Command> {
    let request = worker_request(arguments, grid, batch);
    let mut worker = match &arguments.launch {
        Some(launcher) => {
            let mut worker = Command::new(&launcher.args[0]);
            worker.args(&launcher.args[1..]).arg(env::current_exe()?).args(request.args());
            worker
        }
        None => respawn::child_command(request.args())?,
    };
    request.set_variables(&mut worker);
    Ok(worker)
}

/// Runs the whole stress test from rank 0, and prints and saves the result.
fn run_root(arguments: &VerifyArgs, grid: &Grid, supervisor: Supervisor<BatchRequest>) -> Result<(), Failure> {
    if supervisor.group.is_some() && arguments.launch.is_some() {
        return Err(Failure::usage("--launch starts the ranks itself, so run this once and not under a launcher"));
    }
    let is_read_at_start = |axis: &&StressAxis| axis.name.starts_with(ENV_PREFIX) || axis.name == MPI_LIBRARY;
    if let Some(axis) =
        grid.axes.iter().find(is_read_at_start).filter(|_| supervisor.group.is_some() && mpi::get().is_ok())
    {
        return Err(Failure::usage(format!(
            "MPI starts once for each launch, so {} cannot be varied in one; run this without the launcher, \
             and give it that as --launch 'mpirun -np 2'",
            axis.name
        )));
    }
    let files = RecordFiles::open_paths(&arguments.json, &None)?;
    let varied = arguments.vary.iter().filter(|axis| axis.name == TRANSPORT).flat_map(|axis| &axis.values);
    let required_transports = arguments.transport.iter().chain(varied).unique().cloned().collect();
    if !arguments.self_test && grid.cells.iter().any(|cell| cell.options().any(|(name, _)| name == "inject")) {
        warn("a fault is planted (--inject), so this hunt says nothing about the machine");
    }

    let (writer, mut stress) =
        (&Arc::new(ResultWriter { files, required_transports, start: Instant::now() }), empty_record(arguments, grid));
    let duration = Some(arguments.duration).filter(|_| !arguments.self_test);
    let isolates_cells = arguments.launch.is_some() || grid.axes.iter().any(|axis| axis.name.starts_with(ENV_PREFIX));
    let (progress, request) = (StressProgress::new(grid.cells.len(), duration), &|batch: &BatchRequest| {
        worker_request(arguments, grid, batch)
    });
    let scheduler = Scheduler {
        stress: &mut stress,
        grid,
        supervisor,
        worker_request: request,
        writer,
        isolates_cells,
        timeout: arguments.timeout,
        progress,
    };
    let outcome = scheduler.run(duration.map(|time| writer.start + time));
    writer.finish(stress, outcome)
}

/// Returns the record of a stress test in which no cell has run yet.
fn empty_record(arguments: &VerifyArgs, grid: &Grid) -> StressTest {
    let cell = |spec: &CellSpec| StressCell {
        settings: grid.axes.iter().map(|axis| (axis.name.clone(), spec.0[&axis.name].clone())).collect(),
        notes: spec.parse(false).ok().and_then(|(_, config)| config.injected_fault_note()).into_iter().collect(),
        injected: spec.expected_mismatch().filter(|_| arguments.self_test),
        ..StressCell::default()
    };
    let launch = arguments.launch.as_ref().map(|launcher| ("launch".into(), launcher.text.clone()));
    StressTest {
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
