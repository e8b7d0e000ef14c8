//! Formats a stress test as tables and sentences, for both the terminal and the HTML report.

use std::io::{self, Write};

use itertools::Itertools;

use super::{Cell, Hunt, Outcome, Tally};
use crate::printed::{self, UNPROVEN};
use crate::sheet::{Sheet, merge};
use crate::text::{self, clean, count, grouped, list, plain_reason};

/// The word by which a `not_a_result` reason is recognized as an injected fault.
const PLANTED: &str = "planted";
const UNHARMED: &str = "a planted fault passes where its path lacks that step, or where its filters pick no message";

impl Hunt {
    /// Writes the stress test for a terminal. The details come first, so that the conclusion stays on the screen.
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "# ferrybench {}", self.title())?;
        self.disclaimers().iter().try_for_each(|line| writeln!(out, "{}", printed::comment(line)))?;
        self.details().into_iter().chain([self.grid()]).try_for_each(|sheet| write!(out, "\n{sheet}"))?;
        self.stories().iter().try_for_each(|story| write!(out, "\n{story}"))?;
        writeln!(out, "\n{}", self.conclusion())
    }

    pub(crate) fn title(&self) -> String {
        let what = if self.self_test { "Self-Test" } else { "Corruption Hunt" };
        clean(&format!("{what} v{}, seed {}", self.version, self.seed))
    }

    pub(crate) fn disclaimers(&self) -> Vec<String> {
        let reasons = self.cells.iter().filter_map(|cell| cell.not_a_result.as_deref());
        let reasons = reasons.flat_map(|why| why.split(", and ")).map(clean);
        let (faults, others): (Vec<_>, Vec<_>) = reasons.unique().partition(|why| why.contains(PLANTED));
        let faults = if self.self_test && !faults.is_empty() { vec!["faults are planted".into()] } else { faults };
        others.into_iter().chain(faults).take(20).map(|why| format!("NOT A RESULT: {why}")).collect()
    }

    /// Returns the one-line summary of all cells.
    pub(crate) fn conclusion(&self) -> String {
        let [passed, failed, broke, skipped] =
            [Outcome::Pass, Outcome::Fail, Outcome::Broke, Outcome::Skipped].map(|outcome| self.count(outcome));
        let rest = format!("{broke} broke, {skipped} skipped");
        if self.self_test {
            let planted = || self.cells.iter().filter(|cell| cell.planted.is_some() && cell.has_verdict());
            let named = planted().filter(|cell| !cell.is_misjudged()).count();
            let alarms = self.cells.iter().filter(|cell| cell.planted.is_none() && cell.is_misjudged()).count();
            let faults = count(planted().count(), "planted fault");
            return format!(
                "Self-test: {named} of {faults} caught and rightly named, {alarms} clean cells failed, {rest}."
            );
        }
        let mut all = Tally::default();
        self.cells.iter().for_each(|cell| all.add(&cell.tally));
        format!(
            "Cells: {passed} passed, {failed} failed, {rest}. Checked {} messages and {} bytes in {:.0} s.",
            grouped(all.messages_checked),
            grouped(all.bytes_checked),
            self.elapsed_s
        )
    }

    /// Returns the table of each cell's outcome. The last axis gives the columns, and the other axes give the rows.
    pub(crate) fn grid(&self) -> Sheet {
        let (across, down) = self.axes.split_last().expect("a hunt has axes");
        let planted = |cell: &Cell| self.self_test.then(|| cell.planted.as_deref().map_or("-".into(), clean));
        let rows = self.cells.chunks(across.values.len()).map(|cells| {
            let labels = down.iter().map(|axis| clean(cells[0].value(&axis.name))).chain(planted(&cells[0]));
            labels.chain(cells.iter().map(|cell| self.verdict(cell).into())).collect()
        });
        let is_plain = ["buffers", "transport"].contains(&across.name.as_str());
        let columns = self.cells[..across.values.len()].iter().map(|cell| cell.value(&across.name));
        let columns = columns.map(|value| if is_plain { value.into() } else { format!("{}={value}", across.name) });
        let labels = down.iter().map(|axis| axis.name.clone()).chain(self.self_test.then(|| "shows as".into()));
        let headings = labels.chain(columns).map(|heading| clean(&heading)).collect();
        Sheet { title: "Grid".into(), headings, rows: rows.collect(), footnotes: Vec::new() }
    }

    fn verdict(&self, cell: &Cell) -> &'static str {
        match (cell.outcome, self.self_test && cell.planted.is_some()) {
            (Outcome::Skipped, _) => "skipped",
            (Outcome::Broke, _) => "BROKE",
            (Outcome::Pass, false) => "pass",
            (Outcome::Fail, false) => "FAIL",
            (Outcome::Pass, true) => "MISSED",
            (Outcome::Fail, true) if cell.is_misjudged() => "MISNAMED",
            (Outcome::Fail, true) => "caught",
        }
    }

    /// Returns the tables of skipped cells, of the amount of validated data, and of aborted cells.
    pub(crate) fn details(&self) -> Vec<Sheet> {
        let checked = self.checked().filter(|_| !self.self_test);
        [self.reasons("Skipped", true), checked, self.reasons("Broke", false)].into_iter().flatten().collect()
    }

    /// Returns a table of the reasons of the skipped cells or, if `skipped` is false, of all other cells that have one.
    fn reasons(&self, title: &str, skipped: bool) -> Option<Sheet> {
        let cells = self.cells.iter().filter(|cell| (cell.outcome == Outcome::Skipped) == skipped);
        let rows = cells.filter_map(|cell| {
            let why = plain_reason(cell.reason.as_ref()?);
            Some([cell.value("buffers"), cell.value("transport"), &why].map(clean))
        });
        let rows = [1, 0].into_iter().fold(rows.collect(), merge);
        Sheet::of(title, ["buffers", "transport", "why"], rows.into_iter())
    }

    /// Returns a table of how much each cell validated, with footnotes on what its trials could not have shown.
    fn checked(&self) -> Option<Sheet> {
        let ran = || self.cells.iter().filter(|cell| cell.tally.trial_count() > 0);
        let rows = ran().map(|cell| {
            let paths =
                cell.bands.iter().map(|band| clean(&band.path.transport) + if band.path.proven { "" } else { "*" });
            let Tally { messages_checked: messages, bytes_checked: bytes, .. } = cell.tally;
            [self.name(cell), list(paths, 4), grouped(cell.tally.trial_count()), grouped(messages), text::bytes(bytes)]
        });
        let mut sheet = Sheet::of("Checked", ["cell", "paths", "trials", "messages", "data"], rows)?;
        let is_unproven = ran().flat_map(|cell| &cell.bands).any(|band| !band.path.proven);
        let ranks = ran().flat_map(|cell| &cell.ranks).filter(|rank| rank.gpu.is_some()).unique_by(|rank| rank.rank);
        let ranks = ranks.chain(ran().flat_map(|cell| &cell.ranks)).unique_by(|rank| rank.rank);
        let places = ranks.sorted_by_key(|rank| rank.rank).map(|rank| {
            let gpu = rank.gpu.as_ref().map(|gpu| format!(" with GPU {} ({})", gpu.index, gpu.name));
            format!("rank {} ran on {}{}", rank.rank, rank.host, gpu.unwrap_or_default())
        });
        let notes = [places.take(2).join(", and ")].into_iter().chain(is_unproven.then(|| format!("* {UNPROVEN}")));
        let unprovoked = ran().filter(|cell| {
            cell.outcome == Outcome::Pass
                && cell.tally.trials.contains_key("reallocation")
                && cell.tally.addresses_repeated == 0
        });
        let unprovoked = unprovoked
            .map(|cell| format!("{}: no freed address came again, so a stale mapping would not show", self.name(cell)));
        let is_unharmed = |cell: &Cell| {
            cell.outcome == Outcome::Pass && cell.not_a_result.as_ref().is_some_and(|why| why.contains(PLANTED))
        };
        let notes = notes
            .chain(ran().any(is_unharmed).then(|| UNHARMED.into()))
            .chain(unprovoked)
            .chain(ran().flat_map(|cell| cell.notes.clone()));
        sheet.footnotes = notes.unique().take(20).map(|note| clean(&note)).collect();
        Some(sheet)
    }
}
