//! Connections between ranks that a stranger cannot join. One side opens a [`Door`], and the other knocks.
//!
//! | from | bytes |
//! |---|---|
//! | caller | [`GREETING`], its rank, a nonce |
//! | door | a nonce |
//! | caller | an HMAC of all that, keyed with the token |
//! | door | one of its own |
//!
//! So a stranger learns sixteen random bytes, and nothing to guess the token against. Every release keeps
//! this exchange, which is how ranks of different releases get far enough to say so.
//!
//! A door may also know a public job ID. A caller that was refused can repeat the exchange with that as the key. It is
//! not admitted, but both sides learn that they are of one job and have different tokens.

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
/// The visitors that may be half way in. One more pushes the oldest out, so silent ones hold up nobody.
const LOBBY: usize = 64;

/// A listening socket.
pub(crate) struct Door {
    listener: Socket,
    token: Token,
    lobby: VecDeque<Visitor>,
    /// How many have greeted as a rank does, and then shown a wrong token.
    pub(crate) wrong_tokens: usize,
    job_id: Option<Token>,
    /// By rank, whether a caller has shown the job ID in place of the token.
    only_job_id: Vec<bool>,
}

struct Visitor {
    socket: Socket,
    /// What both sides have said.
    conversation: Vec<u8>,
}

enum Verdict {
    Undecided,
    Rank(usize),
    WrongToken,
    OnlyJobId(usize),
}

/// An address that only this node has, and that leaves no file behind.
pub(crate) fn local_address(name: &str) -> SockAddr {
    SockAddr::unix(format!("\0ferrybench-{name}")).expect("a short name")
}

/// Whether the other end of a local socket belongs to another user. Over TCP that cannot be known.
#[allow(unsafe_code)]
fn is_other_user(socket: &Socket) -> bool {
    // rustix's call cannot return the process number 0, which a peer in another PID namespace has.
    let (mut peer, mut len) = (libc::ucred { pid: 0, uid: !0, gid: !0 }, size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the pointers are to locals, of the type and length that the option has.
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

    /// Makes it the door of a job of `size` ranks.
    pub(crate) fn of_job(self, job_id: &Token, size: usize) -> Self {
        Self { job_id: Some(job_id.clone()), only_job_id: vec![false; size], ..self }
    }

    /// Whether a caller has said that it is this rank of the job, and has another token.
    pub(crate) fn lacks_token(&self, rank: usize) -> bool {
        self.only_job_id.get(rank) == Some(&true)
    }

    /// On every address of the node.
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

    /// Where a door for TCP listens.
    pub(crate) fn address(&self) -> Result<SocketAddr> {
        let address = self.listener.local_addr().map_err(Error::channel)?;
        address.as_socket().ok_or_else(|| Error::channel("a local socket has no port"))
    }

    /// The next caller that has proved itself, with the rank that it claims, without waiting for one.
    pub(crate) fn admit(&mut self) -> Option<(usize, Socket)> {
        // A connection that fails on its way in is a visitor that left.
        if let Ok((socket, _)) = self.listener.accept()
            && !is_other_user(&socket)
            && socket.set_nonblocking(true).is_ok()
        {
            self.lobby.push_front(Visitor { socket, conversation: Vec::new() });
            self.lobby.truncate(LOBBY);
        }
        for _ in 0..self.lobby.len() {
            let mut visitor = self.lobby.pop_front()?;
            // A caller that was pushed out of a full lobby also thinks that its token is wrong.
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

    /// A new socket has room for these few bytes.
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

    /// What a visitor got, and whom the door let in meanwhile.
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
        // The door may hang up at any point.
        let _ = socket.write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write));
        let _ = socket.read_to_end(&mut heard);
        heard
    }

    #[test]
    fn only_the_token_opens_the_door() {
        let (mut door, address) = door();
        let mut call = |token| visit(&mut door, || knock(address, 7, token));
        assert!(matches!(call("wrong"), (Some(Refusal::WrongToken), admitted) if admitted.is_empty()));
        assert!(matches!(call("right"), (None, admitted) if admitted == [7]));
        assert_eq!(door.wrong_tokens, 1);
    }

    #[test]
    fn the_job_id_is_acknowledged_after_a_wrong_token_and_admits_nobody() {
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
    fn a_stranger_hears_a_nonce_at_most() {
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
    fn silent_strangers_keep_no_rank_out() {
        let (mut door, address) = door();
        let (_, admitted) = visit(&mut door, || {
            let _crowd: Vec<_> = (0..2 * LOBBY).map(|_| TcpStream::connect(address).unwrap()).collect();
            knock(address, 1, "right")
        });
        assert_eq!(admitted, [1]);
    }

    #[test]
    fn a_caller_that_gets_no_thread_says_so() {
        // `ulimit -u` does not hold for root, so this test runs again with stacks that no thread can have.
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
    fn a_caller_does_not_trust_a_door_that_lacks_the_token() {
        let impostor = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = impostor.local_addr().unwrap();
        let caller = thread::spawn(move || knock(address, 1, "right"));
        let (mut socket, _) = impostor.accept().unwrap();
        socket.write_all(&[0; 48]).unwrap();
        assert!(matches!(caller.join().unwrap(), Some(Refusal::WrongToken)));
    }
}
