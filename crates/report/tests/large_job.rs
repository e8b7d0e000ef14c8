//! Tests that the files of a collective on 4,096 ranks, and the memory to write and read them, stay small. With
//! `--nocapture` it prints the sizes, the heap and the times.
#![allow(unsafe_code)]

#[path = "results/collectives/synthetic.rs"]
mod synthetic;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use ferrybench_analysis::compare::Comparison;
use ferrybench_analysis::explain::footer_lines;
use ferrybench_analysis::read::Loader;
use ferrybench_record::Record;
use ferrybench_report::{Report, csv};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct PeakAllocator;

#[global_allocator]
static ALLOCATOR: PeakAllocator = PeakAllocator;

// SAFETY: every call is forwarded unchanged to the system allocator, and updating the counters does not allocate.
unsafe impl GlobalAlloc for PeakAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(IN_USE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller meets the requirements of `GlobalAlloc::alloc` for `layout`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        IN_USE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller guarantees that `alloc` returned `pointer` for `layout`, so it came from `System`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Runs `step`, and asserts that it never had more than `limit` bytes of its own on the heap.
fn within<T>(name: &str, limit: usize, step: impl FnOnce() -> T) -> T {
    let (before, start) = (IN_USE.load(Relaxed), Instant::now());
    PEAK.store(before, Relaxed);
    let value = step();
    let peak = PEAK.load(Relaxed) - before;
    println!("{name}: {} KiB of heap, {:.1?}", peak / KIB, start.elapsed());
    assert!(peak <= limit, "{name}");
    value
}

/// Returns what `write` writes, and asserts that it is at most `limit` bytes.
fn output(name: &str, limit: usize, write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> Vec<u8> {
    let mut out = Vec::with_capacity(limit);
    within(name, 4 * MIB, || write(&mut out)).unwrap();
    println!("{name}: {} KiB of output", out.len() / KIB);
    assert!(out.len() <= limit, "{name}");
    out
}

#[test]
fn a_nonblocking_collective_on_4096_gpus_needs_a_few_megabytes() {
    let run = synthetic::run("iallreduce", 4096, synthetic::healthy);
    let record = within("the run", 4 * MIB, || Record::new(vec![run.clone()]));
    let json = output("JSON", 3 * MIB, |out| record.write_json(out));
    output("CSV", 96 * KIB, |out| csv::write_record(&record, out));
    assert!(synthetic::printed(&run, true).len() < 8 * KIB);
    assert!(within("the footer", 8 * MIB, || footer_lines(&run)).is_empty());

    let results = within("reading", 16 * MIB, || Loader::default().load_stream("file", &json[..])).unwrap();
    assert!(within("the results", MIB / 4, || results.clone()).tables.len() == 11);
    assert!(within("comparing", MIB, || Comparison::new(Some(&results), &results, None, false)).unwrap().passed());
    let report = Report::new(&[("file", &results)], None).unwrap();
    let page = output("HTML", 256 * KIB, |out| report.write_html(out));
    assert!(String::from_utf8(page).unwrap().contains("rank 4095 on node0511"));
}
