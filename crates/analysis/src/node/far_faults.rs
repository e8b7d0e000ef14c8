//! Keeps a node from being blamed for the paths between two nodes that the other node's faults have made bad.

use ferrybench_record::inventory::Device;
use ferrybench_record::node_test::{FindingCode, LinkResult, LinkVerdict, NodeFinding};

use super::verdicts::JudgedLink;

/// Withdraws the verdicts that the `far` findings explain, which are those of the other node's own paths and hardware.
/// `far_end` returns the other node's devices on a rail.
pub fn excuse_far_faults(links: &mut [JudgedLink], far: &[NodeFinding], far_end: impl Fn(&[Device]) -> Vec<Device>) {
    for LinkResult { kind, all_at_once, devices, verdict, .. } in links.iter_mut().map(|link| &mut link.result) {
        // A run with all rails or all GPUs depends on every device of the other node.
        let needs_all = devices.is_empty() || (*all_at_once && *verdict == LinkVerdict::Failed);
        let explains = |fault: &NodeFinding| {
            let is_on_path = needs_all || far_end(devices).iter().any(|device| fault.devices.contains(device));
            fault.is_fault && is_on_path && (*verdict != LinkVerdict::WrongData || fault.code == FindingCode::WrongData)
        };
        if kind.is_between_nodes() && *verdict >= LinkVerdict::Inconclusive && far.iter().any(explains) {
            *verdict = LinkVerdict::NotJudged;
        }
    }
}
