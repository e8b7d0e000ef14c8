//! Feeds arbitrary bytes to the control protocol over socket pairs, and panics if an invariant is violated.
//! `scripts/fuzz` and the tests use it.
//!
//! The first line of an input is a script. Its first byte selects the rank and the group size, its second byte selects
//! how the data arrives, and each further byte selects a call on the group. The remaining lines are what the other
//! ranks send, with an empty line between one rank's data and the next.

use std::io::Write;
use std::net::Shutdown;
use std::time::Duration;

use ferrybench_system::Node;
use serde_json::{Value, json};

use crate::channel::{Arrival, Channel, Frame};
use crate::door::fuzz::pair;
use crate::error::Result;
use crate::group::Group;
use crate::seat::Seat;

/// The (rank, group size) combinations that an input can select.
const SEATS: [(usize, usize); 4] = [(0, 2), (1, 2), (0, 3), (2, 3)];
/// The timeout can be tiny because all data is written to the sockets before any wait starts.
const TIMEOUT: Duration = Duration::from_micros(1);
/// Inputs are truncated to this length, which fits in a socket buffer while nothing reads from it.
const LONGEST: usize = 32 << 10;

/// Returns a seed input in which the other ranks follow the protocol.
pub fn sample(seat: u8) -> Vec<u8> {
    let (rank, size) = SEATS[usize::from(seat) % SEATS.len()];
    let (release, node) = (json!({"ferrybench": env!("CARGO_PKG_VERSION")}), json!(Node::here()));
    let all = |one: Value| if rank == 0 { one } else { vec![one; size].into() };
    let (calls, answers) = match rank {
        0 => ([0, 1, 2, 7, 5, 3], json!([null, {"size": "8"}, null, 7, null, null])),
        _ => ([0, 1, 2, 4, 5, 3], json!([null, {"Ok": null}, 7, 7, null])),
    };
    let gathered = [release, node, json!(Duration::MAX)].map(all);
    let bodies = gathered.into_iter().chain(answers.as_array().unwrap().clone());
    let mut input = [&[seat % SEATS.len() as u8, 1][..], &calls, b"\n"].concat();
    for from in peers(rank, size) {
        for frame in bodies.clone().map(|body| Frame::Message { from, to: rank, body }).chain([Frame::Farewell(0)]) {
            input.extend(json!(frame).to_string().bytes().chain([b'\n']));
        }
        input.push(b'\n');
    }
    input
}

/// Feeds an input to the handshake, to a control channel and to a group. Returns the group's first error.
pub fn play(input: &[u8]) -> Result<()> {
    let mut lines = input[..input.len().min(LONGEST)].split_inclusive(|&byte| byte == b'\n');
    let Some([seat, manner, calls @ ..]) = lines.next() else { return Ok(()) };
    let lines: Vec<_> = lines.collect();
    let (said, piece) = (lines.concat(), 1 + usize::from(*manner) * 17);
    crate::door::fuzz::play(&said, *seat, piece);
    decode(&said, piece);
    let streams: Vec<_> = lines.split(|line| *line == b"\n").map(<[_]>::concat).collect();
    converse(SEATS[usize::from(*seat) % SEATS.len()], &streams, manner % 2 == 0, calls.trim_ascii_end())
}

fn peers(rank: usize, size: usize) -> std::ops::Range<usize> {
    if rank == 0 { 1..size } else { 0..1 }
}

/// Parses each complete line, and yields `None` for a line that is not a valid frame.
fn frames(bytes: &[u8]) -> impl Iterator<Item = Option<Frame>> {
    let lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    lines.map(|line| serde_json::from_slice(line).ok())
}

/// Checks that a channel yields one frame or one error per line and then closes, however the bytes are split.
fn decode(bytes: &[u8], piece: usize) {
    let (ours, mut theirs) = pair();
    let (mut channel, mut heard) = (Channel::new(ours, TIMEOUT).unwrap(), Vec::new());
    for chunk in bytes.chunks(piece) {
        theirs.write_all(chunk).unwrap();
        loop {
            match channel.receive() {
                Ok(Arrival::Nothing) => break,
                Ok(Arrival::Closed) => panic!("an open channel is taken for closed"),
                Ok(Arrival::Frame(frame)) => heard.push(Some(json!(frame))),
                Err(error) => {
                    let text = error.to_string();
                    assert!(text.chars().count() < 400 && !text.contains(char::is_control), "{text:?}");
                    heard.push(None);
                }
            }
        }
    }
    drop(theirs);
    assert!(matches!(channel.receive(), Ok(Arrival::Closed)));
    assert_eq!(heard, Vec::from_iter(frames(bytes).map(|frame| Some(json!(frame?)))));
}

/// Forms a group whose peers have already sent `streams`, makes the `calls`, and checks that no invalid frame is
/// ignored.
fn converse((rank, size): (usize, usize), streams: &[Vec<u8>], hangs_up: bool, calls: &[u8]) -> Result<()> {
    let (mut seat, mut others, mut is_garbled) = (Seat::new(rank, size), Vec::new(), false);
    for (index, peer) in peers(rank, size).enumerate() {
        let ((ours, mut theirs), said) = (pair(), streams.get(index).map_or(&[][..], Vec::as_slice));
        theirs.write_all(said).unwrap();
        // With three ranks, a nonzero rank would wait an extra second for rank 0, so its peer always closes.
        if hangs_up || (rank > 0 && size > 2) {
            theirs.shutdown(Shutdown::Write).unwrap();
        }
        is_garbled |= frames(said).any(|frame| match frame {
            Some(Frame::Message { from, to, .. }) if rank == 0 => from != peer || to >= size,
            Some(Frame::Message { from, to, .. }) => from >= size || to != rank,
            other => other.is_none(),
        });
        seat.sockets[peer] = Some(ours);
        others.push(theirs);
    }
    let group = Group::new(seat, TIMEOUT)?;
    assert_eq!(group.sets(Node::is_same).concat().len(), size);
    let outcome = calls.iter().try_for_each(|&which| call(&group, which));
    assert!(!is_garbled || (group.check().is_err() && group.check().is_err()), "a bad frame is passed over");
    group.leave(0, || ());
    outcome
}

fn call(group: &Group, which: u8) -> Result<()> {
    let (size, peer) = (group.size(), usize::from(group.rank() == 0));
    match which % 9 {
        0 => group.gather(Duration::MAX).map(|all| assert_eq!(all.len(), size)),
        1 => group.barrier(),
        2 => group.require_same("options", &[("size", 8)]),
        3 => group.agree(peer, Ok::<_, String>(())),
        4 => group.scatter(vec![7; size]).map(drop),
        5 => group.line_up(Some(7)).map(drop),
        6 => group.barrier_after(TIMEOUT, &vec![Some(0); size]),
        7 => group.collect(()).map(drop),
        _ => group.lookout()?.news().map_or(Ok(()), Err),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_seed_inputs_succeed() {
        for seat in 0..SEATS.len() as u8 {
            assert_eq!(play(&sample(seat)).map_err(|error| error.to_string()), Ok(()), "seat {seat}");
        }
    }

    /// Returns the error that a seed input causes once the first occurrence of `old` in it is replaced by `new`.
    fn refusal(seat: u8, old: &str, new: &str) -> String {
        let input = String::from_utf8(sample(seat)).unwrap().replacen(old, new, 1);
        play(input.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn an_invalid_frame_is_an_error() {
        let refusal = refusal(0, r#"{"Message":{"body":null"#, "garbage\n{\"Message\":{\"body\":null");
        assert!(refusal.contains("a frame is not understood"), "{refusal}");
    }

    #[test]
    fn a_misrouted_message_is_rejected() {
        assert!(refusal(2, r#""from":1"#, r#""from":2"#).ends_with("rank 1 sent a stray message, from 2 to 0"));
        assert!(refusal(3, r#""to":2"#, r#""to":1"#).ends_with("rank 0 sent a stray message, from 0 to 1"));
    }

    #[test]
    fn allgather_requires_one_value_per_rank() {
        let node = json!(Node::here());
        let refusal = refusal(1, &format!("[{node},"), "[");
        assert!(refusal.ends_with("rank 0 sent 1 values for 2 ranks"), "{refusal}");
    }
}
