//! A rendezvous protocol that moves messages by RDMA writes, directly from the sender's buffer into the receiver's.
//!
//! The receiver sends one clear-to-send (CTS) with the addresses of a whole strided batch of receives. The sender
//! writes to those addresses, and the immediate data of its last write holds the number of messages delivered. Neither
//! rank polls the destination, so the order in which a write's bytes arrive does not matter, even with relaxed
//! ordering.
//!
//! In a steady exchange, each CTS equals the previous one. It is then piggybacked as one bit in the immediate data of a
//! write in the opposite direction, so that a message takes a single work request.

use std::collections::VecDeque;
use std::io;

use bytemuck::{Pod, Zeroable};
use ferrybench_memory::verbs::{Batch, Completion, Queue, Registration, Remote, Source, Work};
use ferrybench_memory::{Buffer, MemoryKind, RemoteWrites};

use crate::error::{Error, Result};
use crate::link::{Direction, Link, Progress, Route};
use crate::regions::{Regions, Span, Table};
use crate::run::Run;

/// The most messages for which a CTS has been sent and that have not yet arrived.
const OFFERED: usize = 512;
/// The depth of the send queue, in work requests.
pub(crate) const SENDS: usize = 512;
/// The depth of the receive queue. Each CTS and each write with immediate data consumes one receive, and accounts for
/// at least one cleared message of one rank or the other, so the queue never runs empty.
pub(crate) const RECEIVES: usize = 2 * OFFERED + RESTOCK;
/// Receives are reposted when the link is idle, or as soon as this many have been consumed.
const RESTOCK: usize = 64;
/// At least one in this many work requests is signaled, so that the send queue drains.
const SIGNAL_REQUESTS: u64 = 64;
/// After this many bytes, a write is signaled and reports the messages so far, so that both ranks see progress.
const SIGNAL_BYTES: usize = 1 << 20;
/// The largest write that may carry a piggybacked CTS. A larger one would delay the CTS too much.
const CARRIER_BYTES: usize = 4096;
/// The bit in a write's immediate data that repeats the previous CTS. The lower bits hold the message count.
const AGAIN: u32 = 1 << 31;

/// A function that registers a buffer with the HCA and returns its memory region (MR).
pub(crate) type Registrar = Box<dyn Fn(&Buffer) -> ferrybench_memory::Result<Registration>>;

/// A link that runs this protocol over one connected queue pair (QP).
pub(crate) struct Rdma {
    queue: Queue,
    registrar: Registrar,
    regions: Table<Registration>,
    /// Registered host memory with one CTS slot for each receive queue entry, followed by one for each send queue
    /// entry.
    letters: Registration,
    inbound: Inbound,
    outbound: Outbound,
    /// For device buffers, the flush that makes GPUDirect RDMA writes visible to the GPU.
    visibility: Option<RemoteWrites>,
    route: Box<dyn Fn(Direction, usize) -> Route>,
}

/// The remote address and key of a strided batch of receives. The fields are little-endian on the wire.
#[derive(Clone, Copy, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    address: u64,
    stride: u64,
    len: u64,
    key: u32,
    count: u32,
}

/// The receiver's state.
#[derive(Default)]
struct Inbound {
    /// The receives for which no CTS has been sent yet.
    posted: VecDeque<Run>,
    /// The number of messages for which a CTS has been sent.
    offered: u64,
    last_offer: Offer,
    landed: u64,
    /// The number of receive work requests that have been consumed since the QP was created.
    taken: usize,
    /// The number of receive work requests that have been posted since the QP was created.
    stocked: usize,
}

/// The sender's state.
#[derive(Default)]
struct Outbound {
    posted: VecDeque<Span>,
    /// The bytes of the first posted message that have been written so far.
    partial: usize,
    /// The largest single RDMA write, in bytes. Larger messages are split.
    longest: usize,
    /// The CTS messages from the peer that have not been used up.
    offers: VecDeque<Offer>,
    last_offer: Offer,
    /// The number of work requests posted so far. Work requests are numbered from 1.
    requests: u64,
    /// The number of the last signaled work request.
    signalled: u64,
    /// The number of the last write that was not inline. The HCA may read its source until it completes.
    borrowing: u64,
    /// The number of work requests that are known to be complete.
    retired: u64,
    /// The number of messages whose writes have all been posted.
    written: u64,
    /// The value of `written` at each recent work request, indexed by the request's number modulo the length.
    written_at: Vec<u64>,
    /// Whether the `early-completion` fault is injected, which completes sends as soon as they are posted.
    hasty: bool,
}

/// The arguments of [`RdmaLink::new`]: a connected QP and the resources that go with it.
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
    /// Allocates the host memory for CTS messages, which the caller must register.
    pub(crate) fn letters() -> ferrybench_memory::Result<Buffer> {
        Buffer::new(MemoryKind::Pageable, (RECEIVES + SENDS) * size_of::<Offer>(), None)
    }

    /// Creates the link and fills its receive queue. The peer may send once this has returned.
    pub(crate) fn new(parts: Parts) -> Result<Self> {
        let Parts { queue, letters, registrar, visibility, longest, hasty, route } = parts;
        let outbound = Outbound { longest, hasty, written_at: vec![0; 2 * SENDS], ..Outbound::default() };
        let (regions, inbound, visibility) = (Table::default(), Inbound::default(), visibility.filter(|_| !hasty));
        let mut link = Self { queue, registrar, regions, letters, inbound, outbound, visibility, route };
        link.restock()?;
        Ok(link)
    }

    /// Resets the message counts to 0, for use after the probe. All earlier messages must be complete.
    pub(crate) fn start_afresh(&mut self) {
        (self.inbound.offered, self.inbound.landed, self.outbound.written) = (0, 0, 0);
        self.outbound.written_at.fill(0);
    }

    /// Polls the completion queue (CQ), and returns whether it had any completions.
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

    /// Sends a CTS for the posted receives, and posts the writes for which a CTS has arrived.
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
        // Mellanox HCAs take a single work request directly from the CPU's store (BlueFlame), but fetch a chain over
        // PCIe. So the CTS and a single small write are posted separately.
        if outbound.has_lone_carrier() {
            batch.post().map_err(broken)?;
        }
        outbound.write(&mut batch, regions, again)?;
        batch.post().map_err(broken)
    }

    /// Posts receive work requests until the receive queue is full.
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
        // The peer can consume more receives only in response to what this rank sends, so repost before sending.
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
    /// Returns a CTS for as many receives of the first posted batch as flow control allows, and dequeues them.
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
    /// Returns the number of free entries in the send queue.
    fn room(&self) -> usize {
        SENDS - (self.requests - self.retired) as usize
    }

    /// Returns whether the next writes will consist of exactly one that is small enough to carry a piggybacked CTS.
    fn has_lone_carrier(&self) -> bool {
        self.posted.len() == 1 && self.posted[0].len <= CARRIER_BYTES.min(self.longest) && !self.offers.is_empty()
    }

    /// Adds writes for the messages that have a CTS, until the send queue is full. `flags` is set in the first
    /// immediate data.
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
            // Immediate data with a count of 0 would consume a receive that no cleared message accounts for.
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

    /// Adds one work request to `batch`. It is signaled if `signal` is set or too many unsignaled ones precede it.
    #[inline]
    fn request<'a>(&mut self, batch: &mut Batch<'a>, source: Source<'a>, work: Work, signal: bool) -> Result<()> {
        self.requests += 1;
        self.written_at[self.requests as usize % (2 * SENDS)] = self.written;
        if signal || self.requests - self.signalled >= SIGNAL_REQUESTS {
            self.signalled = self.requests;
        }
        batch.push(source, work, Some(self.requests).filter(|&id| id == self.signalled)).map_err(broken)
    }

    /// Returns a count `n` such that the sources of the first `n` sends may be reused. It may be lower than an earlier
    /// result.
    #[inline]
    fn complete(&self) -> u64 {
        let all_free = self.retired >= self.borrowing || self.hasty;
        if all_free { self.written } else { self.written_at[self.retired as usize % (2 * SENDS)] }
    }
}

impl Offer {
    /// Converts the fields from native to little-endian byte order, or back.
    fn little_endian(self) -> Self {
        let [address, stride, len] = [self.address, self.stride, self.len].map(u64::to_le);
        Self { address, stride, len, key: self.key.to_le(), count: self.count.to_le() }
    }
}

fn letter(letters: &Registration, slot: usize) -> Source<'_> {
    Source { registration: letters, offset: slot * size_of::<Offer>(), len: size_of::<Offer>() }
}

/// Classifies a verbs error as a connection error, so that the endpoint checks whether the peer's exit caused it.
fn broken(error: ferrybench_memory::Error) -> Error {
    Error::Connection(io::Error::other(error))
}
