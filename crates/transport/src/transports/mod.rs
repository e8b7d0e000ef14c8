//! The registry of the transports that `--transport` can select. Each transport is one module.

mod auto;
mod gdr;
mod gdrcopy;
mod ipc;
mod mpi;
mod network;
mod resident;
mod shm;
mod staged;
mod tcp;
mod verbs;

use crate::error::{Error, Result};
use crate::link::Link;
use crate::pair_setup::PairSetup;
use crate::settings::{MPI, TransportSettings};

/// Connects a transport, or returns [`Error::Unsupported`] if it cannot serve the buffers. Collective over the pair.
type Connect = fn(&mut PairSetup, &TransportSettings) -> Result<Box<dyn Link>>;

const REGISTRY: &[(&str, Connect)] = &[
    ("auto", auto::connect),
    ("shm", shm::connect),
    ("staged", staged::connect),
    ("ipc", ipc::connect),
    ("resident", resident::connect),
    ("gdrcopy", gdrcopy::connect),
    ("gdr", gdr::connect),
    ("verbs", verbs::connect),
    ("tcp", tcp::connect),
    (MPI, mpi::connect),
];

/// Returns the names of all transports, including `auto` and `mpi`.
pub fn names() -> impl Iterator<Item = &'static str> {
    REGISTRY.iter().map(|(name, _)| *name)
}

/// Returns the names of ferrybench's own transports, which are all except `mpi`.
pub fn builtin_names() -> impl Iterator<Item = &'static str> {
    names().filter(|&name| name != MPI)
}

/// Connects the transport that `settings` names, and wraps it if a fault is injected. Collective over the pair.
pub(crate) fn connect(pair: &mut PairSetup, settings: &TransportSettings) -> Result<Box<dyn Link>> {
    let Some((_, connect)) = REGISTRY.iter().find(|(name, _)| *name == settings.transport) else {
        return Err(Error::Misuse(format!("there is no transport called {}", settings.transport)));
    };
    let link = connect(pair, settings)?;
    Ok(match settings.fault {
        Some(fault) => fault.wrap(link, pair.group.rank()),
        None => link,
    })
}
