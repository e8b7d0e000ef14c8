//! Probes the devices by using them: CMA, a CUDA context, and memory registration. Any step may crash or hang, so the
//! probes run in a separate process that reports its results so far before each step.

use std::path::PathBuf;
use std::process;
use std::rc::Rc;

use ferrybench_bindings::nccl::Nccl;
use ferrybench_bindings::verbs::{self, GdrMethod, ProtectionDomain};
use ferrybench_memory::{Buffer, CudaHostAlloc, Error, GPU_PAGE, Gpu, MemoryKind, NvmlMonitor, cma_read};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{gpus, nics};
use crate::facts::{DeviceFacts, GpuFacts, NcclFacts, ProbeResult, RegistrationKind, RegistrationResult};

/// The size of a host memory registration. It exceeds the 8 MiB memlock limit that distributions set by default, and is
/// about what an MPI job registers at startup.
const HOST_BYTES: usize = 32 << 20;

/// The byte that the probe process reads from its parent to test CMA.
static CMA_TARGET: u8 = 1;

/// The parameters that a rank sends to its probe process.
#[derive(Serialize, Deserialize)]
pub struct DeviceProbe {
    local_rank: usize,
    has_other_ranks: bool,
    /// The value of `--nccl-library`.
    nccl_library: Option<PathBuf>,
    /// The PID of the parent process, and the address of [`CMA_TARGET`] in it.
    parent: (u32, usize),
}

/// A progress report from the probe process.
#[derive(Default, Serialize, Deserialize)]
pub struct ProbeProgress {
    /// The facts that have been collected so far.
    pub devices: DeviceFacts,
    /// A description of the step that starts next, or `None` if all steps are done.
    pub next_step: Option<String>,
}

impl DeviceProbe {
    /// Creates the parameters in the parent process. `has_other_ranks` is true if the doctor runs as several ranks.
    /// The probe then puts load only on its own GPU, and otherwise on every GPU whose link may be idle.
    pub fn new(local_rank: usize, has_other_ranks: bool, nccl_library: Option<PathBuf>) -> Self {
        Self { local_rank, has_other_ranks, nccl_library, parent: (process::id(), &raw const CMA_TARGET as usize) }
    }

    /// Runs all probes, and calls `report` before each step and once at the end.
    pub fn run(&self, report: &mut dyn FnMut(ProbeProgress)) {
        let mut found = DeviceFacts::default();
        let mut begin_step = |what: &str, devices: &DeviceFacts| {
            report(ProbeProgress { devices: devices.clone(), next_step: Some(what.into()) })
        };
        begin_step("reading another process's memory", &found);
        found.cma = Some(probe_result(cma_read(self.parent.0, self.parent.1)));
        begin_step("listing the HCAs", &found);
        let hcas = nics::list_nics(&mut found);
        for index in found.adapters.iter().positions(|nic| !nic.is_software).collect_vec() {
            begin_step(&format!("reading the counters of {}", found.adapters[index].name), &found);
            nics::read_counters(&mut found, index);
        }
        begin_step("listing the GPUs", &found);
        let nvml = NvmlMonitor::open();
        let listed = gpus::list(&mut found, &nvml, self.local_rank, self.has_other_ranks);
        begin_step("looking for GPUs that CUDA does not list", &found);
        found.unlisted_gpus = gpus::list_unlisted(&listed, &nvml);
        for info in &listed {
            begin_step(&format!("reading the counters of GPU {}", info.index), &found);
            gpus::read_health(&mut found, &nvml, info);
            let GpuFacts { bus, is_coherent, .. } = &found.gpus[info.index];
            let may_be_idle = !bus.is_awake && !is_coherent && bus.hops.last().is_some_and(|hop| hop.link.is_some());
            if may_be_idle && !self.has_other_ranks && found.own_gpu != Some(info.index) {
                begin_step(&format!("putting load on the link of GPU {}", info.index), &found);
                match Gpu::open(info).and_then(|gpu| gpus::read_path_under_load(&gpu, &nvml)) {
                    Ok(bus) => found.gpus[info.index].bus = bus,
                    Err(error) => found.note_unread(&format!("GPU {}", info.index), "link", error.to_string()),
                }
            }
        }
        let own = found.own_gpu.map(|index| &listed[index]);
        begin_step("using the GPU", &found);
        let gpu =
            own.and_then(|own| Gpu::open(own).inspect_err(|error| found.gpu_error = Some(error.to_string())).ok());
        if let Some(gpu) = &gpu {
            // If these two probes cannot allocate memory, they record nothing. A faulty GPU is reported later, when
            // transfers on it fail.
            let pointers =
                Some(gpu.check_pointer_attributes()).filter(|result| !matches!(result, Err(Error::Unavailable(_))));
            found.pointer_check = pointers.map(probe_result);
            if let Ok(bus) = gpus::read_path_under_load(gpu, &nvml) {
                found.gpus[gpu.info().index].bus = bus;
            }
        }
        for (index, hca) in hcas {
            begin_step(&format!("registering memory with {}", hca.name), &found);
            found.adapters[index].registrations = try_registrations(&hca, gpu.as_ref());
        }
        begin_step("listing libfabric's NICs", &found);
        nics::list_ofi_nics(&mut found);
        begin_step("loading NCCL", &found);
        match Nccl::load(self.nccl_library.as_deref()) {
            Ok(nccl) => found.nccl = Some(NcclFacts { version: nccl.version.to_string(), library: nccl.file.clone() }),
            Err(error) => found.nccl_error = Some(error.to_string()),
        }
        report(ProbeProgress { devices: found, next_step: None });
    }
}

fn probe_result<T>(outcome: Result<T, impl ToString>) -> ProbeResult {
    ProbeResult { error: outcome.err().map(|error| error.to_string()) }
}

/// Tries to register each kind of memory that can be allocated. Each MR is released before the next is created, so that
/// they do not add up against the memlock limit.
fn try_registrations(hca: &Rc<verbs::Hca>, gpu: Option<&Gpu>) -> Vec<RegistrationResult> {
    let domain = match ProtectionDomain::new(hca, false) {
        Ok(domain) => domain,
        Err(error) => return vec![RegistrationResult { error: Some(error.to_string()), ..Default::default() }],
    };
    let register = |memory| {
        let is_device = matches!(memory, RegistrationKind::DmaBuf | RegistrationKind::PeerMemory);
        let bytes = if is_device { GPU_PAGE } else { HOST_BYTES };
        let buffer = |kind| Buffer::new(kind, bytes, Some(gpu?)).ok();
        let on_device = |method| Some(domain.register_device(&buffer(MemoryKind::Device)?, method).map(drop));
        let outcome = match memory {
            RegistrationKind::Plain => domain.register(&Buffer::new(MemoryKind::Pageable, bytes, None).ok()?).map(drop),
            RegistrationKind::CudaAllocated => domain.probe_host_alloc(&CudaHostAlloc::new(gpu?, bytes).ok()?),
            RegistrationKind::CudaRegistered => domain.register(&buffer(MemoryKind::Pinned)?).map(drop),
            RegistrationKind::DmaBuf => on_device(GdrMethod::DmaBuf)?,
            RegistrationKind::PeerMemory => on_device(GdrMethod::PeerMemory)?,
        };
        Some(RegistrationResult { memory, bytes: bytes as u64, error: probe_result(outcome).error })
    };
    RegistrationKind::iter().filter_map(register).collect()
}
