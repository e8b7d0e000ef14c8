//! The `tcp` transport, for host buffers over one socket. Each message is a header with its length, then its payload.
//!
//! A rank reads only the messages for which it has posted receives, and reads them directly into their destinations.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::TcpStream;

use ferrybench_memory::{Buffer, IoVecs, MemoryKind};
use ferrybench_record::PathKind;
use ferrybench_system::Interface;

use crate::error::{Error, Result};
use crate::link::{Direction, Link, PerDirection, Progress, Route};
use crate::pair_setup::PairSetup;
use crate::path_info::NicInfo;
use crate::regions::{Regions, Span};
use crate::settings::TCP;
use crate::transport_info::{TransportInfo, host_buffers, one_node_one_gpu};

pub(super) const INFO: TransportInfo = TransportInfo {
    serves: host_buffers,
    tested_on: one_node_one_gpu,
    ..TransportInfo::new(TCP, PathKind::Socket, connect)
};

const LENGTH_BYTES: usize = size_of::<u64>();
/// The header size of a large message. With an 8-byte header, the payload's offset within a page would be 8 bytes
/// higher in the socket's buffer than in the user's. That makes the Linux kernel's copy several times slower on AMD Zen
/// 4.
const PADDED_HEADER_BYTES: usize = 64;
/// The smallest message, in bytes, that gets a padded header.
const MIN_PADDED_MESSAGE_BYTES: usize = 2048;
/// The most messages in one system call. Each needs one I/O vector for its header and one for its payload.
const MAX_MESSAGES_PER_CALL: usize = IoVecs::CAPACITY / 2;

fn connect(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    pair.require_host(INFO.name, "--transport staged --link tcp")?;
    connect_host_link(pair)
}

struct TcpLink {
    socket: TcpStream,
    states: PerDirection<DirectionState>,
    route: Route,
}

struct DirectionState {
    posted: VecDeque<Span>,
    /// The headers of the messages in flight, indexed by message number modulo `MAX_MESSAGES_PER_CALL`.
    headers: Buffer,
    /// The bytes of the first posted message, including its header, that have been transferred.
    partial: usize,
    complete: u64,
}

/// Connects a TCP link for host memory, whatever kind the ranks' own buffers are. Staged chunks use this too.
pub(super) fn connect_host_link(pair: &mut PairSetup) -> Result<Box<dyn Link>> {
    let socket = pair.group.connect_tcp(pair.peer, pair.nic()).map_err(Error::from_collective)?;
    let is_loopback = pair.group.shares_network_with(pair.peer);
    pair.path_info.nic = describe_nic(&socket)?.filter(|_| !is_loopback);
    if is_loopback {
        // Loopback has no congestion, and BBR's pacing costs 20% of the bandwidth. If the kernel rejects Reno, the
        // default stays.
        let _ = rustix::net::sockopt::set_tcp_congestion(&socket, "reno");
    }
    let states = PerDirection::try_from_fn(|_| {
        let headers = Buffer::new(MemoryKind::Pageable, MAX_MESSAGES_PER_CALL * PADDED_HEADER_BYTES, None)?;
        Ok(DirectionState { posted: VecDeque::new(), headers, partial: 0, complete: 0 })
    })?;
    let route = INFO.route(pair, if is_loopback { "a loopback socket" } else { "a socket" });
    Ok(Box::new(TcpLink { socket, states, route }))
}

/// Returns the interface that has the socket's local address, unless that is a loopback address.
fn describe_nic(socket: &TcpStream) -> Result<Option<NicInfo>> {
    let address = socket.local_addr()?.ip().to_canonical();
    let interface = Interface::all()?.into_iter().find(|interface| interface.address == address);
    Ok(interface.filter(|_| !address.is_loopback()).map(|interface| {
        let gigabits = interface.megabits.map(|megabits| f64::from(megabits) / 1000.0);
        let speed = gigabits.map(|gigabits| format!(", {gigabits} Gb/s")).unwrap_or_default();
        let gigabits = gigabits.filter(|_| interface.is_hardware());
        NicInfo { name: interface.name, details: format!("TCP from {address}{speed}"), gigabits }
    }))
}

impl Link for TcpLink {
    fn post(&mut self, direction: Direction, span: Span) {
        self.states[direction].posted.push_back(span);
    }

    fn progress(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()> {
        for direction in Direction::BOTH {
            let state = &mut self.states[direction];
            if !state.posted.is_empty() {
                let moved = state.transfer(&self.socket, direction, regions)?;
                progress.activity += moved as u64;
                state.partial += moved;
                state.complete_messages()?;
            }
            progress.complete[direction] = state.complete;
        }
        Ok(())
    }

    fn route(&self, _: Direction, _: usize, _: usize) -> Route {
        self.route.clone()
    }

    fn protocol_thresholds(&self) -> Vec<usize> {
        vec![MIN_PADDED_MESSAGE_BYTES - 1]
    }
}

impl DirectionState {
    /// Sends or receives as much as the socket allows without blocking, and returns the number of bytes.
    fn transfer(&self, socket: &TcpStream, direction: Direction, regions: &Regions) -> Result<usize> {
        let mut io_vecs = IoVecs::skipping(self.partial);
        for (number, span) in (self.complete..).zip(&self.posted).take(MAX_MESSAGES_PER_CALL) {
            if direction == Direction::Send {
                self.headers.write(header_offset(number), &(span.len as u64).to_le_bytes())?;
            }
            io_vecs.push(&self.headers, header_offset(number), header_len(span));
            io_vecs.push(regions.local.get(span.region)?, span.offset, span.len);
        }
        match if direction == Direction::Send { io_vecs.send(socket) } else { io_vecs.receive(socket) } {
            Ok(0) => Err(io::Error::from(ErrorKind::UnexpectedEof).into()),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
            moved => Ok(moved?),
        }
    }

    /// Checks the length in each transferred header, and completes the messages that have been transferred in full.
    fn complete_messages(&mut self) -> Result<()> {
        while let Some(span) = self.posted.front().filter(|_| self.partial >= LENGTH_BYTES) {
            let mut header = [0; LENGTH_BYTES];
            self.headers.read(header_offset(self.complete), &mut header)?;
            Error::check_lengths(u64::from_le_bytes(header) as usize, span.len)?;
            let Some(rest) = self.partial.checked_sub(header_len(span) + span.len) else { break };
            self.partial = rest;
            self.posted.pop_front();
            self.complete += 1;
        }
        Ok(())
    }
}

fn header_offset(number: u64) -> usize {
    number as usize % MAX_MESSAGES_PER_CALL * PADDED_HEADER_BYTES
}

fn header_len(span: &Span) -> usize {
    if span.len < MIN_PADDED_MESSAGE_BYTES { LENGTH_BYTES } else { PADDED_HEADER_BYTES }
}
