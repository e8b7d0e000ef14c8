//! The verdict on one series at each of its sizes.

use itertools::Itertools;
use serde::Serialize;

use super::Verdict;
use super::bands::{self, Band};
use super::statistics::{Evidence, Rule};
use crate::matching::Pairing;
use crate::results::Results;
use crate::table::Fact;

/// A series of the new side against one of the base, or either alone.
#[derive(Serialize)]
pub(super) struct Outcome {
    pub(super) name: String,
    benchmark: String,
    buffers: String,
    transport: Option<String>,
    host: Option<String>,
    unit: &'static str,
    pub(super) base_runs: usize,
    pub(super) new_runs: usize,
    pub(super) verdict: Verdict,
    pub(super) bands: Vec<Band>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) size: usize,
    /// The medians of the repeats.
    pub(super) base: Option<f64>,
    pub(super) new: Option<f64>,
    pub(super) verdict: Verdict,
}

/// The sizes of a pairing, each with its evidence if both sides have figures there.
pub(super) type Weighed = Vec<(usize, Option<Evidence>)>;

pub(super) fn weigh(pairing: &Pairing) -> Weighed {
    let sizes = pairing.sides.iter().flatten().flat_map(|series| series.rows.keys().copied()).sorted().dedup();
    let evidence = |size| {
        let [base, new] = pairing.sides.map(|side| Some(side.filter(|side| side.is_result())?.sound(size)));
        Evidence::of(pairing.either().kind, &base?, &new?)
    };
    sizes.map(|size| (size, evidence(size))).collect()
}

impl Outcome {
    pub(super) fn of(pairing: &Pairing, weighed: &Weighed, rule: Rule, new_side: &Results) -> Self {
        let ([base, new], series) = (pairing.sides, pairing.either());
        let transport = series.fact(Fact::Transport);
        let absence =
            new_side.absences(series.subject(), pairing.host).find(|case| Some(case.transport.as_str()) == transport);
        let broke_at = |size| new.is_some_and(|new| new.broke_before(size)) || absence.is_some_and(|case| case.broke);
        let verdicts = rule.judge(series.kind, &weighed.iter().map(|(_, evidence)| *evidence).collect_vec());
        let rows = weighed.iter().zip(verdicts).filter_map(|(&(size, _), judged)| {
            let [before, after] = pairing.sides.map(|side| side.filter(|side| side.is_result())?.median(size));
            let verdict = match (judged, before, after) {
                _ if new.is_some_and(|new| new.failed_at(size)) => Verdict::Failed,
                (Some(verdict), ..) if broke_at(size) => verdict.min(Verdict::Missing),
                (Some(verdict), ..) => verdict,
                // OSU has printed no row for 0 B since 7.1, and we print one only on request.
                (None, Some(_), _) if size > 0 || new.is_none() => Verdict::Missing,
                (None, _, Some(_)) => Verdict::New,
                _ => return None,
            };
            Some(Row { size, base: before, new: after, verdict })
        });
        let rows = rows.collect_vec();
        let lacking_host = pairing.host.filter(|&host| Some(host) != series.fact(Fact::Host));
        Self {
            name: lacking_host.map_or(series.name(), |host| format!("{} on {host}", series.name())),
            benchmark: series.kind.to_string(),
            buffers: series.buffers.into(),
            transport: transport.map(Into::into),
            host: pairing.host.map(Into::into),
            unit: series.kind.unit(),
            base_runs: base.map_or(0, |base| base.tables.len()),
            new_runs: new.map_or(0, |new| new.tables.len()),
            verdict: rows.iter().map(|row| row.verdict).min().unwrap_or(Verdict::New),
            bands: bands::of(series.kind, &rows, rule.threshold, absence.map(|case| case.reason.as_str())),
            rows,
        }
    }
}
