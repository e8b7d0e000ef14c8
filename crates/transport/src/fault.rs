//! Faults planted on purpose, to show that the checks catch them.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::connection::Regions;
use crate::error::Result;
use crate::link::{Direction, Link, Progress, Route, Span};

/// Something that a faulty transport would do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// Flips a bit in the middle of a message.
    Flip(Target),
    /// Flips a bit in the byte after a message.
    Overrun(Target),
    /// Reports a GPU's copy as complete as soon as it is queued. The protocols plant this one
    /// themselves, because only they know that moment.
    EarlyCompletion,
}

/// The rank that receives the damaged message, and which of its receives that is, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    rank: usize,
    receive: u64,
}

impl FromStr for Fault {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let target =
            |rank: &str, receive: &str| Some(Target { rank: rank.parse().ok()?, receive: receive.parse().ok()? });
        let fault = match text.split(':').collect::<Vec<_>>()[..] {
            ["flip", rank, receive] => target(rank, receive).map(Self::Flip),
            ["overrun", rank, receive] => target(rank, receive).map(Self::Overrun),
            ["early-completion"] => Some(Self::EarlyCompletion),
            _ => None,
        };
        fault.ok_or("expected flip:RANK:RECEIVE, overrun:RANK:RECEIVE or early-completion")
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Flip(Target { rank, receive }) => write!(out, "flip:{rank}:{receive}"),
            Self::Overrun(Target { rank, receive }) => write!(out, "overrun:{rank}:{receive}"),
            Self::EarlyCompletion => write!(out, "early-completion"),
        }
    }
}

impl Fault {
    /// Makes any link of `rank` do this damage.
    pub(crate) fn wrap(self, link: Box<dyn Link>, rank: usize) -> Box<dyn Link> {
        let (target, byte): (Target, fn(usize) -> usize) = match self {
            Self::Flip(target) if target.rank == rank => (target, |len| len / 2),
            Self::Overrun(target) if target.rank == rank => (target, |len| len),
            _ => return link,
        };
        Box::new(Faulty { link, victim: target.receive, byte, outstanding: VecDeque::new(), received: 0 })
    }
}

struct Faulty {
    link: Box<dyn Link>,
    victim: u64,
    /// The byte to damage, given the message's length.
    byte: fn(usize) -> usize,
    outstanding: VecDeque<Span>,
    received: u64,
}

impl Link for Faulty {
    fn post(&mut self, direction: Direction, span: Span) {
        if direction == Direction::Receive {
            self.outstanding.push_back(span);
        }
        self.link.post(direction, span);
    }

    fn advance(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        self.link.advance(regions, progress)?;
        for span in self.outstanding.drain(..(progress.complete.receive - self.received) as usize) {
            if self.received == self.victim {
                let (buffer, offset) = (regions.ours.buffer(span.region)?, span.offset + (self.byte)(span.len));
                let mut byte = [0];
                buffer.read(offset, &mut byte)?;
                buffer.write(offset, &[byte[0] ^ 0x10])?;
            }
            self.received += 1;
        }
        Ok(())
    }

    fn route(&self, direction: Direction, len: usize, batch: usize) -> Route {
        self.link.route(direction, len, batch)
    }

    fn maps_peer(&self) -> bool {
        self.link.maps_peer()
    }

    fn pause(&mut self) -> Result<()> {
        self.link.pause()
    }
}
