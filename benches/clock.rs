//! Measures the overhead that the harness's timer and histogram add to each iteration.

use std::hint::black_box;
use std::time::Duration;

use criterion::Criterion;
use ferrybench_record::Samples;
use ferrybench_transport::TransportSettings;

use crate::timer::Timer;

pub(crate) fn bench(criterion: &mut Criterion) {
    for (name, transport) in [("counter", "auto"), ("system", "mpi")] {
        let mut timer = Timer::new(&TransportSettings { transport: transport.into(), ..TransportSettings::default() });
        let (mut group, mut samples) = (criterion.benchmark_group(format!("clock, {name}")), Samples::default());
        let mut empty = || {
            let start = black_box(timer.start());
            timer.stop(start)
        };
        // This part of the overhead lies between the two clock reads, so only it affects reported results.
        group.bench_function("an empty iteration, as it is timed", |bencher| {
            bencher.iter_custom(|count| (0..count).map(|_| empty()).sum::<Duration>());
        });
        group.bench_function("an empty iteration, with its bookkeeping", |bencher| {
            bencher.iter(|| samples.add(empty()))
        });
    }
}
