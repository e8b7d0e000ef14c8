//! The test cases for the guarantees of the transport interface. Every rank runs every case, in the order of [`ALL`].

use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};
use std::{mem, thread};

use ferrybench_memory::{Buffer, Copies, MemoryKind, Stream};
use ferrybench_transport::{Direction, Error, Result};

use crate::allocations;
use crate::rig::{FENCE, Message, ROOM, Registered, Rig};

/// The staging chunk size. It is odd, to test misalignment, and small enough that large messages wrap around the ring.
pub(crate) const CHUNK: usize = 20_001;
pub(crate) const GDR_LIMIT: usize = 8192;

type Case = fn(&mut Rig) -> Result<()>;

pub(crate) const ALL: [(&str, Case); 14] = [
    ("every size around a limit arrives", sizes_around_limits),
    ("any alignment arrives", any_alignment),
    ("windows cross in every direction at once", windows_at_once),
    ("mixed sizes stay in order", mixed_sizes),
    ("blocking calls meet each other and posted ones", blocking),
    ("long ping-pongs wrap every ring and tag", ping_pong),
    ("receives may be posted ahead of replies", posted_ahead),
    ("steady traffic allocates nothing", no_allocation),
    ("a window may land on one buffer", one_buffer),
    ("nothing lands before its receive is posted", hand_over),
    ("a send waits for its event", send_after_event),
    ("buffers come and go", reallocation),
    ("both ranks name the same route", same_route),
    ("misuse is refused", misuse),
];

/// The message sizes at which a protocol switches: cache lines, inline RDMA writes, the copy kernel's tiles, staging
/// chunks, and the thresholds of `gdr`, `gdrcopy` and `auto`.
const LIMITS: [usize; 16] =
    [1, 16, 28, 56, 96, 168, 220, 280, 2048, 4096, GDR_LIMIT, CHUNK, 32 << 10, 64 << 10, 512 << 10, 2 << 20];

fn sizes_around_limits(rig: &mut Rig) -> Result<()> {
    for len in LIMITS.into_iter().flat_map(|limit| [limit - 1, limit, limit + 1]) {
        for (from, to) in rig.directions() {
            rig.transfer(&[(Message { seed: len as u64, from, to, len }, [256 - FENCE; 2])])?;
        }
    }
    Ok(())
}

fn any_alignment(rig: &mut Rig) -> Result<()> {
    for (seed, offsets) in (0..).zip([[1, 1], [11, 27], [1, 0], [0, 3], [65_500, 131_041]]) {
        for (len, (from, to)) in [7, 40, 9000, 70_001].into_iter().flat_map(|len| [(len, (0, 1)), (len, (1, 0))]) {
            let message = Message { seed, from, to, len };
            rig.transfer(&[(message, offsets)])?;
            rig.transfer(&[0, 1, 2].map(|slot| {
                (Message { seed: seed + 9 * slot, ..message }, offsets.map(|at| at + 80_001 * slot as usize))
            }))?;
        }
    }
    Ok(())
}

/// Returns messages of these lengths from every rank to every other, with source and destination offsets that do not
/// overlap.
fn all_to_all(rig: &Rig, lengths: &[usize]) -> Vec<(Message, [usize; 2])> {
    let (mut batch, mut used) = (Vec::new(), vec![[0, 0]; rig.peers.len() + 1]);
    for (from, to) in rig.directions() {
        for (seed, &len) in (100..).zip(lengths) {
            batch.push((Message { seed, from, to, len }, [used[from][0], used[to][1]]));
            used[from][0] += len + 2 * FENCE;
            used[to][1] += len + 2 * FENCE;
        }
    }
    batch
}

fn windows_at_once(rig: &mut Rig) -> Result<()> {
    // The first two windows overflow a shared ring, and the second also overflows a QP's send queue.
    for (len, window) in [(8, 300), (72, 1100), (0, 5), (24_000, 64), (ROOM / rig.peers.len() / 4 - 64, 4)] {
        rig.transfer(&all_to_all(rig, &vec![len; window]))?;
    }
    Ok(())
}

fn mixed_sizes(rig: &mut Rig) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(5);
    let mut lengths: Vec<_> = (0..300).map(|_| random.usize(..4096) >> random.u32(..10)).collect();
    lengths[150] = (1 << 20) + 1;
    rig.transfer(&all_to_all(rig, &lengths))
}

fn blocking(rig: &mut Rig) -> Result<()> {
    // There are more small messages than a ring holds. They come in threes of one length, which may share a packet, and
    // one large message is among them.
    let lengths = (0..400).map(|number| if number == 350 { 5000 } else { number / 3 % 60 });
    for (round, blocks) in (0..).zip([[true, true], [true, false], [false, true]]) {
        let message =
            |(seed, len): (u64, _)| (Message { seed: seed << 2 | round, from: 0, to: 1, len }, seed as usize * 8192);
        let batch: Vec<_> = (0..).zip(lengths.clone()).map(message).collect();
        batch.iter().try_for_each(|&(message, offset)| rig.prepare(message, offset))?;
        if let Some(&blocks) = blocks.get(rig.rank()) {
            let (peer, direction, end) = match rig.rank() {
                0 => (1, Direction::Send, &rig.source),
                _ => (0, Direction::Receive, &rig.destination),
            };
            let spans: Vec<_> = batch.iter().map(|(message, at)| end.region.span(at + FENCE, message.len)).collect();
            if blocks {
                spans.iter().try_for_each(|&span| rig.endpoint.transfer(peer, direction, &[span]))?;
            } else {
                let last = rig.endpoint.post(peer, direction, &spans)?;
                rig.endpoint.wait(last)?;
            }
        }
        rig.meet()?;
        if rig.rank() == 1 {
            batch.iter().try_for_each(|&(message, offset)| rig.expect(offset, &message.landed(), message))?;
        }
    }
    Ok(())
}

/// Runs many ping-pongs and validates only at the end, so that two processes on one GPU run at full speed.
fn ping_pong(rig: &mut Rig) -> Result<()> {
    let message = |seed: usize| Message {
        seed: seed as u64,
        from: seed % 2,
        to: 1 - seed % 2,
        len: [8, 100, 9000][seed / 2 % 3],
    };
    let messages: Vec<_> = (0..560).map(|number| (message(number), number / 2 * 9216)).collect();
    messages.iter().try_for_each(|&(message, offset)| rig.prepare(message, offset))?;
    for &(message, offset) in &messages {
        if let Some(request) = rig.post(message, offset)? {
            rig.endpoint.wait(request)?;
        }
    }
    rig.meet()?;
    let mut received = messages.iter().filter(|(message, _)| message.to == rig.rank());
    received.try_for_each(|&(message, offset)| rig.expect(offset, &message.landed(), message))
}

/// Posts each receive before the send that triggers its message. All messages use one destination but differ in
/// content.
fn posted_ahead(rig: &mut Rig) -> Result<()> {
    let rank = rig.rank();
    for len in [8, 3000].into_iter().filter(|_| rank < 2) {
        let message = |seed, from| Message { seed, from, to: 1 - from, len };
        let post_receive =
            |rig: &mut Rig, seed| rig.prepare(message(seed, 1 - rank), 0).and(rig.post(message(seed, 1 - rank), 0));
        let mut receive = if rank == 1 { post_receive(rig, 0)? } else { None };
        for round in 0..12 {
            rig.complete(receive.take(), message(round, 0), 0)?;
            if round + rank as u64 != 12 {
                receive = post_receive(rig, round + rank as u64)?;
            }
            rig.prepare(message(round, rank), 0)?;
            let send = rig.post(message(round, rank), 0)?;
            rig.complete(send, message(round, rank), 0)?;
            if rank == 0 {
                rig.complete(receive.take(), message(round, 1), 0)?;
            }
        }
    }
    Ok(())
}

fn no_allocation(rig: &mut Rig) -> Result<()> {
    if rig.peers.len() > 1 {
        return Ok(());
    }
    let (rank, peer) = (rig.rank(), rig.peers[0]);
    let spans = |end: &Registered| [8, 8, 100_000].map(|len| end.region.span(0, len));
    let (sources, destinations) = (spans(&rig.source), spans(&rig.destination));
    let mut exchange = || -> Result<()> {
        let received = rig.endpoint.post(peer, Direction::Receive, &destinations)?;
        let sent = rig.endpoint.post(peer, Direction::Send, &sources)?;
        rig.endpoint.wait(sent).and_then(|()| rig.endpoint.wait(received))
    };
    exchange()?;
    let before = allocations::so_far();
    for round in 0..20 {
        // Each rank is late once, so that its peer waits long enough to reach the periodic health checks.
        if round == rank {
            thread::sleep(Duration::from_millis(30));
        }
        exchange()?;
    }
    assert_eq!(allocations::so_far(), before);
    // A control message that arrives during a wait is buffered on the heap. One more exchange keeps each rank from
    // sending any until both have read their counts.
    exchange()
}

fn one_buffer(rig: &mut Rig) -> Result<()> {
    for (from, to) in rig.directions() {
        let message = Message { seed: 1, from, to, len: 50_000 };
        rig.prepare(message, 0)?;
        let last = (0..16).try_fold(None, |_, _| rig.post(message, 0))?;
        rig.complete(last, message, 0)?;
        rig.meet()?;
    }
    Ok(())
}

fn hand_over(rig: &mut Rig) -> Result<()> {
    for (seed, len, from) in [(1, 8, 0), (2, 8, 1), (3, 50_000, 0), (4, 50_000, 1)] {
        let message = Message { seed, from, to: 1 - from, len };
        rig.prepare(message, 0)?;
        let send = if rig.rank() == from { rig.post(message, 0)? } else { None };
        // This is also long enough for an idle persistent kernel to exit.
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(30) {
            rig.endpoint.flush()?;
            thread::yield_now();
        }
        rig.group.barrier()?;
        let request = if rig.rank() == message.to {
            rig.expect(0, &message.poison(), message)?;
            rig.post(message, 0)?
        } else {
            send
        };
        rig.complete(request, message, 0)?;
    }
    Ok(())
}

fn send_after_event(rig: &mut Rig) -> Result<()> {
    let on_gpu = rig.group.gather(rig.gpu.is_some())?;
    for (from, to) in rig.directions().into_iter().filter(|&(from, _)| on_gpu[from]) {
        let (late, behind) = (Message { seed: 1, from, to, len: 100_000 }, Message { seed: 2, from, to, len: 8 });
        rig.prepare(behind, 200_000)?;
        if rig.rank() != from {
            rig.prepare(late, 0)?;
            let requests = [rig.post(late, 0)?, rig.post(behind, 200_000)?];
            rig.complete(requests[0], late, 0)?;
            rig.complete(requests[1], behind, 200_000)?;
        } else {
            // Many copies of wrong data precede the right data, so a send that ignores the event is detected.
            let gpu = rig.gpu.clone().unwrap();
            let (stream, host) = (Stream::new(&gpu)?, Buffer::new(MemoryKind::Pinned, 1 << 20, Some(&gpu))?);
            host.write(4096, &late.fenced())?;
            let copy = |offset| Copies::one(rig.source.buffer.at(0), host.at(offset), late.len + 2 * FENCE);
            stream.copy(&Copies { count: 200, ..copy(200_000) })?;
            stream.copy(&copy(4096))?;
            stream.signal(&host.word(0), 1)?;
            rig.endpoint.send_after(to, rig.source.region.span(FENCE, late.len), stream.record()?)?;
            let request = rig.post(behind, 200_000)?;
            rig.complete(request, behind, 200_000)?;
            assert_eq!(host.word(0).load(Acquire), 1, "a send overtook the one that waited");
        }
        rig.meet()?;
    }
    Ok(())
}

fn reallocation(rig: &mut Rig) -> Result<()> {
    let mut kept = None;
    for round in 0..4 {
        let mut new = || Registered::new(&mut rig.endpoint, rig.memory, rig.gpu.as_ref(), 1 << 20);
        let (source, destination) = (new()?, new()?);
        let earlier = [mem::replace(&mut rig.source, source), mem::replace(&mut rig.destination, destination)];
        rig.transfer(&all_to_all(rig, &[8 + round, 70_000 + round]))?;
        match kept {
            None => kept = Some(earlier),
            Some(_) => earlier.into_iter().try_for_each(|old| rig.endpoint.deregister(old.region))?,
        }
    }
    let [source, destination] = kept.unwrap();
    let last = [mem::replace(&mut rig.source, source), mem::replace(&mut rig.destination, destination)];
    last.into_iter().try_for_each(|old| rig.endpoint.deregister(old.region))?;
    rig.transfer(&all_to_all(rig, &[ROOM / 4]))
}

fn same_route(rig: &mut Rig) -> Result<()> {
    for (&peer, (len, batch)) in rig.peers.iter().flat_map(|peer| [(peer, (8, 1)), (peer, (4 << 20, 64))]) {
        let ours = rig.endpoint.route(peer, Direction::Send, len, batch)?;
        let theirs =
            rig.group.exchange(peer, &format!("{:?}", rig.endpoint.route(peer, Direction::Receive, len, batch)?))?;
        assert_eq!(format!("{ours:?}"), theirs);
        assert!(ours.transport != "auto" && !ours.mechanism.is_empty(), "{ours:?}");
    }
    Ok(())
}

fn misuse(rig: &mut Rig) -> Result<()> {
    let (peer, rank) = (rig.peers[0], rig.rank());
    for offsets in [&[ROOM - 1][..], &[ROOM - 5, ROOM - 3, ROOM - 1], &[0, ROOM - 1, 2]] {
        let spans: Vec<_> = offsets.iter().map(|&offset| rig.source.region.span(offset, 2)).collect();
        assert!(matches!(rig.endpoint.post(peer, Direction::Send, &spans), Err(Error::Misuse(_))));
    }
    assert!(matches!(
        rig.endpoint.post(rank, Direction::Receive, &[rig.source.region.span(0, 1)]),
        Err(Error::Misuse(_))
    ));
    let other = if rig.memory == MemoryKind::Pinned { MemoryKind::Pageable } else { MemoryKind::Pinned };
    assert!(matches!(rig.endpoint.register(&Buffer::new(other, 8, None)?), Err(Error::Misuse(_))));

    let message = Message { seed: 1, from: 0, to: 1, len: 8 };
    rig.prepare(message, 0)?;
    let request = rig.post(message, 0)?;
    if request.is_some() {
        assert!(matches!(rig.endpoint.register(&rig.source.buffer), Err(Error::Misuse(_))));
    }
    rig.complete(request, message, 0)
}
