//! What a transport knows about the two ranks that it joins.

use std::fmt::Display;

use ferrybench_memory::{Buffer, Export, Gpu, MemoryKind};
use ferrybench_ranks::{self as ranks, Group};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::account::Account;
use crate::error::{Error, Result};
use crate::link::{Direction, Duplex, Route};

/// Both ranks build the same picture, so they take the same decisions without further talk.
pub(crate) struct Pair<'a> {
    pub(crate) group: &'a Group,
    pub(crate) peer: usize,
    pub(crate) gpu: Option<&'a Gpu>,
    /// The lower rank first.
    sides: [Side; 2],
    /// Why they cannot share memory, if they cannot.
    pub(crate) apart: Option<String>,
    /// Whether each GPU reaches the other's memory.
    peer_access: bool,
    pub(crate) account: &'a mut Account,
}

/// The buffers that a rank is going to register.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Buffers {
    /// Where all of them live.
    pub memory: MemoryKind,
    /// About how large they are together, so that a path with no room for them is known early.
    pub bytes: usize,
}

#[derive(Serialize, Deserialize)]
struct Side {
    rank: usize,
    memory: MemoryKind,
    bytes: usize,
    gpu: Option<String>,
}

impl<'a> Pair<'a> {
    /// Compares notes with `peer`. `gpu` is the one that holds this rank's buffers.
    pub(crate) fn meet(
        group: &'a Group,
        peer: usize,
        Buffers { memory, bytes }: Buffers,
        gpu: Option<&'a Gpu>,
        account: &'a mut Account,
    ) -> Result<Self> {
        let ours = Side { rank: group.rank(), memory, bytes, gpu: gpu.map(|gpu| gpu.info().uuid.clone()) };
        let theirs = group.exchange(peer, &ours)?;
        let reaches = match (gpu, &theirs.gpu) {
            (Some(gpu), Some(uuid)) => gpu.info().reaches(uuid)?,
            _ => true,
        };
        let peer_access = group.exchange(peer, &reaches)? && reaches;
        let sides = if ours.rank < peer { [ours, theirs] } else { [theirs, ours] };
        let mut pair = Self { group, peer, gpu, sides, apart: None, peer_access, account };
        pair.apart = pair.obstacle_to_sharing()?;
        Ok(pair)
    }

    /// Only a trial tells whether two users, or two containers of one, may open each other's memory.
    fn obstacle_to_sharing(&self) -> Result<Option<String>> {
        let [first, second] = self.sides.each_ref().map(|side| self.group.node(side.rank));
        if !self.on_one_node() {
            return Ok(Some(format!("the ranks are on different nodes, {} and {}", first.host, second.host)));
        } else if !first.shares_processes(second) {
            return Ok(Some("the ranks share a node, but not its PID namespace, as in two containers".into()));
        }
        let ours = Buffer::new(MemoryKind::Pinned, 1, None)?;
        let theirs = Buffer::import(&self.group.exchange(self.peer, &ours.export()?)?, None);
        Ok(Error::attempt(self.agree(theirs))?.err())
    }

    pub(crate) fn on_one_node(&self) -> bool {
        self.group.node(self.group.rank()).is_same(self.group.node(self.peer))
    }

    /// Passes on `ours` if the peer has succeeded too, and otherwise refuses on both ranks.
    pub(crate) fn agree<T>(&self, ours: std::result::Result<T, impl Display>) -> Result<T> {
        self.group.agree(self.peer, ours).map_err(refused)
    }

    /// Both ranks' values, the lower rank's first.
    pub(crate) fn gather<T: Serialize + DeserializeOwned>(&self, ours: T) -> Result<[T; 2]> {
        let theirs = self.group.exchange(self.peer, &ours)?;
        Ok(if self.side() == 0 { [ours, theirs] } else { [theirs, ours] })
    }

    /// This rank's place in what [`gather`](Self::gather) returns.
    pub(crate) fn side(&self) -> usize {
        usize::from(self.group.rank() > self.peer)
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
            Some(Side { memory, .. }) => {
                Err(refusal(transport, &format!("it moves host memory, and a rank has {memory} memory; use {instead}")))
            }
            None => Ok(()),
        }
    }

    /// Refuses `transport` unless a rank has its buffers on a GPU.
    pub(crate) fn require_gpu(&self, transport: &str) -> Result<()> {
        if self.both(MemoryKind::is_host) {
            return Err(refusal(
                transport,
                "it needs a device buffer, and both ranks have host memory; use shm, verbs or tcp",
            ));
        }
        Ok(())
    }

    /// Refuses `transport` unless the device buffers can be pinned, and the bus has a window on all of them.
    pub(crate) fn require_pinning(&self, transport: &str) -> Result<()> {
        self.require_gpu(transport)?;
        if let Some(Side { rank, .. }) = self.sides.iter().find(|side| side.memory == MemoryKind::Managed) {
            return Err(refusal(transport, &format!("rank {rank}'s managed memory cannot be pinned; use staged")));
        }
        let on_our_gpu = self.sides.iter().filter(|side| side.gpu == self.sides[self.side()].gpu);
        let bytes = on_our_gpu.map(|side| side.bytes).sum();
        self.agree(self.gpu.map_or(Ok(()), |gpu| gpu.require_bar1(bytes)))
    }

    /// Refuses `what`, a transport or a link, unless the ranks can share memory.
    pub(crate) fn require_sharing(&self, what: &str, instead: &str) -> Result<()> {
        self.apart.as_ref().map_or(Ok(()), |why| Err(refusal(what, &format!("{why}; use {instead}"))))
    }

    /// Refuses `transport` unless a GPU can copy straight between the ranks' buffers.
    pub(crate) fn require_mapping(&self, transport: &str) -> Result<()> {
        self.require_gpu(transport)?;
        self.require_sharing(transport, "gdr, gdrcopy or staged")?;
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
        let proven = ARCHITECTURE_IS_PROVEN && self.gpus() != Gpus::Two && self.on_one_node();
        Route {
            transport,
            mechanism: mechanism.into(),
            driver: None,
            local: false,
            awaits_receive: false,
            reaches_running_kernels: true,
            proven,
        }
    }

    /// Zeroed memory that both ranks see, one piece for each direction, which `gpu` can reach too.
    pub(crate) fn share(&self, size: usize, gpu: Option<&Gpu>) -> Result<Duplex<Buffer>> {
        let send = Buffer::new(MemoryKind::Pinned, size, gpu)?;
        let receive = import(self.group, &self.group.exchange(self.peer, &send.export()?)?, gpu)?;
        Ok(Duplex { send, receive })
    }
}

/// Others have run only in QEMU.
pub(crate) const ARCHITECTURE_IS_PROVEN: bool = cfg!(target_arch = "x86_64");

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

/// For the error of a call that fails on both ranks alike.
pub(crate) fn refused(error: ranks::Error) -> Error {
    match error {
        ranks::Error::Unavailable(why) => Error::Refused(why),
        other => other.into(),
    }
}

fn refusal(transport: &str, why: &str) -> Error {
    Error::Refused(format!("transport {transport} cannot serve these buffers: {why}"))
}
