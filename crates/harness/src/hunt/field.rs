//! Owns the buffers of one stress test cell, selects or allocates those of each trial, and counts what was checked.

use std::collections::HashSet;
use std::slice;

use ferrybench_results::hunt::Tally;

use super::courier::{Courier, Verdict};
use super::room::{ALLOCATIONS, Room};
use super::trial::{Layout, Trial};
use crate::bay::Bay;
use crate::error::Result;

/// The most allocate-and-free cycles that one trial makes while trying to get a freed address again.
const REALLOCATIONS: usize = 16;

/// The buffers of one cell on this rank, with the executor that transfers messages between them and the peer's.
pub(super) struct Field<'a> {
    pub(super) courier: Courier<'a>,
    pub(super) tally: Tally,
    room: Room,
    main: Bay,
    /// The buffers of [`BufferLayout::ManyAllocations`], which are allocated on first use.
    many: Vec<Bay>,
}

impl<'a> Field<'a> {
    pub(super) fn new(mut courier: Courier<'a>, room: Room) -> Result<Self> {
        let main = Bay::new(&mut courier.endpoint, &courier.station, [room.buffer_size(&Trial::plain(0)); 2])?;
        Ok(Self { courier, tally: Tally::default(), room, main, many: Vec::new() })
    }

    /// Runs one trial in the buffers of its layout. Collective.
    ///
    /// If `stage` is given, a mismatch is also diagnosed, and `stage` says in its report where it occurred.
    pub(super) fn run(&mut self, trial: &Trial, stage: Option<&str>) -> Result<Verdict> {
        while trial.layout == Layout::ManyAllocations && self.many.len() < ALLOCATIONS {
            let bay = self.allocate(trial)?;
            self.many.push(bay);
        }
        let bays = match trial.layout {
            Layout::Apart | Layout::SharedPage => slice::from_ref(&self.main),
            Layout::ManyAllocations => &self.many,
            Layout::Reallocated => return self.reallocate(trial, stage),
        };
        let verdict = self.courier.exchange(trial, bays, &self.room.rows(trial), stage)?;
        self.count(trial);
        Ok(verdict)
    }

    /// Allocates, exchanges and frees repeatedly, until the data is wrong or both ranks have received an address that
    /// they had freed. A reused address exposes stale entries in registration and IPC caches.
    fn reallocate(&mut self, trial: &Trial, stage: Option<&str>) -> Result<Verdict> {
        let (mut freed, mut has_repeated) = (HashSet::new(), false);
        for _ in 0..REALLOCATIONS {
            let bay = self.allocate(trial)?;
            [&bay.source, &bay.destination].iter().for_each(|end| has_repeated |= !freed.insert(end.buffer.start()));
            let verdict = self.courier.exchange(trial, slice::from_ref(&bay), &self.room.rows(trial), stage)?;
            self.count(trial);
            bay.close(&mut self.courier.endpoint)?;
            let on_both = !self.courier.station.group.gather(has_repeated)?.contains(&false);
            self.tally.addresses_repeated += u64::from(on_both);
            if on_both || verdict.mismatch.is_some() {
                return Ok(verdict);
            }
        }
        Ok(Verdict::default())
    }

    fn allocate(&mut self, trial: &Trial) -> Result<Bay> {
        Bay::new(&mut self.courier.endpoint, &self.courier.station, [self.room.buffer_size(trial); 2])
    }

    fn count(&mut self, trial: &Trial) {
        let messages = self.room.messages(trial) as u64;
        self.tally.messages_checked += messages;
        self.tally.bytes_checked += messages * trial.size as u64;
    }

    /// Releases all buffers, in the order that CUDA requires.
    pub(super) fn close(mut self) -> Result<()> {
        [self.main].into_iter().chain(self.many).try_for_each(|bay| bay.close(&mut self.courier.endpoint))
    }
}
