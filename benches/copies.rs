//! Measures the host copy of one message with `memcpy`, with non-temporal stores, and with cross-memory attach (CMA).

use criterion::{Criterion, Throughput};
use ferrybench_memory::{Buffer, CopyBatch, MemoryKind};

pub(crate) fn bench(criterion: &mut Criterion) {
    for len in [8, 4 << 10, 64 << 10, 4 << 20] {
        let [from, to] = [(); 2].map(|()| Buffer::new(MemoryKind::Pageable, len, None).unwrap());
        let remote = Buffer::import(&from.export().unwrap(), None).unwrap();
        let mut group = criterion.benchmark_group(format!("copies, {len} B"));
        group.throughput(Throughput::BytesDecimal(len as u64));
        for (name, from) in [("memcpy", &from), ("cross-memory attach", &remote)] {
            let copies = CopyBatch::single(to.at(0), from.at(0), len);
            group.bench_function(name, |bencher| bencher.iter(|| copies.copy_with_cma().unwrap()));
        }
        let copies = CopyBatch::single(to.at(0), from.at(0), len);
        group.bench_function("past the caches", |bencher| bencher.iter(|| copies.copy_non_temporal()));
    }
}
