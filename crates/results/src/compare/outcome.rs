//! Gives one series its final verdict at each size, by combining the statistical verdicts with validation failures,
//! aborted runs and outliers.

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

/// The comparison of a new series with a baseline series, either of which may be missing. It is an item of `results` in
/// the JSON output.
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
    /// The reason why a run is missing. It is set only for a missing run that has no rows to list.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) reason: Option<String>,
    pub(super) bands: Vec<Band>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) size: usize,
    /// The median of the baseline's repeats.
    pub(super) base: Option<f64>,
    /// The median of the new side's repeats.
    pub(super) new: Option<f64>,
    pub(super) verdict: Verdict,
    /// Whether a new run is much slower than the other repeats at this size.
    #[serde(skip)]
    pub(super) has_outlier: bool,
}

/// The data about both sides that all pairings of a comparison share.
pub(super) struct Context<'a> {
    pub(super) base: Option<&'a Results>,
    pub(super) new: &'a Results,
    /// The benchmark, buffers and transport of each missing baseline run. `None` stands for a run of an unknown case.
    pub(super) missing_in_base: HashSet<Option<(Benchmark, String, Option<String>)>>,
    pub(super) raw_copies: RawCopies<'a>,
    /// The threshold as a fraction of the baseline value.
    pub(super) threshold: f64,
}

/// The sizes of a pairing, each with its statistics if both sides have values at that size.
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
    /// Builds the comparison of one pairing. `verdicts` holds the statistical verdict for each size in `stats`.
    pub(super) fn of(pairing: &Pairing, weighed: &Weighed, verdicts: Vec<Option<Verdict>>, context: &Context) -> Self {
        let ([base, new], series) = (pairing.sides, pairing.either());
        let transport = series.fact(Fact::Transport);
        let absence = context
            .new
            .absences(series.subject(), pairing.host)
            .find(|case| Some(case.transport.as_str()) == transport);
        // A run that ends early is taken to be intentional if a baseline run ends at the same size.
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
                // A missing 0 B row is ignored: OSU has not printed it since 7.1, and ferrybench prints it only on
                // request.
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

    /// Builds the entry for a run of the new side that produced no result.
    pub(super) fn of_missing(run: MissingRun) -> Self {
        let (benchmark, buffers, transport, unit) = match run.case {
            Some((kind, buffers, transport)) => (kind.to_string(), buffers, transport, kind.unit()),
            None => (UNKNOWN.into(), UNKNOWN.into(), None, UNKNOWN),
        };
        let (host, base_runs, new_runs, bands, rows) = Default::default();
        let (name, verdict, reason) = (run.name, Verdict::Missing, Some(run.reason));
        Self { name, benchmark, buffers, transport, host, unit, base_runs, new_runs, verdict, reason, bands, rows }
    }

    /// Returns the benchmark, the buffer pair and the transport.
    pub(super) fn case(&self) -> (String, String, Option<String>) {
        (self.benchmark.clone(), self.buffers.clone(), self.transport.clone())
    }
}
