//! Reimplements the kernels of `crates/memory/kernels/contents.cu` for the emulated GPU.

use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use ferrybench_memory::abi::contents::{ContentsArgs, ContentsJob};

use super::streams::{Operation, Step, delayed_step};

fn expected(job: &ContentsJob) -> Vec<u8> {
    let mut bytes = vec![0; job.len as usize];
    job.generate(0, &mut bytes);
    bytes
}

/// Emulates `ferry_fill_contents`.
pub(super) fn fill(args: ContentsArgs, jobs: usize) -> Operation {
    delayed_step(move |memory| {
        args.jobs[..jobs].iter().filter(|job| job.len > 0).try_for_each(|job| memory.write(job.address, &expected(job)))
    })
}

/// Emulates `ferry_check_contents`.
pub(super) fn check(args: ContentsArgs, jobs: usize) -> Operation {
    Box::new(move |memory| {
        for (index, job) in (0_u64..).zip(&args.jobs[..jobs]).filter(|(_, job)| job.len > 0) {
            let mut actual = vec![0; job.len as usize];
            memory.read(job.address, &mut actual)?;
            if let Some(offset) = actual.iter().zip(expected(job)).position(|(&actual, expected)| actual != expected) {
                let found = index << 56 | (offset as u64) << 8 | u64::from(actual[offset]);
                memory.words(args.first_wrong, 1)?[0].fetch_max(!found, Relaxed);
                memory.words(args.failed, 1)?[0].store(1, Release);
            }
        }
        Ok(Step::Done)
    })
}

/// Emulates `ferry_spin`.
pub(super) fn spin(nanoseconds: u64) -> Operation {
    let end = Instant::now() + Duration::from_nanos(nanoseconds);
    Box::new(move |_| Ok(if Instant::now() < end { Step::Waiting } else { Step::Done }))
}
