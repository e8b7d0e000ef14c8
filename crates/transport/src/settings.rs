//! Everything that can be chosen about a transport, as plain data.

use serde::{Deserialize, Serialize};

use crate::fault::Fault;

/// The same on every rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// One of [`names`](crate::names).
    pub transport: String,
    /// The bytes in each chunk of `staged`.
    pub chunk: usize,
    /// What carries those chunks between the ranks.
    pub link: HostLink,
    /// A fault to plant, to test the checks.
    pub fault: Option<Fault>,
}

/// A way between the host memories of two ranks.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum HostLink {
    /// Both ranks use the same staging memory.
    Shm,
    /// Sockets.
    Tcp,
}

impl Default for Settings {
    fn default() -> Self {
        Self { transport: "auto".into(), chunk: 1 << 20, link: HostLink::Shm, fault: None }
    }
}

impl Settings {
    /// The most host memory that a transport takes for itself, on each rank and for each peer.
    pub fn staging_bytes(&self) -> usize {
        2 * crate::transports::staging_shape(self).bytes()
    }

    pub(crate) fn completes_early(&self) -> bool {
        self.fault == Some(Fault::EarlyCompletion)
    }
}
