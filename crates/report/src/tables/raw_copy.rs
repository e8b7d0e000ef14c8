//! Formats the raw copy results that `ferry limits` prints: the speed of each copy mechanism without a transport around
//! it.

use ferrybench_record::raw_copy::RawCopyRecord;
use ferrybench_record::{NoteLevel, text};
use itertools::{Itertools, chain};

use super::osu_table::rank_lines;
use crate::text_table::TextTable;

/// The message sizes, in bytes, that the summary table shows.
const SUMMARY_SIZES: [usize; 3] = [8, 64 << 10, 4 << 20];
const ACKNOWLEDGED_NOTE: &str =
    "acknowledged: the time includes an acknowledgement of each window, as in the benchmark";

/// Returns a table of each curve at `SUMMARY_SIZES` and at the largest size, or `None` if there are no curves.
pub fn summary_table(raw: &RawCopyRecord) -> Option<TextTable> {
    let all = || raw.curves.iter().flat_map(|curve| &curve.rows).map(|row| row.size);
    let sizes = all().filter(|size| SUMMARY_SIZES.contains(size)).chain(all().max()).sorted().dedup().collect_vec();
    let rows = raw.curves.iter().map(|curve| {
        let slots = if curve.buffer_num == "single" { String::new() } else { format!(" -b {}", curve.buffer_num) };
        let values = sizes.iter().map(|&size| {
            let row = curve.rows.iter().find(|row| row.size == size);
            row.map_or("-".into(), |row| curve.benchmark.pair_metric().format(row.value))
        });
        let mechanism = format!("{}{}", curve.mechanism, if curve.acknowledged { ", acknowledged" } else { "" });
        [format!("{}{slots}", curve.benchmark), mechanism].into_iter().chain(values).collect_vec()
    });
    let headings =
        ["benchmark".into(), "mechanism".into()].into_iter().chain(sizes.iter().copied().map(text::format_size));
    let remarks = raw.notes.at(NoteLevel::Info).map(|note| note.text.clone());
    let warnings = raw.notes.at(NoteLevel::Warning).map(ToString::to_string);
    let legend = raw.curves.iter().any(|curve| curve.acknowledged).then(|| ACKNOWLEDGED_NOTE.into());
    let notes = chain!(raw.notes.not_a_result_line(), rank_lines(&raw.ranks), legend, remarks, warnings);
    let notes = notes.map(|note| text::sanitize(&note));
    Some(TextTable::sanitized(&format!("Raw copy results for {}", raw.buffers), headings, rows)?.with_footnotes(notes))
}
