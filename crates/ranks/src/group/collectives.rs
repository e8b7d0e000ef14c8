//! Calls that every rank of a group makes together.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Group;
use crate::error::{Error, Result};
use crate::stopwatch::Stopwatch;

impl Group {
    /// Every rank's value, in order, on every rank. Its cost grows with the square of their number.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<Vec<T>> {
        let all = self.broadcast(self.collect(ours)?)?;
        if all.len() != self.size {
            let (leader, count, size) = (self.name(0), all.len(), self.size);
            return Err(Error::channel(format!("rank {leader} sent {count} values for {size} ranks")));
        }
        Ok(all)
    }

    /// Every rank's value, in order, on rank 0. The others get none, and wait for nobody.
    pub fn collect<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<Vec<T>> {
        if self.rank != 0 {
            return self.send(0, &ours).map(|()| Vec::new());
        }
        [Ok(ours)].into_iter().chain((1..self.size).map(|rank| self.receive(rank))).collect()
    }

    /// Rank 0's value, on every rank. Rank 0 waits for nobody.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<T> {
        if self.rank != 0 {
            return self.receive(0);
        }
        (1..self.size).try_for_each(|rank| self.send(rank, &ours)).map(|()| ours)
    }

    /// Gives each rank its own of the values that rank 0 has, one for each.
    pub fn scatter<T: Serialize + DeserializeOwned>(&self, mut all: Vec<T>) -> Result<T> {
        if self.rank != 0 {
            return self.receive(0);
        }
        (1..self.size).try_for_each(|rank| self.send(rank, &all[rank])).map(|()| all.swap_remove(0))
    }

    /// What rank 0 makes of every rank's value, on every rank.
    pub fn decide<T, U>(&self, ours: T, decide: impl FnOnce(Vec<T>) -> U) -> Result<U>
    where
        T: Serialize + DeserializeOwned,
        U: Serialize + DeserializeOwned,
    {
        let all = self.collect(ours)?;
        if self.rank == 0 { self.broadcast(decide(all)) } else { self.receive(0) }
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.decide((), drop)
    }

    /// A barrier for ranks that may first have `work` to do with a partner, under deadlines of their own. Rank 0 knows
    /// the `partners`. Once one of a pair is here, the other has no more work to wait for.
    pub fn barrier_after(&self, work: Duration, partners: &[Option<usize>]) -> Result<()> {
        if self.rank != 0 {
            return self.send(0, &()).and_then(|()| self.receive_within(0, self.patience().saturating_add(work)));
        }
        let (mut arrivals, mut stopwatch) = (vec![None; self.size], Stopwatch::start());
        loop {
            self.check()?;
            let (now, state) = (stopwatch.elapsed(), self.state.borrow());
            let here = (0..self.size).filter(|&rank| rank == 0 || !state.inbox[rank].is_empty());
            here.for_each(|rank| _ = arrivals[rank].get_or_insert(now));
            drop(state);
            let free_since =
                |rank: usize| partners[rank].map_or(Duration::ZERO, |partner| arrivals[partner].unwrap_or(work));
            match (0..self.size).filter(|&rank| arrivals[rank].is_none()).min_by_key(|&rank| free_since(rank)) {
                None => return self.barrier(),
                Some(rank) if now > free_since(rank).saturating_add(self.patience()) => return Err(self.stalled(rank)),
                Some(_) => self.idle(now),
            }
        }
    }

    /// The first value that any rank has. Rank 0 leaves last, so that its clock never starts on a rank that is
    /// still in here.
    pub fn line_up<T: Serialize + DeserializeOwned>(&self, ours: Option<T>) -> Result<Option<T>> {
        let first = self.decide(ours, |all| all.into_iter().flatten().next())?;
        self.collect(()).map(|_| first)
    }
}
