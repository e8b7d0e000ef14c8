//! Works out the benchmark of a table that has no title, from its heading, the lines above it and the earlier titles.

use crate::benchmark::Benchmark;
use crate::read::draft::Draft;
use crate::read::syntax::{Column, Suite, Title};

/// The most lines from text that names a program to the table that it speaks of.
const NEARBY: usize = 8;

/// The program that a line above a table names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Named {
    Benchmark(Benchmark),
    AnotherTest,
}

/// What the lines just above a table say of it.
#[derive(Clone, Copy, Default)]
pub(super) struct Caption {
    pub(super) program: Option<Named>,
    /// The line that names it, unless that is a command, which any amount of output may follow.
    pub(super) line: Option<usize>,
    /// Whether they speak of hosts or devices, so that the buffers may differ from those of the table before.
    pub(super) mentions_buffers: bool,
}

/// The tables so far.
#[derive(Default)]
pub(super) struct History {
    /// The last table of each test, with the latest at the end.
    tests: Vec<Earlier>,
}

struct Earlier {
    start: usize,
    title: Title,
    unit: Option<Column>,
    buffers: Option<String>,
}

/// What a table with no title is taken for.
pub(super) struct Guess {
    pub(super) kind: Benchmark,
    /// The buffers of the table that it takes after, which its own command line may overrule.
    pub(super) buffers: Option<String>,
    pub(super) note: Option<String>,
}

impl History {
    pub(super) fn record(&mut self, draft: &Draft, buffers: Option<String>) {
        let Some(title) = draft.title.clone() else { return };
        let unit = draft.unit().or(title.kind.map(Column::of));
        // All other tests of one unit count as one.
        self.tests.retain(|earlier| (earlier.title.kind, earlier.unit) != (title.kind, unit));
        if unit.is_none_or(|unit| !matches!(unit, Column::Percentile(_))) {
            self.tests.push(Earlier { start: draft.start, title, unit, buffers });
        }
    }

    /// Names the benchmark of an untitled table, and gives it a title like the one that it lacks.
    /// What the user has `chosen` comes first, then the program that a line names, and then an earlier title.
    pub(super) fn identify(&self, draft: &mut Draft, caption: Caption, chosen: Option<Benchmark>) -> Option<Guess> {
        let fits = |unit: Option<Column>, kind: Benchmark| unit.is_none_or(|unit| unit == Column::of(kind));
        if let Some(kind) = chosen.filter(|&kind| fits(draft.unit(), kind)) {
            return Some(Guess { kind, buffers: None, note: None });
        }
        // One or two loose lines of numbers are too little to go by.
        let fewest_rows = match (draft.is_headed(), draft.rows.laid_out) {
            (true, _) => 1,
            (false, true) => 2,
            (false, false) => 3,
        };
        let unit = draft.unit().or_else(|| draft.rows.shape());
        let before = || self.tests.iter().filter(|earlier| earlier.start <= draft.start);
        let program = caption.program.filter(|_| caption.line.is_none_or(|line| draft.start <= line + NEARBY));
        let (kind, earlier) = match program {
            _ if draft.rows.points.len() < fewest_rows => return None,
            Some(Named::Benchmark(kind)) => (kind, before().find(|earlier| earlier.title.kind == Some(kind))),
            Some(Named::AnotherTest) => return None,
            // A document may hold any figures by size.
            None if draft.is_column && unit.is_none() => return None,
            None => {
                // After bw and bibw, a table of rates could be either.
                let mut alike = before().filter(|earlier| unit.is_none() || earlier.unit == unit);
                let earlier = alike.next().filter(|_| alike.next().is_none())?;
                (earlier.title.kind?, Some(earlier))
            }
        };
        if !fits(unit, kind) {
            return None;
        }
        let buffers = earlier.filter(|_| !caption.mentions_buffers && draft.buffers.is_none());
        let buffers = buffers.and_then(|earlier| earlier.buffers.clone());
        let reason = match earlier.filter(|_| program.is_none()) {
            Some(earlier) => format!("like the table before it, at line {}", earlier.start),
            None => "because a line above it names that program".into(),
        };
        let note = format!("took the table at line {}, which has no title, for {kind}, {reason}", draft.start);
        // Only our own header says how a table of ours was measured and checked.
        let title = earlier.map_or(Title::of_osu(kind), |earlier| earlier.title.clone());
        draft.title = Some(Title { host_only: false, ..title }).filter(|title| title.suite != Suite::Ferrybench);
        Some(Guess { kind, buffers, note: Some(note) })
    }
}

impl Title {
    /// The title of a run of OSU's that printed none.
    pub(super) fn of_osu(kind: Benchmark) -> Self {
        Self {
            kind: Some(kind),
            name: kind.to_string(),
            program: "OSU".into(),
            suite: Suite::Osu,
            accelerator: None,
            has_version: false,
            host_only: false,
        }
    }
}
