//! Executes one exchange of a stress test trial on both ranks, and checks the data.
//!
//! The executor acts as a correct application that synchronizes as little as the transport's contract allows. It has
//! no knowledge of injected faults, so it has to detect them as it would real ones.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use ferrybench_memory::{self as memory, Buffer, Inspector, Ledger, MemoryKind, Series, Slots, Stream};
use ferrybench_results::record::Mismatch;
use ferrybench_transport::Direction::{Receive, Send};
use ferrybench_transport::{Endpoint, Request};
use serde::{Deserialize, Serialize};

use super::room::Rows;
use super::trial::{Late, Layout, Read, Source, Streams, Trial};
use crate::bay::{Bay, Registered};
use crate::checker;
use crate::error::Result;
use crate::plan::Plan;
use crate::station::Station;

/// The delay before a late send or receive is posted. The operations that were posted first can fill any ring buffer in
/// that time.
const LATENESS: Duration = Duration::from_millis(1);

/// One rank's connection, with the state that it needs to fill, send and check the messages of trials.
pub(super) struct Courier<'a> {
    pub(super) station: Station<'a>,
    pub(super) endpoint: Endpoint<'a>,
    inspector: Inspector,
    ledger: Ledger,
    /// A blocking and a non-blocking CUDA stream, in that order, if this rank has device buffers.
    streams: Option<[Stream; 2]>,
    rank: usize,
    peer: usize,
    /// A callback that is called whenever data has moved.
    on_progress: fn(),
}

/// The result of one exchange. [`TrialExecutor::exchange`] returns the same value on both ranks.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Verdict {
    pub(super) mismatch: Option<Mismatch>,
    /// Whether a kernel that was already running read a destination buffer.
    pub(super) watched: bool,
}

/// Consecutive messages from one sender that lie in one buffer pair.
#[derive(Clone, Copy)]
struct Lot<'b> {
    sender: usize,
    source: &'b Registered,
    /// The destination buffer as this rank can read it: its own buffer, or the peer's if that is mapped here.
    view: Option<&'b Buffer>,
    bay: &'b Bay,
    rows: Rows,
    series: Series,
    /// The index of the batch's first message within the window.
    first: usize,
}

/// The first mismatch that this rank has detected, if any, with the batch that contains it.
type Sighting<'b> = Option<(Lot<'b>, memory::Mismatch)>;

impl<'a> Courier<'a> {
    pub(super) fn new(station: Station<'a>, endpoint: Endpoint<'a>, seed: u64, on_progress: fn()) -> Result<Self> {
        let (gpu, rank) = (station.gpu.as_ref(), station.group.rank());
        let streams = gpu.map(|gpu| Ok::<_, memory::Error>([Stream::blocking(gpu)?, Stream::new(gpu)?])).transpose()?;
        let (inspector, ledger) = (Inspector::new(gpu)?, Ledger::new(seed, Plan::RANKS));
        Ok(Self { station, endpoint, inspector, ledger, streams, rank, peer: 1 - rank, on_progress })
    }

    /// Sends one window of a trial and checks every message. Collective.
    ///
    /// Each entry of `slot_ranges` gives the slots in the matching entry of `buffer_pairs`. If `stage` is given, a
    /// mismatch is also diagnosed, and `stage` says in its report where it occurred.
    pub(super) fn exchange(
        &mut self,
        trial: &Trial,
        bays: &[Bay],
        rows: &[Rows],
        stage: Option<&str>,
    ) -> Result<Verdict> {
        let group = self.station.group;
        let lots = [self.load(trial, 0, bays, rows)?, self.load(trial, 1, bays, rows)?];
        let (outgoing, incoming) = (&lots[self.rank], &lots[self.peer]);
        let pageable = self.pageable_copy(trial, outgoing)?;
        group.barrier()?;

        // On a shared GPU, only the rank that initiates the copies can check soon enough to catch one still in flight.
        let looks_first = self.station.sole_driver != Some(self.peer);
        let in_view: Vec<_> = outgoing.iter().chain(incoming).filter(|lot| lot.view.is_some()).copied().collect();
        let watched = looks_first && self.watch(trial, in_view.last())?;
        if trial.read == Read::RunningKernel {
            group.barrier()?;
        }
        let requests = self.post(trial, outgoing, incoming, pageable.as_ref())?;
        let at_once = trial.read != Read::Later;
        let mut sighting = self.complete(trial, [outgoing, incoming], &requests, at_once && looks_first && !watched)?;
        if watched {
            self.look(&mut sighting, in_view.iter().copied())?;
        }
        if self.station.sole_driver.is_some() {
            if looks_first {
                self.endpoint.pause()?;
            }
            group.barrier()?;
            self.look(&mut sighting, incoming.iter().copied().filter(|_| at_once && !looks_first))?;
        }

        // Check again after all activity has ended, because a later write must not change a completed message.
        self.endpoint.pause()?;
        self.stream(trial).map_or(Ok(()), Stream::synchronise)?;
        group.barrier()?;
        self.look(&mut sighting, incoming.iter().copied())?;
        let mismatch = sighting.map(|(lot, found)| self.describe(lot, &found, stage)).transpose()?;
        let verdicts = group.gather(Verdict { mismatch, watched })?;
        let watched = verdicts.iter().any(|verdict| verdict.watched);
        let mismatch = verdicts.into_iter().find_map(|verdict| verdict.mismatch);
        if mismatch.is_some() {
            // Drain the GPU, so that a copy still in flight does not cause a mismatch in the next trial.
            self.station.gpu.iter().for_each(|gpu| gpu.drain());
            group.barrier()?;
        }
        Ok(Verdict { mismatch, watched })
    }

    /// Assigns sequence numbers to the messages of `sender`, and returns them in batches. The sender fills the sources,
    /// and the receiver poisons the destinations.
    fn load<'b>(&mut self, trial: &Trial, sender: usize, bays: &'b [Bay], rows: &[Rows]) -> Result<Vec<Lot<'b>>> {
        if !trial.is_sent_by(sender) {
            return Ok(Vec::new());
        }
        let window = Slots::new(trial.size, rows.iter().map(|rows| rows.to.count).sum());
        let mut issue = || self.ledger.issue(sender, window, window.count as u64);
        // A source that is written just before its send holds an earlier message until then, as in an application.
        let (earlier, series) = ((trial.source != Source::Ready).then(&mut issue), issue());
        let at_first = earlier.filter(|_| self.station.gpu.is_some()).unwrap_or(series);
        let (mut lots, mut first) = (Vec::new(), 0);
        for (bay, &rows) in bays.iter().zip(rows) {
            let source = if trial.layout == Layout::SharedPage { &bay.destination } else { &bay.source };
            let view = if sender == self.rank {
                self.inspector.fill(&source.buffer, rows.from, at_first.from(first))?;
                bay.peer_destination.as_ref()
            } else {
                self.inspector.poison(&bay.destination.buffer, rows.to, series.from(first))?;
                Some(&bay.destination.buffer)
            };
            lots.push(Lot { sender, source, view, bay, rows, series: series.from(first), first });
            first += rows.to.count;
        }
        Ok(lots)
    }

    /// Returns a pageable host buffer that holds the whole window, if the trial uploads this rank's sources from one.
    fn pageable_copy(&self, trial: &Trial, lots: &[Lot]) -> Result<Option<Buffer>> {
        let Some(last) = lots.last().filter(|_| trial.source == Source::PageableCopy && self.station.gpu.is_some())
        else {
            return Ok(None);
        };
        let slots = Slots::new(trial.size, last.first + last.rows.to.count);
        let buffer = Buffer::new(MemoryKind::Pageable, slots.buffer_size(), None)?;
        self.inspector.fill(&buffer, slots, lots[0].series)?;
        Ok(Some(buffer))
    }

    /// Launches a kernel that waits to read the end of `batch`, if the trial asks for one and the transport guarantees
    /// that running kernels see its writes. Returns whether the kernel was launched.
    fn watch(&self, trial: &Trial, lot: Option<&Lot>) -> Result<bool> {
        let wanted = lot.filter(|_| trial.read == Read::RunningKernel && self.station.gpu.is_some());
        let Some(&Lot { view: Some(view), rows, series, .. }) = wanted else { return Ok(false) };
        let is_promised = self.endpoint.route(self.peer, Receive, trial.size, rows.to.count)?.reaches_running_kernels;
        if is_promised {
            self.inspector.watch(view, rows.to, series)?;
        }
        Ok(is_promised)
    }

    /// Posts the receives and sends in the trial's order. Returns the send requests and then the receive requests.
    fn post(
        &mut self,
        trial: &Trial,
        outgoing: &[Lot],
        incoming: &[Lot],
        pageable: Option<&Buffer>,
    ) -> Result<[Vec<Request>; 2]> {
        let mut requests = [Vec::new(), Vec::new()];
        let halves = if trial.late == Late::Receive { [Send, Receive] } else { [Receive, Send] };
        for direction in halves {
            let start = Instant::now();
            while direction == halves[1] && trial.late != Late::InStep && start.elapsed() < LATENESS {
                self.endpoint.flush()?;
                thread::yield_now();
            }
            for lot in if direction == Send { outgoing } else { incoming } {
                let (end, slots) =
                    if direction == Send { (lot.source, lot.rows.from) } else { (&lot.bay.destination, lot.rows.to) };
                let mut produced = if direction == Send { self.produce(trial, lot, pageable)? } else { None };
                for span in (0..slots.count).map(|slot| end.region.span(slots.message_offset(slot), slots.len)) {
                    requests[direction as usize].push(match produced.take() {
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
    fn produce(&self, trial: &Trial, lot: &Lot, pageable: Option<&Buffer>) -> Result<Option<memory::Event>> {
        let (buffer, slots) = (&lot.source.buffer, lot.rows.from);
        if let Some(pageable) = pageable {
            let from = pageable.at(Slots::new(slots.len, 0).slot_offset(lot.first));
            buffer.upload(slots.slot_offset(0), from, slots.count * slots.stride())?;
        }
        let Some(stream) = self.stream(trial).filter(|_| trial.source == Source::SlowKernel) else { return Ok(None) };
        self.inspector.fill_slowly(buffer, slots, lot.series, stream)?;
        Ok(Some(stream.record()?))
    }

    /// Waits for every request. As soon as a message completes, its destination is checked if `check_immediately` is
    /// set, and its source is overwritten if the trial asks for that.
    fn complete<'b>(
        &mut self,
        trial: &Trial,
        lots: [&[Lot<'b>]; 2],
        requests: &[Vec<Request>; 2],
        reads: bool,
    ) -> Result<Sighting<'b>> {
        let (mut done, mut sighting) = ([0; 2], None);
        loop {
            let [send, receive] = [0, 1].map(|side| requests[side].get(done[side]).copied());
            let Some(either) = send.or(receive) else { return Ok(sighting) };
            self.endpoint.wait_either_with(either, receive.unwrap_or(either), self.on_progress)?;
            let [sent, received] = [0, 1].map(|side| {
                let fresh = done[side]..requests[side].partition_point(|&request| self.endpoint.is_complete(request));
                done[side] = fresh.end;
                lots[side].iter().filter_map(move |lot| lot.within(fresh.clone()))
            });
            self.look(&mut sighting, sent.clone().chain(received).filter(|_| reads))?;
            for lot in sent.rev().filter(|_| trial.overwrite) {
                self.inspector.spoil(&lot.source.buffer, lot.rows.from, lot.series, self.stream(trial))?;
            }
        }
    }

    /// Checks the batches whose destinations this rank can read, last one first, unless a mismatch is already known.
    fn look<'b>(&self, sighting: &mut Sighting<'b>, lots: impl DoubleEndedIterator<Item = Lot<'b>>) -> Result<()> {
        for lot in lots.rev() {
            if let Some(view) = lot.view.filter(|_| sighting.is_none()) {
                *sighting = self.inspector.check(view, lot.rows.to, lot.series)?.map(|found| (lot, found));
            }
        }
        Ok(())
    }

    /// Converts a mismatch to its form in the record, with a diagnosis if `stage` is given.
    fn describe(&self, lot: Lot, found: &memory::Mismatch, stage: Option<&str>) -> Result<Mismatch> {
        let window = lot.series.first_message - lot.first as u64;
        let diagnose = |view| self.inspector.diagnose(view, (lot.rows.to, lot.series), found, window, &self.ledger);
        let diagnosis = stage.and(lot.view).map(diagnose).transpose()?;
        Ok(checker::describe(found, diagnosis, lot.sender, lot.rows.to.len, stage.unwrap_or_default().into()))
    }

    fn stream(&self, trial: &Trial) -> Option<&Stream> {
        Some(&self.streams.as_ref()?[usize::from(trial.streams == Streams::NonBlocking)])
    }
}

impl Lot<'_> {
    /// Returns the part of this batch whose indices in the window lie in `indices`, or `None` if that is empty.
    fn within(self, places: Range<usize>) -> Option<Self> {
        let inside = |place: usize| place.saturating_sub(self.first).min(self.rows.to.count);
        let slots = Some(inside(places.start)..inside(places.end)).filter(|slots| !slots.is_empty())?;
        let rows = Rows { from: self.rows.from.part(slots.clone()), to: self.rows.to.part(slots.clone()) };
        Some(Self { rows, series: self.series.from(slots.start), first: self.first + slots.start, ..self })
    }
}
