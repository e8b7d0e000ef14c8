//! Decides which columns of a grid (a table with one column for each run) hold results, derives the benchmark, buffers
//! and label of each from its heading, and distributes the cells of each row among them.

use ferrybench_record::patterns;
use itertools::Itertools;

use super::header::{GridHeader, MAX_COLUMNS, find_title, mentions_size, parse_size_cell, without_title};
use crate::read::numbers::{self, parse_pass_fail};
use crate::read::osu::rows::RowOutcome;
use crate::read::osu::syntax::{ColumnKind, Title};
use crate::read::osu::table_builder::TableBuilder;
use crate::read::osu::{rows, syntax};
use crate::table::{DataPoint, Fact};

patterns! {
    SIZE_IN_OTHER_UNIT = r"(?i)[(\[](?:[kmg]i?b|[km]bytes)[)\]]";
    HEADER_FACT = r"(?i)Datatype:\s*\w+\.?|Send Buffer on \w+ \(\w+\) and Receive Buffer on \w+ \(\w+\)|\[ pairs: [0-9]+ \](?:\s*\[ window size: \w+ \])?";
    LATENCY = r"(?i)\b(?:[uµμ]s(?:ecs?)?|microseconds|latency|lat)\b";
    BANDWIDTH = r"(?i:\b(?:(?:bi-?)?bandwidth|(?:bi)?bw)\b)|\bMB(?:ytes)?/s(?:ec)?\b|\bMBps\b";
    OTHER_UNIT = r"\b(?:[GgKkT]i?[Bb]|MiB|Mb|[GM]bits?)(?:/s(?:ec)?|ps)\b|[(\[](?:[mn]?s|[mn]?sec|seconds)[)\]]";
    /// Matches the heading of a column that is derived from other columns, or that does not hold a mean.
    DERIVED = r"(?i)%|Δ|\b(?:ratio|speed-?up|slowdown|diff(?:erence)?|delta|change|improvement|gain|factor|overhead|std\w*|dev|error|min|max|iter\w*|transmit)\b";
    /// Matches a pair of buffer locations, such as `D D`, `H2D` or `Host to Device`.
    BUFFER_PAIR = r"(?i)\b(host|device|gpu|cpu|h|d)(?:\s*(?:to|2|->|→|-|/)\s*|\s*)(host|device|gpu|cpu|h|d)\b";
    /// Matches words that any heading could have, and that are therefore removed from labels.
    GENERIC_WORDS = r"(?i)#|\b(?:avg|average|size)\b|\(b\)|[(\[]\s*[)\]]";
    /// Matches a label that only numbers a repeat, such as `run 2`.
    REPEAT = r"(?i)^(?:(?:run|trial|rep|repeat|try)\s*)?[0-9]{0,2}$";
    UNIT_IN_CELL = r"\s*(?:[uµμ]s|MB/s)$";
}

/// One run in a grid: a column of values, and the columns that go with it.
pub(super) struct GridRun {
    pub(super) builder: TableBuilder,
    /// The index of the column that holds this run's message sizes.
    size_column: usize,
    /// The index of the value column, followed by those of any message rate, validation and percentile columns.
    column_indices: Vec<usize>,
}

/// A grid whose rows are being read.
#[derive(Default)]
pub(super) struct Grid {
    pub(super) runs: Vec<GridRun>,
    /// A note for each skipped column, with the reason.
    pub(super) notes: Vec<String>,
    decimal_mark: Option<char>,
}

impl Grid {
    /// Finds the runs of a grid from its header and its first row. `above` holds any title, buffers and settings from
    /// the `#` lines above the header.
    pub(super) fn new(header: &GridHeader, first_row: &[&str], above: &TableBuilder) -> Self {
        let first_size = first_row.iter().position(|cell| !cell.is_empty()).unwrap_or(0);
        let width = header.lines.iter().map(Vec::len).chain([first_row.len()]).max().unwrap_or(0).min(MAX_COLUMNS);
        let has_word_per_cell = header.lines.iter().flatten().any(|cell| cell == "#" || cell == "OSU");
        let is_used = |index: &usize| {
            first_row.get(*index).is_some_and(|cell| !cell.is_empty())
                || (!has_word_per_cell && !header.column(*index).is_empty())
        };
        let column_indices = (first_size + 1..width).filter(is_used).collect_vec();
        let (mut grid, header_text) = (Self::default(), header.text());
        let (mut size_column, mut title, mut unit_heading) =
            (first_size, header.title().or(above.title.clone()), String::new());
        let mut labels = Vec::new();
        for &index in &column_indices {
            // With only one value column, the whole header describes it, whichever cells the words are in.
            let text = if column_indices.len() == 1 { header_text.clone() } else { header.column(index) };
            title = find_title(&text).filter(|_| column_indices.len() > 1).or(title);
            let name = HEADER_FACT.replace_all(&without_title(&text), "").into_owned();
            let cell = first_row.get(index).copied().unwrap_or_default();
            let detail = syntax::classify_column(name.trim());
            let is_detail = matches!(detail, ColumnKind::MessageRate | ColumnKind::Percentile(_))
                || parse_pass_fail(cell).is_some();
            let skip_note = |why: &str| {
                format!("left out the column '{}' of the table at line {}, {why}", label(&name), header.start_line)
            };
            let is_derived = DERIVED.is_match(&name);
            if column_indices.len() > 1 && mentions_size(&name) && parse_size_cell(cell).is_some() && !is_derived {
                size_column = index;
            } else if let Some(run) = grid.runs.last_mut().filter(|_| is_detail) {
                run.column_indices.push(index);
                run.builder.columns.get_or_insert_default().push(detail);
            } else if column_indices.len() > 1 && (is_derived || cell.ends_with(['%', 'x', '×'])) {
                grid.notes.push(skip_note("which contains no mean latency or bandwidth"));
            } else if title.as_ref().and_then(|title| title.benchmark).map(ColumnKind::for_benchmark)
                == Some(ColumnKind::Overall)
            {
                // The columns are different times of one run, and must not be taken for several runs of a latency.
                grid.notes.push(skip_note("which is of a nonblocking collective that is not in OSU's layout"));
            } else {
                // The unit may be given only once, above the first of several columns.
                if find_unit(&name).is_some() {
                    unit_heading.clone_from(&name);
                }
                let unit = find_unit(&unit_heading).or_else(|| find_unit(cell)).or(above.value_column());
                if unit == Some(ColumnKind::Other) || SIZE_IN_OTHER_UNIT.is_match(&header.column(size_column)) {
                    grid.notes.push(skip_note("which is not in bytes and us or MB/s"));
                    continue;
                }
                let fits = |title: &Title| title.benchmark.is_none_or(|benchmark| ColumnKind::fits(unit, benchmark));
                let mut builder = TableBuilder::new(title.clone().filter(fits), header.start_line);
                let unit =
                    unit.or(builder.title.as_ref().and_then(|title| title.benchmark).map(ColumnKind::for_benchmark));
                (builder.columns, builder.buffers, builder.facts) =
                    (unit.map(|unit| vec![unit]), above.buffers.clone(), above.facts.clone());
                let headings = [&header_text, &header.column(size_column), &text];
                for fact in headings.into_iter().flat_map(|text| HEADER_FACT.find_iter(text)) {
                    builder.apply_header_line(syntax::classify(&format!("# {}", fact.as_str())));
                }
                (builder.is_grid_column, builder.params) = (true, above.params.clone());
                grid.runs.push(GridRun { builder, size_column, column_indices: vec![index] });
                labels.push(name);
            }
        }
        grid.set_buffers_and_labels(&labels, &header.column(first_size));
        grid
    }

    /// Sets the buffers of each run from its heading, or else from `corner`, the heading of the size column. If there
    /// are several runs, the rest of each heading becomes the label that tells them apart.
    fn set_buffers_and_labels(&mut self, headings: &[String], corner: &str) {
        let any_has_buffers = headings.iter().any(|heading| BUFFER_PAIR.is_match(heading));
        for (run, heading) in self.runs.iter_mut().zip(headings) {
            if let Some(found) = BUFFER_PAIR.captures(heading).or_else(|| BUFFER_PAIR.captures(corner)) {
                let kind = |location: &str| if location.starts_with(['h', 'H', 'c', 'C']) { "H" } else { "D" };
                run.builder.buffers = Some(format!("{} {}", kind(&found[1]), kind(&found[2])));
            }
            if let Some(title) = run.builder.title.as_mut().filter(|_| any_has_buffers) {
                title.host_only = false;
            }
            let label = label(&BANDWIDTH.replace_all(&LATENCY.replace_all(&BUFFER_PAIR.replace(heading, ""), ""), ""));
            if headings.len() > 1 && !REPEAT.is_match(&label) {
                run.builder.facts.insert(Fact::Label, label);
            }
        }
    }

    /// Returns whether some run has at least `min_rows` rows, and its last `min_rows` sizes are 0 or powers of two.
    pub(super) fn has_powers_of_two(&self, min_rows: usize) -> bool {
        self.runs.iter().map(|run| &run.builder.rows.points).any(|points| {
            points.len() >= min_rows
                && points.iter().rev().take(min_rows).all(|point| point.size == 0 || point.size.is_power_of_two())
        })
    }

    /// Adds one line of cells to every run, and returns the outcome for each.
    pub(super) fn add_row(&mut self, cells: &[&str]) -> Vec<RowOutcome> {
        let cell = |index: usize| cells.get(index).copied().unwrap_or_default();
        let mut add = |run: &mut GridRun| {
            let run_cells = run.column_indices.iter().map(|&index| cell(index)).collect_vec();
            let passed = run_cells.iter().find_map(|cell| parse_pass_fail(cell));
            if !run_cells[0].contains(char::is_alphanumeric) {
                return RowOutcome::Ignored;
            }
            let value_text = UNIT_IN_CELL.replace(run_cells[0], "");
            self.decimal_mark = self.decimal_mark.or(numbers::detect_decimal_mark(&value_text));
            let value = numbers::parse_value(&value_text, self.decimal_mark.or(Some('.')));
            match (parse_size_cell(cell(run.size_column)), value) {
                (Some(size), Ok((value, decimals))) => {
                    let detail =
                        rows::parse_detail(run.builder.columns.as_deref().unwrap_or_default(), &run_cells).boxed();
                    run.builder.rows.push(DataPoint { size, value, passed, detail }, decimals.clamp(0, 9) as usize)
                }
                (Some(size), Err(_)) if passed == Some(false) => run.builder.rows.mark_failed(Some(size)),
                _ => RowOutcome::Suspicious("where a size or a value is not a number"),
            }
        };
        self.runs.iter_mut().map(&mut add).collect()
    }
}

/// Returns the column type that `text` names. It is `Other` for an unsupported unit, such as GB/s.
fn find_unit(text: &str) -> Option<ColumnKind> {
    let units =
        [(&OTHER_UNIT, ColumnKind::Other), (&BANDWIDTH, ColumnKind::Bandwidth), (&LATENCY, ColumnKind::Latency)];
    units.into_iter().find(|(pattern, _)| pattern.is_match(text)).map(|(_, unit)| unit)
}

fn label(heading: &str) -> String {
    GENERIC_WORDS.replace_all(heading, " ").split_whitespace().join(" ")
}
