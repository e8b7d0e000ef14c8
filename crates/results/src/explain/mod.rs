//! The analysis behind `ferry explain`. It fits a start-up time and a bandwidth to each curve, detects anomalies in the
//! curve's shape, and lists their likely causes.

mod causes;
mod curve;
mod finding;
mod other_gpus;
mod setting;
mod shapes;
mod switches;
mod ways;

use std::collections::HashMap;
use std::slice;

use itertools::Itertools;

use self::curve::{Curve, FEWEST_ITERATIONS, rate};
pub(crate) use self::finding::Finding;
use self::setting::Setting;
use self::shapes::{LARGE, STEP, Shape};
use self::ways::OneWay;
use crate::benchmark::Benchmark;
use crate::printed::comment;
use crate::record::{Ceiling, Record, Run};
use crate::results::Results;
use crate::series::{self, Series};
use crate::table::{Table, UNKNOWN};
use crate::text::{count, list, list_any};

/// A rate in MB/s that any CPU exceeds when it copies from DRAM. Leaving the cache cannot explain a drop below it.
const BEYOND_CACHES: f64 = 1000.0;
/// The fraction of the line rate at which a link counts as saturated. Protocol overhead may take the rest.
const FULL: f64 = 0.75;

/// The analysis of one curve.
pub struct Explanation {
    /// The name of the series, such as `bw D D auto`.
    pub(crate) name: String,
    /// The files and tables that the curve comes from.
    pub(crate) origin: String,
    /// Whether the curve is healthy, has findings, or could not be analyzed.
    pub verdict: Verdict,
    /// The fitted start-up time and bandwidth as text, or `None` if the curve could not be analyzed.
    fit: Option<String>,
    /// Text that says what fraction of the line rate the curve reached.
    pub(crate) share: Option<String>,
    /// The reason why the bandwidth was not compared with a line rate, although the shape was analyzed.
    unjudged_rate: Option<String>,
    pub(crate) findings: Vec<Finding>,
    remarks: Vec<String>,
}

/// The overall result of analyzing one curve.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Verdict {
    /// None of the checks that could be made found an anomaly.
    Healthy,
    /// The curve has at least one finding.
    Found,
    /// The curve has only one usable size, which is not enough to analyze.
    Short,
    /// The curve has no usable values, or they are not real measurements.
    Unfit,
}

impl Explanation {
    /// Analyzes every curve in `results`. Repeats of a ferrybench run form one curve. Each OSU table is analyzed by
    /// itself, because OSU logs say little about where and how they ran, and two similar tables may be a good and a bad
    /// run.
    pub fn of_all(results: &Results) -> Result<Vec<Self>, String> {
        let (mut counts, mut numbers) = (HashMap::<&str, usize>::new(), HashMap::new());
        for table in &results.tables {
            let number = counts.entry(&table.source).or_default();
            *number += 1;
            numbers.insert(std::ptr::from_ref(table), *number);
        }
        let origin = |series: &Series| match series.tables[..] {
            [table] if counts[&*table.source] == 1 => table.source.to_string(),
            [table] => format!("table {} of {}", numbers[&std::ptr::from_ref(table)], table.source),
            _ => format!(
                "the median of {} in {}",
                count(series.tables.len(), "run"),
                list(series.tables.iter().map(|table| &table.source), 2)
            ),
        };
        let mut all = Vec::new();
        for pooled in series::pool(&results.tables)? {
            if Setting(&pooled).is_ours() {
                all.push(pooled);
            } else {
                all.extend(pooled.tables.iter().flat_map(|&table| alone(table)));
            }
        }
        let one_way = OneWay::of(&all);
        let explain = |series| {
            let mut explanation = Self { origin: origin(series), ..Self::of(series, &one_way) };
            explanation.remarks.extend(one_way.remark(series));
            explanation
        };
        Ok(all.iter().map(explain).collect())
    }

    fn of(series: &Series, one_way: &OneWay) -> Self {
        let (setting, curve) = (Setting(series), Curve::of(series));
        let breakdown = Finding::of_breakdown(&setting);
        let mut remarks = Vec::from_iter(series.problems().filter(|_| breakdown.is_none()));
        let mut findings = Vec::from_iter(Finding::of_wrong_data(&setting).into_iter().chain(breakdown));
        let (obstacle, link) = (obstacle(series, &curve), series.tables[0].ceiling.as_ref());
        if let Some(warning) = series.tables.iter().find_map(|table| table.network_warning.as_ref()) {
            match Finding::of_network_warning(warning, &curve, &setting).filter(|_| obstacle.is_none()) {
                Some(finding) => findings.push(finding),
                None => remarks.push(format!("the curve is faster than TCP, although the log says: {warning}")),
            }
        }
        let ceiling = link.map(|link| link.mb_s * if series.kind == Benchmark::Bibw { 2.0 } else { 1.0 });
        let may_use_network = ceiling.is_none() && (setting.is_mpi() || setting.is_between_nodes());
        let plateau = shapes::low_plateau(&curve).filter(|_| may_use_network);
        let shapes = shapes::find(&curve, setting.window(), ceiling).into_iter();
        let shapes = shapes.chain(plateau).chain(one_way.unwaited(series, &curve));
        for shape in shapes.filter(|_| obstacle.is_none()) {
            match shape {
                Shape::Cliff { before, after }
                    if after.rate >= BEYOND_CACHES && setting.copies_alike([before.size, after.size]) =>
                {
                    remarks.push(format!(
                        "the rate falls at {} B with no change of path, as it does where a cache ends",
                        after.size
                    ));
                }
                _ => findings.push(Finding::of(shape, &curve, &setting)),
            }
        }
        // Small messages cannot saturate a link, so the line rate is reported only if the sizes or the rate are high
        // enough.
        let shows_rate =
            |ceiling: &f64| curve.spots.iter().any(|spot| spot.size >= LARGE || spot.rate >= FULL * ceiling);
        let ceiling = ceiling.filter(shows_rate);
        let verdict = match (findings.is_empty(), &obstacle) {
            (false, _) => Verdict::Found,
            (true, Some(_)) => Verdict::Unfit,
            (true, None) if curve.spots.len() < 2 && ceiling.is_none() => Verdict::Short,
            (true, None) => Verdict::Healthy,
        };
        remarks.extend(asides(series, &curve, verdict));
        let remarks = obstacle.as_ref().map_or_else(
            || remarks.iter().map(|remark| format!("Note: {remark}")).collect(),
            |why| vec![format!("Not judged: {why}")],
        );
        let fit = obstacle.is_none().then(|| curve.describe_fit());
        let share = link.zip(ceiling).zip(curve.fastest()).filter(|_| fit.is_some()).map(|((link, ceiling), best)| {
            let (share, ways) =
                (100.0 * best.rate / ceiling, if series.kind == Benchmark::Bibw { " both ways" } else { "" });
            let (most, best, size) = (rate(ceiling), rate(best.rate), best.size);
            format!("{share:.0}% of the {most} that {} carries{ways}, with {best} at {size} B", link.link)
        });
        let is_open = fit.is_some() && share.is_none() && plateau.is_none();
        let unjudged_rate = is_open.then(|| why_rate_is_unjudged(&curve, link));
        Self { name: series.name(), origin: String::new(), verdict, fit, share, unjudged_rate, findings, remarks }
    }

    /// Returns whether the curve's shape is healthy but its bandwidth could not be compared with a line rate.
    pub fn is_healthy_in_shape_only(&self) -> bool {
        self.verdict == Verdict::Healthy && self.unjudged_rate.is_some()
    }

    /// Returns the whole analysis as lines for a terminal.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        let fit = self.fit.iter().map(|fit| format!("Fit: {fit}"));
        let unjudged = self.unjudged_rate.iter().map(|why| format!("Not judged: {why}"));
        let below =
            fit.chain(self.verdicts()).chain(unjudged).chain(self.remarks.clone()).map(|line| format!("  {line}"));
        [format!("{}, from {}", self.name, self.origin)].into_iter().chain(below)
    }

    fn verdicts(&self) -> impl Iterator<Item = String> {
        self.share.iter().map(|share| format!("Reached: {share}")).chain(self.findings.iter().flat_map(Finding::lines))
    }
}

/// Returns the `#` lines that follow a run's table: the fraction of the line rate that it reached, and any findings. A
/// run that failed validation gets none.
pub fn footer(run: &Run) -> Vec<String> {
    let results = Results::of(&Record::new(vec![run.clone()]), "");
    let sound = alone(&results.tables[0]).into_iter().filter(|series| !series.failed());
    sound
        .flat_map(|series| {
            Explanation::of(&series, &OneWay::of(&[])).verdicts().map(|line| comment(&line)).collect_vec()
        })
        .collect()
}

fn alone(table: &Table) -> Vec<Series<'_>> {
    series::pool(slice::from_ref(table)).unwrap_or_default()
}

/// Returns the reason why a curve cannot be analyzed, if there is one.
fn obstacle(series: &Series, curve: &Curve) -> Option<String> {
    if !series.is_result() {
        return Some("it is no measurement, but ran on a stand-in or with a planted fault".into());
    }
    if series.rows.is_empty() {
        return Some("it has no rows".into());
    }
    curve
        .spots
        .is_empty()
        .then(|| format!("no size above 0 B has enough digits, and {FEWEST_ITERATIONS} iterations or more"))
}

fn why_rate_is_unjudged(curve: &Curve, link: Option<&Ceiling>) -> String {
    match (link, curve.bandwidth) {
        (Some(link), _) => {
            format!("the share of the line rate of {}, which takes sizes of {LARGE} B or more", link.link)
        }
        (None, Some(mb_s)) => {
            format!(
                "whether {} is what the link should carry, because the file does not give its line rate",
                rate(mb_s)
            )
        }
        (None, None) => {
            "the bandwidth, and whether the start-up is usual for this link, which the file does not name".into()
        }
    }
}

/// Returns observations that are worth printing but are not findings.
fn asides(series: &Series, curve: &Curve, verdict: Verdict) -> Vec<String> {
    let spikes = shapes::spikes(&curve.spots).filter(|spot| !spot.is_repeated).map(|spot| {
        format!(
            "{} B alone is far slower, at {}; run it again to see whether that stays",
            spot.size,
            spot.figure(series.kind)
        )
    });
    let scatters = |size: &&usize| {
        let values = series.sound(**size).into_iter().map(|sample| sample.point.value);
        values.minmax().into_option().is_some_and(|(least, most)| least > 0.0 && most >= STEP * least)
    };
    let scattered = list_any(series.rows.keys().filter(scatters), 6);
    let others = [
        scattered.map(|sizes| format!("the repeats differ by {STEP} times or more at {sizes} B")),
        (verdict == Verdict::Short).then(|| "one size shows no shape".into()),
        (verdict == Verdict::Found && series.buffers == UNKNOWN)
            .then(|| "its buffers are taken to be D D; --buffers names others".into()),
    ];
    spikes.chain(others.into_iter().flatten()).collect()
}
