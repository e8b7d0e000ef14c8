//! Derives new groups from a group: a pair of its ranks, or the same ranks in child processes.

use std::process::Command;

use super::Group;
use crate::error::{Error, Result};
use crate::identity::{self, RankIdentity};

impl Group {
    /// Creates a group of this rank and `peer`, which must make the same call. The lower rank becomes rank 0. The pair
    /// has its own connection, so it does not depend on the other ranks, and its failure does not abort them.
    pub fn split_pair(&self, peer: usize) -> Result<Self> {
        let identity = RankIdentity {
            local_rank: Some(self.local_rank),
            manual_address: self.manual_address,
            world_ranks: Some([self.rank.min(peer), self.rank.max(peer)]),
            ..RankIdentity::connected(usize::from(self.rank > peer), 2, self.connect_tcp(peer, None)?.into())
        };
        let pair = Self::new(identity, self.timeout)?;
        Ok(Self { mpi: self.mpi, shares_core: self.shares_core.clone(), ..pair })
    }

    /// Sets up `command` so that the children of all ranks form a new group with the same ranks. Collective. The
    /// child's control socket replaces its standard input.
    pub fn pass_to_child(&self, command: &mut Command) -> Result<()> {
        let sockets =
            self.direct_peers().map(|rank| self.connect_tcp(rank, None).map(Into::into)).collect::<Result<_>>()?;
        let identity = RankIdentity {
            local_rank: Some(self.local_rank),
            manual_address: self.manual_address,
            replaces_parent: true,
            ..RankIdentity::new(self.rank, self.size)
        };
        identity::pass_to_child(identity, sockets, command).map_err(Error::channel)
    }
}
