//! A titled grid of text, for a terminal, Markdown or a page.

use std::collections::BTreeMap;
use std::fmt;

use comfy_table::presets::NOTHING;
use itertools::Itertools;

use crate::text::clean;

/// Its cells are plain text, which each way of showing it escapes.
pub struct Sheet {
    pub(crate) title: String,
    pub(crate) headings: Vec<String>,
    pub(crate) rows: Vec<Vec<String>>,
    pub(crate) footnotes: Vec<String>,
}

impl Sheet {
    /// None if there are no rows.
    pub(crate) fn of<const N: usize>(
        title: &str,
        headings: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Option<Self> {
        let sheet = Self {
            title: title.into(),
            headings: headings.map(Into::into).into(),
            rows: rows.map(Vec::from).collect(),
            footnotes: Vec::new(),
        };
        (!sheet.rows.is_empty()).then_some(sheet)
    }

    /// The same, of text that has yet to be made safe to show.
    pub fn of_foreign<const N: usize>(
        title: &str,
        headings: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Option<Self> {
        Self::foreign(title, headings.into_iter().map(Into::into), rows.map(Vec::from))
    }

    /// Likewise, with any number of columns.
    pub fn foreign(
        title: &str,
        headings: impl Iterator<Item = String>,
        rows: impl Iterator<Item = Vec<String>>,
    ) -> Option<Self> {
        let headings = headings.map(|text| clean(&text)).collect();
        let rows: Vec<_> = rows.map(|row| row.iter().map(|text| clean(text)).collect()).collect();
        (!rows.is_empty()).then(|| Self { title: title.into(), headings, rows, footnotes: Vec::new() })
    }

    /// With these lines under it.
    pub fn with_notes(self, notes: impl IntoIterator<Item = String>) -> Self {
        Self { footnotes: notes.into_iter().collect(), ..self }
    }

    /// Whether a cell is a verdict that fails, which is written in capitals.
    pub(crate) fn is_alarm(cell: &str) -> bool {
        ["FAIL", "FAILED", "BROKE", "MISNAMED", "INCOMPLETE", "REGRESSION", "MISSING", "MISSED"].contains(&cell)
    }

    pub(crate) fn markdown(&self) -> String {
        let line = |cells: &[String]| {
            cells.iter().fold("|".to_owned(), |line, cell| format!("{line} {} |", markdown(cell))) + "\n"
        };
        let (rule, rows) = ("---|".repeat(self.headings.len()), self.rows.iter().map(|row| line(row)));
        format!("### {}\n\n{}|{rule}\n{}", markdown(&self.title), line(&self.headings), rows.collect::<String>())
    }
}

impl fmt::Display for Sheet {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut grid = comfy_table::Table::new();
        grid.load_style(NOTHING).set_header(&self.headings).add_rows(&self.rows);
        writeln!(out, "{}\n{}", self.title, grid.trim_fmt())?;
        self.footnotes.iter().try_for_each(|note| writeln!(out, "Note: {note}"))
    }
}

/// Text that Markdown shows as it is.
pub(crate) fn markdown(text: &str) -> String {
    let escaped = text.chars().map(|c| match c {
        '<' | '>' | '&' | '@' => format!("&#{};", u32::from(c)),
        '\\' | '`' | '*' | '_' | '[' | ']' | '|' | '~' | '$' | '#' => format!("\\{c}"),
        _ => c.into(),
    });
    escaped.collect::<String>().replace("://", "\\://").replace("www.", "www\\.")
}

/// Makes one row of those that differ only in this column.
pub(crate) fn merge<const N: usize>(rows: Vec<[String; N]>, column: usize) -> Vec<[String; N]> {
    let (mut merged, mut places) = (Vec::new(), BTreeMap::new());
    for mut row in rows.into_iter().unique() {
        let cell = std::mem::take(&mut row[column]);
        let place = *places.entry(row.clone()).or_insert(merged.len());
        merged.extend((place == merged.len()).then_some(row));
        let cells: &mut String = &mut merged[place][column];
        cells.extend([if cells.is_empty() { "" } else { ", " }, &cell]);
    }
    merged
}
