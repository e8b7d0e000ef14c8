//! Launchers that offer neither PMI-1 nor PMIx, or that were told not to.
//!
//! A copy that took itself for the only one would start its own rank 1, and report a figure from within one node for a
//! job that was meant for two. So it joins the others through their MPI, or refuses to run.

use super::{Job, Service, Variables};

struct Other {
    kind: &'static str,
    /// Set in each task, and not in the job script or the allocation's shell.
    variable: &'static str,
    /// Any of these holds the number of tasks, or an upper bound.
    sizes: &'static [&'static str],
    /// Whether an MPI with MPICH's ABI can talk to it. Then `variable` holds the rank.
    has_mpi: bool,
}

const fn with_mpi(kind: &'static str, variable: &'static str, sizes: &'static [&'static str]) -> Other {
    Other { kind, variable, sizes, has_mpi: true }
}

const fn without_mpi(kind: &'static str, variable: &'static str, sizes: &'static [&'static str]) -> Other {
    Other { kind, variable, sizes, has_mpi: false }
}

const UNNAMED: &str = "a launcher";
/// Flux sets these variables too, for Cray MPICH.
const PALS: Other = with_mpi("Cray PALS", "PALS_RANKID", &["FLUX_JOB_SIZE", "PMI_SIZE"]);

/// In a Slurm step, these were started inside it.
const INNER: [Other; 7] = [
    without_mpi("Flux", "FLUX_TASK_RANK", &["FLUX_JOB_SIZE"]),
    without_mpi("jsrun", "JSM_NAMESPACE_RANK", &["JSM_NAMESPACE_SIZE"]),
    without_mpi("HPE MPT", "MPT_MPI_RANK", &[]),
    without_mpi("poe", "MP_CHILD", &["MP_PROCS"]),
    without_mpi("Platform MPI", "MPI_RANKID", &["MPI_NRANKS"]),
    without_mpi("horovodrun", "HOROVOD_RANK", &["HOROVOD_SIZE"]),
    without_mpi("deepspeed", "CROSS_RANK", &["WORLD_SIZE"]),
];

/// Slurm sets some of these variables itself, and MPI launchers start their daemons through `blaunch`.
const OUTER: [Other; 7] = [
    PALS,
    with_mpi("aprun", "ALPS_APP_PE", &["PMI_SIZE"]),
    with_mpi(UNNAMED, "PMI_RANK", &["PMI_SIZE"]),
    without_mpi(UNNAMED, "PMI_SIZE", &["PMI_SIZE"]),
    without_mpi(UNNAMED, "OMPI_COMM_WORLD_SIZE", &["OMPI_COMM_WORLD_SIZE"]),
    without_mpi(UNNAMED, "MV2_COMM_WORLD_SIZE", &["MV2_COMM_WORLD_SIZE"]),
    without_mpi("blaunch", "LSF_PM_TASKID", &["LSB_DJOB_NUMPROC"]),
];
const PMIX: Other = without_mpi(UNNAMED, "PMIX_RANK", &[]);
const PBSDSH: Other = without_mpi("pbsdsh", "PBS_TASKNUM", &["PBS_NP"]);

/// Where they put a task's number on its node, with or without a service.
pub(super) const LOCAL_RANKS: [&str; 4] =
    ["FLUX_TASK_LOCAL_ID", "PALS_LOCAL_RANKID", "JSM_NAMESPACE_LOCAL_RANK", "PMI_LOCAL_RANK"];

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    /// One that counts before a Slurm step.
    pub(super) fn inner_other(&self) -> Option<Job> {
        // `srun --mpi=cray_shasta` imitates PALS, with `JOB.STEP` as the ID.
        let pals = self.text("PALS_APID").filter(|id| !id.contains('.')).map(|_| &PALS);
        pals.into_iter().chain(&INNER).find_map(|other| self.task_of(other))
    }

    /// One that counts only outside a Slurm step.
    pub(super) fn outer_other(&self) -> Option<Job> {
        // A batch script inherits this variable from the step that submitted it.
        let pmix = self.text("SLURM_JOB_ID").is_none().then_some(&PMIX);
        // The job script is PBS's task 1. OpenPBS numbers the others in hexadecimal.
        let task = self.text(PBSDSH.variable).and_then(|task| u64::from_str_radix(&task, 16).ok());
        let pbsdsh = task.filter(|&task| task > 1).map(|_| &PBSDSH);
        OUTER.iter().chain(pmix).chain(pbsdsh).find_map(|other| self.task_of(other))
    }

    fn task_of(&self, &Other { kind, variable, sizes, has_mpi }: &Other) -> Option<Job> {
        self.text(variable)?;
        // Copies that cannot meet each have to speak for themselves.
        let rank = self.number(&[variable]).filter(|_| has_mpi).unwrap_or(0);
        let service = if has_mpi { Service::OnlyMpi { variable } } else { Service::Unusable { variable } };
        Some(Job {
            kind,
            rank,
            size: self.number(sizes),
            local_rank: self.number(&LOCAL_RANKS),
            one_node: false,
            service,
        })
    }
}
