//! Reading and writing messages as a program would, without changing a byte.

use std::hint::black_box;

use crate::buffer::Buffer;
use crate::error::Result;
use crate::pattern::Slots;

/// What the CPU takes at a time, which stays in its nearest cache.
const PIECE: usize = 4096;

impl Buffer {
    /// Reads each message of the slots, and perhaps writes it back, with the CPU or else the GPU that holds it.
    /// Returns when that is done.
    #[inline]
    pub fn handle(&self, slots: Slots, writes: bool) -> Result<()> {
        if !self.kind().is_host() {
            return self.handle_on_gpu(slots, writes);
        }
        // Zeroing a whole piece would cost a short message more than its trip.
        if slots.len <= 64 { self.handle_in::<64>(slots, writes) } else { self.handle_in::<PIECE>(slots, writes) }
    }

    #[inline]
    fn handle_in<const N: usize>(&self, slots: Slots, writes: bool) -> Result<()> {
        let mut piece = [0; N];
        for start in (0..slots.count).map(|slot| slots.message_offset(slot)) {
            for at in (0..slots.len).step_by(N) {
                let piece = &mut piece[..N.min(slots.len - at)];
                self.read(start + at, piece)?;
                black_box(&mut *piece);
                if writes {
                    self.write(start + at, piece)?;
                }
            }
        }
        Ok(())
    }
}
