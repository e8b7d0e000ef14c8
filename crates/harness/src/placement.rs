//! Gives each rank its GPU and its core, and refuses a placement or a size that cannot work.

use ferrybench_memory::{Gpu, GpuInfo};
use ferrybench_ranks::Group;
use ferrybench_results::record::{self, Rank};
use ferrybench_system::{Cpu, Machine, Wish, available_memory, bind, choose_cpus, cpus_near, usable_cpus};

use crate::error::{Error, Result};
use crate::layout::Room;
use crate::plan::{Location, Plan, Requirement};

pub(crate) struct Placement {
    /// The one that holds this rank's buffers.
    pub(crate) gpu: Option<Gpu>,
    pub(crate) ranks: Vec<Rank>,
    /// Whether any rank's GPU is the emulated device of the tests.
    pub(crate) emulated: bool,
}

impl Placement {
    pub(crate) fn settle(group: &Group, plan: &Plan) -> Result<Self> {
        let (rank, on_device) = (group.rank(), plan.buffers[group.rank()] == Location::Device);
        let info = (on_device || plan.gpus.is_some()).then(|| choose_gpu(plan, rank)).transpose()?;
        // The driver's own threads start here, and must not inherit the one core.
        let gpu = info.as_ref().filter(|_| on_device).map(Gpu::open).transpose()?;
        let cpu = take_cpu(group, plan, info.as_ref())?;

        let info = gpu.as_ref().map(Gpu::info);
        let ranks = group.gather(describe(plan, rank, cpu, info))?;
        let emulated = group.gather(info.is_some_and(GpuInfo::is_stand_in))?.contains(&true);
        group.set_shares_core(ranks[0].cpu.id == ranks[1].cpu.id);
        plan.require.iter().try_for_each(|&requirement| enforce(requirement, &ranks))?;
        Ok(Self { gpu, ranks, emulated })
    }
}

/// Whether both ranks have their buffers on the same GPU.
pub(crate) fn shared_gpu(ranks: &[Rank]) -> Option<&record::Gpu> {
    ranks[0].gpu.as_ref().filter(|first| ranks[1].gpu.as_ref().is_some_and(|second| first.uuid == second.uuid))
}

/// The kernel would grant too much host memory, and then kill for it. A GPU refuses by itself.
pub(crate) fn require_host_memory(group: &Group, plan: &Plan, room: Room) -> Result<()> {
    let on_host = plan.buffers.iter().filter(|&&location| location == Location::Host).count();
    let staging = if on_host == Plan::RANKS { 0 } else { Plan::RANKS * plan.settings.staging_bytes() };
    let needed = (on_host * room.per_rank() + staging) as u64;
    // Asked before any rank allocates, so that all get the same answer.
    match group.gather(available_memory())?[0] {
        Some(available) if needed > available => Err(Error::unavailable(format!(
            "the buffers do not fit: they need {} MiB of host memory, and {} MiB are available; \
             lower -m, -W or --chunk",
            needed >> 20,
            available >> 20
        ))),
        _ => Ok(()),
    }
}

fn choose_gpu(plan: &Plan, rank: usize) -> Result<GpuInfo> {
    let visible = GpuInfo::visible()?;
    let (count, index) = (visible.len(), plan.gpus.map_or(rank % visible.len(), |gpus| gpus[rank]));
    let missing = || Error::unavailable(format!("--gpus names GPU {index}, but the driver lists {count}, from GPU 0"));
    visible.into_iter().nth(index).ok_or_else(missing)
}

/// Binds this rank. One with no GPU goes near its peer's.
fn take_cpu(group: &Group, plan: &Plan, gpu: Option<&GpuInfo>) -> Result<Cpu> {
    let cpu = if let Some(cpus) = plan.cpus {
        Cpu::describe(cpus[group.rank()])
    } else {
        let usable = usable_cpus().map_err(|error| Error::unavailable(format!("cannot list the CPUs: {error}")))?;
        let near = gpu.map(|gpu| cpus_near(&gpu.pci_address)).unwrap_or_default();
        let mut wishes = group.gather(Wish { usable, near })?;
        for rank in 0..Plan::RANKS {
            if wishes[rank].near.is_empty() {
                wishes[rank].near = wishes[1 - rank].near.clone();
            }
        }
        choose_cpus(&wishes)[group.rank()]
    };
    let refused =
        |_| Error::unavailable(format!("cannot run on CPU {}: it is absent, or not allowed to this job", cpu.id));
    bind(cpu.id).map_err(refused)?;
    Ok(cpu)
}

fn enforce(requirement: Requirement, ranks: &[Rank]) -> Result<()> {
    let obstacle = match requirement {
        Requirement::DistinctNodes => {
            (ranks[0].host == ranks[1].host).then(|| format!("both ranks are on {}", ranks[0].host))
        }
        Requirement::DistinctGpus => match ranks.iter().find(|rank| rank.gpu.is_none()) {
            Some(rank) => Some(format!("rank {} has host buffers, and uses no GPU", rank.rank)),
            None => shared_gpu(ranks).map(|gpu| format!("both ranks are on GPU {}", gpu.index)),
        },
    };
    obstacle.map_or(Ok(()), |why| Err(Error::unavailable(format!("--require {requirement} is not met: {why}"))))
}

fn describe(plan: &Plan, rank: usize, cpu: Cpu, gpu: Option<&GpuInfo>) -> Rank {
    let Machine { host, kernel, architecture, cpu_model, gpu_driver } = Machine::here();
    let cpu =
        record::Cpu { model: cpu_model, id: cpu.id, core: cpu.core, socket: cpu.socket, cache_bytes: cpu.cache_bytes };
    let gpu = gpu.cloned().map(|gpu| record::Gpu {
        index: gpu.index,
        name: gpu.name,
        uuid: gpu.uuid,
        pci_address: gpu.pci_address,
        memory_bytes: gpu.memory_bytes,
        cache_bytes: gpu.cache_bytes,
        driver: gpu_driver,
        cuda_version: gpu.cuda_version,
        mps: gpu.mps,
    });
    Rank { rank, host, kernel, architecture, memory: plan.memory(rank).to_string(), cpu, gpu }
}
