//! Reads and rewrites messages as an application would between transfers, without changing their contents.

use std::hint::black_box;

use crate::buffer::Buffer;
use crate::error::Result;
use crate::pattern::Slots;

/// The number of bytes that the CPU copies at a time. A chunk of this size stays in the L1 cache.
const CHUNK_BYTES: usize = 4096;

impl Buffer {
    /// Reads every message of the layout `slots`, writes it back if `writes` is true, and waits until that is complete.
    /// The CPU does this for host memory, and the GPU for other memory.
    #[inline]
    pub fn access_messages(&self, slots: Slots, writes: bool) -> Result<()> {
        if !self.kind().is_host() {
            return self.access_messages_on_gpu(slots, writes);
        }
        // Short messages get a small scratch array, because zeroing a full-size one would take longer than their
        // transfer.
        if slots.len <= 64 {
            self.access_in_chunks::<64>(slots, writes)
        } else {
            self.access_in_chunks::<CHUNK_BYTES>(slots, writes)
        }
    }

    #[inline]
    fn access_in_chunks<const N: usize>(&self, slots: Slots, writes: bool) -> Result<()> {
        let mut chunk = [0; N];
        for start in (0..slots.count).map(|slot| slots.message_offset(slot)) {
            for at in (0..slots.len).step_by(N) {
                let chunk = &mut chunk[..N.min(slots.len - at)];
                self.read(start + at, chunk)?;
                black_box(&mut *chunk);
                if writes {
                    self.write(start + at, chunk)?;
                }
            }
        }
        Ok(())
    }
}
