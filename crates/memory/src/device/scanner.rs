//! Fills and checks the payload pattern in GPU memory, with the kernels in `kernels/pattern.cu`. They work on slots,
//! each of which is one message and its guard bytes.

use std::sync::atomic::Ordering::{Relaxed, Release};

use bytemuck::Zeroable;

use super::stream::Stream;
use crate::buffer::{Buffer, HostCounter, MemoryKind};
use crate::cuda::abi::{PatternArgs, SlotFinding};
use crate::cuda::{Gpu, THREADS_PER_BLOCK};
use crate::error::Result;
use crate::pattern::{MessageSequence, ScanResult, Slots};

/// The target number of blocks for each SM in one launch, summed over all slots.
const BLOCKS_PER_SM: usize = 32;

/// Launches the fill and check kernels, and owns the memory in which they return their results.
pub struct GpuScanner {
    gpu: Gpu,
    /// One [`SlotFinding`] for each slot, followed by one for the kernel of [`arm_early_check`](Self::arm_early_check).
    /// All are zero between checks.
    findings: Buffer,
    /// A flag that a kernel sets when it finds any mismatch, which saves reading `findings` after a clean check.
    failed: HostCounter,
    /// A flag that the host sets to release the kernel that [`arm_early_check`](Self::arm_early_check) launched.
    gate: HostCounter,
}

impl GpuScanner {
    /// Creates a scanner for the buffers that `gpu` can access.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let zeroes = vec![0; (Slots::MAX_COUNT + 1) * size_of::<SlotFinding>()];
        let findings = Buffer::new(MemoryKind::Device, zeroes.len(), Some(gpu))?;
        findings.write(0, &zeroes)?;
        let flags = Buffer::new(MemoryKind::Pinned, 256, Some(gpu))?;
        Ok(Self { gpu: gpu.clone(), findings, failed: flags.counter(0), gate: flags.counter(128) })
    }

    /// Writes the pattern, XORed with `invert`, to every slot, and waits until that is complete.
    pub fn fill(&self, buffer: &Buffer, slots: Slots, sequence: MessageSequence, xor_mask: u64) -> Result<()> {
        let args = PatternArgs { invert: xor_mask, ..self.kernel_args(buffer, slots, sequence) };
        // SAFETY: `kernel_args` has checked every range.
        unsafe { self.gpu.kernels().fill.launch(self.gpu.utility_stream(), self.blocks(slots), slots.count, args)? };
        self.gpu.synchronize_utility_stream()
    }

    /// Enqueues a fill on the caller's stream and does not wait. Each block first spins for `delay` clock cycles.
    pub fn enqueue_fill(
        &self,
        stream: &Stream,
        buffer: &Buffer,
        (slots, sequence): (Slots, MessageSequence),
        xor_mask: u64,
        delay: u64,
    ) -> Result<()> {
        let args = PatternArgs { invert: xor_mask, delay, ..self.kernel_args(buffer, slots, sequence) };
        // SAFETY: `kernel_args` has checked every range, and a buffer synchronizes the GPU before it is freed.
        unsafe { self.gpu.kernels().fill.launch(stream.raw, self.blocks(slots), slots.count, args) }
    }

    /// Launches a kernel in advance that spins until the next [`check`](Self::check), for about 10 ms at most, and then
    /// checks the end of the last slot. It reads without the delay of a launch, so it can catch data that arrives just
    /// after its transfer was reported complete.
    pub fn arm_early_check(&self, buffer: &Buffer, slots: Slots, sequence: MessageSequence) -> Result<()> {
        let (all, last) = (self.kernel_args(buffer, slots, sequence), slots.count as u64 - 1);
        let args = PatternArgs {
            base: all.base + last * all.stride,
            first_message: all.first_message + last,
            findings: self.findings.gpu_address(slots.count * size_of::<SlotFinding>(), size_of::<SlotFinding>()),
            gate: self.gate.gpu_address(),
            ..all
        };
        self.gate.store(0, Release);
        // Launch only one block, because every block would poll `gate`, and a GPU's reads of one word in host memory
        // are serialized.
        // SAFETY: `kernel_args` has checked the range of all the slots.
        unsafe { self.gpu.kernels().check.launch(self.gpu.utility_stream(), 1, 1, args) }
    }

    /// Checks every slot, and returns the index and the scan result of the first one with a mismatch.
    pub fn check(
        &self,
        buffer: &Buffer,
        slots: Slots,
        sequence: MessageSequence,
    ) -> Result<Option<(usize, ScanResult)>> {
        self.gate.store(1, Release);
        let args = self.kernel_args(buffer, slots, sequence);
        // SAFETY: `kernel_args` has checked every range.
        unsafe { self.gpu.kernels().check.launch(self.gpu.utility_stream(), self.blocks(slots), slots.count, args)? };
        self.gpu.synchronize_utility_stream()?;
        if self.failed.swap(0, Relaxed) == 0 {
            return Ok(None);
        }
        let mut findings = vec![SlotFinding::zeroed(); slots.count + 1];
        self.findings.read(0, bytemuck::cast_slice_mut(&mut findings))?;
        self.findings.write(0, &vec![0; size_of_val(&*findings)])?;
        let indices = (0..slots.count).chain([slots.count - 1]);
        Ok(indices.zip(findings.into_iter().map(ScanResult::from)).find(|(_, result)| result.bad_bytes > 0))
    }

    fn kernel_args(&self, buffer: &Buffer, slots: Slots, sequence: MessageSequence) -> PatternArgs {
        PatternArgs {
            base: buffer.gpu_address(slots.slot_offset(0), slots.count * slots.stride()),
            stride: slots.stride() as u64,
            len: slots.len as u64,
            series: sequence.id,
            first_message: sequence.first_message,
            invert: 0,
            delay: 0,
            findings: self.findings.gpu_address(0, slots.count * size_of::<SlotFinding>()),
            failed: self.failed.gpu_address(),
            gate: 0,
        }
    }

    /// Returns the number of blocks to launch for each slot.
    fn blocks(&self, slots: Slots) -> usize {
        let share = (self.gpu.info().multiprocessors * BLOCKS_PER_SM).div_ceil(slots.count);
        slots.stride().div_ceil(THREADS_PER_BLOCK * 16).min(share)
    }
}

impl From<SlotFinding> for ScanResult {
    fn from(finding: SlotFinding) -> Self {
        Self {
            first_word: (!finding.first[0] >> 16) as usize,
            actual: finding.first.iter().rev().fold(0, |word, quarter| word << 16 | quarter & 0xFFFF),
            end: finding.end,
            bad_bytes: finding.bad_bytes,
        }
    }
}
