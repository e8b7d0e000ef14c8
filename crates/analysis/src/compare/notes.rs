//! Builds the notes of a comparison, which tell the user how far its verdicts can be trusted. The baseline and the new
//! results are its two sides.

use ferrybench_record::text::{count_noun, format_list};
use itertools::Itertools;

use super::stats::SeriesStats;
use crate::matching::SeriesPairing;
use crate::result_set::ResultSet;
use crate::run_problems::RunProblems;
use crate::series::ResultSeries;
use crate::table::UNKNOWN;

const SINGLE_RUN_NOTE: &str =
    "with only one run on each side the noise is unknown, so only a large slowdown counts as a regression";
const SINGLE_RUN_THRESHOLD_NOTE: &str =
    "with only one run on each side, --threshold alone decides, and noise may be reported as a change";
const UNKNOWN_BUFFERS_NOTE: &str = "both sides are assumed to use the same buffers; specify them with --buffers";
const NO_ZERO_BYTE_ROW_NOTE: &str = "only the base has a row for 0 B, which is not counted as missing";
/// The maximum number of runs of one side that are named for the same kind of problem.
const MAX_NAMED_RUNS: usize = 50;

/// Returns a note for each assumption that the comparison made, with the results that it applies to.
pub(super) fn method_notes(stats: &[SeriesStats], has_threshold: bool) -> Vec<String> {
    let applying = stats.iter().filter(|stats| stats.compared().next().is_some()).map(|stats| {
        let (pairing, lone) = (stats.pairing, stats.compared().any(|size| !size.has_repeats()));
        let has_zero = pairing.sides.map(|side| side.is_some_and(|side| side.rows.contains_key(&0)));
        (pairing.new_or_base().name(), [lone, pairing.new_or_base().buffers == UNKNOWN, has_zero == [true, false]])
    });
    let applying = applying.collect_vec();
    let note = |(index, text): (usize, &str)| {
        let names = applying.iter().filter(|(_, applies)| applies[index]).map(|(name, _)| name).collect_vec();
        match names.len() {
            0 => None,
            all @ 2.. if all == applying.len() => Some(format!("all {}: {text}", count_noun(all, "result"))),
            _ => Some(format!("{}: {text}", format_list(names, 3))),
        }
    };
    let single_run_note = if has_threshold { SINGLE_RUN_THRESHOLD_NOTE } else { SINGLE_RUN_NOTE };
    [single_run_note, UNKNOWN_BUFFERS_NOTE, NO_ZERO_BYTE_ROW_NOTE].into_iter().enumerate().filter_map(note).collect()
}

/// Returns a note for each collective that was compared although a side does not state its number of ranks.
pub(super) fn unknown_ranks_notes(pairings: &[SeriesPairing]) -> Vec<String> {
    let assumption = |pairing: &SeriesPairing| {
        let [base, new] = [pairing.sides[0]?.subject, pairing.sides[1]?.subject];
        let text = match (base.lacks_ranks(), new.lacks_ranks()) {
            (false, false) => return None,
            (true, true) => "neither side states the number of ranks, so all runs are assumed to have the same".into(),
            (true, false) => {
                format!("the base does not state the number of ranks, so it is assumed to be {}", new.ranks()?)
            }
            (false, true) => {
                format!("the new side does not state the number of ranks, so it is assumed to be {}", base.ranks()?)
            }
        };
        Some((text, new.benchmark))
    };
    let grouped = pairings.iter().filter_map(assumption).into_group_map().into_iter().sorted();
    let unprinted = "OSU prints neither that number nor options such as -l, and --ranks gives the number";
    grouped.map(|(text, benchmarks)| format!("{}: {text}; {unprinted}", format_list(benchmarks, 3))).collect()
}

/// Returns notes on runs that are missing, failed validation, are not real measurements, or are outliers. The baseline
/// is the first of the `sides`.
pub(super) fn run_notes(sides: [(&[ResultSeries], Option<&ResultSet>); 2]) -> Vec<String> {
    let (mut notes, (base, _)) = (Vec::new(), sides[0]);
    for (side, (all, results)) in ["base", "new"].into_iter().zip(sides) {
        let RunProblems { invalid, missing, truncated, outliers } = RunProblems::find(results, all);
        for mut kind in [missing.into_iter().chain(truncated).unique().collect(), invalid, outliers] {
            if kind.len() > MAX_NAMED_RUNS {
                let more = kind.split_off(MAX_NAMED_RUNS).len();
                kind.push(format!("and {more} more such runs"));
            }
            notes.extend(kind.into_iter().map(|note| format!("{side}: {note}")));
        }
    }
    for series in base.iter().filter(|series| series.failed()) {
        notes.push(format!("base: {}: rows that failed validation are omitted", series.name()));
    }
    notes
}
