//! How far the verdicts of a comparison can be trusted.

use itertools::Itertools;

use super::outcome::Weighed;
use crate::matching::Pairing;
use crate::results::Results;
use crate::series::Series;
use crate::table::UNKNOWN;
use crate::text::{count, list};

const LONE_RUNS: &str = "one run a side, so it can judge by threshold alone, and noise may pass for a change; \
                         --repeat 5 gives more runs";
const UNKNOWN_BUFFERS: &str = "the buffers are taken to be the same; --buffers names them";
const NO_EMPTY_MESSAGE: &str = "only the base has a row for 0 B, which is not counted as missing";

/// What the comparison had to assume, each with the results that it applies to.
pub(super) fn on_method(pairings: &[Pairing], weighed: &[Weighed]) -> Vec<String> {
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
    [LONE_RUNS, UNKNOWN_BUFFERS, NO_EMPTY_MESSAGE].into_iter().enumerate().filter_map(note).collect()
}

/// The runs that failed, broke or are no result.
pub(super) fn on_runs(base: &[Series], new: &[Series], new_side: &Results) -> Vec<String> {
    let problems = [("base", base), ("new", new)].into_iter().flat_map(|(side, series)| {
        series.iter().flat_map(Series::problems).map(move |problem| format!("{side}: {problem}"))
    });
    let spoilt = base.iter().filter(|series| series.failed());
    let spoilt = spoilt.map(|series| format!("base: {}: rows that failed verification are left out", series.name()));
    let broken = new_side.skipped.iter().filter(|case| case.broke);
    let broken =
        broken.map(|case| format!("new: {} {} {} broke: {}", case.kind, case.buffers, case.transport, case.reason));
    problems.chain(spoilt).chain(broken).collect()
}
