//! The analysis behind `ferry compare`, which decides whether new results are slower than a baseline.
//! `docs/comparing.md` describes the method.

mod advice;
mod bands;
mod changes;
mod default_rule;
mod evidence;
mod notes;
mod outcome;
mod output;
mod raw_copy;
mod threshold_rule;

use std::collections::HashSet;

use itertools::Itertools;
use serde::Serialize;

use self::changes::Change;
use self::outcome::{Context, Outcome, weigh};
pub use self::output::Format;
use self::raw_copy::RawCopies;
pub(crate) use self::raw_copy::is_raw_copy_of;
use crate::expect::Check;
use crate::results::Results;
use crate::table::Fact;
use crate::{matching, series};

/// Without `--threshold`, a change of at most this many percent never counts.
pub const THRESHOLD: f64 = 5.0;

/// The result of comparing new results with a baseline. Its field names are keys of the JSON output.
#[derive(Serialize)]
pub struct Comparison {
    threshold_percent: f64,
    threshold_given: bool,
    strict: bool,
    results: Vec<Outcome>,
    changes: Vec<Change>,
    expectations: Vec<Check>,
    notes: Vec<String>,
    /// A command that repeats the inconclusive measurements more often, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    settle_with: Option<String>,
}

/// The verdict on a whole comparison or report. The variants are ordered from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "UPPERCASE")]
pub(crate) enum Overall {
    Fail,
    Inconclusive,
    Pass,
}

/// The verdict on one size or one series. The variants are ordered from worst to best, so `min` gives the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
enum Verdict {
    /// The new side failed validation.
    Failed,
    Regression,
    Missing,
    Inconclusive,
    Improvement,
    Ok,
    New,
}

impl Comparison {
    /// Compares `new` with `base`. A `threshold` in percent selects the threshold rule instead of the default rule, and
    /// `strict` makes inconclusive results fail. Without a baseline, it only checks that every run of `new` completed
    /// and passed validation.
    pub fn of(
        base: Option<&Results>,
        new: &Results,
        threshold: impl Into<Option<f64>>,
        strict: bool,
    ) -> Result<Self, String> {
        let (old, now) = (series::pool(base.map_or(&[], |base| &base.tables))?, series::pool(&new.tables)?);
        [&old, &now].into_iter().filter(|_| base.is_some()).try_for_each(|side| matching::refuse_unknown(side))?;
        let pairings = matching::pairings(&old, &now);
        let weighed = pairings.iter().map(weigh).collect_vec();
        let threshold: Option<f64> = threshold.into();
        let (threshold_given, threshold_percent) = (threshold.is_some(), threshold.unwrap_or(THRESHOLD));
        let missing_in_base = base.into_iter().flat_map(Results::missing_runs).map(|run| run.case).collect();
        let context = Context {
            base,
            new,
            missing_in_base,
            raw_copies: RawCopies::of(base, new)?,
            threshold: threshold_percent / 100.0,
        };
        let curves = pairings.iter().zip(&weighed).map(|(pairing, weighed)| evidence::Curve {
            kind: pairing.either().kind,
            path: (pairing.either().buffers, pairing.either().fact(Fact::Transport)),
            sizes: weighed.iter().map(|(_, evidence)| *evidence).collect(),
        });
        let judge = if threshold_given { threshold_rule::judge } else { default_rule::judge };
        let verdicts = judge(&curves.collect_vec(), context.threshold);

        let outcomes = itertools::izip!(&pairings, &weighed, verdicts);
        let mut results = outcomes
            .map(|(pairing, weighed, verdicts)| Outcome::of(pairing, weighed, verdicts, &context))
            .collect_vec();
        let inconclusive =
            pairings.iter().zip(&results).filter(|(_, outcome)| outcome.verdict == Verdict::Inconclusive);
        let settle_with = advice::command(&inconclusive.map(|(pairing, _)| pairing).collect_vec());
        results.retain(|outcome| !outcome.bands.is_empty() && (base.is_some() || outcome.verdict == Verdict::Failed));
        if base.is_some()
            && weighed.iter().flatten().all(|(_, evidence)| evidence.is_none())
            && results.iter().all(|outcome| outcome.verdict != Verdict::Failed)
        {
            return Err(matching::mismatch(&old, &now));
        }
        let shown: HashSet<_> =
            results.iter().filter(|outcome| outcome.verdict == Verdict::Missing).map(Outcome::case).collect();
        results.extend(new.missing_runs().map(Outcome::of_missing).filter(|outcome| !shown.contains(&outcome.case())));
        results.sort_by_key(|outcome| outcome.verdict);

        let notes =
            [notes::on_method(&pairings, &weighed, threshold_given), notes::on_runs(&old, &now, base, new)].concat();
        let (changes, expectations) = (changes::between(&pairings), Vec::new());
        Ok(Self { threshold_percent, threshold_given, strict, results, changes, expectations, notes, settle_with })
    }

    /// Attaches the results of `--expect` checks, which must all be met for the comparison to pass.
    pub fn expecting(self, expectations: Vec<Check>) -> Self {
        Self { expectations, ..self }
    }

    /// Returns whether no result has a failing verdict and every `--expect` check is met.
    pub fn passed(&self) -> bool {
        self.results.iter().all(|outcome| !self.fails(outcome.verdict))
            && self.expectations.iter().all(|check| check.met)
    }

    pub(crate) fn overall(&self) -> Overall {
        match self.results.iter().any(|outcome| outcome.verdict == Verdict::Inconclusive) {
            _ if !self.passed() => Overall::Fail,
            true => Overall::Inconclusive,
            false => Overall::Pass,
        }
    }

    fn fails(&self, verdict: Verdict) -> bool {
        verdict < Verdict::Inconclusive || (self.strict && verdict == Verdict::Inconclusive)
    }
}
