//! Selects the environment variables that tune an MPI library, so that a run can record them.

use std::collections::BTreeMap;
use std::ffi::OsString;

const TUNING_PREFIXES: [&str; 8] = ["MV2_", "MVP_", "UCX_", "OMPI_MCA_", "I_MPI_", "FI_", "MPIR_CVAR_", "MPICH_"];
/// Prefixes of variables that launchers set for their ranks. These differ from job to job and are not tuning.
const LAUNCHER_PREFIXES: [&str; 14] = [
    "OMPI_MCA_orte_",
    "OMPI_MCA_ess",
    "OMPI_MCA_pmix",
    "OMPI_MCA_initial_wdir",
    "OMPI_MCA_shmem_RUNTIME_QUERY_hint",
    "OMPI_MCA_num_procs",
    "OMPI_MCA_PREFIXES",
    "OMPI_MCA_cpu_type",
    "MPIR_CVAR_CH3_INTERFACE_HOSTNAME",
    "MPICH_INTERFACE_HOSTNAME",
    "MV2_COMM_WORLD_",
    "MVP_COMM_WORLD_",
    "I_MPI_HYDRA_UUID",
    "I_MPI_PIN_INFO",
];

pub(super) fn tuning_variables(environment: impl Iterator<Item = (OsString, OsString)>) -> BTreeMap<String, String> {
    let named = environment.filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let starts = |name: &str, prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let kept = named.filter(|(name, _)| starts(name, &TUNING_PREFIXES) && !starts(name, &LAUNCHER_PREFIXES));
    kept.map(|(name, value)| (name, value.to_string_lossy().into())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_tuning_variables_and_drops_launcher_variables() {
        let names =
            ["UCX_TLS", "OMPI_MCA_pml", "OMPI_MCA_orte_precondition_transports", "MPICH_GPU_SUPPORT_ENABLED", "HOME"];
        let kept = tuning_variables(names.into_iter().map(|name| (name.into(), "1".into())));
        assert_eq!(kept.keys().collect::<Vec<_>>(), ["MPICH_GPU_SUPPORT_ENABLED", "OMPI_MCA_pml", "UCX_TLS"]);
    }
}
