//! Probes the devices by using them: CMA, a CUDA context, and memory registration. Any step may crash or hang, so the
//! probes run in a separate process that reports its results so far before each step.

use std::process;
use std::rc::Rc;
use std::time::{Duration, Instant};

use ferrybench_memory::verbs::{self, Domain, Pinning};
use ferrybench_memory::{Buffer, DriverPages, Error, GPU_PAGE, Gpu, MemoryKind, Result, read_other_process};
use serde::{Deserialize, Serialize};

use super::{bus, devices};
use crate::facts::{Attempt, Bus, Devices, Memory, Registration};

/// The size of a host memory registration. It exceeds the 8 MiB memlock limit that distributions set by default, and is
/// about what an MPI job registers at startup.
const HOST_BYTES: usize = 32 << 20;
/// How long the GPU is kept busy, at most, for its PCIe link to reach full speed.
const WAKING: Duration = Duration::from_millis(300);

/// The byte that the probe process reads from its parent to test CMA.
static LANDMARK: u8 = 1;

/// The parameters that a rank sends to its probe process.
#[derive(Serialize, Deserialize)]
pub struct Probe {
    local_rank: usize,
    has_company: bool,
    /// The PID of the parent process, and the address of [`CMA_TARGET`] in it.
    parent: (u32, usize),
}

/// A progress report from the probe process.
#[derive(Default, Serialize, Deserialize)]
pub struct Step {
    /// The facts that have been collected so far.
    pub devices: Devices,
    /// A description of the step that starts next, or `None` if all steps are done.
    pub next: Option<String>,
}

impl Probe {
    /// Creates the parameters in the parent process. `has_other_ranks` is true if the doctor runs as several ranks.
    pub fn new(local_rank: usize, has_company: bool) -> Self {
        Self { local_rank, has_company, parent: (process::id(), &raw const LANDMARK as usize) }
    }

    /// Runs all probes, and calls `report` before each step and once at the end.
    pub fn run(&self, tell: &mut dyn FnMut(Step)) {
        let mut found = Devices::default();
        let mut start =
            |what: &str, devices: &Devices| tell(Step { devices: devices.clone(), next: Some(what.into()) });
        start("reading another process's memory", &found);
        found.cross_memory = Some(attempt(read_other_process(self.parent.0, self.parent.1)));
        start("listing the RDMA adapters", &found);
        let adapters = devices::list_adapters(&mut found);
        start("listing the GPUs", &found);
        let own = devices::list_gpus(&mut found, self.local_rank, self.has_company);
        start("using the GPU", &found);
        let gpu =
            own.and_then(|own| Gpu::open(&own).inspect_err(|error| found.gpu_obstacle = Some(error.to_string())).ok());
        if let Some(gpu) = &gpu {
            // A failed allocation says nothing about pointers or the link, and a faulty GPU shows up in the trials.
            let pointers = Some(gpu.tell_pointers_apart()).filter(|told| !matches!(told, Err(Error::Unavailable(_))));
            found.pointers = pointers.map(attempt);
            if let Some(bus) = awake_bus(gpu).ok().filter(|bus| !bus.hops.is_empty()) {
                found.gpus[gpu.info().index].bus = bus;
            }
        }
        for (place, adapter) in adapters {
            start(&format!("registering memory with {}", adapter.name), &found);
            found.adapters[place].registrations = registrations(&adapter, gpu.as_ref());
        }
        tell(Step { devices: found, next: None });
    }
}

fn attempt<T>(outcome: std::result::Result<T, impl ToString>) -> Attempt {
    Attempt { error: outcome.err().map(|error| error.to_string()) }
}

/// Copies data to the GPU until its link reaches full speed or [`LINK_WAKE_TIMEOUT`] expires, and returns its PCIe
/// path.
fn awake_bus(gpu: &Gpu) -> Result<Bus> {
    let [host, device] = [MemoryKind::Pinned, MemoryKind::Device].map(|kind| Buffer::new(kind, 4 << 20, Some(gpu)));
    let (host, device, start) = (host?, device?, Instant::now());
    loop {
        (0..8).try_for_each(|_| device.upload(0, host.at(0), host.size()))?;
        let bus = bus::of(&devices::folder(gpu.info()), true);
        if bus.hops.last().is_none_or(|hop| hop.link == hop.best_link) || start.elapsed() > WAKING {
            return Ok(bus);
        }
    }
}

/// Tries to register each kind of memory that can be allocated. Each MR is released before the next is created, so that
/// they do not add up against the memlock limit.
fn registrations(adapter: &Rc<verbs::Adapter>, gpu: Option<&Gpu>) -> Vec<Registration> {
    let domain = match Domain::new(adapter, false) {
        Ok(domain) => domain,
        Err(error) => return vec![Registration { error: Some(error.to_string()), ..Registration::default() }],
    };
    let register = |memory| {
        let bytes = if matches!(memory, Memory::DmaBuf | Memory::PeerMemory) { GPU_PAGE } else { HOST_BYTES };
        let buffer = |kind| Buffer::new(kind, bytes, Some(gpu?)).ok();
        let outcome = match memory {
            Memory::Plain => domain.register(&Buffer::new(MemoryKind::Pageable, bytes, None).ok()?).map(drop),
            Memory::CudaAllocated => domain.try_register(&DriverPages::new(gpu?, bytes).ok()?),
            Memory::CudaRegistered => domain.register(&buffer(MemoryKind::Pinned)?).map(drop),
            Memory::DmaBuf => domain.register_device(&buffer(MemoryKind::Device)?, Pinning::DmaBuf).map(drop),
            Memory::PeerMemory => domain.register_device(&buffer(MemoryKind::Device)?, Pinning::PeerMemory).map(drop),
        };
        Some(Registration { memory, bytes: bytes as u64, error: attempt(outcome).error })
    };
    let kinds = [Memory::Plain, Memory::CudaAllocated, Memory::CudaRegistered, Memory::DmaBuf, Memory::PeerMemory];
    kinds.into_iter().filter_map(register).collect()
}
