//! Connects a placed rank to its peer, and converts the facts about that connection into the record's types.

use ferrybench_memory::mpi::About;
use ferrybench_memory::{Gpu, MemoryKind};
use ferrybench_ranks::Group;
use ferrybench_results::record::{Adapter, Mpi, Path, Rank};
use ferrybench_results::variables::recorded_value;
use ferrybench_transport::{Buffers, Direction, Endpoint, Settings};

use crate::error::Result;
use crate::placement::{Placement, shared_gpu};

/// What a rank of a connected pair needs to allocate buffers and to order its validation.
pub(crate) struct Station<'a> {
    pub(crate) group: &'a Group,
    pub(crate) memory: MemoryKind,
    pub(crate) gpu: Option<Gpu>,
    /// The rank that issues all copies, if both ranks use the same GPU.
    pub(crate) sole_driver: Option<usize>,
}

/// The description of a connected pair for the record. It is the same on both ranks.
pub(crate) struct Description {
    pub(crate) ranks: Vec<Rank>,
    /// One sentence for each component on the path that is an emulator or a mock.
    pub(crate) stand_ins: Vec<String>,
}

impl<'a> Station<'a> {
    /// Connects a pair for `buffers`. The route of `batch` messages of `len` bytes determines which rank issues the
    /// copies on a shared GPU. Collective over the pair.
    pub(crate) fn connect(
        group: &'a Group,
        placement: &Placement,
        buffers: Buffers,
        settings: &Settings,
        (len, batch): (usize, usize),
    ) -> Result<(Self, Endpoint<'a>, Description)> {
        let (peer, gpu) = (1 - group.rank(), placement.gpu.clone());
        let endpoint = Endpoint::connect(group, &[peer], buffers, gpu.as_ref(), settings)?;

        let account = endpoint.account().clone();
        let emulated = emulated(gpu.as_ref()).into_iter();
        let stand_ins = group.gather(emulated.chain(account.stand_ins).collect::<Vec<_>>())?.concat();
        let adapter = account.adapter.map(|adapter| Adapter { name: adapter.name, details: adapter.details });
        let ranks = group.gather(Rank { adapter, ..placement.rank.clone() })?;
        let sole_driver = shared_gpu(&ranks).and(endpoint.route(peer, Direction::Send, len, batch)?.driver);
        Ok((Self { group, memory: buffers.memory, gpu, sole_driver }, endpoint, Description { ranks, stand_ins }))
    }
}

/// Returns the path that `batch` messages of `len` bytes take from rank `from` of a pair, in world ranks.
pub(crate) fn path(endpoint: &Endpoint, pair: &Group, from: usize, len: usize, batch: usize) -> Result<Path> {
    let direction = if from == pair.rank() { Direction::Send } else { Direction::Receive };
    let route = endpoint.route(1 - pair.rank(), direction, len, batch)?;
    let (transport, mechanism, driver) =
        (route.transport.into(), route.mechanism, route.driver.map(|rank| pair.name(rank)));
    Ok(Path { from: pair.name(from), to: pair.name(1 - from), transport, mechanism, driver, proven: route.proven })
}

/// Returns the description of the MPI library for the record, if the transport is `mpi`.
pub(crate) fn mpi(endpoint: &Endpoint) -> Option<Mpi> {
    endpoint.account().mpi.as_ref().map(library)
}

pub(crate) fn library(about: &About) -> Mpi {
    let variables = about.variables.iter().map(|(name, value)| (name.clone(), recorded_value(name, value))).collect();
    Mpi { version: about.version.clone(), library: about.file.clone(), variables }
}

/// Returns the sentence that marks a result as invalid, if `gpu` is emulated.
pub(crate) fn emulated(gpu: Option<&Gpu>) -> Option<String> {
    gpu.filter(|gpu| gpu.info().is_stand_in()).map(|_| "the GPU is emulated".into())
}
