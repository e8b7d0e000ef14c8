//! A rank's source and destination buffers for a pt2pt benchmark, registered with its endpoint.

use ferrybench_memory::{Buffer, Slots};
use ferrybench_transport::{Endpoint, Region, Span};

use super::layout::Flow;
use super::pair_context::PairContext;
use crate::error::Result;

/// The buffer that this rank sends from, and the buffer that it receives into.
pub(crate) struct BufferPair {
    pub(crate) source: RegisteredBuffer,
    pub(crate) destination: RegisteredBuffer,
    /// A mapping of the peer's destination that is independent of the transport's. It exists only if both ranks use one
    /// GPU, and only on the rank that issues the copies. That rank checks the messages that it has sent, because the
    /// peer's kernels would start too late to detect an early completion.
    pub(crate) peer_destination: Option<Buffer>,
}

pub(crate) struct RegisteredBuffer {
    pub(crate) buffer: Buffer,
    pub(crate) region: Region,
}

impl BufferPair {
    /// Allocates and registers both buffers. `bytes` holds their sizes, indexed by sending rank. Collective over the
    /// pair.
    pub(crate) fn new(endpoint: &mut Endpoint, context: &PairContext, bytes: [usize; 2]) -> Result<Self> {
        let PairContext { group, memory, ref gpu, shared_gpu_initiator } = *context;
        let mut register = |sender: usize| -> Result<_> {
            let buffer = Buffer::new(memory, bytes[sender], gpu.as_ref())?;
            Ok(RegisteredBuffer { region: endpoint.register(&buffer)?, buffer })
        };
        let peer = 1 - group.rank();
        let mut buffers =
            Self { source: register(group.rank())?, destination: register(peer)?, peer_destination: None };
        if let Some(initiator) = shared_gpu_initiator {
            let ours = (initiator == peer).then(|| buffers.destination.buffer.export()).transpose()?;
            let theirs = group.sendrecv(peer, &ours)?;
            buffers.peer_destination = theirs.map(|export| Buffer::import(&export, gpu.as_ref())).transpose()?;
        }
        Ok(buffers)
    }

    /// Deregisters the buffers, and frees them after the peer has unmapped them. Collective over the pair.
    pub(crate) fn close(self, endpoint: &mut Endpoint) -> Result<()> {
        endpoint.pause()?;
        drop(self.peer_destination);
        endpoint.deregister(self.source.region)?;
        Ok(endpoint.deregister(self.destination.region)?)
    }
}

impl RegisteredBuffer {
    /// Returns the span of each message of a flow.
    pub(crate) fn spans(&self, flow: Flow) -> Vec<Span> {
        self.spans_from(flow, Slots::message_offset)
    }

    /// Returns the spans that the warm-up sends. They have the same length as those of [`spans`](Self::spans), but
    /// start at the guard bytes before each message, so that their data fails validation.
    pub(crate) fn warmup_spans(&self, flow: Flow) -> Vec<Span> {
        self.spans_from(flow, Slots::slot_offset)
    }

    fn spans_from(&self, flow: Flow, start: fn(Slots, usize) -> usize) -> Vec<Span> {
        let span = |message| self.region.span(start(flow.slots, message % flow.slots.count), flow.slots.len);
        (0..flow.messages()).map(span).collect()
    }
}
