//! Lists the likely causes of each anomaly, each with a command that confirms it or rules it out.

use ferrybench_record::PathKind;

use super::anomalies::{Anomaly, SLOW_LATENCY_US};
use super::disabled_features;
use super::disabled_features::{DisablingVariable, MpiFeature};
use super::fit::FittedCurve;
use super::run_context::RunContext;
use crate::table::{Accelerator, UNKNOWN};

/// The time in microseconds that a message takes if it has to wait for its process's time slice on a GPU.
const TIME_SLICE_US: std::ops::RangeInclusive<f64> = 100.0..=400.0;

/// The size in bytes of the smallest CPU cache.
const MIN_CACHE_BYTES: usize = 32 << 10;
/// The largest slowdown that outgrowing a CPU cache can explain.
const MAX_CACHE_SLOWDOWN: f64 = 10.0;
/// An added delay, in microseconds, that suggests a wait for a TCP timer.
const TCP_STALL_US: f64 = 10_000.0;

/// A possible cause of a finding, and the command that tests for it.
pub struct Cause {
    pub description: String,
    pub command: String,
    /// How to interpret the output of the command.
    pub interpretation: &'static str,
}

/// The causes that can be inferred from a curve. [`CauseKind::describe`] has the explanation of each.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CauseKind {
    TimeSlicing,
    NoGpuDirect,
    Registration,
    OtherGpuProcess,
    CpuContention,
    Tcp,
    PathSwitch,
    ProtocolSwitch,
    GpuDirectThreshold,
    Cache,
    SmallMessageCopy,
    Noise,
    Staging,
    Pageable,
    DegradedLink,
    IndirectPcieRoute,
    EarlyCompletion,
    WrongLineRate,
}

use CauseKind::*;

/// Returns the possible causes of an anomaly, with the most likely first.
pub(super) fn likely_causes(anomaly: Anomaly, curve: &FittedCurve, context: &RunContext) -> Vec<Cause> {
    let (is_mpi, on_gpu) = (context.is_mpi(), context.may_use_gpu());
    let (sizes, candidates) = match anomaly {
        Anomaly::FixedCost { cost, .. } => {
            let size = curve.points[0].size.max(8);
            ([size; 2], fixed_cost_candidates(cost, curve, context))
        }
        Anomaly::RateDrop { before, after } => {
            let fits_cache = after.size >= MIN_CACHE_BYTES && before.rate < MAX_CACHE_SLOWDOWN * after.rate;
            let candidates = vec![
                (PathSwitch, context.native_path(before.size) != context.native_path(after.size)),
                (ProtocolSwitch, is_mpi),
                (GpuDirectThreshold, on_gpu && !context.is_managed()),
                (Tcp, after.time - before.time >= TCP_STALL_US && context.may_be_inter_node()),
                (Cache, context.may_use_host() && fits_cache),
                (Noise, true),
            ];
            ([before.size, after.size], candidates)
        }
        Anomaly::Inversion { last, faster, .. } => (
            [last.size, faster.size],
            vec![
                (TimeSlicing, context.is_time_sliced() && last.time >= TIME_SLICE_US.start() / 10.0),
                (PathSwitch, context.native_path(last.size) != context.native_path(faster.size)),
                (Registration, is_mpi && last.time >= *TIME_SLICE_US.end()),
                (SmallMessageCopy, is_mpi && on_gpu),
                (ProtocolSwitch, is_mpi),
                (Noise, true),
            ],
        ),
        Anomaly::BelowLineRate { longest, .. } => (
            [longest.size; 2],
            vec![
                (CpuContention, context.shares_cpu()),
                (Tcp, context.is_over_tcp(longest.size)),
                (Pageable, on_gpu && context.is_pageable()),
                (
                    Staging,
                    on_gpu
                        && (is_mpi
                            || (context.has_path_kind(longest.size, PathKind::Staged) && !context.is_pageable())),
                ),
                (DegradedLink, true),
                (IndirectPcieRoute, on_gpu),
            ],
        ),
        Anomaly::LowPlateau { longest, .. } => {
            ([longest.size; 2], vec![(Tcp, true), (Staging, on_gpu), (CpuContention, true), (DegradedLink, true)])
        }
        Anomaly::ImplausibleLatency { longest, .. } => ([longest.size; 2], vec![(EarlyCompletion, true)]),
        Anomaly::AboveLineRate { best, .. } => ([best.size; 2], vec![(EarlyCompletion, true), (WrongLineRate, true)]),
    };
    let candidates =
        candidates.into_iter().filter(|&(_, fits)| fits).map(|(candidate, _)| candidate).collect::<Vec<_>>();
    let relevant_features =
        relevant_features(anomaly, &candidates, context).into_iter().filter(|&(_, fits)| fits && is_mpi);
    let stated = relevant_features.filter_map(|(feature, _)| {
        let variable = disabled_features::find_disabling_variable(feature, context)?;
        Some(disabled_feature_cause(feature, variable, sizes, context))
    });
    stated.chain(candidates.iter().map(|candidate| candidate.describe(sizes, context))).collect()
}

/// Returns each feature that an environment variable could disable, and whether its absence would explain the anomaly.
/// A variable that the run is known to have set is listed before any inferred cause.
fn relevant_features(anomaly: Anomaly, candidates: &[CauseKind], context: &RunContext) -> [(MpiFeature, bool); 5] {
    let candidates = |any: &[CauseKind]| any.iter().any(|candidate| candidates.contains(candidate));
    let of_short = candidates(&[NoGpuDirect, SmallMessageCopy]) && !matches!(anomaly, Anomaly::LowPlateau { .. });
    let of_long = candidates(&[GpuDirectThreshold, Staging]);
    let may_share_node = !context.is_inter_node() && ["D D", UNKNOWN].contains(&context.0.buffers);
    [
        (MpiFeature::Rdma, candidates(&[Tcp])),
        (MpiFeature::GpuDirect, (of_short || of_long) && context.may_be_inter_node()),
        (MpiFeature::GdrCopy, of_short && context.may_use_cuda() && !context.is_time_sliced()),
        (MpiFeature::Ipc, of_long && context.may_use_cuda() && may_share_node),
        (MpiFeature::RegistrationCache, candidates(&[Registration, ProtocolSwitch])),
    ]
}

fn disabled_feature_cause(
    feature: MpiFeature,
    DisablingVariable { name, assignment }: DisablingVariable,
    [low, high]: [usize; 2],
    context: &RunContext,
) -> Cause {
    let direct = if context.non_cuda_accelerator().is_some() { "RDMA to the GPU's memory" } else { "GPUDirect RDMA" };
    let description = match feature {
        MpiFeature::Rdma => format!("The messages go over TCP, because {assignment} allows no RDMA transport."),
        MpiFeature::GpuDirect => {
            format!("{direct} is switched off by {assignment}, so device messages are staged through host memory.")
        }
        MpiFeature::GdrCopy => {
            format!(
                "{assignment} leaves out GDRCopy (gdr_copy), so each short device message takes a copy by the driver."
            )
        }
        MpiFeature::Ipc => format!(
            "{assignment} leaves out CUDA IPC, so messages between the GPUs of a node are staged through host memory."
        ),
        MpiFeature::RegistrationCache => {
            format!("The registration cache is switched off by {assignment}, so each message registers its buffer.")
        }
    };
    let program = context.mpi_program_command(&format!("-m {low}:{high}"));
    let command = format!("{}env -u {name} {program}", context.launcher());
    let interpretation = "This runs without that setting. If it is the cause, those sizes become fast.";
    Cause { description, command, interpretation }
}

/// Returns the cause for a run whose MPI library warned that it cannot use the fast network.
pub(super) fn tcp_fallback_cause(context: &RunContext) -> Cause {
    Cause { description: "The MPI has fallen back to TCP.".into(), ..Tcp.describe([0; 2], context) }
}

/// Returns the cause for a run that aborted after size `last`, or before its first row if `last` is `None`.
pub(super) fn abort_cause(last: Option<usize>, context: &RunContext) -> Cause {
    let next = last.map_or(1, |last| last.saturating_mul(2).max(1));
    Cause {
        description: "A rank died or hung, or the job was ended from outside.".into(),
        command: context.rerun_command(&format!("-m {}:{next}", last.unwrap_or(next))),
        interpretation: "If it breaks again, the fault is in the path that those sizes take. If not, look at the job's limits.",
    }
}

fn fixed_cost_candidates(cost: f64, curve: &FittedCurve, context: &RunContext) -> Vec<(CauseKind, bool)> {
    let may_be_data = curve.zero_byte_latency.is_none_or(|zero_byte_latency| is_payload_cost(zero_byte_latency, cost));
    let may_be_network =
        curve.zero_byte_latency.is_none_or(|zero_byte_latency| is_network_cost(zero_byte_latency, cost));
    let (is_mpi, on_gpu) = (context.is_mpi(), may_be_data && context.may_use_gpu());
    let fits_time_slice = context.may_be_time_sliced() && curve.benchmark.is_latency() && TIME_SLICE_US.contains(&cost);
    let is_tcp = may_be_network && context.is_over_tcp(curve.points[0].size);
    let is_explained = on_gpu && !is_mpi && context.is_time_sliced();
    vec![
        (CpuContention, context.shares_cpu()),
        (Tcp, is_tcp),
        (TimeSlicing, on_gpu && (context.is_time_sliced() || fits_time_slice)),
        (NoGpuDirect, on_gpu && is_mpi),
        (Registration, may_be_data && is_mpi && (on_gpu || curve.zero_byte_latency.is_some())),
        (OtherGpuProcess, on_gpu && (may_be_network || !is_mpi)),
        (Tcp, may_be_network && !is_tcp && context.may_be_inter_node()),
        (CpuContention, (may_be_network || !is_mpi) && !context.shares_cpu() && !is_explained),
    ]
}

/// Returns whether most of a fixed cost applies only to messages with a payload. A 0 B message crosses the network but
/// touches no buffer. Both times are in microseconds.
pub(super) fn is_payload_cost(zero_byte_latency: f64, cost: f64) -> bool {
    zero_byte_latency < cost / 3.0
}

/// Returns whether a 0 B message is slow too, which points to the network. Both times are in microseconds.
pub(super) fn is_network_cost(zero_byte_latency: f64, cost: f64) -> bool {
    zero_byte_latency >= SLOW_LATENCY_US || !is_payload_cost(zero_byte_latency, cost)
}

pub(super) fn corruption_cause(size: usize, context: &RunContext) -> Cause {
    let transport = if context.is_mpi() { "--transport mpi " } else { "" };
    let command = match context.is_managed() || context.non_cuda_accelerator().is_some() {
        true => context.rerun_command(&format!("-c -m {size}:{size}")),
        false => format!("{}ferry verify {transport}{}", context.launcher(), context.buffers()),
    };
    let interpretation = "It says what kind of corruption it is.";
    Cause { description: "The path corrupts messages.".into(), command, interpretation }
}

impl CauseKind {
    fn describe(self, [low, high]: [usize; 2], context: &RunContext) -> Cause {
        let (sizes, launcher) = (format!("-m {low}:{high}"), context.launcher());
        if let Some(cause) = describe_without_cuda(self, &sizes, context) {
            return cause;
        }
        let doctor = format!("{launcher}ferry doctor");
        let (description, command, interpretation): (String, _, _) = match self {
            TimeSlicing => (
                "Time-slicing: two ranks on one GPU take turns, at about 150 µs a turn. Use MPS, or a second GPU.".into(),
                format!("nvidia-cuda-mps-control -d && {}", context.rerun_command(&sizes)),
                "If it is this, the cost goes. `echo quit | nvidia-cuda-mps-control` ends MPS.",
            ),
            NoGpuDirect => (
                "The MPI was built without GPUDirect support, or has it switched off.".into(),
                context.launch_command(&sizes),
                "This leaves MPI out. If it is fast between two GPUs, the fault is in the MPI; if not, its header says what the node lacks.",
            ),
            Registration => (
                "The MPI makes a registration for every message, as when its registration cache is off.".into(),
                format!("{launcher}strace -c -e trace=ioctl {}", context.mpi_program_command(&format!("-m {low}:{low} -i 1000"))),
                "If it is this, the calls grow in step with -i.",
            ),
            OtherGpuProcess => (
                "Another process is using the GPU, and messages wait for their turn.".into(),
                doctor,
                "It counts the other processes on each GPU.",
            ),
            CpuContention => (
                "The ranks share a core, or other work takes theirs, so messages wait for the scheduler.".into(),
                context.rerun_command(&format!("-z {sizes}")),
                "Its header names the cores and warns of a shared one. Other work shows as a long tail.",
            ),
            Tcp => (
                "The messages go over TCP, or the network is slow or long.".into(),
                doctor,
                "It tries RDMA between the nodes, and says why that cannot be used. If it can, something has chosen TCP.",
            ),
            PathSwitch => {
                let [short, long] = [low, high].map(|size| context.native_path(size).unwrap_or("auto"));
                let run = |path| context.launch_command(&format!("--transport {path} {sizes}"));
                (
                    format!("The path changes there, from {short} to {long}, and one of the two is slow on this machine."),
                    format!("{}; {}", run(short), run(long)),
                    "Each shows one path at both sizes.",
                )
            }
            ProtocolSwitch => (
                "The MPI changes its protocol there, as from eager to rendezvous, at a limit that does not suit this machine."
                    .into(),
                format!("{launcher}env UCX_PROTO_INFO=y {}", context.mpi_program_command(&sizes)),
                "UCX prints its protocol for each size. If the step moves with UCX_RNDV_THRESH or MV2_IBA_EAGER_THRESHOLD, it is this.",
            ),
            GpuDirectThreshold => (
                "Longer messages leave GPUDirect for staging, or keep it where the bus serves it badly.".into(),
                format!("{launcher}ferry suite --out suite --buffers '{}' {sizes}", context.buffers()),
                "It measures every path at those sizes.",
            ),
            Cache => (
                "The buffers outgrow a CPU's cache.".into(),
                "lscpu --caches".into(),
                "If it is this, the step lies near the size of one, or half of that. It is then the hardware's.",
            ),
            SmallMessageCopy => (
                "The MPI moves short device messages by one driver copy each, as it does without GDRCopy.".into(),
                doctor,
                "It tries GDRCopy, and says what is missing.",
            ),
            Noise => (
                "Other work disturbed those sizes.".into(),
                context.rerun_command(&format!("--repeat 5 {sizes}")),
                "If it is this, the repeats disagree.",
            ),
            Staging => (
                "The bytes are staged through host memory, in chunks that do not fill the link.".into(),
                context.launch_command(&sizes),
                "This takes the best path that there is, and its header says why not a better.",
            ),
            Pageable => (
                "The host buffers are pageable, so a CPU copies every byte once more.".into(),
                context.same_path_command(&format!("--host-memory pinned {sizes}")),
                "If it is this, the rate nears the ceiling.",
            ),
            DegradedLink => (
                "A link on the way is narrower or slower than it should be, or is shared.".into(),
                doctor,
                "It reads the width and speed of every PCIe hop and port.",
            ),
            IndirectPcieRoute => (
                "The bytes take a detour: across the sockets, or through the root complex because of ACS or an IOMMU.".into(),
                doctor,
                "It shows the distances, and the state of ACS and the IOMMU.",
            ),
            EarlyCompletion => (
                "The clock stops before the bytes are there, because the copy is not waited for or messages on one buffer are merged.".into(),
                context.rerun_command(&format!("-c {sizes}")),
                "This gives each message a slot of its own, and checks it as soon as it is called complete.",
            ),
            WrongLineRate => (
                "The bytes do not cross that link alone, or a virtual device states a speed that it does not keep to.".into(),
                doctor,
                "It lists every link between the GPUs and adapters.",
            ),
        };
        Cause { description, command, interpretation }
    }
}

/// Returns the text and the command for a cause on an AMD or Intel GPU, where neither NVIDIA's tools nor
/// ferrybench's device buffers are available. Returns `None` if the run used no such GPU, or if the default advice
/// applies to it too.
fn describe_without_cuda(cause_kind: CauseKind, sizes: &str, context: &RunContext) -> Option<Cause> {
    let is_rocm = context.non_cuda_accelerator()? == Accelerator::Rocm;
    let (launcher, osu) = (context.launcher(), context.program_command(sizes));
    let on_host = format!("{launcher}osu_{} {sizes} H H", context.0.subject.benchmark);
    let by_host = "If host buffers are fast at those sizes, the fault is in how the MPI reaches the GPU's memory.";
    let (description, command, interpretation) = match cause_kind {
        NoGpuDirect => (
            "The MPI or the adapter cannot reach the GPU's memory directly, so each message is staged.",
            on_host,
            by_host,
        ),
        GpuDirectThreshold | Staging => ("Long messages are staged through host memory.", on_host, by_host),
        SmallMessageCopy => (
            "The MPI copies short device messages by a slower method than longer ones.",
            format!("{launcher}env UCX_PROTO_INFO=y {osu}"),
            "UCX prints the protocol and the copy method for each size.",
        ),
        OtherGpuProcess => (
            "Another process is using the GPU, and messages wait for their turn.",
            if is_rocm { "rocm-smi --showpids" } else { "xpu-smi ps" }.into(),
            "It lists the processes on each GPU.",
        ),
        CpuContention => (
            "The ranks share a core, or other work takes theirs, so messages wait for the scheduler.",
            format!("{launcher}grep Cpus_allowed_list /proc/self/status"),
            "It prints the CPUs that each rank may use.",
        ),
        Noise => (
            "Other work disturbed those sizes.",
            format!("{launcher}{osu}"),
            "If it is this, the figures change from run to run.",
        ),
        EarlyCompletion => (
            "The clock stops before the bytes are there, because the copy is not waited for.",
            context.rerun_command(&format!("-c {sizes}")),
            "If it is this, the check fails, or the time grows with the size.",
        ),
        _ => return None,
    };
    Some(Cause { description: description.into(), command, interpretation })
}
