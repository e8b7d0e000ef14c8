//! Rules about memory registration: whether the HCAs can register host memory and GPU memory (GPUDirect RDMA).

use ferrybench_results::text::list;
use itertools::Itertools;

use super::Severity::{Fault, Note, Unknown, Warning};
use super::{Case, Finding, mebibytes};
use crate::facts::{Adapter, Memory, Module, Outcome, Rank, Registration, Trial};

/// The memlock limit below which the doctor warns. A job's buffers and queues easily reach this size.
const AMPLE_MEMLOCK: u64 = 1 << 30;
const RAISE_MEMLOCK: &str = "Raise the limit where the ranks start: LimitMEMLOCK=infinity in slurmd's unit and \
    PropagateResourceLimitsExcept=MEMLOCK in slurm.conf, `* - memlock unlimited` in limits.conf for ssh, \
    --ulimit memlock=-1 for Docker. Then check it with ferry doctor under the launcher.";
const DEVICE: [Memory; 2] = [Memory::DmaBuf, Memory::PeerMemory];

impl Adapter {
    fn refusals(&self, kinds: &[Memory]) -> impl Iterator<Item = &Registration> {
        self.registrations.iter().filter(|tried| kinds.contains(&tried.memory) && tried.error.is_some())
    }

    pub(super) fn refuses_plain_memory(&self) -> bool {
        self.refusals(&[Memory::Plain]).next().is_some()
    }

    fn takes(&self, kinds: &[Memory]) -> bool {
        self.registrations.iter().any(|tried| kinds.contains(&tried.memory) && tried.error.is_none())
    }
}

pub(super) fn names<'a>(adapters: impl IntoIterator<Item = &'a Adapter>) -> String {
    list(adapters.into_iter().map(|adapter| &adapter.name), 8)
}

fn errors<'a>(refusals: impl Iterator<Item = &'a Registration>) -> String {
    refusals.filter_map(|refusal| refusal.error.as_ref()).join(". ")
}

/// Returns the GPUDirect RDMA trials that registered their memory but lost a message, although `verbs` works between
/// the same ranks.
pub(super) fn blocked<'a>(case: &Case<'a>) -> impl Iterator<Item = &'a Trial> {
    let has_network =
        |trial: &Trial| case.tried("verbs").any(|other| other.ranks == trial.ranks && other.outcome == Outcome::Works);
    case.tried("gdr").filter(move |trial| trial.lost_a_message && has_network(trial))
}

/// Reports HCAs on which GPUDirect RDMA is unavailable, or on which it registers memory but transfers nothing.
pub(super) fn device_memory(case: &Case) -> Option<Vec<Finding>> {
    let (Rank { system, devices, .. }, (_, gpu)) = (case.rank, case.rank.own_gpu()?);
    if case.rank.active_adapters().next().is_none() {
        let unknown = Unknown.finding("whether GPUDirect RDMA is available", "Only an MPI can use these adapters.", "");
        return devices.adapters.iter().any(|adapter| adapter.is_foreign).then(|| vec![unknown]);
    }
    let mut findings = blocked(case)
        .map(|trial| {
            let fix = "See the findings on ACS and the IOMMU. Until then, staging through the host avoids that path.";
            Fault.finding("GPU memory registers, but GPUDirect RDMA moves nothing", &trial.detail, fix)
        })
        .collect_vec();
    let (taking, refusing): (Vec<_>, Vec<_>) = case.rank.active_adapters().partition(|adapter| adapter.takes(&DEVICE));
    let refusing = refusing.into_iter().filter(|adapter| adapter.refusals(&DEVICE).next().is_some()).collect_vec();
    if taking.is_empty() && refusing.is_empty() {
        findings.push(Unknown.finding("whether GPUDirect RDMA is available", "No GPU memory could be had to try.", ""));
    }
    let Some(first) = refusing.first() else { return Some(findings) };
    if !taking.is_empty() {
        let title =
            format!("GPUDirect RDMA is available on {}, and not on {}", names(taking), names(refusing.iter().copied()));
        findings.push(Note.finding(title, errors(first.refusals(&DEVICE)), ""));
        return Some(findings);
    }
    let module = match system.peer_memory {
        _ if !gpu.supports_rdma => {
            "This GPU does not support it, as GeForce cards and most vGPUs do not; it takes a data-centre GPU."
        }
        Some(Module::Loaded) => {
            "nvidia-peermem is loaded, so it may be built for another RDMA stack: reinstall the GPU's driver after that stack."
        }
        Some(Module::Absent) => {
            "Install nvidia-peermem, which comes with the GPU's driver, and run `modprobe nvidia-peermem`."
        }
        _ => {
            "Run `modprobe nvidia-peermem`. If it reports unknown symbols, reinstall the GPU's driver after the RDMA stack."
        }
    };
    let dma_buf = match (gpu.supports_rdma, system.is_open_driver) {
        (false, _) => "",
        (true, false) => " Or use dma-buf, which takes NVIDIA's open kernel module and Linux 5.12 or later.",
        (true, true) => {
            " Or use dma-buf, which takes Linux 5.12 and rdma-core 34 or later, and an adapter that supports it."
        }
    };
    let state = system.peer_memory.map(|state| format!("The peer-memory module is {state}. ")).unwrap_or_default();
    findings.push(Warning.finding(
        format!(
            "GPUDirect RDMA is unavailable on {}, so device messages between nodes are staged",
            names(refusing.iter().copied())
        ),
        format!("{state}{}", errors(first.refusals(&DEVICE))),
        format!("{module}{dma_buf} CUDA IPC within a node does not need it."),
    ));
    Some(findings)
}

/// Reports failures to register host memory, and a low memlock limit. If plain memory fails, the cause is the limit or
/// the verbs provider. If only CUDA's pinned memory fails, the cause is the GPU driver.
pub(super) fn host_memory(case: &Case) -> Option<Vec<Finding>> {
    const PINNED: [Memory; 2] = [Memory::CudaAllocated, Memory::CudaRegistered];
    let limit = case.rank.system.memlock_bytes;
    case.rank.devices.adapters.iter().find(|adapter| adapter.is_active() || adapter.is_foreign)?;
    let refusing = |kinds: &[Memory]| {
        case.rank.active_adapters().filter(|adapter| adapter.refusals(kinds).next().is_some()).collect_vec()
    };
    let (no_plain, no_pinned) = (refusing(&[Memory::Plain]), refusing(&PINNED));
    let what = if no_pinned.is_empty() { "host memory" } else { "host memory, plain or pinned by CUDA," };
    let finding = if let Some(first) = no_plain.first() {
        let (refusal, names) = (first.refusals(&[Memory::Plain]).next()?, names(no_plain.iter().copied()));
        let evidence = errors(first.refusals(&[Memory::Plain]));
        match limit.filter(|&limit| limit < refusal.bytes) {
            Some(limit) => Fault.finding(
                format!("{what} cannot be registered with {names}: the cause is the memlock limit of {}", mebibytes(limit)),
                evidence,
                RAISE_MEMLOCK,
            ),
            None => Fault.finding(
                format!("{what} cannot be registered with {names}: the cause is the adapter's provider or its kernel driver"),
                format!("The memlock limit allows it, and CUDA has no part in it. {evidence}"),
                "Install the rdma-core providers that match the kernel's driver, in a container too. The kernel's log may say more.",
            ),
        }
    } else if let Some(first) = no_pinned.first() {
        Fault.finding(
            format!(
                "memory that CUDA has pinned cannot be registered with {}: the cause is the GPU's driver",
                names(no_pinned.iter().copied())
            ),
            format!(
                "As much plain memory registers, so it is neither the memlock limit nor the provider. Refused: {}. {}",
                first.refusals(&PINNED).map(|refusal| refusal.memory).join(" and "),
                errors(first.refusals(&PINNED).take(1))
            ),
            "Update the GPU's driver. Until then, give the adapter memory from malloc that CUDA has not allocated.",
        )
    } else {
        let Some(limit) = limit.filter(|&limit| limit < AMPLE_MEMLOCK) else { return Some(Vec::new()) };
        let evidence = "A job that registers more, without CAP_IPC_LOCK, dies with \"Cannot allocate memory\".";
        Warning.finding(format!("the memlock limit is only {}", mebibytes(limit)), evidence, RAISE_MEMLOCK)
    };
    Some(vec![finding])
}
