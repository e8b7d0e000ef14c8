//! `shm`: host buffers, through shared memory.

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
/// The ring for pageable buffers: small enough to stay in the cores' own caches.
const RING: Shape = Shape { chunk: 32 << 10, depth: 16 };
/// After messages of this many bytes, a rank tells its peer, who is watching the deadline.
const BURST: usize = 16 << 20;
/// Three cache lines. Waiting for more of them takes longer than a memcpy into the peer's buffer and its flag.
const PINNED_INLINE_LIMIT: usize = 168;
/// Above this length, the ranks copy half each.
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

/// For the messages above a length.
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

/// Refuses unless the system copies between the ranks' private memories, both ways.
fn require_attachment(pair: &Pair) -> Result<()> {
    let processes = pair.gather(std::process::id())?;
    // Only one process can be named.
    if pair.group.size() == 2 {
        admit_other_process(processes[1 - pair.side()]);
    }
    let ours = Buffer::new(MemoryKind::Pageable, 1, None)?;
    let theirs = Buffer::import(&pair.group.exchange(pair.peer, &ours.export()?)?, None)?;
    let mut trials = [(&ours, &theirs), (&theirs, &ours)].into_iter();
    let tried = trials.try_for_each(|(to, from)| Copies::one(to.at(0), from.at(0), 1).copy_across());
    pair.agree(tried.map_err(|error| format!("the system refuses cross-memory attach ({error})")))
}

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
