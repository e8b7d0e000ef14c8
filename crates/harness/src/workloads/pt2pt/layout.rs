//! Computes which messages each stage of a pt2pt measurement sends, and the buffer sizes that they need.
//!
//! A slot is the part of a buffer that holds one message and its guard bytes. The validation pass is an untimed
//! transfer of distinct messages that follows the timed loop of each size.

use ferrybench_memory::Slots;
use ferrybench_record::Benchmark;

use crate::plan::{BufferNum, Plan};

/// The extra bytes that a buffer may take so that each message of the validation pass has its own slot.
const PASS_EXTRA_BYTES: usize = 6 << 20;
/// The most messages in one direction of the validation pass when the window size is 1.
const PASS_SINGLE_MESSAGES: usize = 8;
/// The buffer size for one direction of the validation warm-up, unless a single exchange needs more.
const VALIDATION_WARMUP_BYTES: usize = 8 << 20;

/// Batches of messages in one direction. Message `n` uses slot `n` modulo the number of slots.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    /// The message size that is being measured. For acknowledgements, it differs from the length in `slots`.
    pub(crate) size: usize,
    pub(crate) slots: Slots,
    /// The number of messages that are posted together.
    pub(crate) batch: usize,
    pub(crate) batches: usize,
}

impl Flow {
    pub(crate) fn messages(self) -> usize {
        self.batch * self.batches
    }
}

/// Returns the flows of one timed iteration, indexed by sending rank.
pub(crate) fn timed(plan: &Plan, size: usize) -> [Flow; 2] {
    let count = if plan.buffer_num_in_effect() == BufferNum::Multiple { plan.window } else { 1 };
    let window = Flow { size, slots: Slots::new(size, count), batch: plan.window, batches: 1 };
    let acknowledgement = Flow { size, slots: Slots::new(1, 1), batch: 1, batches: 1 };
    let reply = if plan.benchmark.single_pair_benchmark() == Benchmark::Bw { acknowledgement } else { window };
    if plan.initiator == 0 { [window, reply] } else { [reply, window] }
}

/// Returns the flow of the untimed validation pass, which is the same in both directions.
///
/// A transport may move a window differently from a single message, so the pass sends at least two messages together
/// even if only one slot fits.
pub(crate) fn validation_pass(plan: &Plan, size: usize) -> Flow {
    let fit = 1 + PASS_EXTRA_BYTES / Slots::new(size, 1).stride();
    let fit = fit.max(timed(plan, size)[plan.initiator].slots.count.min(2));
    let count = fit.min(if plan.window == 1 { PASS_SINGLE_MESSAGES } else { plan.window });
    let (batch, batches) = if plan.window == 1 { (1, count) } else { (count.max(2), 1) };
    Flow { size, slots: Slots::new(size, count), batch, batches }
}

/// Returns the flows of the validation warm-up, indexed by sending rank, or `None` if the plan has none.
///
/// These untimed exchanges run between a check and the next timed iteration, to bring the ranks and the GPU back to a
/// steady state. Their messages are validated too, so each needs its own slot. If that would take too much memory, the
/// windows are made smaller first, and then the number of exchanges is reduced.
pub(crate) fn validation_warmup(plan: &Plan, size: usize) -> Option<[Flow; 2]> {
    let wanted = Some(plan.validation_warmup).filter(|&wanted| plan.validation && wanted > 0)?;
    let fit = VALIDATION_WARMUP_BYTES / Slots::new(size, 1).stride();
    let window = (fit / wanted).clamp(plan.window.min(2), plan.window);
    let batches = (fit / window).clamp(1, wanted);
    Some(timed(plan, size).map(|flow| {
        let batch = flow.batch.min(window);
        Flow { size, slots: Slots::new(flow.slots.len, batch * batches), batch, batches }
    }))
}

/// The buffer sizes in bytes that suffice for every message size, indexed by sending rank.
#[derive(Clone, Copy)]
pub(crate) struct BufferSizes {
    pub(crate) main: [usize; 2],
    pub(crate) validation_warmup: Option<[usize; 2]>,
}

impl BufferSizes {
    pub(crate) fn for_plans(plans: &[Plan]) -> Self {
        let elementwise_max = |a: [usize; 2], b: [usize; 2]| [a[0].max(b[0]), a[1].max(b[1])];
        let bytes = |flows: [Flow; 2]| flows.map(|flow| flow.slots.buffer_size());
        let sizes = || plans.iter().flat_map(|plan| plan.sizes().map(move |size| (plan, size)));
        let main = sizes().flat_map(|(plan, size)| {
            // With managed memory, a whole window is touched in both buffers, even if the reply is only one byte.
            let touched = plan.placement.is_managed().then(|| [timed(plan, size)[plan.initiator]; 2]);
            [timed(plan, size), [validation_pass(plan, size); 2]].into_iter().chain(touched)
        });
        let main = main.map(bytes).fold([0; 2], elementwise_max);
        let warmups = sizes().filter_map(|(plan, size)| validation_warmup(plan, size));
        Self { main, validation_warmup: warmups.map(bytes).reduce(elementwise_max) }
    }

    /// Returns the total bytes that each rank allocates: sources for one direction and destinations for the other.
    pub(crate) fn per_rank(self) -> usize {
        self.main.iter().chain(self.validation_warmup.iter().flatten()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{BufferLocation, HostMemory, PlacementSpec};

    fn plans() -> impl Iterator<Item = Plan> {
        let windows = [(Benchmark::Latency, 1), (Benchmark::Bw, 2), (Benchmark::Bw, 64), (Benchmark::Bibw, 8192)];
        let checks = [(false, 5), (true, 0), (true, 5), (true, 10)];
        let placement = || PlacementSpec::new([BufferLocation::Device; 2], HostMemory::Pinned);
        windows.into_iter().flat_map(move |(benchmark, window)| {
            checks.into_iter().flat_map(move |(validation, validation_warmup)| {
                [1, 4 << 20, 1 << 30].map(|max_size| Plan {
                    window,
                    validation,
                    validation_warmup,
                    min_size: 0,
                    max_size,
                    ..Plan::new(benchmark, placement(), Default::default(), Default::default())
                })
            })
        })
    }

    #[test]
    fn buffers_exceed_the_requested_size_by_at_most_48_mib() {
        for plan in plans() {
            let warmup_slots = if plan.validation_warmup > 0 { plan.window.min(2) } else { 0 };
            let requested = 2 * plan.max_size * if plan.validation { plan.window + warmup_slots } else { 1 };
            let taken = BufferSizes::for_plans(std::slice::from_ref(&plan)).per_rank() + plan.settings.staging_bytes();
            assert!(taken <= requested + (48 << 20), "{taken} bytes for {plan:?}");
        }
    }

    #[test]
    fn with_validation_no_two_messages_share_a_slot() {
        for plan in plans().filter(|plan| plan.validation) {
            for size in plan.sizes() {
                for flow in validation_warmup(&plan, size).into_iter().flatten().chain(timed(&plan, size)) {
                    assert_eq!(flow.slots.count, flow.messages(), "{flow:?}");
                    assert!(flow.slots.count <= Slots::MAX_COUNT && [size, 1].contains(&flow.slots.len), "{flow:?}");
                }
                assert_eq!(validation_pass(&plan, size).slots.count, validation_pass(&plan, size).messages());
            }
        }
    }

    #[test]
    fn the_validation_pass_sends_windows_as_windows() {
        for plan in plans() {
            assert!(plan.sizes().all(|size| (validation_pass(&plan, size).batch > 1) == (plan.window > 1)), "{plan:?}");
        }
    }
}
