//! The host's half of the kernels that move messages.
//!
//! A lone message rings a doorbell that a resident kernel polls, which saves the launch. Several
//! messages go in one launch. Either way the GPU raises a counter in host memory once the bytes have
//! landed. The resident kernel ends when its host goes quiet, and is launched again on demand.

use std::sync::atomic::Ordering::{Acquire, Release};

use super::abi::{self, CONTROL_BYTES, ResidentArgs, WindowArgs, doorbell};
use super::context::Gpu;
use super::kernels::THREADS;
use super::stream::Stream;
use crate::buffer::{Buffer, Copies, MemoryKind, Word};
use crate::error::Result;

/// About 10 ms. While it lives, the kernel delays frees and other processes on its GPU.
const IDLE_CYCLES: u64 = 20_000_000;
/// Blocks of a window for each multiprocessor: enough loads in flight to fill the memory system.
const WINDOW_DEPTH: usize = 16;

/// Copies messages in order with our own kernels.
pub struct Mover {
    windows: Stream,
    resident: Stream,
    doorbell: Buffer,
    relay: Buffer,
    counter: Word,
    /// The counter's value once all that was started has landed.
    started: u64,
    /// Whether the latest work went to the resident kernel.
    rung: bool,
    tag: u8,
    launch: u64,
    alive: bool,
}

impl Mover {
    /// A mover that adds each landed message to `counter`, which starts at 0.
    pub fn new(gpu: &Gpu, counter: Word) -> Result<Self> {
        let relay = Buffer::new(MemoryKind::Device, CONTROL_BYTES, Some(gpu))?;
        relay.write(0, &[0; CONTROL_BYTES])?;
        Ok(Self {
            windows: Stream::new(gpu)?,
            resident: Stream::new(gpu)?,
            doorbell: Buffer::new(MemoryKind::Pinned, CONTROL_BYTES, Some(gpu))?,
            relay,
            counter,
            started: 0,
            rung: false,
            tag: 0,
            launch: 0,
            alive: false,
        })
    }

    /// Starts the copies, or returns `false` if they would overtake earlier ones: try again later.
    pub fn start(&mut self, copies: &Copies) -> Result<bool> {
        let Copies { to, from, len, count } = *copies;
        let lone = count == 1;
        if (lone || self.rung) && self.counter.load(Acquire) < self.started {
            return Ok(false);
        }
        let (dst, src) = (to.gpu_address(len, count), from.gpu_address(len, count));
        self.started += count as u64;
        self.rung = lone;
        if lone {
            self.tag = self.tag.wrapping_add(1);
            for (word, value) in self.doorbell.words().iter().zip([dst, src, len as u64, self.started]) {
                word.store(u64::from(self.tag) << doorbell::TAG_SHIFT | value, Release);
            }
            self.tend()?;
        } else {
            let (dst_stride, src_stride) = (to.stride as u64, from.stride as u64);
            self.launch_window(abi::Copies { dst, src, len: len as u64, count: count as u64, dst_stride, src_stride })?;
        }
        Ok(true)
    }

    /// Launches the resident kernel if a message waits for one. Call it while waiting: the kernel
    /// may have given up just before the doorbell rang.
    #[inline]
    pub fn tend(&mut self) -> Result<()> {
        let ended = self.doorbell.words()[doorbell::ENDED].load(Acquire);
        self.alive &= ended >> 8 != self.launch;
        let last_taken = ended as u8;
        if self.alive || last_taken == self.tag { Ok(()) } else { self.launch_resident(last_taken) }
    }

    /// Ends the resident kernel, and returns when it has left the GPU.
    pub fn pause(&mut self) -> Result<()> {
        self.doorbell.words()[doorbell::STOP].store(self.launch, Release);
        self.resident.synchronise()
    }

    #[cold]
    fn launch_resident(&mut self, tag: u8) -> Result<()> {
        self.launch += 1;
        self.alive = true;
        let args = ResidentArgs {
            doorbell: self.doorbell.gpu_address(0, CONTROL_BYTES),
            relay: self.relay.gpu_address(0, CONTROL_BYTES),
            counter: self.counter.gpu_address(),
            value: self.started - 1,
            tag: tag.into(),
            launch: self.launch,
            idle_cycles: IDLE_CYCLES,
        };
        let gpu = &self.resident.gpu;
        // SAFETY: every address, those in the doorbell too, is inside a buffer that the GPU reaches.
        unsafe { gpu.kernels().resident.launch(self.resident.raw, gpu.info().multiprocessors, 1, args) }
    }

    fn launch_window(&self, copies: abi::Copies) -> Result<()> {
        let gpu = &self.windows.gpu;
        let tiles = (copies.len as usize).div_ceil(THREADS * 16) * copies.count as usize;
        let blocks = tiles.clamp(1, gpu.info().multiprocessors * WINDOW_DEPTH);
        let relay = self.relay.gpu_address(0, CONTROL_BYTES);
        let args = WindowArgs { copies, relay, counter: self.counter.gpu_address(), value: self.started };
        // SAFETY: every range is inside a buffer that the GPU reaches.
        unsafe { gpu.kernels().window.launch(self.windows.raw, blocks, 1, args) }
    }
}

impl Drop for Mover {
    fn drop(&mut self) {
        // This fails only on a context that runs nothing any more.
        let _ = self.pause();
    }
}
