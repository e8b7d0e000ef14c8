//! OSU's loop for every collective, and the validation around it.
//!
//! Each iteration is an untimed barrier and one timed call. With `-c`, every call has new data and is checked. Otherwise
//! the calls share their data, and the buffers are checked after the loop. An untimed call with new data then follows,
//! or one for each root if the root rotates, because the warm-up could have left that result. A call with new data is
//! checked as soon as it is complete, before the barrier could hide an early completion.

use std::fmt;
use std::time::Duration;

use ferrybench_bindings::mpi::Datatype;
use ferrybench_record::Verification;
use ferrybench_transport::{Communicator, Operation};
use ferrybench_validate::ContentsChecker;
use itertools::Itertools;

use super::buffers::{Call, CollectiveBuffers, ROLES};
use super::definitions::Shape;
use crate::collective_options::Root;
use crate::error::Result;
use crate::mismatch::from_damage;
use crate::plan::IterationCounts;

/// One rank's state for running calls.
pub(super) struct TimedLoop {
    pub(super) communicator: Box<dyn Communicator>,
    pub(super) buffers: CollectiveBuffers,
    pub(super) datatype: Datatype,
    pub(super) is_blocking: bool,
    pub(super) checks_every_call: bool,
    /// The number of the data that the next call gets.
    pub(super) next_data: u64,
    pub(super) stage: Stage,
    pub(super) verification: Verification,
}

/// The iteration that a loop is in, counting from 1.
#[derive(Clone, Copy, Default)]
pub(super) struct Stage {
    iteration: u64,
    kind: IterationKind,
    /// Whether the loop is the second one of a nonblocking collective, which computes during each call.
    pub(super) overlaps: bool,
}

#[derive(Clone, Copy, Default, strum::Display)]
enum IterationKind {
    #[default]
    #[strum(to_string = "warm-up")]
    WarmUp,
    #[strum(to_string = "timed")]
    Timed,
    /// An iteration with new data after the timed ones.
    #[strum(to_string = "untimed")]
    Extra,
}

impl TimedLoop {
    /// Runs the warm-up and the timed iterations. `run_call` starts a call and completes it, and is told whether the
    /// iteration is timed. Collective.
    #[inline]
    pub(super) fn run(
        &mut self,
        checker: &ContentsChecker,
        shape: Shape,
        IterationCounts { warmup, timed }: IterationCounts,
        mut run_call: impl FnMut(&mut dyn Operation, bool) -> Result<()>,
    ) -> Result<()> {
        let (layout, total) = (self.buffers.layout, warmup + timed);
        let (options, has_data) = (layout.options, layout.definition.has_data());
        let slots = 1 + layout.untimed_calls(shape);
        let (mut calls, mut operations) = (vec![Call { shape, slot: 0, number: 0 }; slots], Vec::new());
        let rotates = options.root == Root::Rotating;
        let extra_calls = match has_data && !self.checks_every_call {
            true if rotates => shape.ranks as u64,
            is_needed => is_needed.into(),
        };
        for index in 0..total + extra_calls {
            let is_timed = (warmup..total).contains(&index);
            let (kind, first) = match index {
                _ if is_timed => (IterationKind::Timed, warmup),
                _ if index < warmup => (IterationKind::WarmUp, 0),
                _ => (IterationKind::Extra, total),
            };
            self.stage = Stage { iteration: 1 + index - first, kind, ..self.stage };
            let root = options.root.in_iteration(index, shape.ranks);
            if operations.is_empty() || root != calls[0].shape.root {
                for (slot, call) in calls.iter_mut().enumerate() {
                    (call.slot, call.shape.root) = (slot, root);
                }
                operations = calls.iter().map(|&call| self.prepare(call)).try_collect()?;
            }
            let is_checked = has_data && (self.checks_every_call || index >= total);
            if is_checked || (has_data && index == 0) {
                if index == total {
                    let first = Call { shape, ..calls[0] };
                    // The calls have left the result of one, unless they changed their own input or their root.
                    let [received, _] = self.buffers.contents(first);
                    let is_repeatable = !rotates && received.before.data == received.after.data;
                    self.check(checker, &[first], is_repeatable, |_| "the timed loop".into())?;
                }
                self.fill(checker, &mut calls)?;
                for operation in &mut operations[1..] {
                    self.communicator.barrier()?;
                    operation.start().and_then(|()| operation.wait())?;
                }
                // The ranks reach this barrier at different times, and leave the next one together.
                self.communicator.barrier()?;
            }
            self.communicator.barrier()?;
            run_call(&mut *operations[0], is_timed)?;
            self.verification.messages_moved += slots as u64;
            if is_checked {
                let stage = self.stage;
                self.check(checker, &calls[..1], true, |_| stage.to_string())?;
                if slots > 1 {
                    // Another rank's call may still need this rank to make progress, and is being timed.
                    self.communicator.barrier()?;
                    self.check(checker, &calls[1..], true, |call| {
                        format!("untimed call {} before {stage}", call.slot)
                    })?;
                }
            }
        }
        Ok(self.communicator.barrier()?)
    }

    pub(super) fn prepare(&self, call: Call) -> Result<Box<dyn Operation>> {
        Ok(self.communicator.prepare(&self.buffers.arguments(call, self.datatype, self.is_blocking))?)
    }

    /// Gives the calls new data, in the order in which they will run, and writes it to their buffers.
    fn fill(&mut self, checker: &ContentsChecker, calls: &mut [Call]) -> Result<()> {
        let (timed, untimed) = calls.split_at_mut(1);
        for call in untimed.iter_mut().chain(timed) {
            (call.number, self.next_data) = (self.next_data, self.next_data + 1);
        }
        Ok(checker.fill(&calls.iter().flat_map(|&call| self.buffers.contents(call)).collect_vec())?)
    }

    /// Checks the buffers of calls, and keeps the first mismatch. Unless `has_result`, the data in the receive
    /// buffers is left out.
    fn check(
        &mut self,
        checker: &ContentsChecker,
        calls: &[Call],
        has_result: bool,
        stage: impl Fn(Call) -> String,
    ) -> Result<()> {
        if !self.verification.passed() {
            return Ok(());
        }
        let mut buffers = calls.iter().flat_map(|&call| self.buffers.contents(call)).collect_vec();
        if has_result {
            self.verification.messages_checked += calls.len() as u64;
            self.verification.bytes_checked += buffers.iter().map(|buffer| buffer.after.len as u64).sum::<u64>();
        } else {
            buffers.iter_mut().filter(|buffer| buffer.is_destination).for_each(|buffer| buffer.after.len = 0);
        }
        let Shape { rank, size, .. } = calls[0].shape;
        if let Some((index, damage)) = checker.check(&buffers)? {
            let (role, stage) = (ROLES[index % ROLES.len()], stage(calls[index / ROLES.len()]));
            self.verification.mismatches.push(from_damage(damage, &buffers[index], role, rank, size, stage));
        }
        Ok(())
    }
}

/// Runs one call to completion, and returns how long that took.
#[inline(always)]
pub(super) fn time_call(operation: &mut dyn Operation) -> Result<Duration> {
    let start = std::time::Instant::now();
    operation.start()?;
    operation.wait()?;
    Ok(start.elapsed())
}

impl fmt::Display for Stage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{} iteration {}{}",
            self.kind,
            self.iteration,
            if self.overlaps { " with computation" } else { "" }
        )
    }
}
