//! Derives new groups from a group: a pair of its ranks, or its ranks in child processes.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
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
            world_ranks: Some([self.rank.min(peer), self.rank.max(peer)].map(|rank| self.world_rank(rank))),
            ..RankIdentity::connected(usize::from(self.rank > peer), 2, self.connect_tcp(peer, None)?.into())
        };
        let pair = Self::new(identity, self.timeout)?;
        Ok(Self { mpi: self.mpi, shares_core: self.shares_core.clone(), local_cpus: self.local_cpus.clone(), ..pair })
    }

    /// Sets up `command` so that its process takes over this rank in a new group. Collective: every rank starts one
    /// such child. The child receives its control socket as standard input.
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

    /// Sets up `commands` so that the children of both ranks of a pair form one group. Collective: each rank starts the
    /// same number of children. Those of the rank `first` get the lower half of the new ranks.
    pub fn pass_to_children(&self, first: usize, commands: &mut [Command]) -> Result<()> {
        let count = commands.len();
        let to_peer = || Ok(OwnedFd::from(self.connect_tcp(1 - self.rank, None)?));
        let remote: Vec<_> = (0..count).map(|_| to_peer()).collect::<Result<_>>()?;
        let (base, sockets) = if self.rank == first {
            let pairs: Result<Vec<_>> = (1..count).map(|_| UnixStream::pair().map_err(Error::channel)).collect();
            let (of_root, local): (Vec<OwnedFd>, Vec<_>) =
                pairs?.into_iter().map(|(root, other)| (root.into(), vec![other.into()])).unzip();
            (0, [of_root.into_iter().chain(remote).collect()].into_iter().chain(local).collect::<Vec<_>>())
        } else {
            (count, remote.into_iter().map(|socket| vec![socket]).collect())
        };
        commands.iter_mut().zip(sockets).enumerate().try_for_each(|(index, (command, sockets))| {
            let identity = RankIdentity { replaces_parent: true, ..RankIdentity::new(base + index, 2 * count) };
            identity::pass_to_child(identity, sockets, command).map_err(Error::channel)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::handshake::fuzz::socket_pair;

    #[test]
    fn a_group_of_one_rank_can_be_passed_to_a_child() {
        let group = Group::new(RankIdentity::new(0, 1), Duration::from_secs(60)).unwrap();
        assert!(group.pass_to_child(&mut Command::new("true")).is_ok());
    }

    #[test]
    fn a_pair_that_is_split_from_a_pair_keeps_the_world_ranks() {
        let split = |rank, socket| {
            let identity = RankIdentity { world_ranks: Some([3, 7]), ..RankIdentity::connected(rank, 2, socket) };
            let outer = Group::new(identity, Duration::from_secs(60)).unwrap();
            let inner = outer.split_pair(1 - rank).unwrap();
            [inner.world_rank(0), inner.world_rank(1)]
        };
        let (first, second) = socket_pair();
        let other = thread::spawn(move || split(1, second));
        assert_eq!([split(0, first), other.join().unwrap()], [[3, 7]; 2]);
    }
}
