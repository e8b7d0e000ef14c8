//! Computes the sizes of a stress test's buffers, and the offsets of a trial's messages within them.

use ferrybench_memory::{GPU_PAGE, Slots};

use super::trial::{Layout, Trial};

/// The number of buffer pairs in a many-allocations trial. Registration and IPC caches commonly hold 16 entries.
pub(super) const ALLOCATIONS: usize = 20;
/// The most bytes of message slots in a main buffer, unless two messages need more.
const WINDOW_BYTES: usize = 32 << 20;
/// The most bytes of message slots in each buffer of a many-allocations trial. With its margin and page alignment, such
/// a buffer fills the smallest block of device memory (2 MiB).
const SHARE_BYTES: usize = (2 << 20) - GPU_PAGE - MARGIN;
/// The extra bytes in each buffer, which allow for the largest start offset and for guard bytes.
const MARGIN: usize = Trial::MAX_START + 2 * Slots::GUARD;

/// The number of bytes that each kind of buffer has for message slots.
#[derive(Clone, Copy)]
pub(super) struct Room {
    /// The capacity of the main source buffer, and of the main destination buffer.
    main: usize,
    /// The capacity of each buffer of a many-allocations trial.
    share: usize,
}

/// Consecutive message slots in one buffer of the sender, and the matching slots in one buffer of the receiver.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) from: Slots,
    pub(super) to: Slots,
}

impl Room {
    pub(super) fn new(max_size: usize, window: usize) -> Self {
        let stride = Slots::new(max_size, 1).stride();
        let main = (2 * window * stride).min(WINDOW_BYTES).max(2 * stride);
        Self { main, share: (window.div_ceil(ALLOCATIONS) * stride).min(SHARE_BYTES) }
    }

    /// Returns the size in bytes of each buffer that a trial uses.
    pub(super) fn buffer_size(self, trial: &Trial) -> usize {
        MARGIN
            + match trial.layout {
                Layout::Apart | Layout::SharedPage => self.main,
                Layout::ManyAllocations => self.share,
                Layout::Reallocated => self.window(trial) * Slots::new(trial.size, 1).stride(),
            }
    }

    /// Returns an upper bound on the bytes that one rank has allocated at any time.
    pub(super) fn per_rank(self) -> usize {
        2 * (self.main + self.main / 2 + ALLOCATIONS * self.share + (ALLOCATIONS + 2) * MARGIN)
    }

    /// Returns how many messages of a trial's window fit in the buffers, which can be zero.
    pub(super) fn window(self, trial: &Trial) -> usize {
        let stride = Slots::new(trial.size, 1).stride();
        trial.window.min(match trial.layout {
            Layout::Apart => self.main / stride,
            Layout::SharedPage | Layout::Reallocated => self.main / 2 / stride,
            Layout::ManyAllocations => ALLOCATIONS * (self.share / stride),
        })
    }

    /// Returns the number of messages that a trial sends, in both directions together.
    pub(super) fn messages(self, trial: &Trial) -> usize {
        self.window(trial) * if trial.sender.is_some() { 1 } else { 2 }
    }

    /// Returns the slots of one direction's messages in sending order, with one entry for each allocation.
    pub(super) fn rows(self, trial: &Trial) -> Vec<Rows> {
        let window = self.window(trial);
        let allocations = if trial.layout == Layout::ManyAllocations { ALLOCATIONS.min(window) } else { 1 };
        let rows = (0..allocations).map(|index| {
            let count = (window + allocations - 1 - index) / allocations;
            let [from, mut to] = trial.starts.map(|start| Slots { len: trial.size, count, start });
            if trial.layout == Layout::SharedPage {
                to.start = from.buffer_size().next_multiple_of(Slots::GUARD) + to.start % Slots::GUARD;
            }
            Rows { from, to }
        });
        rows.collect()
    }
}
