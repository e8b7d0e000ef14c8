//! Recognizes the heading and the row of a barrier's table, which have no size.
//!
//! Without a size they look like much other output, so they are looked for only after the title of a barrier.

use ferrybench_record::patterns;

use super::syntax::{self, LineKind, PrintedRow};

patterns! {
    HEADING = r"(?i-u)(?:^|#\s*|\s\s)((?:Avg )?Latency ?\(us\)|Overall\(us\))";
    /// Matches a row. If other text precedes it, such as a logger's prefix, it must have OSU's indentation.
    ROW = r"(?-u)(?:^|\s{4})([0-9]+\.[0-9]{2,}(?:\s+(?:[0-9.]+|Pass|Fail))*)$";
}

/// Classifies a line, without its known prefixes, that follows the title of a barrier. The row gets the size 0.
pub(super) fn classify(text: &str) -> Option<LineKind<'_>> {
    if let Some(found) = HEADING.captures(text).filter(|_| syntax::column_names(text).is_none()) {
        return Some(LineKind::Heading(syntax::classify_columns(&text[found.get(1)?.start()..])));
    }
    let cells = ROW.captures(text)?.get(1)?.as_str().split_whitespace().collect();
    Some(LineKind::PrintedRow(PrintedRow { size: 0, cells, is_aligned: true }))
}
