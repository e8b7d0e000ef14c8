//! Tests how much rank 0 sends to form a group of thousands of ranks, and how the ranks of a machine reach each other.

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use ferrybench_system::NodeIdentity;
use serde_json::json;

use super::Group;
use super::agreement::VERSION;
use crate::channel::Frame;
use crate::handshake::fuzz::socket_pair;
use crate::identity::RankIdentity;

const TIMEOUT: Duration = Duration::from_secs(600);

#[test]
fn rank_0_sends_each_rank_every_node_only_once() {
    // This process holds both ends of each connection, so a low limit on open files allows only a smaller job.
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let nodes = (files / 32).min(512) as usize;
    let (size, mut identity) = (8 * nodes, RankIdentity::root(8 * nodes));
    let connect = |rank: usize| {
        let (ours, theirs) = socket_pair();
        let mut node = NodeIdentity::local();
        if rank >= 8 {
            node.host = format!("node{:04}", rank / 8);
        }
        for body in [json!({"ferrybench": VERSION}), json!(node)] {
            writeln!(&theirs, "{}", json!(Frame::Message { from: rank, to: 0, body })).unwrap();
        }
        identity.sockets[rank] = Some(ours);
        theirs
    };
    let peers: Vec<_> = (1..size).map(connect).collect();
    let (monitor, sets) = thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let lines = |peer| BufReader::new(peer).split(b'\n').take(2).map(|line| line.unwrap().len());
            peers.iter().map(|peer| lines(peer).sum::<usize>()).max().unwrap()
        });
        let start = Instant::now();
        let group = Group::new(identity, TIMEOUT).unwrap();
        let bytes = reader.join().unwrap();
        println!("{size} ranks: {bytes} bytes to each, in {:.1?}", start.elapsed());
        assert!(bytes < 200 * nodes, "{bytes}");
        (group.abort_monitor(), group.partition_by_node(NodeIdentity::is_same))
    });
    assert!(sets.len() == nodes && sets.iter().all(|ranks| ranks.len() == 8));
    assert!(monitor.peek_failure().is_none());
    peers[size - 2].shutdown(Shutdown::Both).unwrap();
    assert!(monitor.peek_failure().unwrap().to_string().contains(&format!("rank {}", size - 1)));
}

#[test]
fn each_part_of_a_group_gathers_on_its_first_rank() {
    let gather = |identity: RankIdentity| {
        let group = Group::new(identity, TIMEOUT).unwrap();
        let members: Vec<_> = (group.rank() % 2..5).step_by(2).collect();
        let values = group.gather_among(&members, 10 * group.rank()).unwrap();
        group.reduce_broadcast(values, |all| all).inspect(|_| _ = group.finalize(0, || ())).unwrap()
    };
    thread::scope(|scope| {
        let mut root = RankIdentity::root(5);
        for rank in 1..5 {
            let (ours, theirs) = socket_pair();
            root.sockets[rank] = Some(ours);
            scope.spawn(move || gather(RankIdentity::connected(rank, 5, theirs)));
        }
        assert_eq!(gather(root), [vec![0, 20, 40], vec![10, 30], vec![], vec![], vec![]]);
    });
}
