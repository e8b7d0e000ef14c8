//! The reason, as a code and a message, why one combination of settings did not run or did not finish. `ferry suite`
//! calls such a combination a case, and `ferry verify` calls it a cell.

use serde::{Deserialize, Serialize};

/// Why something was skipped or aborted. Cases that fail for the same reason have equal causes, although their full
/// error messages name different ranks or transports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cause {
    /// The class of the cause.
    pub code: CauseCode,
    /// The error message, without the rank or the transport that reported it.
    pub text: String,
}

/// The class of a [`Cause`]. The names are stored in the record, and are listed in `docs/formats.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CauseCode {
    /// The transport does not support these buffer kinds with this placement of the ranks.
    UnsupportedBuffers,
    /// A probe message between two active HCA ports did not arrive.
    ProbeFailed,
    /// A device, a library, a permission or enough memory is missing.
    Unavailable,
    /// A rank died, a timeout expired, or a driver or system call failed.
    RuntimeError,
    /// A code that this release does not know.
    #[serde(other)]
    Other,
}

impl CauseCode {
    /// Returns a cause with this code.
    pub fn with_text(self, text: impl Into<String>) -> Cause {
        Cause { code: self, text: text.into() }
    }
}
