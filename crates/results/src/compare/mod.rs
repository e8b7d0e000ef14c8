//! Did it get worse? `docs/comparing.md` gives the method.

mod bands;
mod changes;
mod notes;
mod outcome;
mod output;
mod statistics;

use itertools::Itertools;
use serde::Serialize;

use self::changes::Change;
use self::outcome::{Outcome, weigh};
pub use self::output::Format;
use self::statistics::Rule;
use crate::expect::Check;
use crate::results::Results;
use crate::{matching, series};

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

impl Comparison {
    /// Judges `new` against `base`. With no base, only its verification is judged.
    pub fn of(base: Option<&Results>, new: &Results, threshold_percent: f64, strict: bool) -> Result<Self, String> {
        let (old, now) = (series::pool(base.map_or(&[], |base| &base.tables))?, series::pool(&new.tables)?);
        [&old, &now].into_iter().filter(|_| base.is_some()).try_for_each(|side| matching::refuse_unknown(side))?;
        let pairings = matching::pairings(&old, &now);
        let weighed = pairings.iter().map(weigh).collect_vec();
        let evidence = || weighed.iter().flatten().filter_map(|(_, evidence)| evidence.as_ref());
        let rule = Rule {
            threshold: threshold_percent / 100.0,
            tests: evidence().filter(|evidence| evidence.has_repeats()).count(),
        };

        let mut results = pairings
            .iter()
            .zip(&weighed)
            .map(|(pairing, weighed)| Outcome::of(pairing, weighed, rule, new))
            .collect_vec();
        results.retain(|outcome| !outcome.bands.is_empty() && (base.is_some() || outcome.verdict == Verdict::Failed));
        results.sort_by_key(|outcome| outcome.verdict);
        if base.is_some()
            && evidence().next().is_none()
            && results.iter().all(|outcome| outcome.verdict != Verdict::Failed)
        {
            return Err(matching::mismatch(&old, &now));
        }

        let notes = [notes::on_method(&pairings, &weighed), notes::on_runs(&old, &now, new)].concat();
        Ok(Self {
            threshold_percent,
            strict,
            results,
            changes: changes::between(&pairings),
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
