//! The `shm` transport, for host buffers on one node.
//!
//! Small messages use the eager protocol. Larger ones take one `memcpy` if both buffers are pinned, and so shared.
//! Otherwise they take two copies through a shared ring or, above a threshold, one copy by cross-memory attach (CMA).

use std::sync::atomic::Ordering::Release;

use ferrybench_memory::{Buffer, Copies, MemoryKind, Word, admit_other_process};

use crate::error::{Error, Result};
use crate::link::{Link, Route};
use crate::pair::Pair;
use crate::protocols::conveyor::{Shape, SharedSlots};
use crate::protocols::direct::{Direct, Engine};
use crate::protocols::inline::{self, Inline};
use crate::protocols::pipeline::{Legs, Pipeline};
use crate::protocols::router::Router;
use crate::settings::Settings;

const NAME: &str = "shm";
/// The staging ring for pageable buffers. It is small enough to stay in the cores' private caches.
const RING: Shape = Shape { chunk: 32 << 10, depth: 16 };
/// The bytes after which a rank publishes its completed messages, so that the waiting peer does not time out.
const BURST: usize = 16 << 20;
/// The eager threshold for pinned buffers: the payload of three cache lines. Waiting for more lines takes longer than a
/// `memcpy` into the peer's buffer followed by a flag.
const PINNED_INLINE_LIMIT: usize = 168;
/// The message size in bytes above which each rank copies half of the message.
const ONE_CORE_LIMIT: usize = 8 << 10;

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_host(NAME, "auto or staged")?;
    pair.require_sharing(NAME, "verbs or tcp")?;
    let route = |pair: &Pair, mechanism: &str| Route { local: true, ..pair.route(NAME, mechanism) };
    let short = Inline::connect(pair, route(pair, "inside the cache lines of a ring"))?;
    if pair.both(|memory| memory == MemoryKind::Pinned) {
        let long = one_copy(pair, settings, PINNED_INLINE_LIMIT)?;
        return Ok(Box::new(Router::new(short, PINNED_INLINE_LIMIT, long)));
    }
    let route = route(pair, "two copies through a shared ring");
    let ring = Pipeline::new(pair, settings, SharedSlots::connect(pair, RING)?, Legs::plain(route))?;
    if let Err(obstacle) = Error::attempt(require_attachment(pair))? {
        pair.account.note(format!("long messages take two copies too: {obstacle}"));
        return Ok(Box::new(Router::new(short, inline::LIMIT, ring)));
    }
    let limit = pair.account.heed_if_given("ring-limit", settings.ring_limit, Settings::RING_LIMIT);
    let long = Router::new(ring, limit, one_copy(pair, settings, limit.max(inline::LIMIT))?);
    Ok(Box::new(Router::new(short, inline::LIMIT, long)))
}

/// Connects the single-copy path, which the caller uses for messages larger than `above` bytes.
fn one_copy(pair: &mut Pair, settings: &Settings, above: usize) -> Result<impl Link + use<>> {
    pair.account.caveat(format!(
        "above {above} B a message is copied once, and unless it is read (--touch) it may never leave the cache of the core that copied it"
    ));
    Ok(Router::new(
        Direct::<CpuCopies>::connect(pair, settings)?,
        ONE_CORE_LIMIT,
        Direct::<CpuCopies, 2>::connect(pair, settings)?,
    ))
}

/// Returns [`Error::Unsupported`] unless CMA can read and write the peer's memory. Collective over the pair.
fn require_attachment(pair: &Pair) -> Result<()> {
    let processes = pair.gather(std::process::id())?;
    // `PR_SET_PTRACER` can name only one process, so it is of no use with more than one peer.
    if pair.group.size() == 2 {
        admit_other_process(processes[1 - pair.side()]);
    }
    let ours = Buffer::new(MemoryKind::Pageable, 1, None)?;
    let theirs = Buffer::import(&pair.group.exchange(pair.peer, &ours.export()?)?, None)?;
    let mut trials = [(&ours, &theirs), (&theirs, &ours)].into_iter();
    let tried = trials.try_for_each(|(to, from)| Copies::one(to.at(0), from.at(0), 1).copy_across());
    pair.agree(tried.map_err(|error| format!("the system refuses cross-memory attach ({error})")))
}

/// A backend that copies synchronously on the CPU, with `memcpy` or CMA.
struct CpuCopies {
    landed: Word,
    copied: u64,
}

impl Engine for CpuCopies {
    const TRANSPORT: &str = NAME;

    fn mechanism(pair: &Pair) -> &'static str {
        if pair.both(|memory| memory == MemoryKind::Pinned) {
            "one memcpy into the peer's buffer"
        } else {
            "one copy by cross-memory attach"
        }
    }

    fn new(_: &Pair, landed: Word, _: Option<&Self>) -> Result<Self> {
        Ok(Self { landed, copied: 0 })
    }

    #[inline]
    fn start(&mut self, copies: &Copies) -> Result<usize> {
        let count = copies.count.min(BURST.div_ceil(copies.len.max(1)));
        Copies { count, ..*copies }.copy_across()?;
        self.copied += count as u64;
        self.landed.store(self.copied, Release);
        Ok(count)
    }
}
