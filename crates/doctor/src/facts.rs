//! The file of `ferry doctor --json`. `docs/formats.md` explains its fields.
//!
//! Every later release has to open what this one writes. So these types are the file's own, every field has a default, and
//! any change but a new field needs a new format version and a migration. What could not be learnt is absent.
#![allow(missing_docs)]

use std::collections::BTreeMap;

use ferrybench_results::matrix::MAX_RANKS;
use serde::{Deserialize, Serialize};

use crate::bounds::{MAX_DEVICES, MAX_PARTS, MAX_TRIALS, bounded};

/// Declares structs whose fields may be left out of a file.
macro_rules! facts {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        $item
    )*};
}

facts! {
    pub struct Facts {
        pub format: String,
        pub format_version: u64,
        pub version: String,
        pub started: String,
        /// One, unless a launcher started more.
        #[serde(deserialize_with = "bounded::<_, _, MAX_RANKS>")]
        pub ranks: Vec<Rank>,
        #[serde(deserialize_with = "bounded::<_, _, MAX_TRIALS>")]
        pub trials: Vec<Trial>,
        /// Why the trials were cut short.
        pub error: Option<String>,
    }

    /// What one process sees.
    pub struct Rank {
        pub host: String,
        pub system: System,
        pub cpus: Cpus,
        pub devices: Devices,
    }

    pub struct System {
        pub kernel: String,
        pub architecture: String,
        /// The same for all that run under one kernel.
        pub boot: String,
        /// By kind: `pid`, `ipc`, `user`, and `/dev/shm` for that folder's device.
        pub namespaces: BTreeMap<String, String>,
        pub is_virtual: bool,
        /// Absent if there is no limit.
        pub memlock_bytes: Option<u64>,
        pub shm_free_bytes: Option<u64>,
        pub ptrace_scope: Option<u8>,
        pub has_seccomp: bool,
        pub gpu_driver: Option<String>,
        pub is_open_driver: bool,
        /// `CUDA_VISIBLE_DEVICES`.
        pub visible_devices: Option<String>,
        /// The addresses of NVIDIA's GPUs, whether or not the driver shows them.
        pub gpus_on_bus: Vec<String>,
        pub peer_memory: Option<Module>,
        pub gdrdrv: Option<Module>,
    }

    pub struct Cpus {
        pub model: Option<String>,
        pub sockets: Vec<Socket>,
        /// Those that the rank may run on, each named by its lowest CPU.
        pub usable_cores: Vec<usize>,
        pub usable_sockets: Vec<usize>,
        /// How many CPUs' time its cgroup gets.
        pub quota: Option<f64>,
        pub governor: Option<String>,
        pub clock_source: Option<String>,
    }

    pub struct Socket {
        pub id: usize,
        /// Such as `0-15,32-47`.
        pub cpus: String,
    }

    /// What takes a driver to learn.
    pub struct Devices {
        #[serde(deserialize_with = "bounded::<_, _, MAX_DEVICES>")]
        pub gpus: Vec<Gpu>,
        /// The one that this rank would use, and has tried.
        pub own_gpu: Option<usize>,
        /// Why there is none, or why that one cannot be used.
        pub gpu_obstacle: Option<String>,
        /// Whether a driver is there, and does not start.
        pub driver_fails: bool,
        pub cuda_version: Option<String>,
        #[serde(deserialize_with = "bounded::<_, _, MAX_DEVICES>")]
        pub adapters: Vec<Adapter>,
        /// Why there is none.
        pub adapter_obstacle: Option<String>,
        /// Whether the driver tells device pointers from host pointers.
        pub pointers: Option<Attempt>,
        /// Whether one process may read another's memory.
        pub cross_memory: Option<Attempt>,
        /// Each says that something is a stand-in of the tests.
        pub stand_ins: Vec<String>,
        /// What the examination was doing when it crashed or hung, and how it ended.
        pub interrupted: Option<String>,
    }

    pub struct Attempt {
        /// Absent if it worked.
        pub error: Option<String>,
    }

    pub struct Gpu {
        pub name: String,
        pub uuid: String,
        pub bus: Bus,
        /// The others whose memory the driver lets it reach.
        pub peers: Vec<usize>,
        /// For each NVLink that is up, `switch` or the PCI address of its other end.
        pub nvlinks: Vec<String>,
        pub nvlinks_down: usize,
        /// Whether it reaches the CPU over a coherent link, and not over PCIe.
        pub is_coherent: bool,
        /// Whether our kernels need a newer one.
        pub is_too_old: bool,
        pub supports_rdma: bool,
        pub mps: Option<bool>,
        pub is_exclusive: bool,
        pub other_processes: Option<usize>,
        /// All, and those that are free.
        pub bar1_bytes: Option<[u64; 2]>,
        pub is_mig: Option<bool>,
        pub is_vgpu: Option<bool>,
    }

    pub struct Adapter {
        pub name: String,
        /// Why it cannot be opened.
        pub obstacle: Option<String>,
        /// Whether it is neither InfiniBand nor RoCE.
        pub is_foreign: bool,
        pub is_software: bool,
        pub bus: Bus,
        pub ports: Vec<Port>,
        pub registrations: Vec<Registration>,
    }

    pub struct Port {
        pub number: u8,
        pub is_active: bool,
        /// In the kernel's words, such as `INIT, LinkUp`.
        pub state: String,
        pub is_ethernet: bool,
        pub gigabits: Option<f64>,
        pub mtu: u32,
        /// Those of RoCE v2 that reach beyond their link.
        pub routable_gids: usize,
    }

    pub struct Registration {
        pub memory: Memory,
        pub bytes: u64,
        /// Absent if it worked.
        pub error: Option<String>,
    }

    /// Where a device sits.
    pub struct Bus {
        /// Its host bridge, such as `pci0000:10`.
        pub root: String,
        /// The bridges below that, and last the device.
        #[serde(deserialize_with = "bounded::<_, _, MAX_PARTS>")]
        pub hops: Vec<Hop>,
        pub numa_node: Option<usize>,
        pub socket: Option<usize>,
        /// The type of its IOMMU group, or `none`.
        pub iommu: Option<String>,
        /// Whether the speeds are those of a link that is awake. An idle GPU lowers its own.
        pub is_awake: bool,
    }

    pub struct Hop {
        pub address: String,
        pub link: Option<Link>,
        pub best_link: Option<Link>,
        pub corrected_errors: Option<u64>,
        /// Whether ACS sends traffic between its devices up to the root complex. This and the rest take root to read.
        pub redirects: Option<bool>,
        pub relaxed_ordering: Option<bool>,
        pub read_request_bytes: Option<u32>,
    }

    #[derive(Copy)]
    pub struct Link {
        pub gigatransfers: f64,
        pub lanes: u32,
    }

    /// A few checked messages each way.
    pub struct Trial {
        pub transport: String,
        pub buffers: String,
        /// Both 0 where a lone doctor started two processes.
        pub ranks: [usize; 2],
        pub outcome: Outcome,
        /// The path, or what went wrong.
        pub detail: String,
        /// Whether it is unavailable because a message between two active ports did not arrive.
        pub lost_a_message: bool,
        /// Why it did not take the best adapters.
        pub detour: Option<String>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "lowercase")]
pub enum Module {
    Loaded,
    #[strum(to_string = "installed but not loaded")]
    Installed,
    #[strum(to_string = "not installed")]
    Absent,
    /// Whether it is installed cannot be seen, as in a container.
    #[strum(to_string = "not loaded")]
    Unloaded,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Memory {
    #[default]
    #[strum(to_string = "plain host memory")]
    Plain,
    #[strum(to_string = "host memory from cuMemHostAlloc")]
    CudaAllocated,
    #[strum(to_string = "host memory after cuMemHostRegister")]
    CudaRegistered,
    #[strum(to_string = "device memory by dma-buf")]
    DmaBuf,
    #[strum(to_string = "device memory by peer memory")]
    PeerMemory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    #[strum(to_string = "works")]
    Works,
    #[strum(to_string = "not tried")]
    Untried,
    #[default]
    #[strum(to_string = "no")]
    Unavailable,
    #[strum(to_string = "BROKE")]
    Broke,
    #[strum(to_string = "WRONG DATA")]
    WrongData,
}

impl Rank {
    /// The same for ranks that draw on the same CPUs and devices, as containers of one machine do.
    pub(crate) fn machine(&self) -> &str {
        if self.system.boot.is_empty() { &self.host } else { &self.system.boot }
    }

    pub(crate) fn node(&self) -> (&str, &str) {
        (self.machine(), &self.host)
    }

    pub(crate) fn own_gpu(&self) -> Option<(usize, &Gpu)> {
        self.devices.own_gpu.and_then(|index| Some((index, self.devices.gpus.get(index)?)))
    }

    pub(crate) fn active_adapters(&self) -> impl Iterator<Item = &Adapter> + Clone {
        self.devices.adapters.iter().filter(|adapter| adapter.is_active())
    }

    pub(crate) fn active_ports(&self) -> impl Iterator<Item = &Port> {
        self.devices.adapters.iter().flat_map(|adapter| &adapter.ports).filter(|port| port.is_active)
    }
}

impl Adapter {
    pub(crate) fn is_active(&self) -> bool {
        self.ports.iter().any(|port| port.is_active)
    }
}
