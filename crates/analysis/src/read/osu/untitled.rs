//! Infers the benchmark of a printed table that has no title (`# OSU ...`), from its column heading, the text above it
//! and earlier titles.

use ferrybench_record::Benchmark;

use super::syntax::{BenchmarkSuite, ColumnKind, Title};
use super::table_builder::TableBuilder;

/// The maximum distance, in lines, from text that names a program to the table that it describes.
const MAX_CAPTION_DISTANCE: usize = 8;

/// The benchmark program that a command or a line of text names.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum NamedProgram {
    Benchmark(Benchmark),
    /// A test that is not supported, such as `osu_latency_mt`.
    #[default]
    Unsupported,
}

/// What the lines just above a table say about it.
#[derive(Clone, Copy, Default)]
pub(super) struct Caption {
    pub(super) program: Option<NamedProgram>,
    /// The line that names the program. It is `None` for a command, since any amount of output may follow a command.
    pub(super) line: Option<usize>,
    /// Whether the text mentions hosts or devices, so that the buffers may differ from those of the previous table.
    pub(super) mentions_buffers: bool,
}

/// The titled tables that the log has had so far.
#[derive(Default)]
pub(super) struct TitleHistory {
    /// The latest table of each benchmark, with the most recent at the end.
    latest: Vec<EarlierTable>,
}

struct EarlierTable {
    start_line: usize,
    title: Title,
    unit: Option<ColumnKind>,
    buffers: Option<String>,
}

/// The benchmark that was inferred for an untitled table.
pub(super) struct Inference {
    pub(super) benchmark: Benchmark,
    /// The buffers of the earlier table of that benchmark. The untitled table's own command line takes precedence.
    pub(super) buffers: Option<String>,
    /// A note that tells the user how the benchmark was inferred.
    pub(super) note: Option<String>,
}

impl TitleHistory {
    pub(super) fn record(&mut self, builder: &TableBuilder, buffers: Option<String>) {
        let Some(title) = builder.title.clone() else { return };
        let unit = builder.value_column().or(title.benchmark.map(ColumnKind::for_benchmark));
        // All unsupported tests with the same unit share one entry.
        self.latest.retain(|earlier| (earlier.title.benchmark, earlier.unit) != (title.benchmark, unit));
        if unit.is_none_or(|unit| !matches!(unit, ColumnKind::Percentile(_))) {
            self.latest.push(EarlierTable { start_line: builder.start_line, title, unit, buffers });
        }
    }

    /// Infers the benchmark of an untitled table. `chosen`, from `--benchmark`, has the highest priority, then a
    /// program named above the table, and then an earlier title. The last two also give the table a title.
    pub(super) fn infer_benchmark(
        &self,
        builder: &mut TableBuilder,
        caption: Caption,
        chosen: Option<Benchmark>,
    ) -> Option<Inference> {
        if let Some(benchmark) = chosen.filter(|&benchmark| ColumnKind::fits(builder.value_column(), benchmark)) {
            return Some(Inference { benchmark, buffers: None, note: None });
        }
        // One or two unaligned lines of numbers are not enough evidence of a table.
        let min_rows = match (builder.has_title_or_heading(), builder.rows.has_aligned_row) {
            (true, _) => 1,
            (false, true) => 2,
            (false, false) => 3,
        };
        let (unit, start) = (builder.value_column().or_else(|| builder.rows.infer_value_column()), builder.start_line);
        let before = || self.latest.iter().filter(|earlier| earlier.start_line <= start);
        let program = caption.program.filter(|_| caption.line.is_none_or(|line| start <= line + MAX_CAPTION_DISTANCE));
        let (benchmark, earlier) = match program {
            _ if builder.rows.points.len() < min_rows => return None,
            Some(NamedProgram::Benchmark(benchmark)) => {
                (benchmark, before().find(|earlier| earlier.title.benchmark == Some(benchmark)))
            }
            Some(NamedProgram::Unsupported) => return None,
            // A column of a grid, such as a Markdown table, could hold any quantity if it names no unit.
            None if builder.is_grid_column && unit.is_none() => return None,
            None => {
                // The match must be unique: after both bw and bibw, a bandwidth table could be either.
                let mut alike = before().filter(|earlier| unit.is_none() || earlier.unit == unit);
                let earlier = alike.next().filter(|_| alike.next().is_none())?;
                (earlier.title.benchmark?, Some(earlier))
            }
        };
        if !ColumnKind::fits(unit, benchmark) {
            return None;
        }
        let buffers = earlier.filter(|_| !caption.mentions_buffers && builder.buffers.is_none());
        let buffers = buffers.and_then(|earlier| earlier.buffers.clone());
        let reason = match earlier.filter(|_| program.is_none()) {
            Some(earlier) => format!("like the table before it, at line {}", earlier.start_line),
            None => "because a line above it names that program".into(),
        };
        let note = format!("assumed that the table at line {start}, which has no title, is {benchmark}, {reason}");
        // Never inherit a ferrybench title, because only its header says how such a table was measured and validated.
        let title = earlier.map_or(Title::synthetic_osu(benchmark), |earlier| earlier.title.clone());
        builder.title =
            Some(Title { host_only: false, ..title }).filter(|title| title.suite != BenchmarkSuite::Ferrybench);
        Some(Inference { benchmark, buffers, note: Some(note) })
    }
}

impl Title {
    /// Returns a substitute title for an OSU run whose own title is missing.
    pub(super) fn synthetic_osu(benchmark: Benchmark) -> Self {
        Self { benchmark: Some(benchmark), name: benchmark.to_string(), program: "OSU".into(), ..Self::default() }
    }
}
