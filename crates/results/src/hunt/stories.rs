//! Groups the equal findings of a stress test for display, and works out which settings each group depends on.

use std::collections::HashSet;
use std::fmt;

use itertools::Itertools;

use super::{Cell, Finding, Hunt, Outcome};
use crate::text::{clean, clean_whole, grouped};

/// The maximum number of groups that are shown.
const STORIES: usize = 100;
/// The maximum number of cells that are named in one group.
const CELLS: usize = 8;

/// The findings of all cells that have the same kind of corruption under the same conditions.
pub struct Story {
    /// The kind of corruption, followed by the conditions under which it occurs.
    pub headline: String,
    /// The details, as pairs of label and text.
    pub(crate) lines: Vec<(&'static str, String)>,
    pub(crate) replay: String,
}

impl Hunt {
    /// Returns the findings in groups. A self-test returns only those that differ from the injected fault.
    pub fn stories(&self) -> Vec<Story> {
        let cells = self.cells.iter().filter(|cell| !self.self_test || cell.is_misjudged());
        let found = cells.flat_map(|cell| cell.findings.iter().map(move |finding| (cell, finding))).collect_vec();
        let is_alike =
            |a: &Finding, b: &Finding| (&a.mismatch.kind, &a.conditions) == (&b.mismatch.kind, &b.conditions);
        let firsts = found.iter().unique_by(|(_, finding)| (&finding.mismatch.kind, &finding.conditions));
        let tell = |(_, first): &(_, &Finding)| {
            self.story(&found.iter().copied().filter(|(_, other)| is_alike(first, other)).collect_vec())
        };
        firsts.take(STORIES).map(tell).collect()
    }

    fn story(&self, alike: &[(&Cell, &Finding)]) -> Story {
        let findings = alike.iter().map(|&(_, finding)| finding);
        let finding = findings.min_by_key(|finding| (finding.trial.is_none(), finding.smallest_size)).expect("one");
        let Finding { mismatch, repeats, failed_repeats: failed, .. } = finding;
        // Corruption that did not recur may have missed the other cells by chance, so no setting is blamed for it.
        let settings = (*repeats == 0 || *failed > 0).then(|| self.settings_that_show(&mismatch.kind));
        let conditions = finding.conditions.iter().cloned().chain(settings.into_iter().flatten()).unique();
        let loose =
            if finding.cut_short { "; narrowing ran out of time, so it may need more than is said" } else { "" };
        let others = (alike.len() > CELLS).then(|| format!("and {} more", alike.len() - CELLS));
        let rate = match (repeats, failed) {
            (0, _) => None,
            (_, 0) => Some(format!("not again in {repeats} repeats of its trial, so it is not narrowed")),
            _ => Some(format!("again in {failed} of {repeats} repeats of its trial{loose}")),
        };
        let lines = [
            ("in", Some(alike.iter().take(CELLS).map(|(cell, _)| self.name(cell)).chain(others).join("; "))),
            ("smallest", Some(format!("{} B", grouped(finding.smallest_size as u64)))),
            ("seen", rate),
            ("example", Some(mismatch.to_string())),
        ];
        Story {
            headline: clean(&[mismatch.kind.clone()].into_iter().chain(conditions).join(", ")),
            lines: lines.into_iter().filter_map(|(label, text)| Some((label, clean_whole(&text?)))).collect(),
            replay: clean_whole(&finding.replay),
        }
    }

    /// Returns the settings that this kind of corruption depends on, such as `only with chunk=4K`. An axis is listed if
    /// some cell passed that differs from an affected cell in that axis alone.
    fn settings_that_show(&self, kind: &str) -> Vec<String> {
        let shows = |cell: &&Cell| cell.findings.iter().any(|finding| finding.mismatch.kind == kind);
        let failed = self.cells.iter().filter(shows).collect_vec();
        let condition = |axis: &str| {
            let rest = |cell: &Cell| {
                self.axes.iter().filter(|other| other.name != axis).map(|other| cell.value(&other.name)).join("\0")
            };
            let values = failed.iter().map(|cell| cell.value(axis)).unique().collect_vec();
            let (taken, twins): (HashSet<_>, HashSet<_>) =
                failed.iter().map(|cell| (cell.value(axis), rest(cell))).unzip();
            let mut passed = self.cells.iter().filter(|cell| cell.outcome == Outcome::Pass);
            passed.any(|cell| !taken.contains(cell.value(axis)) && twins.contains(&rest(cell))).then(|| match axis {
                "streams" | "buffers" => format!("only with {} {axis}", values.join(" or ")),
                _ => format!("only with {}", values.iter().map(|value| format!("{axis}={value}")).join(" or ")),
            })
        };
        self.axes.iter().filter_map(|axis| condition(&axis.name)).collect()
    }
}

impl fmt::Display for Story {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "Found: {}", self.headline)?;
        let mut lines = self.lines.iter().map(|(label, text)| (*label, text)).chain([("replay", &self.replay)]);
        lines.try_for_each(|(label, text)| writeln!(out, "  {:<10}{text}", format!("{label}:")))
    }
}
