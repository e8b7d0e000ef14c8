//! The `shm` transport, for host buffers on one node.
//!
//! Small messages use the eager protocol. Larger ones take one `memcpy` if both buffers are pinned, because ferrybench
//! allocates pinned buffers in shared memory. Otherwise they take two copies through a bounce buffer (the "shared
//! ring" of `--ring-limit`) or, above that threshold, one copy by cross-memory attach (CMA).

use ferrybench_memory::{Buffer, CopyBatch, MemoryKind, allow_ptrace};
use ferrybench_record::{NoteCode, PathKind};

use crate::error::{Error, Result};
use crate::link::{Exchange, Link, Route};
use crate::pair_setup::PairSetup;
use crate::protocols::cpu_copy::CpuCopy;
use crate::protocols::eager_buffered::{BounceSizes, EagerBuffered};
use crate::protocols::eager_inline::{EagerInline, MAX_MESSAGE_BYTES};
use crate::protocols::size_selector::SizeSelector;
use crate::settings::TransportSettings;
use crate::transport_info::{TransportInfo, host_buffers, one_node_one_gpu};

pub(super) const INFO: TransportInfo = TransportInfo {
    inter_node: false,
    serves: host_buffers,
    tested_on: one_node_one_gpu,
    ..TransportInfo::new("shm", PathKind::SharedMemory, connect)
};

/// The bounce buffer for pageable messages. It is small enough to stay in the cores' private caches.
const BOUNCE: BounceSizes = BounceSizes { buffer: 1 << 20, fragment: 32 << 10 };
/// The eager threshold for single messages between pinned buffers: the payload of three cache lines. Waiting for more
/// lines takes longer than a `memcpy` into the peer's buffer followed by a flag, even if the receiver reads the data.
const PINNED_EAGER_THRESHOLD: usize = 168;
/// The same threshold for windows. Up to this size, packing the messages saves enough cache lines to pay for the second
/// copy.
const PINNED_WINDOW_EAGER_THRESHOLD: usize = 16;
/// The largest inline message of a window between pageable buffers. Larger ones are faster in the bounce buffer.
const PAGEABLE_WINDOW_INLINE_THRESHOLD: usize = 32;
/// The message size in bytes above which each rank copies half of the message. Splitting smaller messages is faster
/// only if nobody reads them, and slower with `--touch`.
const SPLIT_COPY_THRESHOLD: usize = 8 << 10;
/// The same threshold for single messages between pinned buffers. Up to this size, copying the second half takes less
/// time than telling the receiver the source's address.
const PINNED_SINGLE_SPLIT_THRESHOLD: usize = 16 << 10;

pub(super) fn connect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    pair.require_host(INFO.name, "auto or staged")?;
    pair.require_sharing(INFO.name, "verbs or tcp")?;
    let mut inline = EagerInline::connect(pair, route(pair, "inside the cache lines of a ring"))?;
    let is_ping_pong = pair.settings.traffic == Exchange::PingPong;
    if pair.memory() == [MemoryKind::Pinned; 2] {
        let threshold = if is_ping_pong { PINNED_EAGER_THRESHOLD } else { PINNED_WINDOW_EAGER_THRESHOLD };
        let long = connect_single_copy(pair, threshold, "one memcpy into the peer's buffer", &mut inline)?;
        return Ok(Box::new(SizeSelector::new(inline, threshold, long)));
    }
    let buffered = EagerBuffered::connect(pair, BOUNCE, route(pair, "two copies through a shared ring"))?;
    let inline_threshold = if is_ping_pong { MAX_MESSAGE_BYTES } else { PAGEABLE_WINDOW_INLINE_THRESHOLD };
    if let Some(reason) = Error::rejection_of(require_cma(pair))? {
        pair.note(NoteCode::PathFallback, format!("large messages are also copied twice: {reason}"));
        return Ok(Box::new(SizeSelector::new(inline, inline_threshold, buffered)));
    }
    let threshold =
        pair.resolve_threshold("ring-limit", pair.settings.ring_threshold, TransportSettings::DEFAULT_RING_THRESHOLD);
    let cma =
        connect_single_copy(pair, threshold.max(inline_threshold), "one copy by cross-memory attach", &mut inline)?;
    Ok(Box::new(SizeSelector::new(inline, inline_threshold, SizeSelector::new(buffered, threshold, cma))))
}

fn route(pair: &PairSetup, mechanism: impl Into<String>) -> Route {
    Route { is_local: true, ..INFO.route(pair, mechanism) }
}

/// Connects the single-copy path, which the caller uses for messages larger than `above` bytes.
fn connect_single_copy(
    pair: &mut PairSetup,
    above: usize,
    mechanism: &str,
    inline: &mut EagerInline,
) -> Result<impl Link + use<>> {
    pair.note(NoteCode::UnreadMessages, format!(
        "above {above} B a message is copied once, and unless it is read (--touch) it may never leave the cache of the core that copied it"
    ));
    let by_sender = CpuCopy::<false>::connect(pair, route(pair, mechanism))?;
    // The receiver of a window announces its next receives right after it has sent the acknowledgement.
    inline.also_polled = (pair.settings.traffic == Exchange::Window).then(|| by_sender.peer_line());
    let by_both = CpuCopy::<true>::connect(pair, route(pair, format!("{mechanism}, half by each rank")))?;
    let is_pinned_single = pair.memory() == [MemoryKind::Pinned; 2] && pair.settings.traffic == Exchange::PingPong;
    let threshold = if is_pinned_single { PINNED_SINGLE_SPLIT_THRESHOLD } else { SPLIT_COPY_THRESHOLD };
    Ok(SizeSelector::new(by_sender, threshold, by_both))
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
