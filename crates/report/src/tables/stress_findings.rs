//! Groups the findings (cases of corruption) of a stress test for display, and works out which settings each group
//! depends on. An *axis* is a setting that the test varies, and a *cell* is one combination of the axes' values.

use std::collections::HashSet;
use std::fmt;

use ferrybench_record::stress::{CellOutcome, CorruptionFinding, StressCell, StressTest};
use ferrybench_record::text::{format_thousands, sanitize, sanitize_untruncated};
use itertools::Itertools;

/// The maximum number of groups that are shown.
const MAX_GROUPS: usize = 100;
/// The maximum number of cells that are named in one group.
const MAX_NAMED_CELLS: usize = 8;

/// The findings, from any cells, that show the same kind of corruption under the same conditions.
pub struct FindingGroup {
    /// The kind of corruption, followed by the conditions under which it occurs.
    pub headline: String,
    /// The details, as pairs of label and text.
    pub(crate) lines: Vec<(&'static str, String)>,
    pub(crate) replay: String,
}

/// Returns the findings in groups. For `--self-test`, it returns only those that do not match the injected fault.
pub fn finding_groups(stress: &StressTest) -> Vec<FindingGroup> {
    let cells = stress.cells.iter().filter(|cell| !stress.self_test || cell.differs_from_injected());
    let found = cells.flat_map(|cell| cell.findings.iter().map(move |finding| (cell, finding)));
    let found = found.map(|(cell, finding)| ((&finding.mismatch.kind, &finding.conditions), (cell, finding)));
    let (groups, order) = (found.clone().into_group_map(), found.map(|(key, _)| key).unique());
    order.take(MAX_GROUPS).map(|key| finding_group(stress, &groups[&key])).collect()
}

fn finding_group(stress: &StressTest, alike: &[(&StressCell, &CorruptionFinding)]) -> FindingGroup {
    let findings = alike.iter().map(|&(_, finding)| finding);
    let finding = findings.min_by_key(|finding| (finding.trial.is_none(), finding.smallest_size)).expect("one");
    let CorruptionFinding { mismatch, repeats, failed_repeats: failed, .. } = finding;
    // Corruption that did not recur may be absent from the other cells only by chance, so no setting is blamed for it.
    let settings = (*repeats == 0 || *failed > 0).then(|| required_settings(stress, &mismatch.kind));
    let conditions = finding.conditions.iter().cloned().chain(settings.into_iter().flatten()).unique();
    let incomplete_note =
        if finding.cut_short { "; minimization ran out of time, so the conditions may be incomplete" } else { "" };
    let others = (alike.len() > MAX_NAMED_CELLS).then(|| format!("and {} more", alike.len() - MAX_NAMED_CELLS));
    let rate = match (repeats, failed) {
        (0, _) => None,
        (_, 0) => Some(format!("not reproduced in {repeats} repeats of its trial, so it was not minimized")),
        _ => Some(format!("reproduced in {failed} of {repeats} repeats of its trial{incomplete_note}")),
    };
    let mut cells = alike.iter().take(MAX_NAMED_CELLS).map(|(cell, _)| stress.cell_name(cell)).chain(others);
    let lines = [
        ("in", Some(cells.join("; "))),
        ("smallest", Some(format!("{} B", format_thousands(finding.smallest_size as u64)))),
        ("seen", rate),
        ("example", Some(mismatch.to_string())),
    ];
    FindingGroup {
        headline: sanitize(&[mismatch.kind.clone()].into_iter().chain(conditions).join(", ")),
        lines: lines.into_iter().filter_map(|(label, text)| Some((label, sanitize_untruncated(&text?)))).collect(),
        replay: sanitize_untruncated(&finding.replay),
    }
}

/// Returns the settings that this kind of corruption depends on, such as `only with chunk=4K`. An axis is listed if
/// changing only its value turns an affected cell into one that passed.
fn required_settings(stress: &StressTest, kind: &str) -> Vec<String> {
    let shows = |cell: &&StressCell| cell.findings.iter().any(|finding| finding.mismatch.kind == kind);
    let failed = stress.cells.iter().filter(shows).collect_vec();
    let condition = |axis: &str| {
        let rest = |cell: &StressCell| {
            stress.axes.iter().filter(|other| other.name != axis).map(|other| cell.axis_value(&other.name)).join("\0")
        };
        let values = failed.iter().map(|cell| cell.axis_value(axis)).unique().collect_vec();
        let (taken, other_settings): (HashSet<_>, HashSet<_>) =
            failed.iter().map(|cell| (cell.axis_value(axis), rest(cell))).unzip();
        let mut passed = stress.cells.iter().filter(|cell| cell.outcome == CellOutcome::Pass);
        passed.any(|cell| !taken.contains(cell.axis_value(axis)) && other_settings.contains(&rest(cell))).then(|| {
            match axis {
                "benchmark" => format!("only in {}", values.join(" or ")),
                "streams" | "buffers" => format!("only with {} {axis}", values.join(" or ")),
                _ => format!("only with {}", values.iter().map(|value| format!("{axis}={value}")).join(" or ")),
            }
        })
    };
    stress.axes.iter().filter_map(|axis| condition(&axis.name)).collect()
}

impl fmt::Display for FindingGroup {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "Found: {}", self.headline)?;
        let mut lines = self.lines.iter().map(|(label, text)| (*label, text)).chain([("replay", &self.replay)]);
        lines.try_for_each(|(label, text)| writeln!(out, "  {:<10}{text}", format!("{label}:")))
    }
}
