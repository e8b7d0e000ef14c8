//! Formats the results of checking the pass criteria of `--expect`.

use ferrybench_record::ExpectationCheck;

use crate::text_table::{Cell, TextTable};

/// Returns a table of the checks, or `None` if there are none.
pub fn checks_table(checks: &[ExpectationCheck]) -> Option<TextTable> {
    let rows = checks.iter().map(|check| {
        let verdict = if check.met { "met".into() } else { Cell::failure("MISSED") };
        [verdict, Cell::from(&check.expected), Cell::from(&check.result), Cell::from(&check.found)]
    });
    TextTable::new("Pass criteria", ["verdict", "expected", "result", "found"], rows).nonempty()
}
