//! The `tcp` transport, for host buffers over one socket. Each message is a header with its length, then its payload.
//!
//! A rank reads only the messages for which it has posted receives, and reads them directly into their destinations.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::TcpStream;

use ferrybench_memory::{Buffer, MemoryKind, Pieces};
use ferrybench_system::Interface;

use crate::account::Adapter;
use crate::error::{Error, Result};
use crate::link::{Direction, Duplex, Link, Progress, Route};
use crate::pair::{Pair, refused};
use crate::regions::{Regions, Span};
use crate::settings::Settings;

const NAME: &str = "tcp";
const LENGTH: usize = size_of::<u64>();
/// The header size of a large message. With an 8-byte header, the payload would lie 8 bytes further into a page in the
/// socket than in its buffer, which makes the kernel's copy several times slower on AMD Zen 4.
const PADDED: usize = 64;
/// The smallest message, in bytes, that gets a padded header.
const LONG: usize = 2048;
/// The most messages in one system call. Each needs one I/O vector for its header and one for its payload.
const BATCH: usize = Pieces::CAPACITY / 2;

pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    pair.require_host(NAME, "--transport staged --link tcp")?;
    Ok(Box::new(Tcp::connect(pair, settings)?))
}

pub(super) struct Tcp {
    socket: TcpStream,
    lanes: Duplex<Lane>,
    route: Route,
}

struct Lane {
    posted: VecDeque<Span>,
    /// The headers of the messages in flight, indexed by message number modulo `MAX_MESSAGES_PER_CALL`.
    headers: Buffer,
    /// The bytes of the first posted message, including its header, that have been transferred.
    partial: usize,
    complete: u64,
}

impl Tcp {
    pub(super) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Self> {
        let socket = pair.group.socket_to(pair.peer, settings.nic(pair.group.rank())).map_err(refused)?;
        let address = socket.local_addr()?.ip().to_canonical();
        let interface = Interface::all()?.into_iter().find(|interface| interface.address == address);
        let adapter = interface.filter(|_| !address.is_loopback()).map(|interface| {
            let gigabits = interface.megabits.map(|megabits| f64::from(megabits) / 1000.0);
            let speed = gigabits.map(|gigabits| format!(", {gigabits} Gb/s")).unwrap_or_default();
            let gigabits = gigabits.filter(|_| interface.is_hardware());
            Adapter { name: interface.name, details: format!("TCP from {address}{speed}"), gigabits }
        });
        let looped = pair.group.shares_network_with(pair.peer);
        pair.account.adapter = adapter.filter(|_| !looped);
        if looped {
            // Loopback has no congestion, and BBR's pacing costs 20% of the bandwidth. If the kernel rejects Reno, the
            // default stays.
            let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
        }

        let lanes = Duplex::try_from_fn(|_| {
            let headers = Buffer::new(MemoryKind::Pageable, BATCH * PADDED, None)?;
            Ok(Lane { posted: VecDeque::new(), headers, partial: 0, complete: 0 })
        })?;
        Ok(Self { socket, lanes, route: pair.route(NAME, if looped { "a loopback socket" } else { "a socket" }) })
    }
}

impl Link for Tcp {
    fn post(&mut self, direction: Direction, span: Span) {
        self.lanes[direction].posted.push_back(span);
    }

    fn advance(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        for direction in Direction::BOTH {
            let lane = &mut self.lanes[direction];
            if !lane.posted.is_empty() {
                let moved = lane.transfer(&self.socket, direction, regions)?;
                progress.activity += moved as u64;
                lane.partial += moved;
                lane.retire()?;
            }
            progress.complete[direction] = lane.complete;
        }
        Ok(())
    }

    fn route(&self, _: Direction, _: usize, _: usize) -> Route {
        self.route.clone()
    }

    fn limits(&self) -> Vec<usize> {
        vec![LONG - 1]
    }
}

impl Lane {
    /// Sends or receives as much as the socket allows without blocking, and returns the number of bytes.
    fn transfer(&self, socket: &TcpStream, direction: Direction, regions: &Regions) -> Result<usize> {
        let mut pieces = Pieces::skipping(self.partial);
        for (number, span) in (self.complete..).zip(&self.posted).take(BATCH) {
            if direction == Direction::Send {
                self.headers.write(header_offset(number), &(span.len as u64).to_le_bytes())?;
            }
            pieces.push(&self.headers, header_offset(number), header_len(span));
            pieces.push(regions.ours.get(span.region)?, span.offset, span.len);
        }
        match if direction == Direction::Send { pieces.send(socket) } else { pieces.receive(socket) } {
            Ok(0) => Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
            moved => Ok(moved?),
        }
    }

    /// Checks the length in each transferred header, and completes the messages that have been transferred in full.
    fn retire(&mut self) -> Result<()> {
        while let Some(span) = self.posted.front().filter(|_| self.partial >= LENGTH) {
            let mut header = [0; LENGTH];
            self.headers.read(header_offset(self.complete), &mut header)?;
            Error::match_lengths(u64::from_le_bytes(header) as usize, span.len)?;
            let Some(rest) = self.partial.checked_sub(header_len(span) + span.len) else { break };
            self.partial = rest;
            self.posted.pop_front();
            self.complete += 1;
        }
        Ok(())
    }
}

fn header_offset(number: u64) -> usize {
    number as usize % BATCH * PADDED
}

fn header_len(span: &Span) -> usize {
    if span.len < LONG { LENGTH } else { PADDED }
}
