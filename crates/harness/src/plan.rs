//! What a run is asked to do, with OSU's defaults for what it is not told.

use std::iter;
use std::time::Duration;

use ferrybench_memory::MemoryKind;
use ferrybench_memory::mpi::Datatype;
use ferrybench_ranks::Group;
use ferrybench_results::Benchmark;
use ferrybench_results::record::Options;
use ferrybench_transport::{Account, HostLink, MPI, Settings};
use strum::{Display, EnumString, VariantNames};

/// Above this size, OSU runs fewer iterations.
const LARGE: usize = 8192;
/// The fewest iterations that a limit on time leaves.
const FEWEST: u64 = 10;

/// The same on every rank.
#[derive(Clone, Debug)]
pub struct Plan {
    /// What is measured.
    pub benchmark: Benchmark,
    /// Where the ranks and their buffers are.
    pub site: Site,
    /// The rank of a pair that starts each exchange, and holds the clock.
    pub leader: usize,
    /// The first size.
    pub min_size: usize,
    /// What the sizes double up to: from `min_size` to [`MAX_SIZE`](Self::MAX_SIZE).
    pub max_size: usize,
    /// Timed iterations at every size, at least 1, in place of OSU's.
    pub iterations: Option<u64>,
    /// Untimed iterations before them, in place of OSU's.
    pub warmup: Option<u64>,
    /// About how long the timed loop of a size may take, at the cost of iterations.
    pub time_per_size: Option<Duration>,
    /// The messages of a window: from 1, as for latency, to [`MAX_WINDOW`](Self::MAX_WINDOW).
    pub window: usize,
    /// Whether they share a buffer.
    pub buffer_num: BufferNum,
    /// Whether every message is checked.
    pub validation: bool,
    /// The untimed exchanges between such a check and the next timed one.
    pub validation_warmup: usize,
    /// Whether the sender writes and the receiver reads every message, inside the timer.
    pub touch: bool,
    /// The percentiles to show.
    pub percentiles: Vec<f64>,
    /// The transport.
    pub settings: Settings,
    /// How long a rank waits without progress.
    pub timeout: Duration,
}

/// What the processes keep for life.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    /// Where the lower half of the ranks keeps both of its buffers, and the upper.
    pub buffers: [Location; 2],
    /// The kind of host buffers.
    pub host_memory: HostMemory,
    /// Each rank's GPU, in place of its local rank modulo their count.
    pub gpus: Option<Vec<usize>>,
    /// Each rank's CPU, in place of one near its GPU.
    pub cpus: Option<Vec<usize>>,
    /// What must hold of the placement.
    pub require: Vec<Requirement>,
}

/// Where a rank keeps its buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
pub enum Location {
    /// In host memory.
    #[strum(to_string = "H")]
    Host,
    /// On its GPU.
    #[strum(to_string = "D")]
    Device,
    /// In managed memory, which a kernel uses between messages.
    #[strum(to_string = "MD")]
    ManagedOnDevice,
    /// In managed memory, which the CPU uses between them.
    #[strum(to_string = "MH")]
    ManagedOnHost,
}

/// Where the messages of a window lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum BufferNum {
    /// All on the same bytes.
    Single,
    /// Each in a slot of its own.
    Multiple,
}

/// The kind of a host buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum HostMemory {
    /// Shared, and page-locked for a GPU.
    Pinned,
    /// Private, as OSU allocates it.
    Pageable,
}

/// Something that must hold of the placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Requirement {
    /// Each rank's buffers are on a GPU of its own.
    DistinctGpus,
    /// Each rank is on a node of its own.
    DistinctNodes,
}

impl Location {
    /// Those of device and host buffers.
    pub const PAIRS: [[Self; 2]; 4] =
        [[Self::Device; 2], [Self::Device, Self::Host], [Self::Host, Self::Device], [Self::Host; 2]];

    /// Whether it is managed memory.
    pub fn is_managed(self) -> bool {
        matches!(self, Self::ManagedOnDevice | Self::ManagedOnHost)
    }
}

impl HostMemory {
    /// The kind that a transport gets unless one is named. MPI gets what OSU would give it.
    pub fn usual(transport: &str) -> Self {
        if transport == MPI { Self::Pageable } else { Self::Pinned }
    }
}

impl Site {
    /// Such as `D H`.
    pub fn pair(&self) -> String {
        format!("{} {}", self.buffers[0], self.buffers[1])
    }

    pub(crate) fn is_managed(&self) -> bool {
        self.buffers.iter().any(|place| place.is_managed())
    }

    /// That of this rank of `group`.
    pub(crate) fn memory(&self, group: &Group) -> MemoryKind {
        match (self.buffers[usize::from(group.rank() >= group.size() / 2)], self.host_memory) {
            (Location::ManagedOnDevice | Location::ManagedOnHost, _) => MemoryKind::Managed,
            (Location::Device, _) => MemoryKind::Device,
            (Location::Host, HostMemory::Pinned) => MemoryKind::Pinned,
            (Location::Host, HostMemory::Pageable) => MemoryKind::Pageable,
        }
    }
}

impl Plan {
    /// The ranks of a pair.
    pub const RANKS: usize = 2;
    /// The most ranks of a run.
    pub const MAX_RANKS: usize = ferrybench_results::matrix::MAX_RANKS;
    /// The longest message.
    pub const MAX_SIZE: usize = 1 << 40;
    /// The widest window.
    pub const MAX_WINDOW: usize = 8192;

    /// The sizes, in order, that are whole elements of the datatype.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        let element = self.settings.datatype.map_or(1, Datatype::bytes);
        Self::doubling(self.min_size, self.max_size).filter(move |size| size.is_multiple_of(element))
    }

    pub(crate) fn doubling(min: usize, max: usize) -> impl Iterator<Item = usize> {
        iter::successors(Some(min), |size| Some((size * 2).max(1))).take_while(move |&size| size <= max)
    }

    /// Refuses a size that its transport has no way to name.
    pub fn check(&self) -> Result<(), String> {
        let datatype = self.settings.datatype.unwrap_or(Datatype::Char);
        match self.sizes().find(|&size| self.settings.is_mpi() && size > datatype.longest_message()) {
            Some(size) => Err(format!("MPI counts elements in an int, so {size} B are too many of {datatype}")),
            None => Ok(()),
        }
    }

    /// The untimed and the timed iterations at a size, given the mean nanoseconds of one at the size before.
    pub(crate) fn counts(&self, size: usize, pace: Option<f64>) -> (u64, u64) {
        let (warmup, iterations) = match (self.benchmark, size > LARGE) {
            (Benchmark::Latency | Benchmark::MultiLat, false) => (100, 10_000),
            (Benchmark::Latency | Benchmark::MultiLat, true) => (10, 1000),
            (Benchmark::MbwMr, _) | (_, false) => (10, 100),
            (_, true) => (2, 20),
        };
        let exchanges = if self.validation { 1 + self.validation_warmup } else { 1 };
        let affordable =
            self.time_per_size.zip(pace).map(|(time, pace)| time.as_nanos() as f64 / (pace * exchanges as f64));
        let most = affordable.map_or(u64::MAX, |count| FEWEST.max(count as u64));
        (self.warmup.unwrap_or(warmup.min(most)), self.iterations.unwrap_or(iterations).min(most))
    }

    /// A message cannot be checked or read once the next has landed on it. Managed pages would move only once a window.
    pub(crate) fn buffer_num_in_effect(&self) -> BufferNum {
        if self.validation || ((self.touch || self.site.is_managed()) && self.window > 1) {
            BufferNum::Multiple
        } else {
            self.buffer_num
        }
    }

    /// As the record has them, given what the path made of the settings.
    pub fn options(&self, seed: u32, path: &Account) -> Options {
        Options {
            min_size: self.min_size,
            max_size: self.max_size,
            iterations: self.iterations,
            warmup: self.warmup,
            time_per_size_s: self.time_per_size.map(|time| time.as_secs_f64()),
            window: self.window,
            buffer_num: self.buffer_num_in_effect().to_string(),
            validation: self.validation,
            validation_warmup: self.validation_warmup,
            touch: self.touch,
            percentiles: self.percentiles.clone(),
            datatype: self.settings.datatype.map(|datatype| datatype.to_string()),
            transport: self.settings.transport.clone(),
            chunk: self.settings.chunk,
            link: path.link.or(self.settings.link).unwrap_or(HostLink::Shm).to_string(),
            tuning: path.tuning.clone(),
            profile: self.settings.profile_in_effect(),
            host_memory: self.site.host_memory.to_string(),
            gpus: self.site.gpus.clone(),
            cpus: self.site.cpus.clone(),
            require: self.site.require.iter().map(ToString::to_string).collect(),
            timeout_s: self.timeout.as_secs_f64(),
            seed,
        }
    }
}
