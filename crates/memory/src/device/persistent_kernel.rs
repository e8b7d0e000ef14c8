//! Launches and stops the persistent copy kernel in `kernels/copy.cu`.
//!
//! The kernel exits after an idle timeout, and is launched again when a queue has a command for it.

use std::array;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::command_queue::STAGING_BYTES;
use super::doorbell::Doorbell;
use super::stream::Stream;
use crate::buffer::{Buffer, HostCounter, MemoryKind};
use crate::cuda::Gpu;
use crate::cuda::abi::doorbell::{ENDED, QUEUE_WORDS, QUEUES, STOP, TAG_SHIFT};
use crate::cuda::abi::{CONTROL_BYTES, ResidentArgs};
use crate::error::Result;

/// The kernel exits after this many idle GPU clock cycles, about 10 ms. The timeout is short because a running kernel
/// delays `cuMemFree` and the work of other processes on its GPU.
const IDLE_TIMEOUT_CYCLES: u64 = 20_000_000;
/// The number of blocks that copy to or from host memory. This many saturate PCIe, and more would only queue.
const HOST_BLOCKS: usize = 32;

/// A persistent kernel, which executes the commands of its queues one at a time.
pub struct PersistentKernel {
    stream: Stream,
    doorbell: Buffer,
    /// Device memory through which block 0 passes commands to the other blocks.
    relay: Buffer,
    blocks: usize,
    /// The completion counter of each queue.
    counters: Vec<HostCounter>,
    /// The number of the latest launch, or 0 before the first.
    launch: u64,
}

impl PersistentKernel {
    /// Creates a kernel without queues. `on_host` says whether the source or the destination of its messages is host
    /// memory.
    pub fn new(gpu: &Gpu, on_host: bool) -> Result<Self> {
        let relay = Buffer::new(MemoryKind::Device, CONTROL_BYTES, Some(gpu))?;
        relay.write(0, &[0; CONTROL_BYTES])?;
        let staging_bytes = if on_host { QUEUES * STAGING_BYTES } else { 0 };
        Ok(Self {
            stream: Stream::new(gpu)?,
            doorbell: Buffer::new(MemoryKind::Pinned, CONTROL_BYTES + staging_bytes, Some(gpu))?,
            relay,
            blocks: gpu.info().multiprocessors.clamp(2, if on_host { 1 + HOST_BLOCKS } else { usize::MAX }),
            counters: Vec::new(),
            launch: 0,
        })
    }

    /// Adds a queue whose number of completed messages the kernel stores in `counter`, which must start at 0. A kernel
    /// takes up to two queues, before its first command. They have lower latency than two kernels, but cannot copy at
    /// the same time.
    pub fn add_queue(&mut self, counter: HostCounter) -> Doorbell {
        assert!(self.launch == 0 && self.counters.len() < QUEUES, "a kernel has up to two queues, from its start");
        self.counters.push(counter);
        let mapping = self.doorbell.gpu_mapping().expect("the doorbell is page-locked");
        Doorbell { memory: self.doorbell.clone(), mapping, queue: self.counters.len() - 1 }
    }

    /// Launches the kernel if it is not running and a command is waiting. Call it repeatedly while a command may be
    /// outstanding, because the kernel may reach its idle timeout just before the command is written.
    #[inline]
    pub fn progress(&mut self) -> Result<()> {
        let ended = self.doorbell.atomic_words()[ENDED].load(Acquire);
        if ended >> 16 == self.launch { self.launch_if_needed(ended as u16) } else { Ok(()) }
    }

    /// Stops the kernel and waits until it has exited. The next command launches it again.
    pub fn stop(&mut self) -> Result<()> {
        self.doorbell.atomic_words()[STOP].store(self.launch, Release);
        self.stream.synchronize()
    }

    /// Launches the kernel if a queue's latest command has another tag than the last one that was `executed`.
    #[cold]
    fn launch_if_needed(&mut self, executed: u16) -> Result<()> {
        let words = self.doorbell.atomic_words();
        if executed.to_le_bytes()
            == array::from_fn(|queue| (words[queue * QUEUE_WORDS].load(Acquire) >> TAG_SHIFT) as u8)
        {
            return Ok(());
        }
        self.launch += 1;
        let args = ResidentArgs {
            doorbell: self.doorbell.gpu_address(0, CONTROL_BYTES),
            relay: self.relay.gpu_address(0, CONTROL_BYTES),
            counters: array::from_fn(|queue| self.counters.get(queue).map_or(0, HostCounter::gpu_address)),
            queues: self.counters.len() as u64,
            tags: executed.into(),
            launch: self.launch,
            idle_cycles: IDLE_TIMEOUT_CYCLES,
        };
        // SAFETY: every address, including those in the doorbell, is inside a buffer that the GPU can access.
        unsafe { self.stream.gpu.kernels().persistent_copy.launch(self.stream.raw, [self.blocks, 1, 1], args) }
    }
}

impl Drop for PersistentKernel {
    fn drop(&mut self) {
        // Stopping fails only if the context has failed, and then the kernel is no longer running.
        let _ = self.stop();
    }
}
