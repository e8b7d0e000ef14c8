//! The client side of the handshake: it connects to an [`AuthListener`](super::AuthListener), and each side proves that
//! it has the token.

use std::io::{ErrorKind, Read, Write};
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use socket2::{SockAddr, Socket, Type};

use super::token::{Nonce, Proof, Token, random_nonce};
use super::{MAGIC, is_other_user};

/// The longest wait for one connection or one reply. It limits the time lost on an address that drops packets or on an
/// unrelated service. The users of [`AuthClient`] retry.
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a connection attempt runs before an attempt on the next address starts in parallel.
const ATTEMPT_DELAY: Duration = Duration::from_millis(100);

/// The reason why a connection attempt to one address failed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ConnectError {
    #[error("the listener has a different token")]
    WrongToken,
    #[error("the program that listens there does not respond like ferrybench")]
    NoHandshake,
    #[error("cannot start a thread for the connection (see ulimit -u): {0}")]
    NoThread(io::Error),
    #[error(transparent)]
    Unreachable(#[from] io::Error),
}

/// The settings with which a rank connects to a listener and authenticates itself.
pub(crate) struct AuthClient<'a> {
    pub(crate) rank: usize,
    pub(crate) token: &'a Token,
    /// The time until the rank's deadline, which also limits the wait for each reply.
    pub(crate) time_left: Duration,
    /// Configures a socket before it connects to the given address, for example by binding it to an interface.
    pub(crate) prepare: &'a dyn Fn(&Socket, &SockAddr) -> io::Result<()>,
}

impl<'a> AuthClient<'a> {
    pub(crate) fn new(rank: usize, token: &'a Token) -> Self {
        Self { rank, token, time_left: REPLY_TIMEOUT, prepare: &|_, _| Ok(()) }
    }

    /// Returns the timeout of one socket operation. It has a lower bound because a socket treats zero as no timeout.
    fn socket_timeout(&self) -> Duration {
        self.time_left.clamp(ATTEMPT_DELAY, REPLY_TIMEOUT)
    }

    /// Connects to the first of `addresses` that completes the handshake. If none does, returns each address with its
    /// error.
    pub(crate) fn connect(&self, addresses: &[SockAddr]) -> Result<(Socket, SockAddr), Vec<(String, ConnectError)>> {
        let ((sender, connections), mut untried, mut errors) = (mpsc::channel(), addresses.iter(), Vec::new());
        while errors.len() < addresses.len() {
            if let Some(address) = untried.next().cloned() {
                let socket = Socket::new(address.domain(), Type::STREAM, None);
                let socket = socket.and_then(|socket| (self.prepare)(&socket, &address).map(|()| socket));
                let (sender, to, timeout) = (sender.clone(), address.clone(), self.socket_timeout());
                let started = thread::Builder::new().spawn(move || {
                    let connected = socket.and_then(|socket| socket.connect_timeout(&to, timeout).map(|()| socket));
                    // The receiver is gone if another address has already succeeded.
                    let _ = sender.send((connected, to));
                });
                if let Err(error) = started {
                    errors.push((describe_address(&address), ConnectError::NoThread(error)));
                    continue;
                }
            }
            let Ok((socket, address)) = connections.recv_timeout(ATTEMPT_DELAY) else { continue };
            match socket.map_err(ConnectError::from).and_then(|socket| self.handshake(socket)) {
                Ok(socket) => return Ok((socket, address)),
                Err(error) => errors.push((describe_address(&address), error)),
            }
        }
        Err(errors)
    }

    /// Runs the client side of the handshake on a connected socket.
    pub(super) fn handshake(&self, mut socket: Socket) -> Result<Socket, ConnectError> {
        if is_other_user(&socket) {
            return Err(ConnectError::NoHandshake);
        }
        socket.set_read_timeout(Some(self.socket_timeout()))?;
        let hello =
            [&MAGIC[..], &(self.rank as u32).to_le_bytes(), &random_nonce().map_err(io::Error::other)?].concat();
        let (mut challenge, mut proof) = (Nonce::default(), Proof::default());
        socket.write_all(&hello).map_err(|_| ConnectError::NoHandshake)?;
        socket.read_exact(&mut challenge).map_err(|_| ConnectError::NoHandshake)?;
        let transcript = [&hello[..], &challenge].concat();
        socket.write_all(&self.token.prove("caller", &transcript))?;
        match socket.read_exact(&mut proof) {
            Ok(()) if self.token.verify("door", &transcript, &proof) => Ok(socket),
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(ConnectError::NoHandshake),
            _ => Err(ConnectError::WrongToken),
        }
    }
}

fn describe_address(address: &SockAddr) -> String {
    address.as_socket().map_or("a local socket".into(), |at| at.to_string())
}
