//! Infers the benchmark of a printed table that has no title, from its heading, the text above it and earlier titles.

use crate::benchmark::Benchmark;
use crate::read::draft::Draft;
use crate::read::syntax::{Column, Suite, Title};

/// The maximum distance, in lines, from text that names a program to the table that it describes.
const NEARBY: usize = 8;

/// The benchmark program that a command or a line of text names.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Named {
    Benchmark(Benchmark),
    /// A test that is not supported, such as `osu_allreduce`.
    AnotherTest,
}

/// What the lines just above a table say about it.
#[derive(Clone, Copy, Default)]
pub(super) struct Caption {
    pub(super) program: Option<Named>,
    /// The line that names the program. It is `None` for a command, since any amount of output may follow a command.
    pub(super) line: Option<usize>,
    /// Whether the text mentions hosts or devices, so that the buffers may differ from those of the previous table.
    pub(super) mentions_buffers: bool,
}

/// The titled tables that the log has had so far.
#[derive(Default)]
pub(super) struct History {
    /// The latest table of each benchmark, with the most recent at the end.
    tests: Vec<Earlier>,
}

struct Earlier {
    start: usize,
    title: Title,
    unit: Option<Column>,
    buffers: Option<String>,
}

/// The benchmark that was inferred for an untitled table.
pub(super) struct Guess {
    pub(super) kind: Benchmark,
    /// The buffers of the earlier table of that benchmark. The untitled table's own command line takes precedence.
    pub(super) buffers: Option<String>,
    /// A note that tells the user how the benchmark was inferred.
    pub(super) note: Option<String>,
}

impl History {
    pub(super) fn record(&mut self, draft: &Draft, buffers: Option<String>) {
        let Some(title) = draft.title.clone() else { return };
        let unit = draft.unit().or(title.kind.map(Column::of));
        // All unsupported tests with the same unit share one entry.
        self.tests.retain(|earlier| (earlier.title.kind, earlier.unit) != (title.kind, unit));
        if unit.is_none_or(|unit| !matches!(unit, Column::Percentile(_))) {
            self.tests.push(Earlier { start: draft.start, title, unit, buffers });
        }
    }

    /// Infers the benchmark of an untitled table. `chosen`, from `--benchmark`, has the highest priority, then a
    /// program named above the table, and then an earlier title. The last two also give the table a title.
    pub(super) fn identify(&self, draft: &mut Draft, caption: Caption, chosen: Option<Benchmark>) -> Option<Guess> {
        let fits = |unit: Option<Column>, kind: Benchmark| unit.is_none_or(|unit| unit == Column::of(kind));
        if let Some(kind) = chosen.filter(|&kind| fits(draft.unit(), kind)) {
            return Some(Guess { kind, buffers: None, note: None });
        }
        // One or two unaligned lines of numbers are not enough evidence of a table.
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
            // A grid without a unit could hold any quantity by size.
            None if draft.is_column && unit.is_none() => return None,
            None => {
                // The match must be unique: after both bw and bibw, a bandwidth table could be either.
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
        // Never inherit a ferrybench title, because only its header says how such a table was measured and validated.
        let title = earlier.map_or(Title::of_osu(kind), |earlier| earlier.title.clone());
        draft.title = Some(Title { host_only: false, ..title }).filter(|title| title.suite != Suite::Ferrybench);
        Some(Guess { kind, buffers, note: Some(note) })
    }
}

impl Title {
    /// Returns a substitute title for an OSU run whose own title is missing.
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
