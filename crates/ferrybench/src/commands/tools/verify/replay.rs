//! Builds the `ferry verify` command that reproduces a finding.

use std::env;

use ferrybench_record::stress::{CorruptionFinding, StressTest};
use itertools::Itertools;

use super::arguments::{BUFFERS, ENV_PREFIX, TRANSPORT};
use super::grid::CellSpec;

/// The options that a trial's description already determines, so `--replay` does not need them.
const TRIAL_OPTIONS: [&str; 4] = ["message-size", "window-size", "streams", "replay"];

/// Returns a command that replays the finding's trial, if it has one that fails by itself. Otherwise the command
/// repeats the cell's whole test with the same seed. `on_both_ranks` adds a reminder to start it on both ranks.
pub(super) fn command(
    stress: &StressTest,
    spec: &CellSpec,
    finding: &CorruptionFinding,
    on_both_ranks: bool,
) -> String {
    let options = spec.options().filter(|(name, _)| finding.trial.is_none() || !TRIAL_OPTIONS.contains(&name.as_str()));
    let variables = spec.variables().map(|(name, value)| {
        let value = value.unwrap_or_default();
        ("vary", format!("{ENV_PREFIX}{name}={value}{}", if value.contains(',') { ";" } else { "" }))
    });
    let last = finding.trial.clone().map_or(("duration", stress.duration_s.to_string()), |trial| ("replay", trial));
    let options = [(TRANSPORT, spec.0[TRANSPORT].clone())]
        .into_iter()
        .chain(options.map(|(name, value)| (name.as_str(), value.clone())))
        .chain(variables)
        .chain(stress.options.get("launch").map(|launch| ("launch", launch.clone())))
        .chain([("seed", stress.seed.to_string()), last]);
    let quote = |arg: &str| shlex::try_quote(arg).expect("an argument holds no NUL").into_owned();
    let program = quote(&env::args_os().next().unwrap_or_default().to_string_lossy());
    let options = options.map(|(name, value)| format!("--{name} {}", quote(&value))).join(" ");
    format!(
        "{program} verify {} {options}{}",
        spec.0[BUFFERS],
        if on_both_ranks { "  # on both ranks, started as before" } else { "" }
    )
}
