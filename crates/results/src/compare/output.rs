//! Writes a comparison as a terminal table, Markdown, JSON or JUnit XML.

use std::io::{self, Write};

use askama::Template;
use itertools::Itertools;
use serde::Serialize;

use super::outcome::Outcome;
use super::{Comparison, Overall, Verdict};
use crate::expect;
use crate::sheet::{Sheet, markdown};
use crate::text::{clean_whole, count, list};

const FORMAT: &str = "ferrybench-comparison";
const FORMAT_VERSION: u32 = 1;

/// The output formats of `ferry compare --format`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum Format {
    Table,
    Markdown,
    Json,
    Junit,
}

#[derive(Serialize)]
struct Json<'a> {
    format: &'static str,
    format_version: u32,
    passed: bool,
    verdict: Overall,
    #[serde(flatten)]
    comparison: &'a Comparison,
}

#[derive(Template)]
#[template(path = "junit.xml")]
struct Junit {
    cases: Vec<Case>,
    log: String,
}

struct Case {
    class: &'static str,
    name: String,
    /// The XML element inside the test case: `failure`, `error` or `skipped`. It is `None` if the case passed.
    element: Option<&'static str>,
    message: String,
}

impl Junit {
    fn count(&self, element: &str) -> usize {
        self.cases.iter().filter(|case| case.element == Some(element)).count()
    }
}

impl Format {
    /// Writes an error document in place of a comparison that could not be made, so that no consumer mistakes it for a
    /// pass.
    pub fn write_error(self, cause: &str, out: &mut dyn Write) -> io::Result<()> {
        let cause = format!("nothing was compared: {}", clean_whole(cause));
        match self {
            Self::Table => writeln!(out, "ERROR: {cause}"),
            Self::Markdown => writeln!(out, "**ERROR: {}**", markdown(&cause)),
            Self::Json => {
                let json = serde_json::json!({
                    "format": FORMAT, "format_version": FORMAT_VERSION, "passed": false, "verdict": "error",
                    "notes": [cause], "results": [], "changes": [], "expectations": [],
                });
                writeln!(out, "{json:#}")
            }
            Self::Junit => {
                let (log, name) = (format!("ERROR: {cause}\n"), "comparison".into());
                let case = Case { class: "ferrybench.compare", name, element: Some("error"), message: cause };
                writeln!(out, "{}", Junit { cases: vec![case], log })
            }
        }
    }
}

impl Comparison {
    /// Writes the verdicts, the changed facts and the notes in the given format.
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        match format {
            Format::Table => out.write_all(self.table().as_bytes()),
            Format::Markdown => {
                writeln!(out, "**{}**", self.tally())?;
                self.advice().iter().try_for_each(|(words, command)| writeln!(out, "\n{words} `{command}`"))?;
                self.sheets().iter().try_for_each(|sheet| write!(out, "\n{}", sheet.markdown()))?;
                self.notes.iter().try_for_each(|note| writeln!(out, "\nNote: {}", markdown(note)))
            }
            Format::Json => {
                let json = Json {
                    format: FORMAT,
                    format_version: FORMAT_VERSION,
                    verdict: self.overall(),
                    passed: self.passed(),
                    comparison: self,
                };
                serde_json::to_writer_pretty(&mut *out, &json)?;
                writeln!(out)
            }
            Format::Junit => writeln!(out, "{}", self.junit()),
        }
    }

    pub(crate) fn sheets(&self) -> Vec<Sheet> {
        let findings = self.results.iter().flat_map(|outcome| {
            let bands =
                outcome.bands.iter().filter(|band| band.verdict != Verdict::Ok || outcome.verdict == Verdict::Ok);
            let (doubtful, others): (Vec<_>, Vec<_>) = bands.partition(|band| band.verdict == Verdict::Inconclusive);
            let rows = others.into_iter().map(|band| (band.verdict, band.text.clone(), band.extreme.clone()));
            // Noise produces many inconclusive size ranges, so only the slowest one of each result gets a row.
            let slowest =
                doubtful.iter().max_by(|a, b| a.slowdown.unwrap_or(0.0).total_cmp(&b.slowdown.unwrap_or(0.0)));
            let more = (doubtful.len() > 1).then(|| format!(" (and {})", count(doubtful.len() - 1, "more band")));
            let rows = rows.chain(
                slowest.map(|band| (band.verdict, band.text.clone() + &more.unwrap_or_default(), band.extreme.clone())),
            );
            let rows = rows.chain(outcome.reason.clone().map(|reason| (outcome.verdict, reason, String::new())));
            rows.map(|(verdict, finding, extreme)| {
                let word = if self.fails(verdict) { verdict.to_string().to_uppercase() } else { verdict.to_string() };
                let runs = format!("{} v {}", outcome.base_runs, outcome.new_runs);
                [outcome.name.clone(), if outcome.reason.is_some() { "-".into() } else { runs }, word, finding, extreme]
            })
        });
        let compared = self.results.iter().filter(|outcome| outcome.base_runs.min(outcome.new_runs) > 0).count();
        let changes = self.changes.iter().map(|change| {
            let results = if change.results.len() == compared { "all".into() } else { list(&change.results, 2) };
            let [base, new] = change.shown();
            [change.label.clone(), base, new, results]
        });
        let threshold = self.threshold_given.then(|| format!(", with a threshold of {}%", self.threshold_percent));
        let title = format!("New against base{}", threshold.unwrap_or_default());
        let sheets = [
            Sheet::of(&title, ["result", "runs", "verdict", "finding", "largest change"], findings),
            Sheet::of("What changed", ["what", "base", "new", "in"], changes),
            expect::sheet(&self.expectations),
        ];
        sheets.into_iter().flatten().collect()
    }

    pub(crate) fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Returns the last line of the terminal output: the verdict counts, and any advice to measure again.
    pub(crate) fn conclusion(&self) -> String {
        let advice = self.advice().map(|(words, command)| format!(". {words} {command}"));
        self.tally() + &advice.unwrap_or_default()
    }

    /// Returns a sentence and a command for measuring again, if some result is inconclusive and none is worse than
    /// that.
    fn advice(&self) -> Option<(&'static str, &str)> {
        let is_settled = self.results.iter().any(|outcome| outcome.verdict < Verdict::Inconclusive);
        let command = self.settle_with.as_deref().filter(|_| !is_settled)?;
        Some(("To settle it, measure both sides again with more repeats and their other options, as in:", command))
    }

    /// Returns the overall verdict with the counts, such as `FAIL: of 9 results, 2 regressed, 7 ok`.
    fn tally(&self) -> String {
        let tally =
            self.results.iter().map(|outcome| outcome.verdict).dedup_with_count().map(
                |(number, verdict)| match verdict {
                    Verdict::Failed => format!("{number} failed verification"),
                    Verdict::Regression => format!("{number} regressed"),
                    Verdict::Improvement => format!("{number} improved"),
                    _ => format!("{number} {verdict}"),
                },
            );
        let met = self.expectations.iter().filter(|check| check.met).count();
        let parts = [
            (!self.results.is_empty())
                .then(|| format!("of {}, {}", count(self.results.len(), "result"), { tally }.join(", "))),
            (!self.expectations.is_empty())
                .then(|| format!("{met} of {} met", count(self.expectations.len(), "expectation"))),
        ];
        format!("{}: {}", self.overall(), parts.into_iter().flatten().join("; "))
    }

    fn table(&self) -> String {
        let sheets = self.sheets().into_iter().map(|sheet| format!("{sheet}\n"));
        sheets
            .chain(self.notes.iter().map(|note| format!("Note: {note}\n")))
            .chain([self.conclusion() + "\n"])
            .collect()
    }

    fn junit(&self) -> Junit {
        let compared = |outcome: &Outcome| {
            let bands = outcome.bands.iter().filter(|band| band.verdict <= outcome.verdict.max(Verdict::Inconclusive));
            let element = match outcome.verdict {
                verdict if self.fails(verdict) => Some("failure"),
                Verdict::Inconclusive | Verdict::New => Some("skipped"),
                _ => None,
            };
            let message = bands.map(|band| format!("{}, {}", band.verdict, band.text));
            let message =
                message.chain(outcome.reason.iter().map(|why| format!("{}, {why}", outcome.verdict))).join("; ");
            Case { class: "ferrybench.compare", name: outcome.name.clone(), element, message }
        };
        let expected = self.expectations.iter().map(|check| Case {
            class: "ferrybench.expect",
            name: format!("{} [{}]", check.expected, check.result),
            element: (!check.met).then_some("failure"),
            message: check.found.clone(),
        });
        Junit { cases: self.results.iter().map(compared).chain(expected).collect(), log: self.table() }
    }
}
