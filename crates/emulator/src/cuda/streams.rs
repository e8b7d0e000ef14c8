//! The emulated GPU's streams and scheduler. A background thread repeatedly advances a random stream by one small step.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::address_space::{AddressSpace, Origin};
use super::current;
use crate::config::gpu::GPU_CONFIG;
use crate::{CAPTURE_INVALIDATED, CAPTURE_UNSUPPORTED, CuResult, ILLEGAL_ADDRESS, INVALID_HANDLE};

/// The interval at which an operation that waits for memory or for another stream is polled.
const PAUSE: Duration = Duration::from_micros(20);
/// The maximum delay before an enqueued copy starts. It is much longer than the validation of a buffer takes, so a
/// validation that does not wait for the copy sees wrong bytes.
const MAX_DELAY_MICROSECONDS: u64 = 600;
/// The number of bytes that a copy transfers in one step. Longer messages use larger chunks, so that none takes more
/// than [`MAX_CHUNKS`] steps.
const CHUNK_BYTES: u64 = 24 << 10;
const MAX_CHUNKS: u64 = 16;
/// The size above which the configured delay of P2P copies applies.
const LARGE_P2P_BYTES: u64 = 64 << 10;
/// The size from which a faulty GPU corrupts a message.
const CORRUPTED_BYTES: u64 = 1 << 10;

/// The handle of the default stream of the current context.
pub(crate) const DEFAULT_STREAM: usize = 0;
/// The ID of GPU 0's default stream. Those of the other GPUs follow it. Any other stream's ID is its handle.
const FIRST_DEFAULT_STREAM: usize = 1 << 32;

static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(|| {
    let streams = (0..GPU_CONFIG.gpus).map(|gpu| (stream_id_on(gpu, DEFAULT_STREAM), Stream::new(gpu, true))).collect();
    Mutex::new(Device { streams, ..Device::default() })
});
static WORKER: LazyLock<Thread> = LazyLock::new(|| thread::spawn(work).thread().clone());

/// The outcome of one step of an operation.
pub(crate) enum Step {
    Waiting,
    /// The operation cannot advance before this time, so it need not be polled until then.
    Delayed(Instant),
    Advanced,
    Done,
}

/// An operation in a stream. Each call performs one small step of it.
pub(crate) type Operation = Box<dyn FnMut(&AddressSpace) -> Result<Step, CuResult> + Send>;

/// Work that can be enqueued any number of times, as a node of a graph. Each call returns a new operation.
pub(crate) type Node = Arc<dyn Fn() -> Operation + Send + Sync>;

/// The state of a stream between `cuStreamBeginCapture` and `cuStreamEndCapture`.
pub(crate) enum Capture {
    Active(Vec<Node>),
    /// The stream has been used in a way that is not allowed during capture.
    Invalidated,
}

pub(crate) struct Stream {
    pub(crate) gpu: u32,
    pub(crate) capture: Option<Capture>,
    /// Whether this is a blocking stream, which the default stream waits for.
    blocking: bool,
    queue: VecDeque<Operation>,
    /// The number of operations that have completed.
    pub(crate) finished: usize,
    /// Whether the handle has been destroyed. Work that was enqueued before that still runs.
    pub(crate) is_destroyed: bool,
}

#[derive(Default)]
pub(crate) struct Device {
    pub(crate) memory: AddressSpace,
    pub(crate) streams: BTreeMap<usize, Stream>,
    /// For each event, the streams that it waits for, each with the number of operations that must have completed. A
    /// destroyed event has `None`.
    pub(crate) events: Vec<Option<Vec<(usize, usize)>>>,
    fault: Option<CuResult>,
    operations: u32,
}

/// Locks and returns the device. Once the device has faulted, it returns that sticky error instead.
pub(crate) fn device() -> Result<MutexGuard<'static, Device>, CuResult> {
    let device = DEVICE.lock().expect("the emulator has not panicked");
    device.fault.map_or(Ok(device), Err)
}

/// Returns the ID of the stream that `handle` names while the context of `gpu` is current.
pub(crate) fn stream_id_on(gpu: u32, handle: usize) -> usize {
    if handle == DEFAULT_STREAM { FIRST_DEFAULT_STREAM + gpu as usize } else { handle }
}

/// Returns the ID of the stream that `handle` names on this thread.
pub(crate) fn stream_id(handle: usize) -> usize {
    stream_id_on(current::gpu(), handle)
}

/// Blocks until all streams of one GPU are idle.
pub(crate) fn synchronize_gpu(gpu: u32) -> Result<(), CuResult> {
    let mut ids = Vec::new();
    for (&id, stream) in device()?.streams.iter_mut().filter(|(_, stream)| stream.gpu == gpu) {
        stream.require_no_capture()?;
        ids.push(id);
    }
    synchronize(|id| ids.contains(&id))
}

/// Blocks until the streams whose IDs `which` selects are idle. The calling thread executes their work meanwhile, so
/// that a validation kernel on one stream finishes before the delayed copies on another.
pub(crate) fn synchronize(which: impl Fn(usize) -> bool) -> Result<(), CuResult> {
    loop {
        let mut device = device()?;
        let busy: Vec<_> = device.busy().filter(|&stream| which(stream)).collect();
        if busy.is_empty() {
            return Ok(());
        }
        if let Some(pause) = device.step(busy) {
            drop(device);
            thread::sleep(pause);
        }
    }
}

fn work() {
    fastrand::seed(1);
    while let Ok(mut device) = device() {
        let busy = device.busy().collect();
        let pause = device.step(busy);
        drop(device);
        match pause {
            Some(pause) => thread::park_timeout(pause),
            None if fastrand::u8(..) < 16 => thread::sleep(PAUSE),
            None => {}
        }
    }
}

impl Stream {
    pub(crate) fn new(gpu: u32, blocking: bool) -> Self {
        Self { gpu, capture: None, blocking, queue: VecDeque::new(), finished: 0, is_destroyed: false }
    }

    /// Fails if the stream is being captured. As in CUDA, that also invalidates the capture.
    pub(crate) fn require_no_capture(&mut self) -> Result<(), CuResult> {
        self.capture.as_mut().map_or(Ok(()), |capture| {
            *capture = Capture::Invalidated;
            Err(CAPTURE_UNSUPPORTED)
        })
    }

    /// Returns the number of operations that have ever been enqueued.
    pub(crate) fn queued(&self) -> usize {
        self.finished + self.queue.len()
    }
}

impl Device {
    pub(crate) fn stream(&mut self, stream: usize) -> Result<&mut Stream, CuResult> {
        self.streams.get_mut(&stream_id(stream)).filter(|stream| !stream.is_destroyed).ok_or(INVALID_HANDLE)
    }

    /// Returns the streams that an event recorded now on a stream waits for, each with its count of enqueued
    /// operations.
    pub(crate) fn event_dependencies(&self, handle: usize) -> Vec<(usize, usize)> {
        let is_implied = |stream: &Stream| handle == DEFAULT_STREAM && stream.blocking && stream.gpu == current::gpu();
        let awaited = self.streams.iter().filter(|&(&other, stream)| other == stream_id(handle) || is_implied(stream));
        awaited.filter(|(_, stream)| !stream.queue.is_empty()).map(|(&id, stream)| (id, stream.queued())).collect()
    }

    /// Enqueues the node's work, or adds the node to the graph if the stream is being captured.
    pub(crate) fn submit(&mut self, stream: usize, node: Node) -> Result<(), CuResult> {
        match &mut self.stream(stream)?.capture {
            None => return self.enqueue(stream, node()),
            Some(Capture::Active(nodes)) => nodes.push(node),
            Some(Capture::Invalidated) => return Err(CAPTURE_INVALIDATED),
        }
        Ok(())
    }

    /// Enqueues work that cannot be captured.
    pub(crate) fn enqueue(&mut self, stream: usize, work: Operation) -> Result<(), CuResult> {
        self.stream(stream)?.require_no_capture()?;
        self.operations += 1;
        let faulty = self.operations == GPU_CONFIG.fault_after;
        self.stream(stream)?.queue.push_back(if faulty { Box::new(|_| Err(ILLEGAL_ADDRESS)) } else { work });
        WORKER.unpark();
        Ok(())
    }

    fn busy(&self) -> impl Iterator<Item = usize> {
        self.streams.iter().filter(|(_, stream)| !stream.queue.is_empty()).map(|(&id, _)| id)
    }

    /// Advances one of `streams` by a step. If none of them can advance, returns how long to wait before trying again.
    fn step(&mut self, mut streams: Vec<usize>) -> Option<Duration> {
        fastrand::shuffle(&mut streams);
        let mut pause = Duration::MAX;
        for id in streams {
            let stream = self.streams.get_mut(&id).expect("a busy stream");
            match stream.queue[0](&self.memory) {
                Ok(Step::Waiting) => {
                    pause = pause.min(PAUSE);
                    continue;
                }
                Ok(Step::Delayed(start)) => {
                    pause = pause.min(start.saturating_duration_since(Instant::now()));
                    continue;
                }
                Ok(Step::Advanced) => {}
                Ok(Step::Done) => {
                    stream.queue.pop_front();
                    stream.finished += 1;
                }
                Err(fault) => self.fault = Some(fault),
            }
            return None;
        }
        Some(pause)
    }
}

/// A batch of `count` evenly spaced messages of `len` bytes to copy.
#[derive(Clone, Copy)]
pub(crate) struct CopyBatch {
    pub(crate) dst: u64,
    pub(crate) src: u64,
    pub(crate) len: u64,
    pub(crate) count: u64,
    pub(crate) dst_stride: u64,
    pub(crate) src_stride: u64,
}

/// Returns an operation that starts after a random delay, and copies the messages in chunks in random order.
pub(crate) fn copy(copies: CopyBatch) -> Operation {
    let CopyBatch { dst, src, len, count, dst_stride, src_stride } = copies;
    let (start, chunk_bytes) = (random_start_time(), CHUNK_BYTES.max(len.div_ceil(MAX_CHUNKS)));
    let offsets = move |message| (0..len).step_by(chunk_bytes as usize).map(move |at| (message, at));
    let mut chunks: Vec<(u64, u64)> = (0..count).flat_map(offsets).collect();
    fastrand::shuffle(&mut chunks);
    Box::new(move |memory| {
        let is_large_p2p = len > LARGE_P2P_BYTES && memory.origin(dst) == Ok(Origin::Imported);
        let start = start + Duration::from_millis(if is_large_p2p { GPU_CONFIG.large_p2p_delay_ms } else { 0 });
        if Instant::now() < start {
            return Ok(Step::Delayed(start));
        }
        let Some((message, at)) = chunks.pop() else {
            return Ok(Step::Done);
        };
        let (to, bytes) = (dst + message * dst_stride + at, chunk_bytes.min(len - at));
        memory.copy(to, src + message * src_stride + at, bytes)?;
        if at == 0
            && len >= CORRUPTED_BYTES
            && GPU_CONFIG.faults.corrupts.is_some_and(|gpu| memory.location(to) == Some(gpu))
        {
            // The place is random, so that a second copy of the message does not undo the damage.
            let (address, mut byte) = (to + fastrand::u64(..bytes), [0]);
            memory.read(address, &mut byte)?;
            memory.write(address, &[byte[0] ^ 1])?;
        }
        Ok(Step::Advanced)
    })
}

/// Returns an operation that runs `step` once, after the same random delay as a copy.
pub(crate) fn delayed_step(step: impl Fn(&AddressSpace) -> Result<(), CuResult> + Send + 'static) -> Operation {
    step_at(random_start_time(), step)
}

fn step_at(start: Instant, step: impl Fn(&AddressSpace) -> Result<(), CuResult> + Send + 'static) -> Operation {
    Box::new(
        move |memory| if Instant::now() < start { Ok(Step::Delayed(start)) } else { step(memory).map(|()| Step::Done) },
    )
}

fn random_start_time() -> Instant {
    Instant::now() + Duration::from_micros(fastrand::u64(MAX_DELAY_MICROSECONDS / 4..MAX_DELAY_MICROSECONDS))
}

/// Returns the operation that writes the bytes of a `cuMemcpyHtoD` from pageable memory, which may happen after that
/// call has returned. Its delay is longer than that of any other copy.
pub(crate) fn upload(address: u64, bytes: Vec<u8>) -> Operation {
    let start = Instant::now() + Duration::from_micros(4 * MAX_DELAY_MICROSECONDS);
    step_at(start, move |memory| memory.write(address, &bytes))
}

pub(crate) fn store(address: u64, value: u64) -> Operation {
    Box::new(move |memory| {
        memory.words(address, 1)?[0].store(value, Release);
        Ok(Step::Done)
    })
}

/// Returns an operation that runs `first` to completion and then runs `second`.
pub(crate) fn then(first: Operation, mut second: Operation) -> Operation {
    let mut first = Some(first);
    Box::new(move |memory| match first.as_mut().map(|work| work(memory)).transpose()? {
        None => second(memory),
        Some(Step::Done) => {
            first = None;
            Ok(Step::Advanced)
        }
        Some(step) => Ok(step),
    })
}
