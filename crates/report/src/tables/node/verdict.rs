//! Works out the one verdict on all nodes of a whole-node test.

use std::collections::HashSet;
use std::fmt;

use ferrybench_analysis::compare::OverallVerdict::{self, Fail, Inconclusive, Pass};
use ferrybench_record::inventory::Device;
use ferrybench_record::node_test::{LinkResult, LinkVerdict, NodeTest};
use ferrybench_record::text::{count_noun, format_list};
use itertools::{Itertools, chain};

/// The maximum number of nodes, and of devices of one node, that the verdict names.
const MAX_NAMED: usize = 8;

/// The verdict on one or more nodes. It is displayed as one line without a full stop, as in `FAIL: node7 has a fault in
/// GPU 3 (serial 1650123456789, 0000:5d:00.0)`.
#[derive(Clone, Debug)]
pub struct NodeVerdict {
    /// The worst verdict of any node.
    pub overall: OverallVerdict,
    /// The line without its first word.
    pub reason: String,
}

impl NodeVerdict {
    /// Judges the nodes. One fails if it has a fault, and is inconclusive if one of its figures is, or if it has none.
    pub fn new(tests: &[NodeTest]) -> Self {
        let tests = tests.iter().map(NodeTest::sanitized).collect_vec();
        for (overall, reason_of) in [(Fail, failure as fn(&NodeTest) -> _), (Inconclusive, doubt)] {
            let reasons = tests.iter().filter_map(reason_of).collect_vec();
            if !reasons.is_empty() {
                let more = reasons.get(MAX_NAMED..).filter(|rest| !rest.is_empty());
                let more = more.map(|rest| format!("and {}", count_noun(rest.len(), "more node")));
                return Self { overall, reason: reasons.into_iter().take(MAX_NAMED).chain(more).join("; ") };
            }
        }
        if tests.is_empty() {
            return Self { overall: Inconclusive, reason: "no node was tested".into() };
        }
        let links = || tests.iter().flat_map(|test| &test.links);
        let unjudged = links().filter(|link| link.verdict == LinkVerdict::NotJudged).count();
        let warnings = tests.iter().map(|test| super::finding_lines(test).len()).sum();
        let untested = tests.iter().flat_map(|test| &test.not_tested).unique().count();
        let hosts = format_list(tests.iter().map(|test| &test.inventory.host), MAX_NAMED);
        let mut parts = chain!(
            [format!("no fault in {} of {hosts}", count_noun(links().count(), "figure"))],
            (unjudged > 0).then(|| format!("{unjudged} could not be judged for speed")),
            (warnings > 0).then(|| count_noun(warnings, "warning")),
            (untested > 0).then(|| format!("{} not tested", count_noun(untested, "part"))),
        );
        Self { overall: Pass, reason: parts.join("; ") }
    }
}

impl fmt::Display for NodeVerdict {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {}", self.overall, self.reason)
    }
}

/// Names the parts at fault, if there are any.
fn failure(test: &NodeTest) -> Option<String> {
    let faults = test.findings.iter().filter(|finding| finding.is_fault).collect_vec();
    let mut devices = faults.iter().flat_map(|fault| &fault.devices).collect_vec();
    let mut others = faults.iter().filter(|fault| fault.devices.is_empty()).map(|fault| &*fault.text).collect_vec();
    if faults.is_empty() {
        let bad = bad_links_without_warning(test);
        devices.extend(bad.iter().flat_map(|link| &link.devices));
        others.extend(bad.iter().any(|link| link.devices.is_empty()).then_some("a test of all GPUs failed or is slow"));
    }
    let host = &test.inventory.host;
    let parts = devices.into_iter().unique().map(|device| test.inventory.describe(device)).collect_vec();
    let amount = if parts.len() == 1 { "a fault" } else { "faults" };
    let reasons = chain!(
        (!parts.is_empty()).then(|| format!("{host} has {amount} in {}", format_list(&parts, MAX_NAMED))),
        (!others.is_empty()).then(|| format!("on {host}, {}", format_list(&others, 2))),
    );
    Some({ reasons }.join("; ")).filter(|reasons| !reasons.is_empty())
}

/// Returns the figures that fail a node even though no fault was recorded. A warning accounts only for a slow one.
fn bad_links_without_warning(test: &NodeTest) -> Vec<&LinkResult> {
    let warned: HashSet<&Device> = test.findings.iter().flat_map(|finding| &finding.devices).collect();
    let is_node_warned = test.findings.iter().any(|finding| finding.devices.is_empty());
    let has_warning = |link: &LinkResult| is_node_warned || link.devices.iter().any(|device| warned.contains(device));
    let is_bad = |link: &&LinkResult| match link.verdict {
        LinkVerdict::Slow => !has_warning(link),
        verdict => verdict > LinkVerdict::Slow,
    };
    test.links.iter().filter(is_bad).collect()
}

/// Says why a node without a fault has not passed, if it has not.
fn doubt(test: &NodeTest) -> Option<String> {
    let host = &test.inventory.host;
    if test.links.is_empty() {
        return Some(format!("no path of a GPU was measured on {host}"));
    }
    let links = test.links.iter().filter(|link| link.verdict == LinkVerdict::Inconclusive).collect_vec();
    let devices = format_list(links.iter().flat_map(|link| &link.devices), MAX_NAMED);
    let devices = if devices.is_empty() { devices } else { format!(" ({devices})") };
    (!links.is_empty()).then(|| {
        let figures = count_noun(links.len(), "figure");
        format!("{figures} of {host}{devices} may be slow, but the ranks lacked cores of their own or were disturbed")
    })
}
