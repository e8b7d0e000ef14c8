//! The client side of the handshake: it connects to an [`AuthListener`](super::AuthListener), and each side proves that
//! it has the token.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use socket2::{SockAddr, Socket, Type};

use super::token::{Nonce, Proof, Token, nonce};
use super::{GREETING, is_other_user};

/// The longest wait for one connection or one reply. It limits the time lost on an address that drops packets or on an
/// unrelated service. The users of [`AuthClient`] retry.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long a connection attempt runs before an attempt on the next address starts in parallel.
const HEAD_START: Duration = Duration::from_millis(100);

/// The reason why a connection attempt to one address failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Refusal {
    #[error("the listener has another token")]
    WrongToken,
    #[error("what listens there does not answer as ferrybench does")]
    NoDoor,
    #[error("cannot start a thread to connect with (see ulimit -u): {0}")]
    NoThread(io::Error),
    #[error(transparent)]
    Unreachable(#[from] io::Error),
}

/// The settings with which a rank connects to a listener and authenticates itself.
pub(crate) struct Caller<'a> {
    pub(crate) rank: usize,
    pub(crate) token: &'a Token,
    /// The time until the rank's deadline, which also limits the wait for each reply.
    pub(crate) time_left: Duration,
    /// Configures a socket before it connects to the given address, for example by binding it to an interface.
    pub(crate) prepare: &'a dyn Fn(&Socket, &SockAddr) -> io::Result<()>,
}

impl<'a> Caller<'a> {
    pub(crate) fn new(rank: usize, token: &'a Token) -> Self {
        Self { rank, token, time_left: PATIENCE, prepare: &|_, _| Ok(()) }
    }

    /// Returns the timeout of one socket operation. It has a lower bound because a socket treats zero as no timeout.
    fn patience(&self) -> Duration {
        self.time_left.clamp(HEAD_START, PATIENCE)
    }

    /// Connects to the first of `addresses` that completes the handshake. If none does, returns each address with its
    /// error.
    pub(crate) fn knock(&self, doors: &[SockAddr]) -> Result<(Socket, SockAddr), Vec<(String, Refusal)>> {
        let ((sender, answers), mut untried, mut refusals) = (mpsc::channel(), doors.iter(), Vec::new());
        while refusals.len() < doors.len() {
            if let Some(door) = untried.next().cloned() {
                let socket = Socket::new(door.domain(), Type::STREAM, None);
                let socket = socket.and_then(|socket| (self.prepare)(&socket, &door).map(|()| socket));
                let (sender, to, patience) = (sender.clone(), door.clone(), self.patience());
                let started = thread::Builder::new().spawn(move || {
                    let connected = socket.and_then(|socket| socket.connect_timeout(&to, patience).map(|()| socket));
                    // The receiver is gone if another address has already succeeded.
                    let _ = sender.send((connected, to));
                });
                if let Err(error) = started {
                    refusals.push((place(&door), Refusal::NoThread(error)));
                    continue;
                }
            }
            let Ok((socket, door)) = answers.recv_timeout(HEAD_START) else { continue };
            match socket.map_err(Refusal::from).and_then(|socket| self.greet(socket)) {
                Ok(socket) => return Ok((socket, door)),
                Err(refusal) => refusals.push((place(&door), refusal)),
            }
        }
        Err(refusals)
    }

    /// Runs the client side of the handshake on a connected socket.
    pub(super) fn greet(&self, mut socket: Socket) -> Result<Socket, Refusal> {
        if is_other_user(&socket) {
            return Err(Refusal::NoDoor);
        }
        socket.set_read_timeout(Some(self.patience()))?;
        let hello = [&GREETING[..], &(self.rank as u32).to_le_bytes(), &nonce().map_err(io::Error::other)?].concat();
        let (mut challenge, mut proof) = (Nonce::default(), Proof::default());
        socket.write_all(&hello).and_then(|()| socket.read_exact(&mut challenge)).map_err(|_| Refusal::NoDoor)?;
        let conversation = [&hello[..], &challenge].concat();
        socket.write_all(&self.token.prove("caller", &conversation))?;
        match socket.read_exact(&mut proof) {
            Ok(()) if self.token.accepts("door", &conversation, &proof) => Ok(socket),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(Refusal::NoDoor),
            _ => Err(Refusal::WrongToken),
        }
    }
}

fn place(door: &SockAddr) -> String {
    door.as_socket().map_or("a local socket".into(), |at| at.to_string())
}
