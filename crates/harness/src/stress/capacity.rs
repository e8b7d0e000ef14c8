//! Computes the sizes of a stress test's buffers, and the offsets of a trial's messages within them.
//!
//! A trial is one checked exchange between two ranks. A slot is the part of a buffer that holds one message and its
//! guard bytes.

use ferrybench_memory::{GPU_PAGE, Slots};

use super::trial::{BufferLayout, Trial};

/// The number of buffer pairs in a many-allocations trial. Registration and IPC caches commonly hold 16 entries.
pub(super) const ALLOCATION_COUNT: usize = 20;
/// The most bytes of message slots in a main buffer (the source or destination that most trials use), unless two
/// messages need more.
const MAX_MAIN_BYTES: usize = 32 << 20;
/// The most bytes of message slots in each buffer of a many-allocations trial. With its margin and page alignment, such
/// a buffer fills the smallest block of device memory (2 MiB).
const MAX_BYTES_PER_ALLOCATION: usize = (2 << 20) - GPU_PAGE - MARGIN;
/// The extra bytes in each buffer, which allow for the largest start offset and for guard bytes.
const MARGIN: usize = Trial::MAX_START_OFFSET + 2 * Slots::GUARD;

/// The number of bytes that each kind of buffer has for message slots.
#[derive(Clone, Copy)]
pub(super) struct BufferCapacity {
    /// The capacity of the main source buffer, and of the main destination buffer.
    main: usize,
    /// The capacity of each buffer of a many-allocations trial.
    per_allocation: usize,
}

/// Consecutive message slots in one buffer of the sender, and the matching slots in one buffer of the receiver.
#[derive(Clone, Copy)]
pub(super) struct SlotRanges {
    pub(super) from: Slots,
    pub(super) to: Slots,
}

impl BufferCapacity {
    pub(super) fn new(max_size: usize, window: usize) -> Self {
        let stride = Slots::new(max_size, 1).stride();
        let main = (2 * window * stride).min(MAX_MAIN_BYTES).max(2 * stride);
        Self { main, per_allocation: (window.div_ceil(ALLOCATION_COUNT) * stride).min(MAX_BYTES_PER_ALLOCATION) }
    }

    /// Returns the size in bytes of each buffer that a trial uses.
    pub(super) fn buffer_size(self, trial: &Trial) -> usize {
        match trial.layout {
            BufferLayout::Separate | BufferLayout::SharedPage => MARGIN + self.main,
            BufferLayout::ManyAllocations => MARGIN + self.per_allocation,
            BufferLayout::Reallocated => MARGIN + self.effective_window(trial) * Slots::new(trial.size, 1).stride(),
        }
    }

    /// Returns an upper bound on the bytes that one rank has allocated at any time.
    pub(super) fn peak_bytes_per_rank(self) -> usize {
        2 * (self.main + self.main / 2 + ALLOCATION_COUNT * self.per_allocation + (ALLOCATION_COUNT + 2) * MARGIN)
    }

    /// Returns how many messages of a trial's window fit in the buffers, which can be zero.
    pub(super) fn effective_window(self, trial: &Trial) -> usize {
        let stride = Slots::new(trial.size, 1).stride();
        trial.window.min(match trial.layout {
            BufferLayout::Separate => self.main / stride,
            BufferLayout::SharedPage | BufferLayout::Reallocated => self.main / 2 / stride,
            BufferLayout::ManyAllocations => ALLOCATION_COUNT * (self.per_allocation / stride),
        })
    }

    /// Returns the number of messages that a trial sends, in both directions together.
    pub(super) fn message_count(self, trial: &Trial) -> usize {
        self.effective_window(trial) * if trial.sender.is_some() { 1 } else { 2 }
    }

    /// Returns the slots of one direction's messages in sending order, with one entry for each allocation.
    pub(super) fn slot_ranges(self, trial: &Trial) -> Vec<SlotRanges> {
        let window = self.effective_window(trial);
        let allocations = if trial.layout == BufferLayout::ManyAllocations { ALLOCATION_COUNT.min(window) } else { 1 };
        let ranges = (0..allocations).map(|index| {
            let count = (window + allocations - 1 - index) / allocations;
            let [from, mut to] = trial.start_offsets.map(|start| Slots { len: trial.size, count, start });
            if trial.layout == BufferLayout::SharedPage {
                to.start = from.buffer_size().next_multiple_of(Slots::GUARD) + to.start % Slots::GUARD;
            }
            SlotRanges { from, to }
        });
        ranges.collect()
    }
}
