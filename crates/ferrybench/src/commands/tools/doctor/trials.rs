//! The doctor's transport trials. A trial sends a few validated messages in each direction between two ranks.

use std::mem::ManuallyDrop;
use std::time::Duration;

use ferrybench_bootstrap::Group;
use ferrybench_doctor::facts::{TransportTrial, TrialOutcome};
use ferrybench_harness::{BufferLocation, Error, HostMemory, PlacedRanks, PlacementSpec, Plan, SweepRunner};
use ferrybench_record::{Benchmark, CauseCode, NoteCode, PathKind};
use ferrybench_system::Interface;
use ferrybench_transport::{TransportInfo, TransportSettings};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::shutdown::Failure;

/// The message sizes of a trial, one for each protocol that a transport may have: inline, single transfer and chunked.
const SIZES: [usize; 3] = [8, 16 << 10, 2 << 20];

/// A list of transports that use the same kind of buffers, and can therefore be tried in the same processes.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct TrialBatch {
    pub(super) transports: Vec<String>,
    /// Whether both buffers are in device memory. Otherwise both are in host memory.
    pub(super) on_gpu: bool,
    pub(super) settings: TransportSettings,
    pub(super) timeout: Duration,
}

impl TrialBatch {
    /// Returns the entry that records `outcome` for `transport`.
    pub(super) fn trial(&self, transport: &str, outcome: TrialOutcome, detail: String) -> TransportTrial {
        let buffers = self.placement(transport).buffers_label();
        TransportTrial { transport: transport.into(), buffers, outcome, detail, ..TransportTrial::default() }
    }

    /// Returns the entry for a `transport` that is unavailable or has aborted.
    pub(super) fn failed_trial(&self, transport: &str, failure: &Failure) -> TransportTrial {
        let outcome = if failure.is_unavailable() { TrialOutcome::Unavailable } else { TrialOutcome::Failed };
        self.trial(transport, outcome, failure.text())
    }

    /// Tries each transport and passes the result to `emit`. Continues after an unsupported transport or corrupted
    /// data, and stops at any other error. Collective.
    pub(super) fn run(&self, pair: &Group, emit: &mut dyn FnMut(TransportTrial)) -> Result<(), Error> {
        let failed_trial = |transport: &str, error: &Error| TransportTrial {
            lost_a_message: error.cause().code == CauseCode::ProbeFailed,
            ..self.failed_trial(transport, &error.into())
        };
        let placed = PlacedRanks::new(pair, &self.placement(&self.transports[0])).inspect_err(|error| {
            error.announce(pair);
            self.transports.iter().for_each(|transport| emit(failed_trial(transport, error)));
        });
        // `placed` is never dropped, because closing a GPU waits for its work, and after a failure the GPU may hang.
        let mut placed = ManuallyDrop::new(placed?);
        for transport in &self.transports {
            match self.run_trial(&placed, transport) {
                Ok(trial) => emit(trial),
                Err(error) if error.is_rejected_by_both_ranks() => emit(failed_trial(transport, &error)),
                Err(error) => {
                    placed.broadcast_abort(&error);
                    emit(failed_trial(transport, &error));
                    return Err(error);
                }
            }
        }
        placed.release();
        Ok(())
    }

    fn run_trial(&self, placed: &PlacedRanks, transport: &str) -> Result<TransportTrial, Error> {
        let latency = Plan::new(Benchmark::Latency, self.placement(transport), self.settings(transport), self.timeout);
        let plan = Plan { min_size: SIZES[0], max_size: SIZES[2], iterations: Some(1), warmup: Some(0), ..latency };
        let (runner, run, paths) = SweepRunner::set_up(placed, &plan)?;
        let (mut runner, mut mismatches) = (ManuallyDrop::new(runner), Vec::new());
        for size in SIZES {
            mismatches.extend(runner.measure(size)?.verification.mismatches);
        }
        ManuallyDrop::into_inner(runner).finish()?;
        let gpus = run.ranks.iter().filter_map(|rank| rank.gpu.as_ref()).unique_by(|gpu| &gpu.uuid).collect_vec();
        let mechanisms = paths.iter().flatten().map(|(_, [path, _])| &path.mechanism).unique().join(", or ");
        let on_gpus = (!gpus.is_empty()).then(|| format!("GPU {}", gpus.iter().map(|gpu| gpu.index).join(" and ")));
        let nic_names = run.ranks.iter().filter_map(|rank| Some(&rank.nic.as_ref()?.name)).dedup().join(" and ");
        let parts = [Some(mechanisms), on_gpus, Some(nic_names), run.notes.not_a_result()];
        let path = parts.into_iter().flatten().filter(|part| !part.is_empty()).join("; ");
        let outcome = if mismatches.is_empty() { TrialOutcome::Works } else { TrialOutcome::WrongData };
        let detail = mismatches.first().map_or(path, ToString::to_string);
        let nic_fallback = run.notes.iter().find_map(|note| match &note.code {
            NoteCode::NicFallback { cause } => Some(cause.clone()),
            _ => None,
        });
        Ok(TransportTrial { nic_fallback, ..self.trial(transport, outcome, detail) })
    }

    fn placement(&self, transport: &str) -> PlacementSpec {
        let buffers = [if self.on_gpu { BufferLocation::Device } else { BufferLocation::Host }; 2];
        PlacementSpec::new(buffers, HostMemory::default_for(transport))
    }

    /// Returns the settings for one transport. `--nic` names either HCAs or network interfaces, so it is dropped for
    /// the transports that need the other kind.
    fn settings(&self, transport: &str) -> TransportSettings {
        let interfaces = Interface::all().unwrap_or_default();
        let names_interface = interfaces.iter().any(|interface| self.settings.nics.contains(&interface.name));
        let other_kind = if names_interface { PathKind::Rdma } else { PathKind::Socket };
        let is_other_kind = TransportInfo::find(transport).is_some_and(|info| info.kind == other_kind);
        let nics = if is_other_kind { Vec::new() } else { self.settings.nics.clone() };
        TransportSettings { transport: transport.into(), nics, ..self.settings.clone() }
    }
}
