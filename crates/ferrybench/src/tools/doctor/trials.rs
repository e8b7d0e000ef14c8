//! The doctor's transport trials. A trial sends a few validated messages in each direction between two ranks.

use std::mem::ManuallyDrop;
use std::time::Duration;

use ferrybench_doctor::facts::{Outcome, Trial};
use ferrybench_harness::{Bench, BufferNum, Error, HostMemory, Location, Plan, Site, Venue};
use ferrybench_ranks::Group;
use ferrybench_results::Benchmark;
use ferrybench_system::Interface;
use ferrybench_transport::{DETOUR, LOST_MESSAGE, Settings};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

/// The message sizes of a trial, one for each protocol that a transport may have: inline, single transfer and chunked.
const SIZES: [usize; 3] = [8, 16 << 10, 2 << 20];

/// A list of transports that use the same kind of buffers, and can therefore be tried in the same processes.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Series {
    pub(super) transports: Vec<String>,
    /// Whether both buffers are in device memory. Otherwise both are in host memory.
    pub(super) on_gpu: bool,
    pub(super) settings: Settings,
    pub(super) timeout: Duration,
}

impl Series {
    /// Returns the entry that records `outcome` for `transport`.
    pub(super) fn trial(&self, transport: &str, outcome: Outcome, detail: String) -> Trial {
        let (buffers, lost_a_message) = (self.site(transport).pair(), detail.contains(LOST_MESSAGE));
        Trial { transport: transport.into(), buffers, outcome, detail, lost_a_message, ..Trial::default() }
    }

    /// Tries each transport and passes the result to `emit`. Continues after an unsupported transport or corrupted
    /// data, and stops at any other error. Collective.
    pub(super) fn run(&self, pair: &Group, tell: &mut dyn FnMut(Trial)) -> Result<(), Error> {
        let stopped = |transport: &str, error: &Error| {
            self.trial(
                transport,
                if error.is_unavailable() { Outcome::Unavailable } else { Outcome::Broke },
                error.to_string(),
            )
        };
        let venue = Venue::new(pair, &self.site(&self.transports[0])).inspect_err(|error| {
            error.announce(pair);
            self.transports.iter().for_each(|transport| tell(stopped(transport, error)));
        });
        // The placed ranks are not dropped on failure, because closing a GPU waits for it, and it may have hung.
        let mut venue = ManuallyDrop::new(venue?);
        for transport in &self.transports {
            match self.try_one(&venue, transport) {
                Ok(trial) => tell(trial),
                Err(error) if error.is_refusal() => tell(stopped(transport, &error)),
                Err(error) => {
                    venue.announce(&error);
                    tell(stopped(transport, &error));
                    return Err(error);
                }
            }
        }
        venue.release();
        Ok(())
    }

    fn try_one(&self, venue: &Venue, transport: &str) -> Result<Trial, Error> {
        let plan = self.plan(transport);
        let (bench, run, paths) = Bench::set_up(venue, &plan)?;
        let (mut bench, mut wrong) = (ManuallyDrop::new(bench), None);
        for size in SIZES {
            wrong = wrong.or(bench.measure(size)?.verification.mismatches.first().map(ToString::to_string));
        }
        ManuallyDrop::into_inner(bench).finish()?;
        let gpus = run.ranks.iter().filter_map(|rank| rank.gpu.as_ref()).unique_by(|gpu| &gpu.uuid).collect_vec();
        let mechanisms = paths.iter().flatten().map(|(_, [path, _])| &path.mechanism).unique().join(", or ");
        let on_gpus = (!gpus.is_empty()).then(|| format!("GPU {}", gpus.iter().map(|gpu| gpu.index).join(" and ")));
        let adapters = run.ranks.iter().filter_map(|rank| Some(&rank.adapter.as_ref()?.name)).dedup().join(" and ");
        let path = [mechanisms]
            .into_iter()
            .chain(on_gpus)
            .chain([adapters])
            .chain(run.not_a_result)
            .filter(|part| !part.is_empty())
            .join("; ");
        let (outcome, detail) = wrong.map_or((Outcome::Works, path), |mismatch| (Outcome::WrongData, mismatch));
        let detour = run.notes.iter().find_map(|note| note.strip_prefix(DETOUR)).map(Into::into);
        Ok(Trial { detour, ..self.trial(transport, outcome, detail) })
    }

    fn site(&self, transport: &str) -> Site {
        let buffers = [if self.on_gpu { Location::Device } else { Location::Host }; 2];
        Site { buffers, host_memory: HostMemory::usual(transport), gpus: None, cpus: None, require: Vec::new() }
    }

    /// Returns the settings for one transport. `--nic` names either HCAs or network interfaces, so it is dropped for
    /// the transports that need the other kind.
    fn settings(&self, transport: &str) -> Settings {
        let interfaces = Interface::all().unwrap_or_default();
        let names_interface = interfaces.iter().any(|interface| self.settings.nics.contains(&interface.name));
        let is_idle = if names_interface { ["verbs", "gdr"].contains(&transport) } else { transport == "tcp" };
        let nics = if is_idle { Vec::new() } else { self.settings.nics.clone() };
        Settings { transport: transport.into(), nics, ..self.settings.clone() }
    }

    fn plan(&self, transport: &str) -> Plan {
        Plan {
            benchmark: Benchmark::Latency,
            site: self.site(transport),
            leader: 0,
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
