//! The configuration of the emulated libfabric.

use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use ferrybench_bindings::ofi::LIBRARY_VARIABLE;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::config::peripherals::{OfiNic, leak_list};

const VARIABLE: &str = "FERRY_EMULATED_LIBFABRIC";

/// The properties of the emulated libfabric.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OfiEmulator {
    /// The provider of the node's NICs. The library also has `tcp`, and lists it first.
    pub provider: OfiProvider,
    /// The NICs. Without any, there are two that sysfs does not list.
    #[serde(deserialize_with = "leak_list")]
    pub nics: &'static [OfiNic],
    /// How that provider supports device memory.
    pub cuda: CudaSupport,
    /// The fault to inject, if any.
    pub fault: Option<OfiFault>,
}

/// A provider that the emulator poses as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OfiProvider {
    /// AWS EFA, with the NICs `efa_0` and `efa_1`. It has the modes `FI_MR_LOCAL` and `FI_MR_HMEM`.
    Efa,
    /// HPE Slingshot, with the NICs `cxi0` and `cxi1`. It has the mode `FI_MR_ENDPOINT`, and a small maximum message.
    Cxi,
    /// TCP on `eth0` and `lo`, for host memory only. A node with this provider has no other.
    Tcp,
}

/// The ways in which a provider supports device memory, or fails to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CudaSupport {
    /// It registers device memory by its address or as a dma-buf.
    Full,
    /// It registers device memory only as a dma-buf, as on a node without a peer memory module.
    DmaBufOnly,
    /// It would copy device memory through host memory, and so rejects `FI_HMEM_P2P_REQUIRED`.
    WithoutP2p,
    /// It offers `FI_HMEM`, but was built without CUDA, so every registration of device memory fails.
    NotBuilt,
    /// It does not offer `FI_HMEM`.
    Absent,
}

/// A fault that occurs on real clusters and that the emulator can inject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OfiFault {
    /// The first NIC is up, but every send to or from it fails.
    FirstNicUnreachable,
    /// Every send fails, as when a security group or a VNI separates the ranks.
    Unreachable,
    /// Receives into device memory complete, but their data never arrives.
    DeviceWritesLost,
    /// The NICs are listed, but no domain can be opened on them, as on Slingshot for a job without a VNI.
    NoVni,
    /// EFA cannot be told to avoid shared memory within a node, as before libfabric 1.21.
    NoSharedMemoryOption,
}

/// The configuration that the test passed to this process, and the directory for the endpoints' sockets. It is `None`
/// if the library was loaded as another one, and libfabric is not emulated.
static INSTALLED: LazyLock<Option<(OfiEmulator, PathBuf)>> =
    LazyLock::new(|| Some(serde_json::from_str(&env::var(VARIABLE).ok()?).expect("a configuration")));

impl OfiEmulator {
    /// A node with EFA, GPUDirect RDMA and no faults.
    pub const EFA: Self = Self { provider: OfiProvider::Efa, nics: &[], cuda: CudaSupport::Full, fault: None };
    /// A node with Slingshot, GPUDirect RDMA and no faults.
    pub const CXI: Self = Self { provider: OfiProvider::Cxi, ..Self::EFA };
    /// A node that has libfabric, but no NIC that needs it.
    pub const TCP: Self = Self { provider: OfiProvider::Tcp, cuda: CudaSupport::Absent, ..Self::EFA };

    /// Makes `command` load the emulator as libfabric. Keep the directory until the command has exited.
    ///
    /// The library is not put on the library path, where an MPI library would find it too.
    #[must_use]
    pub fn install(self, command: &mut Command) -> TempDir {
        let directory = tempfile::tempdir().expect("a temporary folder");
        command.env(VARIABLE, serde_json::to_string(&(self, directory.path())).expect("plain data"));
        let library = env::current_exe().expect("a test program").with_file_name("libferrybench_emulator.so");
        command.env(LIBRARY_VARIABLE, library).env_remove("FI_PROVIDER");
        directory
    }

    /// Makes `command` find no libfabric, even if the machine has one.
    pub fn hide_libfabric(command: &mut Command) {
        command.env(LIBRARY_VARIABLE, "/nonexistent/libfabric.so.1");
    }

    pub(super) fn installed() -> Option<Self> {
        INSTALLED.as_ref().map(|&(config, _)| config)
    }
}

pub(super) fn config() -> OfiEmulator {
    OfiEmulator::installed().expect("fi_getinfo has returned a result")
}

/// Returns the path of the socket with this name.
pub(super) fn socket_path(name: &str) -> PathBuf {
    INSTALLED.as_ref().expect("fi_getinfo has returned a result").1.join(name)
}
