//! What a reader has to know so as not to take the figures for something that they are not.

use ferrybench_results::record::Rank;

use crate::layout;
use crate::placement::{Placement, shared_gpu};
use crate::plan::Plan;

/// What the figures measure, where messages stay within one memory.
pub(crate) fn on_local_route(plan: &Plan, ranks: &[Rank]) -> Vec<String> {
    let mut notes = Vec::new();
    let cache = if let Some(gpu) = shared_gpu(ranks) {
        notes.push(format!("both ranks use GPU {}, so this measures its memory and not a link", gpu.index));
        Some(("the GPU's L2 cache", gpu.cache_bytes))
    } else {
        ranks[0].cpu.cache_bytes.map(|bytes| ("the CPU's last-level cache", bytes))
    };
    let touched = |size| layout::timed(plan, size).iter().map(|flow| 2 * flow.slots.len * flow.slots.count).sum();
    if let Some((name, bytes)) = cache
        && let Some(size) = plan.sizes().take_while(|&size| bytes >= touched(size)).last()
    {
        notes.push(format!(
            "up to {size} B the buffers fit in {name} ({} KiB): those rows measure cache, not memory",
            bytes >> 10
        ));
    }
    notes
}

/// What makes the figures worse than the machine could give.
pub(crate) fn warnings(ranks: &[Rank]) -> Vec<String> {
    let (first, second) = (&ranks[0].cpu, &ranks[1].cpu);
    if first.id == second.id {
        vec![format!("both ranks run on CPU {}, so the figures time the scheduler; allow two cores", first.id)]
    } else if first.core == second.core {
        vec![format!("CPUs {} and {} are threads of one core, which the ranks share", first.id, second.id)]
    } else {
        Vec::new()
    }
}

/// Why the figures are no measurement at all.
pub(crate) fn disclaimer(plan: &Plan, placement: &Placement) -> Option<String> {
    let reasons = [
        placement.emulated.then(|| "the GPU is emulated".into()),
        plan.settings.fault.map(|fault| format!("a fault is planted ({fault})")),
    ];
    reasons.into_iter().flatten().reduce(|first, second| format!("{first}, and {second}"))
}
