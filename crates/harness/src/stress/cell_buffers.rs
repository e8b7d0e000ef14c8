//! Owns the buffers of one stress test cell, selects or allocates those of each trial, and counts what was checked.

use std::collections::HashSet;
use std::slice;

use ferrybench_record::stress::TrialCounts;

use super::capacity::{ALLOCATION_COUNT, BufferCapacity};
use super::executor::{ExchangeResult, TrialExecutor};
use super::trial::{BufferLayout, Trial};
use crate::error::Result;
use crate::workloads::pt2pt::BufferPair;

/// The most allocate-and-free cycles that one trial makes while trying to get a freed address again.
const MAX_REALLOCATIONS: usize = 16;

/// The buffers of one cell on this rank, with the executor that transfers messages between them and the peer's.
pub(super) struct CellBuffers<'a> {
    pub(super) executor: TrialExecutor<'a>,
    pub(super) counters: TrialCounts,
    capacity: BufferCapacity,
    main: BufferPair,
    /// The buffers of [`BufferLayout::ManyAllocations`], which are allocated on first use.
    many_allocations: Vec<BufferPair>,
}

impl<'a> CellBuffers<'a> {
    pub(super) fn new(mut executor: TrialExecutor<'a>, capacity: BufferCapacity) -> Result<Self> {
        let main =
            BufferPair::new(&mut executor.endpoint, &executor.context, [capacity.buffer_size(&Trial::baseline(0)); 2])?;
        Ok(Self { executor, counters: TrialCounts::default(), capacity, main, many_allocations: Vec::new() })
    }

    /// Runs one trial in the buffers of its layout. Collective.
    ///
    /// If `stage` is given, a mismatch is also diagnosed, and `stage` says in its report where it occurred.
    pub(super) fn run(&mut self, trial: &Trial, stage: Option<&str>) -> Result<ExchangeResult> {
        while trial.layout == BufferLayout::ManyAllocations && self.many_allocations.len() < ALLOCATION_COUNT {
            let buffer_pair = self.allocate(trial)?;
            self.many_allocations.push(buffer_pair);
        }
        let buffer_pairs = match trial.layout {
            BufferLayout::Separate | BufferLayout::SharedPage => slice::from_ref(&self.main),
            BufferLayout::ManyAllocations => &self.many_allocations,
            BufferLayout::Reallocated => return self.run_with_reallocation(trial, stage),
        };
        let result = self.executor.exchange(trial, buffer_pairs, &self.capacity.slot_ranges(trial), stage)?;
        self.count_checked(trial);
        Ok(result)
    }

    /// Allocates, exchanges and frees repeatedly, until the data is wrong or both ranks have received an address that
    /// they had freed. A reused address exposes stale entries in registration and IPC caches.
    fn run_with_reallocation(&mut self, trial: &Trial, stage: Option<&str>) -> Result<ExchangeResult> {
        let (mut freed, mut address_reused) = (HashSet::new(), false);
        for _ in 0..MAX_REALLOCATIONS {
            let buffer_pair = self.allocate(trial)?;
            [&buffer_pair.source, &buffer_pair.destination]
                .iter()
                .for_each(|end| address_reused |= !freed.insert(end.buffer.base_address()));
            let result = self.executor.exchange(
                trial,
                slice::from_ref(&buffer_pair),
                &self.capacity.slot_ranges(trial),
                stage,
            )?;
            self.count_checked(trial);
            buffer_pair.close(&mut self.executor.endpoint)?;
            let reused_on_both_ranks = !self.executor.context.group.allgather(address_reused)?.contains(&false);
            self.counters.addresses_repeated += u64::from(reused_on_both_ranks);
            if reused_on_both_ranks || result.mismatch.is_some() {
                return Ok(result);
            }
        }
        Ok(ExchangeResult::default())
    }

    fn allocate(&mut self, trial: &Trial) -> Result<BufferPair> {
        BufferPair::new(&mut self.executor.endpoint, &self.executor.context, [self.capacity.buffer_size(trial); 2])
    }

    fn count_checked(&mut self, trial: &Trial) {
        let messages = self.capacity.message_count(trial) as u64;
        self.counters.messages_checked += messages;
        self.counters.bytes_checked += messages * trial.size as u64;
    }

    /// Releases all buffers, in the order that CUDA requires.
    pub(super) fn close(mut self) -> Result<()> {
        [self.main]
            .into_iter()
            .chain(self.many_allocations)
            .try_for_each(|buffer_pair| buffer_pair.close(&mut self.executor.endpoint))
    }
}
