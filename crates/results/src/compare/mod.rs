//! Did it get worse? `docs/comparing.md` gives the method.

mod bands;
mod changes;
pub(crate) mod matching;
mod output;
mod statistics;

use itertools::Itertools;
use serde::Serialize;

use self::bands::Band;
use self::changes::Change;
pub use self::output::Format;
use self::statistics::{Evidence, Rule};
use crate::expect::Check;
use crate::series::{self, Series};
use crate::table::{Fact, Results, UNKNOWN};
use crate::text::{count, list};

/// The usual `--threshold`, in percent.
pub const THRESHOLD: f64 = 5.0;

/// What was found. Its fields are those of the JSON output.
#[derive(Serialize)]
pub struct Comparison {
    threshold_percent: f64,
    strict: bool,
    results: Vec<Outcome>,
    changes: Vec<Change>,
    expectations: Vec<Check>,
    notes: Vec<String>,
}

/// A series of the new side against one of the base, or either alone.
#[derive(Serialize)]
struct Outcome {
    name: String,
    benchmark: String,
    buffers: String,
    transport: Option<String>,
    host: Option<String>,
    unit: &'static str,
    base_runs: usize,
    new_runs: usize,
    verdict: Verdict,
    bands: Vec<Band>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    size: usize,
    /// The medians of the repeats.
    base: Option<f64>,
    new: Option<f64>,
    verdict: Verdict,
}

/// From the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Verdict {
    Failed,
    Regression,
    Missing,
    Inconclusive,
    Improvement,
    Ok,
    New,
}

/// The base's series and the new side's. One may be absent.
type Sides<'a> = [Option<&'a Series<'a>>; 2];

/// The sizes of two series, each with its evidence if both have figures there.
type Weighed = Vec<(usize, Option<Evidence>)>;

impl Comparison {
    /// Judges `new` against `base`. With no base, only its verification is judged.
    pub fn of(base: Option<&Results>, new: &Results, threshold_percent: f64, strict: bool) -> Result<Self, String> {
        let (old, now) = (series::pool(base.map_or(&[], |base| &base.tables))?, series::pool(&new.tables)?);
        [&old, &now].into_iter().filter(|_| base.is_some()).try_for_each(|side| matching::refuse_unknown(side))?;
        let pairs = matching::pairs(&old, &now);
        let weighed = pairs.iter().map(weigh).collect_vec();
        let evidence = || weighed.iter().flatten().filter_map(|(_, evidence)| evidence.as_ref());
        let rule = Rule {
            threshold: threshold_percent / 100.0,
            tests: evidence().filter(|evidence| evidence.has_repeats()).count(),
        };

        let mut results =
            pairs.iter().zip(&weighed).map(|(sides, weighed)| Outcome::of(sides, weighed, rule, new)).collect_vec();
        results.retain(|outcome| !outcome.rows.is_empty() && (base.is_some() || outcome.verdict == Verdict::Failed));
        results.sort_by_key(|outcome| outcome.verdict);
        if base.is_some()
            && evidence().next().is_none()
            && results.iter().all(|outcome| outcome.verdict != Verdict::Failed)
        {
            return Err(matching::mismatch(&old, &now));
        }

        let mut notes = method_notes(&pairs, &weighed);
        for (side, series) in [("base", &old), ("new", &now)] {
            notes.extend(series.iter().flat_map(Series::problems).map(|problem| format!("{side}: {problem}")));
        }
        let spoilt = old.iter().filter(|series| series.rows.keys().any(|&size| series.failed_at(size)));
        notes.extend(
            spoilt.map(|series| format!("base: {}: rows that failed verification are left out", series.name())),
        );
        let broken = new.skipped.iter().filter(|skip| skip.broke);
        notes.extend(
            broken.map(|skip| {
                format!("new: {} {} {} broke: {}", skip.benchmark, skip.buffers, skip.transport, skip.reason)
            }),
        );
        Ok(Self {
            threshold_percent,
            strict,
            results,
            changes: changes::between(&pairs),
            expectations: Vec::new(),
            notes,
        })
    }

    /// Adds absolute limits to what has to hold.
    pub fn expecting(self, expectations: Vec<Check>) -> Self {
        Self { expectations, ..self }
    }

    /// Whether nothing was found that fails the gate.
    pub fn passed(&self) -> bool {
        self.results.iter().all(|outcome| !self.fails(outcome.verdict))
            && self.expectations.iter().all(|check| check.met)
    }

    fn fails(&self, verdict: Verdict) -> bool {
        verdict < Verdict::Inconclusive || (self.strict && verdict == Verdict::Inconclusive)
    }
}

impl Outcome {
    fn of(sides: &Sides, weighed: &Weighed, rule: Rule, new_side: &Results) -> Self {
        let ([base, new], series) = (*sides, matching::either(sides));
        let verdicts = rule.judge(series.kind, &weighed.iter().map(|(_, evidence)| *evidence).collect_vec());
        let rows = weighed.iter().zip(verdicts).filter_map(|(&(size, _), judged)| {
            let [before, after] = sides.map(|side| side.filter(|side| side.is_result())?.median(size));
            let verdict = match (judged, before, after) {
                _ if new.is_some_and(|new| new.failed_at(size)) => Verdict::Failed,
                (Some(verdict), ..) => verdict,
                // OSU has printed no row for 0 B since 7.1, and we print one only on request.
                (None, Some(_), _) if size > 0 || new.is_none() => Verdict::Missing,
                (None, _, Some(_)) => Verdict::New,
                _ => return None,
            };
            Some(Row { size, base: before, new: after, verdict })
        });
        let rows = rows.collect_vec();
        let skip = new_side.skipped.iter().find(|skip| {
            (skip.benchmark.into(), skip.buffers.as_str()) == series.subject()
                && series.fact(Fact::Transport) == Some(&skip.transport)
        });
        Self {
            name: series.name(),
            benchmark: series.kind.to_string(),
            buffers: series.buffers.into(),
            transport: series.fact(Fact::Transport).map(Into::into),
            host: series.fact(Fact::Host).map(Into::into),
            unit: series.kind.unit(),
            base_runs: base.map_or(0, |base| base.tables.len()),
            new_runs: new.map_or(0, |new| new.tables.len()),
            verdict: rows.iter().map(|row| row.verdict).min().unwrap_or(Verdict::New),
            bands: bands::of(series.kind, &rows, skip.map(|skip| skip.reason.as_str())),
            rows,
        }
    }
}

fn weigh(sides: &Sides) -> Weighed {
    let sizes = sides.iter().flatten().flat_map(|series| series.rows.keys().copied()).sorted().dedup();
    let evidence = |size| {
        let [base, new] = sides.map(|side| Some(side.filter(|side| side.is_result())?.sound(size)));
        Evidence::of(matching::either(sides).kind, &base?, &new?)
    };
    sizes.map(|size| (size, evidence(size))).collect()
}

/// How far the verdicts can be trusted.
fn method_notes(pairs: &[Sides], weighed: &[Weighed]) -> Vec<String> {
    let compared =
        pairs.iter().zip(weighed).filter(|(_, weighed)| weighed.iter().any(|(_, evidence)| evidence.is_some()));
    let names = |wanted: &dyn Fn(&Sides, &Weighed) -> bool| {
        let found = compared.clone().filter(|(sides, weighed)| wanted(sides, weighed));
        let found = found.map(|(sides, _)| matching::either(sides).name()).collect_vec();
        match found.len() {
            0 => None,
            all if all > 1 && all == compared.clone().count() => Some(format!("all {}", count(all, "result"))),
            _ => Some(list(found, 3)),
        }
    };
    let has_zero = |side: Option<&Series>| side.is_some_and(|side| side.rows.contains_key(&0));
    let notes = [
        (
            names(&|_, weighed| {
                weighed.iter().filter_map(|(_, evidence)| *evidence).any(|evidence| !evidence.has_repeats())
            }),
            "one run a side, so it can judge by threshold alone, and noise may pass for a change; repeat each run five times",
        ),
        (
            names(&|sides, _| matching::either(sides).buffers == UNKNOWN),
            "the buffers are taken to be the same; --buffers names them",
        ),
        (
            names(&|sides, _| has_zero(sides[0]) && !has_zero(sides[1])),
            "only the base has a row for 0 B, which is not counted as missing",
        ),
    ];
    notes.into_iter().filter_map(|(names, note)| Some(format!("{}: {note}", names?))).collect()
}
