//! Turns an anomaly, a validation failure or an aborted run into a finding with a title, evidence and likely causes.

use super::causes::{self, Cause};
use super::curve::{Curve, rate, time};
use super::setting::Setting;
use super::shapes::Shape;
use crate::table::{Status, Table};

/// The lowest latency of TCP, in microseconds. RDMA is faster.
const TCP_LATENCY: f64 = 6.0;
/// The lowest time per message of a window over TCP, in microseconds. RDMA is faster.
const TCP_IN_A_WINDOW: f64 = 1.5;
/// The highest rate that one TCP connection typically reaches, in MB/s. RDMA is faster.
const TCP_RATE: f64 = 3000.0;

pub(crate) struct Finding {
    /// What was found, with the affected sizes in bytes.
    pub(crate) title: String,
    pub(crate) evidence: String,
    /// The possible causes, with the most likely first.
    pub(crate) causes: Vec<Cause>,
}

impl Finding {
    /// The sentence that introduces the list of causes.
    pub(crate) const PREAMBLE: &str = "Likely causes, each with a command to start on the same nodes and GPUs:";

    pub(super) fn of(shape: Shape, curve: &Curve, setting: &Setting) -> Self {
        let (title, evidence) = match shape {
            Shape::FixedCost { cost, first, last } => {
                (format!("a large fixed cost a message, {}", span(first, last)), who_pays(cost, curve, setting))
            }
            Shape::Cliff { before, after } => {
                let ([from, to], fall) =
                    ([before, after].map(|spot| spot.figure(curve.kind)), before.rate / after.rate);
                let over = if after.is_bound { "over " } else { "" };
                (
                    format!("a cliff between {} and {} B", before.size, after.size),
                    format!("It goes from {from} to {to}, so each byte takes {over}{fall:.1} times as long."),
                )
            }
            Shape::Inversion { first, last, slowest, faster } => {
                let [slow, fast] = [slowest, faster].map(|spot| time(spot.time));
                (
                    format!("small messages slower than large ones, {}", span(first.size, last.size)),
                    format!("A message of {} B takes {slow}, and one of {} B only {fast}.", slowest.size, faster.size),
                )
            }
            Shape::FarBelow { longest, ceiling } => (
                format!("a rate far below the link's ceiling, at {} B", longest.size),
                format!("The longest messages get {}, where the link carries {}.", rate(longest.rate), rate(ceiling)),
            ),
            Shape::LowPlateau { longest, rate: plateau } => (
                format!("a low plateau, up to {} B", longest.size),
                format!("The rate levels off at {}. No fast fabric or shared memory is this slow.", rate(plateau)),
            ),
            Shape::Unwaited { longest, one_way } => (
                format!("a latency too low to be true, at {} B", longest.size),
                format!(
                    "{} B in {} would be {}, which is {:.1} times the best rate of bw ({}). The copy was probably not waited for.",
                    longest.size,
                    time(longest.time),
                    rate(longest.rate),
                    longest.rate / one_way,
                    rate(one_way)
                ),
            ),
            Shape::Impossible { first, last, best, ceiling } => (
                format!("a rate impossibly above the link's ceiling, {}", span(first, last)),
                format!("It claims {} at {} B, where the link carries {}.", rate(best.rate), best.size, rate(ceiling)),
            ),
        };
        Self { title, evidence, causes: causes::of(shape, curve, setting) }
    }

    pub(super) fn of_wrong_data(setting: &Setting) -> Option<Self> {
        let mut failed = setting.0.rows.keys().copied().filter(|&size| setting.0.failed_at(size));
        let first = failed.next()?;
        Some(Self {
            title: format!("wrong data, {}", span(first, failed.next_back().unwrap_or(first))),
            evidence: "The check failed, so those rows are no measurement.".into(),
            causes: vec![causes::corruption(first, setting)],
        })
    }

    /// Returns a finding for the first repeat that ended early for a reason other than a validation failure.
    pub(super) fn of_breakdown(setting: &Setting) -> Option<Self> {
        let has_broken = |table: &&&Table| {
            table.status == Some(Status::Incomplete) && !table.points.iter().any(|point| point.failed())
        };
        let table = setting.0.tables.iter().find(has_broken)?;
        let last = table.points.last().map(|point| point.size);
        let when = last.map_or("before its first row".into(), |last| format!("after {last} B"));
        let unexplained = || format!("{} ends there, and does not say why.", table.source);
        Some(Self {
            title: format!("the run broke off {when}"),
            evidence: table.problems.last().cloned().unwrap_or_else(unexplained),
            causes: vec![causes::breakdown(last, setting)],
        })
    }

    /// Returns a finding for an MPI warning that the fast network is unavailable, but only if the curve is as slow as
    /// TCP. An MPI library also prints such warnings when it goes on to use another fast network.
    pub(super) fn of_network_warning(warning: &str, curve: &Curve, setting: &Setting) -> Option<Self> {
        let least = if curve.kind.is_time() { TCP_LATENCY } else { TCP_IN_A_WINDOW };
        let by_rate = curve.bandwidth.filter(|&mb_s| mb_s < TCP_RATE).map(|mb_s| format!("A rate of {}", rate(mb_s)));
        // Device messages have a high start-up time on any network, so for them the bandwidth decides if it is known.
        let start_up = curve.empty.or(curve.start_up.filter(|_| !setting.may_use_gpu() || curve.bandwidth.is_none()));
        let figure = match start_up {
            Some(start_up) if start_up >= least => format!("A start-up of {}", time(start_up)),
            Some(_) if curve.kind.is_time() => return None,
            _ => by_rate?,
        };
        Some(Self {
            title: "the MPI warns that the fast network is not available".into(),
            evidence: format!("{figure} fits TCP, and the log says: {warning}"),
            causes: vec![causes::fallback(setting)],
        })
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = String> {
        let causes = (1..).zip(&self.causes).flat_map(|(number, Cause { what, command, verdict })| {
            [format!("  {number}. {what}"), format!("     $ {command}"), format!("     {verdict}")]
        });
        let above =
            [format!("Finding: {}", self.title), format!("  {}", self.evidence), format!("  {}", Self::PREAMBLE)];
        above.into_iter().chain(causes)
    }
}

/// Describes a fixed cost of `cost` microseconds, and uses the 0 B latency to attribute it to the network or the
/// buffers.
fn who_pays(cost: f64, curve: &Curve, setting: &Setting) -> String {
    let message = if setting.uses_gpu() { "device message" } else { "message" };
    let amount = if cost < 999.5 { format!("{cost:.0} µs") } else { format!("{:.1} ms", cost / 1e3) };
    let pays =
        format!("Each {message} pays {}{amount}.", if curve.over().is_empty() { "about " } else { curve.over() });
    match curve.empty {
        Some(empty) if !causes::is_in_network(empty, cost) => {
            format!("The network is fine: 0 B takes {}. {pays}", time(empty))
        }
        Some(empty) if causes::is_in_data(empty, cost) => format!("Even 0 B takes {}. {pays}", time(empty)),
        Some(empty) => format!("Even 0 B takes {}, so the cost is not in the buffers.", time(empty)),
        None => pays,
    }
}

fn span(first: usize, last: usize) -> String {
    if first == last { format!("at {first} B") } else { format!("from {first} to {last} B") }
}
