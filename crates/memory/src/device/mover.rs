//! The host's half of the kernel that moves messages.
//!
//! A command rings a doorbell that a resident kernel polls, which saves a launch. The GPU raises a counter in host
//! memory once the bytes have landed. The kernel ends when its host goes quiet, and is launched again on demand.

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

/// About 10 ms. While it lives, the kernel delays frees and other processes on its GPU.
const IDLE_CYCLES: u64 = 20_000_000;
/// The blocks that copy to or from the host. They fill its bus, and more would only queue.
const HOST_BLOCKS: usize = 32;

/// Copies messages in order with our own kernel.
pub struct Mover {
    kernel: Rc<RefCell<Resident>>,
    /// Which of the kernel's counters is this mover's.
    lane: usize,
    /// Its value once all that was started has landed.
    started: u64,
}

/// It takes one command at a time.
struct Resident {
    stream: Stream,
    doorbell: Buffer,
    relay: Buffer,
    blocks: usize,
    counters: [Word; 2],
    /// The counter that the latest command raises, and to what.
    awaited: (usize, u64),
    /// The buffer, offset and length of a message that is to come through the mailbox.
    mail: Option<(Buffer, usize, usize)>,
    tag: u8,
    launch: u64,
    alive: bool,
}

impl Mover {
    /// The lengths above which a lone message is handled differently.
    pub const LIMITS: [usize; 2] = [LETTER_BYTES, 4096];

    /// Whether such messages to or from the host travel in the words that announce them, which saves a trip across the bus.
    #[inline]
    pub fn carries(len: usize, count: usize) -> bool {
        count == 1 && len <= LETTER_BYTES
    }

    /// A mover that adds each landed message to `counter`, which starts at 0. It is told whether its messages
    /// have an end `on_host`.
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

    /// One more that takes turns with this one, before either has started. Within a GPU that loses nothing, and one
    /// doorbell is answered sooner than two.
    pub fn twin(&self, counter: Word) -> Self {
        let mut kernel = self.kernel.borrow_mut();
        assert!(kernel.launch == 0 && Rc::strong_count(&self.kernel) == 1, "a kernel has two counters, from its start");
        kernel.counters[1] = counter;
        Self { kernel: self.kernel.clone(), lane: 1, started: 0 }
    }

    /// Starts the copies, or returns `false` if earlier ones have yet to land: try again later.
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
                // An earlier letter may have had this tag.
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

    /// Keeps what was started going. Call it while waiting.
    #[inline]
    pub fn tend(&mut self) -> Result<()> {
        self.kernel.borrow_mut().tend()
    }

    /// Ends the resident kernel, and returns when it has left the GPU.
    pub fn pause(&mut self) -> Result<()> {
        self.kernel.borrow_mut().pause()
    }
}

impl Resident {
    /// Launches the kernel if a command waits for one: it may have given up just before the doorbell rang.
    #[inline]
    fn tend(&mut self) -> Result<()> {
        self.deliver()?;
        let ended = self.doorbell.words()[doorbell::ENDED].load(Acquire);
        self.alive &= ended >> 8 != self.launch;
        let last_taken = ended as u8;
        if self.alive || last_taken == self.tag { Ok(()) } else { self.launch(last_taken) }
    }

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
        // SAFETY: every address, those in the doorbell too, is inside a buffer that the GPU reaches.
        unsafe { self.stream.gpu.kernels().resident.launch(self.stream.raw, self.blocks, 1, args) }
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        // This fails only on a context that runs nothing any more.
        let _ = self.pause();
    }
}
