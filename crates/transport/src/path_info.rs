//! The description of the path that a transport selected, for the table's header and the record.

use std::collections::BTreeMap;
use std::fmt::Display;

use ferrybench_bindings::mpi;
use ferrybench_record::Notes;

use crate::settings::HostLink;

/// What this rank knows about the selected path. Transports fill it in while they connect.
#[derive(Clone, Debug, Default)]
pub struct PathInfo {
    /// Notes for the user about the path. Both ranks of a pair have the same notes.
    pub notes: Notes,
    /// The host link that carries staged chunks, if the path stages messages.
    pub host_link: Option<HostLink>,
    /// The values of the tuning options that affect this path, keyed by option name without the leading dashes.
    pub tuning: BTreeMap<String, String>,
    /// The HCA or network interface that this rank uses, if the path goes through one.
    pub nic: Option<NicInfo>,
    /// The MPI library in use, if the transport is `mpi`.
    pub mpi: Option<mpi::LibraryInfo>,
}

/// An HCA port or a network interface that a rank uses.
#[derive(Clone, Debug)]
pub struct NicInfo {
    /// The device name, in the form that `--nic` accepts.
    pub name: String,
    /// The address and link properties as text, such as the LID or GID and the MTU.
    pub details: String,
    /// The line rate of the port in Gb/s. `None` if it is unknown or the device is implemented in software.
    pub gigabits: Option<f64>,
}

impl PathInfo {
    /// Records that `option` affects this path and has the given value.
    pub(crate) fn record_setting(&mut self, option: &str, value: impl Display) {
        self.tuning.insert(option.into(), value.to_string());
    }

    /// Returns the `given` threshold or else the default. Only a threshold that was given is recorded.
    pub(crate) fn resolve_threshold(&mut self, option: &str, given: Option<usize>, default: usize) -> usize {
        given.inspect(|threshold| self.record_setting(option, threshold)).unwrap_or(default)
    }
}
