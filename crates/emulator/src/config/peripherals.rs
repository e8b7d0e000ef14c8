//! The configuration of the emulated HCAs and GDRCopy.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::install::{install_as, read_config};

const VARIABLE: &str = "FERRY_EMULATED_PERIPHERALS";
const DIRECTORY_VARIABLE: &str = "FERRY_EMULATED_DIRECTORY";
pub(crate) const HCA_NAMES: [&str; 2] = ["emu0", "emu1"];

/// The properties of the emulated libibverbs and GDRCopy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Peripherals {
    /// The link layer of the two HCAs, `emu0` and `emu1`. With `None`, there are no HCAs.
    pub network: Option<LinkLayer>,
    /// Whether the HCAs can register a dma-buf.
    pub dma_buf: bool,
    /// Whether the HCAs can register device memory by its address, as with `nvidia-peermem`.
    pub peer_memory: bool,
    /// The backend of GDRCopy. With `None`, `gdr_open` fails.
    pub gdrcopy: Option<GdrcopyBackend>,
    /// The fault to inject, if any.
    pub fault: Option<PeripheralFault>,
}

/// The link layer of the emulated HCAs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkLayer {
    /// InfiniBand, on which ports are addressed by LID.
    InfiniBand,
    /// RoCE with four GIDs on each port, of which only the last is routable.
    Roce,
}

/// The mechanism by which GDRCopy maps device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum GdrcopyBackend {
    /// GDRCopy's own kernel module, `gdrdrv`.
    Gdrdrv,
    /// A dma-buf that the GPU driver exports.
    DmaBuf,
}

/// A fault that occurs on real clusters and that the emulator can inject.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PeripheralFault {
    /// No port is active.
    PortsDown,
    /// The port of `emu0` is active, but no packets reach it.
    FirstHcaUnreachable,
    /// The network drops all packets except those with traffic class 106 and service level 3.
    SingleTrafficClass,
    /// ACS on a PCIe bridge blocks the HCAs' access to device memory.
    Acs,
    /// The HCAs reject a registration that exceeds the memlock limit, even for root.
    Memlock,
    /// The HCAs cannot register host memory that CUDA has pinned.
    PinnedHostRejected,
    /// Every GDRCopy read flips one bit.
    CorruptGdrcopyReads,
    /// Every GDRCopy write flips one bit.
    CorruptGdrcopyWrites,
}

/// The configuration that the test passed to this process.
pub(crate) static PERIPHERALS: LazyLock<Peripherals> = LazyLock::new(|| read_config(VARIABLE));
/// The directory with the mock sysfs and the QPs' sockets.
pub(crate) static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| read_config(DIRECTORY_VARIABLE));

/// The symbol by which ferrybench recognizes an emulated library. It then marks its results as not being real
/// measurements.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn ferrybench_stand_in() {}

impl Peripherals {
    /// A node with no HCAs and no usable GDRCopy.
    pub const NONE: Self = Self { network: None, dma_buf: false, peer_memory: false, gdrcopy: None, fault: None };
    /// A node with InfiniBand HCAs, both kinds of GPUDirect RDMA registration, GDRCopy, and no faults.
    pub const ALL: Self = Self {
        network: Some(LinkLayer::InfiniBand),
        dma_buf: true,
        peer_memory: true,
        gdrcopy: Some(GdrcopyBackend::Gdrdrv),
        fault: None,
    };

    /// Makes `command` load the emulated libibverbs and GDRCopy. Keep the directory until the command has exited.
    #[must_use]
    pub fn install(self, command: &mut Command) -> TempDir {
        self.install_except(command, false, false)
    }

    /// Works like [`install`](Self::install), but lets `command` load the system's real libibverbs or GDRCopy.
    #[must_use]
    pub fn install_except(self, command: &mut Command, real_verbs: bool, real_gdrcopy: bool) -> TempDir {
        let names = [(!real_verbs).then_some("libibverbs.so.1"), (!real_gdrcopy).then_some("libgdrapi.so.2")];
        let directory = install_as(&names.into_iter().flatten().collect::<Vec<_>>(), command);
        for hca in HCA_NAMES {
            let types = directory.path().join(hca).join("ports/1/gid_attrs/types");
            fs::create_dir_all(&types).expect("a folder for sysfs");
            for (index, kind) in ["IB/RoCE v1", "RoCE v2"].repeat(2).into_iter().enumerate() {
                fs::write(types.join(index.to_string()), kind).expect("a file of sysfs");
            }
        }
        command.env(VARIABLE, serde_json::to_string(&self).expect("plain data"));
        command.env(DIRECTORY_VARIABLE, serde_json::to_string(directory.path()).expect("plain data"));
        directory
    }
}

/// Returns whether the test has asked for this fault to be injected.
pub(crate) fn has_fault(fault: PeripheralFault) -> bool {
    PERIPHERALS.fault == Some(fault)
}
