//! Rules about the outcomes of the trials (short validated transfers over each transport): corruption, failures,
//! GDRCopy and MPI.

use itertools::Itertools;

use super::finding::DoctorFinding;
use super::finding::Severity::{Fault, Note, Unknown, Warning};
use super::input::{RuleInput, Transport};
use crate::facts::{DEVICE_BUFFERS, ModuleState, TransportTrial, TrialOutcome};

/// Reports built-in (non-MPI) transports that failed or delivered wrong data, unusable TCP, and device probes or trials
/// that ended early.
pub(super) fn check_failures(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let launcher = if input.is_launched() { "under the launcher " } else { "" };
    let failed = input.trials.iter().filter(|trial| !Transport::Mpi.is_used_by(trial)).filter_map(
        |TransportTrial { transport, buffers, outcome, detail, .. }| match outcome {
            TrialOutcome::WrongData => Some(Fault.finding(
                format!("{transport} delivers wrong data between {buffers} buffers"),
                detail,
                format!(
                    "Run `ferry verify` {launcher}to identify the kind of corruption. Do not trust any result from \
                this path."
                ),
            )),
            TrialOutcome::Failed => Some(Fault.finding(
                format!("{transport} fails between {buffers} buffers"),
                detail,
                "Check the kernel log for details.",
            )),
            _ => None,
        },
    );
    let unreachable =
        input.unavailable_trials(Transport::Tcp, |_| true).map(|trial| match input.facts.is_between_nodes(trial) {
            true => Fault.finding(
                "TCP cannot be used between two nodes",
                &trial.detail,
                "If the nodes cannot reach each other, check their firewalls and routes.",
            ),
            false => Warning.finding("tcp cannot be tested within the node", &trial.detail, ""),
        });
    let interrupted = input.rank.devices.interrupted.iter().map(|how| {
        Fault.finding(
            "a check crashed or hung",
            how,
            "Check the software stack of that device, and the kernel log. If it is only slow, raise --timeout.",
        )
    });
    let incomplete = input
        .facts
        .error
        .iter()
        .map(|why| Fault.finding("the test transfers did not finish", why, "Check that rank's node."));
    Some(failed.chain(unreachable).chain(interrupted).chain(incomplete).collect())
}

pub(super) fn check_gdrcopy(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    input.rank.own_gpu()?;
    if !input.works(Transport::Staged) && !input.works(Transport::Gdrcopy) {
        return Some(vec![Unknown.finding(
            "whether GDRCopy works",
            "The test needs two ranks that can stage a message, and no two ranks could.",
            "",
        )]);
    }
    let findings =
        input.unavailable_trials(Transport::Gdrcopy, |rank| rank.own_gpu().is_some()).map(|trial| {
            match input.rank.system.gdrdrv {
                Some(ModuleState::Loaded | ModuleState::Installed) => Warning.finding(
                    "GDRCopy is installed, but cannot be used",
                    &trial.detail,
                    "It needs libgdrapi.so.2 on the library path, `modprobe gdrdrv`, and access to /dev/gdrdrv.",
                ),
                _ => Note.finding(
                    "GDRCopy is not installed, so each small staged device message takes several µs longer",
                    &trial.detail,
                    "Install GDRCopy and its kernel module.",
                ),
            }
        });
    Some(findings.collect())
}

/// Reports MPI trials that failed. The built-in transports are the control experiment: if they work and MPI does not,
/// the fault is in the MPI library and not in the machine.
pub(super) fn check_mpi(input: &RuleInput) -> Option<Vec<DoctorFinding>> {
    let pointer_check_passed = input.rank.devices.pointer_check.as_ref().is_some_and(|tried| tried.error.is_none());
    let control = |buffers: &str| {
        let ours = input.trials.iter().filter(|trial| !Transport::Mpi.is_used_by(trial) && trial.buffers == buffers);
        let is_on_host = ours.clone().all(|trial| trial.is_on_host());
        let is_sound = ours.clone().all(|trial| trial.outcome <= TrialOutcome::Unavailable)
            && (is_on_host || pointer_check_passed);
        let working =
            ours.filter(|trial| trial.outcome == TrialOutcome::Works).map(|trial| &trial.transport).unique().join(", ");
        let pointers =
            if is_on_host { "The" } else { "The driver distinguishes device pointers from host pointers, and the" };
        (is_sound && !working.is_empty())
            .then(|| format!("{pointers} built-in transports work between {buffers} buffers ({working})."))
    };
    if input
        .facts
        .trials
        .iter()
        .all(|trial| !Transport::Mpi.is_used_by(trial) || trial.outcome == TrialOutcome::Untried)
    {
        return Some(vec![Note.finding(
            "if MPI fails in cudaMemcpy, or treats a device pointer as a host pointer, the fault is in the MPI \
             library",
            control(DEVICE_BUFFERS)?,
            "Use an MPI library that was built with CUDA support, and enable that support. `mpirun -np 2 ferry \
             doctor` tests it.",
        )]);
    }
    let has_started = input.trials_of(Transport::Mpi).any(|trial| trial.outcome != TrialOutcome::Unavailable);
    let is_first = |trial: &&TransportTrial| std::ptr::eq(input.rank, &input.facts.ranks[trial.ranks[0]]);
    let findings = input.trials_of(Transport::Mpi).filter(is_first).filter_map(|trial| {
        let has_gpus = trial.ranks.iter().all(|&rank| input.facts.ranks[rank].own_gpu().is_some());
        let (severity, what) = match trial.outcome {
            TrialOutcome::Unavailable if trial.is_on_host() => (Warning, "cannot be initialized"),
            TrialOutcome::Unavailable if has_gpus && has_started => (Warning, "does not accept device memory"),
            TrialOutcome::Works | TrialOutcome::Untried | TrialOutcome::Unavailable => return None,
            TrialOutcome::Failed => (Fault, "fails"),
            TrialOutcome::WrongData => (Fault, "delivers wrong data"),
        };
        let control = control(&trial.buffers).map(|control| format!(" {control} So the fault is in the MPI library."));
        let fix = match trial.outcome {
            TrialOutcome::WrongData => {
                "`ferry verify --transport mpi` identifies the kind of corruption, and \
                --vary finds the settings that cause it."
            }
            _ if trial.is_on_host() => "Check that the library matches the launcher, or specify it with --mpi-library.",
            _ => {
                "Use an MPI library that was built with CUDA support, and enable it: MV2_USE_CUDA, \
                MPICH_GPU_SUPPORT_ENABLED or I_MPI_OFFLOAD."
            }
        };
        Some(severity.finding(
            format!("the MPI library {what} ({})", trial.buffers),
            format!("{}.{}", trial.detail, control.unwrap_or_default()),
            fix,
        ))
    });
    Some(findings.collect())
}
