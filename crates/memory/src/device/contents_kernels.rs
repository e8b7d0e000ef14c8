//! Launches the kernels in `kernels/contents.cu`, which serve the collective and one-sided benchmarks.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;

use super::stream::Stream;
use crate::buffer::{Buffer, HostCounter, MemoryKind};
use crate::contents::Contents;
use crate::cuda::abi::contents::{ContentsArgs, MAX_JOBS};
use crate::cuda::{ContentsModule, Gpu, THREADS_PER_BLOCK};
use crate::error::Result;

/// The most blocks for each SM that work on one range.
const BLOCKS_PER_SM: usize = 16;

/// A range of a buffer, and the contents that it is filled with or checked against.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub struct ContentsRange<'a> {
    pub buffer: &'a Buffer,
    pub offset: usize,
    pub contents: Contents,
}

/// The first wrong byte that a check found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WrongByte {
    /// The index of its range among those that were checked.
    pub range: usize,
    /// Its offset within that range.
    pub offset: usize,
    /// Its value when it was read.
    pub actual: u8,
}

/// Fills and checks ranges on the GPU, and keeps the GPU busy for a given time.
pub struct ContentsKernels {
    module: ContentsModule,
    stream: Stream,
    /// The word in which the check kernel leaves the first wrong byte. It is zero between checks.
    first_wrong: Buffer,
    /// A flag that the check kernel sets on any mismatch, which saves reading `first_wrong` after a clean check.
    failed: HostCounter,
}

impl ContentsKernels {
    /// Loads the kernels, and gives them a stream that does not wait for any other.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let first_wrong = Buffer::new(MemoryKind::Device, 8, Some(gpu))?;
        first_wrong.write(0, &[0; 8])?;
        let failed = Buffer::new(MemoryKind::Pinned, 8, Some(gpu))?.counter(0);
        Ok(Self { module: ContentsModule::load()?, stream: Stream::new(gpu)?, first_wrong, failed })
    }

    /// Writes the contents of each range, and waits until that is complete.
    pub fn fill(&self, ranges: &[ContentsRange]) -> Result<()> {
        for ranges in ranges.chunks(MAX_JOBS) {
            let (args, grid) = self.kernel_args(ranges);
            // SAFETY: `kernel_args` has checked every range.
            unsafe { self.module.fill.launch(self.stream.raw, grid, args)? };
        }
        self.stream.synchronize()
    }

    /// Returns the first wrong byte in the first range that has one.
    pub fn check(&self, ranges: &[ContentsRange]) -> Result<Option<WrongByte>> {
        for (launch, ranges) in ranges.chunks(MAX_JOBS).enumerate() {
            let (args, grid) = self.kernel_args(ranges);
            // SAFETY: `kernel_args` has checked every range.
            unsafe { self.module.check.launch(self.stream.raw, grid, args)? };
            self.stream.synchronize()?;
            if self.failed.swap(0, Relaxed) != 0 {
                let mut bytes = [0; 8];
                self.first_wrong.read(0, &mut bytes)?;
                self.first_wrong.write(0, &[0; 8])?;
                let found = !u64::from_le_bytes(bytes);
                let (range, offset) = (launch * MAX_JOBS + (found >> 56) as usize, (found << 8 >> 16) as usize);
                return Ok(Some(WrongByte { range, offset, actual: found as u8 }));
            }
        }
        Ok(None)
    }

    /// Launches a kernel that runs for `time`, and does not wait for it.
    pub fn start_spinning(&self, time: Duration) -> Result<()> {
        // SAFETY: the kernel accesses no memory.
        unsafe { self.module.spin.launch(self.stream.raw, [1; 3], time.as_nanos() as u64) }
    }

    /// Waits for the kernel of [`start_spinning`](Self::start_spinning).
    pub fn wait(&self) -> Result<()> {
        self.stream.synchronize()
    }

    /// Returns the argument of a kernel for at most [`MAX_JOBS`] ranges, and its grid. Panics unless the ranges are
    /// inside their buffers.
    fn kernel_args(&self, ranges: &[ContentsRange]) -> (ContentsArgs, [usize; 3]) {
        let (first_wrong, failed) = (self.first_wrong.gpu_address(0, 8), self.failed.gpu_address());
        let mut args = ContentsArgs { first_wrong, failed, ..ContentsArgs::zeroed() };
        for (job, ContentsRange { buffer, offset, contents }) in args.jobs.iter_mut().zip(ranges) {
            *job = contents.job(buffer.gpu_address(*offset, contents.len));
        }
        let longest = ranges.iter().map(|range| range.contents.len).max().unwrap_or_default();
        let most_blocks = self.stream.gpu.info().multiprocessors * BLOCKS_PER_SM;
        (args, [longest.div_ceil(8 * THREADS_PER_BLOCK).clamp(1, most_blocks), ranges.len(), 1])
    }
}
