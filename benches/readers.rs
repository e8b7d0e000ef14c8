//! Reading results in each form.

use criterion::{Criterion, Throughput};
use ferrybench_results::read::Reader;

const FORMS: [(&str, &str); 3] = [
    ("record", include_str!("../results/h200/latency-d-d.json")),
    ("printed tables", include_str!("../results/h200/latency-d-d.txt")),
    ("CSV", include_str!("../results/h100/suite.csv")),
];

pub(crate) fn bench(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("readers");
    for (name, text) in FORMS {
        group.throughput(Throughput::BytesDecimal(text.len() as u64));
        group.bench_function(name, |bencher| bencher.iter(|| Reader::default().stream(name, text.as_bytes()).unwrap()));
    }
}
