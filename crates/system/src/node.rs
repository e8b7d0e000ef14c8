//! Identifies the node and the namespaces of a process, so that two ranks can tell what they share.

use std::fs;

use serde::{Deserialize, Serialize};

use crate::read_trimmed;

/// The host name, boot ID and namespaces of a process.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeIdentity {
    /// The host name, as `uname -n` prints it.
    pub host: String,
    /// The kernel's boot ID, which differs between machines and between boots of one machine.
    boot: Option<String>,
    /// The ID of the network namespace. Namespace IDs can be compared only under the same kernel.
    network: Option<String>,
    /// The ID of the PID namespace.
    processes: Option<String>,
}

impl NodeIdentity {
    /// Returns the identity of the calling process's node.
    pub fn local() -> Self {
        let namespace = |kind| Some(fs::read_link(format!("/proc/self/ns/{kind}")).ok()?.display().to_string());
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            boot: read_trimmed("/proc/sys/kernel/random/boot_id"),
            network: namespace("net"),
            processes: namespace("pid"),
        }
    }

    /// Returns whether both processes run under one kernel and so share CPUs and memory, as two containers on one
    /// machine do.
    pub fn shares_kernel(&self, other: &Self) -> bool {
        self.boot == other.boot && (self.boot.is_some() || self.host == other.host)
    }

    /// Returns whether both processes are on the same node: they run under one kernel and have the same host name. The
    /// name alone is not enough, because many machines are called `localhost`.
    pub fn is_same(&self, other: &Self) -> bool {
        self.shares_kernel(other) && self.host == other.host
    }

    /// Returns whether both processes are in one network namespace, so that they can connect over loopback.
    pub fn shares_network_namespace(&self, other: &Self) -> bool {
        self.shares_kernel(other) && self.network == other.network
    }

    /// Returns whether both processes are in one PID namespace, so that a PID means the same to both.
    pub fn shares_pid_namespace(&self, other: &Self) -> bool {
        self.shares_kernel(other) && self.processes == other.processes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_name_alone_does_not_identify_a_node() {
        let here = NodeIdentity { boot: Some("first".into()), ..NodeIdentity::local() };
        let closeness = |other: NodeIdentity| {
            let (network, processes) = (here.shares_network_namespace(&other), here.shares_pid_namespace(&other));
            [here.is_same(&other), here.shares_kernel(&other), network, processes]
        };
        assert_eq!(closeness(here.clone()), [true; 4]);
        assert_eq!(closeness(NodeIdentity { boot: Some("second".into()), ..here.clone() }), [false; 4]);
        let container = NodeIdentity { host: "other".into(), processes: Some("pid:[1]".into()), ..here.clone() };
        assert_eq!(closeness(container), [false, true, true, false]);
    }
}
