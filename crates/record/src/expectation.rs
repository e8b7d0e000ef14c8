//! The stored result of checking a pass criterion of `--expect`.

use serde::{Deserialize, Serialize};

use crate::text::sanitize;

/// The result of checking one criterion against one series (the repeats of one measurement). It is stored in the record
/// and in a comparison's JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpectationCheck {
    /// The criterion, as the user wrote it.
    pub expected: String,
    /// The name of the result that was checked.
    pub result: String,
    /// The worst value, or what prevented the check.
    pub found: String,
    /// Whether the series meets the criterion.
    pub met: bool,
    /// The file that the check was loaded from, if any. It is not stored.
    #[serde(skip)]
    pub source: String,
}

impl ExpectationCheck {
    /// Returns a copy whose text is sanitized for display.
    pub fn sanitized(&self) -> Self {
        let [expected, result, found] = [&self.expected, &self.result, &self.found].map(|text| sanitize(text));
        Self { expected, result, found, ..self.clone() }
    }
}
