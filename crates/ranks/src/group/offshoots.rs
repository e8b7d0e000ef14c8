//! Further groups that come of one: a pair of its ranks, or their successors in new processes.

use std::process::Command;

use super::Group;
use crate::error::{Error, Result};
use crate::seat::{self, Seat};

impl Group {
    /// A group of this rank and `peer`, which makes the same call. The lower is its rank 0. It has a connection
    /// of its own, so it needs nothing of the others, and its failure is not theirs.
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

    /// Makes the processes of all ranks' commands a group like this one. It takes their standard input.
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
