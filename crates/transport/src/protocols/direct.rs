//! The single-copy protocol, which copies directly from the sender's buffer into the receiver's.
//!
//! In each direction, one rank is the initiator. It maps the peer's buffers, reads the peer's posted messages from a
//! shared ring, and passes matching sends and receives to a [`CopyBackend`]. The backend advances a shared counter when
//! the copies are done, which completes the messages on both ranks.
//!
//! With `PARTS = 2`, each message is split in half, and the other rank copies the second half.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Release};

use ferrybench_memory::{Buffer, Copies, MemoryKind, Place, Word};

use super::ring::{self, Payload, Reader, Writer};
use crate::error::{Error, Result};
use crate::fault::FaultKind;
use crate::link::{Direction, Duplex, Link, Progress, Route};
use crate::pair::{Gpus, Pair};
use crate::regions::{Regions, Span, Table};
use crate::run::Run;
use crate::settings::Settings;

/// The approximate cap on the bytes in one call to a backend. A backend reports messages only when the whole call is
/// done, so a larger call could look like a hang and hit the timeout.
const COMMAND_BYTES: usize = 2 << 30;

/// Performs copies in order, and keeps the number of completed messages in a counter that both ranks read.
pub(crate) trait Engine: Sized {
    /// The name of the transport that routes report for this backend.
    const TRANSPORT: &str;

    /// The message sizes above which the backend copies differently.
    const LIMITS: &[usize] = &[];

    /// Returns a few words for the user on how the backend copies.
    fn mechanism(pair: &Pair) -> &'static str;

    /// Returns text to append to the mechanism if `batch` messages of `len` bytes get special treatment.
    fn twist(_: Gpus, _len: usize, _batch: usize) -> Option<&'static str> {
        None
    }

    /// Creates a backend that reports to the given counter. `other` is this rank's backend for the opposite direction,
    /// if it has already created one.
    fn new(pair: &Pair, landed: Word, other: Option<&Self>) -> Result<Self>;

    /// Starts as many of the copies as the backend can accept now, and returns their number.
    fn start(&mut self, copies: &Copies) -> Result<usize>;

    /// Keeps the started copies going. The link calls this on every poll.
    fn tend(&mut self) -> Result<()> {
        Ok(())
    }

    /// Stops the backend's persistent kernel, if it has one, so that other processes can use the GPU.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }
}

/// A link that moves each message with one copy by the backend `E`, or with two half copies if `PARTS` is 2.
pub(crate) struct Direct<E, const PARTS: usize = 1> {
    parts: [Duplex<Lane<E>>; PARTS],
    route: Route,
    gpus: Gpus,
}

/// The state of one direction, for one part of each message.
struct Lane<E> {
    posted: VecDeque<Run>,
    role: Role<E>,
    driver: usize,
    /// The number of completed messages, in memory that both ranks share.
    landed: Word,
}

enum Role<E> {
    /// This rank only publishes its posted messages in the ring, and the peer copies them.
    Follow(Writer),
    /// This rank issues the copies.
    Drive(Driver<E>),
}

struct Driver<E> {
    engine: E,
    ring: Reader,
    /// The peer's oldest posted messages that have been read from the ring and not yet started.
    theirs: Option<Run>,
    /// The shared counter, if the `early-completion` fault is injected. It is then advanced as soon as copies start.
    raise_early: Option<Word>,
}

impl<E: Engine, const PARTS: usize> Direct<E, PARTS> {
    pub(crate) fn connect(pair: &Pair, settings: &Settings) -> Result<Self> {
        let parts: Vec<_> = (0..PARTS).map(|part| Lane::connect(pair, settings, part)).collect::<Result<_>>()?;
        let Ok(parts) = parts.try_into() else { unreachable!("one for each part") };
        let mechanism = format!("{}{}", E::mechanism(pair), if PARTS > 1 { ", half by each rank" } else { "" });
        let route =
            Route { local: matches!(pair.gpus(), Gpus::None | Gpus::Shared), ..pair.route(E::TRANSPORT, mechanism) };
        Ok(Self { parts, route, gpus: pair.gpus() })
    }

    fn lanes(&mut self) -> impl Iterator<Item = &mut Lane<E>> {
        self.parts.iter_mut().flat_map(|Duplex { send, receive }| [send, receive])
    }
}

impl<E: Engine> Lane<E> {
    fn connect(pair: &Pair, settings: &Settings, part: usize) -> Result<Duplex<Self>> {
        let (rings, counters) = (pair.share(ring::BYTES, None)?, pair.share(8, pair.gpu)?);
        let lane = |direction, other: Option<&E>| -> Result<_> {
            let (ring, landed) = (rings[direction].clone(), counters[direction].word(0));
            let drives = (pair.driver(direction) == pair.peer) == (part == 1);
            let role = if drives {
                let (counter, raise_early) = if settings.plants(FaultKind::EarlyCompletion) && pair.gpu.is_some() {
                    (Buffer::new(MemoryKind::Pinned, 8, pair.gpu)?.word(0), Some(landed.clone()))
                } else {
                    (landed.clone(), None)
                };
                Role::Drive(Driver {
                    engine: E::new(pair, counter, other)?,
                    ring: Reader::new(ring),
                    theirs: None,
                    raise_early,
                })
            } else {
                Role::Follow(Writer::new(ring))
            };
            Ok(Self { posted: VecDeque::new(), role, driver: pair.driver(direction), landed })
        };
        let send = lane(Direction::Send, None)?;
        let receive = lane(Direction::Receive, send.engine())?;
        Ok(Duplex { send, receive })
    }

    fn engine(&self) -> Option<&E> {
        if let Role::Drive(driver) = &self.role { Some(&driver.engine) } else { None }
    }
}

impl<E: Engine, const PARTS: usize> Link for Direct<E, PARTS> {
    #[inline]
    fn post(&mut self, direction: Direction, span: Span) {
        self.parts.iter_mut().for_each(|lanes| Run::append(&mut lanes[direction].posted, span));
    }

    #[inline]
    fn post_run(&mut self, direction: Direction, run: Run) {
        self.parts.iter_mut().for_each(|lanes| lanes[direction].posted.push_back(run));
    }

    fn advance(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        // Publish posted messages first, so that the peer can start its copies while this rank does its own.
        for Lane { posted, role, .. } in self.lanes() {
            while let (Role::Follow(ring), Some(run)) = (&mut *role, posted.front())
                && ring.push(0, &[run.encode()])
            {
                posted.pop_front();
            }
        }
        for direction in Direction::BOTH {
            for (part, lanes) in self.parts.iter_mut().enumerate() {
                if let Lane { posted, role: Role::Drive(driver), .. } = &mut lanes[direction] {
                    driver.drive(direction, posted, regions, (PARTS > 1).then_some(part))?;
                }
            }
            let landed = self.parts.iter().map(|lanes| lanes[direction].landed.load(Acquire));
            progress.complete[direction] = landed.min().unwrap_or_default();
        }
        Ok(())
    }

    fn route(&self, direction: Direction, len: usize, batch: usize) -> Route {
        let mechanism = format!("{}{}", self.route.mechanism, E::twist(self.gpus, len, batch).unwrap_or_default());
        Route { mechanism, driver: (PARTS == 1).then(|| self.parts[0][direction].driver), ..self.route.clone() }
    }

    fn limits(&self) -> Vec<usize> {
        E::LIMITS.into()
    }

    fn maps_peer(&self) -> bool {
        self.parts.iter().any(|lanes| lanes.send.engine().or(lanes.receive.engine()).is_some())
    }

    fn pause(&mut self) -> Result<()> {
        self.lanes().try_for_each(|lane| match &mut lane.role {
            Role::Drive(driver) => driver.engine.pause(),
            Role::Follow(_) => Ok(()),
        })
    }
}

impl<E: Engine> Driver<E> {
    /// Matches this rank's posted messages with the peer's, and starts their copies. `half` selects the half of each
    /// message to copy, if messages are split.
    #[inline]
    fn drive(
        &mut self,
        direction: Direction,
        posted: &mut VecDeque<Run>,
        regions: &Regions,
        half: Option<usize>,
    ) -> Result<()> {
        loop {
            // Reading the ring before this rank has posted its own side keeps that cache miss out of the timed path.
            self.theirs = self.theirs.or_else(|| self.ring.peek(0).map(|_| Run::decode(self.ring.take())));
            let (Some(ours), Some(theirs)) = (posted.front_mut(), &mut self.theirs) else { break };
            let (here, there) =
                ((ours.place(&regions.ours)?, ours.first.len), (theirs.place(&regions.theirs)?, theirs.first.len));
            let ((from, len), (to, room)) = if direction == Direction::Send { (here, there) } else { (there, here) };
            Error::match_lengths(len, room)?;

            let mut count = ours.count.min(theirs.count);
            if len.saturating_mul(count) > COMMAND_BYTES {
                count = COMMAND_BYTES.div_ceil(len);
            }
            let whole = Copies { to, from, len, count };
            let started = self.engine.start(&half.map_or(whole, |half| whole.halves()[half]))?;
            if let Some(counter) = &self.raise_early {
                counter.fetch_add(started as u64, Release);
            }
            if theirs.consume(started) {
                self.theirs = None;
            }
            if ours.consume(started) {
                posted.pop_front();
            }
            if started < count {
                break;
            }
        }
        self.engine.tend()
    }
}

impl Run {
    fn place<'a>(&self, table: &'a Table) -> Result<Place<'a>> {
        Ok(Place { stride: self.stride, ..table.place(self.first)? })
    }

    fn encode(&self) -> Payload {
        [self.first.region, self.first.offset, self.first.len, self.stride, self.count, 0, 0].map(|field| field as u64)
    }

    fn decode(payload: Payload) -> Self {
        let [region, offset, len, stride, count, ..] = payload.map(|field| field as usize);
        Self { first: Span { region, offset, len }, stride, count }
    }
}
