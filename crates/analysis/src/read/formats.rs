//! The registry of input formats. A new format is a module that defines a [`Format`], and a line in [`FORMATS`].

use super::format::{Format, WholeFileFormat};
use super::{csv, osu, record};

/// Every input format. Earlier entries are asked first. OSU comes last because it also accepts rows without a title,
/// and would otherwise take another tool's rows for its own.
pub(super) const FORMATS: &[Format] =
    &[Format::WholeFile(RECORD), Format::WholeFile(csv::FORMAT), Format::Lines(osu::FORMAT)];

pub(super) const RECORD: WholeFileFormat = WholeFileFormat {
    name: "a record",
    starts: |head| record::is_record_start(head.trim_ascii().as_bytes()),
    may_follow_text: false,
    hint: |line| {
        let is_record = line.starts_with('{') && record::is_record_start(line.as_bytes());
        is_record.then_some("starts a record among other text; save the record as a file of its own")
    },
    read: |sink, text, _| {
        record::read(sink, text)?;
        // A record without runs has a note only for a matrix, raw copy results or a stress test.
        sink.has_other_results.set(!sink.notes.is_empty());
        Ok(())
    },
};
