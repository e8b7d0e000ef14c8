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
                (PathSwitch, context.builtin_transport(before.size) != context.builtin_transport(after.size)),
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
                (PathSwitch, context.builtin_transport(last.size) != context.builtin_transport(faster.size)),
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
/// If the run is known to have set such a variable, the caller lists that before any inferred cause.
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
    let direct = if context.non_cuda_accelerator().is_some() { "RDMA to GPU memory" } else { "GPUDirect RDMA" };
    let description = match feature {
        MpiFeature::Rdma => format!("The messages go over TCP, because {assignment} allows no RDMA transport."),
        MpiFeature::GpuDirect => {
            format!("{direct} is disabled by {assignment}, so device messages are staged through host memory.")
        }
        MpiFeature::GdrCopy => {
            format!("{assignment} excludes GDRCopy (gdr_copy), so each small device message needs a cudaMemcpy.")
        }
        MpiFeature::Ipc => format!(
            "{assignment} excludes CUDA IPC, so messages between the GPUs of a node are staged through host memory."
        ),
        MpiFeature::RegistrationCache => {
            format!(
                "The registration cache is disabled by {assignment}, so the buffer is registered again for \
                every message."
            )
        }
    };
    let program = context.mpi_program_command(&format!("-m {low}:{high}"));
    let command = format!("{}env -u {name} {program}", context.launcher());
    let interpretation = "This runs without that setting. If the setting is the cause, these sizes become fast.";
    Cause { description, command, interpretation }
}

/// Returns the cause for a run whose MPI library warned that it cannot use the fast network.
pub(super) fn tcp_fallback_cause(context: &RunContext) -> Cause {
    Cause { description: "The MPI library has fallen back to TCP.".into(), ..Tcp.describe([0; 2], context) }
}

/// Returns the cause for a run that aborted after size `last`, or before its first row if `last` is `None`.
pub(super) fn abort_cause(last: Option<usize>, context: &RunContext) -> Cause {
    let next = last.map_or(1, |last| last.saturating_mul(2).max(1));
    Cause {
        description: "A rank died or hung, or the job was killed.".into(),
        command: context.rerun_command(&format!("-m {}:{next}", last.unwrap_or(next))),
        interpretation: "If it aborts again, the fault is in the path that these sizes use. If not, check the job's \
            resource limits.",
    }
}

/// Returns the causes of a fixed `cost` per message, with the most likely first, and whether each can apply to this
/// run.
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
    let interpretation = "This identifies the kind of corruption.";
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
                "Two ranks on one GPU are time-sliced, which costs about 150 µs per switch. Use MPS or a second GPU."
                    .into(),
                format!("nvidia-cuda-mps-control -d && {}", context.rerun_command(&sizes)),
                "If this is the cause, the cost disappears. Stop MPS afterward with `echo quit | \
                 nvidia-cuda-mps-control`.",
            ),
            NoGpuDirect => (
                "The MPI library was built without GPUDirect support, or has it disabled.".into(),
                context.launch_command(&sizes),
                "This runs without MPI. If it is fast between two GPUs, the fault is in the MPI library; if not, \
                 its header shows what the node lacks.",
            ),
            Registration => (
                "The MPI library registers memory for every message, as it does when its registration cache is \
                 disabled."
                    .into(),
                format!(
                    "{launcher}strace -c -e trace=ioctl {}",
                    context.mpi_program_command(&format!("-m {low}:{low} -i 1000"))
                ),
                "If this is the cause, the number of ioctl calls grows in proportion to -i.",
            ),
            OtherGpuProcess => (
                "Another process is using the GPU, so messages wait for a time slice.".into(),
                doctor,
                "This counts the other processes on each GPU.",
            ),
            CpuContention => (
                "The ranks share a core with each other or with other processes, so messages wait for the scheduler."
                    .into(),
                context.rerun_command(&format!("-z {sizes}")),
                "The header lists the cores and warns if one is shared. Other processes show up as high tail \
                 percentiles.",
            ),
            Tcp => (
                "The messages go over TCP, or the network is slow or spans a long distance.".into(),
                doctor,
                "This tests RDMA between the nodes, and reports why if it fails. If RDMA works, some setting has \
                 selected TCP.",
            ),
            PathSwitch => {
                let [short, long] = [low, high].map(|size| context.builtin_transport(size).unwrap_or("auto"));
                let run = |path| context.launch_command(&format!("--transport {path} {sizes}"));
                (
                    format!(
                        "The path switches from {short} to {long} at this size, and one of the two is slow on \
                        this machine."
                    ),
                    format!("{}; {}", run(short), run(long)),
                    "Each command measures one path at both sizes.",
                )
            }
            ProtocolSwitch => (
                "The MPI library switches protocol at this size, for example from eager to rendezvous, and the \
                 threshold does not suit this machine."
                    .into(),
                format!("{launcher}env UCX_PROTO_INFO=y {}", context.mpi_program_command(&sizes)),
                "UCX prints its protocol for each size. If the step moves with UCX_RNDV_THRESH or \
                 MV2_IBA_EAGER_THRESHOLD, this is the cause.",
            ),
            GpuDirectThreshold => (
                "Larger messages switch from GPUDirect to staging, or stay on GPUDirect over a PCIe path where it \
                 is slow."
                    .into(),
                format!("{launcher}ferry suite --out suite --buffers '{}' {sizes}", context.buffers()),
                "This measures every path at these sizes.",
            ),
            Cache => (
                "The buffers no longer fit in a CPU cache.".into(),
                "lscpu --caches".into(),
                "If this is the cause, the step is near the size of a cache or half of it, and is normal for the \
                 hardware.",
            ),
            SmallMessageCopy => (
                "The MPI library copies each small device message with cudaMemcpy, as it does without GDRCopy.".into(),
                doctor,
                "This tests GDRCopy and reports what is missing.",
            ),
            Noise => (
                "Other load on the machine disturbed these sizes.".into(),
                context.rerun_command(&format!("--repeat 5 {sizes}")),
                "If this is the cause, the repeats differ from each other.",
            ),
            Staging => (
                "The data is staged through host memory, in chunks that do not saturate the link.".into(),
                context.launch_command(&sizes),
                "This uses the best available path, and its header explains why a faster one cannot be used.",
            ),
            Pageable => (
                "The host buffers are pageable, so the CPU makes an extra copy of the data.".into(),
                context.same_path_command(&format!("--host-memory pinned {sizes}")),
                "If this is the cause, the bandwidth approaches the line rate.",
            ),
            DegradedLink => (
                "A link on the path has a lower width or speed than it should, or is shared.".into(),
                doctor,
                "This reads the width and speed of every PCIe link and HCA port.",
            ),
            IndirectPcieRoute => (
                "The data takes an indirect route: between sockets, or through the root complex because of ACS or \
                 an IOMMU."
                    .into(),
                doctor,
                "This shows the PCIe topology, and the state of ACS and the IOMMU.",
            ),
            EarlyCompletion => (
                "The timer stops before the data arrives, because the copy is not synchronized or messages on one \
                 buffer are merged."
                    .into(),
                context.rerun_command(&format!("-c {sizes}")),
                "This gives each message its own slot, and validates it as soon as it is reported complete.",
            ),
            WrongLineRate => (
                "The data does not use only that link, or a virtual device reports a speed that it does not enforce."
                    .into(),
                doctor,
                "This lists every link between the GPUs and the HCAs.",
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
    let by_host = "If host buffers are fast at these sizes, the fault is in how the MPI library accesses GPU memory.";
    let (description, command, interpretation) = match cause_kind {
        NoGpuDirect => (
            "The MPI library or the NIC cannot access GPU memory directly, so each message is staged.",
            on_host,
            by_host,
        ),
        GpuDirectThreshold | Staging => ("Large messages are staged through host memory.", on_host, by_host),
        SmallMessageCopy => (
            "The MPI library copies small device messages with a slower method than larger ones.",
            format!("{launcher}env UCX_PROTO_INFO=y {osu}"),
            "UCX prints the protocol and the copy method for each size.",
        ),
        OtherGpuProcess => (
            "Another process is using the GPU, so messages wait for a time slice.",
            if is_rocm { "rocm-smi --showpids" } else { "xpu-smi ps" }.into(),
            "This lists the processes on each GPU.",
        ),
        CpuContention => (
            "The ranks share a core with each other or with other processes, so messages wait for the scheduler.",
            format!("{launcher}grep Cpus_allowed_list /proc/self/status"),
            "This prints the CPUs that each rank may use.",
        ),
        Noise => (
            "Other load on the machine disturbed these sizes.",
            format!("{launcher}{osu}"),
            "If this is the cause, the results change from run to run.",
        ),
        EarlyCompletion => (
            "The timer stops before the data arrives, because the copy is not synchronized.",
            context.rerun_command(&format!("-c {sizes}")),
            "If this is the cause, validation fails, or the time grows with the size.",
        ),
        _ => return None,
    };
    Some(Cause { description: description.into(), command, interpretation })
}
