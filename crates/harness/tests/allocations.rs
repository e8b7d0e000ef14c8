//! Tests that the timed loop makes no heap allocations. The test runs this program again as its two ranks.

#[path = "../../transport/tests/conformance/allocations.rs"]
mod counter;

use std::time::Duration;

use ferrybench_bootstrap::{BootstrapConfig, Group};
use ferrybench_harness::{BufferLocation, HostMemory, PlacedRanks, PlacementSpec, Plan, SweepRunner};
use ferrybench_record::Benchmark;
use libtest_mimic::{Arguments, Trial};

const RANK: &str = "--rank";
const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns the number of allocations for measuring one size, including its validation and its row of the record.
fn allocations(placed: &PlacedRanks, plan: &Plan) -> u64 {
    let (mut runner, ..) = SweepRunner::set_up(placed, plan).unwrap();
    let before = counter::allocation_count();
    assert!(runner.measure(plan.max_size).unwrap().verification.passed());
    let taken = counter::allocation_count() - before;
    runner.finish().unwrap();
    taken
}

fn run_rank() {
    let on_failure = &|error: &_| panic!("{error}");
    let bootstrap =
        BootstrapConfig { manual_role: None, token: None, timeout: TIMEOUT, on_listening: &|_, _| (), on_failure };
    let group = bootstrap.connect().unwrap().unwrap_or_else(|| Group::start(2, TIMEOUT).unwrap());
    let spec = PlacementSpec::new([BufferLocation::Host; 2], HostMemory::Pinned);
    let placed = PlacedRanks::new(&group, &spec).unwrap();
    for (benchmark, window, size, touch) in
        [(Benchmark::Latency, 1, 8, false), (Benchmark::Bw, 4, 16 << 10, true), (Benchmark::Bibw, 64, 8, false)]
    {
        let plan = |iterations| Plan {
            min_size: size,
            max_size: size,
            iterations: Some(iterations),
            window,
            touch,
            ..Plan::new(benchmark, spec.clone(), Default::default(), TIMEOUT)
        };
        let [few, many] = [10, 5000].map(|iterations| allocations(&placed, &plan(iterations)));
        // The margin allows for summarizing a histogram with more samples, which takes a few more allocations.
        assert!(many < few + 500, "{benchmark}: {few} allocations for 10 iterations, and {many} for 5000");
    }
    group.finalize(0, || panic!("rank 0 has not taken its leave"));
}

fn main() {
    if std::env::args().any(|argument| argument == RANK) {
        return run_rank();
    }
    let trial = Trial::test("the_timed_loop_allocates_nothing", || {
        let status = std::process::Command::new(std::env::current_exe()?).arg(RANK).status()?;
        if status.success() { Ok(()) } else { Err(status.into()) }
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit();
}
