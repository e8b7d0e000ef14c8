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
//! A listener may also know a public job ID. A rejected client can repeat the exchange with the job ID as the key. The
//! connection is still not accepted, but both sides learn that they belong to one job and have different tokens.

mod caller;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod token;

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;

use rustix::process::geteuid;
use socket2::{SockAddr, Socket, Type};

pub(crate) use self::caller::{Caller, Refusal};
pub use self::token::Token;
use self::token::{Nonce, Proof, nonce};
use crate::error::{Error, Result};

const GREETING: &[u8; 12] = b"ferrybench/1";
const HELLO_BYTES: usize = GREETING.len() + size_of::<u32>() + size_of::<Nonce>();
/// The most connections with an unfinished handshake. A new connection evicts the oldest, so idle connections cannot
/// block a rank.
const LOBBY: usize = 64;

/// A nonblocking listening socket that accepts only clients that have the token.
pub(crate) struct Door {
    listener: Socket,
    token: Token,
    lobby: VecDeque<Visitor>,
    /// The number of clients that have sent a valid hello and then a proof made with the wrong token.
    pub(crate) wrong_tokens: usize,
    job_id: Option<Token>,
    /// For each rank, whether a client with that rank has authenticated with the job ID instead of the token.
    only_job_id: Vec<bool>,
}

/// An accepted socket whose handshake is not finished.
struct Visitor {
    socket: Socket,
    /// All bytes that both sides have sent so far, in order.
    conversation: Vec<u8>,
}

/// The state of a handshake after the bytes that have arrived so far.
enum Verdict {
    Undecided,
    Rank(usize),
    WrongToken,
    OnlyJobId(usize),
}

/// Returns an abstract Unix socket address, which is reachable only on this node and creates no file.
pub(crate) fn local_address(name: &str) -> SockAddr {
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

impl Door {
    pub(crate) fn open(address: &SockAddr, token: &Token) -> io::Result<Self> {
        let listener = Socket::new(address.domain(), Type::STREAM, None)?;
        if !address.is_unix() {
            listener.set_reuse_address(true)?;
        }
        if address.is_ipv6() {
            listener.set_only_v6(false)?;
        }
        listener.bind(address)?;
        listener.listen(LOBBY as i32)?;
        listener.set_nonblocking(true)?;
        Ok(Self::new(listener, token))
    }

    fn new(listener: Socket, token: &Token) -> Self {
        let (lobby, only_job_id) = Default::default();
        Self { listener, token: token.clone(), lobby, wrong_tokens: 0, job_id: None, only_job_id }
    }

    /// Lets the listener recognize the ranks of this job, of `size` ranks, that have the wrong token.
    pub(crate) fn of_job(self, job_id: &Token, size: usize) -> Self {
        Self { job_id: Some(job_id.clone()), only_job_id: vec![false; size], ..self }
    }

    /// Returns whether a client has identified itself as this rank of the job but has a different token.
    pub(crate) fn lacks_token(&self, rank: usize) -> bool {
        self.only_job_id.get(rank) == Some(&true)
    }

    /// Listens on all addresses of the node: on IPv6 and IPv4 if possible, and otherwise on IPv4 only.
    pub(crate) fn open_wide(port: u16, token: &Token) -> io::Result<Self> {
        match Self::open(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into(), token) {
            Err(error) if error.kind() != ErrorKind::AddrInUse => {
                Self::open(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, port)).into(), token)
            }
            door => door,
        }
    }

    pub(crate) fn socket(&self) -> &Socket {
        &self.listener
    }

    /// Returns the address of a TCP listener. Fails for a Unix socket.
    pub(crate) fn address(&self) -> Result<SocketAddr> {
        let address = self.listener.local_addr().map_err(Error::channel)?;
        address.as_socket().ok_or_else(|| Error::channel("a local socket has no port"))
    }

    /// Advances the pending handshakes without blocking. Returns the next authenticated client, if there is one, with
    /// the rank that it claims.
    pub(crate) fn admit(&mut self) -> Option<(usize, Socket)> {
        // A failed accept is treated like a client that has disconnected.
        if let Ok((socket, _)) = self.listener.accept()
            && !is_other_user(&socket)
            && socket.set_nonblocking(true).is_ok()
        {
            self.lobby.push_front(Visitor { socket, conversation: Vec::new() });
            self.lobby.truncate(LOBBY);
        }
        for _ in 0..self.lobby.len() {
            let mut visitor = self.lobby.pop_front()?;
            // The job ID counts only after a wrong token has really been seen, because a client that was evicted from a
            // full backlog also concludes that its token is wrong.
            let job_id = self.job_id.as_ref().filter(|_| self.wrong_tokens > 0);
            match visitor.hear(&self.token, job_id) {
                Ok(Verdict::Undecided) => self.lobby.push_back(visitor),
                Ok(Verdict::Rank(rank)) => return Some((rank, visitor.socket)),
                Ok(Verdict::WrongToken) => self.wrong_tokens += 1,
                Ok(Verdict::OnlyJobId(rank)) if rank < self.only_job_id.len() => self.only_job_id[rank] = true,
                Ok(Verdict::OnlyJobId(_)) | Err(_) => {}
            }
        }
        None
    }
}

impl Visitor {
    /// Reads the bytes that have arrived, and replies if they complete the hello or the proof.
    fn hear(&mut self, token: &Token, job_id: Option<&Token>) -> io::Result<Verdict> {
        const ASKED: usize = HELLO_BYTES + size_of::<Nonce>();
        let wanted = if self.conversation.len() < HELLO_BYTES { HELLO_BYTES } else { ASKED + size_of::<Proof>() };
        match (&self.socket).take((wanted - self.conversation.len()) as u64).read_to_end(&mut self.conversation) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
            Ok(_) if self.conversation.len() < wanted => return Err(ErrorKind::UnexpectedEof.into()),
            _ if self.conversation.iter().zip(GREETING).any(|(said, right)| said != right) => {
                return Err(ErrorKind::InvalidData.into());
            }
            _ if self.conversation.len() < wanted => return Ok(Verdict::Undecided),
            _ => {}
        }
        if wanted == HELLO_BYTES {
            let challenge = nonce().map_err(io::Error::other)?;
            self.conversation.extend(challenge);
            return self.say(&challenge).map(|()| Verdict::Undecided);
        }
        let (conversation, proof) = self.conversation.split_at(ASKED);
        let rank = u32::from_le_bytes(*conversation[GREETING.len()..].first_chunk().expect("a whole hello")) as usize;
        if !token.accepts("caller", conversation, proof) {
            return match job_id.filter(|job_id| job_id.accepts("caller", conversation, proof)) {
                Some(job_id) => self.say(&job_id.prove("door", conversation)).map(|()| Verdict::OnlyJobId(rank)),
                None => Ok(Verdict::WrongToken),
            };
        }
        self.say(&token.prove("door", conversation))?;
        self.socket.set_nonblocking(false)?;
        Ok(Verdict::Rank(rank))
    }

    /// Writes to the nonblocking socket. The send buffer of a new socket always has room for these few bytes.
    fn say(&self, bytes: &[u8]) -> io::Result<()> {
        io::Write::write_all(&mut &self.socket, bytes)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Shutdown, TcpStream};
    use std::process::Command;
    use std::{env, thread};

    use super::*;

    fn door() -> (Door, SocketAddr) {
        let door = Door::open(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into(), &Token::new("right")).unwrap();
        let address = door.address().unwrap();
        (door, address)
    }

    fn knock(address: SocketAddr, rank: usize, token: &str) -> Option<Refusal> {
        Some(Caller::new(rank, &Token::new(token)).knock(&[address.into()]).err()?.remove(0).1)
    }

    /// Runs `client` on a thread while polling the listener. Returns the client's result and the accepted ranks.
    fn visit<T: Send>(door: &mut Door, visitor: impl FnOnce() -> T + Send) -> (T, Vec<usize>) {
        thread::scope(|scope| {
            let (visitor, mut admitted) = (scope.spawn(visitor), Vec::new());
            while !visitor.is_finished() {
                admitted.extend(door.admit().map(|(rank, _)| rank));
                thread::yield_now();
            }
            (visitor.join().unwrap(), admitted)
        })
    }

    fn tell(address: SocketAddr, bytes: &[u8]) -> Vec<u8> {
        let (mut socket, mut heard) = (TcpStream::connect(address).unwrap(), Vec::new());
        // The listener may close the connection at any point.
        let _ = socket.write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write));
        let _ = socket.read_to_end(&mut heard);
        heard
    }

    #[test]
    fn only_the_right_token_is_accepted() {
        let (mut door, address) = door();
        let mut call = |token| visit(&mut door, || knock(address, 7, token));
        assert!(matches!(call("wrong"), (Some(Refusal::WrongToken), admitted) if admitted.is_empty()));
        assert!(matches!(call("right"), (None, admitted) if admitted == [7]));
        assert_eq!(door.wrong_tokens, 1);
    }

    #[test]
    fn the_job_id_is_acknowledged_after_a_wrong_token_but_does_not_authenticate() {
        let (door, address) = door();
        let mut door = door.of_job(&Token::new("job"), 3);
        let mut call = |rank, token| visit(&mut door, || knock(address, rank, token));
        assert!(matches!(call(2, "job"), (Some(Refusal::WrongToken), _)));
        for rank in [1, 3] {
            assert!(matches!(call(rank, "job"), (None, admitted) if admitted.is_empty()));
        }
        assert!(matches!(call(2, "another job"), (Some(Refusal::WrongToken), _)));
        assert_eq!([1, 2, 3].map(|rank| door.lacks_token(rank)), [true, false, false]);
    }

    #[test]
    fn an_unauthenticated_client_receives_at_most_a_nonce() {
        let (mut door, address) = door();
        let greeted = |more| [&GREETING[..], &vec![7; more]].concat();
        for (bytes, most) in
            [(b"GET / HTTP/1.1\r\n\r\n".into(), 0), (vec![0xff; 9999], 0), (greeted(3), 0), (greeted(999), 16)]
        {
            let (heard, admitted) = visit(&mut door, || tell(address, &bytes));
            assert!(heard.len() <= most && admitted.is_empty(), "{heard:?}");
        }
    }

    #[test]
    fn idle_connections_do_not_block_a_rank() {
        let (mut door, address) = door();
        let (_, admitted) = visit(&mut door, || {
            let _crowd: Vec<_> = (0..2 * LOBBY).map(|_| TcpStream::connect(address).unwrap()).collect();
            knock(address, 1, "right")
        });
        assert_eq!(admitted, [1]);
    }

    #[test]
    fn a_client_that_gets_no_thread_reports_it() {
        // `ulimit -u` does not apply to root, so the test reruns itself with a stack size that no thread can get.
        let stack = (1_u64 << 60).to_string();
        if env::var("RUST_MIN_STACK").as_ref() == Ok(&stack) {
            let (_door, address) = door();
            return println!("{}", knock(address, 1, "right").unwrap());
        }
        let mut again = Command::new(env::current_exe().unwrap());
        let output = again.args(["gets_no_thread", "--nocapture"]).env("RUST_MIN_STACK", stack).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("cannot start a thread"), "{output:?}");
    }

    #[test]
    fn a_client_rejects_a_listener_without_the_token() {
        let impostor = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = impostor.local_addr().unwrap();
        let caller = thread::spawn(move || knock(address, 1, "right"));
        let (mut socket, _) = impostor.accept().unwrap();
        socket.write_all(&[0; 48]).unwrap();
        assert!(matches!(caller.join().unwrap(), Some(Refusal::WrongToken)));
    }
}
