//! The notes and warnings that keep a user from misreading the results of pairs, such as buffers that fit in a cache.

use ferrybench_bootstrap::Group;
use ferrybench_record::{Note, NoteCode, RankRecord};
use itertools::Itertools;

use super::pair_placement::shared_gpu;
use super::{layout, touch};
use crate::plan::Plan;

/// Returns the notes on what a sweep really measures. `local` says that the messages stay within host memory or within
/// one GPU's memory, and `pairs` is the number of pairs that may share a cache.
pub(crate) fn sweep_notes(plan: &Plan, ranks: &[RankRecord], local: bool, pairs: usize) -> Vec<Note> {
    let fits = |ends: usize, what: &str, cache: &str, bytes: usize| {
        let touched =
            |size| layout::timed(plan, size).iter().map(|flow| pairs * ends * flow.slots.len * flow.slots.count).sum();
        let size = plan.sizes().take_while(|&size| bytes >= touched(size)).last()?;
        Some(NoteCode::FitsInCache { max_size: size }.info(format!(
            "up to {size} B {what} fit in {cache} ({} KiB), so the data may never reach memory",
            bytes >> 10
        )))
    };
    let on_host: Vec<_> = ranks.iter().filter(|rank| rank.gpu.is_none()).collect();
    let in_cpu_cache = |ends, what| fits(ends, what, "the CPU's last-level cache", on_host[0].cpu.cache_bytes?);
    let sweep_notes = match (shared_gpu(ranks), on_host.len()) {
        (Some(gpu), _) if local => {
            [Some(shared_gpu_note(gpu.index)), fits(2, "the buffers", "the GPU's L2 cache", gpu.cache_bytes)]
        }
        (None, 1) => [in_cpu_cache(1, "the host buffers"), None],
        (None, 2) if local => [in_cpu_cache(2, "the buffers"), None],
        _ => [None, None],
    };
    sweep_notes.into_iter().flatten().chain(touch::note(plan)).chain(time_sliced_touch(plan, ranks)).collect()
}

/// Returns the notes on what raw copy results really measure.
pub(crate) fn raw_copy_notes(ranks: &[RankRecord]) -> Vec<Note> {
    let between_gpus = ranks.iter().all(|rank| rank.gpu.is_some()).then(|| match shared_gpu(ranks) {
        Some(gpu) => shared_gpu_note(gpu.index),
        None => NoteCode::UntestedPath.info(
            "between two GPUs only the raw copy bandwidth is measured, and that is not tested by the project \
                on such hardware",
        ),
    });
    let unread = "the receiver does not read the messages, so data that fits in a cache may never reach memory";
    between_gpus.into_iter().chain([NoteCode::UnreadMessages.info(unread)]).collect()
}

fn shared_gpu_note(gpu: usize) -> Note {
    NoteCode::SharedGpu.info(format!("both ranks use GPU {gpu}, so this measures its memory and not a link"))
}

/// Returns a note if the first two ranks appear to be on different nodes that are containers on one machine.
pub(crate) fn same_machine_note(group: &Group) -> Option<Note> {
    let (first, second) = (group.node(0), group.node(1));
    (first.shares_kernel(second) && !first.is_same(second)).then(|| {
        NoteCode::SharedMachine
            .info(format!("{} and {} share one Linux kernel, so they are on the same machine", first.host, second.host))
    })
}

/// Returns a warning if a multi-node job has pairs within one node, whose results could be mistaken for the network's.
/// `ranks` must hold all ranks of `group`.
pub(crate) fn pairs_within_nodes(group: &Group, ranks: &[RankRecord]) -> Option<Note> {
    let (pairs, together) = (ranks.len() / 2, |first, second| group.node(first).is_same(group.node(second)));
    let within = (0..pairs).filter(|&rank| together(rank, rank + pairs)).count();
    (within > 0 && !(0..ranks.len()).all(|rank| together(0, rank))).then(|| {
        NoteCode::PairsWithinNodes.warning(format!(
            "in {within} of {pairs} pairs both ranks are on one node, because rank r is paired with rank r + \
             {pairs}; use --require distinct-nodes to reject such a placement"
        ))
    })
}

/// Returns a warning if pairs that run at the same time share a GPU without MPS.
pub(crate) fn time_slicing(ranks: &[RankRecord]) -> Option<Note> {
    let on_gpus = ranks.iter().filter_map(|rank| Some((rank.gpu.as_ref()?, rank.rank % (ranks.len() / 2))));
    let by_pair = on_gpus.filter(|(gpu, _)| gpu.mps != Some(true)).map(|(gpu, pair)| (&gpu.uuid, pair)).unique();
    (!by_pair.map(|(uuid, _)| uuid).all_unique()).then(|| {
        NoteCode::GpuTimeSliced.warning("pairs share a GPU without MPS, so the results include its time-slicing")
    })
}

/// Returns a note if both ranks of a pair touch their messages on one GPU without MPS.
pub(crate) fn time_sliced_touch(plan: &Plan, ranks: &[RankRecord]) -> Option<Note> {
    let gpu = shared_gpu(ranks).filter(|gpu| plan.touch && gpu.mps != Some(true))?;
    Some(NoteCode::GpuTimeSliced.info(format!(
        "both ranks touch their messages on GPU {} without MPS, so the results include its time-slicing",
        gpu.index
    )))
}
