//! The pinned host memory through which a process gives commands to the persistent kernel, and gets inline messages.

use std::array;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use serde::{Deserialize, Serialize};

use crate::buffer::{Buffer, ExportedBuffer};
use crate::cuda::abi::doorbell::{COMMAND_COPIES, MAILBOXES, MAX_INLINE_BYTES, QUEUE_WORDS, TAG_SHIFT, unpack_inline};
use crate::error::Result;
use crate::gpu_mapping::GpuMapping;

/// One queue's part of a kernel's doorbell. The kernel may belong to another process.
#[derive(Clone)]
pub struct Doorbell {
    /// The kernel's `Doorbell` struct, followed by the staging memory of each queue if the kernel copies from the host.
    pub(super) memory: Buffer,
    /// The addresses of `memory` for the kernel.
    pub(super) mapping: GpuMapping,
    pub(super) queue: usize,
}

/// A serializable descriptor that another process on the node passes to [`Doorbell::import`].
#[derive(Serialize, Deserialize)]
pub struct ExportedDoorbell(ExportedBuffer, GpuMapping, usize);

impl Doorbell {
    /// Returns a descriptor with which another process can use this queue.
    pub fn export(&self) -> Result<ExportedDoorbell> {
        Ok(ExportedDoorbell(self.memory.export()?, self.mapping, self.queue))
    }

    /// Maps the doorbell of another process's kernel. This needs no CUDA context.
    pub fn import(&ExportedDoorbell(ref memory, mapping, queue): &ExportedDoorbell) -> Result<Self> {
        Ok(Self { memory: Buffer::import(memory, None)?, mapping, queue })
    }

    /// Returns the words of each copy of this queue's command.
    #[inline]
    pub(super) fn command_copies(&self) -> [&[AtomicU64]; COMMAND_COPIES.len()] {
        let words = self.memory.atomic_words();
        COMMAND_COPIES.map(|first| &words[first + self.queue * QUEUE_WORDS..][..QUEUE_WORDS])
    }
}

/// A reader of the words in which the kernel returns an inline device-to-host message.
///
/// The words carry the number of the message as their tag, so reading changes nothing, and a queue's sender and receiver
/// can each have a reader. The sender must not start another such message before the receiver has taken the last.
pub struct Mailbox {
    doorbell: Doorbell,
    /// The tag of the next message.
    pub(super) tag: u8,
}

impl Mailbox {
    /// Creates a reader for a queue that has not been used yet.
    pub fn new(doorbell: Doorbell) -> Self {
        Self { doorbell, tag: 1 }
    }

    /// Returns the next message if all of it has arrived.
    #[inline]
    pub fn take(&mut self) -> Option<[u8; MAX_INLINE_BYTES]> {
        let mailbox = &self.doorbell.memory.atomic_words()[MAILBOXES[self.doorbell.queue].clone()];
        let words = array::from_fn(|index| mailbox[index].load(Acquire));
        words.iter().all(|word| word >> TAG_SHIFT == self.tag.into()).then(|| {
            self.tag = self.tag.wrapping_add(1);
            unpack_inline(words)
        })
    }
}
