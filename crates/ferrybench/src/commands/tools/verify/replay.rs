//! Builds the `ferry verify` command that reproduces a finding (a case of corruption). A *trial* is one exchange of
//! messages, and a *cell* is the combination of buffers, transport and settings that it ran with.

use std::env;

use ferrybench_record::stress::{CorruptionFinding, StressTest};
use itertools::Itertools;

use super::arguments::{BENCHMARK, BUFFERS, ENV_PREFIX, TRANSPORT};
use super::grid::{self, CellSpec};

/// The options that a trial's description already determines, so `--replay` does not need them.
const TRIAL_OPTIONS: [&str; 4] = ["message-size", "window-size", "streams", "replay"];

/// Returns a command that replays the finding's trial, if that trial also fails when it is run alone. Otherwise the
/// command repeats the cell's whole test with the same seed. If this process is one of several `ranks`, it ends with a
/// reminder to start them all.
pub(super) fn command(
    stress: &StressTest,
    spec: &CellSpec,
    finding: &CorruptionFinding,
    ranks: Option<usize>,
) -> String {
    let is_needed = |name: &str| finding.trial.is_none() || !TRIAL_OPTIONS.contains(&name);
    let options = grid::options(&spec.settings).filter(|(name, _)| is_needed(name));
    let variables = spec.variables().map(|(name, value)| {
        let value = value.unwrap_or_default();
        ("vary", format!("{ENV_PREFIX}{name}={value}{}", if value.contains(',') { ";" } else { "" }))
    });
    let last = finding.trial.clone().map_or(("duration", stress.duration_s.to_string()), |trial| ("replay", trial));
    let subject = if spec.uses_all_ranks() { BENCHMARK } else { TRANSPORT };
    let mut all = vec![(subject, spec.settings[subject].clone())];
    all.extend(options.map(|(name, value)| (name.as_str(), value.clone())).chain(variables));
    all.extend(stress.options.get("launch").map(|launch| ("launch", launch.clone())));
    all.extend([("seed", stress.seed.to_string()), last]);
    let quote = |arg: &str| shlex::try_quote(arg).expect("an argument holds no NUL").into_owned();
    let program = quote(&env::args_os().next().unwrap_or_default().to_string_lossy());
    let options = all.iter().map(|(name, value)| format!("--{name} {}", quote(value))).join(" ");
    let reminder = match ranks {
        None => String::new(),
        Some(2) => "  # on both ranks, started as before".into(),
        Some(ranks) => format!("  # on all {ranks} ranks, started as before"),
    };
    format!("{program} verify {} {options}{reminder}", spec.settings[BUFFERS])
}
