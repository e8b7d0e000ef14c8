//! Opens additional authenticated TCP connections between two ranks of a group, and selects the network that they use.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use ferrybench_system::Interface;
use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket};

use crate::door::{Caller, Door, Refusal, Token};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::stopwatch::Stopwatch;

/// The most addresses that a rank advertises.
const MOST_ADDRESSES: usize = 16;
/// The sleep between two polls of a listener.
pub(crate) const DOZE: Duration = Duration::from_millis(1);

/// The addresses and the token of a listener, which its rank sends to the peer over the control channel.
#[derive(Serialize, Deserialize)]
struct Invitation {
    addresses: Vec<SocketAddr>,
    token: Token,
}

/// A network interface that the user selected by name.
struct Chosen<'a> {
    name: &'a str,
    addresses: Vec<IpAddr>,
    /// Whether another interface is in the same subnet. If so, binding to an address does not keep packets on this one.
    has_twin: bool,
}

/// Returns this node's addresses other than loopback, with `port`, starting with the fastest interface.
pub(crate) fn own_addresses(port: u16) -> Result<Vec<SocketAddr>> {
    let outward = interfaces()?.into_iter().filter(|interface| !interface.address.is_loopback());
    Ok(outward.take(MOST_ADDRESSES).map(|interface| SocketAddr::new(interface.address, port)).collect())
}

/// Sorts a peer's addresses by how likely they are to reach it. Those in a subnet of this node come first. Those that
/// this node also has come last, because every node may have the same container bridge address.
pub(crate) fn by_promise(mut addresses: Vec<SocketAddr>, own: &[Interface]) -> Vec<SocketAddr> {
    addresses.sort_by_key(|address| {
        let any = |test: fn(&Interface, IpAddr) -> bool| own.iter().any(|interface| test(interface, address.ip()));
        (any(|interface, address| interface.address == address), !any(Interface::is_beside))
    });
    addresses
}

pub(crate) fn interfaces() -> Result<Vec<Interface>> {
    Interface::all().map_err(|error| Error::Unavailable(format!("cannot list the network interfaces: {error}")))
}

pub(crate) fn resolve(address: impl ToSocketAddrs, name: &str) -> Result<Vec<SocketAddr>> {
    let found =
        address.to_socket_addrs().map_err(|error| Error::Unavailable(format!("cannot look up {name}: {error}")));
    Ok(found?.collect())
}

impl Group {
    /// Opens a new TCP connection to `peer`, which must make the same call. It uses the first of these that applies:
    /// the named `interface`, the address given to `--listen` and `--connect`, loopback, or the fastest network that
    /// works.
    pub fn socket_to(&self, peer: usize, interface: Option<&str>) -> Result<TcpStream> {
        let chosen = self.agree(peer, interface.map(Chosen::find).transpose())?;
        let socket =
            if self.rank() < peer { self.await_call(peer, chosen.as_ref()) } else { self.call(peer, chosen.as_ref()) }?;
        socket.set_nodelay(true).map_err(Error::channel)?;
        Ok(socket)
    }

    /// Returns whether connections to `peer` go through loopback, whichever address they use.
    pub fn shares_network_with(&self, peer: usize) -> bool {
        self.node(self.rank()).shares_network(self.node(peer))
    }

    fn await_call(&self, peer: usize, chosen: Option<&Chosen>) -> Result<TcpStream> {
        let token = Token::random()?;
        let (mut door, addresses) = self.agree(peer, self.open_door(peer, chosen, &token))?;
        self.send(peer, &Invitation { addresses, token })?;
        // The peer sends a control message once it has connected or has tried every address.
        let (mut socket, mut stopwatch) = (None, Stopwatch::start());
        while !self.has_message(peer)? {
            socket = door.admit().map(|(_, socket)| socket).or(socket);
            if stopwatch.elapsed() > self.patience() {
                return Err(self.stalled(peer));
            }
            thread::sleep(DOZE);
        }
        self.agree(peer, Ok::<_, Error>(()))?;
        socket.map(Into::into).ok_or_else(|| Error::channel("a connection that the other rank made has not arrived"))
    }

    fn open_door(&self, peer: usize, chosen: Option<&Chosen>, token: &Token) -> Result<(Door, Vec<SocketAddr>)> {
        let near = self.shares_network_with(peer);
        let only = match (chosen, self.paired_at) {
            (Some(chosen), _) => Some(SocketAddr::new(chosen.addresses[0], 0)),
            // A firewall that allowed the first connection may block every other port.
            (None, Some(address)) => Some(address),
            (None, None) => near.then_some((Ipv4Addr::LOCALHOST, 0).into()),
        };
        let door = only.map_or_else(|| Door::open_wide(0, token), |address| Door::open(&address.into(), token));
        let door = door.and_then(|door| {
            // Check that a descriptor is free for the accept. Otherwise the peer would only see no answer.
            door.socket().try_clone()?;
            chosen.filter(|_| !near).map_or(Ok(()), |chosen| chosen.confine(door.socket())).map(|()| door)
        });
        let door = door.map_err(|error| Error::Unavailable(format!("cannot listen for a TCP connection: {error}")))?;
        let address = door.address()?;
        Ok((door, if only.is_some() { vec![address] } else { own_addresses(address.port())? }))
    }

    fn call(&self, peer: usize, chosen: Option<&Chosen>) -> Result<TcpStream> {
        self.agree(peer, Ok::<_, Error>(()))?;
        let Invitation { addresses, token } = self.receive(peer)?;
        let addresses = match self.paired_at {
            Some(address) if chosen.is_none() => vec![address],
            _ => by_promise(addresses, &interfaces()?),
        };
        let prepare = &|socket: &Socket, door: &SockAddr| {
            let Some(chosen) = chosen.filter(|_| !self.shares_network_with(peer)) else { return Ok(()) };
            let source = chosen.addresses.iter().find(|source| source.is_ipv4() == door.is_ipv4());
            socket.bind(&SocketAddr::new(*source.ok_or(io::ErrorKind::AddrNotAvailable)?, 0).into())?;
            chosen.confine(socket)
        };
        let doors: Vec<_> = addresses.into_iter().map(Into::into).collect();
        let start = Instant::now();
        let time_left = || self.patience().saturating_sub(start.elapsed());
        let refusals = loop {
            let caller = Caller { rank: self.rank(), token: &token, time_left: time_left(), prepare };
            let refusals = match caller.knock(&doors) {
                Ok((socket, _)) => return self.agree(peer, Ok::<_, Error>(socket.into())),
                Err(refusals) => refusals,
            };
            self.check()?;
            match refusals[..] {
                _ if time_left().is_zero() => return Err(self.stalled(peer)),
                // Within one node the listener can only be the peer's, which may be slow with hundreds of ranks.
                [(_, Refusal::NoDoor)] if self.shares_network_with(peer) => thread::sleep(DOZE),
                _ => break refusals,
            }
        };
        let refusals: Vec<_> = refusals.iter().map(|(place, refusal)| format!("{place}: {refusal}")).collect();
        let twins = chosen.is_some_and(|chosen| chosen.has_twin);
        let hint = if twins { "; interfaces in one subnet need arp_ignore=1 to be told apart" } else { "" };
        let why = format!("cannot reach rank {} over TCP ({}){hint}", self.name(peer), refusals.join("; "));
        // The peer may have stalled, so it gets only the rest of the timeout to answer.
        self.agree_within(peer, Err(why), time_left())
    }
}

impl<'a> Chosen<'a> {
    fn find(name: &'a str) -> Result<Self> {
        let (named, others): (Vec<_>, Vec<_>) = interfaces()?.into_iter().partition(|interface| interface.name == name);
        if named.is_empty() {
            let names: std::collections::BTreeSet<_> = others.into_iter().map(|interface| interface.name).collect();
            let names = Vec::from_iter(names).join(", ");
            return Err(Error::Unavailable(format!(
                "no network interface {name} is up and has an address; these are: {names}"
            )));
        }
        let addresses: Vec<_> = named.into_iter().map(|interface| interface.address).collect();
        let has_twin = others.iter().any(|other| addresses.iter().any(|&address| other.is_beside(address)));
        Ok(Self { name, addresses, has_twin })
    }

    /// Binds the socket to this interface with SO_BINDTODEVICE. Before Linux 5.7 that needs root, so a failure is an
    /// error only if another interface shares the subnet.
    fn confine(&self, socket: &Socket) -> io::Result<()> {
        socket.bind_device(Some(self.name.as_bytes())).or_else(|error| if self.has_twin { Err(error) } else { Ok(()) })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use socket2::{Domain, Type};

    use super::*;
    use crate::seat::Seat;

    #[test]
    fn connecting_to_a_stopped_rank_times_out_on_time() {
        let (timeout, promise) = (Duration::from_millis(800), Duration::from_secs(2));
        let ((first, second), (_alive, ended)) =
            (Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap(), mpsc::channel::<()>());
        thread::spawn(move || {
            let (group, token) = (Group::new(Seat::new(0, 2).with_socket(first), timeout).unwrap(), Token::new("any"));
            let (_door, addresses) = group.agree(1, group.open_door(1, None, &token)).unwrap();
            group.send(1, &Invitation { addresses, token }).unwrap();
            let _ = ended.recv();
        });
        let (group, start) = (Group::new(Seat::guest(1, 2, second), timeout).unwrap(), Instant::now());
        assert!(matches!(group.call(0, None), Err(Error::Stalled { rank: 0, .. })));
        assert!((timeout..timeout + promise).contains(&start.elapsed()), "{:?}", start.elapsed());
    }

    #[test]
    fn a_shared_subnet_is_tried_first_and_an_address_of_our_own_last() {
        let own = [[192, 0, 2, 1], [198, 51, 100, 2]].map(|address| Interface {
            name: "any".into(),
            address: address.into(),
            prefix: 24,
            megabits: None,
        });
        let [bridge, routed, beside] = ["192.0.2.1:5", "203.0.113.1:5", "198.51.100.1:5"].map(|at| at.parse().unwrap());
        assert_eq!(by_promise(vec![bridge, routed, beside], &own), [beside, routed, bridge]);
    }
}
