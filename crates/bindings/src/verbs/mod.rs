//! Owned handles for libibverbs, which is loaded at run time. They cover only what sends and RDMA writes over a
//! reliable connection (RC) need.
#![allow(unsafe_code)]

pub mod abi;
mod hca;
mod hints;
mod library;
mod memory_region;
mod queue_pair;

pub use self::hca::{Gid, Hca, HcaPort};
pub use self::hints::has_peer_memory;
pub use self::memory_region::{GdrMethod, MemoryRegion, ProtectionDomain, RemoteKey};
pub use self::queue_pair::{Qos, QpAddress, QueuePair, SendBatch, Sge, WorkCompletion, WorkRequest};
