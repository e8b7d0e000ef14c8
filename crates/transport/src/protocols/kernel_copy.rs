//! The single-copy protocol of the persistent kernel, in which the sender always writes the command.
//!
//! The receiver publishes its posted receives in a shared ring. The sender matches them with its sends and writes to the
//! kernel's doorbell, even if the kernel belongs to the receiver's process. Both ranks then read the completion that the
//! kernel writes. If the receive was posted early enough, no cache line has to move between the two ranks' cores while
//! the message is in flight.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferrybench_memory::{
    Command, CommandQueue, CopyKernel, Doorbell, GpuMapping, GpuOffset, HostCounter, Mailbox, PersistentKernel,
};

use super::direct_copy::{CopyBackend, capped_count};
use super::ring::{self, Reader, Writer};
use crate::error::{Error, Result};
use crate::fault::FaultKind;
use crate::link::{Direction, Exchange, Link, PerDirection, Progress, Route};
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::regions::{RegionTable, Regions, Span};
use crate::strided_batch::StridedBatch;

/// The tag in the ring of a receive that the receiver will take from the mailbox.
const TO_MAILBOX: u16 = 1;
/// The offset, in a direction's shared counters, of the one that the `early-completion` fault advances.
const EARLY_COUNTER_OFFSET: usize = 128;

/// A link that moves each message with one copy by a persistent kernel.
pub(crate) struct KernelCopy {
    sender: Sender,
    receiver: Receiver,
    /// The kernels that this rank launches: none, one, or one for each direction.
    kernels: Vec<PersistentKernel>,
    /// The rank that launches the kernel of each direction.
    initiators: PerDirection<usize>,
    /// Whether the peer sends at the same time as this rank, and is therefore already waiting for its receives.
    is_bidirectional: bool,
    route: Route,
    /// The direction in which messages come from host memory, if one rank has host buffers.
    from_host: Option<Direction>,
}

struct Sender {
    posted: VecDeque<StridedBatch>,
    ring: Reader,
    /// The peer's oldest receives that have been read from the ring and not yet started, with their tag.
    receives: Option<(StridedBatch, u16)>,
    queue: CommandQueue,
    /// The counter that the peer reads if the `early-completion` fault is injected. It advances as soon as copies start.
    early_counter: Option<HostCounter>,
}

struct Receiver {
    /// The receives that have not been published yet.
    posted: VecDeque<StridedBatch>,
    ring: Writer,
    published: u64,
    counter: HostCounter,
    /// The mailbox, if this rank receives into host memory.
    mailbox: Option<Mailbox>,
    /// The number and the destination of the receive that is expected in the mailbox, which holds only one.
    in_mailbox: Option<(u64, Span)>,
}

/// Returns whether each direction needs a kernel of its own. One kernel executes one command at a time, so it cannot
/// use both directions of PCIe at once.
pub(crate) fn is_full_duplex(pair: &PairSetup) -> bool {
    pair.gpu_layout() == GpuLayout::One && pair.settings.traffic == Exchange::BidirWindow
}

impl KernelCopy {
    pub(crate) fn connect(pair: &PairSetup) -> Result<Self> {
        let rings = pair.alloc_shared(ring::BYTES, None)?;
        let counters = pair.alloc_shared(EARLY_COUNTER_OFFSET + 8, pair.gpu)?;
        let initiators = PerDirection::try_from_fn(|direction| Ok(pair.initiator(direction)))?;
        let (on_host, mut kernels) = (pair.gpu_layout() == GpuLayout::One, Vec::new());
        let ours = PerDirection::try_from_fn(|direction| {
            let Some(gpu) = pair.gpu.filter(|_| initiators[direction] != pair.peer) else { return Ok(None) };
            if kernels.is_empty() || is_full_duplex(pair) {
                kernels.push(PersistentKernel::new(gpu, on_host)?);
            }
            Ok(kernels.last_mut().map(|kernel| kernel.add_queue(counters[direction].counter(0))))
        })?;
        let send = share(pair, ours.send.clone(), ours.receive.as_ref())?;
        let receive = share(pair, ours.receive, ours.send.as_ref())?;

        let completes_early = pair.settings.injects(FaultKind::EarlyCompletion);
        let sender = Sender {
            posted: VecDeque::new(),
            ring: Reader::new(rings.send),
            receives: None,
            queue: CommandQueue::new(send, counters.send.counter(0)),
            early_counter: completes_early.then(|| counters.send.counter(EARLY_COUNTER_OFFSET)),
        };
        let receiver = Receiver {
            posted: VecDeque::new(),
            ring: Writer::new(rings.receive),
            published: 0,
            counter: counters.receive.counter(if completes_early { EARLY_COUNTER_OFFSET } else { 0 }),
            mailbox: (pair.gpu.is_none() && !completes_early).then(|| Mailbox::new(receive)),
            in_mailbox: None,
        };
        let route = CopyKernel::TRANSPORT.route(pair, CopyKernel::MECHANISM);
        let route = Route { is_local: pair.gpu_layout() == GpuLayout::Shared, needs_clear_to_send: true, ..route };
        let from_host = on_host.then_some(if pair.gpu.is_none() { Direction::Send } else { Direction::Receive });
        let is_bidirectional = pair.settings.traffic == Exchange::BidirWindow;
        Ok(Self { sender, receiver, kernels, initiators, is_bidirectional, route, from_host })
    }
}

/// Returns the doorbell of one direction: `ours` if this rank launches its kernel, and otherwise the peer's. The peer
/// makes the same call for its opposite direction, for which it is offered `for_peer`. Collective over the pair.
fn share(pair: &PairSetup, ours: Option<Doorbell>, for_peer: Option<&Doorbell>) -> Result<Doorbell> {
    let offered = pair.group.sendrecv(pair.peer, &for_peer.map(Doorbell::export).transpose()?)?;
    let import = || Doorbell::import(&offered.expect("one rank launches the kernel"));
    ours.map_or_else(import, Ok).map_err(|error| Error::from(error).or_peer_abort(pair.group))
}

impl Link for KernelCopy {
    #[inline]
    fn post(&mut self, direction: Direction, span: Span) {
        StridedBatch::append(self.posted(direction), span);
    }

    #[inline]
    fn post_batch(&mut self, direction: Direction, batch: StridedBatch) {
        self.posted(direction).push_back(batch);
    }

    fn progress(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        // The stores of a command wait for all earlier ones, so the ring is written first only if the peer is waiting.
        if self.is_bidirectional {
            self.receiver.publish();
        }
        progress.complete.send = self.sender.progress(regions)?;
        self.receiver.publish();
        self.kernels.iter_mut().try_for_each(PersistentKernel::progress)?;
        self.receiver.update(regions, &mut progress.complete.receive)
    }

    fn route(&self, direction: Direction, len: usize, batch: usize) -> Route {
        let suffix = if self.from_host.is_some() && CommandQueue::is_inline(len, batch) {
            ", with the message in its doorbell"
        } else if self.from_host == Some(direction) && CommandQueue::is_staged(len, batch) {
            ", through a bounce buffer if -b is single"
        } else {
            ""
        };
        let mechanism = format!("{}{suffix}", self.route.mechanism);
        Route { mechanism, initiator: Some(self.initiators[direction]), ..self.route.clone() }
    }

    fn protocol_thresholds(&self) -> Vec<usize> {
        CommandQueue::THRESHOLDS.into()
    }

    fn maps_peer(&self) -> bool {
        !self.kernels.is_empty()
    }

    fn pause(&mut self) -> Result<()> {
        Ok(self.kernels.iter_mut().try_for_each(PersistentKernel::stop)?)
    }
}

impl KernelCopy {
    #[inline]
    fn posted(&mut self, direction: Direction) -> &mut VecDeque<StridedBatch> {
        match direction {
            Direction::Send => &mut self.sender.posted,
            Direction::Receive => &mut self.receiver.posted,
        }
    }
}

impl Sender {
    /// Starts the sends that match a published receive, if the queue is idle. Returns the number of complete sends.
    #[inline]
    fn progress(&mut self, regions: &Regions) -> Result<u64> {
        // Reading the ring before a send has been posted keeps that cache miss out of the timed path.
        if self.receives.is_none() {
            self.receives = self.ring.peek(0).map(|tag| (StridedBatch::decode(self.ring.take()), tag));
        }
        let completed = self.queue.completed();
        if let (Some(sends), Some((receives, tag))) = (self.posted.front_mut(), &mut self.receives)
            && completed == self.queue.started()
        {
            let len = sends.first.len;
            Error::check_lengths(len, receives.first.len)?;
            let count = capped_count(len, sends.count.min(receives.count));
            let (from, source) = (sends.locate(&regions.local)?, for_gpu(sends, &regions.local_for_gpu)?);
            let destination = (*tag != TO_MAILBOX).then(|| for_gpu(receives, &regions.remote_for_gpu)).transpose()?;
            self.queue.submit(&Command { from, source, destination, len, count })?;
            if receives.consume(count) {
                self.receives = None;
            }
            if sends.consume(count) {
                self.posted.pop_front();
            }
        }
        let Some(early_counter) = &self.early_counter else { return Ok(completed) };
        early_counter.store(self.queue.started(), Release);
        Ok(self.queue.started())
    }
}

#[inline]
fn for_gpu(batch: &StridedBatch, table: &RegionTable<GpuMapping>) -> Result<GpuOffset> {
    Ok(table.get(batch.first.region)?.at(batch.first.offset, batch.stride))
}

impl Receiver {
    /// Writes the posted receives to the ring, as far as it has room.
    #[inline]
    fn publish(&mut self) {
        while let Some(batch) = self.posted.front() {
            let is_inline = CommandQueue::is_inline(batch.first.len, batch.count);
            let uses_mailbox = is_inline && self.mailbox.is_some() && self.in_mailbox.is_none();
            if !self.ring.push(if uses_mailbox { TO_MAILBOX } else { 0 }, &[batch.encode()]) {
                return;
            }
            self.published += batch.count as u64;
            if uses_mailbox {
                self.in_mailbox = Some((self.published, batch.first));
            }
            self.posted.pop_front();
        }
    }

    /// Raises `complete` to the number of receives that are complete.
    #[inline]
    fn update(&mut self, regions: &Regions, complete: &mut u64) -> Result<()> {
        // The counter is read first. If it has passed the message in the mailbox, that message is then sure to be found.
        *complete = self.counter.load(Acquire).max(*complete);
        if let (Some((number, span)), Some(mailbox)) = (self.in_mailbox, &mut self.mailbox)
            && let Some(bytes) = mailbox.take()
        {
            regions.local.get(span.region)?.write(span.offset, &bytes[..span.len])?;
            (*complete, self.in_mailbox) = (number.max(*complete), None);
        }
        Ok(())
    }
}
