//! Keeps a rank's CPU busy before its first measurement between host buffers.
//!
//! With OSU's iteration counts, bw measures all sizes up to 32 KiB within a few milliseconds, and its warm-up iterations
//! take microseconds. A virtual CPU that has just been idle can be slower for tens of milliseconds.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// How long the CPU is kept busy. See "The CPU warm-up" in docs/performance.md for the measurements behind this value.
const DURATION: Duration = Duration::from_millis(50);

thread_local! {
    static HAS_RUN: Cell<bool> = const { Cell::new(false) };
}

/// Spins for [`DURATION`] at a thread's first call, and returns at once from later calls. It sends no messages.
pub(crate) fn run_once() {
    if !HAS_RUN.replace(true) {
        let start = Instant::now();
        while start.elapsed() < DURATION {}
    }
}
