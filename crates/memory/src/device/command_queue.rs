//! Writes commands for the persistent copy kernel in `kernels/copy.cu`.
//!
//! The host writes a command to a doorbell in pinned memory that the kernel polls, which saves a kernel launch for each
//! message. When the data has arrived, the GPU updates a completion counter in host memory. A very short message is
//! sent inline: to the GPU inside the command, and to the host in the mailbox.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::doorbell::{Doorbell, Mailbox};
use crate::buffer::{HostCounter, StridedOffset};
use crate::copy_batch::CopyBatch;
use crate::cuda::abi::CONTROL_BYTES;
use crate::cuda::abi::doorbell::{
    INLINE_TO_DEVICE, INLINE_TO_HOST, MAX_INLINE_BYTES, SECOND_QUEUE, SMALL_TILES, TAG_SHIFT, pack_inline,
};
use crate::error::Result;
use crate::gpu_mapping::GpuOffset;

/// The longest messages that are staged if a batch sends one host buffer several times. The GPU's reads of one host
/// address are serialized, at about 1 µs each, so it is faster for the CPU to copy each message to its own address.
const MAX_STAGED_BYTES: usize = 8 << 10;
/// The size of one queue's staging memory, which holds a window of 64 such messages.
pub(super) const STAGING_BYTES: usize = 64 * MAX_STAGED_BYTES;

/// A batch of evenly spaced messages for the kernel to copy. Their buffers must live until the copy is complete.
pub struct Command<'a> {
    /// The source, in this process.
    pub from: StridedOffset<'a>,
    /// The source, in the process of the kernel.
    pub source: GpuOffset,
    /// The destination, in the process of the kernel. With `None`, an inline message is left in the mailbox.
    pub destination: Option<GpuOffset>,
    /// The length of each message, in bytes.
    pub len: usize,
    /// The number of messages.
    pub count: usize,
}

/// The writing end of one of a kernel's queues, which holds one command at a time.
pub struct CommandQueue {
    doorbell: Doorbell,
    counter: HostCounter,
    /// A message that goes to the mailbox does not update the counter, so its completion is read from there.
    mailbox: Mailbox,
    awaits_mailbox: bool,
    /// The tag of the latest command: a wrapping sequence number that is stored in each of its words, so that the
    /// kernel can tell when the whole command has arrived.
    tag: u8,
    started: u64,
    completed: u64,
}

impl CommandQueue {
    /// The protocol thresholds, in bytes: the longest inline payload, the longest messages of a batch that one block
    /// copies, the longest message that one warp copies, the longest that is staged, and the longest that one block
    /// copies.
    pub const THRESHOLDS: [usize; 5] = [MAX_INLINE_BYTES, 512, 4096, MAX_STAGED_BYTES, 32 << 10];

    /// Returns whether a batch of `count` messages of `len` bytes is staged if all are sent from one host address.
    #[inline]
    pub fn is_staged(len: usize, count: usize) -> bool {
        count > 1 && (1..=MAX_STAGED_BYTES).contains(&len) && count * staged_stride(len) <= STAGING_BYTES
    }

    /// Returns whether a batch of `count` messages of `len` bytes, to or from host memory, can be sent inline in the
    /// doorbell, which saves a PCIe round trip.
    #[inline]
    pub fn is_inline(len: usize, count: usize) -> bool {
        count == 1 && len <= MAX_INLINE_BYTES
    }

    /// Opens a queue that has not been used yet. `counter` is the one that the kernel was given for it.
    pub fn new(doorbell: Doorbell, counter: HostCounter) -> Self {
        let mailbox = Mailbox::new(doorbell.clone());
        Self { doorbell, counter, mailbox, awaits_mailbox: false, tag: 0, started: 0, completed: 0 }
    }

    /// Returns the number of messages that have been started.
    #[inline]
    pub fn started(&self) -> u64 {
        self.started
    }

    /// Returns the number of messages that the kernel has copied.
    #[inline]
    pub fn completed(&mut self) -> u64 {
        if self.awaits_mailbox {
            self.awaits_mailbox = self.mailbox.take().is_none();
            self.completed += u64::from(!self.awaits_mailbox);
        } else if self.completed < self.started {
            self.completed = self.completed.max(self.counter.load(Acquire));
        }
        self.completed
    }

    /// Returns whether the previous command is complete, so that another can be submitted.
    #[inline]
    pub fn is_idle(&mut self) -> bool {
        self.completed() == self.started
    }

    /// Writes a command to the doorbell. Panics unless [`is_idle`](Self::is_idle) has returned true.
    #[inline]
    pub fn submit(&mut self, command: &Command) -> Result<()> {
        assert_eq!(self.completed, self.started, "a queue holds one command");
        let &Command { from, source, destination, len, count } = command;
        let (dst, dst_stride) = destination.map_or((0, 0), |to| (to.address(len, count), to.stride as u64));
        let operands = |source: GpuOffset| [source.address(len, count), count as u64, dst_stride, source.stride as u64];
        let (mode_flag, [src, copies, dst_stride, src_stride]) = match (destination, from.buffer.kind().is_host()) {
            (None, _) => {
                assert!(Self::is_inline(len, count), "the mailbox holds one short message");
                (INLINE_TO_HOST, operands(source))
            }
            (_, true) if Self::is_inline(len, count) => {
                let mut bytes = [0; MAX_INLINE_BYTES];
                from.buffer.read(from.offset, &mut bytes[..len])?;
                (INLINE_TO_DEVICE, pack_inline(bytes))
            }
            (_, true) if count > 1 && from.stride == 0 => match self.stage(command) {
                Some(staged) => (0, operands(staged)),
                None => (SMALL_TILES, operands(source)),
            },
            _ => (0, operands(source)),
        };
        (self.tag, self.started) = (self.tag.wrapping_add(1), self.started + count as u64);
        self.awaits_mailbox = destination.is_none();
        let value = if self.awaits_mailbox { self.mailbox.tag.into() } else { self.started };
        let len = len as u64 | mode_flag | (self.doorbell.queue as u64 * SECOND_QUEUE);
        for words in self.doorbell.command_copies() {
            for (word, field) in words.iter().zip([dst, len, value, src, copies, dst_stride, src_stride]) {
                word.store(u64::from(self.tag) << TAG_SHIFT | field, Release);
            }
        }
        Ok(())
    }

    /// Copies each message to its own address in the staging memory, if the batch fits there.
    fn stage(&self, &Command { from, len, count, .. }: &Command) -> Option<GpuOffset> {
        let Doorbell { memory: buffer, mapping, queue } = &self.doorbell;
        (buffer.size() > CONTROL_BYTES && Self::is_staged(len, count)).then(|| {
            let (offset, stride) = (CONTROL_BYTES + queue * STAGING_BYTES, staged_stride(len));
            CopyBatch { to: StridedOffset { buffer, offset, stride }, from, len, count }.copy_on_host();
            mapping.at(offset, stride)
        })
    }
}

/// Returns the distance between staged messages. Each has its own 32-byte sector of the GPU's L2 cache, because reads of
/// one sector are serialized. A wider spacing would only give the CPU more cache lines to write.
fn staged_stride(len: usize) -> usize {
    len.next_multiple_of(32)
}
