//! Host messages so short that they travel in the cache line that announces them.

use std::collections::VecDeque;

use super::ring::{self, Payload, Reader, Writer};
use crate::connection::Regions;
use crate::error::{Error, Result};
use crate::link::{Direction, Duplex, Link, Progress, Route, Span};
use crate::pair::Pair;

/// The longest message.
pub(crate) const LIMIT: usize = size_of::<Payload>();

pub(crate) struct Inline {
    writer: Writer,
    reader: Reader,
    posted: Duplex<VecDeque<Span>>,
    complete: Duplex<u64>,
    route: Route,
}

impl Inline {
    pub(crate) fn connect(pair: &Pair, route: Route) -> Result<Self> {
        let rings = pair.share(ring::BYTES, None)?;
        let (writer, reader) = (Writer::new(rings.send), Reader::new(rings.receive));
        Ok(Self { writer, reader, posted: Duplex::default(), complete: Duplex::default(), route })
    }
}

impl Link for Inline {
    fn post(&mut self, direction: Direction, span: Span) {
        self.posted[direction].push_back(span);
    }

    fn advance(&mut self, regions: &Regions) -> Result<Progress> {
        while let Some(span) = self.posted.send.front() {
            let mut payload = Payload::default();
            regions
                .ours
                .buffer(span.region)?
                .read(span.offset, &mut bytemuck::bytes_of_mut(&mut payload)[..span.len])?;
            if !self.writer.push(span.len as u8, &payload) {
                break;
            }
            self.posted.send.pop_front();
            self.complete.send += 1;
        }
        while let Some(span) = self.posted.receive.front()
            && let Some((len, payload)) = self.reader.pop()
        {
            Error::match_lengths(len.into(), span.len)?;
            regions.ours.buffer(span.region)?.write(span.offset, &bytemuck::bytes_of(&payload)[..span.len])?;
            self.posted.receive.pop_front();
            self.complete.receive += 1;
        }
        Ok(Progress { complete: self.complete, activity: 0 })
    }

    fn route(&self, _: Direction, _: usize, _: usize) -> Route {
        self.route.clone()
    }
}
