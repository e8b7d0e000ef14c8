//! Assigns each rank its GPU and its CPU, and rejects placements and buffer sizes that cannot work.

use std::cell::OnceCell;
use std::mem;

use ferrybench_bootstrap::{Group, launcher_local_rank, launcher_rank};
use ferrybench_memory::{Gpu, GpuInfo};
use ferrybench_record::{Note, RankRecord};
use ferrybench_system::available_memory;
use ferrybench_transport::TransportSettings;
use itertools::Itertools;

use crate::affinity::{self, Reservation};
use crate::describe;
use crate::error::{Error, Result};
use crate::plan::PlacementSpec;

/// Ranks that have been given their GPUs and CPUs. They can run several size sweeps, one after another.
pub struct PlacedRanks<'a> {
    /// All ranks of the job.
    pub world: &'a Group,
    /// The part of `world` that this rank works in, if a workload has split the ranks. It is kept for later sweeps.
    pub(crate) subgroup: OnceCell<Group>,
    pub(crate) placement: Placement,
}

/// This rank's GPU, its description for the record (the JSON result file), and its claims, which show other ferrybench
/// runs which CPUs and GPUs are in use.
pub(crate) struct Placement {
    /// The GPU that holds this rank's buffers. `None` for host buffers.
    pub(crate) gpu: Option<Gpu>,
    pub(crate) rank: RankRecord,
    pub(crate) reservation: Reservation,
}

impl<'a> PlacedRanks<'a> {
    /// Gives each rank its GPU and its CPU. Collective.
    pub fn new(world: &'a Group, spec: &PlacementSpec) -> Result<Self> {
        let placement = Placement::new(world, spec).map_err(Error::during_setup)?;
        world.barrier().map_err(|error| Error::from(error).during_setup())?;
        Ok(Self { world, subgroup: OnceCell::new(), placement })
    }

    /// Notifies the other ranks that this rank is aborting with `error`.
    pub fn broadcast_abort(&self, error: &Error) {
        [self.world].into_iter().chain(self.subgroup.get()).for_each(|group| error.announce(group));
    }

    /// Releases the claims on CPUs and GPUs, so that other runs can use them. Dropping the value also does this.
    pub fn release(&mut self) {
        self.placement.reservation = Reservation::default();
    }

    /// Returns, on rank 0, warnings about other runs that have affected the ranks since they were placed. Collective.
    pub fn other_run_warnings(&self) -> Result<Vec<Note>> {
        self.placement.reservation.warnings(self.world).map_err(|error| error.at("between two sizes".into()))
    }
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
        Ok(Self { rank: describe::rank(group, spec, cpu, gpu.as_ref().map(Gpu::info)), gpu, reservation })
    }
}

impl PlacementSpec {
    /// Opens this rank's GPU for the life of the process, as OSU does before `MPI_Init`. Some MPI libraries look for a
    /// CUDA context only then. Errors are ignored here, and reported when the ranks are placed.
    pub fn open_gpu_for_mpi(&self) {
        let place = launcher_rank().zip(launcher_local_rank()).filter(|_| self.has_gpu());
        let info = place.and_then(|(rank, local_rank)| choose_gpu(self, rank, local_rank).ok());
        mem::forget(info.map(|info| Gpu::open(&info)));
    }
}

/// Groups the ranks by physical machine. Ranks in different containers on one machine are in the same group.
pub(crate) fn machines(group: &Group) -> Vec<Vec<usize>> {
    group.partition_by_node(|first, other| first.shares_kernel(other))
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
    let staging = if spec.has_gpu() { settings.staging_bytes() } else { 0 };
    let own = (staging + if spec.memory(group).is_host() { bytes } else { 0 }) as u64;
    // This collective call makes every rank read the available memory before any rank allocates.
    let shortage = group.reduce_broadcast((own, available_memory()), |all| {
        machines(group).iter().find_map(|ranks| {
            let needed = ranks.iter().map(|&rank| all[rank].0).sum::<u64>();
            all[ranks[0]].1.filter(|&available| needed > available).map(|available| (needed, available))
        })
    })?;
    let Some((needed, available)) = shortage else { return Ok(()) };
    Err(Error::unavailable(format!(
        "the buffers do not fit: they need {} MiB of host memory, and {} MiB are available; lower -m, or -W or \
         --chunk where they apply",
        needed >> 20,
        available >> 20
    )))
}

/// Fails if a GPU lacks the memory for the buffers of all its ranks, which have `bytes` on `gpu` each. Collective.
///
/// Managed buffers that fit one by one would otherwise be granted, and thrash.
pub(crate) fn require_gpu_memory(group: &Group, gpu: Option<&Gpu>, bytes: usize) -> Result<()> {
    let own = gpu.map(|gpu| gpu.free_memory().map(|free| (gpu.info().uuid.clone(), bytes, free))).transpose()?;
    let shortage = group.reduce_broadcast(own, |all| {
        let by_gpu = all.into_iter().flatten().map(|(uuid, bytes, free)| (uuid, (bytes, free))).into_grouping_map();
        let totals = by_gpu.reduce(|(needed, free), _, (bytes, other)| (needed + bytes, free.min(other)));
        totals.into_values().filter(|(needed, free)| needed > free).max()
    })?;
    let Some((needed, free)) = shortage else { return Ok(()) };
    Err(Error::unavailable(format!(
        "the buffers do not fit: they need {} MiB on one GPU, and {} MiB are free; lower -m, or -W where it applies",
        needed >> 20,
        free >> 20
    )))
}

/// Returns the GPU that `--gpus` names for `rank`, or else the local rank modulo the number of visible GPUs.
fn choose_gpu(spec: &PlacementSpec, rank: usize, local_rank: usize) -> Result<GpuInfo> {
    let visible = GpuInfo::visible()?;
    let (count, named) = (visible.len(), spec.gpus.as_ref().and_then(|gpus| gpus.get(rank)));
    let index = named.copied().unwrap_or(local_rank % count);
    let missing =
        || Error::unavailable(format!("--gpus names GPU {index}, but the driver lists only {count}, numbered from 0"));
    visible.into_iter().nth(index).ok_or_else(missing)
}
