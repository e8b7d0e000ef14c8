//! Pairs up the placed ranks, and checks where the two ranks of a pair are.

use ferrybench_bootstrap::Group;
use ferrybench_record::{GpuRecord, RankRecord};

use crate::error::{Error, Result};
use crate::placement::{PlacedRanks, Placement};
use crate::plan::{PlacementSpec, Plan, Requirement};

/// Returns the group of this rank's pair. As in OSU, rank `r` of the lower half is paired with rank `r + size / 2`.
/// Collective.
pub(super) fn pair_up<'a>(placed: &'a PlacedRanks) -> Result<&'a Group> {
    let (world, size) = (placed.world, placed.world.size());
    if size > Plan::RANKS_PER_PAIR && placed.subgroup.get().is_none() {
        let pair = world.split_pair((world.rank() + size / 2) % size)?;
        placed.subgroup.get_or_init(|| pair);
        world.barrier()?;
    }
    Ok(placed.subgroup.get().unwrap_or(world))
}

impl Placement {
    /// Fails if the pair's placement does not meet a `--require` option. Collective over the pair.
    pub(crate) fn check_requirements(&self, pair: &Group, spec: &PlacementSpec) -> Result<()> {
        let ranks = pair.allgather(self.rank.clone())?;
        spec.require.iter().try_for_each(|&requirement| enforce(requirement, pair, &ranks))
    }
}

/// Returns the GPU that holds the buffers of both ranks of a pair, if they use the same one.
pub(crate) fn shared_gpu(ranks: &[RankRecord]) -> Option<&GpuRecord> {
    ranks[0].gpu.as_ref().filter(|first| ranks[1].gpu.as_ref().is_some_and(|second| first.uuid == second.uuid))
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
