//! Tests the runner with a benchmark that is not made of pairs of ranks. The test runs this program again as its three
//! ranks.

use std::time::{Duration, Instant};

use ferrybench_bootstrap::{BootstrapConfig, Group};
use ferrybench_harness::{
    BufferLocation, Description, HostMemory, IterationCounts, PlacedRanks, PlacementSpec, Plan, RankCount, RankResult,
    Result, Sizes, Summary, SweepRunner, Workload, WorkloadInfo,
};
use ferrybench_record::{BenchmarkFamily, BetterDirection, Metric, NoteCode, Run, Samples, Timing, Unit, Verification};
use ferrybench_report::tables::osu_table;
use libtest_mimic::{Arguments, Trial};

const RANK: &str = "--rank";
const RANKS: usize = 3;
const TIMEOUT: Duration = Duration::from_secs(60);

const SLOWEST: Metric = Metric::new("slowest", Unit::Microseconds, BetterDirection::Lower);

const ALLGATHER: WorkloadInfo = WorkloadInfo {
    name: "control_allgather",
    about: "Measure an allgather on the control channel",
    ranks: RankCount::Any,
    metrics: &[Metric::LATENCY, SLOWEST],
    family: BenchmarkFamily::BlockingCollective,
    sizes: Sizes::UpTo(16 << 10),
    options: &[],
    default_counts: [IterationCounts { warmup: 2, timed: 5 }, IterationCounts { warmup: 1, timed: 3 }],
    is_in_suite: false,
    create,
};

struct Allgather<'a> {
    world: &'a Group,
    seed: u32,
}

fn create<'a>(placed: &'a PlacedRanks, _: &'a Plan, seed: u32) -> Result<(Box<dyn Workload + 'a>, Description)> {
    let description = Description {
        params: [("datatype".into(), "byte".into())].into(),
        notes: vec![NoteCode::Configuration.info(format!("a note of rank {}", placed.world.rank()))],
        ..Description::default()
    };
    Ok((Box::new(Allgather { world: placed.world, seed }), description))
}

impl Workload for Allgather<'_> {
    fn measure(&mut self, size: usize, counts: IterationCounts) -> Result<RankResult> {
        let block = |rank: usize| vec![self.seed as u8 ^ rank as u8; size];
        let (mut samples, mut verification) = (Samples::default(), Verification::default());
        for iteration in 0..counts.warmup + counts.timed {
            let start = Instant::now();
            let blocks = self.world.allgather(block(self.world.rank()))?;
            if iteration >= counts.warmup {
                samples.add(start.elapsed());
                verification.messages_moved += 1;
            }
            assert!(blocks.into_iter().eq((0..self.world.size()).map(block)), "the ranks have different seeds");
        }
        Ok(RankResult { timings: samples.timing().into_iter().collect(), verification })
    }

    fn summarize(&self, _: usize, timings_by_rank: Vec<Vec<Timing>>) -> Summary {
        assert_eq!(timings_by_rank.len(), self.world.size());
        let times = timings_by_rank.iter().map(|timings| timings[0].mean_ns() / 1e3);
        let mean = times.clone().sum::<f64>() / self.world.size() as f64;
        Summary { values: vec![mean, times.fold(0.0, f64::max)], pairs: Vec::new(), rank_times: None }
    }

    fn stage(&self) -> String {
        "the allgather".into()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        Ok(self.world.barrier()?)
    }
}

fn run_rank() {
    let on_failure = &|error: &_| panic!("{error}");
    let bootstrap =
        BootstrapConfig { manual_role: None, token: None, timeout: TIMEOUT, on_listening: &|_, _| (), on_failure };
    let group = bootstrap.connect().unwrap().unwrap_or_else(|| Group::start(RANKS, TIMEOUT).unwrap());
    let spec = PlacementSpec::new([BufferLocation::Host; 2], HostMemory::Pageable);
    let placed = PlacedRanks::new(&group, &spec).unwrap();
    let plan = Plan::new(ALLGATHER.benchmark(), spec, Default::default(), TIMEOUT);
    let (mut runner, mut run, _) = SweepRunner::new(&ALLGATHER, &placed, &plan).unwrap();
    run.rows = [8 << 10, 16 << 10].map(|size| runner.measure(size).unwrap()).into();
    runner.finish().unwrap();

    for (row, (warmup, timed)) in run.rows.iter().zip([(2, 5), (1, 3)]) {
        assert_eq!((row.warmup, row.verification.messages_moved), (warmup, timed * RANKS as u64));
        assert!(row.value > 0.0 && row.metric(&SLOWEST).unwrap() >= row.value && row.pairs.is_empty(), "{row:?}");
    }
    if group.rank() == 0 {
        check_record_and_table(&run);
    }
    group.finalize(0, || panic!("rank 0 did not finalize"));
}

fn check_record_and_table(run: &Run) {
    assert_eq!((run.benchmark.name(), &run.metrics[..]), (ALLGATHER.name, ALLGATHER.metrics));
    assert_eq!((run.ranks.len(), &*run.params["datatype"]), (RANKS, "byte"));
    let header = osu_table::header_lines(run, &[]).join("\n");
    for part in ["# ferrybench control_allgather Test", "# Rank 2: ", "# Note: a note of rank 2"] {
        assert!(header.contains(part), "{header}");
    }
    assert_eq!(osu_table::headings(run, true), ["# Size       Avg Latency(us)      slowest (us)"]);
    let columns = [false, true].map(|all| osu_table::row(run, &run.rows[0], all).split_whitespace().count());
    assert_eq!(columns, [2, 3]);
}

fn main() {
    if std::env::args().any(|argument| argument == RANK) {
        return run_rank();
    }
    let trial = Trial::test("the_runner_records_a_workload_of_three_ranks", || {
        let status = std::process::Command::new(std::env::current_exe()?).arg(RANK).status()?;
        if status.success() { Ok(()) } else { Err(status.into()) }
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit();
}
