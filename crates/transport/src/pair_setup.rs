//! What a transport knows about its two ranks while it connects, and the checks of whether it can serve them.

use std::fmt::Display;

use ferrybench_bootstrap::Group;
use ferrybench_memory::{Buffer, ExportedBuffer, Gpu, MemoryKind};
use ferrybench_record::{CauseCode, NoteCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Rejection, Result};
use crate::link::{Direction, PerDirection};
use crate::p2p::no_p2p_reason;
use crate::path_info::PathInfo;
use crate::settings::TransportSettings;

/// The memory, GPUs and locations of two ranks that are connecting. Both ranks hold the same information, so they reach
/// the same decisions without further communication.
pub(crate) struct PairSetup<'a> {
    pub(crate) group: &'a Group,
    pub(crate) peer: usize,
    /// The GPU that holds this rank's buffers.
    pub(crate) gpu: Option<&'a Gpu>,
    /// The GPU that this process has open, if any. A process can use only one.
    pub(crate) process_gpu: &'a mut Option<Gpu>,
    /// The GPU of the peer, if this rank has host buffers and has opened it to issue copies.
    pub(crate) peer_gpu: Option<Gpu>,
    pub(crate) settings: &'a TransportSettings,
    /// Both ranks, with the lower rank first.
    sides: [RankBuffers; 2],
    /// The reason why the ranks cannot share memory, or `None` if they can.
    pub(crate) no_sharing_reason: Option<String>,
    /// Whether the link maps buffers of another node, which must therefore have fabric handles.
    pub(crate) uses_fabric_handles: bool,
    pub(crate) path_info: &'a mut PathInfo,
}

/// A summary of the buffers that a rank is going to register.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BufferSpec {
    /// The kind of memory that all of the buffers use.
    pub memory: MemoryKind,
    /// The approximate total size, so that a transport can reject, while connecting, buffers that do not fit in the
    /// GPU's BAR1.
    pub bytes: usize,
}

/// What each rank sends to its peer about its buffers.
#[derive(Serialize, Deserialize)]
struct RankBuffers {
    rank: usize,
    memory: MemoryKind,
    bytes: usize,
    /// The UUID of the GPU that holds the buffers.
    gpu: Option<String>,
}

impl<'a> PairSetup<'a> {
    /// Exchanges buffer and GPU information with `peer`. `gpu` holds this rank's buffers. Collective over the pair.
    pub(crate) fn new(
        group: &'a Group,
        peer: usize,
        BufferSpec { memory, bytes }: BufferSpec,
        gpu: Option<&'a Gpu>,
        process_gpu: &'a mut Option<Gpu>,
        settings: &'a TransportSettings,
        path_info: &'a mut PathInfo,
    ) -> Result<Self> {
        let ours = RankBuffers { rank: group.rank(), memory, bytes, gpu: gpu.map(|gpu| gpu.info().uuid.clone()) };
        let theirs = group.sendrecv(peer, &ours)?;
        let sides = if ours.rank < peer { [ours, theirs] } else { [theirs, ours] };
        let (peer_gpu, no_sharing_reason) = (None, None);
        let mut pair = Self {
            group,
            peer,
            gpu,
            process_gpu,
            peer_gpu,
            settings,
            sides,
            no_sharing_reason,
            uses_fabric_handles: false,
            path_info,
        };
        pair.no_sharing_reason = pair.probe_memory_sharing()?;
        Ok(pair)
    }

    /// Returns the reason why the ranks cannot share memory, if there is one. Collective over the pair.
    ///
    /// It maps a test buffer, because nothing else shows whether two users or two containers may open each other's
    /// memory.
    fn probe_memory_sharing(&self) -> Result<Option<String>> {
        let [first, second] = self.sides.each_ref().map(|side| self.group.node(side.rank));
        if !self.on_one_node() {
            return Ok(Some(format!("the ranks are on different nodes, {} and {}", first.host, second.host)));
        } else if !first.shares_pid_namespace(second) {
            return Ok(Some("the ranks share a node, but not its PID namespace, as in two containers".into()));
        }
        let ours = Buffer::new(MemoryKind::Pinned, 1, None)?;
        let theirs = Buffer::import(&self.group.sendrecv(self.peer, &ours.export()?)?, None);
        Error::rejection_of(self.agree(theirs))
    }

    /// Returns the GPU with which this rank issues copies.
    pub(crate) fn copying_gpu(&self) -> Option<&Gpu> {
        self.gpu.or(self.peer_gpu.as_ref())
    }

    pub(crate) fn on_one_node(&self) -> bool {
        self.group.node(self.group.rank()).is_same(self.group.node(self.peer))
    }

    /// Returns the value of `ours` if both ranks succeeded, and otherwise [`Error::Unsupported`] on both. Collective
    /// over the pair.
    pub(crate) fn agree<T>(&self, ours: std::result::Result<T, impl Display>) -> Result<T> {
        self.group.agree(self.peer, ours).map_err(Error::from_collective)
    }

    /// Returns both ranks' values, with the lower rank's first. Collective over the pair.
    pub(crate) fn allgather<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<[T; 2]> {
        let theirs = self.group.sendrecv(self.peer, &ours)?;
        Ok(if self.side() == 0 { [ours, theirs] } else { [theirs, ours] })
    }

    /// Returns this rank's index in the result of [`allgather`](Self::allgather).
    pub(crate) fn side(&self) -> usize {
        usize::from(self.group.rank() > self.peer)
    }

    /// Returns both ranks' kinds of memory, with the lower rank's first.
    pub(crate) fn memory(&self) -> [MemoryKind; 2] {
        self.sides.each_ref().map(|side| side.memory)
    }

    /// Returns the HCA or network interface that `--nic` assigns to this rank.
    pub(crate) fn nic(&self) -> Option<&str> {
        let (nics, rank) = (&self.settings.nics, self.group.rank());
        nics.iter().cycle().nth(if nics.len() > 2 { self.group.world_rank(rank) } else { rank }).map(String::as_str)
    }

    /// Adds a note for the user about how the messages are moved.
    pub(crate) fn note(&mut self, code: NoteCode, text: impl Into<String>) {
        self.path_info.notes.add(code.info(text));
    }

    /// Records that the tuning option `option` affects this connection and has the given value.
    pub(crate) fn record_setting(&mut self, option: &str, value: impl Display) {
        self.path_info.tuning.insert(option.into(), value.to_string());
    }

    /// Returns the `given` threshold or else the default. Only a threshold that was given is recorded.
    pub(crate) fn resolve_threshold(&mut self, option: &str, given: Option<usize>, default: usize) -> usize {
        given.inspect(|threshold| self.record_setting(option, threshold)).unwrap_or(default)
    }

    pub(crate) fn gpu_layout(&self) -> GpuLayout {
        match (&self.sides[0].gpu, &self.sides[1].gpu) {
            (None, None) => GpuLayout::None,
            (Some(first), Some(second)) if first == second => GpuLayout::Shared,
            (Some(_), Some(_)) => GpuLayout::Two,
            _ => GpuLayout::One,
        }
    }

    /// Rejects `transport` unless both ranks have host buffers. The message suggests using `instead`.
    pub(crate) fn require_host(&self, transport: &str, instead: &str) -> Result<()> {
        let on_gpu = self.memory().into_iter().find(|memory| !memory.is_host());
        reject(
            transport,
            on_gpu.map(|memory| format!("it supports only host memory, and a rank has {memory} memory")),
            instead,
        )
    }

    /// Rejects `transport` unless at least one rank has device or managed buffers.
    pub(crate) fn require_gpu(&self, transport: &str) -> Result<()> {
        let reason = "it needs a device buffer, and both ranks have host memory";
        reject(transport, self.memory().iter().all(|memory| memory.is_host()).then_some(reason), "shm, verbs or tcp")
    }

    /// Rejects `transport` unless both ranks have device buffers. The message suggests using `instead`.
    pub(crate) fn require_device(&self, transport: &str, instead: &str) -> Result<()> {
        let other = self.memory().into_iter().find(|&memory| memory != MemoryKind::Device);
        let reason = other.map(|memory| format!("it supports only device memory, and a rank has {memory} memory"));
        reject(transport, reason, instead)
    }

    /// Rejects `transport` unless the device buffers can be pinned and fit in the GPU's BAR1. Collective over the pair.
    pub(crate) fn require_pinning(&self, transport: &str) -> Result<()> {
        self.require_gpu(transport)?;
        let managed = self.sides.iter().find(|side| side.memory == MemoryKind::Managed).map(|side| side.rank);
        reject(transport, managed.map(|rank| format!("rank {rank}'s managed memory cannot be pinned")), "staged")?;
        let on_our_gpu = self.sides.iter().filter(|side| side.gpu == self.sides[self.side()].gpu);
        let bytes = on_our_gpu.map(|side| side.bytes).sum();
        self.agree(self.gpu.map_or(Ok(()), |gpu| gpu.require_bar1(bytes)))
    }

    /// Rejects `what`, which names a transport or a variant of one such as "staged over shm", unless the ranks can
    /// share memory.
    pub(crate) fn require_sharing(&self, what: &str, instead: &str) -> Result<()> {
        reject(what, self.no_sharing_reason.as_ref(), instead)
    }

    /// Rejects `transport` unless a GPU can copy directly between the two ranks' buffers.
    pub(crate) fn require_mapping(&self, transport: &str) -> Result<()> {
        self.require_gpu(transport)?;
        self.require_sharing(transport, "gdr, gdrcopy or staged")?;
        reject(transport, self.no_mapping_reason()?, "staged")
    }

    /// Returns the reason why one rank cannot map the other's buffers for a GPU copy, if there is one. Collective over
    /// the pair.
    pub(crate) fn no_mapping_reason(&self) -> Result<Option<String>> {
        let private = self.sides.iter().find(|side| matches!(side.memory, MemoryKind::Pageable | MemoryKind::Managed));
        match (private, self.gpu.filter(|_| self.gpu_layout() == GpuLayout::Two)) {
            (Some(side), _) => {
                Ok(Some(format!("another process cannot map rank {}'s {} memory", side.rank, side.memory)))
            }
            (None, Some(gpu)) => no_p2p_reason(self.group, self.peer, gpu),
            (None, None) => Ok(None),
        }
    }

    /// Returns the rank that issues direct copies in `direction`.
    ///
    /// Normally that is the sender. If only one rank has a GPU, it issues all copies. If both use the same GPU, the
    /// lower rank does, because two processes would be time-sliced at about 140 µs per switch.
    pub(crate) fn initiator(&self, direction: Direction) -> usize {
        match (self.gpu_layout(), direction) {
            (GpuLayout::One | GpuLayout::Shared, _) => self.sides[usize::from(self.sides[0].gpu.is_none())].rank,
            (_, Direction::Send) => self.group.rank(),
            (_, Direction::Receive) => self.peer,
        }
    }

    /// Allocates `size` bytes of zeroed shared memory for each direction, which `gpu` can also access. Collective over
    /// the pair.
    pub(crate) fn alloc_shared(&self, size: usize, gpu: Option<&Gpu>) -> Result<PerDirection<Buffer>> {
        let send = Buffer::new(MemoryKind::Pinned, size, gpu)?;
        let receive = import(self.group, &self.group.sendrecv(self.peer, &send.export()?)?, gpu)?;
        Ok(PerDirection { send, receive })
    }
}

/// How the buffers of a pair are spread over GPUs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GpuLayout {
    /// Both ranks have host buffers.
    None,
    /// One rank has its buffers on a GPU, and the other has host buffers.
    One,
    /// Both ranks use the same GPU.
    Shared,
    /// Each rank has its own GPU.
    Two,
}

/// Maps a buffer that the peer exported. If that fails because a rank has exited, the exit is reported.
pub(crate) fn import(group: &Group, export: &ExportedBuffer, gpu: Option<&Gpu>) -> Result<Buffer> {
    Buffer::import(export, gpu).map_err(|error| Error::from(error).or_peer_abort(group))
}

/// Rejects the pair's buffers if there is a `reason` to, and suggests using `instead`.
fn reject(transport: &str, reason: Option<impl Display>, instead: &str) -> Result<()> {
    let Some(reason) = reason else { return Ok(()) };
    let cause = CauseCode::UnsupportedBuffers.with_text(format!("{reason}; use {instead}"));
    let reason = format!("transport {transport} cannot serve these buffers: {}", cause.text);
    Err(Error::Unsupported(Rejection { reason, cause }))
}
