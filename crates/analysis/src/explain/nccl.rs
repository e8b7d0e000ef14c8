//! Judges what is particular to a run over NCCL: the paths that it took, its groups, and its bus bandwidth (busbw)
//! against the line rate. `docs/methods.md#nccl` gives the reason for each threshold.

use ferrybench_record::text::format_size;
use ferrybench_record::{LineRate, LinkKind, NoteCode};
use itertools::Itertools;

use super::finding::CurveFinding;
use super::fit::rate;
use super::nccl_causes;
use super::run_context::RunContext;
use crate::series::ResultSeries;
use crate::table::Fact;

/// A call can saturate a link if its data takes this many microseconds at the line rate, plus those for each rank.
const SATURATING_US: [f64; 2] = [500.0, 20.0];
/// The fraction of the line rate of NVLinks or NICs that NCCL's rings and trees exceed on a healthy machine.
const MIN_FRACTION: f64 = 0.5;
/// The same for sends and receives, for which NCCL uses fewer channels, and for reductions of 8-bit elements.
const MIN_FRACTION_IF_GPU_BOUND: f64 = 0.2;
/// The same for PCIe, where several GPUs may share the link to a CPU or that between sockets.
const MIN_FRACTION_OF_PCIE: f64 = 0.125;

/// How the busbw of a collective compares with the line rate.
#[derive(Default)]
pub(super) struct BusbwCheck {
    /// The fraction of the line rate that was reached, as text.
    pub(super) reached: Option<String>,
    /// Why the busbw was not judged.
    pub(super) why_not_judged: Option<String>,
    pub(super) finding: Option<CurveFinding>,
}

/// Returns a finding for each warning about NCCL's paths or groups that most of the repeats have.
pub(super) fn warned_findings(context: &RunContext) -> Vec<CurveFinding> {
    let tables = &context.0.tables;
    let warning = |wanted: fn(&NoteCode) -> bool| {
        let notes = tables.iter().filter_map(|table| table.notes.iter().find(|note| wanted(&note.code))).collect_vec();
        (2 * notes.len() > tables.len()).then(|| format!("The run warned that {}.", notes[0].text))
    };
    let finding = |title: &str, wanted, causes: fn(&RunContext) -> _| {
        Some(CurveFinding { title: title.into(), evidence: warning(wanted)?, causes: causes(context) })
    };
    let findings = [
        finding("NCCL fell back to sockets", |code| *code == NoteCode::NcclSockets, nccl_causes::socket_causes),
        finding(
            "NCCL ran without GPUDirect RDMA",
            |code| *code == NoteCode::NcclWithoutGpudirect,
            nccl_causes::gpudirect_causes,
        ),
        finding(
            "some groups are much slower than the others",
            |code| matches!(code, NoteCode::SlowGroups { .. }),
            nccl_causes::slow_link_causes,
        ),
    ];
    findings.into_iter().flatten().collect()
}

/// Returns the notes on the paths that NCCL took.
pub(super) fn path_notes(series: &ResultSeries) -> impl Iterator<Item = String> {
    let through_host = series.tables[0].nccl.uses_shm.then(|| {
        "some GPUs exchange data through host memory (SHM), which is normal only if they have no P2P path; ferry doctor \
         shows which have one"
            .into()
    });
    series.fact(Fact::NcclPaths).map(|paths| format!("NCCL used {paths}")).into_iter().chain(through_host)
}

/// Sets the best busbw of the sizes that can saturate a link against the line rate. `busbw` is that metric of the runs
/// whose latency `context` has.
pub(super) fn check_busbw(context: &RunContext, busbw: Option<&ResultSeries>) -> BusbwCheck {
    let (latency, table) = (context.0, context.0.tables[0]);
    let not_judged = |why: &str| BusbwCheck { why_not_judged: Some(format!("the busbw, {why}")), ..Default::default() };
    if latency.subject.ranks() == Some(1) {
        return not_judged("because a single rank measures no link");
    } else if latency.shares_gpu() || latency.has_note(|code| *code == NoteCode::SharedGpu) {
        return not_judged("because ranks that share a GPU measure no link");
    }
    let (Some(LineRate { link, mb_s: line_rate }), Some(busbw)) = (&table.line_rate, busbw) else {
        return not_judged("because the file does not give both it and the line rate of the links in use");
    };
    let least_time = SATURATING_US[0] + SATURATING_US[1] * latency.subject.ranks().unwrap_or_default() as f64;
    let points = busbw.rows.keys().filter_map(|&size| Some((size, busbw.median(size)?, latency.median(size)?)));
    let can_saturate = points.clone().any(|(_, value, time)| value * time / line_rate >= least_time);
    let Some((size, best, time)) = points.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|point| point.1 > 0.0) else {
        return not_judged("because no row has one");
    };
    let is_low = best < min_fraction(latency) * line_rate;
    if is_low && !can_saturate {
        let needed = (size as f64 * least_time * line_rate / (best * time)) as usize;
        let needed = format_size(needed.checked_next_power_of_two().unwrap_or(needed));
        return not_judged(&format!("because it takes sizes of {needed} or more to saturate {link}"));
    }
    let above = match best > *line_rate && latency.subject.benchmark.name() == "allreduce" {
        true => "; that is possible, because a tree or a reduction in the switches moves less data than a ring",
        false => "",
    };
    let (share, most, best) = (100.0 * best / line_rate, rate(*line_rate), rate(best));
    let finding = is_low.then(|| CurveFinding {
        title: "busbw far below the line rate".into(),
        evidence: format!("The best busbw is {best}, at {size} B, but the line rate of {link} is {most}."),
        causes: nccl_causes::low_busbw_causes(size, context),
    });
    let reached = format!("{share:.0}% of the {most} of {link}, with a busbw of {best} at {size} B{above}");
    BusbwCheck { reached: Some(reached), why_not_judged: None, finding }
}

fn min_fraction(series: &ResultSeries) -> f64 {
    let name = series.subject.benchmark.name();
    let has_bytes = |datatype| ["int8", "uint8", "f8e4m3", "f8e5m2"].contains(&datatype);
    let reduces_bytes = name.contains("reduce") && series.fact(Fact::Datatype).is_some_and(has_bytes);
    min_busbw_fraction(name, reduces_bytes, series.tables[0].nccl.bottleneck)
}

/// Returns the fraction of the line rate that the busbw of the collective `name` exceeds on a healthy machine.
pub fn min_busbw_fraction(name: &str, reduces_bytes: bool, bottleneck: Option<LinkKind>) -> f64 {
    let is_direct = ["alltoall", "gather", "scatter", "sendrecv"].contains(&name);
    match bottleneck {
        Some(LinkKind::Nvlink | LinkKind::Nics) if is_direct || reduces_bytes => MIN_FRACTION_IF_GPU_BOUND,
        Some(LinkKind::Nvlink | LinkKind::Nics) => MIN_FRACTION,
        _ => MIN_FRACTION_OF_PCIE,
    }
}
