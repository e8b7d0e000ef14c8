//! Copies between buffers of this process with the persistent kernel.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Release;

use super::command_queue::{Command, CommandQueue};
use super::doorbell::Mailbox;
use super::persistent_kernel::PersistentKernel;
use crate::buffer::{Buffer, HostCounter};
use crate::copy_batch::CopyBatch;
use crate::cuda::Gpu;
use crate::error::Result;

/// An ordered queue of copies that a persistent kernel of this process performs.
pub struct CopyKernel {
    kernel: Rc<RefCell<PersistentKernel>>,
    queue: CommandQueue,
    mailbox: Mailbox,
    counter: HostCounter,
    /// The destination buffer, offset and length of an inline message that the kernel has yet to put in the mailbox.
    pending_inline: Option<(Buffer, usize, usize)>,
}

impl CopyKernel {
    /// Creates a queue that stores the number of completed messages in `counter`, which must start at 0. `on_host` says
    /// whether the source or the destination of its messages is host memory.
    pub fn new(gpu: &Gpu, counter: HostCounter, on_host: bool) -> Result<Self> {
        Ok(Self::with_kernel(Rc::new(PersistentKernel::new(gpu, on_host)?.into()), counter))
    }

    /// Creates a second queue for this queue's kernel, as [`PersistentKernel::add_queue`] describes.
    pub fn share_kernel(&self, counter: HostCounter) -> Self {
        Self::with_kernel(self.kernel.clone(), counter)
    }

    fn with_kernel(kernel: Rc<RefCell<PersistentKernel>>, counter: HostCounter) -> Self {
        let doorbell = kernel.borrow_mut().add_queue(counter.clone());
        let queue = CommandQueue::new(doorbell.clone(), counter.clone());
        Self { kernel, queue, mailbox: Mailbox::new(doorbell), counter, pending_inline: None }
    }

    /// Starts the copies and returns `true`. Returns `false` if the previous copies are incomplete, and the caller must
    /// then try again later.
    #[inline]
    pub fn start(&mut self, &CopyBatch { to, from, len, count }: &CopyBatch) -> Result<bool> {
        if self.pending_inline.is_some() || !self.queue.is_idle() {
            return Ok(false);
        }
        let uses_mailbox = CommandQueue::is_inline(len, count) && to.buffer.kind().is_host();
        let destination = (!uses_mailbox).then(|| to.for_gpu());
        self.queue.submit(&Command { from, source: from.for_gpu(), destination, len, count })?;
        self.pending_inline = uses_mailbox.then(|| (to.buffer.clone(), to.offset, len));
        self.progress().map(|()| true)
    }

    /// Makes progress on the copies that have been started. Call it repeatedly while waiting for the counter.
    #[inline]
    pub fn progress(&mut self) -> Result<()> {
        self.deliver_inline()?;
        self.kernel.borrow_mut().progress()
    }

    /// Stops the persistent kernel and waits until it has exited. The next copy launches it again.
    pub fn stop(&mut self) -> Result<()> {
        self.kernel.borrow_mut().stop()?;
        self.deliver_inline()
    }

    /// Copies an inline message from the mailbox to its destination once it has arrived, and updates the counter.
    #[inline]
    fn deliver_inline(&mut self) -> Result<()> {
        if let Some((buffer, offset, len)) = &self.pending_inline
            && let Some(bytes) = self.mailbox.take()
        {
            buffer.write(*offset, &bytes[..*len])?;
            self.counter.store(self.queue.started(), Release);
            self.pending_inline = None;
        }
        Ok(())
    }
}
