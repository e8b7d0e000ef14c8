//! Advice for OSU runs on AMD or Intel GPUs, where neither NVIDIA's tools nor ferrybench's device buffers are
//! available.

use super::causes::{Cause, CauseKind};
use super::run_context::RunContext;
use crate::table::Accelerator;

/// Returns the text and the command for a cause on an AMD or Intel GPU. Returns `None` if the run used no such GPU, or
/// if the default advice applies to it too.
pub(super) fn describe(cause_kind: CauseKind, sizes: &str, context: &RunContext) -> Option<Cause> {
    let is_rocm = context.non_cuda_accelerator()? == Accelerator::Rocm;
    let (launcher, osu) = (context.launcher(), context.program_command(sizes));
    let on_host = format!("{launcher}osu_{} {sizes} H H", context.0.subject.benchmark);
    let by_host = "If host buffers are fast at those sizes, the fault is in how the MPI reaches the GPU's memory.";
    let (description, command, interpretation) = match cause_kind {
        CauseKind::NoGpuDirect => (
            "The MPI or the adapter cannot reach the GPU's memory directly, so each message is staged.",
            on_host,
            by_host,
        ),
        CauseKind::GpuDirectThreshold | CauseKind::Staging => {
            ("Long messages are staged through host memory.", on_host, by_host)
        }
        CauseKind::SmallMessageCopy => (
            "The MPI copies short device messages by a slower method than longer ones.",
            format!("{launcher}env UCX_PROTO_INFO=y {osu}"),
            "UCX prints the protocol and the copy method for each size.",
        ),
        CauseKind::OtherGpuProcess => (
            "Another process is using the GPU, and messages wait for their turn.",
            if is_rocm { "rocm-smi --showpids" } else { "xpu-smi ps" }.into(),
            "It lists the processes on each GPU.",
        ),
        CauseKind::CpuContention => (
            "The ranks share a core, or other work takes theirs, so messages wait for the scheduler.",
            format!("{launcher}grep Cpus_allowed_list /proc/self/status"),
            "It prints the CPUs that each rank may use.",
        ),
        CauseKind::Noise => (
            "Other work disturbed those sizes.",
            format!("{launcher}{osu}"),
            "If it is this, the figures change from run to run.",
        ),
        CauseKind::EarlyCompletion => (
            "The clock stops before the bytes are there, because the copy is not waited for.",
            context.rerun_command(&format!("-c {sizes}")),
            "If it is this, the check fails, or the time grows with the size.",
        ),
        _ => return None,
    };
    Some(Cause { description: description.into(), command, interpretation })
}
