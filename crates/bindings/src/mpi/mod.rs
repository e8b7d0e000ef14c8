//! Bindings for the user's MPI library, which is loaded at run time. It may have the ABI of Open MPI, that of MPICH, or
//! the standard ABI of MPI 5.
//!
//! A process can initialize MPI only once, so there is a single [`World`]. Only the thread that initialized it may use
//! it to communicate, and any other panics. Any thread may abort.
#![allow(unsafe_code)]

mod abi;
mod calls;
mod collective;
mod cray;
mod datatype;
mod library;
mod request_queue;
mod variables;
mod window;
mod world;

pub use self::collective::{Collective, CollectiveArgs, PreparedCollective};
pub use self::datatype::Datatype;
pub use self::library::LibraryInfo;
pub use self::request_queue::RequestQueue;
pub use self::window::{LockType, OperationId, RmaArgs, RmaCall, SyncCall, Window, WindowCreation, WindowMemory};
pub use self::world::{Purpose, World};
