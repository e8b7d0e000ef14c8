//! A table of text with a title and footnotes, which can be rendered for a terminal, as Markdown or as HTML.

use std::collections::BTreeMap;
use std::fmt;

use comfy_table::presets::NOTHING;
use ferrybench_record::text::sanitize;
use itertools::Itertools;

/// A table of plain-text cells. Each output format escapes the cells itself. `Display` renders it for a terminal.
pub struct TextTable {
    pub(crate) title: String,
    pub(crate) headings: Vec<String>,
    pub(crate) rows: Vec<Vec<String>>,
    pub(crate) footnotes: Vec<String>,
}

impl TextTable {
    /// Builds a table from text that is already sanitized. Returns `None` if there are no rows.
    pub(crate) fn new<const N: usize>(
        title: &str,
        headings: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Option<Self> {
        let table = Self {
            title: title.into(),
            headings: headings.map(Into::into).into(),
            rows: rows.map(Vec::from).collect(),
            footnotes: Vec::new(),
        };
        (!table.rows.is_empty()).then_some(table)
    }

    /// Builds a table and sanitizes its headings and cells. Returns `None` if there are no rows.
    pub fn sanitized<const N: usize>(
        title: &str,
        headings: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Option<Self> {
        Self::sanitized_dynamic(title, headings.into_iter().map(Into::into), rows.map(Vec::from))
    }

    /// Builds a table as [`Self::sanitized`] does, for a number of columns that is known only at run time.
    pub fn sanitized_dynamic(
        title: &str,
        headings: impl Iterator<Item = String>,
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Option<Self> {
        let headings = headings.map(|text| sanitize(&text)).collect();
        let rows: Vec<_> = rows.map(|row| row.iter().map(|text| sanitize(text)).collect()).collect();
        (!rows.is_empty()).then(|| Self { title: title.into(), headings, rows, footnotes: Vec::new() })
    }

    /// Replaces the footnotes, which are printed below the table.
    pub fn with_footnotes(self, notes: impl IntoIterator<Item = String>) -> Self {
        Self { footnotes: notes.into_iter().collect(), ..self }
    }

    /// Returns whether a cell is one of the uppercase failure verdicts, which the HTML report highlights.
    pub(crate) fn is_failure_cell(cell: &str) -> bool {
        ["FAIL", "FAILED", "BROKE", "MISNAMED", "INCOMPLETE", "REGRESSION", "MISSING", "MISSED"].contains(&cell)
    }

    pub(crate) fn to_markdown(&self) -> String {
        let line = |cells: &[String]| {
            cells.iter().fold("|".to_owned(), |line, cell| format!("{line} {} |", escape_markdown(cell))) + "\n"
        };
        let (rule, rows) = ("---|".repeat(self.headings.len()), self.rows.iter().map(|row| line(row)));
        format!("### {}\n\n{}|{rule}\n{}", escape_markdown(&self.title), line(&self.headings), rows.collect::<String>())
    }
}

impl fmt::Display for TextTable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut grid = comfy_table::Table::new();
        grid.load_style(NOTHING).set_header(&self.headings).add_rows(&self.rows);
        writeln!(out, "{}\n{}", self.title, grid.trim_fmt())?;
        self.footnotes.iter().try_for_each(|note| writeln!(out, "Note: {note}"))
    }
}

/// Escapes text so that Markdown shows it literally, without formatting, links or mentions.
pub(crate) fn escape_markdown(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '<' | '>' | '&' | '@' => format!("&#{};", u32::from(c)),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '#' => format!("\\{c}"),
        _ => c.into(),
    });
    escaped.collect::<String>().replace("://", "\\://").replace("www.", "www\\.")
}

/// Merges rows that differ only in `column` into one row, which lists their values separated by commas.
pub(crate) fn merge_rows<const N: usize>(rows: Vec<[String; N]>, column: usize) -> Vec<[String; N]> {
    let (mut merged, mut indexes) = (Vec::new(), BTreeMap::new());
    for mut row in rows.into_iter().unique() {
        let cell = std::mem::take(&mut row[column]);
        let index = *indexes.entry(row.clone()).or_insert(merged.len());
        merged.extend((index == merged.len()).then_some(row));
        let cells: &mut String = &mut merged[index][column];
        cells.extend([if cells.is_empty() { "" } else { ", " }, &cell]);
    }
    merged
}
