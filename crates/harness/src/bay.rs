//! A rank's source and destination buffers for a pt2pt benchmark, registered with its endpoint.

use ferrybench_memory::{Buffer, Slots};
use ferrybench_transport::{Endpoint, Region, Span};

use crate::error::Result;
use crate::layout::Flow;
use crate::station::Station;

/// The buffer that this rank sends from, and the buffer that it receives into.
pub(crate) struct Bay {
    pub(crate) source: Registered,
    pub(crate) destination: Registered,
    /// A mapping of the peer's destination that is independent of the transport's. Only the initiator on a shared GPU
    /// has one, because it validates first.
    pub(crate) peer_destination: Option<Buffer>,
}

pub(crate) struct Registered {
    pub(crate) buffer: Buffer,
    pub(crate) region: Region,
}

impl Bay {
    /// Allocates and registers both buffers. `bytes` holds their sizes, indexed by sending rank. Collective over the
    /// pair.
    pub(crate) fn new(endpoint: &mut Endpoint, station: &Station, bytes: [usize; 2]) -> Result<Self> {
        let Station { group, memory, ref gpu, sole_driver } = *station;
        let mut register = |sender: usize| -> Result<_> {
            let buffer = Buffer::new(memory, bytes[sender], gpu.as_ref())?;
            Ok(Registered { region: endpoint.register(&buffer)?, buffer })
        };
        let peer = 1 - group.rank();
        let mut bay = Self { source: register(group.rank())?, destination: register(peer)?, peer_destination: None };
        if let Some(viewer) = sole_driver {
            let ours = (viewer == peer).then(|| bay.destination.buffer.export()).transpose()?;
            let theirs = group.exchange(peer, &ours)?;
            bay.peer_destination = theirs.map(|export| Buffer::import(&export, gpu.as_ref())).transpose()?;
        }
        Ok(bay)
    }

    /// Deregisters the buffers, and frees them after the peer has unmapped them. Collective over the pair.
    pub(crate) fn close(self, endpoint: &mut Endpoint) -> Result<()> {
        endpoint.pause()?;
        drop(self.peer_destination);
        endpoint.deregister(self.source.region)?;
        Ok(endpoint.deregister(self.destination.region)?)
    }
}

impl Registered {
    /// Returns the span of each message of a flow.
    pub(crate) fn spans(&self, flow: Flow) -> Vec<Span> {
        self.spans_from(flow, Slots::message_offset)
    }

    /// Returns spans of the same length in the same slots, but shifted, so that their data fails validation.
    pub(crate) fn decoys(&self, flow: Flow) -> Vec<Span> {
        self.spans_from(flow, Slots::slot_offset)
    }

    fn spans_from(&self, flow: Flow, start: fn(Slots, usize) -> usize) -> Vec<Span> {
        let span = |message| self.region.span(start(flow.slots, message % flow.slots.count), flow.slots.len);
        (0..flow.messages()).map(span).collect()
    }
}
