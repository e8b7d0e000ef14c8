//! Helpers for CSV files, chiefly the escaping that keeps a spreadsheet from evaluating a cell as a formula.

use std::io;

use ferrybench_record::patterns;

patterns! {
    /// Matches where a spreadsheet would start a formula. In some locales each semicolon starts a new cell.
    FORMULA = r#"(^|;)([\s"]*[-=+@'])"#;
    ESCAPED_FORMULA = r#"(^|;)'([\s"]*[-=+@'])"#;
}

/// Converts a CSV error and keeps the kind of an I/O error, so that the caller can recognize a broken pipe.
pub fn into_io_error(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => error.into(),
    }
}

/// Inserts an apostrophe before anything that a spreadsheet would evaluate as a formula.
pub fn escape_formula(cell: String) -> String {
    if cell.contains(['-', '=', '+', '@', '\'']) { FORMULA.replace_all(&cell, "$1'$2").into() } else { cell }
}

/// Removes the apostrophes that [`escape_formula`] inserted.
pub(crate) fn unescape_formula(cell: &str) -> String {
    ESCAPED_FORMULA.replace_all(cell, "$1$2").into()
}
