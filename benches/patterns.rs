//! Measures filling and checking the payload pattern against a plain copy, in host memory and on the first GPU, if any.

use criterion::{Criterion, Throughput};
use ferrybench_memory::{Buffer, CopyBatch, Gpu, GpuInfo, MemoryKind, MessageSequence, Slots, Stream};
use ferrybench_validate::PatternChecker;

pub(crate) fn bench(criterion: &mut Criterion) {
    measure(criterion, MemoryKind::Pageable, None);
    match GpuInfo::visible().and_then(|gpus| Gpu::open(&gpus[0])) {
        Ok(gpu) => measure(criterion, MemoryKind::Device, Some(&gpu)),
        Err(error) => eprintln!("Device buffers are left out: {error}"),
    }
}

/// Measures copy, fill and check in one kind of memory. All three block until their work is complete.
fn measure(criterion: &mut Criterion, memory: MemoryKind, gpu: Option<&Gpu>) {
    let (checker, stream) = (PatternChecker::new(gpu).unwrap(), gpu.map(|gpu| Stream::new(gpu).unwrap()));
    for len in [64 << 10, 4 << 20, 256 << 20] {
        let (slots, sequence) = (Slots::new(len, 1), MessageSequence::new(1, 0));
        let [from, to] = [(); 2].map(|()| Buffer::new(memory, slots.buffer_size(), gpu).unwrap());
        let copies = CopyBatch::single(to.at(slots.start), from.at(slots.start), len);
        let copy = || match &stream {
            Some(stream) => stream.copy(&copies).and_then(|()| stream.synchronize()).unwrap(),
            None => copies.copy_on_host(),
        };
        checker.fill(&from, slots, sequence).unwrap();
        checker.poison(&to, slots, sequence).unwrap();
        copy();

        let mut group = criterion.benchmark_group(format!("patterns, {memory}, {} KiB", len >> 10));
        group.throughput(Throughput::BytesDecimal(len as u64)).sample_size(20);
        group.bench_function("copy", |bencher| bencher.iter(copy));
        group.bench_function("fill", |bencher| bencher.iter(|| checker.fill(&from, slots, sequence).unwrap()));
        group.bench_function("check", |bencher| {
            bencher.iter(|| assert_eq!(checker.check(&to, slots, sequence).unwrap(), None));
        });
    }
}
