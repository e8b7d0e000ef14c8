//! How ranks that something else started find each other. Rank 0 opens a door, and the others knock.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use socket2::{SockAddr, Socket};

use crate::door::{Caller, Door, Refusal, Token, local_address};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::launcher::{Job, Launcher, Mpi, Service};
use crate::seat::{self, Seat};
use crate::sockets::{DOZE, by_promise, interfaces, own_addresses, resolve};
use crate::stopwatch::Stopwatch;

/// Holds the token where no option gives it.
pub const TOKEN_VARIABLE: &str = "FERRY_TOKEN";
/// Where a port that ranks work out for themselves lies: below those that Linux hands out.
const PORTS: std::ops::Range<u16> = 20_000..32_000;
/// How many ports from there on may be taken.
const SPARE_PORTS: u16 = 8;
const BETWEEN_KNOCKS: Duration = Duration::from_millis(50);

/// What a command line says about meeting.
pub struct Meeting<'a> {
    /// Which of two shells this is, if it is one.
    pub shell: Option<Shell>,
    /// The secret, if the user gave one.
    pub token: Option<Token>,
    /// How long a wait may be without progress.
    pub timeout: Duration,
    /// Told where a listening shell listens, and its token if it made one.
    pub on_listening: &'a dyn Fn(SocketAddr, Option<&Token>),
    /// Told why a rank failed to meet the others, before a launcher ends them all for it.
    pub on_failure: &'a dyn Fn(&Error) -> u8,
}

/// One of two programs that were started by hand, with an `ADDR:PORT`.
#[derive(Clone)]
pub enum Shell {
    /// Rank 0.
    Listen(String),
    /// Rank 1.
    Connect(String),
}

impl Meeting<'_> {
    /// Joins the other ranks, unless this process was started alone. On failure, returns the exit code
    /// that `on_failure` gave.
    pub fn hold(&self) -> std::result::Result<Option<Group>, u8> {
        self.hold_by(|launcher| self.seat(launcher)?.map(|seat| Group::new(seat, self.timeout)).transpose())
    }

    /// Likewise, through an MPI that has started. A launcher serves one client for each rank, once.
    pub fn hold_through(&self, mpi: &'static dyn Mpi) -> std::result::Result<Option<Group>, u8> {
        self.hold_by(|launcher| {
            let (one_node, local_rank) = Job::here().map(|job| (job.one_node, job.local_rank)).unwrap_or_default();
            let seat = self.by_invitation(launcher.insert(Launcher::Mpi(mpi)), mpi.place(), one_node)?;
            Group::new(Seat { local_rank, ..seat }, self.timeout).map(Some)
        })
    }

    fn hold_by(
        &self,
        meet: impl FnOnce(&mut Option<Launcher>) -> Result<Option<Group>>,
    ) -> std::result::Result<Option<Group>, u8> {
        let mut launcher = None;
        match meet(&mut launcher) {
            Ok(None) => {
                launcher.into_iter().for_each(|launcher| launcher.finish(0));
                Ok(None)
            }
            Ok(Some(group)) => Ok(Some(group.under(launcher))),
            Err(error) => {
                let code = (self.on_failure)(&error);
                // A step's other tasks may be the user's shells, which never meant to be ranks.
                let service = launcher.filter(|launcher| !matches!(launcher, Launcher::Step(_)));
                service.into_iter().for_each(|launcher| launcher.abort(code));
                Err(code)
            }
        }
    }

    fn seat(&self, launcher: &mut Option<Launcher>) -> Result<Option<Seat>> {
        if let Some(seat) = seat::inherited_seat()? {
            return Ok(Some(seat));
        }
        match (&self.shell, Job::here()) {
            (Some(Shell::Listen(address)), _) => self.listen(address).map(Some),
            (Some(Shell::Connect(address)), _) => self.connect(address).map(Some),
            (None, Some(job)) => {
                let seat = self.in_job(&job, launcher).map_err(|error| match error {
                    Error::Unmet(why) => {
                        Error::Unmet(format!("{why}. Under {}, every task has to run this, once", job.kind))
                    }
                    other => other,
                })?;
                Ok(seat.map(|seat| Seat { local_rank: job.local_rank, ..seat }))
            }
            (None, None) => Ok(None),
        }
    }

    fn listen(&self, address: &str) -> Result<Seat> {
        let token = self.token.clone().map_or_else(Token::random, Ok)?;
        let door = first_open(resolve(address, address)?, |resolved| Door::open(&resolved.into(), &token));
        let door = door.map_err(|error| Error::Unavailable(format!("cannot listen on {address}: {error}")))?;
        let address = door.address()?;
        (self.on_listening)(address, self.token.is_none().then_some(&token));
        Ok(Seat { paired_at: Some(address), ..self.admit_all(door, 2)? })
    }

    fn connect(&self, address: &str) -> Result<Seat> {
        let missing = || Error::Usage(format!("--connect needs the listener's token, in --token or {TOKEN_VARIABLE}"));
        let token = self.token.as_ref().ok_or_else(missing)?;
        let doors: Vec<_> = resolve(address, address)?.into_iter().map(Into::into).collect();
        let (socket, door) = self.knock_until_in(&doors, 1, token, true)?;
        Ok(Seat { paired_at: door.as_socket(), ..Seat::guest(1, 2, socket) })
    }

    fn in_job(&self, job: &Job, launcher: &mut Option<Launcher>) -> Result<Option<Seat>> {
        match &job.service {
            Service::None { hosts, job: name, step } => {
                *launcher = step.clone().map(Launcher::Step);
                return self.by_convention(job, hosts, name).map(Some);
            }
            Service::Unusable(why) => return Err(Error::Unavailable(why.clone())),
            _ => {}
        }
        let Some((opened, size)) = Launcher::open(job, self.timeout)? else { return Ok(None) };
        let launcher = launcher.insert(opened);
        (size > 1).then(|| self.by_invitation(launcher, (job.rank, size), job.one_node)).transpose()
    }

    /// Rank 0 tells the others where its door is, through the launcher.
    fn by_invitation(&self, launcher: &mut Launcher, (rank, size): (usize, usize), one_node: bool) -> Result<Seat> {
        if rank == 0 {
            let (door, invitation) = invite(one_node)?;
            launcher.broadcast(0, invitation, self.timeout)?;
            return self.admit_all(door, size);
        }
        let (token, doors) = read_invitation(&launcher.broadcast(rank, String::new(), self.timeout)?)?;
        Ok(Seat::guest(rank, size, self.knock_until_in(&doors, rank, &token, false)?.0))
    }

    /// With no service to ask, every rank works out the same address from the job's `name`.
    fn by_convention(&self, job: &Job, hosts: &[String], name: &str) -> Result<Seat> {
        let (size, token) = (job.size.unwrap_or(1), self.token.clone().unwrap_or_else(|| Token::new(name)));
        let number = u64::from_le_bytes(*Sha256::digest(name).first_chunk().expect("a long digest"));
        let first = PORTS.start + (number % PORTS.len() as u64) as u16;
        let (local, ports) = (local_address(&format!("{number:016x}")), first..first + SPARE_PORTS);
        let guessable = !job.one_node && self.token.is_none();
        if job.rank == 0 {
            let door = if job.one_node {
                Door::open(&local, &token)
            } else {
                first_open(ports, |port| Door::open_wide(port, &token))
            };
            return Ok(Seat { guessable, ..self.admit_all(door.map_err(cannot_listen)?, size)? });
        }
        let doors = if job.one_node {
            vec![local]
        } else {
            let hosts = hosts.iter().map(|host| resolve((&**host, 0), &format!("the job's host {host}")));
            let hosts = hosts.collect::<Result<Vec<_>>>()?.concat();
            ports.flat_map(|port| hosts.iter().map(move |host| SocketAddr::new(host.ip(), port).into())).collect()
        };
        Ok(Seat::guest(job.rank, size, self.knock_until_in(&doors, job.rank, &token, false)?.0))
    }

    fn admit_all(&self, mut door: Door, size: usize) -> Result<Seat> {
        let (mut seat, mut stopwatch) = (Seat::host(size), Stopwatch::start());
        while let Some(absent) = (1..size).find(|&rank| seat.sockets[rank].is_none()) {
            match door.admit() {
                Some((rank, socket)) if (1..size).contains(&rank) => _ = seat.sockets[rank].get_or_insert(socket),
                _ if stopwatch.elapsed() > self.timeout => {
                    let place =
                        door.address().map(|address| format!(" to port {}", address.port())).unwrap_or_default();
                    let hint = match door.wrong_tokens {
                        0 if place.is_empty() => "it may not have been started",
                        0 => "it may not have been started, or a firewall keeps it out",
                        _ => "a caller had another token",
                    };
                    let seconds = self.timeout.as_secs_f64();
                    return Err(Error::Unmet(format!(
                        "rank {absent} of {size} did not connect{place} within {seconds} s (--timeout); {hint}"
                    )));
                }
                _ => thread::sleep(DOZE),
            }
        }
        Ok(seat)
    }

    /// Rank 0 may not be listening yet. Unless the user `named` the door, one with another token is another job's.
    fn knock_until_in(
        &self,
        doors: &[SockAddr],
        rank: usize,
        token: &Token,
        named: bool,
    ) -> Result<(Socket, SockAddr)> {
        let start = Instant::now();
        let telling = loop {
            let caller = Caller { time_left: self.timeout.saturating_sub(start.elapsed()), ..Caller::new(rank, token) };
            let refusals = match caller.knock(doors) {
                Ok(admitted) => return Ok(admitted),
                Err(refusals) => refusals,
            };
            let is_wrong_token = |refusal: &Refusal| matches!(refusal, Refusal::WrongToken);
            let telling = refusals.into_iter().min_by_key(|(_, refusal)| !is_wrong_token(refusal));
            match telling {
                Some((place, refusal)) if named && is_wrong_token(&refusal) => {
                    return Err(Error::Usage(format!("{place}: {refusal}")));
                }
                _ if start.elapsed() > self.timeout => break telling,
                _ => thread::sleep(BETWEEN_KNOCKS),
            }
        };
        let why = telling.map_or("its node has no address".into(), |(place, refusal)| format!("{place}: {refusal}"));
        let seconds = self.timeout.as_secs_f64();
        Err(Error::Unmet(format!("rank {rank} did not reach rank 0 within {seconds} s (--timeout): {why}")))
    }
}

/// The first of `places` that `open` succeeds at, or else its last error.
fn first_open<T>(places: impl IntoIterator<Item = T>, open: impl Fn(T) -> io::Result<Door>) -> io::Result<Door> {
    let mut door = Err(ErrorKind::AddrNotAvailable.into());
    for place in places {
        door = door.or_else(|_| open(place));
    }
    door
}

fn cannot_listen(error: io::Error) -> Error {
    Error::Unavailable(format!("cannot listen for the other ranks: {error}"))
}

/// Opens a door, and writes down its token and then its local name or its addresses.
fn invite(one_node: bool) -> Result<(Door, String)> {
    let token = Token::random()?;
    let (door, places) = if one_node {
        let name = Token::random()?.reveal().to_owned();
        (Door::open(&local_address(&name), &token).map_err(cannot_listen)?, vec![name])
    } else {
        let door = Door::open_wide(0, &token).map_err(cannot_listen)?;
        let port = door.address()?.port();
        // The launcher has not said that the ranks are apart, either.
        let addresses = own_addresses(port)?.into_iter().chain([SocketAddr::from(([127, 0, 0, 1], port))]);
        (door, addresses.map(|address| address.to_string()).collect())
    };
    Ok((door, format!("{},{}", token.reveal(), places.join(","))))
}

fn read_invitation(text: &str) -> Result<(Token, Vec<SockAddr>)> {
    let (token, places) = text.split_once(',').ok_or_else(|| Error::channel("the launcher garbled a message"))?;
    let doors = match places.split(',').map(str::parse).collect() {
        Ok(addresses) => by_promise(addresses, &interfaces()?).into_iter().map(Into::into).collect(),
        Err(_) => vec![local_address(places.get(..32).unwrap_or_default())],
    };
    Ok((Token::new(token), doors))
}
