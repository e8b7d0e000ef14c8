//! Owns the buffers of one stress test cell (one combination of transport, buffers and settings), and selects or
//! allocates those of each trial (one checked exchange).

use std::collections::HashSet;
use std::slice;

use super::capacity::ALLOCATION_COUNT;
use super::executor::{ExchangeResult, TrialExecutor};
use super::trial::{BufferLayout, Trial};
use crate::error::Result;
use crate::workloads::pt2pt::BufferPair;

/// The most allocate-and-free cycles that one trial makes while trying to get a freed address again.
const MAX_REALLOCATIONS: usize = 16;

/// The buffers of one cell on this rank, with the executor that transfers messages between them and the peer's.
pub(super) struct CellBuffers<'a> {
    pub(super) executor: TrialExecutor<'a>,
    main: BufferPair,
    /// The buffers of [`BufferLayout::ManyAllocations`], which are allocated on first use.
    many_allocations: Vec<BufferPair>,
}

impl<'a> CellBuffers<'a> {
    pub(super) fn new(mut executor: TrialExecutor<'a>) -> Result<Self> {
        let main = allocate(&mut executor, &Trial::simplest(0))?;
        Ok(Self { executor, main, many_allocations: Vec::new() })
    }

    /// Runs one trial in the buffers of its layout, and diagnoses a mismatch if `diagnose` is set. Collective.
    pub(super) fn run(&mut self, trial: &Trial, diagnose: bool) -> Result<ExchangeResult> {
        while trial.layout == BufferLayout::ManyAllocations && self.many_allocations.len() < ALLOCATION_COUNT {
            self.many_allocations.push(allocate(&mut self.executor, trial)?);
        }
        match trial.layout {
            BufferLayout::ManyAllocations => self.executor.exchange(trial, &self.many_allocations, diagnose),
            BufferLayout::Reallocated => self.run_with_reallocation(trial, diagnose),
            _ => self.executor.exchange(trial, slice::from_ref(&self.main), diagnose),
        }
    }

    /// Allocates, exchanges and frees repeatedly, until the data is wrong or both ranks have received an address that
    /// they had freed. A reused address exposes stale entries in registration and IPC caches.
    fn run_with_reallocation(&mut self, trial: &Trial, diagnose: bool) -> Result<ExchangeResult> {
        let (executor, mut freed, mut address_reused) = (&mut self.executor, HashSet::new(), false);
        for _ in 0..MAX_REALLOCATIONS {
            let buffers = allocate(executor, trial)?;
            for end in [&buffers.source, &buffers.destination] {
                address_reused |= !freed.insert(end.buffer.base_address());
            }
            let result = executor.exchange(trial, slice::from_ref(&buffers), diagnose)?;
            buffers.close(&mut executor.endpoint)?;
            let reused_on_both_ranks = !executor.context.group.allgather(address_reused)?.contains(&false);
            executor.counts.addresses_repeated += u64::from(reused_on_both_ranks);
            if reused_on_both_ranks || result.mismatch.is_some() {
                return Ok(result);
            }
        }
        Ok(ExchangeResult::default())
    }

    /// Releases all buffers, in the order that CUDA requires.
    pub(super) fn close(mut self) -> Result<()> {
        let mut all = [self.main].into_iter().chain(self.many_allocations);
        all.try_for_each(|buffers| buffers.close(&mut self.executor.endpoint))
    }
}

/// Allocates and registers a source and a destination for the layout of `trial`. Collective.
fn allocate(executor: &mut TrialExecutor, trial: &Trial) -> Result<BufferPair> {
    BufferPair::new(&mut executor.endpoint, &executor.context, [executor.capacity.buffer_size(trial); 2])
}
