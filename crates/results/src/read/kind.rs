//! Recognises the files that ferrybench writes, from their first bytes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::{decode, record};
use crate::patterns::patterns;

/// How much of a file is looked at.
pub(super) const HEAD_BYTES: u64 = 4096;

patterns! {
    CSV = r"^(?:table,benchmark,buffers,transport,size,|rank_a,rank_b,host_a,)";
    PROFILE = r#"^\{[^{}]*"format"\s*:\s*"ferrybench-profile""#;
    DOCTOR_FACTS = r#"^\{[^{}]*"format"\s*:\s*"ferrybench-doctor""#;
    PAGE = r"(?s)^<!DOCTYPE html>.*<title>ferrybench: ";
    /// SVG and PNG of our width. The bytes of a PNG header that are not UTF-8 are decoded as the replacement character.
    CHART = r#"^(?:<svg width="760" height="[0-9]+" viewBox="0 0 3040 |\x{fffd}PNG\r\n\x1a\n\x00{3}\rIHDR\x00\x00\x05\x{fffd})"#;
    /// As JSON, as JUnit XML, as Markdown, and as a table.
    COMPARISON = r#"(?xs)^(?: \{[^{}]*"format"\s*:\s*"ferrybench-comparison"
        | <\?xml.*<testsuite\ name="ferrybench"
        | (?:\*\*)?(?: (?:PASS|FAIL|INCONCLUSIVE):\ (?:of\ [0-9]+\ result|[0-9]+\ of\ [0-9]+\ expectation) | ERROR:\ nothing\ was\ compared )
        | New\ against\ base[^\n]*\n\ result\s | Expectations\n\ verdict\s )"#;
}

/// A kind of file that ferrybench writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[allow(missing_docs)]
pub enum FileKind {
    #[strum(to_string = "a JSON record of ferrybench")]
    Record,
    #[strum(to_string = "a CSV of ferrybench")]
    Csv,
    #[strum(to_string = "a profile of ferry tune")]
    Profile,
    #[strum(to_string = "a file of ferry doctor")]
    DoctorFacts,
    #[strum(to_string = "a report of ferrybench")]
    Page,
    #[strum(to_string = "a chart of ferrybench")]
    Chart,
    #[strum(to_string = "an output of ferry compare")]
    Comparison,
}

impl FileKind {
    /// Whether writing a file of this kind at `path` would replace nothing but an empty file, or one of the same kind.
    pub fn may_replace(self, path: &Path) -> io::Result<bool> {
        let head = head(path)?;
        Ok((head.is_empty() && path.metadata()?.len() <= HEAD_BYTES) || Self::of(&head) == Some(self))
    }

    /// The kind of a file that starts with `head`, or None if ferrybench did not write it.
    pub(super) fn of(head: &str) -> Option<Self> {
        let patterns = [
            (Self::Csv, &CSV),
            (Self::Profile, &PROFILE),
            (Self::DoctorFacts, &DOCTOR_FACTS),
            (Self::Page, &PAGE),
            (Self::Chart, &CHART),
            (Self::Comparison, &COMPARISON),
        ];
        let other = || patterns.into_iter().find(|(_, pattern)| pattern.is_match(head)).map(|(kind, _)| kind);
        other().or_else(|| record::starts(head.as_bytes()).then_some(Self::Record))
    }
}

/// The start of a file as text, without white space at either end.
pub(super) fn head(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    decode(File::open(path)?.take(HEAD_BYTES)).read_to_string(&mut text)?;
    Ok(text.trim().into())
}
