//! Tests of the stress test, `ferry verify`. This file holds the helpers that they share.

mod grid;
mod injected_faults;
mod launch_option;

use serde_json::Value;

use crate::support::{FinishedCommand, TestCommand, ferry};

/// The options that limit a stress test to its first round, with a fixed seed and the results in `r.json`.
pub(crate) const FIRST_ROUND_ONLY: &str = "--duration 0.001 --seed 1 --json r.json";
/// The options of a stress test with few, short messages.
const SMALL: &str = "-m 64:256 -W 2";

fn verify(options: &str) -> TestCommand {
    ferry(&format!("ferry verify {FIRST_ROUND_ONLY} {options}")).on_one_cpu()
}

impl FinishedCommand {
    /// Returns one string for each stress test cell in `r.json`. The string holds the values at the JSON `pointers`,
    /// separated by spaces, with `-` for a missing value.
    pub(crate) fn cell_fields(&self, pointers: &[&str]) -> Vec<String> {
        let record = self.json("r.json");
        let field = |cell: &Value, pointer| cell.pointer(pointer).map_or("-".into(), Value::to_string).replace('"', "");
        let cells = record["hunts"][0]["cells"].as_array().unwrap().iter();
        cells.map(|cell| pointers.iter().map(|pointer| field(cell, pointer)).collect::<Vec<_>>().join(" ")).collect()
    }

    /// Builds a command from the first `replay:` line that the stress test printed.
    pub(crate) fn replay_command(&self) -> TestCommand {
        let line = self.stdout.lines().find_map(|line| line.trim().strip_prefix("replay:")).unwrap();
        let mut shell = ferry("/bin/sh -c");
        shell.command.arg(format!("{line} \"$@\"")).arg("sh");
        shell
    }
}
