//! One pass over a window: fill the buffers, run OSU's loop, and check what the loop has left.
//!
//! By default, a message size has one pass, with all its iterations. With `-c`, each iteration is a pass of its own.
//!
//! A buffer is checked as soon as MPI says that it is complete, before a later call could hide an early completion. A
//! passive target accesses its own window only under a lock, with `MPI_Win_sync`, which both of MPI's memory models allow.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use ferrybench_bootstrap::Group;
use ferrybench_memory::Buffer;
use ferrybench_record::{BufferRole, Verification};
use ferrybench_transport::{LockType, OperationId, RmaCall, RmaWindow, SyncCall};
use ferrybench_validate::{ContentsChecker, GuardedBuffer};
use itertools::Itertools;

use super::addends::{self, CYCLE};
use super::buffers::{Layout, Payload};
use super::epochs::{Epochs, Iteration};
use super::stopwatch::Stopwatch;
use crate::error::Result;
use crate::mismatch::from_damage;
use crate::one_sided_options::Synchronization;
use crate::plan::IterationCounts;

/// One rank's state for the passes of one message size.
pub(super) struct Passes<'a, W> {
    pub(super) group: &'a Group,
    pub(super) window: &'a W,
    pub(super) epochs: Epochs,
    /// The allocation with this rank's buffers and the operations on them, if it is an origin.
    pub(super) origin: Option<(&'a Buffer, Operations)>,
    pub(super) checker: &'a ContentsChecker,
    /// The longest time for which rank 0 leaves a passive target in one barrier, so that its watchdog sees progress.
    pub(super) heartbeat: Duration,
    pub(super) stage: &'a mut Stage,
    pub(super) verification: Verification,
}

/// The prepared operations of an origin.
#[derive(Clone, Copy)]
pub(super) struct Operations {
    /// Those of the first iterations, which do not make up a whole cycle.
    remainder: OperationId,
    cycle: [OperationId; CYCLE],
    last: OperationId,
}

/// The step that the measurement of one size has reached.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Creation,
    WarmUp,
    TimedLoop,
    /// An iteration with `-c`, counting from 1.
    Iteration {
        number: u64,
        is_timed: bool,
    },
    Release,
}

impl Operations {
    pub(super) fn prepare(window: &mut impl RmaWindow, layout: Layout, local: &Buffer) -> Self {
        let last = window.prepare(&layout.last_arguments(local));
        let mut earlier = |phase| window.prepare(&layout.earlier_arguments(local, phase));
        Self { remainder: earlier(None), cycle: std::array::from_fn(|phase| earlier(Some(phase))), last }
    }

    /// Returns the operations of the iteration with this index, in a pass of `total` iterations.
    #[inline(always)]
    fn of_iteration(&self, index: u64, total: u64) -> OperationId {
        match total - 1 - index {
            0 => self.last,
            _ if index < (total - 1) % CYCLE as u64 => self.remainder,
            to_come => self.cycle[(to_come % CYCLE as u64) as usize],
        }
    }
}

impl<W: RmaWindow> Passes<'_, W> {
    /// Runs a pass with the data of `payload`, and adds the time of its timed iterations to `stopwatch`. Collective.
    pub(super) fn run(&mut self, payload: Payload, counts: IterationCounts, stopwatch: &mut Stopwatch) -> Result<()> {
        let (warmup, total) = (counts.warmup, counts.warmup + counts.timed);
        let loop_lock = self.epochs.loop_lock().filter(|_| payload.rank == 0);
        self.fill(payload, counts)?;
        // The ranks reach the first barrier at different times, and leave the second together.
        self.window.barrier()?;
        self.window.barrier()?;
        loop_lock.map(|lock| self.window.synchronize(SyncCall::Lock(lock))).transpose()?;
        if warmup > 0 {
            *self.stage = Stage::WarmUp;
            self.run_loop(0..warmup, total, &mut Stopwatch::new(false))?;
            self.discard_warm_up(payload)?;
            *self.stage = Stage::TimedLoop;
        }
        self.run_loop(warmup..total, total, stopwatch)?;
        self.check_origin(payload, total)?;
        self.complete_and_check_target(payload, total)
    }

    fn fill(&self, payload: Payload, IterationCounts { warmup, timed }: IterationCounts) -> Result<()> {
        let layout = payload.layout;
        if let Some((local, _)) = self.origin {
            if layout.call == RmaCall::Put && warmup > 0 {
                self.checker.fill(&[payload.poisoned_origin(local)])?;
            } else {
                self.checker.fill(&payload.local_buffers(local).into_iter().map(|(_, buffer)| buffer).collect_vec())?;
            }
            if layout.call.is_sum() && warmup + timed > 1 {
                addends::write(local, layout.addends(), layout.len(), layout.datatype.element())?;
            }
        }
        if self.epochs.is_target(payload.rank) {
            self.lock_own_window()?;
            self.checker.fill(&[payload.window(self.window.memory())])?;
            self.unlock_own_window()?;
        }
        Ok(())
    }

    /// Keeps the check from passing on what the warm-up has left. The warm-up of a put has moved the complement of the
    /// data, and the origin buffer of a get is poisoned again. The target does not touch its window, which therefore
    /// stays in the caches that the warm-up has left it in. Other operations have new data in their last iteration.
    fn discard_warm_up(&self, payload: Payload) -> Result<()> {
        if !matches!(self.epochs.call, RmaCall::Put | RmaCall::Get) {
            return Ok(());
        }
        if let Some((local, _)) = self.origin {
            if self.epochs.synchronization == Synchronization::FlushLocal {
                // Puts are not ordered, so one of the warm-up could otherwise arrive last.
                self.window.synchronize(SyncCall::Flush)?;
            }
            self.checker.fill(&[payload.origin(local)])?;
        }
        if self.epochs.is_origin(1) {
            self.window.barrier()?;
        }
        Ok(())
    }

    /// Runs some of the `total` iterations of a pass, with one timer around them on rank 0.
    fn run_loop(&self, indices: Range<u64>, total: u64, stopwatch: &mut Stopwatch) -> Result<()> {
        let (rank, is_passive) = (self.group.rank(), self.epochs.synchronization.is_passive());
        let (calls, operations) = (self.epochs.iteration(rank), self.origin.map(|(_, operations)| operations));
        let operation = |index| operations.as_ref().map(|operations| operations.of_iteration(index, total));
        if rank != 0 {
            return indices.filter(|_| !is_passive).try_for_each(|index| self.iterate(calls, operation(index)));
        }
        let (count, mut paused, start) = (indices.end - indices.start, Duration::ZERO, Instant::now());
        let mut next_heartbeat = start + self.heartbeat;
        for index in indices {
            // OSU 7.4 also reads the clock twice in each iteration, which is much of a latency in shared memory.
            let before = Instant::now();
            self.iterate(calls, operation(index))?;
            let after = Instant::now();
            stopwatch.add_iteration(before, after);
            if after > next_heartbeat && is_passive && total > 1 {
                self.meet_passive_target(false)?;
                let now = Instant::now();
                (paused, next_heartbeat) = (paused + (now - after), now + self.heartbeat);
            }
        }
        stopwatch.add_loop(count, start.elapsed() - paused);
        Ok(())
    }

    #[inline(always)]
    fn iterate(&self, calls: Iteration, operation: Option<OperationId>) -> Result<()> {
        for &call in calls.before {
            self.window.synchronize(call)?;
        }
        if let Some(operation) = operation {
            self.window.issue(operation)?;
        }
        for &call in calls.after {
            self.window.synchronize(call)?;
        }
        Ok(())
    }

    /// Releases a passive target from its barrier, and returns on both ranks whether rank 0's loop has ended. Collective.
    #[cold]
    fn meet_passive_target(&self, has_ended: bool) -> Result<bool> {
        self.window.barrier()?;
        Ok(self.group.broadcast(has_ended)?)
    }

    fn check_origin(&mut self, payload: Payload, total: u64) -> Result<()> {
        let Some((local, _)) = self.origin else { return Ok(()) };
        let slots = payload.layout.slots as u64;
        self.verification.messages_moved += total * slots;
        self.verification.messages_checked += if self.verification.passed() { slots } else { 0 };
        self.check(payload, &payload.local_buffers(local), total)?;
        if self.epochs.synchronization == Synchronization::FlushLocal && self.epochs.call != RmaCall::Get {
            // Local completion allows this, so the window shows whether the library still needed the buffer.
            self.checker.fill(&[payload.poisoned_origin(local)])?;
        }
        Ok(())
    }

    /// Ends the epoch that is still open, and checks the target's window. Collective.
    fn complete_and_check_target(&mut self, payload: Payload, total: u64) -> Result<()> {
        let (synchronization, lock) = (self.epochs.synchronization, self.epochs.loop_lock());
        // A flush has completed the operations at the target, which can check that while a shared lock is still held.
        let checks_under_lock = synchronization == Synchronization::Flush && lock == Some(LockType::Shared);
        let holds_lock = payload.rank == 0 && lock.is_some();
        if holds_lock && !checks_under_lock {
            self.window.synchronize(SyncCall::Unlock)?;
        }
        if synchronization.is_passive() && total > 1 {
            while !self.meet_passive_target(true)? {}
        } else if synchronization.is_passive() {
            self.window.barrier()?;
        }
        if self.epochs.is_target(payload.rank) {
            self.lock_own_window()?;
            self.check(payload, &[(BufferRole::Window, payload.window(self.window.memory()))], total)?;
            self.unlock_own_window()?;
        }
        if checks_under_lock {
            self.window.barrier()?;
            holds_lock.then(|| self.window.synchronize(SyncCall::Unlock)).transpose()?;
        }
        Ok(())
    }

    fn lock_own_window(&self) -> Result<()> {
        self.synchronize_if_passive([SyncCall::LockOwn, SyncCall::Sync])
    }

    fn unlock_own_window(&self) -> Result<()> {
        self.synchronize_if_passive([SyncCall::Sync, SyncCall::UnlockOwn])
    }

    /// An active target needs no calls around its own accesses, because they lie between its epochs.
    fn synchronize_if_passive(&self, calls: [SyncCall; 2]) -> Result<()> {
        let mut calls = calls.into_iter().filter(|_| self.epochs.synchronization.is_passive());
        Ok(calls.try_for_each(|call| self.window.synchronize(call))?)
    }

    /// Checks buffers after a pass of `total` iterations, and keeps the first mismatch of the size.
    fn check(&mut self, payload: Payload, buffers: &[(BufferRole, GuardedBuffer)], total: u64) -> Result<()> {
        if !self.verification.passed() {
            return Ok(());
        }
        let (Payload { layout, rank, .. }, (roles, buffers)): (_, (Vec<_>, Vec<_>)) =
            (payload, buffers.iter().copied().unzip());
        self.verification.bytes_checked += (buffers.len() * layout.len()) as u64;
        let Some((index, mut damage)) = self.checker.check(&buffers)? else { return Ok(()) };
        let (buffer, mut stage) = (&buffers[index], self.stage.to_string());
        if buffer.is_destination {
            damage.sender = Some(1 - rank);
            if layout.call.is_sum() && total > 1 {
                addends::explain(&mut damage, buffer, layout.datatype.element())?;
            }
        }
        if layout.slots > 1 && (0..layout.len() as i64).contains(&damage.offset) {
            stage = format!("operation {} of {} in {stage}", 1 + damage.offset as usize / layout.size, layout.slots);
        }
        self.verification.mismatches.push(from_damage(damage, buffer, roles[index], rank, layout.size, stage));
        Ok(())
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Creation => write!(out, "the creation of the window"),
            Self::WarmUp => write!(out, "the warm-up"),
            Self::TimedLoop => write!(out, "the timed loop"),
            Self::Iteration { number, is_timed: true } => write!(out, "timed iteration {number}"),
            Self::Iteration { number, is_timed: false } => write!(out, "warm-up iteration {number}"),
            Self::Release => write!(out, "the release of the window"),
        }
    }
}
