//! The variables that tune an MPI, without any that could hold a secret.

use std::collections::BTreeMap;
use std::ffi::OsString;

const PREFIXES: [&str; 8] = ["MV2_", "MVP_", "UCX_", "OMPI_MCA_", "I_MPI_", "FI_", "MPIR_CVAR_", "MPICH_"];
/// What launchers tell their own ranks, which differs from job to job and tunes nothing.
const LAUNCHERS_OWN: [&str; 14] = [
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
/// In a name or a value. A list of further variables could hold anything.
const SECRETS: [&str; 10] = ["KEY", "TOKEN", "SECRET", "PASSW", "_PASS_", "AUTH", "CRED", "COOKIE", "UUID", "ENV_LIST"];
/// InfiniBand's partitions and memory regions have keys that are no secret. These count only as whole words of a name.
const OPEN_KEYS: [&str; 2] = ["PKEY", "RKEY"];
const WITHHELD: &str = "(withheld)";

pub(super) fn tuning(environment: impl Iterator<Item = (OsString, OsString)>) -> BTreeMap<String, String> {
    let named = environment.filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let starts = |name: &str, prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let kept = named.filter(|(name, _)| starts(name, &PREFIXES) && !starts(name, &LAUNCHERS_OWN));
    kept.map(|(name, value)| {
        let value = value.to_string_lossy();
        let words =
            name.to_uppercase().split('_').filter(|word| !OPEN_KEYS.contains(word)).collect::<Vec<_>>().join("_");
        let both = format!("{words}_={}", value.to_uppercase());
        let is_secret = SECRETS.iter().any(|word| both.contains(word)) || (value.contains(':') && value.contains('@'));
        (name, if is_secret { WITHHELD.into() } else { value.into() })
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_what_tunes_and_nothing_that_opens_a_door() {
        let environment = [
            ("UCX_TLS", "rc,cuda", Some("rc,cuda")),
            ("UCX_IB_PKEY", "0x8001", Some("0x8001")),
            ("UCX_RKEY_MPOOL_MAX_MD", "2", Some("2")),
            ("UCX_USERKEY", "x", Some(WITHHELD)),
            ("FI_APPKEY", "x", Some(WITHHELD)),
            ("MVP_EXTRA", "appkey=x", Some(WITHHELD)),
            ("FI_CXI_BYPASS", "1", Some("1")),
            ("FI_OPX_UUID", "0011", Some(WITHHELD)),
            ("I_MPI_Auth_Method", "x", Some(WITHHELD)),
            ("MV2_DB_PASS", "x", Some(WITHHELD)),
            ("UCX_STATS_DEST", "udp://name:word@host", Some(WITHHELD)),
            ("I_MPI_EXTRA", "--api-key=1", Some(WITHHELD)),
            ("OMPI_MCA_mca_base_env_list", "A=1;B=2", Some(WITHHELD)),
            ("OMPI_MCA_orte_precondition_transports", "1-2", None),
            ("MPICH_GPU_SUPPORT_ENABLED", "1", Some("1")),
            ("HOME", "/home", None),
        ];
        let kept = tuning(environment.iter().map(|(name, value, _)| (name.into(), value.into())));
        for (name, _, expected) in environment {
            assert_eq!(kept.get(name).map(String::as_str), expected, "{name}");
        }
    }
}
