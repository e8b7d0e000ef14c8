//! Assigns each rank its GPU and its CPU, and rejects placements and buffer sizes that cannot work.

use std::mem;

use ferrybench_bootstrap::{Group, launcher_local_rank, launcher_rank};
use ferrybench_memory::{Gpu, GpuInfo};
use ferrybench_record::RankRecord;
use ferrybench_system::{Cpu, Machine, available_memory};
use ferrybench_transport::TransportSettings;

use crate::affinity::{self, Reservation};
use crate::error::{Error, Result};
use crate::plan::{BufferLocation, PlacementSpec, Requirement};

/// This rank's GPU, its description for the record, and its claims against other runs.
pub(crate) struct Placement {
    /// The GPU that holds this rank's buffers. `None` for host buffers.
    pub(crate) gpu: Option<Gpu>,
    pub(crate) rank: RankRecord,
    pub(crate) reservation: Reservation,
}

impl Placement {
    /// Opens this rank's GPU if it needs one, and binds the rank to a CPU. Collective.
    pub(crate) fn new(group: &Group, spec: &PlacementSpec) -> Result<Self> {
        let on_gpu = !spec.memory(group).is_host();
        let info = (on_gpu || spec.gpus.is_some()).then(|| choose_gpu(spec, group.rank(), group.local_rank()));
        let info = info.transpose()?;
        // Open the GPU before binding, because the CUDA driver starts threads that must not inherit the single CPU.
        let gpu = info.as_ref().filter(|_| on_gpu).map(Gpu::open).transpose()?;
        let (cpu, reservation) = affinity::bind_rank(group, spec, info.as_ref(), gpu.as_ref().map(Gpu::info))?;
        Ok(Self { rank: describe_rank(group, spec, cpu, gpu.as_ref().map(Gpu::info)), gpu, reservation })
    }

    /// Fails if the pair's placement does not meet a `--require` option. Collective over the pair.
    pub(crate) fn check_requirements(&self, pair: &Group, spec: &PlacementSpec) -> Result<()> {
        let ranks = pair.allgather(self.rank.clone())?;
        spec.require.iter().try_for_each(|&requirement| enforce(requirement, pair, &ranks))
    }
}

impl PlacementSpec {
    /// Opens this rank's GPU for the life of the process, as OSU does before `MPI_Init`. Some MPI libraries look for a
    /// CUDA context only then. Errors are ignored here, and reported when the ranks are placed.
    pub fn open_gpu_for_mpi(&self) {
        let place = launcher_rank().zip(launcher_local_rank()).filter(|_| self.buffers != [BufferLocation::Host; 2]);
        let info = place.and_then(|(rank, local_rank)| choose_gpu(self, rank, local_rank).ok());
        mem::forget(info.map(|info| Gpu::open(&info)));
    }
}

/// Groups the ranks by physical machine. Ranks in different containers on one machine are in the same group.
pub(crate) fn machines(group: &Group) -> Vec<Vec<usize>> {
    group.partition_by_node(|first, other| first.shares_kernel(other))
}

/// Returns the GPU that holds the buffers of both ranks of a pair, if they use the same one.
pub(crate) fn shared_gpu(ranks: &[RankRecord]) -> Option<&ferrybench_record::GpuRecord> {
    ranks[0].gpu.as_ref().filter(|first| ranks[1].gpu.as_ref().is_some_and(|second| first.uuid == second.uuid))
}

/// Fails if a machine lacks the host memory for its ranks' buffers of `bytes` each and their staging memory.
/// Collective.
///
/// Linux would overcommit and later kill the process. Device memory needs no check, because its allocation fails.
pub(crate) fn require_host_memory(
    group: &Group,
    spec: &PlacementSpec,
    bytes: usize,
    settings: &TransportSettings,
) -> Result<()> {
    let staging = if spec.buffers == [BufferLocation::Host; 2] { 0 } else { settings.staging_bytes() };
    let own = (staging + if spec.memory(group).is_host() { bytes } else { 0 }) as u64;
    // This collective call makes every rank read the available memory before any rank allocates.
    let shortage = group.reduce_broadcast((own, available_memory()), |all| {
        machines(group).iter().find_map(|ranks| {
            let needed = ranks.iter().map(|&rank| all[rank].0).sum::<u64>();
            all[ranks[0]].1.filter(|&available| needed > available).map(|available| (needed, available))
        })
    })?;
    shortage.map_or(Ok(()), |(needed, available)| {
        Err(Error::unavailable(format!(
            "the buffers do not fit: they need {} MiB of host memory, and {} MiB are available; \
             lower -m, -W or --chunk",
            needed >> 20,
            available >> 20
        )))
    })
}

/// Returns the GPU that `--gpus` names for `rank`, or else the local rank modulo the number of visible GPUs.
fn choose_gpu(spec: &PlacementSpec, rank: usize, local_rank: usize) -> Result<GpuInfo> {
    let visible = GpuInfo::visible()?;
    let (count, named) = (visible.len(), spec.gpus.as_ref().and_then(|gpus| gpus.get(rank)));
    let index = named.copied().unwrap_or(local_rank % count);
    let missing = || Error::unavailable(format!("--gpus names GPU {index}, but the driver lists {count}, from GPU 0"));
    visible.into_iter().nth(index).ok_or_else(missing)
}

fn enforce(requirement: Requirement, pair: &Group, ranks: &[RankRecord]) -> Result<()> {
    let violation = match requirement {
        Requirement::DistinctNodes => {
            pair.node(0).is_same(pair.node(1)).then(|| format!("both ranks are on {}", ranks[0].host))
        }
        Requirement::DistinctGpus => match ranks.iter().find(|rank| rank.gpu.is_none()) {
            Some(rank) => Some(format!("rank {} has host buffers, and uses no GPU", rank.rank)),
            None => shared_gpu(ranks).map(|gpu| format!("both ranks are on GPU {}", gpu.index)),
        },
    };
    violation.map_or(Ok(()), |why| Err(Error::unavailable(format!("--require {requirement} is not met: {why}"))))
}

/// Describes this rank's host, CPU and GPU for the record.
fn describe_rank(group: &Group, spec: &PlacementSpec, cpu: Cpu, gpu: Option<&GpuInfo>) -> RankRecord {
    let (rank, host) = (group.rank(), group.node(group.rank()).host.clone());
    let Machine { kernel, architecture, cpu_model, gpu_driver } = Machine::local();
    let cpu = ferrybench_record::CpuRecord {
        model: cpu_model,
        id: cpu.id,
        core: cpu.core,
        socket: cpu.socket,
        numa_node: None,
        cache_bytes: cpu.cache_bytes,
    };
    let gpu = gpu.cloned().map(|gpu| ferrybench_record::GpuRecord {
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
    let node = (0..rank).find(|&other| group.node(other).is_same(group.node(rank))).unwrap_or(rank);
    RankRecord { rank, host, node, kernel, architecture, memory: spec.memory(group).to_string(), cpu, gpu, nic: None }
}
