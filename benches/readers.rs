//! Measures parsing results from a JSON record, from printed tables and from CSV.

use criterion::{Criterion, Throughput};
use ferrybench_analysis::read::Loader;
use ferrybench_report::csv;

const RECORD: &[u8] = include_bytes!("../results/h200/d-d-multiple/ferry.json");
const PRINTED: &[u8] = include_bytes!("../results/h200/latency-d-d.txt");

pub(crate) fn bench(criterion: &mut Criterion) {
    let mut csv = Vec::new();
    csv::write_results(&Loader::default().load_stream("record", RECORD).unwrap(), &mut csv).unwrap();

    let mut group = criterion.benchmark_group("readers");
    for (name, text) in [("record", RECORD), ("printed tables", PRINTED), ("CSV", &csv)] {
        group.throughput(Throughput::BytesDecimal(text.len() as u64));
        group.bench_function(name, |bencher| bencher.iter(|| Loader::default().load_stream(name, text).unwrap()));
    }
}
