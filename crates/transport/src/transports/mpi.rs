//! The `mpi` transport, which makes the same calls into the user's MPI library as OSU does.
//!
//! A single message uses `MPI_Send` or `MPI_Recv`. The messages of a window are started together with nonblocking calls
//! and completed by `MPI_Waitall`.

use std::mem;
use std::time::{Duration, Instant};

use ferrybench_bindings::mpi::{Datatype, RequestQueue, World};
use ferrybench_bindings::watch;
use ferrybench_memory::{Gpu, MemoryKind};
use ferrybench_record::{NoteCode, PathKind};

use crate::error::Result;
use crate::link::{Barrier, Direction, Exchange, ImmediateOutcome, Link, PerDirection, Progress, Route};
use crate::pair_setup::{GpuLayout, PairSetup};
use crate::path_info::PathInfo;
use crate::regions::{Regions, Span};
use crate::settings::MPI;
use crate::strided_batch::StridedBatch;
use crate::transport_info::TransportInfo;

pub(super) const INFO: TransportInfo =
    TransportInfo { tested_on: |_| true, ..TransportInfo::new(MPI, PathKind::Library, connect) };

struct MpiLink {
    /// The messages that [`Link::post`] has queued but that have not been passed to MPI, in order.
    unstarted: Vec<(Direction, Span)>,
    queues: PerDirection<RequestQueue>,
    route: Route,
}

fn connect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    let selected = select_library(pair.gpu, pair.memory().contains(&MemoryKind::Device), pair.path_info);
    let world = pair.agree(selected)?;
    let lacks_mps = pair.gpu.is_some_and(|gpu| gpu.info().mps != Some(true));
    if pair.gpu_layout() == GpuLayout::Shared && pair.allgather(lacks_mps)?.contains(&true) {
        pair.note(NoteCode::GpuTimeSliced, TIME_SLICING_NOTE);
    }

    let (peer, datatype) = (pair.group.world_rank(pair.peer), pair.settings.datatype.unwrap_or(Datatype::Char));
    let queue = |is_send| RequestQueue::new(world, peer, is_send, datatype);
    let queues = PerDirection { send: queue(true), receive: queue(false) };
    // MPI selects the mechanism itself, and does not guarantee that a kernel that is already running sees the received
    // data.
    let route = Route { visible_to_running_kernels: false, ..INFO.route(pair, "the library's choice") };
    Ok(Box::new(MpiLink { unstarted: Vec::new(), queues, route }))
}

/// Returns the MPI library and describes it in `path_info`, or returns why it cannot be measured. `gpu` holds this
/// rank's buffers, and `on_device` says whether messages are in device memory.
pub(crate) fn select_library(
    gpu: Option<&Gpu>,
    on_device: bool,
    path_info: &mut PathInfo,
) -> std::result::Result<&'static World, String> {
    let (world, on_device) = (World::get().ok_or("MPI has not been started")?, on_device && gpu.is_some());
    world.why_not_measurable.clone().map_or(Ok(()), Err)?;
    if let Some(why) = on_device.then(|| world.why_not_cuda_aware()).flatten() {
        return Err(format!(
            "{why}; device buffers need a CUDA-aware MPI library, or a pt2pt benchmark with a built-in transport"
        ));
    }
    watch::set_device_memory(on_device);
    // Leak a reference to the CUDA context, because MPI keeps streams and mappings in it until it is finalized.
    mem::forget(gpu.cloned());
    if world.is_emulated() {
        path_info.notes.add(NoteCode::Emulated.not_a_result("the MPI library is wrapped by a test"));
    }
    path_info.mpi = Some(world.library.clone());
    Ok(world)
}

const TIME_SLICING_NOTE: &str = "the ranks share one GPU without MPS, so an MPI library that uses it from both \
    ranks is slowed by time-slicing, at about 150 µs per switch; use MPS or a second GPU";

impl MpiLink {
    /// Starts a nonblocking call for each message that [`Link::post`] has queued.
    fn start_posted(&mut self, regions: &Regions) -> Result<()> {
        self.unstarted.drain(..).try_for_each(|(direction, span)| start(&mut self.queues[direction], &[span], regions))
    }
}

fn start(queue: &mut RequestQueue, spans: &[Span], regions: &Regions) -> Result<()> {
    prepare_nonblocking(queue, spans, regions)?;
    Ok(queue.start()?)
}

/// Prepares the arguments of a nonblocking call for each span, so that this work stays outside the timer.
fn prepare_nonblocking(queue: &mut RequestQueue, spans: &[Span], regions: &Regions) -> Result<()> {
    spans.chunk_by(|first, next| (first.region, first.len) == (next.region, next.len)).try_for_each(|alike| {
        Ok(queue.prepare(regions.local.get(alike[0].region)?, alike.iter().map(|span| span.offset), alike[0].len)?)
    })
}

/// Returns a closure that makes the blocking call for one message. Panics unless `spans` has exactly one element.
#[inline(always)]
fn prepare_blocking<'a>(
    queue: &'a mut RequestQueue,
    spans: &[Span],
    regions: &'a Regions,
) -> Result<impl FnOnce() -> CallResult + use<'a>> {
    let [span] = spans else { panic!("{} messages are not a lone one", spans.len()) };
    Ok(queue.prepare_blocking(regions.local.get(span.region)?, span.offset, span.len)?)
}

type CallResult = ferrybench_memory::Result<()>;

/// Runs `calls` after the barrier, and returns their duration. Only the initiator reads the clock, and the other rank
/// gets zero.
#[inline(always)]
fn timed(is_initiator: bool, barrier: Barrier, calls: impl FnOnce() -> CallResult) -> Result<Duration> {
    barrier()?;
    let start = is_initiator.then(Instant::now);
    calls()?;
    Ok(start.map_or(Duration::ZERO, |start| start.elapsed()))
}

impl Link for MpiLink {
    /// Queues the message. Whether it can use a blocking call is not known until the caller waits for it.
    fn post(&mut self, direction: Direction, span: Span) {
        self.unstarted.push((direction, span));
    }

    fn post_window(&mut self, direction: Direction, spans: &[Span], regions: &Regions) -> Result<()> {
        self.start_posted(regions)?;
        start(&mut self.queues[direction], spans, regions)
    }

    fn progress(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        self.start_posted(regions)?;
        for direction in Direction::BOTH {
            let ready = self.queues[direction].count_complete()?;
            if ready > 0 {
                self.queues[direction].wait(ready)?;
                progress.complete[direction] += ready as u64;
            }
        }
        Ok(())
    }

    fn try_immediate(
        &mut self,
        direction: Direction,
        batch: &mut StridedBatch,
        regions: &Regions,
    ) -> Result<ImmediateOutcome> {
        prepare_blocking(&mut self.queues[direction], &[batch.first], regions)?()?;
        Ok(ImmediateOutcome::Done)
    }

    fn timed_exchange(
        &mut self,
        pattern: Exchange,
        is_initiator: bool,
        spans: [&[Span]; 2],
        barrier: Barrier,
        regions: &Regions,
    ) -> Result<Option<Duration>> {
        let (PerDirection { send, receive }, [sources, destinations]) = (&mut self.queues, spans);
        let (sends, receives) = ((send, sources), (receive, destinations));
        let ((first, first_spans), (second, second_spans)) =
            if is_initiator { (sends, receives) } else { (receives, sends) };
        let time = match pattern {
            Exchange::PingPong => {
                let (ping, pong) =
                    (prepare_blocking(first, first_spans, regions)?, prepare_blocking(second, second_spans, regions)?);
                timed(is_initiator, barrier, || ping().and_then(|()| pong()))
            }
            Exchange::Window => {
                prepare_nonblocking(first, first_spans, regions)?;
                let acknowledgement = prepare_blocking(second, second_spans, regions)?;
                timed(is_initiator, barrier, || {
                    first.start()?;
                    first.wait(first_spans.len())?;
                    acknowledgement()
                })
            }
            Exchange::BidirWindow => {
                prepare_nonblocking(first, first_spans, regions)?;
                prepare_nonblocking(second, second_spans, regions)?;
                timed(is_initiator, barrier, || {
                    // As in OSU, both ranks start their receives before their sends.
                    let (receive, send) =
                        if is_initiator { (&mut *second, &mut *first) } else { (&mut *first, &mut *second) };
                    receive.start()?;
                    send.start()?;
                    first.wait(first_spans.len())?;
                    second.wait(second_spans.len())
                })
            }
        };
        time.map(Some)
    }

    fn wait_for_count(
        &mut self,
        direction: Direction,
        count: u64,
        regions: &Regions,
        progress: &mut Progress,
    ) -> Result<()> {
        if let [(_, span)] = self.unstarted[..]
            && Direction::BOTH.iter().all(|&direction| self.queues[direction].outstanding() == 0)
        {
            self.unstarted.clear();
            self.try_immediate(direction, &mut StridedBatch::single(span), regions)?;
        } else {
            self.start_posted(regions)?;
            self.queues[direction].wait((count - progress.complete[direction]) as usize)?;
        }
        progress.complete[direction] = count;
        Ok(())
    }

    fn route(&self, _: Direction, _: usize, _: usize) -> Route {
        self.route.clone()
    }
}
