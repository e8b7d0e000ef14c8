//! The handshake that authenticates connections between ranks with a shared token. One rank opens an [`AuthListener`],
//! and the other connects with an [`AuthClient`].
//!
//! | sender | bytes |
//! |---|---|
//! | client | the hello: [`MAGIC`], the client's rank and a nonce |
//! | listener | a nonce |
//! | client | an HMAC of all of the above, keyed with the token |
//! | listener | its own HMAC of the same bytes |
//!
//! A client without the token receives only 16 random bytes, so it has nothing to test guesses against. Every release
//! keeps this exchange, including the role labels `caller` and `door` in the HMACs, so that ranks of different releases
//! can connect and report the version mismatch.
//!
//! A listener may also know a job ID, which is a second key made only of public information about the job. A rejected
//! client can repeat the exchange with the job ID as the key. The connection is still not accepted, but both sides
//! learn that they belong to one job and have different tokens.

mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod token;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::process::geteuid;
use socket2::{SockAddr, Socket, Type};

pub(crate) use self::client::{AuthClient, ConnectError};
pub use self::token::Token;
use self::token::{Nonce, Proof, random_nonce};
use crate::error::{Error, Result};

const MAGIC: &[u8; 12] = b"ferrybench/1";
const HELLO_BYTES: usize = MAGIC.len() + size_of::<u32>() + size_of::<Nonce>();
/// The most connections with an unfinished handshake. A new connection evicts the oldest, so idle connections cannot
/// block a rank.
const MAX_PENDING: usize = 64;
/// The length of the kernel's queue of connections, which `net.core.somaxconn` may lower. All ranks connect at once, and
/// one that finds the queue full waits a second or more for TCP to try again.
const LISTEN_BACKLOG: i32 = 8192;
/// The sleep between two polls of a listener.
pub(crate) const ACCEPT_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// A nonblocking listening socket that accepts only clients that have the token.
pub(crate) struct AuthListener {
    pub(crate) socket: Socket,
    token: Token,
    backlog: VecDeque<PendingConnection>,
    /// The number of clients that have sent a valid hello and then a proof made with the wrong token.
    pub(crate) wrong_token_count: usize,
    job_id: Option<Token>,
    /// For each rank, whether a client with that rank has authenticated with the job ID instead of the token.
    job_id_only: Vec<bool>,
}

/// An accepted socket whose handshake is not finished.
struct PendingConnection {
    socket: Socket,
    /// All bytes that both sides have sent so far, in order.
    transcript: Vec<u8>,
}

/// The state of a handshake after the bytes that have arrived so far.
enum HandshakeState {
    Incomplete,
    Authenticated(usize),
    WrongToken,
    JobIdOnly(usize),
}

/// Returns an abstract Unix socket address, which is reachable only on this node and creates no file.
pub(crate) fn abstract_address(name: &str) -> SockAddr {
    SockAddr::unix(format!("\0ferrybench-{name}")).expect("a short name")
}

/// Returns whether the peer of a Unix socket belongs to another user. Returns false for TCP, where the user is unknown.
#[allow(unsafe_code)]
fn is_other_user(socket: &Socket) -> bool {
    // rustix's wrapper cannot return PID 0, which the kernel reports for a peer in another PID namespace.
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: !0, gid: !0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: both pointers refer to live locals, which have the type and length that SO_PEERCRED requires.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut len)
    };
    socket.local_addr().is_ok_and(|address| address.is_unix()) && peer.uid != geteuid().as_raw()
}

impl AuthListener {
    pub(crate) fn bind(address: &SockAddr, token: &Token) -> io::Result<Self> {
        let listener = Socket::new(address.domain(), Type::STREAM, None)?;
        if !address.is_unix() {
            listener.set_reuse_address(true)?;
        }
        if address.is_ipv6() {
            listener.set_only_v6(false)?;
        }
        listener.bind(address)?;
        listener.listen(LISTEN_BACKLOG)?;
        listener.set_nonblocking(true)?;
        Ok(Self::new(listener, token))
    }

    fn new(listener: Socket, token: &Token) -> Self {
        let (backlog, job_id_only) = Default::default();
        Self { socket: listener, token: token.clone(), backlog, wrong_token_count: 0, job_id: None, job_id_only }
    }

    /// Lets the listener recognize the ranks of this job, of `size` ranks, that have the wrong token.
    pub(crate) fn with_job_id(self, job_id: &Token, size: usize) -> Self {
        Self { job_id: Some(job_id.clone()), job_id_only: vec![false; size], ..self }
    }

    /// Returns whether a client has identified itself as this rank of the job but has a different token.
    pub(crate) fn has_wrong_token(&self, rank: usize) -> bool {
        self.job_id_only.get(rank) == Some(&true)
    }

    /// Listens on all addresses of the node: on IPv6 and IPv4 if possible, and otherwise on IPv4 only.
    pub(crate) fn bind_all(port: u16, token: &Token) -> io::Result<Self> {
        match Self::bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into(), token) {
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                Self::bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into(), token)
            }
            listener => listener,
        }
    }

    /// Returns the address of a TCP listener. Fails for a Unix socket.
    pub(crate) fn address(&self) -> Result<SocketAddr> {
        let address = self.socket.local_addr().map_err(Error::channel)?;
        address.as_socket().ok_or_else(|| Error::channel("a local socket has no port"))
    }

    /// Advances the pending handshakes without blocking. Returns the next authenticated client, if there is one, with
    /// the rank that it claims.
    pub(crate) fn try_accept(&mut self) -> Option<(usize, Socket)> {
        // A failed accept is treated like a client that has disconnected.
        if let Ok((socket, _)) = self.socket.accept()
            && !is_other_user(&socket)
            && socket.set_nonblocking(true).is_ok()
        {
            self.backlog.push_front(PendingConnection { socket, transcript: Vec::new() });
            self.backlog.truncate(MAX_PENDING);
        }
        for _ in 0..self.backlog.len() {
            let mut pending = self.backlog.pop_front()?;
            // A client that was evicted from a full backlog wrongly concludes that its token was rejected, and retries
            // with the job ID. So the job ID is recognized only after this listener has really seen a wrong token.
            let job_id = self.job_id.as_ref().filter(|_| self.wrong_token_count > 0);
            match pending.advance(&self.token, job_id) {
                Ok(HandshakeState::Incomplete) => self.backlog.push_back(pending),
                Ok(HandshakeState::Authenticated(rank)) => return Some((rank, pending.socket)),
                Ok(HandshakeState::WrongToken) => self.wrong_token_count += 1,
                Ok(HandshakeState::JobIdOnly(rank)) if rank < self.job_id_only.len() => self.job_id_only[rank] = true,
                Ok(HandshakeState::JobIdOnly(_)) | Err(_) => {}
            }
        }
        None
    }
}

impl PendingConnection {
    /// Reads the bytes that have arrived, and replies if they complete the hello or the proof. The socket is
    /// nonblocking, but the send buffer of a new socket always has room for a reply.
    fn advance(&mut self, token: &Token, job_id: Option<&Token>) -> io::Result<HandshakeState> {
        const HELLO_AND_CHALLENGE_BYTES: usize = HELLO_BYTES + size_of::<Nonce>();
        let has_hello = self.transcript.len() >= HELLO_BYTES;
        let wanted = if has_hello { HELLO_AND_CHALLENGE_BYTES + size_of::<Proof>() } else { HELLO_BYTES };
        let read = (&self.socket).take((wanted - self.transcript.len()) as u64).read_to_end(&mut self.transcript);
        if self.transcript.iter().zip(MAGIC).any(|(received, expected)| received != expected) {
            return Err(ErrorKind::InvalidData.into());
        } else if self.transcript.len() < wanted {
            let error = read.err().unwrap_or(ErrorKind::UnexpectedEof.into());
            return if error.kind() == ErrorKind::WouldBlock { Ok(HandshakeState::Incomplete) } else { Err(error) };
        } else if !has_hello {
            let challenge = random_nonce().map_err(io::Error::other)?;
            self.transcript.extend(challenge);
            return self.socket.write_all(&challenge).map(|()| HandshakeState::Incomplete);
        }
        let (transcript, proof) = self.transcript.split_at(HELLO_AND_CHALLENGE_BYTES);
        let rank = u32::from_le_bytes(*transcript[MAGIC.len()..].first_chunk().expect("a whole hello")) as usize;
        if !token.verify("caller", transcript, proof) {
            let job_id = job_id.filter(|job_id| job_id.verify("caller", transcript, proof));
            let Some(job_id) = job_id else { return Ok(HandshakeState::WrongToken) };
            return self.socket.write_all(&job_id.prove("door", transcript)).map(|()| HandshakeState::JobIdOnly(rank));
        }
        self.socket.write_all(&token.prove("door", transcript))?;
        self.socket.set_nonblocking(false)?;
        Ok(HandshakeState::Authenticated(rank))
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpStream};
    use std::process::Command;
    use std::{env, thread};

    use super::*;

    fn listener() -> (AuthListener, SocketAddr) {
        let listener =
            AuthListener::bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into(), &Token::new("right")).unwrap();
        let address = listener.address().unwrap();
        (listener, address)
    }

    fn try_connect(address: SocketAddr, rank: usize, token: &str) -> Option<ConnectError> {
        Some(AuthClient::new(rank, &Token::new(token)).connect(&[address.into()]).err()?.remove(0).1)
    }

    /// Runs `client` on a thread while polling the listener. Returns the client's result and the accepted ranks.
    fn run_client<T: Send>(listener: &mut AuthListener, client: impl FnOnce() -> T + Send) -> (T, Vec<usize>) {
        thread::scope(|scope| {
            let (client, mut accepted) = (scope.spawn(client), Vec::new());
            while !client.is_finished() {
                accepted.extend(listener.try_accept().map(|(rank, _)| rank));
                thread::yield_now();
            }
            (client.join().unwrap(), accepted)
        })
    }

    fn send_raw(address: SocketAddr, bytes: &[u8]) -> Vec<u8> {
        let (mut socket, mut received) = (TcpStream::connect(address).unwrap(), Vec::new());
        // The listener may close the connection at any point.
        let _ = socket.write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write));
        let _ = socket.read_to_end(&mut received);
        received
    }

    #[test]
    fn only_the_right_token_is_accepted() {
        let (mut listener, address) = listener();
        let mut call = |token| run_client(&mut listener, || try_connect(address, 7, token));
        assert!(matches!(call("wrong"), (Some(ConnectError::WrongToken), accepted) if accepted.is_empty()));
        assert!(matches!(call("right"), (None, accepted) if accepted == [7]));
        assert_eq!(listener.wrong_token_count, 1);
    }

    #[test]
    fn the_job_id_is_acknowledged_after_a_wrong_token_but_does_not_authenticate() {
        let (listener, address) = listener();
        let mut listener = listener.with_job_id(&Token::new("job"), 3);
        let mut call = |rank, token| run_client(&mut listener, || try_connect(address, rank, token));
        assert!(matches!(call(2, "job"), (Some(ConnectError::WrongToken), _)));
        for rank in [1, 3] {
            assert!(matches!(call(rank, "job"), (None, accepted) if accepted.is_empty()));
        }
        assert!(matches!(call(2, "another job"), (Some(ConnectError::WrongToken), _)));
        assert_eq!([1, 2, 3].map(|rank| listener.has_wrong_token(rank)), [true, false, false]);
    }

    #[test]
    fn an_unauthenticated_client_receives_at_most_a_nonce() {
        let (mut listener, address) = listener();
        let with_magic = |more| [&MAGIC[..], &vec![7; more]].concat();
        for (bytes, max_bytes) in
            [(b"GET / HTTP/1.1\r\n\r\n".into(), 0), (vec![0xff; 9999], 0), (with_magic(3), 0), (with_magic(999), 16)]
        {
            let (received, accepted) = run_client(&mut listener, || send_raw(address, &bytes));
            assert!(received.len() <= max_bytes && accepted.is_empty(), "{received:?}");
        }
    }

    #[test]
    fn idle_connections_do_not_block_a_rank() {
        let (mut listener, address) = listener();
        let (_, accepted) = run_client(&mut listener, || {
            let _idle_connections: Vec<_> =
                (0..2 * MAX_PENDING).map(|_| TcpStream::connect(address).unwrap()).collect();
            try_connect(address, 1, "right")
        });
        assert_eq!(accepted, [1]);
    }

    #[test]
    fn a_client_that_gets_no_thread_reports_it() {
        // `ulimit -u` does not apply to root, so the test reruns itself with a stack size that no thread can get.
        let stack = (1_u64 << 60).to_string();
        if env::var("RUST_MIN_STACK").as_ref() == Ok(&stack) {
            let (_listener, address) = listener();
            return println!("{}", try_connect(address, 1, "right").unwrap());
        }
        let mut again = Command::new(env::current_exe().unwrap());
        let output = again.args(["gets_no_thread", "--nocapture"]).env("RUST_MIN_STACK", stack).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("cannot start a thread"), "{output:?}");
    }

    #[test]
    fn a_client_rejects_a_listener_without_the_token() {
        let fake_listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = fake_listener.local_addr().unwrap();
        let client = thread::spawn(move || try_connect(address, 1, "right"));
        let (mut socket, _) = fake_listener.accept().unwrap();
        socket.write_all(&[0; 48]).unwrap();
        assert!(matches!(client.join().unwrap(), Some(ConnectError::WrongToken)));
    }
}
