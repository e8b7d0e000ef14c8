//! A reliable connection (RC) queue pair with its completion queue. Posting and polling do not allocate memory.

use std::ffi::{CStr, c_int};
use std::rc::Rc;
use std::{io, ptr};

use serde::{Deserialize, Serialize};

use super::abi::*;
use super::adapter::{Gid, Port};
use super::causes;
use super::library::{done, made};
use super::registration::{Domain, Registration, Remote};
use crate::error::{Error, Result};

/// The values of `max_inline_data` to try in order, because an HCA does not report its limit. On mlx5, 220 is the most
/// that keeps an RDMA write within the 256 bytes that the CPU writes to the HCA in one piece.
const INLINE_BYTES: [u32; 6] = [220, 128, 96, 64, 32, 0];
/// The maximum number of work requests in one post, and of completions in one poll.
const CHAIN: usize = 64;
/// The QP's local ACK timeout. A packet is retransmitted after 4.096 µs times 2 to this power, which is 0.27 s.
const ACK_TIMEOUT: u8 = 16;
/// The QP's `retry_cnt` and `rnr_retry`. With 7, Soft-RoCE would retry forever when the peer has died.
const RETRIES: u8 = 6;

/// An RC queue pair (QP), and one completion queue (CQ) for both its sends and its receives.
pub struct Queue {
    pair: *mut ibv_qp,
    completions: *mut ibv_cq,
    poll_cq: PollCq,
    post_send: PostSend,
    post_recv: PostRecv,
    inline_bytes: usize,
    /// Whether either side's buffers are device memory. It is used only to explain a failed completion.
    on_gpu: bool,
    sends: Box<[(ibv_send_wr, ibv_sge); CHAIN]>,
    polled: Box<[ibv_wc; CHAIN]>,
    domain: Rc<Domain>,
}

/// The information that a peer needs to connect to a QP.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    /// The attributes of the QP's port.
    pub port: Port,
    /// The GID of the port, or `None` if the port is addressed by its LID alone.
    pub gid: Option<Gid>,
    /// The queue pair number (QPN).
    pub number: u32,
    /// The initial packet sequence number (PSN), which has 24 bits.
    pub sequence: u32,
}

/// The quality-of-service settings for a connection's packets.
#[derive(Clone, Copy, Debug)]
pub struct Service {
    /// The InfiniBand service level (SL), from 0 to 15.
    pub level: u8,
    /// The traffic class in the GRH. For RoCE v2 it is the IP header's field: six bits of DSCP and two of ECN.
    pub traffic_class: u8,
}

/// A scatter/gather element: a range in a registered buffer.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// The memory region that contains the range.
    pub registration: &'a Registration,
    /// The start of the range, in bytes from the start of the buffer.
    pub offset: usize,
    /// The length of the range, in bytes. It must be less than 4 GiB.
    pub len: usize,
}

/// The operation of a work request on the send queue.
#[derive(Clone, Copy)]
pub enum Work {
    /// A send, which is delivered into the peer's next posted receive.
    Send,
    /// An RDMA write to the given remote address. With immediate data, it also consumes the peer's next posted receive,
    /// which notifies the peer.
    Write(Remote, Option<u32>),
}

/// A successful work completion.
#[derive(Clone, Copy)]
pub enum Completion {
    /// The local send or write with this ID is complete, and so are all that were posted before it.
    Sent(u64),
    /// A send from the peer has filled the receive with this ID.
    Received(u64),
    /// An RDMA write from the peer with this immediate data has arrived, and so have all its earlier writes.
    Written(u32),
}

/// A chain of work requests that are posted with one `ibv_post_send`.
pub struct Batch<'a> {
    queue: &'a mut Queue,
    count: usize,
}

impl Queue {
    /// Creates a QP with capacity for `sends` and `receives` outstanding work requests. The QP is in the INIT state, so
    /// receives can be posted at once.
    pub fn new(domain: &Rc<Domain>, port: &Port, [sends, receives]: [usize; 2], on_gpu: bool) -> Result<Self> {
        let (api, context, adapter) = (&domain.adapter.api, domain.adapter.raw, &domain.adapter.name);
        let refused =
            |error| Error::Unavailable(format!("cannot make a queue on {adapter}: {}", causes::of_pinning(&error)));
        // SAFETY: the context is open, and its `ops` table never changes.
        let ibv_context_ops { poll_cq: Some(poll_cq), post_send: Some(post_send), post_recv: Some(post_recv), .. } =
            (unsafe { (*context).ops })
        else {
            return Err(refused(io::ErrorKind::Unsupported.into()));
        };
        // SAFETY: the context is open.
        let completions = made(unsafe { (api.ibv_create_cq)(context, (sends + receives) as c_int, 0, 0, 0) });
        let mut queue = Self {
            pair: ptr::null_mut(),
            completions: completions.map_err(refused)?,
            poll_cq,
            post_send,
            post_recv,
            inline_bytes: 0,
            on_gpu,
            sends: Box::new([Default::default(); CHAIN]),
            polled: Box::new([Default::default(); CHAIN]),
            domain: domain.clone(),
        };
        let create = |max_inline_data| {
            let (max_send_wr, max_recv_wr) = (sends as u32, receives as u32);
            let cap = ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge: 1, max_recv_sge: 1, max_inline_data };
            let (send_cq, recv_cq) = (queue.completions, queue.completions);
            let mut wanted = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type: IBV_QPT_RC, ..Default::default() };
            // SAFETY: the domain and the completion queue are live.
            let pair = made(unsafe { (api.ibv_create_qp)(domain.raw, &mut wanted) })?;
            Ok((pair, wanted.cap.max_inline_data.min(INLINE_BYTES[0]) as usize))
        };
        let none = Err(io::Error::from(io::ErrorKind::Unsupported));
        let created = INLINE_BYTES.into_iter().fold(none, |created, bytes| created.or_else(|_| create(bytes)));
        (queue.pair, queue.inline_bytes) = created.map_err(refused)?;

        let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
        let init = ibv_qp_attr {
            qp_state: IBV_QPS_INIT,
            port_num: port.number,
            pkey_index: port.partition,
            qp_access_flags: access,
            ..Default::default()
        };
        queue.modify(init, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS).map_err(refused)?;
        Ok(queue)
    }

    /// Returns the queue pair number (QPN).
    pub fn number(&self) -> u32 {
        // SAFETY: the QP is live.
        unsafe { (*self.pair).qp_num }
    }

    /// Returns the maximum size, in bytes, of host data that is sent inline in a work request.
    pub fn inline_bytes(&self) -> usize {
        self.inline_bytes
    }

    /// Connects this QP, whose address is `ours`, to the QP at `theirs`, and moves it to the RTS state. Do not send
    /// until the peer has connected its QP too.
    pub fn connect(&mut self, ours: &Address, theirs: &Address, service: Service) -> Result<()> {
        let mut ah_attr =
            ibv_ah_attr { dlid: theirs.port.lid, sl: service.level, port_num: ours.port.number, ..Default::default() };
        if let Some((source, destination)) = ours.gid.zip(theirs.gid) {
            let dgid = bytemuck::cast(destination.value.octets());
            ah_attr.is_global = 1;
            ah_attr.grh = ibv_global_route {
                dgid,
                sgid_index: source.index,
                hop_limit: u8::MAX,
                traffic_class: service.traffic_class,
                ..Default::default()
            };
        }
        let attributes = ibv_qp_attr {
            path_mtu: (ours.port.mtu.min(theirs.port.mtu) / 128).max(2).ilog2(),
            ah_attr,
            dest_qp_num: theirs.number,
            rq_psn: theirs.sequence,
            sq_psn: ours.sequence,
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            timeout: ACK_TIMEOUT,
            retry_cnt: RETRIES,
            rnr_retry: RETRIES,
            ..Default::default()
        };
        let to_receive = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC;
        let to_send = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify(ibv_qp_attr { qp_state: IBV_QPS_RTR, ..attributes }, to_receive | IBV_QP_MIN_RNR_TIMER)
            .and_then(|()| self.modify(ibv_qp_attr { qp_state: IBV_QPS_RTS, ..attributes }, to_send))
            .map_err(|error| {
                Error::Unavailable(format!(
                    "{} cannot connect: {}",
                    self.domain.adapter.name,
                    causes::of_connecting(&error)
                ))
            })
    }

    fn modify(&mut self, mut attributes: ibv_qp_attr, which: u32) -> io::Result<()> {
        // SAFETY: the QP is live, and the pointer refers to a local variable.
        done(unsafe { (self.domain.adapter.api.ibv_modify_qp)(self.pair, &mut attributes, which | IBV_QP_STATE) })
    }

    /// Posts a receive. The peer consumes it with a send, or with an RDMA write that has immediate data.
    #[inline]
    pub fn receive(&mut self, id: u64, into: Source) -> Result<()> {
        let mut piece = into.piece();
        let mut request = ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut piece, num_sge: 1 };
        // SAFETY: the QP is live, the library copies the request, and the HCA checks the local key.
        posted("ibv_post_recv", unsafe { (self.post_recv)(self.pair, &mut request, &mut ptr::null_mut()) })
    }

    /// Starts an empty chain of work requests for the send queue.
    #[inline]
    pub fn batch(&mut self) -> Batch<'_> {
        Batch { queue: self, count: 0 }
    }

    /// Polls the CQ once, and returns the new completions in order. A failed completion is returned as an error, and
    /// the QP is unusable after it.
    #[inline]
    pub fn poll(&mut self) -> Result<impl Iterator<Item = Completion>> {
        // SAFETY: the CQ is live, and `polled` holds `MAX_BATCH` entries.
        let count = unsafe { (self.poll_cq)(self.completions, CHAIN as c_int, self.polled.as_mut_ptr()) };
        let polled = &self.polled[..usize::try_from(count).map_err(|_| Error::Failed("ibv_poll_cq failed".into()))?];
        if polled.iter().any(|work| work.status != 0) {
            return Err(self.failure(polled));
        }
        Ok(polled.iter().map(|work| match work.opcode {
            IBV_WC_RECV => Completion::Received(work.wr_id),
            IBV_WC_RECV_RDMA_WITH_IMM => Completion::Written(u32::from_be(work.imm_data)),
            _ => Completion::Sent(work.wr_id),
        }))
    }

    #[cold]
    fn failure(&self, polled: &[ibv_wc]) -> Error {
        // One failure flushes all other work requests, and their flush errors may be reported before the real cause.
        let first = polled.iter().filter(|work| work.status != 0).min_by_key(|work| work.status == IBV_WC_WR_FLUSH_ERR);
        let ibv_wc { status, vendor_err, .. } = first.copied().unwrap_or_default();
        // SAFETY: `ibv_wc_status_str` returns a static C string for any status.
        let text = unsafe { CStr::from_ptr((self.domain.adapter.api.ibv_wc_status_str)(status)) }.to_string_lossy();
        let (adapter, cause) = (&self.domain.adapter.name, causes::of_completion(status, vendor_err, self.on_gpu));
        Error::Failed(format!(
            "work on {adapter} failed with status {status} ({text}), vendor code {vendor_err}: {cause}"
        ))
    }
}

impl<'a> Batch<'a> {
    /// Returns whether `source` is empty or is sent inline, so that its memory can be reused as soon as it is posted.
    #[inline]
    pub fn inlines(&self, source: Source) -> bool {
        source.len == 0 || (source.len <= self.queue.inline_bytes && source.registration.buffer.kind().is_host())
    }

    /// Appends a work request, and first posts the chain if it is full. A request with an `id` is signaled: it
    /// generates a completion, which frees its send queue entry and those of all earlier requests.
    #[inline]
    pub fn push(&mut self, source: Source<'a>, work: Work, id: Option<u64>) -> Result<()> {
        if self.count == CHAIN {
            self.post()?;
        }
        let (opcode, remote, word) = match work {
            Work::Send => (IBV_WR_SEND, Remote { address: 0, key: 0 }, 0),
            Work::Write(remote, None) => (IBV_WR_RDMA_WRITE, remote, 0),
            Work::Write(remote, Some(word)) => (IBV_WR_RDMA_WRITE_WITH_IMM, remote, word),
        };
        let inline = if source.len > 0 && self.inlines(source) { IBV_SEND_INLINE } else { 0 };
        let request = ibv_send_wr {
            wr_id: id.unwrap_or(0),
            // An empty message has no SGE, because an SGE of length 0 would mean 2 GiB.
            num_sge: (source.len > 0).into(),
            opcode,
            send_flags: inline | id.map_or(0, |_| IBV_SEND_SIGNALED),
            imm_data: word.to_be(),
            remote_addr: remote.address,
            rkey: remote.key,
            ..Default::default()
        };
        self.queue.sends[self.count] = (request, source.piece());
        self.count += 1;
        Ok(())
    }

    /// Posts the work requests that have been appended, and empties the chain.
    #[inline]
    pub fn post(&mut self) -> Result<()> {
        let mut first = ptr::null_mut();
        for (request, piece) in self.queue.sends[..std::mem::take(&mut self.count)].iter_mut().rev() {
            (request.next, request.sg_list) = (first, piece);
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the QP is live, and the library copies the requests. It reads inline data during the call, while that
        // is borrowed, and the HCA checks the local keys of all other data.
        posted("ibv_post_send", unsafe { (self.queue.post_send)(self.queue.pair, first, &mut ptr::null_mut()) })
    }
}

impl Source<'_> {
    #[inline]
    fn piece(&self) -> ibv_sge {
        let (addr, length) = (self.registration.buffer.address(self.offset, self.len), self.len.try_into());
        ibv_sge { addr, length: length.expect("a request is shorter than 4 GiB"), lkey: self.registration.local_key }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let api = &self.domain.adapter.api;
        // SAFETY: this value owns the QP and the CQ, and the QP is destroyed before the CQ that it uses.
        unsafe {
            if !self.pair.is_null() {
                (api.ibv_destroy_qp)(self.pair);
            }
            (api.ibv_destroy_cq)(self.completions);
        }
    }
}

#[inline]
fn posted(call: &str, status: c_int) -> Result<()> {
    done(status).map_err(|error| Error::Failed(format!("{call} failed: {error}")))
}
