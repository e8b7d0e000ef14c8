//! Which messages each stage of a size moves, and how much room they need.

use ferrybench_memory::Slots;
use ferrybench_results::Benchmark;

use crate::plan::{BufferNum, Plan};

/// The room that a buffer gets beyond its timed messages, for the distinct ones of the untimed pass.
const SPARE: usize = 6 << 20;
/// The lone messages of one direction in that pass.
const LONE_MESSAGES: usize = 8;
/// The room for rehearsals in each direction, unless a single one needs more.
const REHEARSAL_ROOM: usize = 8 << 20;

/// Batches of messages that go one way. Message `n` lies in slot `n` modulo their count.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Flow {
    pub(crate) slots: Slots,
    /// The messages that are posted together.
    pub(crate) batch: usize,
    pub(crate) batches: usize,
}

impl Flow {
    pub(crate) fn messages(self) -> usize {
        self.batch * self.batches
    }
}

/// One iteration, by sender.
pub(crate) fn timed(plan: &Plan, size: usize) -> [Flow; 2] {
    let count = if plan.buffer_num_in_effect() == BufferNum::Multiple { plan.window } else { 1 };
    let window = Flow { slots: Slots::new(size, count), batch: plan.window, batches: 1 };
    let acknowledgement = Flow { slots: Slots::new(1, 1), batch: 1, batches: 1 };
    let reply = if plan.benchmark.of_each_pair() == Benchmark::Bw { acknowledgement } else { window };
    if plan.leader == 0 { [window, reply] } else { [reply, window] }
}

/// The untimed pass in either direction. A window stays a window, which may take another path than
/// a lone message, even where it has room for one slot only.
pub(crate) fn pass(plan: &Plan, size: usize) -> Flow {
    let fit = 1 + SPARE / Slots::new(size, 1).stride();
    let fit = fit.max(timed(plan, size)[plan.leader].slots.count.min(2));
    let count = fit.min(if plan.window == 1 { LONE_MESSAGES } else { plan.window });
    let (batch, batches) = if plan.window == 1 { (1, count) } else { (count.max(2), 1) };
    Flow { slots: Slots::new(size, count), batch, batches }
}

/// The untimed exchanges that come between a check and a timed iteration, by sender. They bring the
/// ranks and the GPU back into step. Each of their messages is checked too, and so needs a slot of
/// its own. Where that would take too much room, their windows are narrower, and then they are fewer.
pub(crate) fn rehearsals(plan: &Plan, size: usize) -> Option<[Flow; 2]> {
    let wanted = Some(plan.validation_warmup).filter(|&wanted| plan.validation && wanted > 0)?;
    let fit = REHEARSAL_ROOM / Slots::new(size, 1).stride();
    let window = (fit / wanted).clamp(plan.window.min(2), plan.window);
    let batches = (fit / window).clamp(1, wanted);
    Some(timed(plan, size).map(|flow| {
        let batch = flow.batch.min(window);
        Flow { slots: Slots::new(flow.slots.len, batch * batches), batch, batches }
    }))
}

/// The bytes of the buffers that serve every size, by sender.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub(crate) main: [usize; 2],
    pub(crate) rehearsals: Option<[usize; 2]>,
}

impl Room {
    pub(crate) fn of(plans: &[Plan]) -> Self {
        let most = |a: [usize; 2], b: [usize; 2]| [a[0].max(b[0]), a[1].max(b[1])];
        let bytes = |flows: [Flow; 2]| flows.map(|flow| flow.slots.buffer_size());
        let sizes = || plans.iter().flat_map(|plan| plan.sizes().map(move |size| (plan, size)));
        let main = sizes().flat_map(|(plan, size)| {
            // A whole window is touched in both buffers, even where the reply is one byte.
            let touched = plan.site.is_managed().then(|| [timed(plan, size)[plan.leader]; 2]);
            [timed(plan, size), [pass(plan, size); 2]].into_iter().chain(touched)
        });
        Self {
            main: main.map(bytes).fold([0; 2], most),
            rehearsals: sizes().filter_map(|(plan, size)| rehearsals(plan, size)).map(bytes).reduce(most),
        }
    }

    /// What each rank allocates: a source for one direction, and a destination for the other.
    pub(crate) fn per_rank(self) -> usize {
        self.main.iter().chain(self.rehearsals.iter().flatten()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::{HostMemory, Location, Site};

    fn plans() -> impl Iterator<Item = Plan> {
        let windows = [(Benchmark::Latency, 1), (Benchmark::Bw, 2), (Benchmark::Bw, 64), (Benchmark::Bibw, 8192)];
        let checks = [(false, 5), (true, 0), (true, 5), (true, 10)];
        windows.into_iter().flat_map(move |(benchmark, window)| {
            checks.into_iter().flat_map(move |(validation, validation_warmup)| {
                [1, 4 << 20, 1 << 30].map(|max_size| Plan {
                    window,
                    validation,
                    validation_warmup,
                    min_size: 0,
                    max_size,
                    benchmark,
                    leader: 0,
                    site: Site {
                        buffers: [Location::Device; 2],
                        host_memory: HostMemory::Pinned,
                        gpus: None,
                        cpus: None,
                        require: Vec::new(),
                    },
                    iterations: None,
                    warmup: None,
                    time_per_size: None,
                    buffer_num: BufferNum::Single,
                    touch: false,
                    percentiles: Vec::new(),
                    settings: Default::default(),
                    timeout: Default::default(),
                })
            })
        })
    }

    #[test]
    fn a_rank_takes_little_more_than_the_buffers_that_the_options_call_for() {
        for plan in plans() {
            let rehearsal = if plan.validation_warmup > 0 { plan.window.min(2) } else { 0 };
            let called_for = 2 * plan.max_size * if plan.validation { plan.window + rehearsal } else { 1 };
            let taken = Room::of(std::slice::from_ref(&plan)).per_rank() + plan.settings.staging_bytes();
            assert!(taken <= called_for + (48 << 20), "{taken} bytes for {plan:?}");
        }
    }

    #[test]
    fn with_validation_no_two_messages_share_a_slot() {
        for plan in plans().filter(|plan| plan.validation) {
            for size in plan.sizes() {
                for flow in rehearsals(&plan, size).into_iter().flatten().chain(timed(&plan, size)) {
                    assert_eq!(flow.slots.count, flow.messages(), "{flow:?}");
                    assert!(flow.slots.count <= Slots::MAX_COUNT && [size, 1].contains(&flow.slots.len), "{flow:?}");
                }
                assert_eq!(pass(&plan, size).slots.count, pass(&plan, size).messages());
            }
        }
    }

    #[test]
    fn the_pass_sends_windows_as_windows() {
        for plan in plans() {
            assert!(plan.sizes().all(|size| (pass(&plan, size).batch > 1) == (plan.window > 1)), "{plan:?}");
        }
    }
}
