//! Gives each path of a node a verdict, from the best of its repeats.

use ferrybench_record::node_test::{LinkResult, LinkTest, LinkVerdict};
use ferrybench_record::{BetterDirection, Metric, Unit};
use itertools::Itertools;

use super::{Figure, Outcome, Speed};
use crate::series::median;

/// A bandwidth is slow below this fraction of the median of the other paths of its class.
pub(super) const MIN_FRACTION_OF_OTHERS: f64 = 0.75;
/// The same for a message rate, which also depends on the cores that the ranks get.
const MIN_RATE_FRACTION_OF_OTHERS: f64 = 0.5;

/// A path with its verdict.
#[derive(Clone, Debug)]
pub struct JudgedLink {
    /// What the record stores.
    pub result: LinkResult,
    /// The error if the path has no value, and otherwise what a slow value was compared with, as in `the others 54`.
    pub(super) reason: String,
    /// Why the value may be low through no fault of the devices.
    pub(super) disturbance: Option<String>,
    pub(super) is_emulated: bool,
}

/// Returns one verdict for each path that has a figure, in the order of their first figures.
///
/// Noise can only slow a path, so its best repeat counts. Wrong data or a failure in any repeat counts too.
pub fn judge(figures: &[Figure]) -> Vec<JudgedLink> {
    let key = |figure: &&Figure| (figure.kind, figure.all_at_once, figure.devices.clone());
    let weight = |figure: &Figure| match &figure.outcome {
        Outcome::Measured(speed) => (0, speed.value),
        Outcome::Failed(_) => (1, 0.0),
        Outcome::WrongData(_) => (2, 0.0),
    };
    let repeats = figures.iter().into_grouping_map_by(key);
    let deciding = repeats.reduce(|kept, _, next| if weight(next) > weight(kept) { next } else { kept });
    let deciding = figures.iter().unique_by(key).map(|figure| deciding[&key(&figure)]).collect_vec();
    deciding.iter().map(|figure| judge_one(figure, &deciding)).collect()
}

fn judge_one(figure: &Figure, all: &[&Figure]) -> JudgedLink {
    let is_rate = matches!(figure.kind, LinkTest::LoopbackMessageRate | LinkTest::RailMessageRate);
    let unit = if is_rate { Unit::PerSecond } else { Unit::MegabytesPerSecond };
    let (speed, (verdict, reason)) = match &figure.outcome {
        Outcome::WrongData(text) => (None, (LinkVerdict::WrongData, text.clone())),
        Outcome::Failed(text) => (None, (LinkVerdict::Failed, text.clone())),
        Outcome::Measured(speed) => {
            (Some(speed), judge_speed(speed, typical_of_others(figure, speed, all), unit, figure.all_at_once))
        }
    };
    let Figure { kind, all_at_once, ref devices, .. } = *figure;
    let (value, line_rate) = (speed.map(|speed| speed.value), speed.and_then(|speed| speed.line_rate));
    JudgedLink {
        result: LinkResult { kind, all_at_once, devices: devices.clone(), value, unit, line_rate, verdict },
        reason,
        disturbance: speed.and_then(|speed| speed.disturbance.clone()),
        is_emulated: speed.is_some_and(|speed| speed.is_emulated),
    }
}

/// Returns the median of the other paths of the same class. Paths that run at once are not compared one by one, because
/// the hardware need not divide a shared link evenly.
fn typical_of_others(figure: &Figure, speed: &Speed, all: &[&Figure]) -> Option<f64> {
    let is_alike = |other: &&&Figure| {
        other.kind == figure.kind && !other.all_at_once && !figure.all_at_once && other.devices != figure.devices
    };
    median(all.iter().filter(is_alike).filter_map(|other| match &other.outcome {
        Outcome::Measured(theirs) if theirs.class == speed.class => Some(theirs.value),
        _ => None,
    }))
}

fn judge_speed(speed: &Speed, others: Option<f64>, unit: Unit, all_at_once: bool) -> (LinkVerdict, String) {
    let min_of_others = if unit == Unit::PerSecond { MIN_RATE_FRACTION_OF_OTHERS } else { MIN_FRACTION_OF_OTHERS };
    let limit = speed.line_rate.zip(speed.min_fraction);
    let reason = match (others, limit) {
        _ if speed.is_emulated => return (LinkVerdict::NotJudged, String::new()),
        // Paths that run at once are compared in groups, with their own values alone.
        (None, None) if !all_at_once => return (LinkVerdict::NotJudged, String::new()),
        (Some(others), _) if speed.value < min_of_others * others => {
            format!("the others {}", format_speed(others, unit))
        }
        (_, Some((line_rate, fraction))) if speed.value < fraction * line_rate => {
            format!("{:.0}% of the line rate of {}", 100.0 * speed.value / line_rate, format_speed(line_rate, unit))
        }
        _ => return (LinkVerdict::Ok, String::new()),
    };
    (if speed.disturbance.is_some() { LinkVerdict::Inconclusive } else { LinkVerdict::Slow }, reason)
}

/// Formats a bandwidth or a message rate, as in `26.0 GB/s`.
pub(super) fn format_speed(value: f64, unit: Unit) -> String {
    Metric::new("speed", unit, BetterDirection::Higher).format(value)
}
