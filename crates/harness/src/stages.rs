//! Measures one message size: the timed loop, the validation around it, and the untimed validation pass after it.
//!
//! Validation is never inside the timed region. It adds no synchronization that could hide an early completion.

use std::{fmt, ptr};

use ferrybench_ranks::Group;
use ferrybench_results::Samples;
use ferrybench_results::record::Mismatch;
use ferrybench_transport::{Direction, Span};
use itertools::izip;

use crate::bay::Bay;
use crate::checker::{Cargo, Checker};
use crate::error::Result;
use crate::exchange::Player;
use crate::layout::{self, Flow};
use crate::pacer::{self, Pacer};
use crate::plan::Plan;
use crate::timer::Timer;
use crate::touch::{self, Touch};

/// The number of times that the validation pass runs in each direction.
const PASSES: usize = 2;

/// The state of measuring one size, mostly borrowed from a `ConnectedPair`.
pub(crate) struct Stages<'a, 'b> {
    pub(crate) plan: &'a Plan,
    /// The ranks that synchronize with each other: this pair, or all pairs.
    pub(crate) everybody: &'a Group,
    pub(crate) pair: &'a Group,
    pub(crate) pacer: Option<&'a mut Pacer<'b>>,
    pub(crate) size: usize,
    /// The numbers of warm-up iterations and of timed iterations.
    pub(crate) counts: (u64, u64),
    pub(crate) player: &'a mut Player<'b>,
    pub(crate) checker: &'a mut Checker,
    pub(crate) main: &'a Bay,
    pub(crate) rehearsals: Option<&'a Bay>,
    /// The rank that issues all copies, if both ranks use the same GPU.
    pub(crate) sole_driver: Option<usize>,
    /// Whether both ranks touch their messages on one GPU without MPS, so that their kernels are time-sliced.
    pub(crate) takes_turns: bool,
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
    Pass,
}

/// The messages of an exchange in both directions, with this rank's spans computed in advance.
struct Traffic<'a> {
    bay: &'a Bay,
    /// The flows of both directions, indexed by sending rank.
    flows: [Flow; 2],
    sources: Vec<Span>,
    destinations: Vec<Span>,
}

impl<'a> Stages<'a, '_> {
    /// Runs the warm-up and timed iterations with their validation. Returns the iteration times, which are empty except
    /// on the initiator. Collective.
    pub(crate) fn time(&mut self) -> Result<Samples> {
        let (warmup, iterations) = self.counts;
        let timed = self.traffic(self.main, layout::timed(self.plan, self.size));
        let rehearsals = self.rehearsals.zip(layout::rehearsals(self.plan, self.size));
        let rehearsals = rehearsals.map(|(bay, flows)| self.traffic(bay, flows));

        let incoming = timed.flows[self.player.peer];
        self.player.take_up(self.plan, incoming.slots.len, incoming.batch)?;
        let touch = Touch::new(self.plan, self.player.rank, self.main, self.size, self.takes_turns);
        let allowance = touch::allowance(self.pair, self.plan, touch.as_ref(), iterations)?;

        // The buffers are prepared before a group of iterations and checked after it. With validation, a group is one
        // iteration, and otherwise it is the whole loop.
        let total = warmup + iterations;
        let stretch = if self.plan.validation { 1 } else { total };
        let load = |stages: &mut Self| {
            let mut cargo = Vec::new();
            for traffic in rehearsals.iter().chain([&timed]) {
                for (sender, &flow) in traffic.flows.iter().enumerate() {
                    cargo.push((traffic.bay, stages.checker.load(traffic.bay, sender, flow, stretch)?));
                }
            }
            Ok(cargo)
        };

        let (mut timer, mut samples) = (self.player.leads.then(|| Timer::new(&self.plan.settings)), Samples::default());
        // Without validation, only the final content of each slot is checked. The warm-up must therefore send wrong
        // bytes, or that check would pass even if no timed message arrived.
        let decoys = self.main.source.decoys(timed.flows[self.player.rank]);
        let mut cargo = self.take_turns(load)?;
        pacer::start_size(self.everybody, &self.plan.settings)?;
        for done in 1..=total {
            let counts = done > warmup;
            self.stage = if counts { Stage::Timed(done - warmup) } else { Stage::WarmUp(done) };
            if let Some(rehearsals) = &rehearsals {
                self.rehearse(rehearsals, &timed.destinations)?;
            }
            let sources = if counts || self.plan.validation { &timed.sources } else { &decoys };
            let next = (!self.plan.validation && done < total).then_some(&timed.destinations[..]);
            if let Some(pacer) = &mut self.pacer {
                pacer.wait()?;
            }
            let mut time = if touch.is_none() { self.player.volley(sources, &timed.destinations)? } else { None };
            if time.is_none() {
                let start = timer.as_mut().filter(|_| counts).map(|timer| (timer.start(), timer));
                self.player.exchange(sources, &timed.destinations, next, touch.as_ref())?;
                time = start.map(|(start, timer)| timer.stop(start));
            }
            if let Some(time) = time.filter(|_| counts && self.player.leads) {
                samples.add(time.saturating_sub(allowance));
            }
            if self.plan.validation || done == total {
                cargo = self.take_turns(|stages| {
                    // Check the newest messages first, because they are the most likely to be still in flight.
                    cargo.iter().rev().try_for_each(|&(bay, cargo)| stages.check(bay, cargo))?;
                    if done < total { load(stages) } else { Ok(Vec::new()) }
                })?;
                // Even a row that fails validation needs one timed iteration for its result.
                if counts && self.mismatch.is_some() {
                    break;
                }
            }
        }
        Ok(samples)
    }

    /// Runs the untimed validation pass in both directions, unless a mismatch has already been found. Collective.
    pub(crate) fn pass_both_ways(&mut self) -> Result<()> {
        self.stage = Stage::Pass;
        (0..if self.mismatch.is_none() { 2 * PASSES } else { 0 }).try_for_each(|turn| self.pass(turn % 2))
    }

    /// Describes the current size and stage, and any earlier mismatch, for an error message.
    pub(crate) fn whereabouts(&self) -> String {
        let found = self.mismatch.clone().or_else(|| self.checker.mismatch());
        let found = found.map(|mismatch| format!("; before that, {mismatch}")).unwrap_or_default();
        format!("at size {}, in {}{found}", self.size, self.stage)
    }

    /// Runs the untimed exchanges that come between a check and the next timed iteration.
    fn rehearse(&mut self, traffic: &Traffic, timed_destinations: &[Span]) -> Result<()> {
        let sources = traffic.sources.chunks(traffic.flows[self.player.rank].batch);
        let destinations = traffic.destinations.chunks(traffic.flows[self.player.peer].batch);
        let following = destinations.clone().skip(1).chain([timed_destinations]);
        Ok(izip!(sources, destinations, following).try_for_each(|(sources, destinations, next)| {
            self.player.exchange(sources, destinations, Some(next), None)
        })?)
    }

    /// Transfers distinct messages from `sender`. As soon as they are complete, their destination is checked and their
    /// source is overwritten, so that an early completion shows as wrong data.
    fn pass(&mut self, sender: usize) -> Result<()> {
        let (bay, flow) = (self.main, layout::pass(self.plan, self.size));
        let cargo = self.take_turns(|stages| Ok(stages.checker.load(bay, sender, flow, 1)?))?;
        // Only a copy within one GPU is faster than a kernel launch, and only the initiator may keep a kernel running
        // there.
        if self.sole_driver == Some(self.player.rank) {
            self.checker.watch(bay, cargo)?;
        }
        let sends = sender == self.player.rank;
        let (end, direction) =
            if sends { (&bay.source, Direction::Send) } else { (&bay.destination, Direction::Receive) };
        let spans = end.spans(flow);
        spans.chunks(flow.batch).try_for_each(|batch| self.player.prompt(direction, batch))?;
        self.take_turns(|stages| {
            stages.check(bay, cargo)?;
            if sends {
                stages.checker.spoil(bay, cargo)?;
            }
            Ok(())
        })
    }

    fn check(&mut self, bay: &Bay, cargo: Cargo) -> Result<()> {
        let part = if ptr::eq(bay, self.main) { "" } else { "a rehearsal for " };
        Ok(self.checker.check(bay, cargo, self.size, format_args!("{part}{}", self.stage))?)
    }

    /// Runs untimed `work` on both ranks, then stops the persistent kernels and synchronizes the ranks. Collective.
    ///
    /// On a shared GPU, the rank that issues the copies goes first and without delay. The other rank's kernels would
    /// start 140 µs later, long after a copy that was reported too early has finished.
    fn take_turns<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        if self.sole_driver == Some(self.player.peer) {
            self.pair.barrier()?;
        }
        let result = work(self)?;
        self.player.endpoint.pause()?;
        if self.sole_driver == Some(self.player.rank) {
            self.pair.barrier()?;
        }
        self.mismatch = self.everybody.line_up(self.checker.mismatch())?;
        Ok(result)
    }

    fn traffic(&self, bay: &'a Bay, flows: [Flow; 2]) -> Traffic<'a> {
        let (sources, destinations) =
            (bay.source.spans(flows[self.player.rank]), bay.destination.spans(flows[self.player.peer]));
        Traffic { bay, flows, sources, destinations }
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Preparation => write!(out, "the preparation of the buffers"),
            Self::WarmUp(iteration) => write!(out, "warm-up iteration {iteration}"),
            Self::Timed(iteration) => write!(out, "timed iteration {iteration}"),
            Self::Pass => write!(out, "the untimed pass"),
        }
    }
}
