//! The second loop of a nonblocking collective, which computes during each call for as long as the call alone takes.

use std::time::{Duration, Instant};

use ferrybench_memory::ContentsKernels;
use ferrybench_transport::Operation;
use serde::{Deserialize, Serialize};

use crate::collective_options::{CollectiveOptions, ComputeTarget};
use crate::error::Result;

/// The number of empty kernels from which the cost of a launch is estimated.
const LAUNCH_SAMPLES: usize = 9;

/// The computation of one iteration.
pub(super) struct Computation<'a> {
    /// The time that the CPU computes before each call of `MPI_Test`, or in all if there is none.
    cpu_step: Duration,
    test_calls: usize,
    /// The kernels, and how long one must run so that launching it and waiting for it take the whole time.
    gpu: Option<(&'a ContentsKernels, Duration)>,
}

/// The times of the parts of iterations, in nanoseconds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct PartTimes {
    pub(super) init: u64,
    /// The computation, without the calls of `MPI_Test` during it.
    pub(super) compute: u64,
    pub(super) test: u64,
    pub(super) wait: u64,
}

impl<'a> Computation<'a> {
    /// Plans a computation that takes `time`. `kernels` are needed unless only the CPU computes.
    pub(super) fn new(
        time: Duration,
        options: &CollectiveOptions,
        kernels: Option<&'a ContentsKernels>,
    ) -> Result<Self> {
        let gpu = kernels.filter(|_| options.compute != ComputeTarget::Cpu).map(|kernels| -> Result<_> {
            let mut shortest = Duration::MAX;
            for _ in 0..LAUNCH_SAMPLES {
                let start = Instant::now();
                kernels.start_spinning(Duration::ZERO).and_then(|()| kernels.wait())?;
                shortest = shortest.min(start.elapsed());
            }
            Ok((kernels, time.saturating_sub(shortest)))
        });
        let cpu_time = if options.compute == ComputeTarget::Gpu { Duration::ZERO } else { time };
        let cpu_step = cpu_time / options.test_calls.max(1) as u32;
        Ok(Self { cpu_step, test_calls: options.test_calls, gpu: gpu.transpose()? })
    }

    /// Starts a call, computes, and waits for the call. Adds the time of each part to `parts`, and returns their sum.
    #[inline]
    pub(super) fn overlap(&self, operation: &mut dyn Operation, parts: &mut PartTimes) -> Result<Duration> {
        let start = Instant::now();
        operation.start()?;
        let (started, mut testing) = (Instant::now(), Duration::ZERO);
        self.gpu.map_or(Ok(()), |(kernels, time)| kernels.start_spinning(time))?;
        for _ in 0..self.test_calls {
            let computed = self.compute_on_cpu();
            operation.test()?;
            testing += computed.elapsed();
        }
        if self.test_calls == 0 {
            self.compute_on_cpu();
        }
        self.gpu.map_or(Ok(()), |(kernels, _)| kernels.wait())?;
        let computed = Instant::now();
        operation.wait()?;
        let end = Instant::now();
        parts.init += (started - start).as_nanos() as u64;
        parts.compute += (computed - started).saturating_sub(testing).as_nanos() as u64;
        parts.test += testing.as_nanos() as u64;
        parts.wait += (end - computed).as_nanos() as u64;
        Ok(end - start)
    }

    /// Keeps the CPU busy for one step, and returns the time at which that ended.
    #[inline]
    fn compute_on_cpu(&self) -> Instant {
        let start = Instant::now();
        let mut now = start;
        while now - start < self.cpu_step {
            now = Instant::now();
        }
        now
    }
}
