//! The MPI calls that each rank makes in one iteration, which are those of OSU, and the formulas of the results.

use ferrybench_transport::SyncCall::{self, Complete, Fence, Flush, FlushLocal, Post, Start, Wait};
use ferrybench_transport::{LockType, RmaCall};

use crate::one_sided_options::Synchronization;

/// What one iteration moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Traffic {
    /// One operation of rank 0. If the target is active, rank 1 answers with one of its own.
    Latency,
    /// The `-W` operations of rank 0.
    Bandwidth,
    /// The `-W` operations of each rank, at the same time.
    Bidirectional,
}

/// The operation of a benchmark, its traffic and its synchronization.
#[derive(Clone, Copy)]
pub(super) struct Epochs {
    pub(super) call: RmaCall,
    pub(super) traffic: Traffic,
    pub(super) synchronization: Synchronization,
}

/// The synchronization calls of one rank in one iteration. An origin issues its operations between the two lists.
#[derive(Clone, Copy)]
pub(super) struct Iteration {
    pub(super) before: &'static [SyncCall],
    pub(super) after: &'static [SyncCall],
}

impl Epochs {
    /// Returns whether `rank` issues operations.
    pub(super) fn is_origin(self, rank: usize) -> bool {
        rank == 0 || self.traffic == Traffic::Bidirectional || self.is_ping_pong()
    }

    /// Returns whether the other rank accesses the window of `rank`.
    pub(super) fn is_target(self, rank: usize) -> bool {
        self.is_origin(1 - rank)
    }

    fn is_ping_pong(self) -> bool {
        self.traffic == Traffic::Latency && !self.synchronization.is_passive()
    }

    /// Returns the lock that rank 0 holds around the whole loop, if any.
    pub(super) fn loop_lock(self) -> Option<LockType> {
        let lock = if self.call == RmaCall::GetAccumulate { LockType::Exclusive } else { LockType::Shared };
        matches!(self.synchronization, Synchronization::Flush | Synchronization::FlushLocal).then_some(lock)
    }

    /// Returns the calls of `rank` in each iteration.
    pub(super) fn iteration(self, rank: usize) -> Iteration {
        use Traffic::{Bandwidth, Bidirectional, Latency};
        let (before, after): (&[_], &[_]) = match (self.synchronization, self.traffic, rank) {
            (Synchronization::Fence, Latency, 0) => (&[Fence], &[Fence, Fence]),
            (Synchronization::Fence, Latency, _) => (&[Fence, Fence], &[Fence]),
            (Synchronization::Fence, ..) => (&[Fence], &[Fence]),
            (Synchronization::Pscw, Latency, 0) => (&[Start], &[Complete, Post, Wait]),
            (Synchronization::Pscw, Latency, _) => (&[Post, Wait, Start], &[Complete]),
            (Synchronization::Pscw, Bandwidth, 0) => (&[Start], &[Complete]),
            (Synchronization::Pscw, Bandwidth, _) => (&[Post], &[Wait]),
            (Synchronization::Pscw, Bidirectional, _) => (&[Post, Start], &[Complete, Wait]),
            (_, _, 1..) => (&[], &[]),
            (Synchronization::Flush, ..) => (&[], &[Flush]),
            (Synchronization::FlushLocal, ..) => (&[], &[FlushLocal]),
            (Synchronization::LockAll, ..) => (&[SyncCall::LockAll], &[SyncCall::UnlockAll]),
            (Synchronization::Lock, ..) if self.call.has_result() => {
                (&[SyncCall::Lock(LockType::Exclusive)], &[SyncCall::Unlock])
            }
            (Synchronization::Lock, ..) => (&[SyncCall::Lock(LockType::Shared)], &[SyncCall::Unlock]),
        };
        Iteration { before, after }
    }

    /// Returns the latency in microseconds or the bandwidth in MB/s, for an iteration that took `nanoseconds` and in
    /// which each origin moved `bytes`.
    pub(super) fn value(self, bytes: usize, nanoseconds: f64) -> f64 {
        let microseconds = nanoseconds / 1e3;
        match self.traffic {
            Traffic::Latency if self.is_ping_pong() => microseconds / 2.0,
            Traffic::Latency => microseconds,
            Traffic::Bandwidth => bytes as f64 / microseconds,
            Traffic::Bidirectional => 2.0 * bytes as f64 / microseconds,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_ping_pong_is_halved_and_only_both_directions_are_doubled() {
        use Synchronization::{Fence, Flush, FlushLocal, Lock, LockAll, Pscw};
        let value = |traffic, synchronization| Epochs { call: RmaCall::Put, traffic, synchronization }.value(64, 4e3);
        let all = [Flush, FlushLocal, Lock, LockAll, Pscw, Fence];
        assert_eq!(all.map(|each| value(Traffic::Latency, each)), [4.0, 4.0, 4.0, 4.0, 2.0, 2.0]);
        assert_eq!(all.map(|each| value(Traffic::Bandwidth, each)), [16.0; 6]);
        assert_eq!([Pscw, Fence].map(|each| value(Traffic::Bidirectional, each)), [32.0; 2]);
    }
}
