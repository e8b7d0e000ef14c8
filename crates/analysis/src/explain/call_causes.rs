//! Lists the likely causes of an anomaly in the curve of a collective or a one-sided call.

use ferrybench_record::NoteCode;
use ferrybench_record::labels::{SYNCHRONIZATION, WINDOW_CREATION};
use itertools::{Itertools, chain};

use super::algorithms::algorithm_cause;
use super::anomalies::Anomaly;
use super::causes::CauseKind::{self, *};
use super::causes::{LikelyCause, MIN_CACHE_BYTES, TCP_STALL_US, disabled_feature_causes};
use super::run_context::RunContext;
use crate::call_command;

/// Returns the possible causes of an anomaly, with the most likely first.
pub(super) fn likely_causes(anomaly: Anomaly, context: &RunContext) -> Vec<LikelyCause> {
    let (on_gpu, may_be_remote) =
        (context.may_use_gpu() && context.0.subject.benchmark.has_size(), context.may_be_inter_node());
    let is_unplaced = !context.is_ferrybench_run();
    let (sizes, is_step, suspected) = match anomaly {
        Anomaly::RateDrop { before, after } => (
            [before.size, after.size],
            true,
            vec![
                (ProtocolSwitch, true),
                (Tcp, may_be_remote && after.time - before.time >= TCP_STALL_US),
                (Cache, context.may_use_host() && after.size >= MIN_CACHE_BYTES),
                (Noise, true),
            ],
        ),
        Anomaly::Inversion { last, faster, .. } => {
            ([last.size, faster.size], true, vec![(ProtocolSwitch, true), (Noise, true)])
        }
        Anomaly::FixedCost { first, .. } => (
            [first; 2],
            false,
            vec![
                (TimeSlicing, on_gpu && is_unplaced && context.may_be_time_sliced()),
                (Tcp, may_be_remote),
                (CpuContention, !context.shares_cpu()),
            ],
        ),
        Anomaly::LowPlateau { longest: point, .. }
        | Anomaly::BelowLineRate { longest: point, .. }
        | Anomaly::ImplausibleLatency { longest: point, .. }
        | Anomaly::AboveLineRate { best: point, .. } => {
            ([point.size; 2], false, vec![(Tcp, may_be_remote), (CpuContention, !context.shares_cpu())])
        }
    };
    let option = context.size_option(sizes[0], sizes[1]);
    let fitting = |kinds: &[(CauseKind, bool)]| Vec::from_iter(kinds.iter().filter(|kind| kind.1).map(|kind| kind.0));
    let describe = |kinds: &[(CauseKind, bool)]| fitting(kinds).into_iter().map(|kind| kind.describe(sizes, context));
    let known = [(CpuContention, context.shares_cpu()), (TimeSlicing, on_gpu && context.is_time_sliced())];
    let has_stragglers = context.0.has_note(|code| matches!(code, NoteCode::Stragglers { .. }));
    let with_staging =
        fitting(&[&suspected[..], &[(Staging, on_gpu), (SmallMessageCopy, on_gpu && !is_step)]].concat());
    let specific = match context.0.subject.benchmark.is_collective() {
        true if is_step => Vec::from_iter(algorithm_cause(&option, context)),
        true => Vec::from_iter((has_stragglers || is_unplaced).then(|| slow_rank_cause(&option, context))),
        false if is_step => Vec::new(),
        false => one_sided_causes(&option, context),
    };
    chain!(
        describe(&known),
        disabled_feature_causes(anomaly, &with_staging, sizes, context),
        specific,
        on_gpu.then(|| device_buffer_cause(&option, context)),
        describe(&suspected),
    )
    .collect()
}

/// Returns the causes of a rank that the others keep waiting for. `sizes` is an option.
pub(super) fn straggler_causes(sizes: &str, context: &RunContext) -> Vec<LikelyCause> {
    let busy = LikelyCause {
        description: "That rank shares its core with another rank or with another process.".into(),
        command: "ps -eo psr,pcpu,comm --sort=-pcpu | head".into(),
        interpretation: "Run this on that host during the benchmark. It lists the busiest processes with their CPUs.",
    };
    let slow_node = LikelyCause {
        description: "That node has a slow link, GPU or CPU.".into(),
        command: format!("{}ferry matrix", context.launcher()),
        interpretation: "This measures every pair of ranks, and names a rank that is slow with most of its partners.",
    };
    let role = LikelyCause {
        description: "The algorithm gives that rank more work than the others.".into(),
        command: context.rerun_command(sizes),
        interpretation: "Run this with the hosts in another order. If this is the cause, the same rank is named on another host.",
    };
    vec![busy, slow_node, role]
}

fn slow_rank_cause(sizes: &str, context: &RunContext) -> LikelyCause {
    LikelyCause {
        description: "One rank is slow, and the others wait for it in every call.".into(),
        command: context.rerun_command(&format!("-f {sizes}")),
        interpretation: "This prints the times of the fastest and the slowest rank. ferrybench also names a straggler with its host.",
    }
}

fn device_buffer_cause(sizes: &str, context: &RunContext) -> LikelyCause {
    LikelyCause {
        description: "The MPI library stages device buffers through host memory, as many do for reductions and atomic operations.".into(),
        command: context.launcher() + &call_command::program_with_buffers(context.0, sizes, "H H"),
        interpretation: "This uses host buffers. If they are fast at these sizes, the fault is in how the library accesses GPU memory.",
    }
}

fn one_sided_causes(sizes: &str, context: &RunContext) -> Vec<LikelyCause> {
    let subject = context.0.subject;
    let differs = |key, fastest| subject.param(key).is_some_and(|value| value != fastest);
    let synchronization = (differs(SYNCHRONIZATION, "flush") && subject.benchmark.name() != "put_bibw").then(|| LikelyCause {
        description: "The synchronization takes longer than the transfer.".into(),
        command: context.rerun_command(&format!("-s flush {sizes}")),
        interpretation: "This locks the window once and only flushes it. If this is the cause, the cost disappears.",
    });
    let window = (differs(WINDOW_CREATION, "allocate") && !context.uses_gpu()).then(|| LikelyCause {
        description: "The library cannot use shared memory or registered memory for a window that it did not allocate."
            .into(),
        command: context.rerun_command(&format!("-w allocate {sizes}")),
        interpretation: "This lets the library allocate the window. If this is the cause, these sizes become fast.",
    });
    let pt2pt = if subject.benchmark.name().ends_with("bw") { "bw" } else { "latency" };
    let emulation = context.non_cuda_accelerator().is_none().then(|| LikelyCause {
        description: "The library implements one-sided calls with messages that the target has to process, and not with RDMA.".into(),
        command: ["mpirun -np 2 ferry", pt2pt, "--transport mpi", sizes, &context.buffers()].iter().filter(|words| !words.is_empty()).join(" "),
        interpretation: "This measures messages on the same path. If they are much faster, the fault is in the one-sided \
            component, which OMPI_MCA_osc selects in Open MPI.",
    });
    chain!(synchronization, window, emulation).collect()
}
