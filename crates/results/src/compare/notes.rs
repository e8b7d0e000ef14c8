//! Builds the notes of a comparison, which tell the user how far its verdicts can be trusted.

use itertools::Itertools;

use super::outcome::Weighed;
use crate::matching::Pairing;
use crate::results::Results;
use crate::series::Series;
use crate::table::UNKNOWN;
use crate::text::{count, list};

const LONE_RUNS: &str = "with one run a side the noise is unknown, so only a large slowdown counts as a regression";
const BY_THRESHOLD: &str = "with one run a side, --threshold alone decides, and noise may pass for a change";
const UNKNOWN_BUFFERS: &str = "the buffers are taken to be the same; --buffers names them";
const NO_EMPTY_MESSAGE: &str = "only the base has a row for 0 B, which is not counted as missing";
/// The maximum number of runs of one side that are named for the same kind of problem.
const MAX_NAMED: usize = 50;

/// Returns a note for each assumption that the comparison made, with the results that it applies to.
pub(super) fn on_method(pairings: &[Pairing], weighed: &[Weighed], has_threshold: bool) -> Vec<String> {
    let evidence = |weighed: &Weighed| weighed.iter().filter_map(|(_, evidence)| *evidence).collect_vec();
    let compared = pairings.iter().zip(weighed.iter().map(evidence)).filter(|(_, evidence)| !evidence.is_empty());
    let applying = compared.map(|(pairing, evidence)| {
        let has_zero = pairing.sides.map(|side| side.is_some_and(|side| side.rows.contains_key(&0)));
        let lone = evidence.iter().any(|evidence| !evidence.has_repeats());
        (pairing.either().name(), [lone, pairing.either().buffers == UNKNOWN, has_zero == [true, false]])
    });
    let applying = applying.collect_vec();
    let note = |(index, text): (usize, &str)| {
        let names = applying.iter().filter(|(_, applies)| applies[index]).map(|(name, _)| name).collect_vec();
        match names.len() {
            0 => None,
            all @ 2.. if all == applying.len() => Some(format!("all {}: {text}", count(all, "result"))),
            _ => Some(format!("{}: {text}", list(names, 3))),
        }
    };
    [if has_threshold { BY_THRESHOLD } else { LONE_RUNS }, UNKNOWN_BUFFERS, NO_EMPTY_MESSAGE]
        .into_iter()
        .enumerate()
        .filter_map(note)
        .collect()
}

/// Returns notes on runs that are missing, failed validation, are not real measurements, or are outliers.
pub(super) fn on_runs(base: &[Series], new: &[Series], base_side: Option<&Results>, new_side: &Results) -> Vec<String> {
    let mut notes = Vec::new();
    for (side, all, results) in [("base", base, base_side), ("new", new, Some(new_side))] {
        let missing = results.into_iter().flat_map(Results::missing_runs).map(|run| run.to_string());
        let failed = all.iter().filter(|series| series.failed() || !series.is_result()).flat_map(Series::problems);
        let outliers = all.iter().flat_map(|series| {
            series.outliers().into_iter().map(|outlier| format!("{}: {}", series.name(), outlier.description()))
        });
        let missing = missing.chain(all.iter().flat_map(Series::describe_short_runs));
        for mut kind in [missing.unique().collect_vec(), failed.collect(), outliers.collect()] {
            if kind.len() > MAX_NAMED {
                let more = kind.split_off(MAX_NAMED).len();
                kind.push(format!("and {more} more such runs"));
            }
            notes.extend(kind.into_iter().map(|note| format!("{side}: {note}")));
        }
    }
    let spoilt = base.iter().filter(|series| series.failed());
    notes.extend(spoilt.map(|series| format!("base: {}: rows that failed verification are left out", series.name())));
    notes
}
