//! The transports that can be asked for by name.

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
use crate::pair::Pair;
use crate::settings::{MPI, Settings};

/// Both ranks of the pair call it together. It refuses buffers that it cannot serve.
type Connect = fn(&mut Pair, &Settings) -> Result<Box<dyn Link>>;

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

/// The names of all transports.
pub fn names() -> impl Iterator<Item = &'static str> {
    REGISTRY.iter().map(|(name, _)| *name)
}

/// Those that need no MPI.
pub fn own_names() -> impl Iterator<Item = &'static str> {
    names().filter(|&name| name != MPI)
}

pub(crate) fn connect(pair: &mut Pair, settings: &Settings) -> Result<Box<dyn Link>> {
    let Some((_, connect)) = REGISTRY.iter().find(|(name, _)| *name == settings.transport) else {
        return Err(Error::Misuse(format!("there is no transport called {}", settings.transport)));
    };
    let link = connect(pair, settings)?;
    Ok(match settings.fault {
        Some(fault) => fault.wrap(link, pair.group.rank()),
        None => link,
    })
}
