//! Owned handles for libibverbs, which is loaded at run time. They cover only what sends and RDMA writes over a
//! reliable connection (RC) need.
#![allow(unsafe_code)]

pub mod abi;
mod adapter;
mod causes;
mod library;
mod queue;
mod registration;

pub use adapter::{Gid, Hca, HcaPort};
pub use causes::has_peer_memory;
pub use queue::{Qos, QpAddress, QueuePair, SendBatch, Sge, WorkCompletion, WorkRequest};
pub use registration::{GdrMethod, MemoryRegion, ProtectionDomain, RemoteKey};
