//! Fuzzes both sides of the handshake, as part of [`crate::fuzz`].

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::Shutdown;

use socket2::{Domain, Socket, Type};

use super::token::{Nonce, Proof};
use super::{Caller, Door, GREETING, HELLO_BYTES, Token, Visitor};

pub(crate) fn pair() -> (Socket, Socket) {
    Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap()
}

/// Feeds `bytes` to a listener, `chunk_bytes` at a time, and then to a client. The listener's peer starts with the
/// correct magic bytes if bit 2 of `flags` is clear, and has the token if bit 3 is clear.
pub(crate) fn play(bytes: &[u8], manner: u8, piece: usize) {
    let (token, greeting) = (Token::new("right"), if manner & 4 == 0 { &GREETING[..] } else { &[] });
    visit(&[greeting, bytes].concat(), &token, manner & 8 == 0, piece);

    let (ours, mut theirs) = pair();
    theirs.write_all(bytes).and_then(|()| theirs.shutdown(Shutdown::Write)).unwrap();
    assert!(Caller::new(1, &token).greet(ours).is_err(), "a door without the token is trusted");
}

/// Checks that the listener accepts a peer exactly if it sends a valid hello and has the token. Any other peer must
/// receive no more than a nonce.
fn visit(bytes: &[u8], token: &Token, has_token: bool, piece: usize) {
    let ((socket, mut theirs), (listener, _)) = (pair(), pair());
    [&socket, &theirs, &listener].iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let lobby = VecDeque::from([Visitor { socket, conversation: Vec::new() }]);
    let (mut door, mut admitted) = (Door { lobby, ..Door::new(listener, token) }, None);
    let mut say = |theirs: &mut Socket, bytes: &[u8]| {
        for chunk in bytes.chunks(piece) {
            // The listener may close the connection at any point.
            let _ = theirs.write_all(chunk);
            admitted = door.admit().map(|(rank, _)| rank).or(admitted);
        }
    };
    let ((hello, rest), mut heard) = (bytes.split_at(bytes.len().min(HELLO_BYTES)), Vec::new());
    say(&mut theirs, hello);
    let _ = theirs.read_to_end(&mut heard);
    let proof = token.prove("caller", &[hello, &heard].concat());
    let is_whole = hello.len() == HELLO_BYTES;
    say(&mut theirs, if has_token && is_whole { &proof } else { &rest[..rest.len().min(2 * size_of::<Proof>())] });
    let _ = theirs.read_to_end(&mut heard);

    let claim = hello.strip_prefix(GREETING).filter(|_| has_token && is_whole).and_then(<[u8]>::first_chunk);
    assert_eq!(admitted, claim.map(|rank| u32::from_le_bytes(*rank) as usize));
    assert!(admitted.is_some() || heard.len() <= size_of::<Nonce>());
    drop(theirs);
    assert!(door.admit().is_none() && door.lobby.is_empty(), "a visitor that has left is kept");
}
