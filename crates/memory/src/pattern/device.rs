//! The pattern on the GPU, through the kernels of `kernels/pattern.cu`.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use super::{Damage, Series, Slots};
use crate::buffer::{Buffer, MemoryKind, Word};
use crate::cuda::abi::{Finding, PatternArgs};
use crate::cuda::{Gpu, THREADS};
use crate::error::Result;

/// Blocks of a launch for each multiprocessor, over all slots.
const DEPTH: usize = 32;

pub(super) struct Scanner {
    gpu: Gpu,
    /// One for each slot, all zero between checks.
    findings: Buffer,
    failed: Word,
}

impl Scanner {
    pub(super) fn new(gpu: &Gpu) -> Result<Self> {
        let zeroes = vec![0; Slots::MAX_COUNT * size_of::<Finding>()];
        let findings = Buffer::new(MemoryKind::Device, zeroes.len(), Some(gpu))?;
        findings.write(0, &zeroes)?;
        let failed = Buffer::new(MemoryKind::Pinned, 8, Some(gpu))?.word(0);
        Ok(Self { gpu: gpu.clone(), findings, failed })
    }

    pub(super) fn fill(&self, buffer: &Buffer, slots: Slots, series: Series, invert: u64) -> Result<()> {
        let args = PatternArgs { invert, ..self.arguments(buffer, slots, series) };
        // SAFETY: `arguments` checked every range.
        unsafe { self.gpu.kernels().fill.launch(self.gpu.side_stream(), self.blocks(slots), slots.count, args)? };
        self.gpu.finish_side_stream()
    }

    /// The first damaged slot, and its damage.
    pub(super) fn check(&self, buffer: &Buffer, slots: Slots, series: Series) -> Result<Option<(usize, Damage)>> {
        let args = self.arguments(buffer, slots, series);
        // SAFETY: `arguments` checked every range.
        unsafe { self.gpu.kernels().check.launch(self.gpu.side_stream(), self.blocks(slots), slots.count, args)? };
        self.gpu.finish_side_stream()?;
        if self.failed.swap(0, Relaxed) == 0 {
            return Ok(None);
        }
        let mut findings = vec![Finding::zeroed(); slots.count];
        self.findings.read(0, bytemuck::cast_slice_mut(&mut findings))?;
        self.findings.write(0, &vec![0; size_of_val(&*findings)])?;
        Ok(findings.into_iter().map(Damage::from).enumerate().find(|(_, damage)| damage.bad_bytes > 0))
    }

    fn arguments(&self, buffer: &Buffer, slots: Slots, series: Series) -> PatternArgs {
        PatternArgs {
            base: buffer.gpu_address(slots.slot_offset(0), slots.count * slots.stride()),
            stride: slots.stride() as u64,
            len: slots.len as u64,
            series: series.id,
            first_message: series.first_message,
            invert: 0,
            findings: self.findings.gpu_address(0, slots.count * size_of::<Finding>()),
            failed: self.failed.gpu_address(),
        }
    }

    fn blocks(&self, slots: Slots) -> usize {
        let share = (self.gpu.info().multiprocessors * DEPTH).div_ceil(slots.count);
        slots.stride().div_ceil(THREADS * 16).min(share)
    }
}

impl From<Finding> for Damage {
    fn from(finding: Finding) -> Self {
        Self {
            first_word: (!finding.first[0] >> 16) as usize,
            actual: finding.first.iter().rev().fold(0, |word, quarter| word << 16 | quarter & 0xFFFF),
            end: finding.end,
            bad_bytes: finding.bad_bytes,
        }
    }
}
