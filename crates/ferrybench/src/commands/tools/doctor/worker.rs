//! The worker process of `ferry doctor`, which runs the steps that may crash or hang.

use ferrybench_doctor::bundle::libraries::LibraryProbe;
use ferrybench_doctor::inventory::DeviceProbe;
use serde::{Deserialize, Serialize};

use super::nccl_trial::NcclTrialRequest;
use super::trials::TrialBatch;
use crate::child::{event, respawn};
use crate::cli::NetworkArgs;
use crate::run::RankContext;
use crate::shutdown::{Failure, report_outcome};

/// The work that a doctor worker is asked to do.
#[derive(Serialize, Deserialize)]
pub(super) enum WorkerRequest {
    /// Collect the inventory of this rank's devices.
    Inventory(DeviceProbe),
    /// Try some transports between two ranks.
    Trials(Box<TrialBatch>),
    /// Try NCCL on all ranks.
    Nccl(NcclTrialRequest),
    /// Find the version of a library, for a bundle.
    Library(LibraryProbe),
}

/// Runs the `encoded` request, and returns the exit code.
pub(super) fn run(encoded: &str, network: &NetworkArgs) -> u8 {
    match event::accept_request(encoded) {
        Some(WorkerRequest::Inventory(probe)) => {
            report_outcome(&respawn::exit_with_parent().map(|()| probe.run(&mut |step| event::emit(step))))
        }
        Some(WorkerRequest::Trials(batch)) if !batch.transports.is_empty() => {
            RankContext::for_tool("doctor", batch.timeout, []).run_rank(|pair| {
                // Both ranks must die with their parent, because neither can exit by itself if loading a library hangs.
                respawn::exit_with_parent()?;
                let mut emit = if pair.rank() == 0 { event::emit } else { drop };
                batch.run(pair, &mut emit).map_err(|error| Failure::from(&error))
            })
        }
        Some(WorkerRequest::Nccl(request)) => request.run(network),
        Some(WorkerRequest::Library(library)) => {
            report_outcome(&respawn::exit_with_parent().map(|()| event::emit(library.run())))
        }
        _ => Failure::usage("the doctor was started by another release of ferrybench").report(),
    }
}
