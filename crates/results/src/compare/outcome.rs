//! The verdict on one series at each of its sizes.

use std::collections::HashSet;

use itertools::Itertools;
use serde::Serialize;

use super::Verdict;
use super::bands::{self, Band};
use super::evidence::Evidence;
use super::raw_copy::RawCopies;
use crate::benchmark::Benchmark;
use crate::matching::Pairing;
use crate::results::{MissingRun, Results};
use crate::table::{Fact, UNKNOWN};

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
    /// Why a run is missing, where that has no sizes to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<String>,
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
    /// Whether a new run is far slower here than the other repeats.
    #[serde(skip)]
    pub(super) has_outlier: bool,
}

/// What is known of the two sides beyond the series of one pairing.
pub(super) struct Context<'a> {
    pub(super) base: Option<&'a Results>,
    pub(super) new: &'a Results,
    /// The cases of the base's missing runs. None stands for a file that does not show its case.
    pub(super) missing_in_base: HashSet<Option<(Benchmark, String, Option<String>)>>,
    pub(super) raw_copies: RawCopies<'a>,
    /// As a share of the base's figure.
    pub(super) threshold: f64,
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
    /// `verdicts` are those of the statistics, for each size of `weighed`.
    pub(super) fn of(pairing: &Pairing, weighed: &Weighed, verdicts: Vec<Option<Verdict>>, context: &Context) -> Self {
        let ([base, new], series) = (pairing.sides, pairing.either());
        let transport = series.fact(Fact::Transport);
        let absence = context
            .new
            .absences(series.subject(), pairing.host)
            .find(|case| Some(case.transport.as_str()) == transport);
        // A sweep that is as short in the base too was meant to be.
        let base_ends: HashSet<_> = base.iter().flat_map(|base| base.short_runs()).map(|(_, last)| last).collect();
        let new_ends = new.iter().flat_map(|new| new.short_runs()).map(|(_, last)| last);
        let early_end = new_ends.filter(|last| !base_ends.contains(last)).min();
        let broke_at = |size| {
            new.is_some_and(|new| new.broke_before(size))
                || absence.is_some_and(|case| case.broke)
                || early_end.is_some_and(|last| last < size)
        };
        let is_base_unfinished = context.base.is_some_and(|base| !base.unfinished.is_empty());
        let may_be_of_this_case = |case: &Option<(Benchmark, String, Option<String>)>| {
            case.as_ref().is_none_or(|(kind, buffers, theirs)| {
                *kind == series.kind
                    && [series.buffers, UNKNOWN].contains(&buffers.as_str())
                    && theirs.as_deref() == transport
            })
        };
        let has_base_case_broken = context.missing_in_base.iter().any(may_be_of_this_case);
        let outliers = new.iter().flat_map(|new| new.outliers()).map(|outlier| outlier.sizes()).unique().collect_vec();
        let rows = weighed.iter().zip(verdicts).filter_map(|(&(size, _), judged)| {
            let [before, after] = pairing.sides.map(|side| side.filter(|side| side.is_result())?.median(size));
            let has_outlier = outliers.iter().any(|sizes| sizes.contains(&size));
            let has_base_broken = base.map_or(has_base_case_broken, |base| base.broke_before(size));
            let verdict = match (judged, before, after) {
                _ if new.is_some_and(|new| new.failed_at(size)) => Verdict::Failed,
                (Some(verdict), ..) if broke_at(size) => verdict.min(Verdict::Missing),
                (Some(verdict), ..) if has_outlier => verdict.min(Verdict::Inconclusive),
                (Some(verdict), ..) => verdict,
                // OSU has printed no row for 0 B since 7.1, and we print one only on request.
                (None, Some(_), _) if size > 0 || new.is_none() => Verdict::Missing,
                (None, None, Some(_)) if is_base_unfinished && (base.is_none() || has_base_broken) => Verdict::Missing,
                (None, None, Some(_)) if has_base_broken => Verdict::Inconclusive,
                (None, _, Some(_)) => Verdict::New,
                _ => return None,
            };
            Some(Row { size, base: before, new: after, verdict, has_outlier })
        });
        let rows = rows.collect_vec();
        let raw_copy = |rows: &[Row], slowdown| {
            context.raw_copies.change([base?, new?], rows.iter().map(|row| row.size), slowdown)
        };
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
            reason: None,
            bands: bands::of(series.kind, &rows, context.threshold, absence.map(|case| case.reason.as_str()), raw_copy),
            rows,
        }
    }

    /// That of a run of the new side that gave no result.
    pub(super) fn of_missing(run: MissingRun) -> Self {
        let (benchmark, buffers, transport, unit) = match run.case {
            Some((kind, buffers, transport)) => (kind.to_string(), buffers, transport, kind.unit()),
            None => (UNKNOWN.into(), UNKNOWN.into(), None, UNKNOWN),
        };
        let (host, base_runs, new_runs, bands, rows) = Default::default();
        let (name, verdict, reason) = (run.name, Verdict::Missing, Some(run.reason));
        Self { name, benchmark, buffers, transport, host, unit, base_runs, new_runs, verdict, reason, bands, rows }
    }

    /// The benchmark, the buffers and the transport.
    pub(super) fn case(&self) -> (String, String, Option<String>) {
        (self.benchmark.clone(), self.buffers.clone(), self.transport.clone())
    }
}
