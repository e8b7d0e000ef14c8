//! What one line of a log is, once the marks of mail, launchers and loggers are off it.

use std::borrow::Cow;

use super::percent;
use crate::benchmark::Benchmark;
use crate::patterns::patterns;
use crate::text::clean;

patterns! {
    COLOUR = r"\x1b\[[0-9;]*[A-Za-z]";
    /// Marks at the start of a line that say nothing of its writer: quoting, an ellipsis, a time.
    IDLE = r"(?x)^(?: [\s>|] | \[\.\.\.\]
        | \[ [^\]]* [0-9]:[0-9]{2}:[0-9]{2} [^\]]* \] :?
        | [A-Z][a-z]{2} \s [A-Z][a-z]{2} \s+ [0-9]+ \s [0-9:]{8} \s [0-9]{4}
        | (?:[0-9/-]{8,10}[T\ ])? [0-9]{2}:[0-9]{2}:[0-9]{2} [0-9A-Z.,+:-]* \s )+";
    /// One that does: Open MPI's tag, MPICH's `[0]`, Slurm's `0:` or a host's name.
    LABEL = r"^(?:\[[^\]\s]*\](?:<std(?:out|err)>)?:?|<std(?:out|err)>:|[0-9A-Za-z_.-]+:\s)";
    /// Open MPI tags each write, and OSU writes a row in several.
    TAG = r"\[[^\]\s]*\](?:\[[^\]\s]*\])*<std(?:out|err)>:";
    TITLE = r"(?i-u)^(?:#\s*)?(OSU|ferrybench)\s+([ -~]{1,80}?)\s+Test\b(?:\s+v([0-9][\w.+-]*))?";
    OSU_NAME = r"(?i-u)^(?:(MPI)(-\w+)? |MPI|[NRX]CCL|OpenSHMEM|UPC)([ -~]*)";
    HEADING = r"(?i-u)^(?:#\s*Size\s+|Size\s+((?:Avg )?Latency|(?:Bi-)?Bandwidth|MB/s))";
    /// The headings that have spaces in them, or else any word.
    COLUMN = r"(?ix) (?:(?:Avg|Min|Max)\s+)? Latency\s*\(us\) | (?:Bi-)? Bandwidth\s*\(MB/s\)
        | P[0-9.]+\s+Tail\s+\S+ | Transmit\s+Size | \S+";
    PLACES = r"(?i-u)^#?\s*Send Buffer on \w+ \((\w+)\) and Receive Buffer on \w+ \((\w+)\)";
    DATATYPE = r"(?i-u)^#\s*Datatype:\s*(\w+)";
    PAIRS = r"(?i-u)^#\s*\[ pairs: (\d+) \](?:\s*\[ window size: (\w+) \])?";
}

pub(super) enum Line<'a> {
    Title(Title),
    Heading(Vec<Column>),
    Buffers(String),
    Datatype(String),
    /// The pairs and the window of mbw_mr.
    Pairs(&'a str, Option<&'a str>),
    /// With the size that it names.
    ValidationError(Option<usize>),
    Row(Row<'a>),
    /// The text of any other `#` line.
    Comment(&'a str),
    Noise,
}

#[derive(Clone)]
pub(super) struct Title {
    /// None for a benchmark that we do not read.
    pub(super) kind: Option<Benchmark>,
    pub(super) name: String,
    pub(super) program: String,
    pub(super) ours: bool,
    /// Whether it is from a build without GPUs, in a benchmark whose title would name them.
    pub(super) host_only: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Column {
    Time,
    Rate,
    Messages,
    Percentile(f64),
    Other,
}

/// A line that starts with a whole number and something like another number.
pub(super) struct Row<'a> {
    pub(super) size: usize,
    /// The figure, and the cells after it.
    pub(super) cells: Vec<&'a str>,
    /// Whether the figure ends where OSU's layout puts its end.
    pub(super) laid_out: bool,
}

/// A line without colours, the unbreakable spaces of web mail, or tags after its first.
pub(super) fn plain(line: &str) -> Cow<'_, str> {
    let line = if line.contains('\x1b') { COLOUR.replace_all(line, "") } else { line.into() };
    let line = if line.contains('\u{a0}') { line.replace('\u{a0}', " ").into() } else { line };
    match line.contains("<std").then(|| TAG.find(&line)).flatten() {
        Some(first) => format!("{}{}", &line[..first.end()], TAG.replace_all(&line[first.end()..], "")).into(),
        None => line,
    }
}

/// Splits a line into the labels that say who wrote it, such as `0:` or `node7:`, and what was written.
pub(super) fn unwrap(mut line: &str) -> (String, &str) {
    let mut writer = String::new();
    loop {
        line = &line[IDLE.find(line).map_or(0, |mark| mark.end())..];
        let Some(mark) = LABEL.find(line) else { return (writer, line.trim_end()) };
        writer.push_str(mark.as_str().trim_end());
        line = &line[mark.end()..];
    }
}

pub(super) fn classify(text: &str) -> Line<'_> {
    if let Some(row) = row(text) {
        return Line::Row(row);
    }
    // Output that did not end its line may stand before a title.
    if let Some(title) = title(text).or_else(|| title(&text[text.rfind('#')?..])) {
        return Line::Title(title);
    }
    if text.starts_with("DATA VALIDATION ERROR") {
        let size = text.split_once("size ").and_then(|(_, size)| size.trim_end_matches('.').parse().ok());
        return Line::ValidationError(size);
    }
    if !text.starts_with(['#', 'S', 's']) {
        return Line::Noise;
    }
    if let Some(found) = HEADING.captures(text) {
        let names = &text[found.get(1).map_or(found[0].len(), |first| first.start())..];
        Line::Heading(COLUMN.find_iter(names).map(|name| column(name.as_str())).collect())
    } else if let Some(found) = PLACES.captures(text) {
        Line::Buffers(clean(&format!("{} {}", &found[1], &found[2]).to_uppercase()))
    } else if let Some(found) = DATATYPE.captures(text) {
        Line::Datatype(clean(&found[1].to_uppercase()))
    } else if let Some(found) = PAIRS.captures(text) {
        Line::Pairs(found.get(1).map_or("", |pairs| pairs.as_str()), found.get(2).map(|window| window.as_str()))
    } else {
        text.strip_prefix('#').map_or(Line::Noise, |comment| Line::Comment(comment.trim()))
    }
}

fn row(text: &str) -> Option<Row<'_>> {
    let (size, rest) =
        text.split_once(char::is_whitespace).filter(|_| text.starts_with(|c: char| c.is_ascii_digit()))?;
    let (size, rest) = (size.parse().ok()?, rest.trim_start());
    let is_number = rest.starts_with(|c: char| c.is_ascii_digit())
        || ["inf", "nan", "-nan"].iter().any(|word| rest.starts_with(word));
    let cells: Vec<_> = is_number.then(|| rest.split_whitespace().collect())?;
    let after = rest.trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let laid_out = (28..=31).contains(&(text.len() - after.len()));
    Some(Row { size, cells, laid_out })
}

fn title(text: &str) -> Option<Title> {
    let found = TITLE.is_match(text).then(|| TITLE.captures(text))??;
    let (ours, name) =
        (!found[1].eq_ignore_ascii_case("OSU"), found[2].split_whitespace().collect::<Vec<_>>().join(" "));
    let osu = if ours { None } else { Some(OSU_NAME.captures(&name)?) };
    let benchmark = osu.as_ref().map_or(name.as_str(), |osu| if osu.get(1).is_some() { &osu[3] } else { "" });
    let kind = match benchmark.to_ascii_lowercase().as_str() {
        "latency" => Some(Benchmark::Latency),
        "bandwidth" => Some(Benchmark::Bw),
        "bi-directional bandwidth" => Some(Benchmark::Bibw),
        "multiple bandwidth / message rate" => Some(Benchmark::MbwMr),
        "multi latency" => Some(Benchmark::MultiLat),
        _ => None,
    };
    let host_only = osu.is_some_and(|osu| osu.get(2).is_none()) && !kind.is_some_and(Benchmark::has_pairs);
    let version = found.get(3).map_or("", |version| version.as_str());
    let program = clean(&format!("{} {version}", if ours { "ferrybench" } else { "OSU" }));
    Some(Title { kind, name: clean(&name), program, ours, host_only })
}

fn column(name: &str) -> Column {
    let name = name.to_ascii_lowercase();
    match name.split_whitespace().next().and_then(percent) {
        Some(percent) => Column::Percentile(percent),
        None if name.starts_with("min") || name.starts_with("max") => Column::Other,
        None if name.contains("latency") && name.ends_with("(us)") => Column::Time,
        None if name.contains("mb/s") => Column::Rate,
        None if name == "messages/s" => Column::Messages,
        None => Column::Other,
    }
}
