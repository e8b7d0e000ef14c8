//! Limits the heap memory that one fuzz input may use. Without a sanitizer, libFuzzer checks memory only once a second.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The limit leaves room for the pixels of a PNG, and is over a thousand times the size of the longest input.
const MAX_BYTES: usize = 40 << 20;

static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// The system allocator, with counters of the current and the peak number of allocated bytes.
struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(ALLOCATED.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller upholds the contract of `GlobalAlloc::alloc`, which is also that of `System`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        ALLOCATED.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller passes a block that `alloc` got from `System` with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `work`, and panics if its peak heap use exceeds [`MAX_BYTES`].
pub fn with_heap_limit<T>(work: impl FnOnce() -> T) -> T {
    let before = ALLOCATED.load(Relaxed);
    PEAK.store(before, Relaxed);
    let outcome = work();
    let taken = PEAK.load(Relaxed) - before;
    assert!(taken <= MAX_BYTES, "it took {} MiB", taken >> 20);
    outcome
}
