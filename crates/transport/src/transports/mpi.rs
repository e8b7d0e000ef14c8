//! The `mpi` transport, which makes the same calls into the user's MPI library as OSU does.
//!
//! A single message uses `MPI_Send` or `MPI_Recv`. The messages of a window are started together with nonblocking calls
//! and completed by `MPI_Waitall`.

use std::mem;
use std::time::{Duration, Instant};

use ferrybench_memory::MemoryKind;
use ferrybench_memory::mpi::{Datatype, Lane, World, watch};

use crate::error::Result;
use crate::link::{Attempt, Direction, Duplex, Link, Progress, Route, Volley};
use crate::pair::{ARCHITECTURE_IS_PROVEN, Gpus, Pair};
use crate::regions::{Regions, Span};
use crate::settings::{MPI, Settings};

struct Mpi {
    /// The messages that have been posted but not yet passed to MPI, in order.
    waiting: Vec<(Direction, Span)>,
    lanes: Duplex<Lane>,
    route: Route,
}

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    let world = pair.agree(World::get().ok_or("MPI has not been started"))?;
    let on_device = !pair.both(|memory| memory != MemoryKind::Device);
    let obstacle = pair.gpu.filter(|_| on_device).and_then(|_| world.obstacle_to_devices());
    let advice = "device buffers need an MPI that is. ferrybench's own transports need none";
    pair.agree(obstacle.map_or(Ok(()), |why| Err(format!("{why}; {advice}"))))?;

    watch::set_device_memory(on_device && pair.gpu.is_some());
    // Leak a reference to the CUDA context, because MPI keeps streams and mappings in it until it is finalized.
    mem::forget(pair.gpu.cloned());
    if pair.gpus() == Gpus::Shared
        && pair.gather(pair.gpu.is_some_and(|gpu| gpu.info().mps != Some(true)))?.contains(&true)
    {
        pair.account.caveat(TIME_SLICING);
    }
    pair.account.stand_ins.extend(world.is_stand_in().then(|| "the MPI library is wrapped by a test".into()));
    pair.account.mpi = Some(world.about.clone());

    let (peer, datatype) = (pair.group.name(pair.peer), settings.datatype.unwrap_or(Datatype::Char));
    let lanes = Duplex::try_from_fn(|direction| Ok(Lane::new(world, peer, direction == Direction::Send, datatype)))?;
    // MPI selects the path itself, and guarantees nothing to a kernel that is already running.
    let route = Route {
        reaches_running_kernels: false,
        proven: ARCHITECTURE_IS_PROVEN,
        ..pair.route(MPI, "the library's choice")
    };
    Ok(Box::new(Mpi { waiting: Vec::new(), lanes, route }))
}

const TIME_SLICING: &str = "the ranks share one GPU without MPS, so an MPI that uses it from both waits for its \
                            time-slicing, at about 150 µs a turn; MPS or a second GPU ends that";

impl Mpi {
    /// Starts a nonblocking call for each message that has been posted but not yet passed to MPI.
    fn start(&mut self, regions: &Regions) -> Result<()> {
        self.waiting.drain(..).try_for_each(|(direction, span)| start(&mut self.lanes[direction], &[span], regions))
    }
}

fn start(lane: &mut Lane, spans: &[Span], regions: &Regions) -> Result<()> {
    line_up(lane, spans, regions)?;
    Ok(lane.start()?)
}

/// Prepares the arguments of a nonblocking call for each span, so that this work stays outside the timer.
fn line_up(lane: &mut Lane, spans: &[Span], regions: &Regions) -> Result<()> {
    spans.chunk_by(|first, next| (first.region, first.len) == (next.region, next.len)).try_for_each(|alike| {
        Ok(lane.line_up(regions.ours.get(alike[0].region)?, alike.iter().map(|span| span.offset), alike[0].len)?)
    })
}

/// Returns a closure that makes the blocking call for one message. Panics unless `spans` has exactly one element.
#[inline(always)]
fn lone<'a>(lane: &'a mut Lane, spans: &[Span], regions: &'a Regions) -> Result<impl FnOnce() -> Called + use<'a>> {
    let [span] = spans else { panic!("{} messages are not a lone one", spans.len()) };
    Ok(lane.blocking(regions.ours.get(span.region)?, span.offset, span.len)?)
}

type Called = ferrybench_memory::Result<()>;

/// Runs `calls` and returns their duration. Only the initiator reads the clock, and the other rank gets zero.
#[inline(always)]
fn timed(leads: bool, calls: impl FnOnce() -> Called) -> Result<Duration> {
    let start = leads.then(Instant::now);
    calls()?;
    Ok(start.map_or(Duration::ZERO, |start| start.elapsed()))
}

impl Link for Mpi {
    /// Queues the message. Whether it can use a blocking call is not known until the caller waits for it.
    fn post(&mut self, direction: Direction, span: Span) {
        self.waiting.push((direction, span));
    }

    fn post_window(&mut self, direction: Direction, spans: &[Span], regions: &Regions) -> Result<()> {
        self.start(regions)?;
        start(&mut self.lanes[direction], spans, regions)
    }

    fn advance(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        self.start(regions)?;
        for direction in Direction::BOTH {
            let ready = self.lanes[direction].ready()?;
            if ready > 0 {
                self.lanes[direction].wait(ready)?;
                progress.complete[direction] += ready as u64;
            }
        }
        Ok(())
    }

    fn attempt(&mut self, direction: Direction, span: Span, regions: &Regions) -> Result<Attempt> {
        lone(&mut self.lanes[direction], &[span], regions)?()?;
        Ok(Attempt::Done)
    }

    fn volley(
        &mut self,
        volley: Volley,
        leads: bool,
        spans: [&[Span]; 2],
        regions: &Regions,
    ) -> Result<Option<Duration>> {
        let (Duplex { send, receive }, [sources, destinations]) = (&mut self.lanes, spans);
        let (sends, receives) = ((send, sources), (receive, destinations));
        let ((first, firsts), (second, seconds)) = if leads { (sends, receives) } else { (receives, sends) };
        let time = match volley {
            Volley::Messages => {
                let (prompt, reply) = (lone(first, firsts, regions)?, lone(second, seconds, regions)?);
                timed(leads, || prompt().and_then(|()| reply()))
            }
            Volley::Window => {
                line_up(first, firsts, regions)?;
                let acknowledgement = lone(second, seconds, regions)?;
                timed(leads, || {
                    first.start()?;
                    first.wait(firsts.len())?;
                    acknowledgement()
                })
            }
            Volley::Windows => {
                line_up(first, firsts, regions)?;
                line_up(second, seconds, regions)?;
                timed(leads, || {
                    // As in OSU, both ranks start their receives before their sends.
                    let (receive, send) = if leads { (&mut *second, &mut *first) } else { (&mut *first, &mut *second) };
                    receive.start()?;
                    send.start()?;
                    first.wait(firsts.len())?;
                    second.wait(seconds.len())
                })
            }
        };
        time.map(Some)
    }

    fn is_a_library(&self) -> bool {
        true
    }

    fn finish(&mut self, direction: Direction, count: u64, regions: &Regions, progress: &mut Progress) -> Result<()> {
        if let [(_, span)] = self.waiting[..]
            && Direction::BOTH.iter().all(|&direction| self.lanes[direction].outstanding() == 0)
        {
            self.waiting.clear();
            self.attempt(direction, span, regions)?;
        } else {
            self.start(regions)?;
            self.lanes[direction].wait((count - progress.complete[direction]) as usize)?;
        }
        progress.complete[direction] = count;
        Ok(())
    }

    fn route(&self, _: Direction, _: usize, _: usize) -> Route {
        self.route.clone()
    }
}
