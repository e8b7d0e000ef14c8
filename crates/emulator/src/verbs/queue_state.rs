//! The state of queue pairs (QPs) and completion queues (CQs), which the verbs calls share with the data path.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex};

use ferrybench_bindings::verbs::abi::*;

use super::hca::Hca;
use crate::contract::check_contract;

/// An emulated CQ. It starts with the `ibv_cq` that the program sees, so that pointers can be cast between the two.
#[repr(C)]
pub(super) struct CompletionQueue {
    pub(super) public: ibv_cq,
    pub(super) capacity: usize,
    /// The completions, each with its QP and the sequence number of its send request (0 for a receive). Polling a
    /// completion frees the send queue entries up to that number.
    pub(super) entries: Mutex<VecDeque<(ibv_wc, &'static QueuePair, u64)>>,
}

/// An emulated QP. It starts with the `ibv_qp` that the program sees, so that pointers can be cast between the two.
#[repr(C)]
pub(super) struct QueuePair {
    pub(super) public: ibv_qp,
    pub(super) hca: Hca,
    pub(super) domain: usize,
    pub(super) capacity: ibv_qp_cap,
    pub(super) completions: &'static CompletionQueue,
    pub(super) state: Mutex<QpState>,
    pub(super) posted: Condvar,
}

#[derive(Default)]
pub(super) struct QpState {
    /// The attributes that the program has set with `ibv_modify_qp`.
    pub(super) attributes: ibv_qp_attr,
    pub(super) sends: VecDeque<SendRequest>,
    pub(super) receives: VecDeque<(u64, ibv_sge)>,
    /// The number of send requests that have been posted.
    pub(super) requests: u64,
    /// The number of send requests whose queue entries have been freed by polling a completion.
    pub(super) freed: u64,
    pub(super) destroyed: bool,
}

pub(super) struct SendRequest {
    pub(super) work: ibv_send_wr,
    pub(super) sge: ibv_sge,
    pub(super) inline: Option<Vec<u8>>,
    pub(super) number: u64,
}

// SAFETY: the raw pointers in a QP are never dereferenced on another thread, and its mutable state is behind a mutex.
unsafe impl Sync for QueuePair {}
// SAFETY: the raw pointers in a CQ are never dereferenced on another thread, and its entries are behind a mutex.
unsafe impl Sync for CompletionQueue {}

impl QueuePair {
    /// Appends a completion to the CQ. `frees` is the sequence number of the send request that it completes, or 0 for a
    /// receive.
    pub(super) fn complete(&'static self, completion: ibv_wc, frees: u64) {
        let mut entries = self.completions.entries.lock().unwrap();
        check_contract(entries.len() < self.completions.capacity, "a completion queue must not overflow");
        entries.push_back((completion, self, frees));
    }
}
