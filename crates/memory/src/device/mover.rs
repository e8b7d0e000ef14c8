//! The host side of the persistent copy kernel in `kernels/copy.cu`.
//!
//! The host writes a command to a doorbell in pinned memory that the kernel polls, which saves a kernel launch for each
//! message. When the data has arrived, the GPU updates a completion counter in host memory. The kernel exits after an
//! idle timeout, and is launched again when the next command needs it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::stream::Stream;
use crate::buffer::{Buffer, MemoryKind, Word};
use crate::copies::Copies;
use crate::cuda::Gpu;
use crate::cuda::abi::doorbell::{self, CARRIED, GENTLE, LETTER_BYTES, MAILED, SECOND, TAG_SHIFT};
use crate::cuda::abi::{CONTROL_BYTES, ResidentArgs};
use crate::error::Result;

/// The kernel exits after this many idle GPU clock cycles, about 10 ms. While it runs, it delays frees and other
/// processes on its GPU.
const IDLE_CYCLES: u64 = 20_000_000;
/// The number of blocks that copy to or from host memory. This many saturate PCIe, and more would only queue.
const HOST_BLOCKS: usize = 32;

/// An ordered queue of copies that the persistent kernel performs.
pub struct Mover {
    kernel: Rc<RefCell<Resident>>,
    /// The index of the kernel's completion counter that this queue uses: 0 or 1.
    lane: usize,
    /// The number of messages started so far. The counter reaches this value when all of them are complete.
    started: u64,
}

/// The state of one persistent kernel, which executes one command at a time.
struct Resident {
    stream: Stream,
    doorbell: Buffer,
    /// Device memory through which block 0 passes commands to the other blocks.
    relay: Buffer,
    blocks: usize,
    counters: [Word; 2],
    /// The index of the counter that the latest command updates, and the value that marks its completion.
    awaited: (usize, u64),
    /// The destination buffer, offset and length of an inline message that the kernel has yet to put in the mailbox.
    mail: Option<(Buffer, usize, usize)>,
    /// The tag of the latest command. It increases by one for each command, and wraps.
    tag: u8,
    /// The number of the latest launch, or 0 before the first.
    launch: u64,
    alive: bool,
}

impl Mover {
    /// The protocol thresholds for a single message, in bytes: the longest inline payload, and the longest message that
    /// one warp copies.
    pub const LIMITS: [usize; 2] = [LETTER_BYTES, 4096];

    /// Returns whether such a batch to or from host memory is sent inline in the doorbell, which saves a PCIe round
    /// trip.
    #[inline]
    pub fn carries(len: usize, count: usize) -> bool {
        count == 1 && len <= LETTER_BYTES
    }

    /// Creates a queue that adds the number of completed messages to `counter`, which must start at 0. `on_host` says
    /// whether the source or the destination of its messages is host memory.
    pub fn new(gpu: &Gpu, counter: Word, on_host: bool) -> Result<Self> {
        let relay = Buffer::new(MemoryKind::Device, CONTROL_BYTES, Some(gpu))?;
        relay.write(0, &[0; CONTROL_BYTES])?;
        let kernel = Resident {
            stream: Stream::new(gpu)?,
            doorbell: Buffer::new(MemoryKind::Pinned, CONTROL_BYTES, Some(gpu))?,
            relay,
            blocks: gpu.info().multiprocessors.clamp(2, if on_host { 1 + HOST_BLOCKS } else { usize::MAX }),
            counters: [counter.clone(), counter],
            awaited: (0, 0),
            mail: None,
            tag: 0,
            launch: 0,
            alive: false,
        };
        Ok(Self { kernel: Rc::new(kernel.into()), lane: 0, started: 0 })
    }

    /// Creates a second queue, with its own `counter`, that shares this queue's kernel. Call it at most once, before
    /// any copy has started. For copies within one GPU, sharing costs nothing, and one doorbell has lower latency than
    /// two.
    pub fn twin(&self, counter: Word) -> Self {
        let mut kernel = self.kernel.borrow_mut();
        assert!(kernel.launch == 0 && Rc::strong_count(&self.kernel) == 1, "a kernel has two counters, from its start");
        kernel.counters[1] = counter;
        Self { kernel: self.kernel.clone(), lane: 1, started: 0 }
    }

    /// Starts the copies and returns `true`. Returns `false` if the previous command is incomplete, and the caller must
    /// then try again later.
    #[inline]
    pub fn start(&mut self, copies: &Copies) -> Result<bool> {
        let (Copies { to, from, len, count }, mut kernel) = (*copies, self.kernel.borrow_mut());
        if kernel.counters[kernel.awaited.0].load(Acquire) < kernel.awaited.1 {
            return Ok(false);
        }
        let (dst, src) = (to.gpu_address(len, count), from.gpu_address(len, count));
        let mut rest = [src, count as u64, to.stride as u64, from.stride as u64];
        let way = match (Self::carries(len, count), from.buffer.kind().is_host(), to.buffer.kind().is_host()) {
            (true, true, _) => {
                let mut bytes = [0; LETTER_BYTES];
                from.buffer.read(from.offset, &mut bytes[..len])?;
                rest = doorbell::to_words(bytes);
                CARRIED
            }
            (true, _, true) => {
                kernel.mail = Some((to.buffer.clone(), to.offset, len));
                // Reset the mailbox to the previous tag, because an old payload in it may carry the new tag.
                let blank = u64::from(kernel.tag) << TAG_SHIFT;
                kernel.doorbell.words()[doorbell::MAILBOX].iter().for_each(|word| word.store(blank, Release));
                MAILED
            }
            (false, true, _) if count > 1 && from.stride == 0 => GENTLE,
            _ => 0,
        };
        self.started += count as u64;
        (kernel.tag, kernel.awaited) = (kernel.tag.wrapping_add(1), (self.lane, self.started));
        let command = [dst, len as u64 | way | (self.lane as u64 * SECOND), self.started].into_iter().chain(rest);
        for (word, value) in kernel.doorbell.words().iter().zip(command) {
            word.store(u64::from(kernel.tag) << TAG_SHIFT | value, Release);
        }
        kernel.tend().map(|()| true)
    }

    /// Makes progress on the copies that have been started. Call it repeatedly while waiting for the counter.
    #[inline]
    pub fn tend(&mut self) -> Result<()> {
        self.kernel.borrow_mut().tend()
    }

    /// Stops the persistent kernel and waits until it has exited. The next copy launches it again.
    pub fn pause(&mut self) -> Result<()> {
        self.kernel.borrow_mut().pause()
    }
}

impl Resident {
    /// Launches the kernel if a command is pending and no kernel is running. The kernel may have reached its idle
    /// timeout just before the host wrote the command.
    #[inline]
    fn tend(&mut self) -> Result<()> {
        self.deliver()?;
        let ended = self.doorbell.words()[doorbell::ENDED].load(Acquire);
        self.alive &= ended >> 8 != self.launch;
        let last_taken = ended as u8;
        if self.alive || last_taken == self.tag { Ok(()) } else { self.launch(last_taken) }
    }

    /// Copies an inline message from the mailbox to its destination once it is complete, and updates the counter.
    #[inline]
    fn deliver(&mut self) -> Result<()> {
        let Some((buffer, offset, len)) = &self.mail else { return Ok(()) };
        let words = std::array::from_fn(|index| self.doorbell.words()[doorbell::MAILBOX][index].load(Acquire));
        if words.iter().all(|word| word >> TAG_SHIFT == self.tag.into()) {
            buffer.write(*offset, &doorbell::to_bytes(words)[..*len])?;
            self.counters[self.awaited.0].store(self.awaited.1, Release);
            self.mail = None;
        }
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        self.doorbell.words()[doorbell::STOP].store(self.launch, Release);
        self.stream.synchronise().and_then(|()| self.deliver())
    }

    #[cold]
    fn launch(&mut self, tag: u8) -> Result<()> {
        self.launch += 1;
        self.alive = true;
        let args = ResidentArgs {
            doorbell: self.doorbell.gpu_address(0, CONTROL_BYTES),
            relay: self.relay.gpu_address(0, CONTROL_BYTES),
            counters: self.counters.each_ref().map(Word::gpu_address),
            tag: tag.into(),
            launch: self.launch,
            idle_cycles: IDLE_CYCLES,
        };
        // SAFETY: every address, including those in the doorbell, is inside a buffer that the GPU can access.
        unsafe { self.stream.gpu.kernels().resident.launch(self.stream.raw, self.blocks, 1, args) }
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        // Stopping fails only if the context has failed, and then the kernel is no longer running.
        let _ = self.pause();
    }
}
