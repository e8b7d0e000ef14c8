//! Builds the `ferry verify` command that reproduces a finding.

use std::env;

use ferrybench_results::hunt::{Finding, Hunt};
use itertools::Itertools;

use super::arguments::{BUFFERS, ENV, TRANSPORT};
use super::grid::Setup;

/// The options that a trial's description already determines, so `--replay` does not need them.
const IN_TRIAL: [&str; 4] = ["message-size", "window-size", "streams", "replay"];

/// Returns a command that replays the finding's trial, if it has one that fails by itself. Otherwise the command
/// repeats the cell's whole test with the same seed. `on_both_ranks` adds a reminder to start it on both ranks.
pub(super) fn command(hunt: &Hunt, setup: &Setup, finding: &Finding, in_company: bool) -> String {
    let options = setup.options().filter(|(name, _)| finding.trial.is_none() || !IN_TRIAL.contains(&name.as_str()));
    let variables = setup.variables().map(|(name, value)| {
        let value = value.unwrap_or_default();
        ("vary", format!("{ENV}{name}={value}{}", if value.contains(',') { ";" } else { "" }))
    });
    let last = finding.trial.clone().map_or(("duration", hunt.duration_s.to_string()), |trial| ("replay", trial));
    let options = [(TRANSPORT, setup.0[TRANSPORT].clone())]
        .into_iter()
        .chain(options.map(|(name, value)| (name.as_str(), value.clone())))
        .chain(variables)
        .chain(hunt.options.get("launch").map(|launch| ("launch", launch.clone())))
        .chain([("seed", hunt.seed.to_string()), last]);
    let quote = |word: &str| shlex::try_quote(word).expect("an argument holds no NUL").into_owned();
    let program = quote(&env::args_os().next().unwrap_or_default().to_string_lossy());
    let options = options.map(|(name, value)| format!("--{name} {}", quote(&value))).join(" ");
    format!(
        "{program} verify {} {options}{}",
        setup.0[BUFFERS],
        if in_company { "  # on both ranks, started as before" } else { "" }
    )
}
