//! Executes one exchange of a stress test trial on both ranks, and checks the data.
//!
//! The executor acts as a correct application that synchronizes as little as the transport's contract allows. It has
//! no knowledge of injected faults, so it has to detect them as it would real ones.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use ferrybench_memory as memory;
use ferrybench_memory::{Buffer, MemoryKind, MessageSequence, Slots, Stream};
use ferrybench_record::Mismatch;
use ferrybench_transport::Direction::{Receive, Send};
use ferrybench_transport::{Endpoint, Request};
use ferrybench_validate::{MessageLog, PatternChecker};
use serde::{Deserialize, Serialize};

use super::capacity::SlotRanges;
use super::trial::{BufferLayout, LatePost, ReadTiming, SourceWrite, StreamKind, Trial};
use crate::error::Result;
use crate::pair_context::PairContext;
use crate::plan::Plan;
use crate::workloads::pt2pt::{BufferPair, RegisteredBuffer, validator};

/// The delay before a late send or receive is posted. The operations that were posted first can fill any ring buffer in
/// that time.
const LATE_POST_DELAY: Duration = Duration::from_millis(1);

/// One rank's connection, with the state that it needs to fill, send and check the messages of trials.
pub(super) struct TrialExecutor<'a> {
    pub(super) context: PairContext<'a>,
    pub(super) endpoint: Endpoint<'a>,
    pattern_checker: PatternChecker,
    message_log: MessageLog,
    /// A blocking and a non-blocking CUDA stream, in that order, if this rank has device buffers.
    streams: Option<[Stream; 2]>,
    rank: usize,
    peer: usize,
    /// A callback that is called whenever data has moved.
    on_progress: fn(),
}

/// The result of one exchange. [`TrialExecutor::exchange`] returns the same value on both ranks.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ExchangeResult {
    pub(super) mismatch: Option<Mismatch>,
    /// Whether a kernel that was already running read a destination buffer.
    pub(super) read_by_kernel: bool,
}

/// Consecutive messages from one sender that lie in one buffer pair.
#[derive(Clone, Copy)]
struct MessageBatch<'b> {
    sender: usize,
    source: &'b RegisteredBuffer,
    /// The destination buffer as this rank can read it: its own buffer, or the peer's if that is mapped here.
    destination_view: Option<&'b Buffer>,
    buffer_pair: &'b BufferPair,
    slot_ranges: SlotRanges,
    sequence: MessageSequence,
    /// The index of the batch's first message within the window.
    first_index: usize,
}

/// The first mismatch that this rank has detected, if any, with the batch that contains it.
type FirstMismatch<'b> = Option<(MessageBatch<'b>, ferrybench_validate::Mismatch)>;

impl<'a> TrialExecutor<'a> {
    pub(super) fn new(context: PairContext<'a>, endpoint: Endpoint<'a>, seed: u64, on_progress: fn()) -> Result<Self> {
        let (gpu, rank) = (context.gpu.as_ref(), context.group.rank());
        let streams = gpu.map(|gpu| Ok::<_, memory::Error>([Stream::blocking(gpu)?, Stream::new(gpu)?])).transpose()?;
        let (pattern_checker, message_log) = (PatternChecker::new(gpu)?, MessageLog::new(seed, Plan::RANKS_PER_PAIR));
        Ok(Self { context, endpoint, pattern_checker, message_log, streams, rank, peer: 1 - rank, on_progress })
    }

    /// Sends one window of a trial and checks every message. Collective.
    ///
    /// Each entry of `slot_ranges` gives the slots in the matching entry of `buffer_pairs`. If `stage` is given, a
    /// mismatch is also diagnosed, and `stage` says in its report where it occurred.
    pub(super) fn exchange(
        &mut self,
        trial: &Trial,
        buffer_pairs: &[BufferPair],
        slot_ranges: &[SlotRanges],
        stage: Option<&str>,
    ) -> Result<ExchangeResult> {
        let group = self.context.group;
        let batches = [
            self.prepare_batches(trial, 0, buffer_pairs, slot_ranges)?,
            self.prepare_batches(trial, 1, buffer_pairs, slot_ranges)?,
        ];
        let (outgoing, incoming) = (&batches[self.rank], &batches[self.peer]);
        let pageable = self.pageable_source(trial, outgoing)?;
        group.barrier()?;

        // On a shared GPU, only the rank that initiates the copies can check soon enough to catch one still in flight.
        let checks_first = self.context.shared_gpu_initiator != Some(self.peer);
        let readable: Vec<_> =
            outgoing.iter().chain(incoming).filter(|batch| batch.destination_view.is_some()).copied().collect();
        let read_by_kernel = checks_first && self.launch_reader_kernel(trial, readable.last())?;
        if trial.read == ReadTiming::RunningKernel {
            group.barrier()?;
        }
        let requests = self.post(trial, outgoing, incoming, pageable.as_ref())?;
        let reads_immediately = trial.read != ReadTiming::Later;
        let mut first_mismatch = self.wait_and_check(
            trial,
            [outgoing, incoming],
            &requests,
            reads_immediately && checks_first && !read_by_kernel,
        )?;
        if read_by_kernel {
            self.check_batches(&mut first_mismatch, readable.iter().copied())?;
        }
        if self.context.shared_gpu_initiator.is_some() {
            if checks_first {
                self.endpoint.pause()?;
            }
            group.barrier()?;
            self.check_batches(
                &mut first_mismatch,
                incoming.iter().copied().filter(|_| reads_immediately && !checks_first),
            )?;
        }

        // Check again after all activity has ended, because a later write must not change a completed message.
        self.endpoint.pause()?;
        self.stream(trial).map_or(Ok(()), Stream::synchronize)?;
        group.barrier()?;
        self.check_batches(&mut first_mismatch, incoming.iter().copied())?;
        let mismatch = first_mismatch.map(|(batch, found)| self.describe_mismatch(batch, &found, stage)).transpose()?;
        let results = group.allgather(ExchangeResult { mismatch, read_by_kernel })?;
        let read_by_kernel = results.iter().any(|result| result.read_by_kernel);
        let mismatch = results.into_iter().find_map(|result| result.mismatch);
        if mismatch.is_some() {
            // Drain the GPU, so that a copy still in flight does not cause a mismatch in the next trial.
            self.context.gpu.iter().for_each(|gpu| gpu.synchronize());
            group.barrier()?;
        }
        Ok(ExchangeResult { mismatch, read_by_kernel })
    }

    /// Assigns sequence numbers to the messages of `sender`, and returns them in batches. The sender fills the sources,
    /// and the receiver poisons the destinations.
    fn prepare_batches<'b>(
        &mut self,
        trial: &Trial,
        sender: usize,
        buffer_pairs: &'b [BufferPair],
        slot_ranges: &[SlotRanges],
    ) -> Result<Vec<MessageBatch<'b>>> {
        if !trial.is_sent_by(sender) {
            return Ok(Vec::new());
        }
        let window = Slots::new(trial.size, slot_ranges.iter().map(|slot_ranges| slot_ranges.to.count).sum());
        let mut next_sequence = || self.message_log.next_sequence(sender, window, window.count as u64);
        // A source that is written just before its send holds an earlier message until then, as in an application.
        let (earlier, sequence) = ((trial.source != SourceWrite::Ready).then(&mut next_sequence), next_sequence());
        let initial_contents = earlier.filter(|_| self.context.gpu.is_some()).unwrap_or(sequence);
        let (mut batches, mut first_index) = (Vec::new(), 0);
        for (buffer_pair, &slot_ranges) in buffer_pairs.iter().zip(slot_ranges) {
            let source =
                if trial.layout == BufferLayout::SharedPage { &buffer_pair.destination } else { &buffer_pair.source };
            let destination_view = if sender == self.rank {
                self.pattern_checker.fill(
                    &source.buffer,
                    slot_ranges.from,
                    initial_contents.starting_at(first_index),
                )?;
                buffer_pair.peer_destination.as_ref()
            } else {
                self.pattern_checker.poison(
                    &buffer_pair.destination.buffer,
                    slot_ranges.to,
                    sequence.starting_at(first_index),
                )?;
                Some(&buffer_pair.destination.buffer)
            };
            batches.push(MessageBatch {
                sender,
                source,
                destination_view,
                buffer_pair,
                slot_ranges,
                sequence: sequence.starting_at(first_index),
                first_index,
            });
            first_index += slot_ranges.to.count;
        }
        Ok(batches)
    }

    /// Returns a pageable host buffer that holds the whole window, if the trial uploads this rank's sources from one.
    fn pageable_source(&self, trial: &Trial, batches: &[MessageBatch]) -> Result<Option<Buffer>> {
        let Some(last) =
            batches.last().filter(|_| trial.source == SourceWrite::PageableCopy && self.context.gpu.is_some())
        else {
            return Ok(None);
        };
        let slots = Slots::new(trial.size, last.first_index + last.slot_ranges.to.count);
        let buffer = Buffer::new(MemoryKind::Pageable, slots.buffer_size(), None)?;
        self.pattern_checker.fill(&buffer, slots, batches[0].sequence)?;
        Ok(Some(buffer))
    }

    /// Launches a kernel that waits to read the end of `batch`, if the trial asks for one and the transport guarantees
    /// that running kernels see its writes. Returns whether the kernel was launched.
    fn launch_reader_kernel(&self, trial: &Trial, batch: Option<&MessageBatch>) -> Result<bool> {
        let wanted = batch.filter(|_| trial.read == ReadTiming::RunningKernel && self.context.gpu.is_some());
        let Some(&MessageBatch { destination_view: Some(destination_view), slot_ranges, sequence, .. }) = wanted else {
            return Ok(false);
        };
        let is_supported =
            self.endpoint.route(self.peer, Receive, trial.size, slot_ranges.to.count)?.visible_to_running_kernels;
        if is_supported {
            self.pattern_checker.arm_early_check(destination_view, slot_ranges.to, sequence)?;
        }
        Ok(is_supported)
    }

    /// Posts the receives and sends in the trial's order. Returns the send requests and then the receive requests.
    fn post(
        &mut self,
        trial: &Trial,
        outgoing: &[MessageBatch],
        incoming: &[MessageBatch],
        pageable: Option<&Buffer>,
    ) -> Result<[Vec<Request>; 2]> {
        let mut requests = [Vec::new(), Vec::new()];
        let posting_order = if trial.late == LatePost::Receive { [Send, Receive] } else { [Receive, Send] };
        for direction in posting_order {
            let start = Instant::now();
            while direction == posting_order[1] && trial.late != LatePost::Neither && start.elapsed() < LATE_POST_DELAY
            {
                self.endpoint.progress()?;
                thread::yield_now();
            }
            for batch in if direction == Send { outgoing } else { incoming } {
                let (registered, slots) = if direction == Send {
                    (batch.source, batch.slot_ranges.from)
                } else {
                    (&batch.buffer_pair.destination, batch.slot_ranges.to)
                };
                let mut ready_event = if direction == Send { self.write_source(trial, batch, pageable)? } else { None };
                for span in (0..slots.count).map(|slot| registered.region.span(slots.message_offset(slot), slots.len)) {
                    requests[direction as usize].push(match ready_event.take() {
                        Some(event) => self.endpoint.send_after(self.peer, span, event)?,
                        None => self.endpoint.post(self.peer, direction, &[span])?,
                    });
                }
            }
        }
        Ok(requests)
    }

    /// Writes a source immediately before its sends, if the trial asks for that. Returns the CUDA event that the sends
    /// must wait for, if a kernel does the writing.
    fn write_source(
        &self,
        trial: &Trial,
        batch: &MessageBatch,
        pageable: Option<&Buffer>,
    ) -> Result<Option<memory::Event>> {
        let (buffer, slots) = (&batch.source.buffer, batch.slot_ranges.from);
        if let Some(pageable) = pageable {
            let from = pageable.at(Slots::new(slots.len, 0).slot_offset(batch.first_index));
            buffer.memcpy_htod(slots.slot_offset(0), from, slots.count * slots.stride())?;
        }
        let Some(stream) = self.stream(trial).filter(|_| trial.source == SourceWrite::SlowKernel) else {
            return Ok(None);
        };
        self.pattern_checker.fill_delayed(buffer, slots, batch.sequence, stream)?;
        Ok(Some(stream.record_event()?))
    }

    /// Waits for every request. As soon as a message completes, its destination is checked if `check_immediately` is
    /// set, and its source is overwritten if the trial asks for that.
    fn wait_and_check<'b>(
        &mut self,
        trial: &Trial,
        batches: [&[MessageBatch<'b>]; 2],
        requests: &[Vec<Request>; 2],
        check_immediately: bool,
    ) -> Result<FirstMismatch<'b>> {
        let (mut done, mut first_mismatch) = ([0; 2], None);
        loop {
            let [send, receive] = [0, 1].map(|side| requests[side].get(done[side]).copied());
            let Some(either) = send.or(receive) else { return Ok(first_mismatch) };
            self.endpoint.wait_either(either, receive.unwrap_or(either), self.on_progress)?;
            let [sent, received] = [0, 1].map(|side| {
                let newly_complete =
                    done[side]..requests[side].partition_point(|&request| self.endpoint.is_complete(request));
                done[side] = newly_complete.end;
                batches[side].iter().filter_map(move |batch| batch.slice(newly_complete.clone()))
            });
            self.check_batches(&mut first_mismatch, sent.clone().chain(received).filter(|_| check_immediately))?;
            for batch in sent.rev().filter(|_| trial.overwrite) {
                self.pattern_checker.overwrite_source(
                    &batch.source.buffer,
                    batch.slot_ranges.from,
                    batch.sequence,
                    self.stream(trial),
                )?;
            }
        }
    }

    /// Checks the batches whose destinations this rank can read, last one first, unless a mismatch is already known.
    fn check_batches<'b>(
        &self,
        first_mismatch: &mut FirstMismatch<'b>,
        batches: impl DoubleEndedIterator<Item = MessageBatch<'b>>,
    ) -> Result<()> {
        for batch in batches.rev() {
            if let Some(destination_view) = batch.destination_view.filter(|_| first_mismatch.is_none()) {
                *first_mismatch = self
                    .pattern_checker
                    .check(destination_view, batch.slot_ranges.to, batch.sequence)?
                    .map(|found| (batch, found));
            }
        }
        Ok(())
    }

    /// Converts a mismatch to its form in the record, with a diagnosis if `stage` is given.
    fn describe_mismatch(
        &self,
        batch: MessageBatch,
        found: &ferrybench_validate::Mismatch,
        stage: Option<&str>,
    ) -> Result<Mismatch> {
        let window = batch.sequence.first_message - batch.first_index as u64;
        let diagnose = |destination_view| {
            self.pattern_checker.diagnose(
                destination_view,
                (batch.slot_ranges.to, batch.sequence),
                found,
                window,
                &self.message_log,
            )
        };
        let diagnosis = stage.and(batch.destination_view).map(diagnose).transpose()?;
        Ok(validator::to_record_mismatch(
            found,
            diagnosis,
            batch.sender,
            batch.slot_ranges.to.len,
            stage.unwrap_or_default().into(),
        ))
    }

    fn stream(&self, trial: &Trial) -> Option<&Stream> {
        Some(&self.streams.as_ref()?[usize::from(trial.streams == StreamKind::NonBlocking)])
    }
}

impl MessageBatch<'_> {
    /// Returns the part of this batch whose indices in the window lie in `indices`, or `None` if that is empty.
    fn slice(self, indices: Range<usize>) -> Option<Self> {
        let slot_of = |index: usize| index.saturating_sub(self.first_index).min(self.slot_ranges.to.count);
        let slots = Some(slot_of(indices.start)..slot_of(indices.end)).filter(|slots| !slots.is_empty())?;
        let slot_ranges = SlotRanges {
            from: self.slot_ranges.from.slice(slots.clone()),
            to: self.slot_ranges.to.slice(slots.clone()),
        };
        Some(Self {
            slot_ranges,
            sequence: self.sequence.starting_at(slots.start),
            first_index: self.first_index + slots.start,
            ..self
        })
    }
}
