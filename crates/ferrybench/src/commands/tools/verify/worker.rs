//! The worker process of `ferry verify`: one rank that runs the cells of a request and reports events to the
//! supervisor.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;
use std::{env, process};

use ferrybench_bootstrap::Group;
use ferrybench_harness::stress::{StressConfig, StressRound, StressRunner};
use ferrybench_harness::{Error, PlacementSpec};
use itertools::Itertools;

use super::arguments::ENV_PREFIX;
use super::request::{RoundKind, WorkerEvent, WorkerRequest};
use crate::child::{respawn, worker_protocol};
use crate::cli::RankRule;
use crate::cli::manual_launch::ManualLaunchArgs;
use crate::run::RankContext;
use crate::shutdown::failure::{Exit, Failure};

/// Runs the `encoded` request, and returns the exit code.
pub(super) fn run(encoded: &str) -> u8 {
    let request = WorkerRequest::decode(encoded)
        .filter(|request| request.cells.iter().all(|cell| cell.parse(request.self_test).is_ok()));
    let Some(request) = request else {
        return Failure::usage("the hunt was started by another release of ferrybench").report();
    };
    if request.cells[0].variables().any(|(name, value)| env::var_os(name).as_deref() != value.map(OsStr::new)) {
        return exec_with_variables(request).report();
    }
    let (start, manual_launch, mpi) = (Instant::now(), &ManualLaunchArgs::default(), request.cells[0].mpi_config());
    RankContext { manual_launch, timeout: request.timeout, options_to_match: Vec::new(), rank_rule: RankRule::Two, mpi }
        .run_rank(|group| {
            if group.rank() == 0 && respawn::is_child_run() {
                respawn::exit_with_parent().map_err(respawn::spawn_failure)?;
            }
            let on_progress: fn() = if group.rank() == 0 { worker_protocol::keep_alive } else { || () };
            run_rank(group, &request, start, on_progress, &mut |event| {
                // The write fails only if the supervisor is gone, so there is no reason to continue.
                if group.rank() == 0 && worker_protocol::emit(&event).is_err() {
                    process::exit(Exit::RuntimeError as i32);
                }
            })
        })
}

/// Runs the cells of `request` and passes each event to `emit`. The request's duration counts from `start`. Collective.
pub(super) fn run_rank(
    group: &Group,
    request: &WorkerRequest,
    start: Instant,
    on_progress: fn(),
    emit: &mut dyn FnMut(WorkerEvent),
) -> Result<(), Failure> {
    let cells: Vec<_> =
        request.cells.iter().map(|cell| cell.parse(request.self_test)).try_collect().map_err(Failure::usage)?;
    run_cells(group, request, &cells, start, on_progress, emit).map_err(|error| {
        error.announce(group);
        emit(WorkerEvent::Failed { unavailable: error.is_unavailable(), reason: error.to_string() });
        Failure::from(&error)
    })
}

/// Executes this program again with the environment variables of `--vary` set, and returns only on failure. Many
/// launchers forward only some variables, and a library may read its variables as soon as it is loaded.
fn exec_with_variables(mut request: WorkerRequest) -> Failure {
    let mut command = match env::current_exe() {
        Ok(program) => Command::new(program),
        Err(error) => return respawn::spawn_failure(error),
    };
    request.set_variables(&mut command);
    request.cells.iter_mut().for_each(|cell| cell.0.retain(|name, _| !name.starts_with(ENV_PREFIX)));
    respawn::spawn_failure(command.args(request.args()).exec())
}

fn run_cells(
    group: &Group,
    request: &WorkerRequest,
    cells: &[(PlacementSpec, StressConfig)],
    start: Instant,
    on_progress: fn(),
    emit: &mut dyn FnMut(WorkerEvent),
) -> Result<(), Error> {
    let runner = StressRunner::place(group, &cells[0].0, on_progress)?;
    emit(WorkerEvent::Placed);
    for ((_, config), left) in cells.iter().zip_eq((1..=cells.len() as u32).rev()) {
        let retries;
        let round = match &request.round {
            RoundKind::First => StressRound::First,
            RoundKind::Random(time) => {
                StressRound::RandomUntil(Instant::now() + time.saturating_sub(start.elapsed()) / left)
            }
            RoundKind::Retry(trials) => {
                retries = trials.iter().filter_map(|(trial, runs)| Some((trial.parse().ok()?, *runs))).collect_vec();
                StressRound::Rerun(&retries)
            }
        };
        let cell =
            runner.run_round(config, request.seed, round, &mut |cell| emit(WorkerEvent::Progress(cell.clone())))?;
        emit(WorkerEvent::CellDone(cell));
    }
    Ok(())
}
