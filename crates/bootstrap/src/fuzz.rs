//! Feeds arbitrary bytes to the out-of-band control protocol between ranks, over socket pairs, and panics if an
//! invariant is violated. `scripts/testing/fuzz` and the tests use it.
//!
//! The first line of an input is a script. Its first byte selects the rank and the group size, its second byte selects
//! the size of the chunks in which the data arrives and whether the peers then close their sockets, and each further
//! byte selects a call on the group, such as a barrier (see `call_group`). The remaining lines are what the other ranks
//! send, with an empty line between one rank's data and the next.

use std::io::Write;
use std::net::Shutdown;
use std::time::Duration;

use ferrybench_system::NodeIdentity;
use serde_json::{Value, json};

use crate::channel::{ControlChannel, Frame, Received};
use crate::error::Result;
use crate::group::Group;
use crate::group::nodes::NodeTable;
use crate::handshake::fuzz::socket_pair;
use crate::identity::RankIdentity;

/// The (rank, group size) combinations that an input can select.
const ROLES: [(usize, usize); 4] = [(0, 2), (1, 2), (0, 3), (2, 3)];
/// The timeout can be tiny because all data is written to the sockets before any wait starts.
const TIMEOUT: Duration = Duration::from_micros(1);
/// Inputs are truncated to this length, which fits in a socket buffer while nothing reads from it.
const MAX_INPUT_BYTES: usize = 32 << 10;

/// Returns a seed input in which the other ranks follow the protocol.
pub fn seed_input(role: u8) -> Vec<u8> {
    let (rank, size) = ROLES[usize::from(role) % ROLES.len()];
    let (version, node) = (json!({"ferrybench": crate::group::agreement::VERSION}), json!(NodeIdentity::local()));
    let all = |one: Value| if rank == 0 { one } else { vec![one; size].into() };
    // `calls` are the cases of `call_group`. `gathered` and `answers` are the messages that a peer sends, first to form
    // the group and then for those calls.
    let (calls, answers) = match rank {
        0 => ([0, 1, 2, 7, 5, 3], json!([null, {"size": "8"}, null, 7, null, null])),
        _ => ([0, 1, 2, 4, 5, 3], json!([null, {"Ok": null}, 7, 7, null])),
    };
    let nodes = if rank == 0 { node } else { json!(NodeTable::new(vec![NodeIdentity::local(); size])) };
    let gathered = [all(version), nodes, all(json!(Duration::MAX))];
    let bodies = gathered.into_iter().chain(answers.as_array().unwrap().clone());
    let mut input = [&[role % ROLES.len() as u8, 1][..], &calls, b"\n"].concat();
    for from in peers(rank, size) {
        for frame in bodies.clone().map(|body| Frame::Message { from, to: rank, body }).chain([Frame::Finalize(0)]) {
            input.extend(json!(frame).to_string().bytes().chain([b'\n']));
        }
        input.push(b'\n');
    }
    input
}

/// Feeds an input to the handshake, to a control channel and to a group. Returns the group's first error.
pub fn run_input(input: &[u8]) -> Result<()> {
    let mut lines = input[..input.len().min(MAX_INPUT_BYTES)].split_inclusive(|&byte| byte == b'\n');
    let Some([role, delivery, calls @ ..]) = lines.next() else { return Ok(()) };
    let lines: Vec<_> = lines.collect();
    // The factor spreads the chunk sizes from 1 byte to more than the 4 KiB that a channel reads at once.
    let (data, chunk_bytes) = (lines.concat(), 1 + usize::from(*delivery) * 17);
    crate::handshake::fuzz::fuzz_handshake(&data, *role, chunk_bytes);
    fuzz_channel(&data, chunk_bytes);
    let streams: Vec<_> = lines.split(|line| *line == b"\n").map(<[_]>::concat).collect();
    fuzz_group(ROLES[usize::from(*role) % ROLES.len()], &streams, delivery % 2 == 0, calls.trim_ascii_end())
}

fn peers(rank: usize, size: usize) -> std::ops::Range<usize> {
    if rank == 0 { 1..size } else { 0..1 }
}

/// Parses each complete line, and yields `None` for a line that is not a valid frame.
fn parse_frames(bytes: &[u8]) -> impl Iterator<Item = Option<Frame>> {
    let lines = bytes.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
    lines.map(|line| serde_json::from_slice(line).ok())
}

/// Checks that a channel yields one frame or one error per line and then closes, however the bytes are split.
fn fuzz_channel(bytes: &[u8], chunk_bytes: usize) {
    let (ours, mut theirs) = socket_pair();
    let (mut channel, mut received) = (ControlChannel::new(ours, TIMEOUT).unwrap(), Vec::new());
    for chunk in bytes.chunks(chunk_bytes) {
        theirs.write_all(chunk).unwrap();
        loop {
            match channel.try_receive() {
                Ok(Received::Nothing) => break,
                Ok(Received::Closed) => panic!("an open channel is taken for closed"),
                Ok(Received::Frame(frame)) => received.push(Some(json!(frame))),
                Err(error) => {
                    let text = error.to_string();
                    assert!(text.chars().count() < 400 && !text.contains(char::is_control), "{text:?}");
                    received.push(None);
                }
            }
        }
    }
    // Dropping the socket is not enough, because a process that another test has just forked holds a copy of it.
    theirs.shutdown(Shutdown::Write).unwrap();
    assert!(matches!(channel.try_receive(), Ok(Received::Closed)));
    assert_eq!(received, Vec::from_iter(parse_frames(bytes).map(|frame| Some(json!(frame?)))));
}

/// Forms a group whose peers have already sent `streams`, makes the `calls`, and checks that no invalid frame is
/// ignored.
fn fuzz_group((rank, size): (usize, usize), streams: &[Vec<u8>], peers_close: bool, calls: &[u8]) -> Result<()> {
    let (mut identity, mut others, mut has_invalid_frame) = (RankIdentity::new(rank, size), Vec::new(), false);
    for (index, peer) in peers(rank, size).enumerate() {
        let ((ours, mut theirs), data) = (socket_pair(), streams.get(index).map_or(&[][..], Vec::as_slice));
        theirs.write_all(data).unwrap();
        // In a group of three, a nonzero rank waits an extra second before it gives up on rank 0. Closing rank 0's
        // socket avoids that wait.
        if peers_close || (rank > 0 && size > 2) {
            theirs.shutdown(Shutdown::Write).unwrap();
        }
        has_invalid_frame |= parse_frames(data).any(|frame| match frame {
            Some(Frame::Message { from, to, .. }) if rank == 0 => from != peer || to >= size,
            Some(Frame::Message { from, to, .. }) => from >= size || to != rank,
            other => other.is_none(),
        });
        identity.sockets[peer] = Some(ours);
        others.push(theirs);
    }
    let group = Group::new(identity, TIMEOUT)?;
    assert_eq!(group.partition_by_node(NodeIdentity::is_same).concat().len(), size);
    let outcome = calls.iter().try_for_each(|&which| call_group(&group, which));
    // The channels are polled twice, because the error must persist.
    let is_reported = || group.poll_channels().is_err() && group.poll_channels().is_err();
    assert!(!has_invalid_frame || is_reported(), "a bad frame is passed over");
    group.finalize(0, || ());
    outcome
}

fn call_group(group: &Group, which: u8) -> Result<()> {
    let (size, peer) = (group.size(), usize::from(group.rank() == 0));
    match which % 9 {
        0 => group.allgather(Duration::MAX).map(|all| assert_eq!(all.len(), size)),
        1 => group.barrier(),
        2 => group.require_same("options", &[("size", 8)]),
        3 => group.agree(peer, Ok::<_, String>(())),
        4 => group.scatter(vec![7; size]).map(drop),
        5 => group.start_barrier(Some(7)).map(drop),
        6 => group.probe_all(),
        7 => group.gather(()).map(drop),
        _ => group.abort_monitor().peek_failure().map_or(Ok(()), Err),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_seed_inputs_succeed() {
        for role in 0..ROLES.len() as u8 {
            assert_eq!(run_input(&seed_input(role)).map_err(|error| error.to_string()), Ok(()), "role {role}");
        }
    }

    /// Returns the error that a seed input causes once the first occurrence of `old` in it is replaced by `new`.
    fn error_after_edit(role: u8, old: &str, new: &str) -> String {
        let input = String::from_utf8(seed_input(role)).unwrap().replacen(old, new, 1);
        run_input(input.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn an_invalid_frame_is_an_error() {
        let error = error_after_edit(0, r#"{"Message":{"body":null"#, "garbage\n{\"Message\":{\"body\":null");
        assert!(error.contains("cannot parse a frame"), "{error}");
    }

    #[test]
    fn a_misrouted_message_is_rejected() {
        let wrong_sender = error_after_edit(2, r#""from":1"#, r#""from":2"#);
        assert!(wrong_sender.ends_with("rank 1 sent an unexpected message, from 2 to 0"));
        let wrong_receiver = error_after_edit(3, r#""to":2"#, r#""to":1"#);
        assert!(wrong_receiver.ends_with("rank 0 sent an unexpected message, from 0 to 1"));
    }

    #[test]
    fn allgather_requires_one_value_per_rank() {
        let error = error_after_edit(1, &format!("[{},", json!(Duration::MAX)), "[");
        assert!(error.ends_with("rank 0 sent 1 values for 2 ranks"), "{error}");
    }

    #[test]
    fn the_table_of_nodes_must_have_one_for_each_rank() {
        for indices in ["[0]", "[0,1]"] {
            let error = error_after_edit(1, "[0,0]", indices);
            assert!(error.ends_with("rank 0 did not send a node for each of 2 ranks"), "{error}");
        }
    }
}
