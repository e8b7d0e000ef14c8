//! Collects the facts about a machine. It works without root and changes no settings.

mod bus;
mod devices;
mod exercises;
mod host;

pub use exercises::{DeviceProbe, ProbeProgress};
pub use host::rank_facts;
