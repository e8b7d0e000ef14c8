//! Everything that can be chosen about a transport, as plain data.

use std::fmt;
use std::path::PathBuf;

use ferrybench_memory::mpi::Datatype;
use serde::{Deserialize, Serialize};

use crate::fault::{Fault, FaultKind};

/// Its name. `auto` never picks it.
pub const MPI: &str = "mpi";

/// The same on every rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// One of [`names`](crate::names).
    pub transport: String,
    /// The bytes in each chunk of `staged`.
    pub chunk: usize,
    /// What carries those chunks between the ranks, in place of the best that they have.
    pub link: Option<HostLink>,
    /// The longest message that `auto` moves across a bus with our kernel, in place of the usual.
    pub kernel_limit: Option<usize>,
    /// The same where `is_two_way`.
    pub two_way_kernel_limit: Option<usize>,
    /// Whether windows are to flow both ways at once.
    pub is_two_way: bool,
    /// The longest that `shm` copies twice between pageable buffers, likewise.
    pub ring_limit: Option<usize>,
    /// The profile that some of these came from, in words.
    pub profile: Option<String>,
    /// Each rank's RDMA adapter, as `NAME[:PORT]`, or its network interface. The list repeats; with
    /// none, each takes the nearest.
    pub nics: Vec<String>,
    /// The entry of the GID table to use, in place of the best.
    pub gid_index: Option<u8>,
    /// That of the packets, in place of 0.
    pub traffic_class: Option<u8>,
    /// Theirs too.
    pub service_level: Option<u8>,
    /// Whether an adapter's writes may pass one another on the bus.
    pub relaxed_ordering: bool,
    /// The longest message that `gdr` does not stage.
    pub gdr_limit: Option<usize>,
    /// Those that `gdrcopy` does not.
    pub gdrcopy_limits: GdrcopyLimits,
    /// Where libgdrapi is, unless the loader finds it.
    pub gdrcopy_library: Option<PathBuf>,
    /// What `mpi` says that its messages consist of, in place of characters.
    pub datatype: Option<Datatype>,
    /// A fault to plant, to test the checks.
    pub fault: Option<Fault>,
}

/// The longest messages that the CPU moves itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GdrcopyLimits {
    /// Out of device memory, where each load waits for the bus.
    pub read: usize,
    /// Into it.
    pub write: usize,
}

/// A way between the host memories of two ranks.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum HostLink {
    /// Both ranks use the same staging memory.
    Shm,
    /// Sockets.
    Tcp,
    /// RDMA writes.
    Verbs,
}

impl fmt::Display for GdrcopyLimits {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.read, self.write)
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            transport: "auto".into(),
            // Each copy leaves the bus idle for about 5 µs, which is a fifth of the time that 1 MiB takes.
            chunk: 2 << 20,
            link: None,
            kernel_limit: None,
            two_way_kernel_limit: None,
            is_two_way: false,
            ring_limit: None,
            profile: None,
            nics: Vec::new(),
            gid_index: None,
            traffic_class: None,
            service_level: None,
            relaxed_ordering: true,
            gdr_limit: None,
            // Where GDRCopy's published times cross the 6 to 7 µs of a copy by the driver.
            gdrcopy_limits: GdrcopyLimits { read: 2 << 10, write: 64 << 10 },
            gdrcopy_library: None,
            datatype: None,
            fault: None,
        }
    }
}

impl Settings {
    /// Across a bus, the copy engines catch up with our kernel above this size.
    pub const KERNEL_LIMIT: usize = 2 << 20;
    /// They do so sooner with both directions busy, where the kernel's reads and writes hinder each other.
    pub const TWO_WAY_KERNEL_LIMIT: usize = 256 << 10;
    /// Up to this one, a second copy costs less than a system call, if the messages are written and read.
    pub const RING_LIMIT: usize = 8 << 10;

    /// Whether the bytes move through the user's MPI.
    pub fn is_mpi(&self) -> bool {
        self.transport == MPI
    }

    /// The profile, unless the bytes move through MPI, which heeds none.
    pub fn profile_in_effect(&self) -> Option<String> {
        self.profile.clone().filter(|_| !self.is_mpi())
    }

    pub(crate) fn nic(&self, rank: usize) -> Option<&str> {
        self.nics.iter().cycle().nth(rank).map(String::as_str)
    }

    pub(crate) fn plants(&self, kind: FaultKind) -> bool {
        self.fault.is_some_and(|fault| fault.kind == kind)
    }
}
