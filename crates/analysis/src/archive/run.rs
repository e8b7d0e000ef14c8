//! One run of an archive. It keeps a value for each size, and shares its sizes and its setup with the runs that have
//! the same.

use std::collections::HashSet;
use std::hash::Hash;
use std::sync::Arc;

use ferrybench_record::origin::Labels;
use ferrybench_record::text::format_size;
use itertools::Itertools;
use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use serde::Serialize;

use super::setup::{self, Property, Setup};
use crate::dedup::detail_order;
use crate::table::{Fact, Problem, ResultTable, RunStatus};

/// The values of one metric in one sweep over the message sizes.
pub(crate) struct Run {
    /// The index of the file in the archive.
    pub(crate) file: usize,
    pub(crate) started: Option<Timestamp>,
    /// The date of the start in UTC, or else the date in the file's path.
    pub(crate) date: Option<Date>,
    /// The value of [`Fact::Host`], which may list several hosts.
    pub(crate) host: Option<Arc<str>>,
    /// The same with all hosts of a large job, if the file names them.
    pub(crate) all_hosts: Option<Arc<str>>,
    pub(crate) setup: Arc<Setup>,
    pub(crate) labels: Arc<Labels>,
    /// The sizes in ascending order, without those that failed validation.
    pub(crate) sizes: Arc<[usize]>,
    pub(crate) values: Box<[f64]>,
    /// The step between two values that the file can state.
    pub(crate) resolution: f64,
    pub(crate) outcome: Outcome,
    /// The rank of the file's format, where 0 is the most detailed.
    pub(super) detail_order: u8,
}

/// How a run ended.
#[derive(PartialEq)]
pub(crate) enum Outcome {
    Complete,
    /// The file does not say whether the run completed.
    Unstated,
    /// The run used an emulator or an injected fault.
    NotAResult,
    Failed(ProblemKind, Box<str>),
}

/// Why a run gave no valid result. The variants are ordered from worst to best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "lowercase")]
pub enum ProblemKind {
    /// Validation failed.
    #[strum(to_string = "wrong data")]
    WrongData,
    /// The run ended before its last size.
    Aborted,
    /// The run left no result.
    Missing,
    /// A whole-node test found a fault.
    #[strum(to_string = "faulty node")]
    FaultyNode,
}

/// One copy of each part that many runs have in common.
#[derive(Default)]
pub(super) struct SharedParts {
    texts: HashSet<Arc<str>>,
    setups: HashSet<Arc<Setup>>,
    labels: HashSet<Arc<Labels>>,
    sizes: HashSet<Arc<[usize]>>,
}

fn share<T: Eq + Hash + ?Sized>(known: &mut HashSet<Arc<T>>, part: Arc<T>) -> Arc<T> {
    known.get(&part).cloned().unwrap_or_else(|| {
        known.insert(part.clone());
        part
    })
}

impl Run {
    pub(super) fn new(table: &ResultTable, file: usize, file_date: Option<Date>, shared: &mut SharedParts) -> Self {
        let started = table.fact(Fact::Started).and_then(parse_time);
        let valid = || table.points.iter().filter(|point| !point.failed());
        let setup = setup::of_table(table).map(|(property, text)| (property, share(&mut shared.texts, text)));
        Self {
            file,
            started,
            date: started.map(utc_date).or(file_date),
            setup: share(&mut shared.setups, setup.collect()),
            host: table.fact(Fact::Host).map(|host| share(&mut shared.texts, host.into())),
            all_hosts: table.all_hosts.clone().map(|hosts| share(&mut shared.texts, hosts)),
            labels: share(&mut shared.labels, table.labels.clone()),
            sizes: share(&mut shared.sizes, valid().map(|point| point.size).collect()),
            values: valid().map(|point| point.value).collect(),
            resolution: table.resolution(),
            outcome: outcome(table),
            detail_order: detail_order(table) as u8,
        }
    }

    /// Returns an item of the setup, or the host.
    pub(crate) fn property(&self, property: Property) -> Option<&str> {
        match property {
            Property::Fact(Fact::Host) => self.host.as_deref(),
            _ => self.setup.iter().find(|(stated, _)| *stated == property).map(|(_, text)| &**text),
        }
    }

    pub(crate) fn fact(&self, fact: Fact) -> Option<&str> {
        self.property(Property::Fact(fact))
    }

    /// Returns why the run gave no valid result. A log may not say that its run was killed, so it counts as aborted if
    /// it ends before the `usual_end`.
    pub(crate) fn problem(&self, usual_end: usize) -> Option<(ProblemKind, String)> {
        match (&self.outcome, self.sizes.last()) {
            (Outcome::Failed(kind, reason), _) => Some((*kind, reason.to_string())),
            (Outcome::Unstated, Some(&end)) if end < usual_end => {
                Some((ProblemKind::Aborted, format!("it ends after {}, before the other runs", format_size(end))))
            }
            _ => None,
        }
    }
}

/// Returns the median of the last sizes of the runs.
pub(crate) fn usual_end(runs: &[&Run]) -> usize {
    let ends = runs.iter().filter_map(|run| run.sizes.last().copied()).sorted_unstable().collect_vec();
    ends.get(ends.len() / 2).copied().unwrap_or_default()
}

fn outcome(table: &ResultTable) -> Outcome {
    let wrong_data = table.problems.iter().find_map(|problem| match problem {
        Problem::FailedValidation(text) => Some(text.clone()),
        _ => None,
    });
    let failed_row = table.points.iter().find(|point| point.failed());
    let wrong_data =
        wrong_data.or(failed_row.map(|row| format!("validation failed{}", table.subject.at_size(row.size))));
    match (table.status, wrong_data) {
        (Some(RunStatus::NotAResult), _) => Outcome::NotAResult,
        (_, Some(reason)) => Outcome::Failed(ProblemKind::WrongData, reason.into()),
        _ if table.has_aborted() => {
            let end = table
                .points
                .last()
                .map_or("has no rows".into(), |last| format!("ends after {}", format_size(last.size)));
            let cause = table.problems.first().map(|problem| format!(" ({problem})")).unwrap_or_default();
            Outcome::Failed(ProblemKind::Aborted, format!("it {end}{cause}").into())
        }
        (Some(_), _) => Outcome::Complete,
        (None, _) => Outcome::Unstated,
    }
}

/// Parses a date or a time in the form of ISO 8601. Without an offset, it is in UTC.
pub fn parse_time(text: &str) -> Option<Timestamp> {
    text.parse().ok().or_else(|| Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok())
}

pub(crate) fn utc_date(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}
