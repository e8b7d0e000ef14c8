//! Measures one message size: the timed loop, the validation around it, and the untimed validation pass after it.
//!
//! Validation is never inside the timed region. It adds no synchronization that could hide an early completion, which
//! is a message that is reported complete while its data is still being copied.

use std::{fmt, ptr};

use ferrybench_bootstrap::Group;
use ferrybench_record::{Mismatch, Samples};
use ferrybench_transport::{Direction, Messages, Span};
use itertools::{Itertools, izip};

use super::buffer_pair::BufferPair;
use super::iteration_barrier::IterationBarrier;
use super::layout::Flow;
use super::pt2pt_loop::Pt2ptLoop;
use super::touch::Touch;
use super::validator::{Expected, Validator};
use super::{iteration_barrier, layout, touch};
use crate::error::Result;
use crate::plan::{IterationCounts, Plan};
use crate::timer::Timer;

/// The number of times that the validation pass runs in each direction.
const PASSES: usize = 2;

/// One rank's state for measuring, apart from its buffers.
pub(crate) struct TimedLoop<'a> {
    /// The ranks that synchronize with each other: this pair, or all pairs.
    pub(crate) world: &'a Group,
    pub(crate) pair: &'a Group,
    pub(crate) barrier: Option<IterationBarrier<'a>>,
    pub(crate) pt2pt: Pt2ptLoop<'a>,
    pub(crate) validator: Validator,
    /// The rank that issues all copies, if both ranks use the same GPU.
    pub(crate) shared_gpu_initiator: Option<usize>,
    /// Whether both ranks touch their messages on one GPU without MPS, so that their kernels are time-sliced.
    pub(crate) is_time_sliced: bool,
    pub(crate) stage: Stage,
    /// The first mismatch that any rank had found at the last synchronization.
    pub(crate) mismatch: Option<Mismatch>,
}

/// The stage that a measurement is in, for error and mismatch reports. Iterations are numbered from 1.
#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Preparation,
    WarmUp(u64),
    Timed(u64),
    ValidationPass,
}

/// The messages of an exchange in both directions, with this rank's spans computed in advance.
struct Traffic<'a> {
    buffers: &'a BufferPair,
    /// The flows of both directions, indexed by sending rank.
    flows: [Flow; 2],
    sources: Vec<Span>,
    destinations: Vec<Span>,
}

impl TimedLoop<'_> {
    /// Runs the warm-up and timed iterations with their validation. Returns the iteration times, which are empty except
    /// on the initiator. Collective.
    pub(crate) fn run(
        &mut self,
        plan: &Plan,
        size: usize,
        IterationCounts { warmup, timed: iterations }: IterationCounts,
        main_buffers: &BufferPair,
        validation_warmup_buffers: Option<&BufferPair>,
    ) -> Result<Samples> {
        (self.stage, self.mismatch) = (Stage::Preparation, None);
        let timed = self.traffic(main_buffers, layout::timed(plan, size));
        let validation_warmup = validation_warmup_buffers.zip(layout::validation_warmup(plan, size));
        let validation_warmup = validation_warmup.map(|(buffers, flows)| self.traffic(buffers, flows));

        let incoming = timed.flows[self.pt2pt.peer];
        self.pt2pt.configure(plan, incoming.slots.len, incoming.batch)?;
        let touch = Touch::new(plan, self.pt2pt.rank, main_buffers, size, self.is_time_sliced);
        let launch_overhead = touch::launch_overhead(self.pair, plan, touch.as_ref(), iterations)?;

        // The buffers are prepared before a group of iterations and checked after it. With validation, a group is one
        // iteration, and otherwise it is the whole loop.
        let total = warmup + iterations;
        let iterations_per_check = if plan.validation { 1 } else { total };
        // On a shared GPU, each switch between the two processes would cost more than an iteration. The rank that
        // issues the copies then prepares and checks the buffers of both ranks, and its peer checks only the last
        // iteration.
        let sole_validator =
            self.shared_gpu_initiator.filter(|_| plan.validation && touch.is_none() && self.barrier.is_none());
        let prepare = |timed_loop: &mut Self| {
            let flows = validation_warmup.iter().chain([&timed]).flat_map(|traffic| {
                traffic.flows.into_iter().enumerate().map(|(sender, flow)| (traffic.buffers, sender, flow))
            });
            timed_loop.prepare(flows, iterations_per_check, sole_validator)
        };

        let (mut timer, mut samples) =
            (self.pt2pt.is_initiator.then(|| Timer::new(&plan.settings)), Samples::default());
        // Without validation, only the final content of each slot (one message's place in the buffer) is checked. The
        // warm-up must therefore send wrong bytes, or that check would pass even if no timed message arrived.
        let warmup_sources = main_buffers.source.warmup_spans(timed.flows[self.pt2pt.rank]);
        let [warmup_sources, timed_sources, destinations] =
            [&warmup_sources, &timed.sources, &timed.destinations].map(Messages::from);
        let mut expected = self.run_untimed(prepare)?;
        iteration_barrier::mpi_barrier_before_size(self.world, &plan.settings)?;
        for done in 1..=total {
            let is_timed = done > warmup;
            self.stage = if is_timed { Stage::Timed(done - warmup) } else { Stage::WarmUp(done) };
            if let Some(validation_warmup) = &validation_warmup {
                self.run_validation_warmup(validation_warmup, destinations)?;
            }
            let sources = if is_timed || plan.validation { timed_sources } else { warmup_sources };
            let next = (!plan.validation && done < total).then_some(destinations);
            let mut barrier = || self.barrier.as_mut().map_or(Ok(()), IterationBarrier::wait);
            let mut time =
                if touch.is_none() { self.pt2pt.timed_exchange(sources, destinations, &mut barrier)? } else { None };
            if time.is_none() {
                barrier()?;
                let start = timer.as_mut().filter(|_| is_timed).map(|timer| (timer.start(), timer));
                self.pt2pt.exchange(sources, destinations, next, touch.as_ref())?;
                time = start.map(|(start, timer)| timer.stop(start));
            }
            if let Some(time) = time.filter(|_| is_timed && self.pt2pt.is_initiator) {
                samples.add(time.saturating_sub(launch_overhead));
            }
            if plan.validation || done == total {
                let sole_validator = sole_validator.filter(|_| done < total);
                let validate = |timed_loop: &mut Self| {
                    let reads = sole_validator.is_none_or(|rank| rank == timed_loop.pt2pt.rank);
                    timed_loop.check(&expected, main_buffers, reads)?;
                    if done < total { prepare(timed_loop) } else { Ok(Vec::new()) }
                };
                expected = if sole_validator.is_some() {
                    // An injected corruption is made by the receiver after the copy, so the check must wait for it.
                    if plan.settings.fault.is_some_and(|fault| fault.kind.corrupts_data()) {
                        self.pair.barrier()?;
                    }
                    validate(self).and_then(|expected| self.synchronize().map(|()| expected))?
                } else {
                    self.run_untimed(validate)?
                };
                // Even a row that fails validation needs one timed iteration for its result.
                if is_timed && self.mismatch.is_some() {
                    break;
                }
            }
        }
        Ok(samples)
    }

    /// Runs the untimed validation pass in both directions, unless a mismatch has already been found. Collective.
    pub(crate) fn run_validation_passes(&mut self, buffers: &BufferPair, flow: Flow) -> Result<()> {
        self.stage = Stage::ValidationPass;
        let turns = if self.mismatch.is_none() { 2 * PASSES } else { 0 };
        (0..turns).try_for_each(|turn| self.validation_pass(buffers, flow, turn % 2))
    }

    /// Runs the untimed exchanges that come between a check and the next timed iteration.
    fn run_validation_warmup(&mut self, traffic: &Traffic, timed_destinations: Messages) -> Result<()> {
        let sources = traffic.sources.chunks(traffic.flows[self.pt2pt.rank].batch).map(Messages::from);
        let destinations = traffic.destinations.chunks(traffic.flows[self.pt2pt.peer].batch).map(Messages::from);
        let following = destinations.clone().skip(1).chain([timed_destinations]);
        Ok(izip!(sources, destinations, following).try_for_each(|(sources, destinations, next)| {
            self.pt2pt.exchange(sources, destinations, Some(next), None)
        })?)
    }

    /// Transfers distinct messages from `sender`. As soon as they are complete, their destination is checked and their
    /// source is overwritten, so that an early completion shows as wrong data.
    fn validation_pass(&mut self, buffers: &BufferPair, flow: Flow, sender: usize) -> Result<()> {
        let expected = self.run_untimed(|timed_loop| timed_loop.prepare([(buffers, sender, flow)], 1, None))?;
        let (_, messages) = expected[0];
        // A copy within one GPU can finish before a check kernel has launched, which would hide an early completion. So
        // that kernel is launched in advance, by the rank that issues the copies, because only that rank may keep a
        // kernel running on the shared GPU.
        if self.shared_gpu_initiator == Some(self.pt2pt.rank)
            && let Some(destination) = buffers.destination_of(1 - sender)
        {
            self.validator.prelaunch_check(messages, destination)?;
        }
        let sends = sender == self.pt2pt.rank;
        let (end, direction) =
            if sends { (&buffers.source, Direction::Send) } else { (&buffers.destination, Direction::Receive) };
        let spans = end.spans(flow);
        spans.chunks(flow.batch).try_for_each(|batch| self.pt2pt.transfer_first(direction, batch.into()))?;
        self.run_untimed(|timed_loop| {
            timed_loop.check(&expected, buffers, true)?;
            if sends {
                timed_loop.validator.write([messages.overwritten(&buffers.source.buffer)])?;
            }
            Ok(())
        })
    }

    /// Runs untimed `work` on both ranks, then stops the persistent kernels and synchronizes the ranks. Collective.
    ///
    /// On a shared GPU, the rank that issues the copies goes first and without delay. The GPU is time-sliced between
    /// the two processes, so the other rank's check would start 140 µs later. By then, a copy that was reported
    /// complete too early has finished.
    fn run_untimed<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.shared_gpu_initiator == Some(self.pt2pt.peer) {
            self.pair.barrier()?;
        }
        let result = work(self)?;
        self.pt2pt.endpoint.pause()?;
        if self.shared_gpu_initiator == Some(self.pt2pt.rank) {
            self.pair.barrier()?;
        }
        self.synchronize().map(|()| result)
    }

    /// Synchronizes the ranks, and tells all of them of the first mismatch. Collective.
    fn synchronize(&mut self) -> Result<()> {
        self.mismatch = self.world.start_barrier(self.validator.first_mismatch())?;
        Ok(())
    }

    /// Fills the sources and poisons the destinations of flows that will run `times` times. Each flow comes with its
    /// buffers and its sender. A rank writes its own buffers, unless `sole_validator` names a rank that writes all.
    fn prepare<'b>(
        &mut self,
        flows: impl IntoIterator<Item = (&'b BufferPair, usize, Flow)>,
        times: u64,
        sole_validator: Option<usize>,
    ) -> Result<Vec<(&'b BufferPair, Expected)>> {
        let expected =
            flows.into_iter().map(|(buffers, sender, flow)| (buffers, self.validator.expect(sender, flow, times)));
        let (expected, rank) = (expected.collect_vec(), self.pt2pt.rank);
        let is_ours = |owner: &usize| sole_validator.unwrap_or(*owner) == rank;
        let fills = expected.iter().flat_map(|&(buffers, messages)| {
            let source = Some(messages.sender).filter(is_ours).and_then(|owner| buffers.source_of(owner));
            let destination = Some(1 - messages.sender).filter(is_ours).and_then(|owner| buffers.destination_of(owner));
            [source.map(|buffer| messages.source(buffer)), destination.map(|buffer| messages.poisoned(buffer))]
        });
        self.validator.write(fills.flatten())?;
        Ok(expected)
    }

    /// Counts the messages that this rank has received. If `reads` is true, it checks all messages whose destination it
    /// owns or maps, starting with the newest, which are the most likely to be still in flight.
    fn check(&mut self, expected: &[(&BufferPair, Expected)], main_buffers: &BufferPair, reads: bool) -> Result<()> {
        let visible = expected.iter().rev().filter(|_| reads).filter_map(|&(buffers, messages)| {
            Some(((messages, buffers.destination_of(1 - messages.sender)?), ptr::eq(buffers, main_buffers)))
        });
        let ((checks, is_main), stage): ((Vec<_>, Vec<_>), _) = (visible.unzip(), self.stage);
        self.validator
            .check(&checks, |index| format!("{}{stage}", if is_main[index] { "" } else { "a rehearsal for " }))?;
        let received = expected.iter().filter(|(_, messages)| messages.sender == self.pt2pt.peer);
        received.for_each(|&(_, messages)| self.validator.count(messages));
        Ok(())
    }

    fn traffic<'a>(&self, buffers: &'a BufferPair, flows: [Flow; 2]) -> Traffic<'a> {
        let (sources, destinations) =
            (buffers.source.spans(flows[self.pt2pt.rank]), buffers.destination.spans(flows[self.pt2pt.peer]));
        Traffic { buffers, flows, sources, destinations }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Preparation => write!(out, "the preparation of the buffers"),
            Self::WarmUp(iteration) => write!(out, "warm-up iteration {iteration}"),
            Self::Timed(iteration) => write!(out, "timed iteration {iteration}"),
            Self::ValidationPass => write!(out, "the untimed pass"),
        }
    }
}
