//! Supports a command that runs some of its steps on all ranks, and others on one pair while the other ranks sleep.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use super::{Group, State};
use crate::channel::ControlChannel;
use crate::error::{Error, Result};
use crate::identity::{self, RankIdentity};

/// The time that is allowed for rank 0 to connect to one rank, while the ranks after it wait for their turn.
const CONNECT_TIME: Duration = Duration::from_millis(50);

impl Group {
    /// Returns the rank that forms a pair with rank 0: the lowest one on another node, or rank 1 if there is only one
    /// node.
    pub fn partner_of_root(&self) -> usize {
        (1..self.size).find(|&rank| !self.node(rank).is_same(self.node(0))).unwrap_or(1)
    }

    /// Creates a group of the same ranks with connections of its own, so that its failure does not abort this group.
    /// Collective.
    pub fn duplicate(&self) -> Result<Self> {
        let extra_timeout = self.extra_timeout.get();
        self.extend_timeout(extra_timeout.saturating_add(CONNECT_TIME * self.size as u32));
        let mut channels: Vec<_> = (0..self.size).map(|_| None).collect();
        let connected = self.direct_peers().try_for_each(|rank| {
            channels[rank] = Some(ControlChannel::new(self.connect_tcp(rank, None)?.into(), self.timeout)?);
            Ok(())
        });
        let connected = connected.and_then(|()| self.barrier());
        self.extend_timeout(extra_timeout);
        connected?;
        let (inbox, exit_codes) = (vec![VecDeque::new(); self.size], vec![None; self.size]);
        let state =
            State { channels, inbox, exit_codes, abort_error: None, timed_out: false, children: Default::default() };
        Ok(Self {
            nodes: self.nodes.clone(),
            extra_timeout: Cell::default(),
            shares_core: self.shares_core.clone(),
            local_cpus: self.local_cpus.clone(),
            state: RefCell::new(state),
            launcher: None,
            finalizing: Arc::default(),
            ..*self
        })
    }

    /// Works like [`Self::pass_to_child`] for this rank and `peer`, which must make the same call. Their children form
    /// a pair, as [`Self::split_pair`] creates it.
    pub fn pass_pair_to_child(&self, peer: usize, command: &mut Command) -> Result<()> {
        let identity = RankIdentity {
            local_rank: Some(self.local_rank),
            manual_address: self.manual_address,
            replaces_parent: true,
            world_ranks: Some([self.rank.min(peer), self.rank.max(peer)].map(|rank| self.world_rank(rank))),
            ..RankIdentity::new(usize::from(self.rank > peer), 2)
        };
        identity::pass_to_child(identity, vec![self.connect_tcp(peer, None)?.into()], command).map_err(Error::channel)
    }

    /// Sleeps until a control message or an abort arrives, with no timeout. It makes no call into MPI, so no other rank
    /// may be waiting for an MPI message from this one.
    pub fn sleep_until_message(&self) -> Result<()> {
        let (never_readable, _writer) = io::pipe().map_err(Error::channel)?;
        self.wait_readable(never_readable);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;
    use crate::handshake::fuzz::socket_pair;

    #[test]
    fn an_abort_of_a_duplicate_leaves_the_original_usable() {
        let run = |rank, socket| {
            let group = Group::new(RankIdentity::connected(rank, 2, socket), Duration::from_secs(60)).unwrap();
            let duplicate = group.duplicate().unwrap();
            if rank == 1 {
                duplicate.abort(true, "no GPU".into());
            } else {
                assert!(matches!(duplicate.barrier(), Err(Error::Failed { rank: 1, .. })));
            }
            group.allgather(rank).unwrap()
        };
        let (first, second) = socket_pair();
        let other = thread::spawn(move || run(1, second));
        assert_eq!([run(0, first), other.join().unwrap()], [[0, 1]; 2]);
    }
}
