//! Measures adding an iteration's time to the histogram, and computing the statistics from it.

use std::time::Duration;

use criterion::Criterion;
use ferrybench_record::Samples;

pub(crate) fn bench(criterion: &mut Criterion) {
    let (mut group, mut samples) = (criterion.benchmark_group("histogram"), Samples::default());
    let mut times = (0..10_000).map(|step| Duration::from_nanos(400 + step * 7919 % 20_000)).cycle();
    times.by_ref().take(10_000).for_each(|time| samples.add(time));
    group.bench_function("sum up", |bencher| bencher.iter(|| samples.timing()));
    group.bench_function("add", |bencher| bencher.iter(|| samples.add(times.next().unwrap())));
}
