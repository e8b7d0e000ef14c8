//! Collects the facts about a machine. It works without root and changes no settings.

mod bus;
mod devices;
mod exercises;
mod host;

pub use exercises::{Probe, Step};
pub use host::rank;
