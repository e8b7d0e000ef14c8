//! Rules about the host's kernel and the job's resource limits: `/dev/shm`, CMA, CPUs and the clock source.

use ferrybench_record::text::count_noun;
use itertools::Itertools;

use super::finding::DoctorFinding;
use super::finding::Severity::{Note, Unknown, Warning};
use super::input::RuleInput;
use crate::facts::RankFacts;
use crate::format::format_size;

/// The free space in `/dev/shm` below which the doctor warns. MPI and NCCL use tens of MiB per rank.
const MIN_FREE_SHM_BYTES: u64 = 512 << 20;
/// The clock sources that need a system call to read, which takes about a microsecond or more.
const SLOW_CLOCKS: [&str; 4] = ["hpet", "acpi_pm", "jiffies", "refined-jiffies"];
const NO_CMA: &str = "ranks cannot read each other's memory (CMA), so MPI fails or copies large messages twice";

pub(super) fn check_shm(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let fix =
        "Enlarge it with --shm-size=1g or --ipc=host for a container, or delete the files that old jobs left there.";
    Some(Vec::from_iter(match input.rank.system.shm_free_bytes {
        Some(MIN_FREE_SHM_BYTES..) => None,
        Some(free) => Some(Warning.finding(
            format!("/dev/shm has only {} free", format_size(free)),
            "MPI or NCCL dies with a bus error if it runs out of space there. The built-in transports do not use it.",
            fix,
        )),
        None => Some(Warning.finding(
            "/dev/shm is missing, or cannot be read",
            "Most MPI libraries need it within a node.",
            "Mount a tmpfs there.",
        )),
    }))
}

/// Reports that one rank cannot read another's memory with CMA, and the likely cause.
pub(super) fn check_cma(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let system = &input.rank.system;
    if input.differing_namespaces().iter().any(|kind| ["pid", "user"].contains(kind)) {
        let fix = "Let the ranks share these namespaces, or make MPI copy through shared memory, for example with \
            UCX_TLS=^cma.";
        return Some(vec![Warning.finding(NO_CMA, "The ranks are in different PID or user namespaces.", fix)]);
    }
    let Some(tried) = &input.rank.devices.cma else {
        return Some(vec![Unknown.finding(
            "whether ranks can read each other's memory (CMA)",
            "It could not be tested.",
            "",
        )]);
    };
    let (severity, cause, fix) = match system.ptrace_scope {
        Some(1) => (
            Note,
            "Yama's ptrace_scope is 1, which Open MPI and UCX work around with PR_SET_PTRACER.",
            "If MPI reports \"Operation not permitted\", run `sysctl kernel.yama.ptrace_scope=0`.",
        ),
        Some(2..) => (
            Warning,
            "Yama's ptrace_scope is 2 or more.",
            "Set kernel.yama.ptrace_scope to 0. If it is 3, that requires a reboot.",
        ),
        _ if system.has_seccomp => {
            (Warning, "A seccomp filter is active.", "Start the container with --cap-add SYS_PTRACE.")
        }
        _ => (
            Warning,
            "The kernel or a security module forbids it.",
            "Make MPI copy through shared memory, for example with UCX_TLS=^cma.",
        ),
    };
    Some(Vec::from_iter(
        tried.error.as_ref().map(|error| severity.finding(NO_CMA, format!("process_vm_readv: {error}. {cause}"), fix)),
    ))
}

/// Reports oversubscribed cores, a low CPU quota, a governor other than `performance`, and a slow clock source.
pub(super) fn check_cpus(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let cpus = &input.rank.cpus;
    let ranks = if input.is_launched() { input.machine_ranks.len() } else { 2 };
    let cores = input.machine_ranks.iter().flat_map(|rank| &rank.cpus.usable_cores).unique().count();
    let ranks_with_same_cores =
        input.machine_ranks.iter().filter(|other| other.cpus.usable_cores == cpus.usable_cores).count();
    let (ranks_here, cores_here) = if ranks_with_same_cores > cpus.usable_cores.len() {
        (ranks_with_same_cores, cpus.usable_cores.len())
    } else {
        (ranks, cores)
    };
    let shares_container = |rank: &&RankFacts| {
        rank.node_id() == input.rank.node_id() && rank.system.namespaces == input.rank.system.namespaces
    };
    let in_container = input.machine_ranks.iter().copied().filter(shares_container).count();
    let findings = [
        (ranks_here > cores_here && cores_here > 0).then(|| {
            Warning.finding(
                format!("{ranks_here} ranks share {}", count_noun(cores_here, "core")),
                "Ranks busy-poll, so those that share a core wait for the scheduler.",
                "Give each rank its own core: srun --cpus-per-task with --hint=nomultithread, or mpirun --map-by \
                 core.",
            )
        }),
        cpus.quota.filter(|&quota| quota < if input.is_launched() { in_container as f64 } else { 2.0 }).map(|quota| {
            let evidence =
                "A rank that busy-polls exhausts the quota, and is then throttled for the rest of each period.";
            Warning.finding(
                format!("a cgroup limits the CPU time to {quota:.1} CPUs"),
                evidence,
                "Raise or remove the CPU limit.",
            )
        }),
        cpus.governor.as_ref().filter(|&governor| governor != "performance").map(|governor| {
            let evidence = "The first sizes of a run may be slower, and results vary more between runs.";
            Note.finding(
                format!("the CPU frequency governor is {governor}"),
                evidence,
                "Run `cpupower frequency-set -g performance`.",
            )
        }),
        cpus.clock_source.as_ref().filter(|clock| SLOW_CLOCKS.contains(&clock.as_str())).map(|clock| {
            let fix = "Check the kernel log for why the TSC is not used. A firmware update often fixes this.";
            Warning.finding(
                format!("the clock source is {clock}"),
                "Reading this clock takes about as long as sending a small message.",
                fix,
            )
        }),
    ];
    Some(findings.into_iter().flatten().collect())
}
