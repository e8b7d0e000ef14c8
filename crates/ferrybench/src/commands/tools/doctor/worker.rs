//! The worker process of `ferry doctor`, which runs the steps that may crash or hang.

use std::process;

use ferrybench_doctor::inventory::DeviceProbe;
use serde::{Deserialize, Serialize};

use super::trials::TrialBatch;
use crate::child::{respawn, worker_protocol};
use crate::cli::RankRule;
use crate::cli::manual_launch::ManualLaunchArgs;
use crate::run::RankContext;
use crate::shutdown::failure::{Exit, Failure, report_outcome};

/// The work that a doctor worker is asked to do.
#[derive(Serialize, Deserialize)]
pub(super) enum WorkerRequest {
    /// Collect the inventory of this rank's devices.
    Inventory(DeviceProbe),
    /// Try some transports between two ranks.
    Trials(Box<TrialBatch>),
}

/// Runs the `encoded` request, and returns the exit code.
pub(super) fn run(encoded: &str) -> u8 {
    let exit_with_parent = || respawn::exit_with_parent().map_err(respawn::spawn_failure);
    match worker_protocol::decode(encoded) {
        Some(WorkerRequest::Inventory(probe)) => {
            report_outcome(&exit_with_parent().map(|()| probe.run(&mut |step| emit(&step))))
        }
        Some(WorkerRequest::Trials(batch)) if !batch.transports.is_empty() => {
            let (manual_launch, timeout) = (&ManualLaunchArgs::default(), batch.timeout);
            RankContext { manual_launch, timeout, options_to_match: Vec::new(), rank_rule: RankRule::Two, mpi: None }
                .run_rank(|pair| {
                    let is_root = pair.rank() == 0;
                    // Rank 1 needs this too, because it cannot exit by itself if a library hangs while it is being loaded.
                    exit_with_parent()?;
                    batch
                        .run(pair, &mut |trial| _ = is_root.then(|| emit(&trial)))
                        .map_err(|error| Failure::from(&error))
                })
        }
        _ => Failure::usage("the doctor was started by another release of ferrybench").report(),
    }
}

fn emit(event: &impl Serialize) {
    // The write fails only if the supervisor is gone, so there is no reason to continue.
    if worker_protocol::emit(event).is_err() {
        process::exit(Exit::RuntimeError as i32);
    }
}
