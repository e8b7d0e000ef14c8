//! Decides which columns of a grid (a table with one column for each run) hold results, derives the benchmark, buffers
//! and label of each from its heading, and distributes the cells of each row among them.

use itertools::Itertools;

use super::header::{Header, MAX_COLUMNS, names_size, size_in, title_in, without_title};
use crate::patterns::patterns;
use crate::read::cells;
use crate::read::draft::Draft;
use crate::read::rows::{self, Fit, verdict};
use crate::read::syntax::{self, Column, Title};
use crate::table::{Fact, Point};

patterns! {
    SIZE_IN_OTHER_UNIT = r"(?i)[(\[](?:[kmg]i?b|[km]bytes)[)\]]";
    FACT = r"(?i)Datatype:\s*\w+\.?|Send Buffer on \w+ \(\w+\) and Receive Buffer on \w+ \(\w+\)|\[ pairs: [0-9]+ \](?:\s*\[ window size: \w+ \])?";
    TIME = r"(?i)\b(?:[uµμ]s(?:ecs?)?|microseconds|latency|lat)\b";
    RATE = r"(?i:\b(?:(?:bi-?)?bandwidth|(?:bi)?bw)\b)|\bMB(?:ytes)?/s(?:ec)?\b|\bMBps\b";
    OTHER_UNIT = r"\b(?:[GgKkT]i?[Bb]|MiB|Mb|[GM]bits?)(?:/s(?:ec)?|ps)\b|[(\[](?:[mn]?s|[mn]?sec|seconds)[)\]]";
    /// Matches the heading of a column that is derived from other columns, or that does not hold a mean.
    DERIVED = r"(?i)%|Δ|\b(?:ratio|speed-?up|slowdown|diff(?:erence)?|delta|change|improvement|gain|factor|overhead|std\w*|dev|error|min|max|iter\w*|transmit)\b";
    /// Matches a pair of buffer locations, such as `D D`, `H2D` or `Host to Device`.
    PLACES = r"(?i)\b(host|device|gpu|cpu|h|d)(?:\s*(?:to|2|->|→|-|/)\s*|\s*)(host|device|gpu|cpu|h|d)\b";
    /// Matches words that any heading could have, and that are therefore removed from labels.
    GENERAL = r"(?i)#|\b(?:avg|average|size)\b|\(b\)|[(\[]\s*[)\]]";
    /// Matches a label that only numbers a repeat, such as `run 2`.
    REPEAT = r"(?i)^(?:(?:run|trial|rep|repeat|try)\s*)?[0-9]{0,2}$";
    UNIT_IN_CELL = r"\s*(?:[uµμ]s|MB/s)$";
}

/// One run in a grid: a column of values, and the columns that go with it.
pub(super) struct Run {
    pub(super) draft: Draft,
    /// The index of the column that holds this run's message sizes.
    size: usize,
    /// The index of the value column, followed by those of any message rate, validation and percentile columns.
    places: Vec<usize>,
}

/// A grid whose rows are being read.
#[derive(Default)]
pub(super) struct Grid {
    pub(super) runs: Vec<Run>,
    /// A note for each skipped column, with the reason.
    pub(super) notes: Vec<String>,
    decimal_mark: Option<char>,
}

impl Grid {
    /// Finds the runs of a grid from its header and its first row. `above` holds what the lines above the header
    /// stated.
    pub(super) fn new(header: &Header, first: &[&str], above: &Draft) -> Self {
        let first_size = first.iter().position(|cell| !cell.is_empty()).unwrap_or(0);
        let width = header.lines.iter().map(Vec::len).chain([first.len()]).max().unwrap_or(0).min(MAX_COLUMNS);
        let has_words_apart = header.lines.iter().flatten().any(|cell| cell == "#" || cell == "OSU");
        let is_used = |place: &usize| {
            first.get(*place).is_some_and(|cell| !cell.is_empty())
                || (!has_words_apart && !header.column(*place).is_empty())
        };
        let places = (first_size + 1..width).filter(is_used).collect_vec();
        let (mut grid, whole) = (Self::default(), header.text());
        let (mut size, mut title, mut shared) = (first_size, header.title().or(above.title.clone()), String::new());
        let mut labels = Vec::new();
        for &place in &places {
            // With only one value column, the whole header describes it, whichever cells the words are in.
            let text = if places.len() == 1 { whole.clone() } else { header.column(place) };
            title = title_in(&text).filter(|_| places.len() > 1).or(title);
            let name = FACT.replace_all(&without_title(&text), "").into_owned();
            let cell = first.get(place).copied().unwrap_or_default();
            let detail = syntax::column(name.trim());
            let is_detail = matches!(detail, Column::Messages | Column::Percentile(_)) || verdict(cell).is_some();
            let left_out = |why: &str| {
                format!("left out the column '{}' of the table at line {}, {why}", label(&name), header.start)
            };
            if places.len() > 1 && names_size(&name) && size_in(cell).is_some() && !DERIVED.is_match(&name) {
                size = place;
            } else if let Some(run) = grid.runs.last_mut().filter(|_| is_detail) {
                run.places.push(place);
                run.draft.columns.get_or_insert_default().push(detail);
            } else if places.len() > 1 && (DERIVED.is_match(&name) || cell.ends_with(['%', 'x', '×'])) {
                grid.notes.push(left_out("which holds no mean latency or bandwidth"));
            } else {
                // The unit may be given only once, above the first of several columns.
                if unit_in(&name).is_some() {
                    shared.clone_from(&name);
                }
                let unit = unit_in(&shared).or_else(|| unit_in(cell)).or(above.unit());
                if unit == Some(Column::Other) || SIZE_IN_OTHER_UNIT.is_match(&header.column(size)) {
                    grid.notes.push(left_out("which is not in bytes and us or MB/s"));
                    continue;
                }
                let fits = |title: &Title| title.kind.zip(unit).is_none_or(|(kind, unit)| unit == Column::of(kind));
                let mut draft = Draft::new(title.clone().filter(fits), header.start);
                let unit = unit.or(draft.title.as_ref().and_then(|title| title.kind).map(Column::of));
                (draft.columns, draft.buffers, draft.facts) =
                    (unit.map(|unit| vec![unit]), above.buffers.clone(), above.facts.clone());
                for fact in [&whole, &header.column(size), &text].into_iter().flat_map(|text| FACT.find_iter(text)) {
                    draft.describe(syntax::classify(&format!("# {}", fact.as_str())));
                }
                draft.is_column = true;
                grid.runs.push(Run { draft, size, places: vec![place] });
                labels.push(name);
            }
        }
        grid.name_runs(&labels, &header.column(first_size));
        grid
    }

    /// Sets the buffers of each run from its heading, or else from `corner`, the heading of the size column. If there
    /// are several runs, the rest of each heading becomes the label that tells them apart.
    fn name_runs(&mut self, headings: &[String], corner: &str) {
        let any_has_buffers = headings.iter().any(|heading| PLACES.is_match(heading));
        for (run, heading) in self.runs.iter_mut().zip(headings) {
            if let Some((_, places)) =
                PLACES.captures(heading).or_else(|| PLACES.captures(corner)).map(|found| found.extract::<2>())
            {
                let [send, receive] =
                    places.map(|place| if place.starts_with(['h', 'H', 'c', 'C']) { "H" } else { "D" });
                run.draft.buffers = Some(format!("{send} {receive}"));
            }
            if let Some(title) = run.draft.title.as_mut().filter(|_| any_has_buffers) {
                title.host_only = false;
            }
            let label = label(&RATE.replace_all(&TIME.replace_all(&PLACES.replace(heading, ""), ""), ""));
            if headings.len() > 1 && !REPEAT.is_match(&label) {
                run.draft.facts.insert(Fact::Label, label);
            }
        }
    }

    /// Returns whether some run has at least `min_rows` rows, and its last `min_rows` sizes are 0 or powers of two.
    pub(super) fn has_powers_of_two(&self, fewest: usize) -> bool {
        self.runs.iter().map(|run| &run.draft.rows.points).any(|points| {
            points.len() >= fewest
                && points.iter().rev().take(fewest).all(|point| point.size == 0 || point.size.is_power_of_two())
        })
    }

    /// Adds one line of cells to every run, and returns the outcome for each.
    pub(super) fn add(&mut self, cells: &[&str]) -> Vec<Fit> {
        let cell = |place: usize| cells.get(place).copied().unwrap_or_default();
        let mut add = |run: &mut Run| {
            let own = run.places.iter().map(|&place| cell(place)).collect_vec();
            let passed = own.iter().find_map(|cell| verdict(cell));
            if !own[0].contains(char::is_alphanumeric) {
                return Fit::Ignored;
            }
            let figure = UNIT_IN_CELL.replace(own[0], "");
            self.decimal_mark = self.decimal_mark.or(cells::decimal_mark(&figure));
            match (size_in(cell(run.size)), cells::figure(&figure, self.decimal_mark.or(Some('.')))) {
                (Some(size), Ok((value, decimals))) => {
                    let detail = rows::detail(run.draft.columns.as_deref().unwrap_or_default(), &own).boxed();
                    run.draft.rows.push(Point { size, value, passed, detail }, decimals.clamp(0, 9) as usize)
                }
                (Some(size), Err(_)) if passed == Some(false) => run.draft.rows.fail(Some(size)),
                _ => Fit::Doubtful("where a size or a figure is no number"),
            }
        };
        self.runs.iter_mut().map(&mut add).collect()
    }
}

/// Returns the column type that `text` names. It is `Other` for an unsupported unit, such as GB/s.
fn unit_in(text: &str) -> Option<Column> {
    let units = [(&OTHER_UNIT, Column::Other), (&RATE, Column::Rate), (&TIME, Column::Time)];
    units.into_iter().find(|(pattern, _)| pattern.is_match(text)).map(|(_, unit)| unit)
}

fn label(heading: &str) -> String {
    GENERAL.replace_all(heading, " ").split_whitespace().join(" ")
}
