//! What every CSV needs, so that a spreadsheet takes its text for text.

use std::io;

use crate::patterns::patterns;

patterns! {
    /// Where a spreadsheet would start a formula. In some languages it starts a cell at each semicolon.
    FORMULA = r#"(^|;)([\s"]*[-=+@'])"#;
    DEFUSED = r#"(^|;)'([\s"]*[-=+@'])"#;
}

/// Keeps the kind of an I/O error, by which a caller knows that its reader has left.
pub(crate) fn into_io(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => error.into(),
    }
}

/// Puts an apostrophe before anything that a spreadsheet would run.
pub(crate) fn defuse(cell: String) -> String {
    if cell.contains(['-', '=', '+', '@', '\'']) { FORMULA.replace_all(&cell, "$1'$2").into() } else { cell }
}

/// The text of a cell, without those apostrophes.
pub(crate) fn restore(cell: &str) -> String {
    DEFUSED.replace_all(cell, "$1$2").into()
}
