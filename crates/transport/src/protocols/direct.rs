//! One copy, straight from the sender's buffer into the receiver's.
//!
//! In each direction one rank drives: it maps the other's buffers, learns from a ring what the other
//! has posted, and gives the matching pairs to an [`Engine`]. The engine raises a shared counter when
//! they have landed, which completes them on both ranks.
//!
//! In two parts, each message is halved, and the other rank drives its second half.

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

/// An engine counts messages only once all that it was given have landed, and the deadline sees no other progress.
const COMMAND_BYTES: usize = 2 << 30;

/// Something that copies, in order, and counts the messages that have landed in a word.
pub(crate) trait Engine: Sized {
    /// The transport's name.
    const TRANSPORT: &str;

    /// The lengths above which it handles a message differently.
    const LIMITS: &[usize] = &[];

    /// How it moves messages.
    fn mechanism(pair: &Pair) -> &'static str;

    /// What it does differently for `batch` messages of `len` bytes.
    fn twist(_: Gpus, _len: usize, _batch: usize) -> Option<&'static str> {
        None
    }

    /// `other` is the one that this rank has made before it, if any.
    fn new(pair: &Pair, landed: Word, other: Option<&Self>) -> Result<Self>;

    /// Starts as many of the copies as it can take now, and returns how many that was.
    fn start(&mut self, copies: &Copies) -> Result<usize>;

    /// Keeps what was started going.
    fn tend(&mut self) -> Result<()> {
        Ok(())
    }

    /// Leaves the GPU to others.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct Direct<E, const PARTS: usize = 1> {
    parts: [Duplex<Lane<E>>; PARTS],
    route: Route,
    gpus: Gpus,
}

struct Lane<E> {
    posted: VecDeque<Run>,
    role: Role<E>,
    driver: usize,
    landed: Word,
}

enum Role<E> {
    Follow(Writer),
    Drive(Driver<E>),
}

struct Driver<E> {
    engine: E,
    ring: Reader,
    theirs: Option<Run>,
    /// The shared counter, when an early completion is planted.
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
        // The peer hears of its work before this rank gets busy with its own.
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
    #[inline]
    fn drive(
        &mut self,
        direction: Direction,
        posted: &mut VecDeque<Run>,
        regions: &Regions,
        half: Option<usize>,
    ) -> Result<()> {
        loop {
            // Reading ahead, before this rank has posted its half, takes the cache miss off the clock.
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
