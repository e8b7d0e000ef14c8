//! Connects ranks that a launcher, the user or a parent process has started, and forms their [`Group`]. Unless the
//! sockets are inherited, rank 0 listens and the other ranks connect to it.

mod convention;

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use socket2::{SockAddr, Socket};

use crate::channel::Frame;
use crate::door::{Caller, Door, Refusal, Token, local_address};
use crate::error::{Error, Result};
use crate::group::Group;
use crate::launcher::{Job, Launcher, Mpi, Service};
use crate::seat::{self, Seat};
use crate::secret::JobSecret;
use crate::sockets::{DOZE, by_promise, interfaces, own_addresses, resolve};
use crate::stopwatch::Stopwatch;

/// The environment variable that supplies the token when `--token` is not given.
pub const TOKEN_VARIABLE: &str = "FERRY_TOKEN";
const BETWEEN_KNOCKS: Duration = Duration::from_millis(50);
/// How long ranks keep trying after they learn that they have different secrets. Anyone who knows the public job ID can
/// claim a mismatch, and must not be able to end the job while the real rank is about to connect.
const AFTER_MISMATCH: Duration = Duration::from_secs(2);

/// The command-line settings and callbacks with which a rank connects to the others.
pub struct Meeting<'a> {
    /// This process's role, if the user gave `--listen` or `--connect`.
    pub shell: Option<Shell>,
    /// The token that the user gave, if any.
    pub token: Option<Token>,
    /// How long any wait may last without progress.
    pub timeout: Duration,
    /// Called under `--listen` with the listening address, and with the token if this process generated it.
    pub on_listening: &'a dyn Fn(SocketAddr, Option<&Token>),
    /// Reports a failure to connect and returns the exit code. It is called before the launcher is asked to abort the
    /// job.
    pub on_failure: &'a dyn Fn(&Error) -> u8,
}

/// The role of one of two processes that the user started by hand, with its `ADDR:PORT`.
#[derive(Clone)]
pub enum Shell {
    /// Rank 0, which listens on this address.
    Listen(String),
    /// Rank 1, which connects to this address.
    Connect(String),
}

/// What a rank does when a listener rejects its token.
#[derive(Clone, Copy)]
enum WrongToken<'a> {
    /// Fail at once. The user named this listener, so the token is wrong.
    Fatal,
    /// Keep trying, because the listener belongs to another job.
    OtherJob,
    /// Repeat the handshake with the job ID, to learn whether the listener belongs to this job.
    Ask(&'a JobSecret),
}

impl Meeting<'_> {
    /// Connects to the other ranks. Collective. Returns `None` if this process was started alone. On failure, returns
    /// the exit code from `on_failure`.
    pub fn hold(&self) -> std::result::Result<Option<Group>, u8> {
        self.hold_by(|launcher| self.seat(launcher)?.map(|seat| Group::new(seat, self.timeout)).transpose())
    }

    /// Works like [`Self::connect`], but broadcasts rank 0's address through MPI. A launcher serves only one PMI client
    /// per rank, and the MPI library has already been that client.
    pub fn hold_through(&self, mpi: &'static dyn Mpi) -> std::result::Result<Option<Group>, u8> {
        self.hold_by(|launcher| {
            let (one_node, local_rank) = Job::here().map(|job| (job.one_node, job.local_rank)).unwrap_or_default();
            let seat = self.by_invitation(launcher.insert(Launcher::Mpi(mpi)), mpi.place(), one_node)?;
            Group::new(Seat { local_rank, ..seat }, self.timeout).map(Some)
        })
    }

    /// Runs `form_group`, and then hands the launcher connection that it opened to the group, or closes that
    /// connection.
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
                // A Slurm step is not canceled, because its other tasks may be the user's shells and not ranks.
                let service = launcher.filter(|launcher| !matches!(launcher, Launcher::Step(_)));
                service.into_iter().for_each(|launcher| launcher.abort(code));
                Err(code)
            }
        }
    }

    /// Determines this process's rank and connects its control sockets. Returns `None` if it was started alone.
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
        Ok(Seat { paired_at: Some(address), ..self.admit_all(door, 2, None)? })
    }

    fn connect(&self, address: &str) -> Result<Seat> {
        let missing = || Error::Usage(format!("--connect needs the listener's token, in --token or {TOKEN_VARIABLE}"));
        let token = self.token.as_ref().ok_or_else(missing)?;
        let doors: Vec<_> = resolve(address, address)?.into_iter().map(Into::into).collect();
        let (socket, door) = self.knock_until_in(&doors, 1, token, WrongToken::Fatal)?;
        Ok(Seat { paired_at: door.as_socket(), ..Seat::guest(1, 2, socket) })
    }

    fn in_job(&self, job: &Job, launcher: &mut Option<Launcher>) -> Result<Option<Seat>> {
        if let Service::None { hosts, job: name, step, secret } = &job.service {
            *launcher = step.clone().map(Launcher::Step);
            return self.by_convention(job, hosts, name, secret.as_deref()).map(Some);
        } else if let Some(why) = job.refusal() {
            return Err(Error::Unavailable(why));
        }
        let Some((opened, size)) = Launcher::open(job, self.timeout)? else { return Ok(None) };
        let launcher = launcher.insert(opened);
        (size > 1).then(|| self.by_invitation(launcher, (job.rank, size), job.one_node)).transpose()
    }

    /// Connects the ranks after rank 0 has broadcast its token and addresses through the launcher.
    fn by_invitation(&self, launcher: &mut Launcher, (rank, size): (usize, usize), one_node: bool) -> Result<Seat> {
        if rank == 0 {
            let (door, invitation) = invite(one_node)?;
            launcher.broadcast(0, invitation, self.timeout)?;
            return self.admit_all(door, size, None);
        }
        let (token, doors) = read_invitation(&launcher.broadcast(rank, String::new(), self.timeout)?)?;
        Ok(Seat::guest(rank, size, self.knock_until_in(&doors, rank, &token, WrongToken::OtherJob)?.0))
    }

    /// Accepts a connection from every other rank, on rank 0.
    fn admit_all(&self, mut door: Door, size: usize, secret: Option<&JobSecret>) -> Result<Seat> {
        let (mut seat, mut stopwatch, mut mismatch) = (Seat::host(size), Stopwatch::start(), None);
        let error = loop {
            let mut absent = (1..size).filter(|&rank| seat.sockets[rank].is_none()).peekable();
            let Some(&first_absent) = absent.peek() else { return Ok(seat) };
            let is_late = stopwatch.elapsed() > self.timeout;
            if let Some(secret) = secret.filter(|_| absent.all(|rank| door.lacks_token(rank)))
                && (is_late || mismatch.get_or_insert_with(Instant::now).elapsed() > AFTER_MISMATCH)
            {
                break secret.not_shared();
            }
            match door.admit() {
                Some((rank, socket)) if (1..size).contains(&rank) => _ = seat.sockets[rank].get_or_insert(socket),
                _ if is_late => break self.not_connected(&door, first_absent, size),
                _ => thread::sleep(DOZE),
            }
        };
        // Without this abort, the ranks that have already connected would report that rank 0 died.
        seat.sockets.iter().flatten().for_each(|socket| _ = Frame::Ended(error.clone()).write_to(socket));
        Err(error)
    }

    fn not_connected(&self, door: &Door, rank: usize, size: usize) -> Error {
        let place = door.address().map(|address| format!(" to port {}", address.port())).unwrap_or_default();
        let hint = match door.wrong_tokens {
            0 if place.is_empty() => "it may not have been started",
            0 => "it may not have been started, or a firewall keeps it out",
            _ => "a caller had another token",
        };
        let seconds = self.timeout.as_secs_f64();
        Error::Unmet(format!("rank {rank} of {size} did not connect{place} within {seconds} s (--timeout); {hint}"))
    }

    /// Connects to rank 0 and retries until the timeout, because rank 0 may not be listening yet.
    fn knock_until_in(
        &self,
        doors: &[SockAddr],
        rank: usize,
        token: &Token,
        wrong_token: WrongToken,
    ) -> Result<(Socket, SockAddr)> {
        let (start, mut mismatch) = (Instant::now(), None);
        let knock = |token| {
            Caller { time_left: self.timeout.saturating_sub(start.elapsed()), ..Caller::new(rank, token) }.knock(doors)
        };
        let telling = loop {
            let refusals = match knock(token) {
                Ok(admitted) => return Ok(admitted),
                Err(refusals) => refusals,
            };
            let telling = refusals.into_iter().min_by_key(|(_, refusal)| !matches!(refusal, Refusal::WrongToken));
            match (&telling, wrong_token) {
                (Some((place, refusal @ Refusal::WrongToken)), WrongToken::Fatal) => {
                    return Err(Error::Usage(format!("{place}: {refusal}")));
                }
                (Some((_, Refusal::WrongToken)), WrongToken::Ask(secret)) if mismatch.is_none() => {
                    mismatch = knock(&secret.job_id).ok().map(|_| (Instant::now(), secret));
                }
                _ => {}
            }
            let is_late = start.elapsed() > self.timeout;
            match mismatch {
                Some((since, secret)) if is_late || since.elapsed() > AFTER_MISMATCH => return Err(secret.not_shared()),
                _ if is_late => break telling,
                _ => thread::sleep(BETWEEN_KNOCKS),
            }
        };
        let why = telling.map_or("its node has no address".into(), |(place, refusal)| format!("{place}: {refusal}"));
        let seconds = self.timeout.as_secs_f64();
        Err(Error::Unmet(format!("rank {rank} did not reach rank 0 within {seconds} s (--timeout): {why}")))
    }
}

/// Returns a listener on the first of `candidates` for which `open` succeeds, or else the last error.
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

/// Opens a listener with a random token. Also returns the text to broadcast: the token, followed by the Unix socket's
/// name or the TCP addresses, separated by commas.
fn invite(one_node: bool) -> Result<(Door, String)> {
    let token = Token::random()?;
    let (door, places) = if one_node {
        let name = Token::random()?.reveal().to_owned();
        (Door::open(&local_address(&name), &token).map_err(cannot_listen)?, vec![name])
    } else {
        let door = Door::open_wide(0, &token).map_err(cannot_listen)?;
        let port = door.address()?.port();
        // Loopback is included because the ranks may still be on one node, although the launcher has not said so.
        let addresses = own_addresses(port)?.into_iter().chain([SocketAddr::from(([127, 0, 0, 1], port))]);
        (door, addresses.map(|address| address.to_string()).collect())
    };
    Ok((door, format!("{},{}", token.reveal(), places.join(","))))
}

/// Parses the text from [`listen_and_describe`] into the token and the addresses to try, best first.
fn read_invitation(text: &str) -> Result<(Token, Vec<SockAddr>)> {
    let (token, places) = text.split_once(',').ok_or_else(|| Error::channel("the launcher garbled a message"))?;
    let doors = match places.split(',').map(str::parse).collect() {
        Ok(addresses) => by_promise(addresses, &interfaces()?).into_iter().map(Into::into).collect(),
        Err(_) => vec![local_address(places.get(..32).unwrap_or_default())],
    };
    Ok((Token::new(token), doors))
}
