//! Formats the results of checking the pass criteria of `--expect`.

use ferrybench_record::ExpectationCheck;

use crate::text_table::TextTable;

/// Returns a table of the checks, or `None` if there are none.
pub fn checks_table(checks: &[ExpectationCheck]) -> Option<TextTable> {
    let row = |check: &ExpectationCheck| {
        [
            if check.met { "met" } else { "MISSED" }.into(),
            check.expected.clone(),
            check.result.clone(),
            check.found.clone(),
        ]
    };
    TextTable::new("Expectations", ["verdict", "expected", "result", "found"], checks.iter().map(row))
}
