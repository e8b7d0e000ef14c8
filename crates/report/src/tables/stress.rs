//! Formats the result of `ferry verify`, the stress test, as tables and sentences for the terminal and the HTML report.
//!
//! Each *axis* of the test is a setting with several values, such as the transport. A *cell* ([`StressCell`]) is one
//! combination of those values, and a *trial* is one exchange of messages. `Cell` is unrelated: it is an entry of a
//! printed table.

use std::io::{self, Write};

use ferrybench_record::labels::UNTESTED;
use ferrybench_record::stress::{CellOutcome, StressCell, StressTest, TrialCounts};
use ferrybench_record::text::{self, count_noun, format_list, format_thousands, sanitize};
use ferrybench_record::{NoteCode, NoteLevel};
use itertools::{Itertools, chain};

use crate::text_table::{Cell, TextTable, merge_rows};

const UNDETECTED_FAULT_NOTE: &str =
    "an injected fault has no effect if the path lacks the affected step, or if its filters match no message";

/// Writes the stress test for a terminal. The details come first, so that the conclusion stays on the screen.
pub fn write_text(stress: &StressTest, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "# ferrybench {}", title(stress))?;
    not_a_result_lines(stress).iter().try_for_each(|line| writeln!(out, "{}", text::comment_line(line)))?;
    detail_tables(stress).into_iter().chain([outcome_table(stress)]).try_for_each(|table| write!(out, "\n{table}"))?;
    super::stress_findings::finding_groups(stress).iter().try_for_each(|group| write!(out, "\n{group}"))?;
    writeln!(out, "\n{}", conclusion(stress))
}

pub(crate) fn title(stress: &StressTest) -> String {
    let what = if stress.self_test { "Self-Test" } else { "Stress-Test" };
    sanitize(&format!("{what} v{}, seed {}", stress.version, stress.seed))
}

/// Returns the warnings that the test does not describe the machine, because a device was emulated or a fault was
/// injected.
pub(crate) fn not_a_result_lines(stress: &StressTest) -> Vec<String> {
    let reasons = stress.cells.iter().flat_map(|cell| cell.notes.at(NoteLevel::NotAResult)).unique();
    let (mut faults, others): (Vec<_>, Vec<_>) = reasons.partition(|note| note.code == NoteCode::FaultInjected);
    let all_faults = NoteCode::FaultInjected.not_a_result("faults are injected");
    if stress.self_test && !faults.is_empty() {
        faults = vec![&all_faults];
    }
    others.into_iter().chain(faults).take(20).map(|note| sanitize(&note.to_string())).collect()
}

/// Returns the one-line summary of all cells.
pub(crate) fn conclusion(stress: &StressTest) -> String {
    let [passed, failed, aborted, skipped] =
        [CellOutcome::Pass, CellOutcome::Fail, CellOutcome::Aborted, CellOutcome::Skipped]
            .map(|outcome| stress.count_cells(outcome));
    let rest = format!("{aborted} aborted, {skipped} skipped");
    if stress.self_test {
        let injected = || stress.cells.iter().filter(|cell| cell.injected.is_some() && cell.has_verdict());
        let named = injected().filter(|cell| !cell.differs_from_injected()).count();
        let alarms = stress.cells.iter().filter(|cell| cell.injected.is_none() && cell.differs_from_injected()).count();
        let faults = count_noun(injected().count(), "injected fault");
        return format!(
            "Self-test: {named} of {faults} caught and correctly identified, {alarms} clean cells failed, {rest}."
        );
    }
    let mut all = TrialCounts::default();
    stress.cells.iter().for_each(|cell| all.add(&cell.counts));
    let [messages, bytes] = [all.messages_checked, all.bytes_checked].map(format_thousands);
    let checked = format!("Checked {messages} messages and {bytes} bytes in {:.0} s", stress.elapsed_s);
    let partial = stress.cells.iter().filter(|cell| cell.is_partial()).count();
    let partial = if partial > 0 { format!(" ({partial} partial)") } else { String::new() };
    format!("Cells: {passed} passed{partial}, {failed} failed, {rest}. {checked}.")
}

/// Returns the table of each cell's outcome. The last axis gives the columns, and the other axes give the rows.
pub(crate) fn outcome_table(stress: &StressTest) -> TextTable {
    let (across, down) = stress.axes.split_last().expect("a stress test has axes");
    let injected = |cell: &StressCell| stress.self_test.then(|| cell.injected.as_deref().map_or("-".into(), sanitize));
    let rows = stress.cells.chunks(across.values.len()).map(|cells| {
        let labels = down.iter().map(|axis| sanitize(cells[0].axis_value(&axis.name))).chain(injected(&cells[0]));
        labels.map(Cell::from).chain(cells.iter().map(|cell| outcome_cell(stress, cell))).collect_vec()
    });
    let is_plain = ["buffers", "transport"].contains(&across.name.as_str());
    let columns = stress.cells[..across.values.len()].iter().map(|cell| cell.axis_value(&across.name));
    let columns = columns.map(|value| if is_plain { value.into() } else { format!("{}={value}", across.name) });
    let labels = down.iter().map(|axis| axis.name.clone()).chain(stress.self_test.then(|| "shows as".into()));
    TextTable::new("Grid", labels.chain(columns).map(|heading| sanitize(&heading)), rows)
}

fn outcome_cell(stress: &StressTest, cell: &StressCell) -> Cell {
    match (cell.outcome, stress.self_test && cell.injected.is_some()) {
        (CellOutcome::Skipped, _) => "skipped".into(),
        (CellOutcome::Aborted, _) => Cell::failure("ABORTED"),
        (CellOutcome::Pass, false) if cell.is_partial() => "pass (partial)".into(),
        (CellOutcome::Pass, false) => "pass".into(),
        (CellOutcome::Fail, false) => Cell::failure("FAIL"),
        (CellOutcome::Pass, true) => Cell::failure("MISSED"),
        (CellOutcome::Fail, true) if cell.differs_from_injected() => Cell::failure("MISNAMED"),
        (CellOutcome::Fail, true) => "caught".into(),
    }
}

/// Returns the tables of skipped cells, of the amount of validated data, and of aborted cells.
pub(crate) fn detail_tables(stress: &StressTest) -> Vec<TextTable> {
    let checked = coverage_table(stress).filter(|_| !stress.self_test);
    chain!(reason_table(stress, "Skipped", true), checked, reason_table(stress, "Aborted", false)).collect()
}

/// Returns a table of the reasons of the skipped cells or, if `skipped` is false, of all other cells that have one.
fn reason_table(stress: &StressTest, title: &str, skipped: bool) -> Option<TextTable> {
    let cells = stress.cells.iter().filter(|cell| (cell.outcome == CellOutcome::Skipped) == skipped);
    let subject = if stress.axes.iter().any(|axis| axis.name == "benchmark") { "benchmark" } else { "transport" };
    let rows = cells.filter_map(|cell| {
        let why = cell.cause.as_ref().map(|cause| &cause.text).or(cell.reason.as_ref())?;
        Some([cell.axis_value("buffers"), cell.axis_value(subject), why].map(sanitize))
    });
    let rows = [1, 0].into_iter().fold(rows.collect(), merge_rows);
    TextTable::new(title, ["buffers", subject, "why"], rows).nonempty()
}

/// Returns a table of how much each cell validated, with footnotes on the kinds of bugs that its trials could have
/// missed.
fn coverage_table(stress: &StressTest) -> Option<TextTable> {
    let ran = || stress.cells.iter().filter(|cell| cell.counts.trial_count() > 0);
    let rows = ran().map(|cell| {
        let paths = cell.path_ranges.iter().map(|range| &range.path);
        let paths = paths.map(|path| sanitize(&path.transport) + if path.tested_on_hardware { "" } else { "*" });
        // The calls of a benchmark have no paths of their own, because the library chooses them.
        let paths = paths.chain(cell.path_ranges.is_empty().then(|| sanitize(cell.axis_value("transport"))));
        let [trials, messages] = [cell.counts.trial_count(), cell.counts.messages_checked].map(format_thousands);
        [stress.cell_name(cell), format_list(paths, 4), trials, messages, text::format_bytes(cell.counts.bytes_checked)]
    });
    let mut table = TextTable::new("Checked", ["cell", "paths", "trials", "messages", "data"], rows).nonempty()?;
    let is_untested = ran().flat_map(|cell| &cell.path_ranges).any(|band| !band.path.tested_on_hardware);
    let ranks = ran().flat_map(|cell| &cell.ranks).filter(|rank| rank.gpu.is_some()).unique_by(|rank| rank.rank);
    let ranks = ranks.chain(ran().flat_map(|cell| &cell.ranks)).unique_by(|rank| rank.rank);
    let places = ranks.sorted_by_key(|rank| rank.rank).map(|rank| {
        let gpu = rank.gpu.as_ref().map(|gpu| format!(" with GPU {} ({})", gpu.index, gpu.name));
        format!("rank {} ran on {}{}", rank.rank, rank.host, gpu.unwrap_or_default())
    });
    let passed = || ran().filter(|cell| cell.outcome == CellOutcome::Pass);
    let reallocated = passed().filter(|cell| cell.counts.trials.contains_key("reallocation"));
    let no_address_reuse = reallocated.filter(|cell| cell.counts.addresses_repeated == 0).map(|cell| {
        format!("{}: no freed address was reused, so a stale mapping would not be detected", stress.cell_name(cell))
    });
    let passed_despite_fault =
        passed().flat_map(|cell| cell.notes.iter()).any(|note| note.code == NoteCode::FaultInjected);
    let notes = chain!(
        [places.take(2).join(", and ")],
        is_untested.then(|| format!("* {UNTESTED}")),
        passed_despite_fault.then(|| UNDETECTED_FAULT_NOTE.into()),
        no_address_reuse,
        ran().flat_map(|cell| cell.notes.remarks()).map(|note| note.text.clone())
    );
    table.footnotes = notes.unique().take(20).map(|note| sanitize(&note)).collect();
    Some(table)
}
