//! Collective operations on the control channel. All of them go through rank 0, and none runs while a benchmark is
//! being timed.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Group;
use crate::error::{Error, Result};

impl Group {
    /// Returns every rank's value, in rank order, on every rank. Collective. The cost is quadratic in the group size.
    pub fn allgather<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<Vec<T>> {
        let all = self.broadcast(self.gather(ours)?)?;
        if all.len() != self.size {
            let (root, count, size) = (self.world_rank(0), all.len(), self.size);
            return Err(Error::channel(format!("rank {root} sent {count} values for {size} ranks")));
        }
        Ok(all)
    }

    /// Returns every rank's value, in rank order, on rank 0. Collective. The other ranks get an empty vector and do not
    /// wait.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<Vec<T>> {
        if self.rank != 0 {
            return self.send(0, &ours).map(|()| Vec::new());
        }
        [Ok(ours)].into_iter().chain((1..self.size).map(|rank| self.receive(rank))).collect()
    }

    /// Returns the values of the `members`, in their order, on the first of them, and an empty vector on the others.
    /// Collective: each rank passes the members of its own part of the group. Rank 0 forwards the values of the other
    /// parts during its next call on the group, without keeping them.
    pub fn gather_among<T: Serialize + DeserializeOwned>(&self, members: &[usize], ours: T) -> Result<Vec<T>> {
        // Only rank 0 can name a rank that is late, so all must have arrived before another rank waits for them.
        self.barrier()?;
        if self.rank != members[0] {
            return self.send(members[0], &ours).map(|()| Vec::new());
        }
        [Ok(ours)].into_iter().chain(members[1..].iter().map(|&rank| self.receive(rank))).collect()
    }

    /// Returns rank 0's value on every rank. Collective. Rank 0 does not wait for the others.
    pub fn broadcast<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<T> {
        if self.rank != 0 {
            return self.receive(0);
        }
        self.send_to_each(1..self.size, &ours).map(|()| ours)
    }

    /// Returns `all[rank]` of rank 0's vector on each rank. Collective. Only rank 0's argument is used.
    pub fn scatter<T: Serialize + DeserializeOwned>(&self, mut all: Vec<T>) -> Result<T> {
        if self.rank != 0 {
            return self.receive(0);
        }
        (1..self.size).try_for_each(|rank| self.send(rank, &all[rank])).map(|()| all.swap_remove(0))
    }

    /// Gathers every rank's value, applies `reduce` on rank 0, and returns the result on every rank. Collective.
    pub fn reduce_broadcast<T, U>(&self, ours: T, reduce: impl FnOnce(Vec<T>) -> U) -> Result<U>
    where
        T: Serialize + DeserializeOwned,
        U: Serialize + DeserializeOwned,
    {
        let all = self.gather(ours)?;
        if self.rank == 0 { self.broadcast(reduce(all)) } else { self.receive(0) }
    }

    /// Waits until every rank has called it. Collective.
    pub fn barrier(&self) -> Result<()> {
        self.reduce_broadcast((), drop)
    }

    /// Waits on rank 0 until every other rank has sent a message, as it does on entering a barrier. It consumes none
    /// of them, so it can be called again after a timeout.
    pub fn probe_all(&self) -> Result<()> {
        self.wait_for_ranks(self.receive_timeout(), || {
            self.poll_channels()?;
            Ok((1..self.size).find(|&rank| self.state.borrow().inbox[rank].is_empty()))
        })
    }

    /// Synchronizes the ranks before a timed loop, and returns `ours` of the lowest rank that passed `Some`.
    /// Collective. Rank 0 leaves last, so that it never starts its clock while another rank is still in the barrier.
    pub fn start_barrier<T: Serialize + DeserializeOwned>(&self, ours: Option<T>) -> Result<Option<T>> {
        let first = self.reduce_broadcast(ours, |all| all.into_iter().flatten().next())?;
        self.gather(()).map(|_| first)
    }
}
