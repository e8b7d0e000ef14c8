//! The parameters of a benchmark run.

use std::iter;
use std::time::Duration;

use ferrybench_bindings::mpi::Datatype;
use ferrybench_bindings::nccl::datatype_name;
use ferrybench_bootstrap::Group;
use ferrybench_memory::MemoryKind;
use ferrybench_record::labels::GPU_INITIATED;
use ferrybench_record::{Benchmark, RunOptions};
use ferrybench_transport::{AUTO, FaultKind, HostLink, MPI, PathInfo, TransportSettings};
use strum::{Display, EnumString, VariantNames};

use crate::collective_options::CollectiveOptions;
use crate::one_sided_options::OneSidedOptions;

/// The message size in bytes above which OSU runs fewer iterations.
const LARGE_MESSAGE_BYTES: usize = 8192;
/// The fewest iterations to which a time limit can reduce the loop of one size.
const MIN_ITERATIONS: u64 = 10;

/// Everything that defines one sweep, which is a run of one benchmark over a range of message sizes. Every rank must
/// have the same plan.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The benchmark to run at each size.
    pub benchmark: Benchmark,
    /// Where the ranks run and where their buffers are.
    pub placement: PlacementSpec,
    /// In a pt2pt benchmark, the rank within each pair, 0 or 1, that starts each exchange and measures its time.
    pub initiator: usize,
    /// Whether the CPUs or the GPUs start the transfers.
    pub initiated_by: Processor,
    /// The first message size, in bytes.
    pub min_size: usize,
    /// The upper bound in bytes up to which the size doubles. It is between `min_size` and
    /// [`MAX_SIZE`](Self::MAX_SIZE).
    pub max_size: usize,
    /// The number of timed iterations at each size, at least 1. Default: the benchmark's number for that size.
    pub iterations: Option<u64>,
    /// The number of warm-up iterations at each size. Default: the benchmark's number for that size.
    pub warmup: Option<u64>,
    /// The approximate time limit for the timed loop of one size, which is met by running fewer iterations.
    pub time_per_size: Option<Duration>,
    /// The number of messages in a window, from 1 (as for latency) to [`MAX_WINDOW`](Self::MAX_WINDOW).
    pub window: usize,
    /// Whether the messages of a window all use one slot or each have their own. A slot is the part of a buffer that
    /// holds one message and its guard bytes.
    pub buffer_num: BufferNum,
    /// Whether every message is validated, and not only the last one that is written to each slot.
    pub validation: bool,
    /// With `validation`, the number of untimed exchanges between a check and the next timed iteration.
    pub validation_warmup: usize,
    /// Whether the sender writes and the receiver reads every message inside the timed region.
    pub touch: bool,
    /// The percentiles to print, each from 0 to 100.
    pub percentiles: Vec<f64>,
    /// The options of a collective.
    pub collective: CollectiveOptions,
    /// The options of a one-sided benchmark.
    pub one_sided: OneSidedOptions,
    /// The transport and its tuning options.
    pub settings: TransportSettings,
    /// How long a rank waits without progress before it aborts.
    pub timeout: Duration,
}

/// How often the loop of one message size runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IterationCounts {
    /// The number of untimed iterations that come first.
    pub warmup: u64,
    /// The number of timed iterations, at least 1.
    pub timed: u64,
}

/// The requested placement of the ranks and their buffers. It cannot change during the life of the processes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlacementSpec {
    /// The buffer location of the lower half of the ranks, and that of the upper half.
    pub buffers: [BufferLocation; 2],
    /// The kind of memory for ranks that have host buffers.
    pub host_memory: HostMemory,
    /// Each rank's GPU index. Default: the local rank modulo the number of visible GPUs.
    pub gpus: Option<Vec<usize>>,
    /// Each rank's CPU number. Default: a CPU that is NUMA-local to the rank's GPU.
    pub cpus: Option<Vec<usize>>,
    /// The PCI address of each rank's NIC, if the ranks are to be NUMA-local to their NICs and not to their GPUs.
    pub nic_addresses: Vec<String>,
    /// The conditions that the placement of each pair must meet (`--require`).
    pub require: Vec<Requirement>,
}

/// The location of a rank's buffers, which prints as OSU's `H`, `D`, `MD` or `MH`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display)]
pub enum BufferLocation {
    /// Host memory, of the kind that [`HostMemory`] selects.
    #[strum(to_string = "H")]
    Host,
    /// Device memory on the rank's GPU.
    #[strum(to_string = "D")]
    Device,
    /// Managed memory that a kernel touches between messages.
    #[strum(to_string = "MD")]
    ManagedOnDevice,
    /// Managed memory that the CPU touches between messages.
    #[strum(to_string = "MH")]
    ManagedOnHost,
}

/// The layout of a window's messages in their buffer, as in OSU's `--buffer-num`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum BufferNum {
    /// All messages use the same bytes.
    Single,
    /// Each message has its own slot.
    Multiple,
}

/// The kind of processor that starts transfers and waits for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum Processor {
    /// Each rank's CPU posts its messages to a transport, as with MPI.
    Cpu,
    /// A kernel of each rank writes its messages into the peer's buffer, as with NVSHMEM.
    Gpu,
}

/// The way in which host buffers are allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "lowercase")]
pub enum HostMemory {
    /// Shared memory that the peer can map, which is page-locked when a GPU uses it.
    Pinned,
    /// Ordinary private memory, as OSU allocates it.
    Pageable,
}

/// A condition that the placement of each pair must meet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Requirement {
    /// The two ranks have their buffers on different GPUs.
    DistinctGpus,
    /// The two ranks are on different nodes.
    DistinctNodes,
}

impl BufferLocation {
    /// The four combinations of device and host buffers: `D D`, `D H`, `H D` and `H H`.
    pub const PAIRS: [[Self; 2]; 4] =
        [[Self::Device; 2], [Self::Device, Self::Host], [Self::Host, Self::Device], [Self::Host; 2]];

    /// Returns whether the location is `MD` or `MH`.
    pub fn is_managed(self) -> bool {
        matches!(self, Self::ManagedOnDevice | Self::ManagedOnHost)
    }
}

impl HostMemory {
    /// Returns the default for a transport: pageable for MPI, as in OSU, and otherwise pinned.
    pub fn default_for(transport: &str) -> Self {
        if transport == MPI { Self::Pageable } else { Self::Pinned }
    }
}

impl PlacementSpec {
    /// Returns a placement with the default GPUs and CPUs, and no requirements.
    pub fn new(buffers: [BufferLocation; 2], host_memory: HostMemory) -> Self {
        Self { buffers, host_memory, gpus: None, cpus: None, nic_addresses: Vec::new(), require: Vec::new() }
    }

    /// Returns both buffer locations as text, such as `D H`.
    pub fn buffers_label(&self) -> String {
        format!("{} {}", self.buffers[0], self.buffers[1])
    }

    /// Returns whether either rank has device or managed buffers.
    pub(crate) fn has_gpu(&self) -> bool {
        self.buffers != [BufferLocation::Host; 2]
    }

    pub(crate) fn is_managed(&self) -> bool {
        self.buffers.iter().any(|place| place.is_managed())
    }

    /// Returns the kind of memory that the calling rank of `group` allocates.
    pub(crate) fn memory(&self, group: &Group) -> MemoryKind {
        match (self.buffers[usize::from(group.rank() >= group.size() / 2)], self.host_memory) {
            (BufferLocation::ManagedOnDevice | BufferLocation::ManagedOnHost, _) => MemoryKind::Managed,
            (BufferLocation::Device, _) => MemoryKind::Device,
            (BufferLocation::Host, HostMemory::Pinned) => MemoryKind::Pinned,
            (BufferLocation::Host, HostMemory::Pageable) => MemoryKind::Pageable,
        }
    }
}

impl Plan {
    /// The number of ranks in a pair.
    pub const RANKS_PER_PAIR: usize = 2;
    /// The largest number of ranks in a run.
    pub const MAX_RANKS: usize = ferrybench_record::matrix::MAX_RANKS;
    /// The largest message size, in bytes.
    pub const MAX_SIZE: usize = 1 << 40;
    /// The largest number of messages in a window.
    pub const MAX_WINDOW: usize = 8192;

    /// Returns a plan for sizes from 1 B to 4 MiB, with a window of one message and the default iteration counts.
    pub fn new(benchmark: Benchmark, placement: PlacementSpec, settings: TransportSettings, timeout: Duration) -> Self {
        Self {
            benchmark,
            placement,
            initiator: 0,
            initiated_by: Processor::Cpu,
            min_size: 1,
            max_size: 4 << 20,
            iterations: None,
            warmup: None,
            time_per_size: None,
            window: 1,
            buffer_num: BufferNum::Single,
            validation: false,
            validation_warmup: 0,
            touch: false,
            percentiles: Vec::new(),
            collective: CollectiveOptions::default(),
            one_sided: OneSidedOptions::default_for(benchmark),
            settings,
            timeout,
        }
    }

    /// Returns the message sizes in ascending order, without those that are not a multiple of the MPI datatype's size.
    pub fn sizes(&self) -> impl Iterator<Item = usize> {
        let element = self.settings.datatype.map_or(1, Datatype::bytes);
        Self::doubling_sizes(self.min_size, self.max_size).filter(move |size| size.is_multiple_of(element))
    }

    /// Returns the sizes that double from `min` up to at most `max`. The size after 0 is 1.
    pub(crate) fn doubling_sizes(min: usize, max: usize) -> impl Iterator<Item = usize> {
        iter::successors(Some(min), |size| Some((size * 2).max(1))).take_while(move |&size| size <= max)
    }

    /// Rejects a plan whose options do not go together, or with a message size whose element count does not fit in
    /// MPI's `int`.
    pub fn check(&self) -> Result<(), String> {
        self.check_initiator()?;
        let datatype = self.settings.datatype.unwrap_or(Datatype::Char);
        match self.sizes().find(|&size| self.settings.is_mpi() && size > datatype.max_message_bytes()) {
            Some(size) => Err(format!("MPI counts elements in an int, so {size} B is too large for {datatype}")),
            None => Ok(()),
        }
    }

    fn check_initiator(&self) -> Result<(), String> {
        let fault = self.settings.fault.map(|fault| fault.kind);
        let conflict = match self.initiated_by {
            Processor::Cpu if fault == Some(FaultKind::NoFence) => {
                return Err("--inject no-fence needs --initiator gpu".into());
            }
            Processor::Cpu => return Ok(()),
            _ if self.placement.buffers != [BufferLocation::Device; 2] => "needs device buffers on both ranks; add D D",
            _ if self.settings.transport != AUTO => "uses no transport, so it cannot be combined with --transport",
            _ if self.touch => "cannot be combined with --touch; with -c, the kernels read every message",
            _ if !matches!(fault, None | Some(FaultKind::EarlyCompletion | FaultKind::NoFence)) => {
                "supports only the faults early-completion and no-fence"
            }
            Processor::Gpu => return Ok(()),
        };
        Err(format!("--initiator gpu {conflict}"))
    }

    /// Returns the counts for `size`, given the benchmark's `defaults` for small and for large messages. `iteration_ns`
    /// is the mean iteration time at the previous size, from which the time limit is estimated.
    pub(crate) fn iteration_counts(
        &self,
        size: usize,
        defaults: [IterationCounts; 2],
        iteration_ns: Option<f64>,
    ) -> IterationCounts {
        let IterationCounts { warmup, timed } = defaults[usize::from(size > LARGE_MESSAGE_BYTES)];
        let exchanges = if self.validation { 1 + self.validation_warmup } else { 1 };
        let affordable = self
            .time_per_size
            .zip(iteration_ns)
            .map(|(time, iteration_ns)| time.as_nanos() as f64 / (iteration_ns * exchanges as f64));
        let most = affordable.map_or(u64::MAX, |count| MIN_ITERATIONS.max(count as u64));
        IterationCounts {
            warmup: self.warmup.unwrap_or(warmup.min(most)),
            timed: self.iterations.unwrap_or(timed).min(most),
        }
    }

    /// Returns the window layout that is really used.
    ///
    /// Validation and touching need separate slots, because a message cannot be read once the next has overwritten it.
    /// Managed memory needs them too, because its pages would otherwise migrate only once per window.
    pub(crate) fn buffer_num_in_effect(&self) -> BufferNum {
        if self.validation || ((self.touch || self.placement.is_managed()) && self.window > 1) {
            BufferNum::Multiple
        } else {
            self.buffer_num
        }
    }

    /// Returns the options in the form that the record (the JSON result file) stores. `path` supplies the host link and
    /// the tuning values that the transport really used.
    pub fn options(&self, seed: u32, path: &PathInfo) -> RunOptions {
        RunOptions {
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
            datatype: self.settings.datatype.map(|datatype| match self.settings.is_nccl() {
                true => datatype_name(datatype.element()).into(),
                false => datatype.to_string(),
            }),
            transport: if self.initiated_by == Processor::Gpu { GPU_INITIATED } else { &self.settings.transport }
                .into(),
            chunk: self.settings.chunk,
            link: path.host_link.or(self.settings.link).unwrap_or(HostLink::Shm).to_string(),
            tuning: path.tuning.clone(),
            profile: self.settings.profile_in_effect(),
            host_memory: self.placement.host_memory.to_string(),
            gpus: self.placement.gpus.clone(),
            cpus: self.placement.cpus.clone(),
            require: self.placement.require.iter().map(ToString::to_string).collect(),
            timeout_s: self.timeout.as_secs_f64(),
            seed,
        }
    }
}
