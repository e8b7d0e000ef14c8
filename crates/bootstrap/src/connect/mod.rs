//! Connects ranks that a launcher, the user or a parent process has started, and forms their [`Group`]. Unless the
//! sockets are inherited, rank 0 listens and the other ranks connect to it. Both sides of a connection prove that they
//! have the run's [`Token`], a shared secret.

mod derived_address;
mod job_secret;
mod slurm_pmix;

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{io, thread};

use socket2::{SockAddr, Socket};

use self::job_secret::JobSecret;
pub use self::job_secret::TOKEN_VARIABLE;
use crate::addresses::{first_success, interfaces, own_addresses, resolve, sort_by_reachability};
use crate::channel::Frame;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::handshake::{ACCEPT_POLL_INTERVAL, AuthClient, AuthListener, ConnectError, Token, abstract_address};
use crate::identity::{self, RankIdentity};
use crate::launcher::{BootstrapService, LaunchInfo, LauncherClient, MpiRuntime};
use crate::stopwatch::Stopwatch;

const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The command-line settings and callbacks with which a rank connects to the others.
pub struct BootstrapConfig<'a> {
    /// This process's role, if the user gave `--listen` or `--connect`.
    pub manual_role: Option<ManualRole>,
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
pub enum ManualRole {
    /// Rank 0, which listens on this address.
    Listen(String),
    /// Rank 1, which connects to this address.
    Connect(String),
}

/// What a rank does when a listener rejects its token.
#[derive(Clone, Copy)]
enum OnWrongToken<'a> {
    /// Fail at once. The user named this listener, so the token is wrong.
    Fail,
    /// Keep trying, because the listener belongs to another job.
    Retry,
    /// Repeat the handshake with the job ID, to learn whether the listener belongs to this job.
    CheckJobId(&'a JobSecret),
}

impl BootstrapConfig<'_> {
    /// Connects to the other ranks. Collective. Returns `None` if this process was started alone. On failure, returns
    /// the exit code from `on_failure`.
    pub fn connect(&self) -> Result<Option<Group>, u8> {
        self.form_group(|launcher| self.establish_identity(launcher))
    }

    /// Works like [`Self::connect`], but broadcasts rank 0's address through MPI. PMI cannot be used directly, because
    /// a launcher serves only one PMI client per rank, and the MPI library is that client.
    pub fn connect_via_mpi(&self, mpi: &'static dyn MpiRuntime) -> Result<Option<Group>, u8> {
        let (one_node, local_rank) = LaunchInfo::detect().map(|job| (job.one_node, job.local_rank)).unwrap_or_default();
        self.form_group(|launcher| {
            let launcher = launcher.insert(LauncherClient::Mpi(mpi));
            Ok(Some(RankIdentity { local_rank, ..self.connect_by_broadcast(launcher, mpi.rank_and_size(), one_node)? }))
        })
    }

    /// Forms the group of the rank that `identify` returns. That function may open a connection to the launcher, which
    /// the group takes over. Without a group, the connection is finalized or, after an error, used to abort the job.
    fn form_group(
        &self,
        identify: impl FnOnce(&mut Option<LauncherClient>) -> Result<Option<RankIdentity>>,
    ) -> Result<Option<Group>, u8> {
        let mut launcher = None;
        let group = identify(&mut launcher).transpose().map(|identity| Group::new(identity?, self.timeout));
        match (group.transpose().map_err(|error| (self.on_failure)(&error)), launcher) {
            (Ok(Some(group)), launcher) => Ok(Some(group.with_launcher(launcher))),
            // A Slurm step is not canceled, because its other tasks may be the user's shells and not ranks.
            (outcome, None | Some(LauncherClient::SlurmStep(_))) => outcome,
            (Ok(None), Some(launcher)) => {
                launcher.finalize(0);
                Ok(None)
            }
            (Err(code), Some(launcher)) => {
                launcher.abort(code);
                Err(code)
            }
        }
    }

    /// Determines this process's rank and connects its control sockets. Returns `None` if it was started alone.
    fn establish_identity(&self, launcher: &mut Option<LauncherClient>) -> Result<Option<RankIdentity>> {
        if let Some(identity) = identity::inherited_identity()? {
            return Ok(Some(identity));
        }
        match (&self.manual_role, LaunchInfo::detect()) {
            (Some(ManualRole::Listen(address)), _) => self.listen_manually(address).map(Some),
            (Some(ManualRole::Connect(address)), _) => self.connect_manually(address).map(Some),
            (None, Some(job)) => match self.connect_under_launcher(&job, launcher) {
                Err(Error::NotConnected(why)) => {
                    let advice = format!("Under {}, every task must run this command exactly once", job.launcher);
                    Err(Error::NotConnected(format!("{why}. {advice}")))
                }
                identity => Ok(identity?.map(|identity| RankIdentity { local_rank: job.local_rank, ..identity })),
            },
            (None, None) => Ok(None),
        }
    }

    fn listen_manually(&self, address: &str) -> Result<RankIdentity> {
        let token = self.token.clone().map_or_else(Token::random, Ok)?;
        let listener =
            first_success(resolve(address, address)?, |resolved| AuthListener::bind(&resolved.into(), &token));
        let listener = listener.map_err(|error| Error::Unavailable(format!("cannot listen on {address}: {error}")))?;
        let address = listener.address()?;
        (self.on_listening)(address, self.token.is_none().then_some(&token));
        Ok(RankIdentity { manual_address: Some(address), ..self.accept_all(vec![listener], 2, None)? })
    }

    fn connect_manually(&self, address: &str) -> Result<RankIdentity> {
        let missing = || Error::Usage(format!("--connect needs the listener's token, in --token or {TOKEN_VARIABLE}"));
        let token = self.token.as_ref().ok_or_else(missing)?;
        let addresses: Vec<_> = resolve(address, address)?.into_iter().map(Into::into).collect();
        let (socket, root_address) = self.connect_with_retry(&addresses, 1, token, OnWrongToken::Fail)?;
        Ok(RankIdentity { manual_address: root_address.as_socket(), ..RankIdentity::connected(1, 2, socket) })
    }

    fn connect_under_launcher(
        &self,
        job: &LaunchInfo,
        launcher: &mut Option<LauncherClient>,
    ) -> Result<Option<RankIdentity>> {
        if let BootstrapService::None(identity) = &job.service {
            return self.connect_at_derived_address(job, identity, launcher).map(Some);
        } else if let BootstrapService::SlurmPmix(step) = &job.service {
            return self.connect_in_pmix_step(job, step, launcher).map(Some);
        } else if let Some(why) = job.unsupported_reason() {
            return Err(Error::Unavailable(why));
        }
        let Some((opened, size)) = LauncherClient::open(job, self.timeout)? else { return Ok(None) };
        let launcher = launcher.insert(opened);
        (size > 1).then(|| self.connect_by_broadcast(launcher, (job.rank, size), job.one_node)).transpose()
    }

    /// Connects the ranks after rank 0 has broadcast its token and addresses through the launcher.
    fn connect_by_broadcast(
        &self,
        launcher: &mut LauncherClient,
        (rank, size): (usize, usize),
        one_node: bool,
    ) -> Result<RankIdentity> {
        if rank == 0 {
            let (listener, connect_info) = listen_and_describe(one_node)?;
            launcher.broadcast(0, connect_info, self.timeout)?;
            return self.accept_all(vec![listener], size, None);
        }
        let (token, addresses) = parse_connect_info(&launcher.broadcast(rank, String::new(), self.timeout)?)?;
        let (socket, _) = self.connect_with_retry(&addresses, rank, &token, OnWrongToken::Retry)?;
        Ok(RankIdentity::connected(rank, size, socket))
    }

    /// Accepts a connection from every other rank at any of the listeners, on rank 0.
    fn accept_all(
        &self,
        mut listeners: Vec<AuthListener>,
        size: usize,
        secret: Option<&JobSecret>,
    ) -> Result<RankIdentity> {
        let (mut identity, mut stopwatch, mut mismatch) = (RankIdentity::root(size), Stopwatch::start(), None);
        identity.require_descriptors()?;
        let error = loop {
            let mut absent = (1..size).filter(|&rank| identity.sockets[rank].is_none()).peekable();
            let Some(&first_absent) = absent.peek() else { return Ok(identity) };
            let is_late = stopwatch.elapsed() > self.timeout;
            let has_wrong_token = |rank| listeners.iter().any(|listener| listener.has_wrong_token(rank));
            if let Some(secret) = secret.filter(|_| absent.all(has_wrong_token))
                && (is_late || mismatch.get_or_insert_with(Instant::now).elapsed() > secret.mismatch_grace)
            {
                break secret.mismatch_error();
            }
            match listeners.iter_mut().find_map(AuthListener::try_accept) {
                Some((rank, socket)) if (1..size).contains(&rank) => _ = identity.sockets[rank].get_or_insert(socket),
                _ if is_late => break self.not_connected(&listeners[listeners.len() - 1], first_absent, size),
                _ => thread::sleep(ACCEPT_POLL_INTERVAL),
            }
        };
        // Without this abort, the ranks that have already connected would report that rank 0 died.
        identity.sockets.iter().flatten().for_each(|socket| _ = Frame::Abort(error.clone()).write_to(socket));
        Err(error)
    }

    fn not_connected(&self, listener: &AuthListener, rank: usize, size: usize) -> Error {
        let port = listener.address().ok().map(|address| address.port());
        let port_text = port.map(|port| format!(" to port {port}")).unwrap_or_default();
        let hint = match listener.wrong_token_count {
            0 if port.is_none() => "it may not have been started",
            0 => "it may not have been started, or a firewall may block it",
            _ => "a process tried to connect with a different token",
        };
        let within = format!("within {} s (--timeout)", self.timeout.as_secs_f64());
        Error::NotConnected(format!("rank {rank} of {size} did not connect{port_text} {within}; {hint}"))
    }

    /// Connects to rank 0 and retries until the timeout, because rank 0 may not be listening yet.
    fn connect_with_retry(
        &self,
        addresses: &[SockAddr],
        rank: usize,
        token: &Token,
        on_wrong_token: OnWrongToken,
    ) -> Result<(Socket, SockAddr)> {
        self.connect_or_else(addresses, rank, token, on_wrong_token, || None)
    }

    /// Works like [`Self::connect_with_retry`], but calls `alternative` after each failed attempt, and returns its
    /// outcome as soon as it has one.
    fn connect_or_else(
        &self,
        addresses: &[SockAddr],
        rank: usize,
        token: &Token,
        on_wrong_token: OnWrongToken,
        mut alternative: impl FnMut() -> Option<Result<(Socket, SockAddr)>>,
    ) -> Result<(Socket, SockAddr)> {
        let (start, mut mismatch) = (Instant::now(), None);
        let try_connect = |token| {
            AuthClient { time_left: self.timeout.saturating_sub(start.elapsed()), ..AuthClient::new(rank, token) }
                .connect(addresses)
        };
        loop {
            let errors = match try_connect(token) {
                Ok(connection) => return Ok(connection),
                Err(errors) => errors,
            };
            if let Some(outcome) = alternative() {
                return outcome;
            }
            let rejection = errors.iter().find(|(_, error)| matches!(error, ConnectError::WrongToken));
            let why = rejection.or(errors.first()).map(|(endpoint, error)| format!("{endpoint}: {error}"));
            let why = why.unwrap_or("its node has no address".into());
            match rejection.map(|_| on_wrong_token) {
                Some(OnWrongToken::Fail) => return Err(Error::Usage(why)),
                Some(OnWrongToken::CheckJobId(secret)) if mismatch.is_none() => {
                    mismatch = try_connect(&secret.job_id).ok().map(|_| (Instant::now(), secret));
                }
                _ => {}
            }
            let is_late = start.elapsed() > self.timeout;
            if let Some((_, secret)) =
                mismatch.filter(|(since, secret)| is_late || since.elapsed() > secret.mismatch_grace)
            {
                return Err(secret.mismatch_error());
            } else if is_late {
                let within = format!("within {} s (--timeout)", self.timeout.as_secs_f64());
                return Err(Error::NotConnected(format!("rank {rank} did not reach rank 0 {within}: {why}")));
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }
}

fn cannot_listen(error: io::Error) -> Error {
    Error::Unavailable(format!("cannot listen for the other ranks: {error}"))
}

/// Opens a listener with a random token. Also returns the text to broadcast: the token, followed by the Unix socket's
/// name or the TCP addresses, separated by commas.
fn listen_and_describe(one_node: bool) -> Result<(AuthListener, String)> {
    let token = Token::random()?;
    let (listener, endpoints) = if one_node {
        let name = Token::random()?.expose_secret().to_owned();
        (AuthListener::bind(&abstract_address(&name), &token).map_err(cannot_listen)?, vec![name])
    } else {
        let listener = AuthListener::bind_all(0, &token).map_err(cannot_listen)?;
        let port = listener.address()?.port();
        // Loopback is included because the ranks may still be on one node, although the launcher has not said so.
        let addresses = own_addresses(port)?.into_iter().chain([SocketAddr::from(([127, 0, 0, 1], port))]);
        (listener, addresses.map(|address| address.to_string()).collect())
    };
    Ok((listener, format!("{},{}", token.expose_secret(), endpoints.join(","))))
}

/// Parses the text from [`listen_and_describe`] into the token and the addresses to try, best first.
fn parse_connect_info(text: &str) -> Result<(Token, Vec<SockAddr>)> {
    let (token, endpoints) =
        text.split_once(',').ok_or_else(|| Error::channel("a message from the launcher is malformed"))?;
    let addresses = match endpoints.split(',').map(str::parse).collect() {
        Ok(parsed) => sort_by_reachability(parsed, &interfaces()?).into_iter().map(Into::into).collect(),
        Err(_) => vec![abstract_address(endpoints.get(..32).unwrap_or_default())],
    };
    Ok((Token::new(token), addresses))
}
