//! Rules about the outcomes of the transport trials: corruption, failures, GDRCopy and MPI.

use itertools::Itertools;

use super::Severity::{Fault, Note, Unknown, Warning};
use super::{Case, Finding};
use crate::facts::{Module, Outcome, Trial};

const MPI: &str = "mpi";

/// Reports built-in transports that failed or delivered wrong data, unusable TCP, and probes or trials that ended
/// early.
pub(super) fn failures(case: &Case) -> Option<Vec<Finding>> {
    let launcher = if case.is_launched() { "under the launcher " } else { "" };
    let failed = case.trials.iter().filter(|trial| trial.transport != MPI).filter_map(|Trial { transport, buffers, outcome, detail, .. }| match outcome {
        Outcome::WrongData => Some(Fault.finding(
            format!("{transport} delivers wrong data between {buffers} buffers"),
            detail,
            format!("Run `ferry verify` {launcher}to learn what kind of corruption it is. Trust no result over that path."),
        )),
        Outcome::Broke => Some(Fault.finding(format!("{transport} breaks between {buffers} buffers"), detail, "The kernel's log may say more.")),
        _ => None,
    });
    let unreachable = case.refused("tcp", |_| true).map(|trial| match case.facts.is_between_nodes(trial) {
        true => Fault.finding(
            "TCP cannot be used between two nodes",
            &trial.detail,
            "If they do not reach each other, check their firewalls and routes.",
        ),
        false => Warning.finding("tcp cannot be tried within the node", &trial.detail, ""),
    });
    let interrupted = case.rank.devices.interrupted.iter().map(|how| {
        Fault.finding(
            "the examination crashed or hung",
            how,
            "Check that driver, and the kernel's log. If it is only slow, raise --timeout.",
        )
    });
    let cut =
        case.facts.error.iter().map(|why| Fault.finding("the trials were cut short", why, "Check that rank's node."));
    Some(failed.chain(unreachable).chain(interrupted).chain(cut).collect())
}

pub(super) fn gdrcopy(case: &Case) -> Option<Vec<Finding>> {
    case.rank.own_gpu()?;
    if !case.works("staged") && !case.works("gdrcopy") {
        return Some(vec![Unknown.finding(
            "whether GDRCopy works",
            "No two ranks could stage a message, which its trial takes.",
            "",
        )]);
    }
    let findings =
        case.refused("gdrcopy", |rank| rank.own_gpu().is_some()).map(|trial| match case.rank.system.gdrdrv {
            Some(Module::Loaded | Module::Installed) => Warning.finding(
                "GDRCopy is installed, but cannot be used",
                &trial.detail,
                "It takes libgdrapi.so.2 on the library path, `modprobe gdrdrv`, and access to /dev/gdrdrv.",
            ),
            _ => Note.finding(
                "there is no GDRCopy, so a short device message that is staged costs several µs more",
                &trial.detail,
                "Install GDRCopy and its kernel module.",
            ),
        });
    Some(findings.collect())
}

/// Reports MPI trials that failed. The built-in transports are the control experiment: if they work and MPI does not,
/// the fault is in the MPI library and not in the machine.
pub(super) fn mpi(case: &Case) -> Option<Vec<Finding>> {
    let tells_pointers = case.rank.devices.pointers.as_ref().is_some_and(|tried| tried.error.is_none());
    let control = |buffers: &str| {
        let ours = case.trials.iter().filter(|trial| trial.transport != MPI && trial.buffers == buffers);
        let is_sound =
            ours.clone().all(|trial| trial.outcome <= Outcome::Unavailable) && (buffers == "H H" || tells_pointers);
        let working =
            ours.filter(|trial| trial.outcome == Outcome::Works).map(|trial| &trial.transport).unique().join(", ");
        let pointers =
            if buffers == "H H" { "Our" } else { "The driver tells device pointers from host pointers, and our" };
        (is_sound && !working.is_empty())
            .then(|| format!("{pointers} own paths work between {buffers} buffers ({working})."))
    };
    if case.facts.trials.iter().all(|trial| trial.transport != MPI || trial.outcome == Outcome::Untried) {
        return Some(vec![Note.finding(
            "if an MPI fails in cudaMemcpy, or takes a device pointer for a host pointer, the fault is in the MPI",
            control("D D")?,
            "Use an MPI that was built with CUDA, and switch that on. `mpirun -np 2 ferry doctor` tries it.",
        )]);
    }
    let has_started = case.tried(MPI).any(|trial| trial.outcome != Outcome::Unavailable);
    let is_first = |trial: &&Trial| std::ptr::eq(case.rank, &case.facts.ranks[trial.ranks[0]]);
    let findings = case.tried(MPI).filter(is_first).filter_map(|trial| {
        let has_gpus = trial.ranks.iter().all(|&rank| case.facts.ranks[rank].own_gpu().is_some());
        let (severity, what) = match (trial.outcome, trial.buffers.as_str()) {
            (Outcome::Works | Outcome::Untried, _) => return None,
            (Outcome::Unavailable, "H H") => (Warning, "cannot be started"),
            (Outcome::Unavailable, _) if has_gpus && has_started => (Warning, "does not take device memory"),
            (Outcome::Unavailable, _) => return None,
            (Outcome::Broke, _) => (Fault, "breaks"),
            (Outcome::WrongData, _) => (Fault, "delivers wrong data"),
        };
        let control = control(&trial.buffers).map(|control| format!(" {control} So the fault is in the MPI."));
        let fix = match trial.buffers.as_str() {
            _ if trial.outcome == Outcome::WrongData => "`ferry verify --transport mpi` says what kind of corruption it is, and --vary under which settings.",
            "H H" => "Check that the library belongs to the launcher, or name it with --mpi-library.",
            _ => "Use an MPI that was built with CUDA, and switch that on: MV2_USE_CUDA, MPICH_GPU_SUPPORT_ENABLED or I_MPI_OFFLOAD.",
        };
        Some(severity.finding(format!("the MPI {what} ({})", trial.buffers), format!("{}.{}", trial.detail, control.unwrap_or_default()), fix))
    });
    Some(findings.collect())
}
