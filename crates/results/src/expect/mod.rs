//! Checks results against the absolute pass criteria of an `--expect` file. This needs no baseline.

mod matrix;
mod sentence;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use self::sentence::Limit;
use crate::matching;
use crate::read::decode;
use crate::results::{Absence, Results};
use crate::series::{self, Series};
use crate::sheet::Sheet;
use crate::table::{Fact, UNKNOWN};
use crate::text::{self, clean, shorten};

const MAX_BYTES: usize = 64 << 10;

/// The pass criteria of an `--expect` file, each with the text of its line.
pub struct Expectations(Vec<(String, Limit)>);

/// The result of checking one criterion against one series. It is stored in the record and in a comparison's JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub(crate) expected: String,
    pub(crate) result: String,
    pub(crate) found: String,
    /// Whether the series meets the criterion.
    pub met: bool,
}

impl Check {
    /// Returns a copy whose text is sanitized for display.
    pub(crate) fn cleaned(&self) -> Self {
        Self { expected: clean(&self.expected), result: clean(&self.result), found: clean(&self.found), met: self.met }
    }
}

impl Expectations {
    /// Reads an `--expect` file, which has one criterion on each line that is neither empty nor a comment.
    pub fn read(path: &Path) -> Result<Self, String> {
        let mut text = String::new();
        let read = File::open(path).and_then(|file| decode(file).take(MAX_BYTES as u64 + 1).read_to_string(&mut text));
        let parsed = read.map_err(|error| error.to_string()).and_then(|_| Self::parse(&text));
        parsed.map_err(|why| format!("{}: {why}", clean(&path.to_string_lossy())))
    }

    /// Parses the text of an `--expect` file. A text without any criterion is an error.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("it is longer than the limit of {} KiB for expectations", MAX_BYTES >> 10));
        }
        let mut limits = Vec::new();
        for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\n', '\r'])) {
            let line = clean(&line.split('#').next().unwrap_or_default().split_whitespace().join(" "));
            if !line.is_empty() {
                let limit =
                    Limit::parse(&line).map_err(|why| format!("line {number}, '{}': {why}", shorten(&line, 80)))?;
                limits.push((line, limit));
            }
        }
        if limits.is_empty() { Err(format!("it holds no limit; {}", sentence::EXAMPLE)) } else { Ok(Self(limits)) }
    }

    /// Checks each criterion on every host. A host that has no matching result fails the criterion.
    pub fn check(&self, results: &Results) -> Result<Vec<Check>, String> {
        let all = series::pool(&results.tables)?;
        matching::refuse_unknown(&all)?;
        let named_hosts = series::hosts(&all);
        let mut checks = Vec::new();
        for (line, limit) in &self.0 {
            let alike = all.iter().filter(|series| series.subject() == (limit.kind, &limit.buffers)).collect_vec();
            let unnamed = named_hosts.is_empty() || alike.iter().any(|series| series.fact(Fact::Host).is_none());
            for host in named_hosts.iter().copied().map(Some).chain(unnamed.then_some(None)) {
                let check = |result, (met, found)| Check { expected: line.clone(), result, found, met };
                match answers(results, &alike, limit, host) {
                    Ok(answers) => {
                        checks.extend(answers.iter().map(|series| check(series.name(), hold(series, limit))))
                    }
                    Err(why) => {
                        checks.push(check(host.map_or("none".into(), |host| format!("none on {host}")), (false, why)))
                    }
                }
            }
        }
        Ok(checks)
    }
}

/// Selects the series of one host that a criterion applies to. It prefers those whose requested transport is the
/// criterion's (default: `auto`), then those that used that transport at the criterion's sizes, and otherwise takes
/// all. The error says why there is no series to check.
fn answers<'a>(
    results: &Results,
    alike: &[&'a Series],
    limit: &Limit,
    host: Option<&str>,
) -> Result<Vec<&'a Series<'a>>, String> {
    let wanted = limit.path.as_deref().unwrap_or("auto");
    let mut answers = alike.iter().copied().filter(|series| series.fact(Fact::Host) == host).collect_vec();
    // A suite also runs `auto` on pageable memory, but only for comparison with MPI, so those series are ignored.
    let has = |fact, value| move |series: &&Series| series.fact(fact) == Some(value);
    let has_mpi = results.tables.iter().any(|table| table.fact(Fact::Mpi).is_some())
        || results.skipped.iter().any(|case| case.transport == "mpi");
    if has_mpi && answers.iter().any(has(Fact::HostMemory, "pinned")) {
        answers.retain(|series| !(has(Fact::Transport, "auto")(series) && has(Fact::HostMemory, "pageable")(series)));
    }
    let is_named = |series: &&Series| series.fact(Fact::Transport) == Some(wanted);
    let took_path = |series: &&Series| sizes(series, limit).all(|size| path(series, size) == wanted);
    let mut absences = results.absences((limit.kind, &limit.buffers), host);
    let stands_in = |case: &&Absence| {
        answers.is_empty() || (case.transport == wanted && (case.broke || !answers.iter().any(is_named)))
    };
    if let Some(case) = absences.find(stands_in) {
        return Err(format!("it did not run: {}", case.reason));
    }
    if answers.is_empty() {
        let unknown = results.tables.iter().any(|table| table.kind == limit.kind && table.buffers.is_none());
        return Err(format!("no such result{}", if unknown { "; --buffers settles unknown buffers" } else { "" }));
    } else if answers.iter().any(is_named) {
        answers.retain(is_named);
    } else if answers.iter().any(took_path) {
        answers.retain(took_path);
    }
    Ok(answers)
}

/// Returns a table of the checks, or `None` if there are none.
pub fn sheet(checks: &[Check]) -> Option<Sheet> {
    let row = |check: &Check| {
        [
            if check.met { "met" } else { "MISSED" }.into(),
            check.expected.clone(),
            check.result.clone(),
            check.found.clone(),
        ]
    };
    Sheet::of("Expectations", ["verdict", "expected", "result", "found"], checks.iter().map(row))
}

/// Returns a message with the number of failed checks, or `None` if all passed.
pub fn misses(checks: &[Check]) -> Option<String> {
    let missed = checks.iter().filter(|check| !check.met).count();
    (missed > 0).then(|| format!("missed {missed} of {} expectations", checks.len()))
}

/// Returns the sizes to check: both ends of the criterion's range, and the measured sizes between them.
fn sizes(series: &Series, limit: &Limit) -> impl Iterator<Item = usize> {
    let between = series.rows.range(limit.sizes.clone()).map(|(&size, _)| size);
    [*limit.sizes.start()].into_iter().chain(between).chain([*limit.sizes.end()]).dedup()
}

/// Returns the transport that was used from rank 0 at `size`, or the requested transport if the file names no path.
fn path(series: &Series, size: usize) -> String {
    series.path(size, 0).unwrap_or(series.fact(Fact::Transport).unwrap_or(UNKNOWN).into())
}

/// Returns whether a series meets a criterion, and a description of its worst value or of what prevented the check. The
/// median must meet the criterion at every size, and so must any outlier run.
fn hold(series: &Series, limit: &Limit) -> (bool, String) {
    let mut figures = Vec::new();
    for size in sizes(series, limit) {
        let is_named =
            |wanted: &String| *wanted == path(series, size) || Some(wanted.as_str()) == series.fact(Fact::Transport);
        let short_run = series.short_runs().find(|&(_, last)| last < size).map(|(table, _)| &*table.source);
        let obstacle = match series.median(size) {
            _ if !series.is_result() => "no measurement".into(),
            _ if series.failed_at(size) => "wrong data".into(),
            _ if series.broke_before(size) => "a run that broke off".into(),
            Some(_) if short_run.is_some() => format!("no row in {}", short_run.unwrap_or_default()),
            None => "no row".into(),
            Some(0.0) if series.kind.is_time() => "a latency of 0, which is no measurement,".into(),
            Some(_) if !limit.path.iter().all(is_named) => format!("the path {}", path(series, size)),
            Some(value) => {
                figures.push((size, value));
                continue;
            }
        };
        return (false, format!("{obstacle} at {}", text::size(size)));
    }
    if series.shares_gpu() && !limit.allows_one_gpu {
        return (false, "one GPU and no link; to accept that, end the line with ', on one GPU'".into());
    }
    let by_margin = |first: f64, second: f64| limit.margin(first).total_cmp(&limit.margin(second));
    let found = |size, value| format!("{} at {}", text::figure(series.kind, value), text::size(size));
    let (size, value) = figures.into_iter().min_by(|a, b| by_margin(a.1, b.1)).expect("a range has a size");
    let outliers = series.outliers();
    let slow = outliers.iter().flat_map(|outlier| outlier.points.iter().map(move |point| (outlier, point)));
    let slow = slow.filter(|(_, point)| limit.sizes.contains(&point.size) && limit.margin(point.value) < 0.0);
    match slow.min_by(|a, b| by_margin(a.1.value, b.1.value)).filter(|_| limit.margin(value) >= 0.0) {
        Some((outlier, point)) => (
            false,
            format!(
                "{} in {}, which is far slower than the other repeats",
                found(point.size, point.value),
                outlier.run()
            ),
        ),
        None => (limit.margin(value) >= 0.0, found(size, value)),
    }
}
