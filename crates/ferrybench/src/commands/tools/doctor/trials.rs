//! The doctor's transport trials. A trial sends a few validated messages in each direction between two ranks.

use std::mem::ManuallyDrop;
use std::time::Duration;

use ferrybench_bootstrap::Group;
use ferrybench_doctor::facts::{TransportTrial, TrialOutcome};
use ferrybench_harness::{BufferLocation, BufferNum, Error, HostMemory, PlacedRanks, PlacementSpec, Plan, SweepRunner};
use ferrybench_record::{Benchmark, NoteCode};
use ferrybench_system::Interface;
use ferrybench_transport::{PROBE_FAILED_PREFIX, TransportSettings};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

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
        let (buffers, lost_a_message) =
            (self.placement(transport).buffers_label(), detail.contains(PROBE_FAILED_PREFIX));
        TransportTrial {
            transport: transport.into(),
            buffers,
            outcome,
            detail,
            lost_a_message,
            ..TransportTrial::default()
        }
    }

    /// Tries each transport and passes the result to `emit`. Continues after an unsupported transport or corrupted
    /// data, and stops at any other error. Collective.
    pub(super) fn run(&self, pair: &Group, emit: &mut dyn FnMut(TransportTrial)) -> Result<(), Error> {
        let failed_trial = |transport: &str, error: &Error| {
            self.trial(
                transport,
                if error.is_unavailable() { TrialOutcome::Unavailable } else { TrialOutcome::Failed },
                error.to_string(),
            )
        };
        let placed = PlacedRanks::new(pair, &self.placement(&self.transports[0])).inspect_err(|error| {
            error.announce(pair);
            self.transports.iter().for_each(|transport| emit(failed_trial(transport, error)));
        });
        // The placed ranks are not dropped on failure, because closing a GPU waits for it, and it may have hung.
        let mut placed = ManuallyDrop::new(placed?);
        for transport in &self.transports {
            match self.run_trial(&placed, transport) {
                Ok(trial) => emit(trial),
                Err(error) if error.is_refusal() => emit(failed_trial(transport, &error)),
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
        let plan = self.plan(transport);
        let (runner, run, paths) = SweepRunner::set_up(placed, &plan)?;
        let (mut runner, mut first_mismatch) = (ManuallyDrop::new(runner), None);
        for size in SIZES {
            first_mismatch =
                first_mismatch.or(runner.measure(size)?.verification.mismatches.first().map(ToString::to_string));
        }
        ManuallyDrop::into_inner(runner).finish()?;
        let gpus = run.ranks.iter().filter_map(|rank| rank.gpu.as_ref()).unique_by(|gpu| &gpu.uuid).collect_vec();
        let mechanisms = paths.iter().flatten().map(|(_, [path, _])| &path.mechanism).unique().join(", or ");
        let on_gpus = (!gpus.is_empty()).then(|| format!("GPU {}", gpus.iter().map(|gpu| gpu.index).join(" and ")));
        let nic_names = run.ranks.iter().filter_map(|rank| Some(&rank.nic.as_ref()?.name)).dedup().join(" and ");
        let path = [mechanisms]
            .into_iter()
            .chain(on_gpus)
            .chain([nic_names])
            .chain(run.notes.not_a_result())
            .filter(|part| !part.is_empty())
            .join("; ");
        let (outcome, detail) =
            first_mismatch.map_or((TrialOutcome::Works, path), |mismatch| (TrialOutcome::WrongData, mismatch));
        let nic_fallback = run.notes.iter().find_map(|note| match &note.code {
            NoteCode::NicFallback { cause } => Some(cause.clone()),
            _ => None,
        });
        Ok(TransportTrial { nic_fallback, ..self.trial(transport, outcome, detail) })
    }

    fn placement(&self, transport: &str) -> PlacementSpec {
        let buffers = [if self.on_gpu { BufferLocation::Device } else { BufferLocation::Host }; 2];
        PlacementSpec {
            buffers,
            host_memory: HostMemory::default_for(transport),
            gpus: None,
            cpus: None,
            require: Vec::new(),
        }
    }

    /// Returns the settings for one transport. `--nic` names either HCAs or network interfaces, so it is dropped for
    /// the transports that need the other kind.
    fn settings(&self, transport: &str) -> TransportSettings {
        let interfaces = Interface::all().unwrap_or_default();
        let names_interface = interfaces.iter().any(|interface| self.settings.nics.contains(&interface.name));
        let is_other_kind = if names_interface { ["verbs", "gdr"].contains(&transport) } else { transport == "tcp" };
        let nics = if is_other_kind { Vec::new() } else { self.settings.nics.clone() };
        TransportSettings { transport: transport.into(), nics, ..self.settings.clone() }
    }

    fn plan(&self, transport: &str) -> Plan {
        Plan {
            benchmark: Benchmark::Latency,
            placement: self.placement(transport),
            initiator: 0,
            min_size: SIZES[0],
            max_size: SIZES[2],
            iterations: Some(1),
            warmup: Some(0),
            time_per_size: None,
            window: 1,
            buffer_num: BufferNum::Single,
            validation: false,
            validation_warmup: 0,
            touch: false,
            percentiles: Vec::new(),
            settings: self.settings(transport),
            timeout: self.timeout,
        }
    }
}
