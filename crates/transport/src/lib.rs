//! Point-to-point (pt2pt) messages between the host or GPU buffers of two ranks.
//!
//! Callers use an [`Endpoint`]. Each transport is a module under `transports` that builds a `Link` to one peer, mostly
//! from the shared building blocks in `protocols`.
//!
//! This crate is internal to the ferrybench programs and has no stable interface.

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
