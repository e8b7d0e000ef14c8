//! Tables with a column for each run: those of Markdown, and OSU's layout with further columns pasted in.

use itertools::Itertools;

use super::marks;
use crate::patterns::patterns;
use crate::read::cells;
use crate::read::draft::Draft;
use crate::read::rows::{self, Fit, verdict};
use crate::read::syntax::{self, Column, Line, Title};
use crate::table::{Fact, Point};
use crate::text::{clean_whole, parse_size};

/// The most columns that are read, and the most lines of a header that are kept.
const MAX_COLUMNS: usize = 128;
const MAX_HEADER_LINES: usize = 12;
const BARS: [char; 3] = ['|', '│', '┃'];

patterns! {
    SIZE = r"(?i)(?:^|[^a-z])(?:size|bytes|msg|length)(?:$|[^a-z])";
    SIZE_IN_OTHER_UNIT = r"(?i)[(\[](?:[kmg]i?b|[km]bytes)[)\]]";
    TITLE = r"(?i)(?:OSU|OMB[ -]Py\w*|ferrybench)\s.{1,80}?\sTest\b(?:\s+v[0-9][\w.+-]*)?";
    FACT = r"(?i)Datatype:\s*\w+\.?|Send Buffer on \w+ \(\w+\) and Receive Buffer on \w+ \(\w+\)|\[ pairs: [0-9]+ \](?:\s*\[ window size: \w+ \])?";
    TIME = r"(?i)\b(?:[uµμ]s(?:ecs?)?|microseconds|latency|lat)\b";
    RATE = r"(?i:\b(?:(?:bi-?)?bandwidth|(?:bi)?bw)\b)|\bMB(?:ytes)?/s(?:ec)?\b|\bMBps\b";
    OTHER_UNIT = r"\b(?:[GgKkT]i?[Bb]|MiB|Mb|[GM]bits?)(?:/s(?:ec)?|ps)\b|[(\[](?:[mn]?s|[mn]?sec|seconds)[)\]]";
    /// A column that is worked out from the others, or is no mean.
    DERIVED = r"(?i)%|Δ|\b(?:ratio|speed-?up|slowdown|diff(?:erence)?|delta|change|improvement|gain|factor|overhead|std\w*|dev|error|min|max|iter\w*|transmit)\b";
    PLACES = r"(?i)\b(host|device|gpu|cpu|h|d)(?:\s*(?:to|2|->|→|-|/)\s*|\s*)(host|device|gpu|cpu|h|d)\b";
    /// Words that every column could have.
    GENERAL = r"(?i)#|\b(?:avg|average|size)\b|\(b\)|[(\[]\s*[)\]]";
    REPEAT = r"(?i)^(?:(?:run|trial|rep|repeat|try)\s*)?[0-9]{0,2}$";
    UNIT_IN_CELL = r"\s*(?:[uµμ]s|MB/s)$";
}

/// The cells of a line, if it is one of a table with bars between its columns.
pub(super) fn cells_of(line: &str) -> Option<Vec<&str>> {
    let first_bar = if line.is_ascii() { line.find('|') } else { line.find(BARS) }?;
    // After a time, a bar may also be a logger's.
    let (before, is_closed) = (line[..first_bar].trim_matches(['>', ' ', '\t']), line.trim_end().ends_with(BARS));
    let is_boxed = before.is_empty() || (is_closed && marks::unwrap(&line[..first_bar]).1.is_empty());
    let text = if is_boxed { &line[first_bar..] } else { line.trim_start_matches(['>', ' ']) };
    let text = text.trim_end();
    let cells = text.strip_suffix(BARS).filter(|_| is_boxed).unwrap_or(text).split(BARS).skip(usize::from(is_boxed));
    let cells = cells.map(|cell| cell.trim_matches(|c: char| c.is_whitespace() || c == '*' || c == '`')).collect_vec();
    // Two whole tables may stand side by side with a bar between them, and `docker compose` writes one after a name.
    let holds_row = |cell: &&str| matches!(syntax::classify(cell), Line::Row(row) if row.cells[0].contains('.'));
    let is_plain = cells.iter().all(|cell| cell.is_empty() || cell.starts_with('#'));
    let is_grid = is_boxed
        || is_rule(&cells)
        || size_in(cells[0]).is_some()
        || (!is_plain && (cells[0].starts_with('#') || SIZE.is_match(cells[0])));
    (is_grid && cells.len() >= 2 && !cells.iter().any(holds_row)).then_some(cells)
}

fn is_rule(cells: &[&str]) -> bool {
    cells.iter().all(|cell| !cell.is_empty() && cell.chars().all(|c| "-:=+ ".contains(c)))
}

/// A size such as `1024`, `1,024` or `1 KiB`. In a column of message sizes, `KB` means the same.
fn size_in(cell: &str) -> Option<usize> {
    let with_unit = || {
        let text = cell.replace(' ', "").to_ascii_uppercase();
        let text = text.strip_suffix("B").filter(|rest| rest.ends_with(['K', 'M', 'G'])).unwrap_or(&text);
        parse_size(text).ok().filter(|&size| size < usize::MAX)
    };
    let whole = || cells::whole(cell).ok().filter(|_| cells::decimal_mark(cell).is_none());
    cell.starts_with(|c: char| c.is_ascii_digit()).then(|| whole().or_else(with_unit))?
}

/// The lines above the rows of a table.
#[derive(Default)]
pub(super) struct Header {
    /// The number of its first line.
    pub(super) start: usize,
    lines: Vec<Vec<String>>,
    has_rule: bool,
}

impl Header {
    /// The header of a table in OSU's layout, from its heading.
    pub(super) fn of_heading(text: &str, start: usize, figures: usize) -> Self {
        let spaced = text.split('\t').flat_map(|part| part.split("  ")).map(str::trim).filter(|name| !name.is_empty());
        let (spaced, known) =
            (spaced.skip(1).collect_vec(), syntax::column_names(text).into_iter().flatten().collect_vec());
        let names =
            [spaced, known].into_iter().find(|names| names.len() == figures).unwrap_or_else(|| vec![text; figures]);
        let mut header = Self::default();
        header.push(&["Size"].into_iter().chain(names).collect_vec(), start);
        header
    }

    pub(super) fn push(&mut self, cells: &[&str], number: usize) {
        if self.lines.is_empty() {
            self.start = number;
        }
        self.has_rule |= is_rule(cells);
        if cells.iter().any(|cell| cell.contains(char::is_alphanumeric)) && self.lines.len() < MAX_HEADER_LINES {
            self.lines.push(cells.iter().take(MAX_COLUMNS).map(|cell| clean_whole(cell)).collect());
        }
    }

    /// Whether it starts a table, and is not a remark between two rows.
    pub(super) fn is_new_table(&self) -> bool {
        (self.has_rule && !self.lines.is_empty()) || self.names_sizes()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Whether it can be the header of results by message size.
    pub(super) fn names_sizes(&self) -> bool {
        self.lines.iter().flatten().any(|cell| SIZE.is_match(cell)) || self.title().is_some()
    }

    fn column(&self, place: usize) -> String {
        self.lines.iter().filter_map(|line| line.get(place)).filter(|cell| !cell.is_empty()).join(" ")
    }

    /// All its words, read across.
    fn text(&self) -> String {
        self.lines.iter().flatten().filter(|cell| !cell.is_empty()).join(" ")
    }

    fn title(&self) -> Option<Title> {
        title_in(&self.column(0)).or_else(|| title_in(&self.text()))
    }
}

fn title_in(text: &str) -> Option<Title> {
    syntax::title(TITLE.find(text)?.as_str())
}

/// Whether a line of cells is a row.
pub(super) fn is_row(cells: &[&str]) -> bool {
    let mut filled = cells.iter().filter(|cell| !cell.is_empty());
    filled.next().is_some_and(|cell| size_in(cell).is_some())
}

/// One column of figures, with the columns of its sizes and its details.
pub(super) struct Run {
    pub(super) draft: Draft,
    size: usize,
    /// That of the figure, and then those of its message rate, verdict and percentiles.
    places: Vec<usize>,
}

/// A table whose rows are being read.
#[derive(Default)]
pub(super) struct Grid {
    pub(super) runs: Vec<Run>,
    /// The columns that are left out, with the reason.
    pub(super) notes: Vec<String>,
    decimal_mark: Option<char>,
}

impl Grid {
    /// Finds the runs of a table from its header and its first row. `above` has what the lines above the header said.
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
            // With one column of figures, it does not matter in which cell a word stands.
            let text = if places.len() == 1 { whole.clone() } else { header.column(place) };
            title = title_in(&text).filter(|_| places.len() > 1).or(title);
            let name = FACT.replace_all(&TITLE.replace_all(&text, ""), "").into_owned();
            let cell = first.get(place).copied().unwrap_or_default();
            let detail = syntax::column(name.trim());
            let is_detail = matches!(detail, Column::Messages | Column::Percentile(_)) || verdict(cell).is_some();
            let left_out = |why: &str| {
                format!("left out the column '{}' of the table at line {}, {why}", label(&name), header.start)
            };
            if places.len() > 1 && SIZE.is_match(&name) && size_in(cell).is_some() && !DERIVED.is_match(&name) {
                size = place;
            } else if let Some(run) = grid.runs.last_mut().filter(|_| is_detail) {
                run.places.push(place);
                run.draft.columns.get_or_insert_default().push(detail);
            } else if places.len() > 1 && (DERIVED.is_match(&name) || cell.ends_with(['%', 'x', '×'])) {
                grid.notes.push(left_out("which holds no mean latency or bandwidth"));
            } else {
                // A unit may stand once, above the first of several columns.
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
        grid.name_runs(&labels);
        grid
    }

    /// Takes the buffers of each run from its heading, and keeps the rest of the heading to tell it from the others.
    fn name_runs(&mut self, headings: &[String]) {
        let any_has_buffers = headings.iter().any(|heading| PLACES.is_match(heading));
        for (run, heading) in self.runs.iter_mut().zip(headings) {
            if let Some((_, places)) = PLACES.captures(heading).map(|found| found.extract::<2>()) {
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

    /// Offers a row to each run. Returns what came of it for each.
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

/// The unit that a heading names. It is `Other` for one that we do not read.
fn unit_in(text: &str) -> Option<Column> {
    let units = [(&OTHER_UNIT, Column::Other), (&RATE, Column::Rate), (&TIME, Column::Time)];
    units.into_iter().find(|(pattern, _)| pattern.is_match(text)).map(|(_, unit)| unit)
}

fn label(heading: &str) -> String {
    GENERAL.replace_all(heading, " ").split_whitespace().join(" ")
}
