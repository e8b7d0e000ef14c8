//! What a transport knows about the two ranks that it joins.

use ferrybench_memory::{Buffer, Export, Gpu, MemoryKind};
use ferrybench_ranks::Group;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::link::{Direction, Duplex, Route};

/// Both ranks build the same picture, so they take the same decisions without further talk.
pub(crate) struct Pair<'a> {
    pub(crate) group: &'a Group,
    pub(crate) peer: usize,
    pub(crate) gpu: Option<&'a Gpu>,
    /// The lower rank first.
    sides: [Side; 2],
    /// Whether each GPU reaches the other's memory.
    peer_access: bool,
    /// What a reader of the result should be told.
    pub(crate) notes: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Side {
    rank: usize,
    memory: MemoryKind,
    gpu: Option<String>,
}

impl<'a> Pair<'a> {
    /// Compares notes with `peer`. `gpu` is the one that holds this rank's buffers.
    pub(crate) fn meet(group: &'a Group, peer: usize, memory: MemoryKind, gpu: Option<&'a Gpu>) -> Result<Self> {
        let ours = Side { rank: group.rank(), memory, gpu: gpu.map(|gpu| gpu.info().uuid.clone()) };
        let theirs = group.exchange(peer, &ours)?;
        let reaches = match (gpu, &theirs.gpu) {
            (Some(gpu), Some(uuid)) => gpu.info().reaches(uuid)?,
            _ => true,
        };
        let peer_access = group.exchange(peer, &reaches)? && reaches;
        let sides = if ours.rank < peer { [ours, theirs] } else { [theirs, ours] };
        Ok(Self { group, peer, gpu, sides, peer_access, notes: Vec::new() })
    }

    /// Whether `test` holds for the memory of both ranks.
    pub(crate) fn both(&self, test: impl Fn(MemoryKind) -> bool) -> bool {
        self.sides.iter().all(|side| test(side.memory))
    }

    pub(crate) fn gpus(&self) -> Gpus {
        match (&self.sides[0].gpu, &self.sides[1].gpu) {
            (None, None) => Gpus::None,
            (Some(first), Some(second)) if first == second => Gpus::Shared,
            (Some(_), Some(_)) => Gpus::Two,
            _ => Gpus::One,
        }
    }

    /// Refuses `transport` unless both ranks have host buffers.
    pub(crate) fn require_host(&self, transport: &str, instead: &str) -> Result<()> {
        match self.sides.iter().find(|side| !side.memory.is_host()) {
            Some(Side { rank, memory, .. }) => Err(refusal(
                transport,
                &format!("it moves host memory, and rank {rank} has {memory} memory; use {instead}"),
            )),
            None => Ok(()),
        }
    }

    /// Refuses `transport` unless a rank has its buffers on a GPU.
    pub(crate) fn require_gpu(&self, transport: &str) -> Result<()> {
        if self.both(MemoryKind::is_host) {
            return Err(refusal(transport, "it needs a device buffer, and both ranks have host memory; use shm"));
        }
        Ok(())
    }

    /// Refuses `transport` unless a GPU can copy straight between the ranks' buffers.
    pub(crate) fn require_mapping(&self, transport: &str) -> Result<()> {
        self.require_gpu(transport)?;
        self.obstacle_to_mapping().map_or(Ok(()), |why| Err(refusal(transport, &format!("{why}; use staged"))))
    }

    pub(crate) fn obstacle_to_mapping(&self) -> Option<String> {
        let private = self.sides.iter().find(|side| matches!(side.memory, MemoryKind::Pageable | MemoryKind::Managed));
        match private {
            Some(Side { rank, memory, .. }) => {
                Some(format!("another process cannot map rank {rank}'s {memory} memory"))
            }
            None => (!self.peer_access).then(|| "there is no peer access between the two GPUs".into()),
        }
    }

    /// The rank that copies straight between the buffers: the sender, unless only one rank has a GPU
    /// or both have the same. Two processes would take turns on that, at about 140 µs a turn.
    pub(crate) fn driver(&self, direction: Direction) -> usize {
        match (self.gpus(), direction) {
            (Gpus::One | Gpus::Shared, _) => self.sides[usize::from(self.sides[0].gpu.is_none())].rank,
            (_, Direction::Send) => self.group.rank(),
            (_, Direction::Receive) => self.peer,
        }
    }

    /// A route on which each rank does its own half, over some link.
    pub(crate) fn route(&self, transport: &'static str, mechanism: impl Into<String>) -> Route {
        Route { transport, mechanism: mechanism.into(), driver: None, local: false, proven: self.gpus() != Gpus::Two }
    }

    /// Zeroed memory that both ranks see, one piece for each direction, which `gpu` can reach too.
    pub(crate) fn share(&self, size: usize, gpu: Option<&Gpu>) -> Result<Duplex<Buffer>> {
        let send = Buffer::new(MemoryKind::Pinned, size, gpu)?;
        let receive = import(self.group, &self.group.exchange(self.peer, &send.export()?)?, gpu)?;
        Ok(Duplex { send, receive })
    }
}

/// The GPUs that hold a pair's buffers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gpus {
    None,
    /// The other rank has host buffers.
    One,
    /// Both ranks use the same.
    Shared,
    Two,
}

pub(crate) fn import(group: &Group, export: &Export, gpu: Option<&Gpu>) -> Result<Buffer> {
    Buffer::import(export, gpu).map_err(|error| Error::from(error).or_its_cause(group))
}

fn refusal(transport: &str, why: &str) -> Error {
    Error::Unavailable(format!("transport {transport} cannot serve these buffers: {why}"))
}
