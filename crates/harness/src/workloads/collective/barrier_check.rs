//! Checks that a barrier, which moves no data, holds every rank until the last one has entered it.

use std::thread;
use std::time::{Duration, Instant};

use ferrybench_bootstrap::Group;
use ferrybench_record::{BufferRole, Mismatch};
use ferrybench_transport::Operation;

use crate::error::Result;

/// How long one rank waits before it enters the barrier.
const DELAY: Duration = Duration::from_millis(10);
/// The most ranks that are late in turn.
const MAX_LATE_RANKS: usize = 32;

/// Runs the barrier once with each rank late, or with evenly spaced ranks if there are many. Returns a mismatch if this
/// rank left before the late rank can have entered. Collective.
pub(super) fn check(world: &Group, barrier: &mut dyn Operation) -> Result<Option<Mismatch>> {
    let (mut mismatch, turns) = (None, world.size().min(MAX_LATE_RANKS));
    for late in (0..turns).map(|turn| turn * (world.size() - 1) / (turns - 1)) {
        // Every rank reads its clock before the late rank starts its delay, so the clocks need not agree on the time.
        let start = Instant::now();
        world.barrier()?;
        if world.rank() == late {
            thread::sleep(DELAY);
        }
        barrier.start().and_then(|()| barrier.wait())?;
        let waited = start.elapsed();
        // The margin allows for clocks that run at slightly different rates.
        mismatch = mismatch.or((waited < DELAY.mul_f64(0.9)).then(|| Mismatch {
            rank: world.rank(),
            sender: Some(late),
            buffer: Some(BufferRole::None),
            stage: "the untimed check".into(),
            kind: "early exit".into(),
            evidence: format!(
                "it left after {:.2} ms, and rank {late} entered after {DELAY:?}",
                waited.as_secs_f64() * 1e3
            ),
            ..Mismatch::default()
        }));
    }
    Ok(mismatch)
}
