//! Turns an anomaly, a validation failure or an aborted run into a finding with a title, evidence and likely causes.

use super::anomalies::Anomaly;
use super::causes::{self, LikelyCause};
use super::fit::{FittedCurve, rate, time};
use super::run_context::RunContext;
use crate::table::Problem;

/// The lowest latency of TCP, in microseconds. RDMA is faster.
const TCP_MIN_LATENCY_US: f64 = 6.0;
/// The lowest time per message of a window over TCP, in microseconds. RDMA is faster.
const TCP_MIN_WINDOW_MESSAGE_US: f64 = 1.5;
/// The highest rate that one TCP connection typically reaches, in MB/s. RDMA is faster.
const TCP_MAX_MB_S: f64 = 3000.0;

/// Something that is wrong with a curve.
pub struct CurveFinding {
    /// What was found, with the affected sizes in bytes.
    pub title: String,
    /// The values or the lines of the log that show it.
    pub evidence: String,
    /// The possible causes, with the most likely first.
    pub causes: Vec<LikelyCause>,
}

impl CurveFinding {
    /// The sentence that introduces the list of causes.
    pub const PREAMBLE: &str = "Likely causes, each with a command to run on the same nodes and GPUs:";

    pub(super) fn from_anomaly(
        anomaly: Anomaly,
        curve: &FittedCurve,
        context: &RunContext,
        causes: Vec<LikelyCause>,
    ) -> Self {
        let title = match anomaly {
            Anomaly::FixedCost { first, last, .. } => {
                context.with_sizes(&format!("a large fixed cost per {}", context.operation()), &span(first, last))
            }
            Anomaly::RateDrop { before, after } => {
                format!("a sharp slowdown between {} and {} B", before.size, after.size)
            }
            Anomaly::Inversion { first, last, .. } => {
                format!("small messages slower than large ones, {}", span(first.size, last.size))
            }
            Anomaly::BelowLineRate { longest, .. } => {
                format!("bandwidth far below the line rate, at {} B", longest.size)
            }
            Anomaly::LowPlateau { longest, .. } => format!("a low bandwidth plateau, up to {} B", longest.size),
            Anomaly::ImplausibleLatency { longest, .. } => format!("an implausibly low latency, at {} B", longest.size),
            Anomaly::AboveLineRate { first, last, .. } => {
                format!("bandwidth above the line rate, {}", span(first, last))
            }
        };
        let evidence = match anomaly {
            Anomaly::FixedCost { cost, .. } => describe_fixed_cost(cost, curve, context),
            Anomaly::RateDrop { before, after } => {
                let [from, to] = [before, after].map(|point| point.format_result(curve.is_latency));
                let (over, fall) = (if after.is_upper_bound { "over " } else { "" }, before.rate / after.rate);
                format!("The result goes from {from} to {to}, so each byte takes {over}{fall:.1} times as long.")
            }
            Anomaly::Inversion { slowest, faster, .. } => {
                let [slow, fast] = [slowest, faster].map(|point| time(point.time));
                format!(
                    "A {} of {} B takes {slow}, and one of {} B only {fast}.",
                    context.operation(),
                    slowest.size,
                    faster.size
                )
            }
            Anomaly::BelowLineRate { longest, line_rate } => {
                format!("The largest messages reach {}, but the line rate is {}.", rate(longest.rate), rate(line_rate))
            }
            Anomaly::LowPlateau { rate: plateau, .. } => format!(
                "The bandwidth levels off at {}, which is too slow for a fast fabric or for shared memory.",
                rate(plateau)
            ),
            Anomaly::ImplausibleLatency { longest, best_bw } => {
                let implied = format!("{} B in {} would be {}", longest.size, time(longest.time), rate(longest.rate));
                let excess =
                    format!("{:.1} times the best bandwidth of bw ({})", longest.rate / best_bw, rate(best_bw));
                format!("{implied}, which is {excess}. The copy was probably not synchronized.")
            }
            Anomaly::AboveLineRate { best, line_rate, .. } => {
                let [found, line_rate] = [best.rate, line_rate].map(rate);
                format!("The result is {found} at {} B, but the line rate is only {line_rate}.", best.size)
            }
        };
        Self { title, evidence, causes }
    }

    pub(super) fn from_validation_failure(context: &RunContext) -> Option<Self> {
        let mut failed = context.0.rows.keys().copied().filter(|&size| context.0.failed_at(size));
        let first = failed.next()?;
        let mut problems = context.0.tables.iter().flat_map(|table| &table.problems);
        let named =
            problems.find(|problem| context.is_library_call() && matches!(problem, Problem::FailedValidation(_)));
        Some(Self {
            title: context.with_sizes("wrong data", &span(first, failed.next_back().unwrap_or(first))),
            evidence: named
                .map_or("Validation failed, so these rows are not valid measurements.".into(), Problem::to_string),
            causes: vec![causes::corruption_cause(first, context)],
        })
    }

    /// Returns a finding for the first repeat that ended early for a reason other than a validation failure.
    pub(super) fn from_aborted_run(context: &RunContext) -> Option<Self> {
        let table = context.0.tables.iter().find(|table| table.has_aborted() && context.0.is_measurement())?;
        let last = table.points.last().map(|point| point.size);
        let when = last.map_or("before its first row".into(), |last| format!("after {last} B"));
        let unexplained = || format!("{} ends there without giving a reason.", table.source);
        Some(Self {
            title: format!("the run aborted {when}"),
            evidence: table.problems.last().map_or_else(unexplained, Problem::to_string),
            causes: vec![causes::abort_cause(last, context)],
        })
    }

    /// Returns a finding for an MPI warning that the fast network is unavailable, but only if the curve is as slow as
    /// TCP. An MPI library also prints such warnings when it goes on to use another fast network.
    pub(super) fn from_network_warning(warning: &str, curve: &FittedCurve, context: &RunContext) -> Option<Self> {
        let least = if curve.is_latency { TCP_MIN_LATENCY_US } else { TCP_MIN_WINDOW_MESSAGE_US };
        let by_rate =
            curve.bandwidth.filter(|&mb_s| mb_s < TCP_MAX_MB_S).map(|mb_s| format!("A bandwidth of {}", rate(mb_s)));
        // Messages in device memory have a high fixed cost (`start_up`) on any network, so for them the bandwidth
        // decides if it is known.
        let start_up =
            curve.zero_byte_latency.or(curve.start_up.filter(|_| !context.may_use_gpu() || curve.bandwidth.is_none()));
        let observation = match start_up {
            Some(start_up) if start_up >= least => format!("A start-up cost of {}", time(start_up)),
            Some(_) if curve.is_latency => return None,
            _ => by_rate?,
        };
        Some(Self {
            title: "the MPI library warns that the fast network is not available".into(),
            evidence: format!("{observation} is typical of TCP, and the log says: {warning}"),
            causes: vec![causes::tcp_fallback_cause(context)],
        })
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = String> {
        let causes = (1..).zip(&self.causes).flat_map(|(number, cause)| {
            let LikelyCause { description, command, interpretation } = cause;
            [format!("  {number}. {description}"), format!("     $ {command}"), format!("     {interpretation}")]
        });
        let preamble = (!self.causes.is_empty()).then(|| format!("  {}", Self::PREAMBLE));
        [format!("Finding: {}", self.title), format!("  {}", self.evidence)].into_iter().chain(preamble).chain(causes)
    }
}

/// Describes a fixed cost of `cost` microseconds, and uses the 0 B latency to attribute it to the network or the
/// buffers.
fn describe_fixed_cost(cost: f64, curve: &FittedCurve, context: &RunContext) -> String {
    let is_on_device = context.uses_gpu() && curve.benchmark.is_pt2pt();
    let message = if is_on_device { "device message" } else { context.operation() };
    let amount = if cost < 999.5 { format!("{cost:.0} µs") } else { format!("{:.1} ms", cost / 1e3) };
    let pays =
        format!("Each {message} costs {} {amount}.", if curve.is_start_up_lower_bound() { "over" } else { "about" });
    let Some(empty) = curve.zero_byte_latency.filter(|_| curve.benchmark.is_pt2pt()) else { return pays };
    if !causes::is_network_cost(empty, cost) {
        format!("The network is fine: 0 B takes {}. {pays}", time(empty))
    } else if causes::is_payload_cost(empty, cost) {
        format!("Even 0 B takes {}. {pays}", time(empty))
    } else {
        format!("Even 0 B takes {}, so the cost is not in the buffers.", time(empty))
    }
}

/// Formats a span of sizes in bytes.
fn span(first: usize, last: usize) -> String {
    if first == last { format!("at {first} B") } else { format!("from {first} to {last} B") }
}
