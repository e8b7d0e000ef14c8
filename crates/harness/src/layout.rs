//! Which messages each stage of a size moves, and how much room they need.

use ferrybench_memory::Slots;
use ferrybench_results::Benchmark;

use crate::plan::{BufferNum, Plan};

/// The room that a buffer gets beyond its timed messages, for the distinct ones of the untimed pass.
const SPARE: usize = 6 << 20;
/// The lone messages of one direction in that pass.
const LONE_MESSAGES: usize = 8;
/// The room for rehearsals, in each direction.
const REHEARSAL_ROOM: usize = 2 << 20;
/// The widest window of a rehearsal.
const REHEARSAL_WINDOW: usize = 64;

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
    let window = Flow { slots: Slots { len: size, count }, batch: plan.window, batches: 1 };
    let acknowledgement = Flow { slots: Slots { len: 1, count: 1 }, batch: 1, batches: 1 };
    [window, if plan.benchmark == Benchmark::Bw { acknowledgement } else { window }]
}

/// The untimed pass in either direction. A window stays a window, which may take another path than
/// a lone message, even where it has room for one slot only.
pub(crate) fn pass(plan: &Plan, size: usize) -> Flow {
    let fit = 1 + SPARE / Slots { len: size, count: 1 }.stride();
    let count = fit.min(if plan.window == 1 { LONE_MESSAGES } else { plan.window });
    let (batch, batches) = if plan.window == 1 { (1, count) } else { (count.max(2), 1) };
    Flow { slots: Slots { len: size, count }, batch, batches }
}

/// The untimed exchanges that come between a check and a timed iteration, by sender. They bring the
/// ranks and the GPU back into step. Each of their messages is checked too, and so needs a slot of
/// its own: where that would take too much room, they are shorter than the timed ones.
pub(crate) fn rehearsals(plan: &Plan, size: usize) -> Option<[Flow; 2]> {
    let batches = plan.validation_warmup;
    let shrink = |flow: Flow| {
        let batch = flow.batch.min(REHEARSAL_WINDOW);
        let count = batch * batches;
        Flow { slots: Slots { len: flow.slots.len.min(REHEARSAL_ROOM / count), count }, batch, batches }
    };
    (plan.validation && batches > 0).then(|| timed(plan, size).map(shrink))
}

/// The bytes of the buffers that serve every size, by sender.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub(crate) main: [usize; 2],
    pub(crate) rehearsals: Option<[usize; 2]>,
}

impl Room {
    pub(crate) fn of(plan: &Plan) -> Self {
        let most = |a: [usize; 2], b: [usize; 2]| [a[0].max(b[0]), a[1].max(b[1])];
        let bytes = |flows: [Flow; 2]| flows.map(|flow| flow.slots.buffer_size());
        let main = plan.sizes().flat_map(|size| [timed(plan, size), [pass(plan, size); 2]]);
        Self {
            main: main.map(bytes).fold([0; 2], most),
            rehearsals: plan.sizes().filter_map(|size| rehearsals(plan, size)).map(bytes).reduce(most),
        }
    }

    /// What each rank allocates: a source for one direction, and a destination for the other.
    pub(crate) fn per_rank(self) -> usize {
        self.main.iter().chain(self.rehearsals.iter().flatten()).sum()
    }
}
