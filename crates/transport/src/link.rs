//! What a transport implements: ordered messages to and from one peer.

use std::ops::{Index, IndexMut};
use std::time::Duration;

use ferrybench_memory::Buffer;

use crate::error::Result;
use crate::regions::{Regions, Span};
use crate::run::Run;

/// Messages to and from one peer.
///
/// The n-th send of one side meets the n-th receive of the other, which has the same length. A send
/// is complete when its source may be overwritten and its delivery needs nothing more from this
/// rank. A receive is complete when the CPU, or a kernel launched afterwards on any stream, would
/// read the whole message. Nothing is written to a destination before its receive is posted.
pub(crate) trait Link {
    /// Queues a send or a receive. Nothing needs to start before [`advance`](Self::advance).
    fn post(&mut self, direction: Direction, span: Span);

    /// The same for each message of a run.
    fn post_run(&mut self, direction: Direction, run: Run) {
        run.spans().for_each(|span| self.post(direction, span));
    }

    /// Gives a library messages that it is not to take for lone ones.
    fn post_window(&mut self, direction: Direction, spans: &[Span], _: &Regions) -> Result<()> {
        spans.iter().for_each(|&span| self.post(direction, span));
        Ok(())
    }

    /// Starts and moves on what it can, without waiting, and updates `progress`. That is the same
    /// value each time, because returning a copy through every layer stalls the CPU.
    fn advance(&mut self, regions: &Regions, progress: &mut Progress) -> Result<()>;

    /// Moves a message whole, or does nothing, with no queue in between. It is called only while
    /// nothing is outstanding, and such a message counts in no [`Progress`].
    fn attempt(&mut self, _: Direction, _: Span, _: &Regions) -> Result<Attempt> {
        Ok(Attempt::MustPost)
    }

    /// What [`Endpoint::volley`](crate::Endpoint::volley) asks of a library.
    fn volley(&mut self, _: Volley, _leads: bool, _spans: [&[Span]; 2], _: &Regions) -> Result<Option<Duration>> {
        Ok(None)
    }

    /// Whether it is somebody else's library, which is measured as its users call it. It then waits inside
    /// [`attempt`](Self::attempt) and [`finish`](Self::finish), and checks and readies their buffers itself. A send that it
    /// calls complete may still need this rank to call it.
    fn is_a_library(&self) -> bool {
        false
    }

    /// Like [`advance`](Self::advance), but a library returns only once so many messages are complete, counting
    /// from the link's first.
    fn finish(&mut self, _: Direction, _count: u64, regions: &Regions, progress: &mut Progress) -> Result<()> {
        self.advance(regions, progress)
    }

    /// How `batch` messages of `len` bytes travel when they are posted together.
    fn route(&self, direction: Direction, len: usize, batch: usize) -> Route;

    /// The lengths above which it handles a message differently, as far as this rank knows.
    fn limits(&self) -> Vec<usize> {
        Vec::new()
    }

    /// Readies one of this rank's buffers for messages, or with none lets go of it.
    fn register(&mut self, _region: usize, _: Option<&Buffer>) -> Result<()> {
        Ok(())
    }

    /// Whether this rank needs the peer's regions mapped.
    fn maps_peer(&self) -> bool {
        false
    }

    /// Takes resident kernels off the GPU until the next message.
    fn pause(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What became of an attempt to move a message at once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attempt {
    Done,
    /// It has not arrived, or there is no room for it.
    NotYet,
    /// The link does not move such a message this way.
    MustPost,
}

/// Which way a message goes, as this rank sees it.
// A whole word: moving a struct with padding in it stalls the CPU's store forwarding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Receive,
}

impl Direction {
    /// Both of them.
    pub(crate) const BOTH: [Self; 2] = [Self::Send, Self::Receive];
}

/// What two ranks exchange in one iteration of a benchmark.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volley {
    /// One message from the leader, and then one back.
    Messages,
    /// A window from the leader, and then one message back.
    Window,
    /// A window each way at once.
    Windows,
}

/// One value for each direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Duplex<T> {
    pub(crate) send: T,
    pub(crate) receive: T,
}

impl<T> Duplex<T> {
    pub(crate) fn try_from_fn(mut make: impl FnMut(Direction) -> Result<T>) -> Result<Self> {
        Ok(Self { send: make(Direction::Send)?, receive: make(Direction::Receive)? })
    }
}

impl<T> Index<Direction> for Duplex<T> {
    type Output = T;

    fn index(&self, direction: Direction) -> &T {
        match direction {
            Direction::Send => &self.send,
            Direction::Receive => &self.receive,
        }
    }
}

impl<T> IndexMut<Direction> for Duplex<T> {
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        match direction {
            Direction::Send => &mut self.send,
            Direction::Receive => &mut self.receive,
        }
    }
}

/// How far a link has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    /// How many of the posted sends and receives are complete, counting in order from the first.
    pub(crate) complete: Duplex<u64>,
    /// Rises when part of a message moves, which holds off the deadline.
    pub(crate) activity: u64,
}

impl Progress {
    /// Rises when anything moves.
    #[inline]
    pub(crate) fn steps(&self) -> u64 {
        self.complete.send + self.complete.receive + self.activity
    }
}

/// The path that messages take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// The transport, never `auto`.
    pub transport: &'static str,
    /// How it moves them, in a few words.
    pub mechanism: String,
    /// The rank that moves them all the way, if one does. Its completion is then the peer's too.
    pub driver: Option<usize>,
    /// Whether it stays within one memory, the host's or a GPU's, with no bus or socket on the way.
    pub local: bool,
    /// Whether a message cannot start before its sender has heard of the receive, over a network. A receive
    /// that is posted ahead of the reply then saves a round trip.
    pub awaits_receive: bool,
    /// Whether, as the receiver knows it, even a kernel that was running before a receive completed then reads the
    /// whole message.
    pub reaches_running_kernels: bool,
    /// Whether this path has ever run on real hardware.
    pub proven: bool,
}
