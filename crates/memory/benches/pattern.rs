//! Filling and checking host buffers, beside a plain copy.
#![allow(missing_docs)]

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ferrybench_memory::{Buffer, Copies, Inspector, MemoryKind, Series, Slots};

fn pattern(criterion: &mut Criterion) {
    for len in [64 << 10, 4 << 20, 256 << 20] {
        let (slots, series) = (Slots { len, count: 1 }, Series::new(1, 0));
        let [from, to] = [(); 2].map(|()| Buffer::new(MemoryKind::Pageable, slots.buffer_size(), None).unwrap());
        let copy = Copies::one(to.at(slots.message_offset(0)), from.at(slots.message_offset(0)), len);
        let inspector = Inspector::new(None).unwrap();
        inspector.fill(&from, slots, series).unwrap();
        inspector.poison(&to, slots, series).unwrap();
        copy.copy_on_host(0);

        let mut group = criterion.benchmark_group(format!("{} KiB", len >> 10));
        group.throughput(Throughput::BytesDecimal(len as u64)).sample_size(20);
        group.bench_function("memcpy", |bencher| bencher.iter(|| copy.copy_on_host(0)));
        group.bench_function("fill", |bencher| bencher.iter(|| inspector.fill(&from, slots, series)));
        group.bench_function("check", |bencher| {
            bencher.iter(|| assert_eq!(inspector.check(&to, slots, series).unwrap(), None));
        });
    }
}

criterion_group!(benches, pattern);
criterion_main!(benches);
