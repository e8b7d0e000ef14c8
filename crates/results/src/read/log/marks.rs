//! The prefixes that mail, launchers, containers and loggers put before a line, and the writer that they name.

use std::borrow::Cow;

use itertools::Itertools;

use crate::patterns::patterns;

/// Labels that are no hosts. A name that follows one is a logger's.
const LOG_LEVELS: [&str; 11] =
    ["debug", "error", "info", "log", "notice", "out", "output", "stdout", "stderr", "warn", "warning"];

patterns! {
    COLOUR = r"\x1b\[[0-9;?]*[A-Za-z]";
    /// Prefixes that say nothing of the writer: quoting, an ellipsis, a time, or a place in a logger's source code.
    IDLE = r"(?x)^(?: [\s>|│] | \[\.\.\.\]
        | \[ [^\]]* [0-9]:[0-9]{2}:[0-9]{2} [^\]]* \] :?
        | \[ \ * [0-9]+\.[0-9]+ s? \] :? | [0-9]+\.[0-9]+ s?: \s
        | [\[{(] [A-Za-z0-9_/.-]+ \.(?:py|sh|cc?|cpp|go|rs) (?::[0-9]+)? [\]})] :?
        | [A-Z][a-z]{2} \s [A-Z][a-z]{2} \s+ [0-9]+ \s [0-9:]{8} \s [0-9]{4}
        | (?:[0-9/-]{8,10}[T\ ])? [0-9]{2}:[0-9]{2}:[0-9]{2} [0-9A-Z.,+:-]* \s )+";
    /// Prefixes that name it: Open MPI's tag, MPICH's `[0]`, Slurm's `0:`, a host's name, or a container of `docker compose`.
    LABEL = r"(?x)^(?: \[[^\]\s]*\] (?:<std(?:out|err)>)? :? | <std(?:out|err)>: | [0-9A-Za-z_.-]+:\s
        | [A-Za-z][0-9A-Za-z_.-]* \ + \| (?:\ |$) )";
    /// `gh run view --log` writes the job and the step, and then the time.
    GITHUB = r"^([^\t#]+\t[^\t]+\t)\x{feff}?([0-9]{4}-[0-9]{2}-[0-9]{2}T)";
    /// Open MPI tags each write, with the time if it is asked to, and OSU writes a row in several.
    TAG = r"(?x) (?: [A-Z][a-z]{2}\ [A-Z][a-z]{2}\ +[0-9]+\ [0-9:]{8}\ [0-9]{4} | \[ [^\[\]]* [0-9]:[0-9]{2}:[0-9]{2} [^\[\]]* \] )?
        (?: \[[^\[\]\s]*\] )* <std(?:out|err|diag)>:";
    TIME = r"(?:[0-9/-]{8,10}T)?[0-9]{2}:[0-9]{2}:[0-9]{2}[0-9.,]*";
    /// The end of a write that may have been the last of its line.
    COMPLETE = r"(?:\.[0-9]{2}|Pass|Fail|[).])$";
}

/// Who wrote a line, as far as its prefix says.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Writer {
    /// Which of several tables that stand side by side, from the left.
    pub(super) lane: usize,
    pub(super) labels: String,
    /// From a label such as `node7:` or `10.0.0.7:`, as pdsh and clush write it.
    pub(super) host: Option<String>,
}

impl Writer {
    /// The writer of what follows a prefix of no known form. Its words count, but not its times and counters.
    pub(super) fn behind(&self, prefix: &str) -> Self {
        let is_name = |word: &&str| {
            let word = word.trim_start_matches(|c: char| !c.is_alphanumeric());
            word.starts_with(char::is_alphabetic) && !word.contains(['=', '"']) && !is_source_line(word)
        };
        let prefix = TIME.replace_all(prefix, " ");
        let names = prefix.split_whitespace().filter(is_name);
        let names = names.map(|word| word.trim_end_matches(|c: char| !c.is_alphanumeric()));
        let mut writer = self.clone();
        writer.labels.extend(names);
        writer
    }
}

/// Whether a word is like `runner.py:141]`.
fn is_source_line(word: &str) -> bool {
    let word = word.trim_end_matches(|c: char| !c.is_alphanumeric());
    word.rsplit_once(':').is_some_and(|(_, line)| line.parse::<u32>().is_ok())
}

/// A line without colours or the unbreakable spaces of web mail, and with GitHub's job and step as a label like MPICH's.
pub(super) fn plain(line: &str) -> Cow<'_, str> {
    let line = if line.contains('\x1b') { COLOUR.replace_all(line, "") } else { line.into() };
    let line = if line.is_ascii() { line } else { line.replace('\u{a0}', " ").into() };
    let github = line.contains('\t').then(|| GITHUB.captures(&line)).flatten();
    match github.and_then(|found| found.get(1).zip(found.get(2))) {
        Some((step, time)) => {
            let label = step.as_str().replace(|c: char| !c.is_alphanumeric(), "_");
            format!("[_{label}] {}", &line[time.start()..]).into()
        }
        None => line,
    }
}

/// Turns a line with several of Open MPI's tags into one line for each rank and stream. None if it has fewer.
pub(super) fn untangle(line: &str) -> Option<Vec<String>> {
    line.contains('<').then(|| line.matches("<std").nth(1))??;
    let tags = TAG.find_iter(line).collect_vec();
    let mut before = &line[..tags.first()?.start()];
    let ends = tags.iter().skip(1).map(|tag| tag.start()).chain([line.len()]);
    let writes = tags.iter().zip(ends).map(|(tag, end)| {
        let label = &tag.as_str()[IDLE.find(tag.as_str()).map_or(0, |time| time.end())..];
        (label, (tag.start(), &line[tag.end()..end]))
    });
    let by_label = writes.into_group_map().into_iter().sorted_by_key(|(_, writes)| writes[0].0);
    let lines = by_label.map(|(label, writes)| {
        let mut line = format!("{}{label}", std::mem::take(&mut before));
        for (_, write) in writes {
            // The figure of one row must not run into the size of the next.
            let is_complete = COMPLETE.is_match(&line);
            line.extend([if is_complete && !write.starts_with(' ') { "  " } else { "" }, write]);
        }
        line
    });
    Some(lines.collect())
}

/// Splits a line into its writer and what was written.
pub(super) fn unwrap(mut line: &str) -> (Writer, &str) {
    let (mut writer, mut is_logged) = (Writer::default(), false);
    loop {
        line = &line[IDLE.find(line).map_or(0, |mark| mark.end())..];
        let Some(mark) = LABEL.find(line) else { return (writer, line.trim_end()) };
        let label = mark.as_str().trim_end();
        line = &line[mark.end()..];
        writer.labels.push_str(label);
        let name = label.strip_suffix(':').filter(|name| !name.contains(['[', '<']));
        if let Some(name) = name.filter(|name| name.parse::<u64>().is_err()) {
            is_logged |= LOG_LEVELS.iter().any(|level| name.eq_ignore_ascii_case(level));
            writer.host = writer.host.or_else(|| (!is_logged).then(|| name.into()));
        }
    }
}
