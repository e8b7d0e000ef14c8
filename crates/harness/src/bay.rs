//! A rank's source and destination buffers, registered with its transport.

use ferrybench_memory::{Buffer, Gpu, MemoryKind, Slots};
use ferrybench_ranks::Group;
use ferrybench_transport::{Region, Span};

use crate::error::Result;
use crate::exchange::Player;
use crate::layout::Flow;

pub(crate) struct Bay {
    pub(crate) source: Registered,
    pub(crate) destination: Registered,
    /// A mapping of the peer's destination that is not the transport's, for the rank that checks first.
    pub(crate) peer_destination: Option<Buffer>,
}

pub(crate) struct Registered {
    pub(crate) buffer: Buffer,
    region: Region,
}

impl Bay {
    /// Allocates and registers, together with the peer. `bytes` go by sender.
    pub(crate) fn new(player: &mut Player, memory: MemoryKind, gpu: Option<&Gpu>, bytes: [usize; 2]) -> Result<Self> {
        let mut register = |sender: usize| -> Result<_> {
            let buffer = Buffer::new(memory, bytes[sender], gpu)?;
            Ok(Registered { region: player.endpoint.register(&buffer)?, buffer })
        };
        Ok(Self { source: register(player.rank)?, destination: register(player.peer)?, peer_destination: None })
    }

    /// Lets rank `viewer` of the pair read the other's destination.
    pub(crate) fn show_destination(
        &mut self,
        group: &Group,
        peer: usize,
        viewer: usize,
        gpu: Option<&Gpu>,
    ) -> Result<()> {
        let ours = (viewer == peer).then(|| self.destination.buffer.export()).transpose()?;
        let theirs = group.exchange(peer, &ours)?;
        self.peer_destination = theirs.map(|export| Buffer::import(&export, gpu)).transpose()?;
        Ok(())
    }

    /// Frees the buffers, once the peer has let go of them.
    pub(crate) fn close(self, player: &mut Player) -> Result<()> {
        drop(self.peer_destination);
        player.endpoint.deregister(self.source.region)?;
        Ok(player.endpoint.deregister(self.destination.region)?)
    }
}

impl Registered {
    /// Where each message of a flow lies.
    pub(crate) fn spans(&self, flow: Flow) -> Vec<Span> {
        self.spans_from(flow, Slots::message_offset)
    }

    /// As many bytes from the same slots, but shifted, so that they do not pass for the messages.
    pub(crate) fn decoys(&self, flow: Flow) -> Vec<Span> {
        self.spans_from(flow, Slots::slot_offset)
    }

    fn spans_from(&self, flow: Flow, start: fn(Slots, usize) -> usize) -> Vec<Span> {
        let span = |message| self.region.span(start(flow.slots, message % flow.slots.count), flow.slots.len);
        (0..flow.messages()).map(span).collect()
    }
}
