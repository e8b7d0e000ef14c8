//! The side that knocks.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use socket2::{SockAddr, Socket, Type};

use super::token::{Nonce, Proof, Token, nonce};
use super::{GREETING, is_other_user};

/// For an address that swallows packets, or a listener that is no door. Callers knock again.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long an address has to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(100);

/// Why a knock led nowhere.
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

/// A rank that wants to be let in.
pub(crate) struct Caller<'a> {
    pub(crate) rank: usize,
    pub(crate) token: &'a Token,
    /// What is left of its deadline. No wait for one answer is longer.
    pub(crate) time_left: Duration,
    /// Readies a socket that is about to connect to an address.
    pub(crate) prepare: &'a dyn Fn(&Socket, &SockAddr) -> io::Result<()>,
}

impl<'a> Caller<'a> {
    pub(crate) fn new(rank: usize, token: &'a Token) -> Self {
        Self { rank, token, time_left: PATIENCE, prepare: &|_, _| Ok(()) }
    }

    /// A socket takes a timeout of zero for none.
    fn patience(&self) -> Duration {
        self.time_left.clamp(HEAD_START, PATIENCE)
    }

    /// Gets in at the first of `doors` that answers, or returns each one's place and refusal.
    pub(crate) fn knock(&self, doors: &[SockAddr]) -> Result<(Socket, SockAddr), Vec<(String, Refusal)>> {
        let ((sender, answers), mut untried, mut refusals) = (mpsc::channel(), doors.iter(), Vec::new());
        while refusals.len() < doors.len() {
            if let Some(door) = untried.next().cloned() {
                let socket = Socket::new(door.domain(), Type::STREAM, None);
                let socket = socket.and_then(|socket| (self.prepare)(&socket, &door).map(|()| socket));
                let (sender, to, patience) = (sender.clone(), door.clone(), self.patience());
                let started = thread::Builder::new().spawn(move || {
                    let connected = socket.and_then(|socket| socket.connect_timeout(&to, patience).map(|()| socket));
                    // Nobody waits for it once another door has answered.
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
