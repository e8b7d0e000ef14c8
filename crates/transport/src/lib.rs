//! How bytes move. Callers use an [`Endpoint`]; each transport is a module under `transports` that
//! builds a `Link` to one peer, mostly out of the shared `protocols`.
//!
//! Internal to the ferrybench programs: not a stable interface.

mod account;
mod connection;
mod endpoint;
mod error;
mod fabric;
mod fault;
mod link;
mod pair;
mod protocols;
mod regions;
mod run;
mod settings;
mod transports;

pub use account::{Account, Adapter};
pub use endpoint::{Endpoint, Region, Request};
pub use error::{Error, Result};
pub use fabric::{DETOUR, LOST_MESSAGE};
pub use fault::{Fault, FaultKind};
pub use link::{Direction, Route, Volley};
pub use pair::Buffers;
pub use regions::Span;
pub use settings::{GdrcopyLimits, HostLink, MPI, Settings};
pub use transports::{names, own_names};
