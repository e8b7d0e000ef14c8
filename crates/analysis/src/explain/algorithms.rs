//! Names the variables that make Open MPI and MPICH use one algorithm of a collective at every size.

use ferrybench_record::{Benchmark, BenchmarkFamily};
use itertools::Itertools;

use super::causes::LikelyCause;
use super::run_context::RunContext;
use crate::table::Fact;

/// The collectives for which Open MPI has several algorithms. The first of each has the number 1.
const OPEN_MPI: [&str; 16] = [
    "allgather",
    "allgatherv",
    "allreduce",
    "alltoall",
    "alltoallv",
    "barrier",
    "bcast",
    "gather",
    "reduce",
    "reduce_scatter",
    "reduce_scatter_block",
    "scatter",
    "iallgather",
    "iallreduce",
    "ibcast",
    "ireduce",
];
/// The collectives for which MPICH selects an algorithm by size, each with one that works for any number of ranks. The
/// nonblocking form has the same with the prefix `sched_`.
const MPICH: [(&str, &str); 8] = [
    ("allgather", "ring"),
    ("allgatherv", "ring"),
    ("allreduce", "recursive_doubling"),
    ("alltoall", "pairwise"),
    ("bcast", "binomial"),
    ("reduce", "binomial"),
    ("reduce_scatter", "pairwise"),
    ("reduce_scatter_block", "pairwise"),
];

/// Returns the cause that the library's choice of an algorithm is at fault at the `sizes`, which are an option. Returns
/// `None` if the library is known to have no choice for this collective.
pub(super) fn algorithm_cause(sizes: &str, context: &RunContext) -> Option<LikelyCause> {
    let (benchmark, launcher, program) =
        (context.0.subject.benchmark, context.launcher(), context.mpi_program_command(sizes));
    let settings = [open_mpi_setting(benchmark), mpich_setting(benchmark)];
    let is_set =
        |name: &&String| context.0.tables[0].mpi_variable(name).is_some_and(|value| !["0", "auto"].contains(&value));
    if let Some(name) = settings.iter().flatten().map(|setting| &setting.variable).find(is_set) {
        return Some(LikelyCause {
            description: format!("The algorithm that {name} selects does not suit these sizes."),
            command: format!("{launcher}env -u {name} {program}"),
            interpretation: "This lets the library choose. If the setting is the cause, these sizes become fast.",
        });
    }
    let [open_mpi, mpich] = settings;
    let (settings, interpretation) = match context.0.fact(Fact::Mpi) {
        Some(library) if library.contains("Open MPI") => (
            vec![open_mpi?],
            "This uses one algorithm at all sizes. If this is the cause, the step disappears. `ompi_info --param coll \
             all --level 9` lists the others.",
        ),
        Some(library) if library.contains("MPICH") => (
            vec![mpich?],
            "This uses one algorithm at all sizes. If this is the cause, the step disappears. MPICH's README.envvar \
             lists the others.",
        ),
        _ => (
            Some(open_mpi.into_iter().chain(mpich).collect_vec()).filter(|settings| !settings.is_empty())?,
            "This makes Open MPI, or MPICH and the libraries that derive from it, use one algorithm at all sizes. If \
             this is the cause, the step disappears.",
        ),
    };
    let variables =
        settings.iter().map(|Setting { switch, variable, value }| format!("{switch}{variable}={value}")).join(" ");
    let description = "The MPI library switches to another algorithm at this size, and the threshold does not suit this \
        machine or this number of ranks.";
    Some(LikelyCause {
        description: description.into(),
        command: format!("{launcher}env {variables} {program}"),
        interpretation,
    })
}

/// The assignment that selects an algorithm.
struct Setting {
    /// An assignment, with a trailing space, without which the library ignores the variable. It may be empty.
    switch: &'static str,
    variable: String,
    value: String,
}

fn open_mpi_setting(benchmark: Benchmark) -> Option<Setting> {
    let (component, switch) = match benchmark.family() {
        BenchmarkFamily::BlockingCollective => ("tuned", "OMPI_MCA_coll_tuned_use_dynamic_rules=1 "),
        _ => ("libnbc", ""),
    };
    let variable = format!("OMPI_MCA_coll_{component}_{benchmark}_algorithm");
    OPEN_MPI.contains(&benchmark.name()).then(|| Setting { switch, variable, value: "1".into() })
}

fn mpich_setting(benchmark: Benchmark) -> Option<Setting> {
    let (name, prefix) = benchmark.name().strip_prefix('i').map_or((benchmark.name(), ""), |name| (name, "sched_"));
    let (_, algorithm) = MPICH.iter().find(|(collective, _)| *collective == name)?;
    let variable = format!("MPIR_CVAR_{}_INTRA_ALGORITHM", benchmark.name().to_uppercase());
    Some(Setting { switch: "MPIR_CVAR_DEVICE_COLLECTIVES=none ", variable, value: format!("{prefix}{algorithm}") })
}
