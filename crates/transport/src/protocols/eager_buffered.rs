//! The eager protocol for pageable host memory, which copies messages twice: into a shared bounce buffer on the sender,
//! and out of it on the receiver.
//!
//! The bounce buffer is used in a circle, and holds fragments. A fragment is either a part of one message or several
//! whole messages, and a line of a [`ring`] announces it. The receiver copies one fragment while the sender copies the
//! next. A rank with host buffers copies with its CPU, and one with device buffers copies with the persistent kernel.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferrybench_memory::{Buffer, CommandQueue, CopyBatch, CopyKernel, HostCounter, MemoryKind, StridedOffset};

use super::direct_copy::CopyBackend;
use super::ring::{self, Reader, Writer};
use crate::error::{Error, Result};
use crate::fault::FaultKind;
use crate::link::{Direction, Exchange, Link, PerDirection, Progress, Route};
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::regions::{Regions, Span};
use crate::strided_batch::StridedBatch;

/// The most bytes that are prefetched. The prefetch must be over before the reply arrives.
const MAX_PREFETCH_BYTES: usize = 8 << 10;

/// The sizes of a bounce buffer and its fragments, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct BounceSizes {
    /// The size of each direction's buffer, which must be a power of two and hold at least four fragments.
    pub(crate) buffer: usize,
    /// The largest fragment.
    pub(crate) fragment: usize,
}

/// A link that copies each message into a shared bounce buffer on the sender, and out of it on the receiver.
pub(crate) struct EagerBuffered {
    sizes: BounceSizes,
    states: PerDirection<DirectionState>,
    writer: Writer,
    reader: Reader,
    /// The end of the last fragment that this rank has started to write, and the end of those that the peer had copied
    /// out when this rank last looked.
    written: usize,
    freed: usize,
    /// The value that this rank last wrote to the receive direction's `drained` counter.
    reported: usize,
    /// The messages of the latest announced fragment that this rank has yet to start copying out.
    arrived: Option<Fragment>,
    /// Whether the sender takes ownership of the next fragment's cache lines while it waits for a reply.
    prefetches: bool,
    route: Route,
}

struct DirectionState {
    bounce: Buffer,
    /// The position up to which the receiver has copied the fragments out.
    drained: HostCounter,
    posted: VecDeque<StridedBatch>,
    /// The bytes of the first posted message that earlier fragments have covered.
    covered: usize,
    /// For device buffers, the kernel and its count of completed copies.
    kernel: Option<(CopyKernel, HostCounter)>,
    /// Whether the `early-completion` fault is injected, which treats the kernel's copies as complete when they start.
    skips_wait: bool,
    started: u64,
    /// The fragments that are being copied, each with the value of `started` after it.
    in_flight: VecDeque<(Fragment, u64)>,
}

/// The next `len` bytes of each of `count` messages. There is only one message unless `len` is its whole length.
#[derive(Clone, Copy)]
struct Fragment {
    /// The bytes of the bounce buffer that were used or skipped before this fragment, over all rounds.
    position: usize,
    len: usize,
    count: usize,
    message_len: usize,
    /// Whether the fragment ends its messages.
    is_last: bool,
}

impl Fragment {
    /// Returns the distance between messages in the bounce buffer. Each one starts on a cache line.
    fn stride(&self) -> usize {
        self.len.max(1).next_multiple_of(64)
    }

    fn end(&self) -> usize {
        self.position + self.count * self.stride()
    }

    fn completed_messages(&self) -> u64 {
        if self.is_last { self.count as u64 } else { 0 }
    }
}

impl EagerBuffered {
    pub(crate) fn connect(pair: &PairSetup, sizes: BounceSizes, route: Route) -> Result<Self> {
        let (bounce, drained) = (pair.alloc_shared(sizes.buffer, pair.gpu)?, pair.alloc_shared(8, None)?);
        let rings = pair.alloc_shared(ring::BYTES, None)?;
        let state = |direction, other: Option<&DirectionState>| -> Result<_> {
            let kernel = pair.gpu.map(|_| -> Result<_> {
                let completed = Buffer::new(MemoryKind::Pinned, 8, pair.gpu)?.counter(0);
                let other = other.and_then(|other| other.kernel.as_ref()).map(|(kernel, _)| kernel);
                Ok((<CopyKernel as CopyBackend>::new(pair, completed.clone(), other)?, completed))
            });
            Ok(DirectionState {
                bounce: bounce[direction].clone(),
                drained: drained[direction].counter(0),
                posted: VecDeque::new(),
                covered: 0,
                kernel: kernel.transpose()?,
                skips_wait: pair.settings.injects(FaultKind::EarlyCompletion),
                started: 0,
                in_flight: VecDeque::new(),
            })
        };
        let send = state(Direction::Send, None)?;
        let states = PerDirection { receive: state(Direction::Receive, Some(&send))?, send };
        let (writer, reader) = (Writer::new(rings.send), Reader::new(rings.receive));
        Ok(Self {
            sizes,
            states,
            writer,
            reader,
            written: 0,
            freed: 0,
            reported: 0,
            arrived: None,
            prefetches: pair.gpu_layout() == GpuLayout::None && pair.settings.traffic == Exchange::PingPong,
            route,
        })
    }

    /// Starts copying one fragment in if there is room for it, and announces the fragments that have been copied.
    #[inline]
    fn progress_send(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        let (state, BounceSizes { buffer: capacity, fragment: most }) = (&mut self.states.send, self.sizes);
        if let Some(batch) = state.posted.front() {
            let (message_len, len) = (batch.first.len, most.min(batch.first.len - state.covered));
            let is_last = state.covered + len == message_len;
            let mut fragment = Fragment { position: self.written, len, count: 1, message_len, is_last };
            if len == message_len && batch.count > 1 {
                fragment.count = batch.count.min(most / fragment.stride());
            }
            if fragment.end() > (self.written | (capacity - 1)) + 1 {
                fragment.position = self.written.next_multiple_of(capacity);
            }
            // The receiver keeps writing this counter, so each read is a cache miss.
            if fragment.end() > self.freed + capacity {
                self.freed = state.drained.load(Acquire) as usize;
            }
            if fragment.end() <= self.freed + capacity && state.start(fragment, Direction::Send, regions)? {
                (self.written, progress.activity) = (fragment.end(), progress.activity + 1);
            }
        }
        while let Some(fragment) = state.oldest_copied()? {
            let Fragment { position, len, count, message_len, is_last } = fragment;
            if !self.writer.push(0, &[[position, len, count, message_len, is_last.into(), 0, 0].map(|n| n as u64)]) {
                break;
            }
            state.in_flight.pop_front();
            progress.complete.send += fragment.completed_messages();
            if self.prefetches && state.posted.is_empty() {
                let offset = self.written & (capacity - 1);
                state.bounce.prefetch_for_write(
                    offset,
                    (fragment.end() - position).min(capacity - offset).min(MAX_PREFETCH_BYTES),
                );
            }
        }
        Ok(())
    }

    /// Starts copying out of one fragment if it has arrived, and frees the fragments that have been copied.
    #[inline]
    fn progress_receive(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        let state = &mut self.states.receive;
        if let Some(batch) = state.posted.front() {
            if self.arrived.is_none() && self.reader.peek(0).is_some() {
                let [position, len, count, message_len, is_last, ..] = self.reader.take().map(|n| n as usize);
                self.arrived = Some(Fragment { position, len, count, message_len, is_last: is_last != 0 });
            }
            if let Some(arrived) = self.arrived {
                Error::check_lengths(arrived.message_len, batch.first.len)?;
                let part = Fragment { count: arrived.count.min(batch.count), ..arrived };
                if state.start(part, Direction::Receive, regions)? {
                    let rest = Fragment { position: part.end(), count: arrived.count - part.count, ..arrived };
                    (self.arrived, progress.activity) = ((rest.count > 0).then_some(rest), progress.activity + 1);
                }
            }
        }
        while let Some(fragment) = state.oldest_copied()? {
            state.in_flight.pop_front();
            progress.complete.receive += fragment.completed_messages();
            // With so little unreported, the sender has room for a fragment even after skipping the buffer's end.
            if fragment.end() - self.reported >= self.sizes.buffer / 8 {
                self.reported = fragment.end();
                state.drained.store(self.reported as u64, Release);
            }
        }
        Ok(())
    }
}

impl DirectionState {
    /// Starts copying between a fragment and the first posted messages. Returns false if the kernel is still busy.
    #[inline]
    fn start(&mut self, fragment: Fragment, direction: Direction, regions: &Regions) -> Result<bool> {
        let (batch, Fragment { len, count, .. }) = (&mut self.posted[0], fragment);
        let ours = StridedOffset { offset: batch.first.offset + self.covered, ..batch.locate(&regions.local)? };
        let offset = fragment.position & (self.bounce.size() - 1);
        let bounce = StridedOffset { buffer: &self.bounce, offset, stride: fragment.stride() };
        let (to, from) = if direction == Direction::Send { (bounce, ours) } else { (ours, bounce) };
        let copies = CopyBatch { to, from, len, count };
        match &mut self.kernel {
            None => copies.copy_on_host(),
            Some((kernel, _)) => {
                if !kernel.start(&copies)? {
                    return Ok(false);
                }
            }
        }
        self.started += count as u64;
        self.in_flight.push_back((fragment, self.started));
        self.covered = if fragment.is_last { 0 } else { self.covered + len };
        if fragment.is_last && batch.consume(count) {
            self.posted.pop_front();
        }
        Ok(true)
    }

    /// Returns the oldest fragment in flight if its copy is complete.
    #[inline]
    fn oldest_copied(&mut self) -> Result<Option<Fragment>> {
        let mut copied = self.started;
        if let Some((kernel, completed)) = &mut self.kernel {
            kernel.progress()?;
            copied = if self.skips_wait { copied } else { completed.load(Acquire) };
        }
        Ok(self.in_flight.front().filter(|&&(_, started)| started <= copied).map(|&(fragment, _)| fragment))
    }
}

impl Link for EagerBuffered {
    #[inline]
    fn post(&mut self, direction: Direction, span: Span) {
        StridedBatch::append(&mut self.states[direction].posted, span);
    }

    #[inline]
    fn post_batch(&mut self, direction: Direction, batch: StridedBatch) {
        self.states[direction].posted.push_back(batch);
    }

    fn progress(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        self.progress_send(regions, progress)?;
        self.progress_receive(regions, progress)
    }

    fn route(&self, _: Direction, _: usize, _: usize) -> Route {
        self.route.clone()
    }

    fn protocol_thresholds(&self) -> Vec<usize> {
        let kernel = self.states.send.kernel.iter().flat_map(|_| CommandQueue::THRESHOLDS);
        kernel.chain([self.sizes.fragment, 2 * self.sizes.fragment, self.sizes.buffer]).collect()
    }

    fn pause(&mut self) -> Result<()> {
        let PerDirection { send, receive } = &mut self.states;
        Ok([&mut send.kernel, &mut receive.kernel].into_iter().flatten().try_for_each(|(kernel, _)| kernel.stop())?)
    }
}
