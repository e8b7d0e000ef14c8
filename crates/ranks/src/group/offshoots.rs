//! Derives new groups from a group: a pair of its ranks, or the same ranks in child processes.

use std::process::Command;

use super::Group;
use crate::error::{Error, Result};
use crate::seat::{self, Seat};

impl Group {
    /// Creates a group of this rank and `peer`, which must make the same call. The lower rank becomes rank 0. The pair
    /// has its own connection, so it does not depend on the other ranks, and its failure does not abort them.
    pub fn pair_with(&self, peer: usize) -> Result<Self> {
        let seat = Seat {
            local_rank: Some(self.local_rank),
            paired_at: self.paired_at,
            names: Some([self.rank.min(peer), self.rank.max(peer)]),
            ..Seat::guest(usize::from(self.rank > peer), 2, self.socket_to(peer, None)?.into())
        };
        let pair = Self::new(seat, self.timeout)?;
        Ok(Self { mpi: self.mpi, shares_core: self.shares_core.clone(), ..pair })
    }

    /// Sets up `command` so that the children of all ranks form a new group with the same ranks. Collective. The
    /// child's control socket replaces its standard input.
    pub fn bequeath(&self, command: &mut Command) -> Result<()> {
        let sockets =
            self.neighbours().map(|rank| self.socket_to(rank, None).map(Into::into)).collect::<Result<_>>()?;
        let seat = Seat {
            local_rank: Some(self.local_rank),
            paired_at: self.paired_at,
            is_successor: true,
            ..Seat::new(self.rank, self.size)
        };
        seat::bequeath(seat, sockets, command).map_err(Error::channel)
    }
}
