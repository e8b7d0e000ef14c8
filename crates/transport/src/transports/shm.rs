//! The `shm` transport, for host buffers on one node.
//!
//! Small messages use the eager protocol. Larger ones take one `memcpy` if both buffers are pinned, because ferrybench
//! allocates pinned buffers in shared memory. Otherwise they take two copies through a shared ring or, above a
//! threshold, one copy by cross-memory attach (CMA).

use std::sync::atomic::Ordering::Release;

use ferrybench_memory::{Buffer, CopyBatch, HostCounter, MemoryKind, allow_ptrace};
use ferrybench_record::{NoteCode, PathKind};

use crate::error::{Error, Result};
use crate::link::{Link, Route};
use crate::pair_setup::PairSetup;
use crate::protocols::chunk_channel::{RingGeometry, SharedMemoryChannel};
use crate::protocols::direct_copy::{CopyBackend, DirectCopy};
use crate::protocols::eager_inline::{EagerInline, MAX_MESSAGE_BYTES};
use crate::protocols::pipeline::{Pipeline, StagingOptions};
use crate::protocols::size_selector::SizeSelector;
use crate::settings::TransportSettings;
use crate::transport_info::{TransportInfo, host_buffers, one_node_one_gpu};

pub(super) const INFO: TransportInfo = TransportInfo {
    inter_node: false,
    serves: host_buffers,
    tested_on: one_node_one_gpu,
    ..TransportInfo::new("shm", PathKind::SharedMemory, connect)
};

/// The staging ring for pageable buffers. It is small enough to stay in the cores' private caches.
const RING: RingGeometry = RingGeometry { chunk: 32 << 10, depth: 16 };
/// The number of copied bytes after which a rank updates its count of completed messages, so that the waiting peer does
/// not time out.
const PROGRESS_BYTES: usize = 16 << 20;
/// The eager threshold for pinned buffers: the payload of three cache lines. Waiting for more lines takes longer than a
/// `memcpy` into the peer's buffer followed by a flag.
const PINNED_EAGER_THRESHOLD: usize = 168;
/// The message size in bytes above which each rank copies half of the message.
const SPLIT_COPY_THRESHOLD: usize = 8 << 10;

pub(super) fn connect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    pair.require_host(INFO.name, "auto or staged")?;
    pair.require_sharing(INFO.name, "verbs or tcp")?;
    let route = |pair: &PairSetup, mechanism: &str| Route { is_local: true, ..INFO.route(pair, mechanism) };
    let short = EagerInline::connect(pair, route(pair, "inside the cache lines of a ring"))?;
    if pair.memory() == [MemoryKind::Pinned; 2] {
        let long = connect_single_copy(pair, PINNED_EAGER_THRESHOLD)?;
        return Ok(Box::new(SizeSelector::new(short, PINNED_EAGER_THRESHOLD, long)));
    }
    let route = route(pair, "two copies through a shared ring");
    let ring = Pipeline::new(pair, SharedMemoryChannel::connect(pair, RING)?, StagingOptions::without_gdrcopy(route))?;
    if let Some(reason) = Error::rejection_of(require_cma(pair))? {
        pair.note(NoteCode::PathFallback, format!("large messages are also copied twice: {reason}"));
        return Ok(Box::new(SizeSelector::new(short, MAX_MESSAGE_BYTES, ring)));
    }
    let threshold =
        pair.resolve_threshold("ring-limit", pair.settings.ring_threshold, TransportSettings::DEFAULT_RING_THRESHOLD);
    let long = SizeSelector::new(ring, threshold, connect_single_copy(pair, threshold.max(MAX_MESSAGE_BYTES))?);
    Ok(Box::new(SizeSelector::new(short, MAX_MESSAGE_BYTES, long)))
}

/// Connects the single-copy path, which the caller uses for messages larger than `above` bytes.
fn connect_single_copy(pair: &mut PairSetup, above: usize) -> Result<impl Link + use<>> {
    pair.note(NoteCode::UnreadMessages, format!(
        "above {above} B a message is copied once, and unless it is read (--touch) it may never leave the cache of the core that copied it"
    ));
    let by_sender = DirectCopy::<CpuCopyBackend>::connect(pair)?;
    Ok(SizeSelector::new(by_sender, SPLIT_COPY_THRESHOLD, DirectCopy::<CpuCopyBackend, 2>::connect(pair)?))
}

/// Returns [`Error::Unsupported`] unless CMA can read and write the peer's memory. Collective over the pair.
fn require_cma(pair: &PairSetup) -> Result<()> {
    let processes = pair.allgather(std::process::id())?;
    // `PR_SET_PTRACER` can name only one process, so it is of no use with more than one peer.
    if pair.group.size() == 2 {
        allow_ptrace(processes[1 - pair.side()]);
    }
    let ours = Buffer::new(MemoryKind::Pageable, 1, None)?;
    let theirs = Buffer::import(&pair.group.sendrecv(pair.peer, &ours.export()?)?, None)?;
    let mut probes = [(&ours, &theirs), (&theirs, &ours)].into_iter();
    let tried = probes.try_for_each(|(to, from)| CopyBatch::single(to.at(0), from.at(0), 1).copy_with_cma());
    pair.agree(tried.map_err(|error| format!("the system does not allow CMA ({error})")))
}

/// A backend that copies synchronously on the CPU, with `memcpy` or CMA.
struct CpuCopyBackend {
    completed: HostCounter,
    copied: u64,
}

impl CopyBackend for CpuCopyBackend {
    const TRANSPORT: TransportInfo = INFO;

    fn mechanism(pair: &PairSetup) -> &'static str {
        let is_mapped = pair.memory() == [MemoryKind::Pinned; 2];
        if is_mapped { "one memcpy into the peer's buffer" } else { "one copy by cross-memory attach" }
    }

    fn new(_: &PairSetup, completed: HostCounter, _: Option<&Self>) -> Result<Self> {
        Ok(Self { completed, copied: 0 })
    }

    #[inline]
    fn start(&mut self, copies: &CopyBatch) -> Result<usize> {
        let count = copies.count.min(PROGRESS_BYTES.div_ceil(copies.len.max(1)));
        CopyBatch { count, ..*copies }.copy_with_cma()?;
        self.copied += count as u64;
        self.completed.store(self.copied, Release);
        Ok(count)
    }
}
