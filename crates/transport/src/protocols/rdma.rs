//! RDMA writes, straight from the sender's buffer into the receiver's.
//!
//! The receiver offers the places of its receives, a whole run of them in one short send. The sender writes
//! there, and its last write carries a word that says how many messages have landed. Nobody polls memory,
//! so neither the order of a write's bytes nor relaxed ordering matters.
//!
//! In a steady exchange each offer is the same as the last. A bit in a reply's word then stands for it,
//! and a message takes a single work request.

use std::collections::VecDeque;
use std::io;

use bytemuck::{Pod, Zeroable};
use ferrybench_memory::verbs::{Batch, Completion, Queue, Registration, Remote, Source, Work};
use ferrybench_memory::{Buffer, MemoryKind, RemoteWrites};

use crate::error::{Error, Result};
use crate::link::{Direction, Link, Progress, Route};
use crate::regions::{Regions, Span, Table};
use crate::run::Run;

/// The most messages that may be offered and not have landed.
const OFFERED: usize = 512;
/// The work requests that a queue has room for. Each offer and each word takes a receive, and each stands
/// for at least one offered message of one rank or the other, so receives never run out.
pub(crate) const SENDS: usize = 512;
pub(crate) const RECEIVES: usize = 2 * OFFERED + RESTOCK;
/// Receives are put back when the link has nothing else to do, or once this many are missing.
const RESTOCK: usize = 64;
/// A completion is asked for at least once in this many requests, and after the message that passes
/// this many bytes, so that both ranks hear of progress.
const SIGNAL_REQUESTS: u64 = 64;
const SIGNAL_BYTES: usize = 1 << 20;
/// The longest write that may stand for an offer. Behind a longer one, the offer would come late.
const CARRIER_BYTES: usize = 4096;
/// In a write's word, above the count: the last offer holds once more.
const AGAIN: u32 = 1 << 31;

/// Shows a buffer to the adapter.
pub(crate) type Registrar = Box<dyn Fn(&Buffer) -> ferrybench_memory::Result<Registration>>;

pub(crate) struct Rdma {
    queue: Queue,
    registrar: Registrar,
    regions: Table<Registration>,
    /// A place for an offer in each receive, and then one for each send.
    letters: Registration,
    inbound: Inbound,
    outbound: Outbound,
    /// For device buffers.
    visibility: Option<RemoteWrites>,
    route: Box<dyn Fn(Direction, usize) -> Route>,
}

/// A run of receives, as the other rank's adapter needs it. Its fields travel in little-endian order.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    address: u64,
    stride: u64,
    len: u64,
    key: u32,
    count: u32,
}

#[derive(Default)]
struct Inbound {
    /// Not yet offered.
    posted: VecDeque<Run>,
    offered: u64,
    last_offer: Offer,
    landed: u64,
    /// Receives that have been taken, and that have been posted, since the start.
    taken: usize,
    stocked: usize,
}

#[derive(Default)]
struct Outbound {
    posted: VecDeque<Span>,
    /// How much of the first has been written.
    partial: usize,
    /// The longest write.
    longest: usize,
    /// The peer's.
    offers: VecDeque<Offer>,
    last_offer: Offer,
    /// Counts of requests: all, those up to the latest signalled one, those up to the latest whose source the
    /// adapter reads in its own time, and those that are known to be done.
    requests: u64,
    signalled: u64,
    borrowing: u64,
    retired: u64,
    /// The messages that have been written whole: now, and as of each recent request.
    written: u64,
    written_at: Vec<u64>,
    /// Whether an early completion is planted.
    hasty: bool,
}

/// What a connected queue needs to become a link.
pub(crate) struct Parts {
    pub(crate) queue: Queue,
    pub(crate) letters: Registration,
    pub(crate) registrar: Registrar,
    pub(crate) visibility: Option<RemoteWrites>,
    pub(crate) longest: usize,
    pub(crate) hasty: bool,
    pub(crate) route: Box<dyn Fn(Direction, usize) -> Route>,
}

impl Rdma {
    /// The host memory to register as `letters`.
    pub(crate) fn letters() -> ferrybench_memory::Result<Buffer> {
        Buffer::new(MemoryKind::Pageable, (RECEIVES + SENDS) * size_of::<Offer>(), None)
    }

    /// Posts the receives. The peer may send once this has returned.
    pub(crate) fn new(parts: Parts) -> Result<Self> {
        let Parts { queue, letters, registrar, visibility, longest, hasty, route } = parts;
        let outbound = Outbound { longest, hasty, written_at: vec![0; 2 * SENDS], ..Outbound::default() };
        let (regions, inbound, visibility) = (Table::default(), Inbound::default(), visibility.filter(|_| !hasty));
        let mut link = Self { queue, registrar, regions, letters, inbound, outbound, visibility, route };
        link.restock()?;
        Ok(link)
    }

    /// Makes the next messages count from 0. All earlier ones must be complete.
    pub(crate) fn start_afresh(&mut self) {
        (self.inbound.offered, self.inbound.landed, self.outbound.written) = (0, 0, 0);
        self.outbound.written_at.fill(0);
    }

    /// Says whether there was any news.
    #[inline]
    fn listen(&mut self) -> Result<bool> {
        let Self { inbound, outbound, .. } = self;
        let (landed, mut news) = (inbound.landed, false);
        for completion in self.queue.poll().map_err(broken)? {
            news = true;
            match completion {
                Completion::Sent(requests) => outbound.retired = requests,
                Completion::Received(slot) => {
                    let mut offer = Offer::default();
                    self.letters
                        .buffer()
                        .read(slot as usize * size_of::<Offer>(), bytemuck::bytes_of_mut(&mut offer))?;
                    outbound.last_offer = offer.little_endian();
                    outbound.offers.push_back(outbound.last_offer);
                    inbound.taken += 1;
                }
                Completion::Written(word) => {
                    inbound.landed += u64::from(word & !AGAIN);
                    outbound.offers.extend((word & AGAIN != 0).then_some(outbound.last_offer));
                    inbound.taken += 1;
                }
            }
        }
        if inbound.landed != landed {
            self.visibility.iter().try_for_each(RemoteWrites::flush)?;
        }
        Ok(news)
    }

    /// Offers what has been posted, and writes what has been offered.
    #[inline]
    fn speak(&mut self) -> Result<()> {
        let Self { inbound, outbound, regions, letters, .. } = self;
        let (mut batch, mut again) = (self.queue.batch(), 0);
        while outbound.room() > 1
            && let Some(offer) = inbound.next_offer(regions)?
        {
            if offer == inbound.last_offer && inbound.posted.is_empty() && outbound.has_lone_carrier() {
                again = AGAIN;
                break;
            }
            inbound.last_offer = offer;
            let source = letter(letters, RECEIVES + outbound.requests as usize % SENDS);
            letters.buffer().write(source.offset, bytemuck::bytes_of(&offer.little_endian()))?;
            outbound.request(&mut batch, source, Work::Send, false)?;
        }
        // Mellanox adapters take a lone request from the CPU's own store, and fetch a chain across the bus.
        if outbound.has_lone_carrier() {
            batch.post().map_err(broken)?;
        }
        outbound.write(&mut batch, regions, again)?;
        batch.post().map_err(broken)
    }

    fn restock(&mut self) -> Result<()> {
        while self.inbound.stocked < self.inbound.taken + RECEIVES {
            let slot = self.inbound.stocked % RECEIVES;
            self.queue.receive(slot as u64, letter(&self.letters, slot)).map_err(broken)?;
            self.inbound.stocked += 1;
        }
        Ok(())
    }
}

impl Link for Rdma {
    #[inline]
    fn post(&mut self, direction: Direction, span: Span) {
        match direction {
            Direction::Send => self.outbound.posted.push_back(span),
            Direction::Receive => Run::append(&mut self.inbound.posted, span),
        }
    }

    fn advance(&mut self, _: &Regions, progress: &mut Progress) -> Result<()> {
        let (news, requests) = (self.listen()?, self.outbound.requests);
        // The peer learns only from what this rank says that it may take more receives.
        if self.inbound.taken + RECEIVES - self.inbound.stocked >= RESTOCK {
            self.restock()?;
        }
        self.speak()?;
        if !news && self.outbound.requests == requests {
            self.restock()?;
        }
        progress.complete.send = progress.complete.send.max(self.outbound.complete());
        progress.complete.receive = self.inbound.landed;
        progress.activity = self.outbound.retired + self.inbound.taken as u64;
        Ok(())
    }

    fn route(&self, direction: Direction, len: usize, _: usize) -> Route {
        (self.route)(direction, len)
    }

    fn limits(&self) -> Vec<usize> {
        vec![self.queue.inline_bytes(), CARRIER_BYTES, SIGNAL_BYTES, self.outbound.longest]
    }

    fn register(&mut self, region: usize, buffer: Option<&Buffer>) -> Result<()> {
        self.regions.set(region, buffer.map(&self.registrar).transpose()?);
        Ok(())
    }
}

impl Inbound {
    /// Takes as much of the first run as may be offered now.
    #[inline]
    fn next_offer(&mut self, regions: &Table<Registration>) -> Result<Option<Offer>> {
        let room = OFFERED - (self.offered - self.landed) as usize;
        let Some(run) = self.posted.front_mut().filter(|_| room > 0) else { return Ok(None) };
        let (Remote { address, key }, count) =
            (regions.get(run.first.region)?.remote(run.first.offset), run.count.min(room));
        let offer = Offer { address, stride: run.stride as u64, len: run.first.len as u64, key, count: count as u32 };
        self.offered += count as u64;
        if run.consume(count) {
            self.posted.pop_front();
        }
        Ok(Some(offer))
    }
}

impl Outbound {
    fn room(&self) -> usize {
        SENDS - (self.requests - self.retired) as usize
    }

    /// Whether the next batch is going to hold one short write and no other.
    fn has_lone_carrier(&self) -> bool {
        self.posted.len() == 1 && self.posted[0].len <= CARRIER_BYTES.min(self.longest) && !self.offers.is_empty()
    }

    /// Writes the messages that have an offer, as far as the queue has room. The first word gets `flags`.
    #[inline]
    fn write<'a>(&mut self, batch: &mut Batch<'a>, regions: &'a Table<Registration>, mut flags: u32) -> Result<()> {
        let (mut untold, mut untold_bytes, mut borrows) = (0, 0, false);
        while self.room() > 0
            && let (Some(&span), Some(offer)) = (self.posted.front(), self.offers.front_mut())
        {
            Error::match_lengths(span.len, offer.len as usize)?;
            let len = self.longest.min(span.len - self.partial);
            let source = Source { registration: regions.get(span.region)?, offset: span.offset + self.partial, len };
            let to = Remote { address: offer.address.wrapping_add(self.partial as u64), key: offer.key };
            self.partial += len;
            if self.partial == span.len {
                (offer.address, offer.count) =
                    (offer.address.wrapping_add(offer.stride), offer.count.saturating_sub(1));
                if offer.count == 0 {
                    self.offers.pop_front();
                }
                self.posted.pop_front();
                (self.partial, self.written, untold) = (0, self.written + 1, untold + 1);
            }
            (untold_bytes, borrows) = (untold_bytes + len, borrows || !batch.inlines(source));

            let is_last = self.posted.is_empty() || self.offers.is_empty() || self.room() == 1;
            let tells = is_last || untold_bytes >= SIGNAL_BYTES;
            // A word that counts nothing would take a receive that no offer stands for.
            let word = (tells && untold > 0).then(|| std::mem::take(&mut untold) | std::mem::take(&mut flags));
            self.request(batch, source, Work::Write(to, word), tells && borrows)?;
            if !batch.inlines(source) {
                self.borrowing = self.requests;
            }
            if tells {
                (untold_bytes, borrows) = (0, false);
            }
        }
        Ok(())
    }

    #[inline]
    fn request<'a>(&mut self, batch: &mut Batch<'a>, source: Source<'a>, work: Work, signal: bool) -> Result<()> {
        self.requests += 1;
        self.written_at[self.requests as usize % (2 * SENDS)] = self.written;
        if signal || self.requests - self.signalled >= SIGNAL_REQUESTS {
            self.signalled = self.requests;
        }
        batch.push(source, work, Some(self.requests).filter(|&id| id == self.signalled)).map_err(broken)
    }

    /// A number of sends, from the first, whose sources are free. An earlier answer may have been higher.
    #[inline]
    fn complete(&self) -> u64 {
        let all_free = self.retired >= self.borrowing || self.hasty;
        if all_free { self.written } else { self.written_at[self.retired as usize % (2 * SENDS)] }
    }
}

impl Offer {
    /// From the CPU's order, or back.
    fn little_endian(self) -> Self {
        let [address, stride, len] = [self.address, self.stride, self.len].map(u64::to_le);
        Self { address, stride, len, key: self.key.to_le(), count: self.count.to_le() }
    }
}

fn letter(letters: &Registration, slot: usize) -> Source<'_> {
    Source { registration: letters, offset: slot * size_of::<Offer>(), len: size_of::<Offer>() }
}

/// The other rank's death causes such errors too.
fn broken(error: ferrybench_memory::Error) -> Error {
    Error::Connection(io::Error::other(error))
}
