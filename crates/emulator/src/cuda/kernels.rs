//! Reimplements the kernels of `crates/memory/kernels` for the emulated GPU.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use bytemuck::Zeroable;
use ferrybench_memory::abi::doorbell::{INLINE_TO_DEVICE, INLINE_TO_HOST, MAX_INLINE_BYTES, SECOND_QUEUE, TAG_SHIFT};
use ferrybench_memory::abi::{HandleArgs, PatternArgs, PatternJob, ResidentArgs, SlotFinding, TouchArgs, doorbell};
use ferrybench_memory::{MessageSequence, Pattern};

use super::address_space::AddressSpace;
use super::streams::{CopyBatch, Operation, Step, copy, delayed_step, store, then};
use crate::CuResult;

/// The length of an emulated clock cycle, which is much longer than a real one. A fill kernel that spins for some
/// cycles is meant to write after any copy that did not wait for it, and emulated copies start late.
const SLOW_CYCLE_NANOSECONDS: u64 = 8;

/// Emulates `ferry_resident`. Its idle timeout is much shorter than the real one and its exit is slow, so that the host
/// often writes a command while the kernel is exiting.
pub(crate) fn persistent_copy(args: ResidentArgs) -> Operation {
    let idle_deadline = || Instant::now() + Duration::from_micros(fastrand::u64(..2000));
    let (mut tags, mut deadline, mut exit_time) = (args.tags.to_le_bytes(), idle_deadline(), None);
    let mut message: Option<Operation> = None;
    Box::new(move |memory| {
        if let Some(work) = &mut message {
            return Ok(match work(memory)? {
                Step::Done => {
                    (message, deadline) = (None, idle_deadline());
                    Step::Advanced
                }
                step => step,
            });
        }
        let doorbell_words = memory.words(args.doorbell, doorbell::ENDED + 1)?;
        if let Some(gone) = exit_time {
            if Instant::now() < gone {
                return Ok(Step::Waiting);
            }
            doorbell_words[doorbell::ENDED].store(args.launch << 16 | u64::from_le_bytes(tags), Release);
            return Ok(Step::Done);
        }
        let arrived = (0..args.queues as usize).filter_map(|queue| {
            let command =
                std::array::from_fn(|word| doorbell_words[queue * doorbell::QUEUE_WORDS + word].load(Acquire));
            let next = tags[queue].wrapping_add(1);
            command.iter().all(|word| word >> TAG_SHIFT == u64::from(next)).then_some((queue, next, command))
        });
        if let Some((queue, next, command)) = arrived.max_by_key(|_| fastrand::u8(..)) {
            (tags[queue], message) = (next, Some(execute_command(args, command.map(|word| word & !(!0 << TAG_SHIFT)))));
        } else if doorbell_words[doorbell::STOP].load(Acquire) == args.launch || Instant::now() > deadline {
            exit_time = Some(Instant::now() + Duration::from_micros(300));
        }
        Ok(Step::Waiting)
    })
}

/// Returns the work for one doorbell command, whose tags have been removed.
fn execute_command(args: ResidentArgs, [dst, flags, value, rest @ ..]: [u64; 7]) -> Operation {
    let ([src, count, dst_stride, src_stride], len) = (rest, flags & (SECOND_QUEUE - 1));
    let queue = usize::from(flags & SECOND_QUEUE != 0);
    let update_counter = store(args.counters[queue], value);
    if flags & INLINE_TO_DEVICE != 0 {
        return then(
            delayed_step(move |memory| memory.write(dst, &doorbell::unpack_inline(rest)[..len as usize])),
            update_counter,
        );
    } else if flags & INLINE_TO_HOST == 0 {
        return then(copy(CopyBatch { dst, src, len, count, dst_stride, src_stride }), update_counter);
    }
    delayed_step(move |memory| {
        let mut bytes = [0; MAX_INLINE_BYTES];
        memory.read(src, &mut bytes[..len as usize])?;
        let mailbox = memory.words(args.doorbell, doorbell::ENDED)?[doorbell::MAILBOXES[queue].clone()].iter();
        for (word, payload) in mailbox.zip(doorbell::pack_inline(bytes)) {
            word.store(value << TAG_SHIFT | payload, Release);
        }
        Ok(())
    })
}

/// Emulates `ferry_handle`, which reads each message and optionally rewrites it.
pub(crate) fn access_messages(args: HandleArgs, messages: u64) -> Operation {
    delayed_step(move |memory| {
        let mut bytes = vec![0; args.len.next_multiple_of(16) as usize];
        (0..messages).map(|message| args.base + message * args.stride).try_for_each(|start| {
            memory.read(start, &mut bytes)?;
            if args.writes == 0 { Ok(()) } else { memory.write(start, &bytes) }
        })
    })
}

/// Emulates `ferry_touch`, which reads and rewrites a range.
pub(crate) fn touch(args: TouchArgs) -> Operation {
    Box::new(move |memory| {
        if args.len > 0 {
            let mut bytes = vec![0; args.len as usize];
            memory.read(args.base, &mut bytes)?;
            memory.write(args.base, &bytes)?;
        }
        Ok(Step::Done)
    })
}

/// Returns the slots of the first `jobs` jobs, each with its job.
fn slots_of(args: &PatternArgs, jobs: usize) -> Vec<(PatternJob, u64)> {
    args.jobs[..jobs].iter().rev().flat_map(|&job| (0..job.count).map(move |slot| (job, slot))).collect()
}

/// Emulates `ferry_fill`. It fills one slot (a message and its guard bytes) in each step, starting with the last.
pub(crate) fn fill(args: PatternArgs, jobs: usize) -> Operation {
    let start = Instant::now() + Duration::from_nanos(args.delay * SLOW_CYCLE_NANOSECONDS);
    let mut slots = slots_of(&args, jobs);
    Box::new(move |memory| {
        if Instant::now() < start {
            return Ok(Step::Waiting);
        }
        slots.pop().map_or(Ok(()), |(job, slot)| fill_slot(memory, &job, slot))?;
        Ok(if slots.is_empty() { Step::Done } else { Step::Advanced })
    })
}

/// Emulates `ferry_check`. If `args.gate` is set, it first waits for the host to set that flag, and then checks only
/// the last 4 KiB of a slot, like the real kernel.
pub(crate) fn check(args: PatternArgs, jobs: usize) -> Operation {
    let (deadline, mut slots) = (Instant::now() + Duration::from_millis(10), slots_of(&args, jobs));
    let wanted = if args.gate == 0 { usize::MAX } else { 512 };
    Box::new(move |memory| {
        if args.gate != 0 && memory.words(args.gate, 1)?[0].load(Acquire) == 0 {
            return Ok(if Instant::now() < deadline { Step::Waiting } else { Step::Done });
        }
        if slots.pop().map_or(Ok(false), |(job, slot)| check_slot(memory, &job, slot, wanted))? {
            memory.words(args.failed, 1)?[0].store(1, Release);
        }
        Ok(if slots.is_empty() { Step::Done } else { Step::Advanced })
    })
}

fn pattern(job: &PatternJob, slot: u64) -> Pattern {
    MessageSequence { id: job.series, first_message: job.first_message }.pattern(slot as usize)
}

pub(super) fn fill_slot(memory: &AddressSpace, job: &PatternJob, slot: u64) -> Result<(), CuResult> {
    let pattern = pattern(job, slot);
    let words: Vec<_> = (0..job.stride as usize / 8).map(|index| pattern.word(index) ^ job.invert).collect();
    memory.write(job.base + slot * job.stride, bytemuck::cast_slice(&words))
}

/// Checks the last `wanted` words of a slot, records its mismatches, and returns whether there were any.
pub(super) fn check_slot(memory: &AddressSpace, job: &PatternJob, slot: u64, wanted: usize) -> Result<bool, CuResult> {
    let (pattern, mut finding) = (pattern(job, slot), SlotFinding::zeroed());
    let mut words = vec![0_u64; job.stride as usize / 8];
    memory.read(job.base + slot * job.stride, bytemuck::cast_slice_mut(&mut words))?;
    for (index, actual) in words.into_iter().enumerate().rev().take(wanted) {
        let wrong = actual ^ pattern.received_word(index, job.len as usize);
        if wrong != 0 {
            finding.first = [0, 16, 32, 48].map(|shift| !(index as u64) << 16 | actual >> shift & 0xFFFF);
            finding.end = finding.end.max(index as u64 * 8 + 8 - u64::from(wrong.leading_zeros() / 8));
            finding.bad_bytes += wrong.to_le_bytes().map(|byte| u64::from(byte != 0)).iter().sum::<u64>();
        }
    }
    let recorded = memory.words(job.findings + slot * size_of::<SlotFinding>() as u64, 6)?;
    for (word, value) in recorded.iter().zip(bytemuck::cast::<_, [u64; 6]>(finding)) {
        word.fetch_max(value, Relaxed);
    }
    Ok(finding.bad_bytes > 0)
}
