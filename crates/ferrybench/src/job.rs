//! A benchmark to run, and where its results go.

use std::path::PathBuf;

use ferrybench_harness::Plan;
use ferrybench_transport::Account;
use itertools::Itertools;

use crate::headcount::Headcount;
use crate::network_options::NetworkOptions;
use crate::shells::Shells;

/// Those of OSU's `-V`.
pub(crate) const VARIED_WINDOWS: [usize; 8] = [1, 2, 4, 8, 16, 32, 64, 128];

pub(crate) struct Job {
    /// One for each sweep: by datatype, and then by window. They differ in nothing else.
    pub(crate) plans: Vec<Plan>,
    pub(crate) size: Headcount,
    pub(crate) varies_window: bool,
    pub(crate) prints_rate: bool,
    pub(crate) repeats: u32,
    pub(crate) network: NetworkOptions,
    pub(crate) shells: Shells,
    pub(crate) json: Option<PathBuf>,
    pub(crate) csv: Option<PathBuf>,
    /// About options that do not do what their user may think.
    pub(crate) warnings: Vec<&'static str>,
}

impl Job {
    /// The first.
    pub(crate) fn plan(&self) -> &Plan {
        &self.plans[0]
    }

    /// Those that one set of processes runs.
    pub(crate) fn repeats_in_place(&self) -> u32 {
        if self.plan().settings.is_mpi() { self.repeats } else { 1 }
    }

    /// What has to be the same on every rank, by name.
    pub(crate) fn terms(&self) -> Vec<(String, Option<String>)> {
        let datatypes = self.plans.iter().filter_map(|plan| plan.settings.datatype).dedup().join(",");
        let own = [
            ("repeat", Some(self.repeats.to_string())),
            ("datatype", Some(datatypes).filter(|names| !names.is_empty())),
            ("vary-window", Some(self.varies_window.to_string())),
        ];
        terms(self.plan(), &self.network, own)
    }
}

/// What has to be the same on every rank that runs a plan, by name. Later names override earlier ones.
pub(crate) fn terms(
    plan: &Plan,
    network: &NetworkOptions,
    own: impl IntoIterator<Item = (&'static str, Option<String>)>,
) -> Vec<(String, Option<String>)> {
    let recorded = serde_json::to_value(plan.options(0, &Account::default())).unwrap_or_default();
    let recorded =
        recorded.as_object().into_iter().flatten().map(|(name, value)| {
            (name.replace('_', " "), (!value.is_null()).then(|| value.to_string().replace('"', "")))
        });
    let others = [
        ("the benchmark", Some(plan.benchmark.to_string())),
        ("the pair of buffers", Some(plan.site.pair())),
        ("link", plan.settings.link.map(|link| link.to_string())),
        network.profile_term(),
        ("inject", plan.settings.fault.map(|fault| fault.to_string())),
    ];
    let others = others.into_iter().chain(network.shared()).chain(own);
    recorded.chain(others.map(|(name, value)| (name.into(), value))).collect()
}
