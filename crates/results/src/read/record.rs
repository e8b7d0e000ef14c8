//! Detects, parses and validates ferrybench's JSON record, and converts its contents into [`Results`].

use serde::Deserialize;
use serde_json::Deserializer;

use super::runs::{absences, table};
use super::{Cause, Reading, floors, is_figure};
use crate::expect::Check;
use crate::matrix::Matrix;
use crate::patterns::patterns;
use crate::record::{FORMAT, FORMAT_VERSION, Record, Run};
use crate::results::Results;
use crate::text::clean;

/// The maximum number of percentiles in one run. A record with more is rejected.
const MAX_PERCENTILES: usize = 200;

patterns! {
    /// Matches the start of a record by its `format` key, or by one of its lists if a tool has reordered the keys.
    START = r#"(?x)^ \{ [^{}]* (?: "format" \s*:\s* "ferrybench"
        | "(?:runs|skipped|floors|hunts|matrices|expectations)" \s*:\s* \[ \s* \{ [^{}]*
          "(?:axes|buffers|ceiling|cells|curves|found|kinds|mpi|options|ranks|rows|slow_ranks)" \s*: )"#;
}

/// The keys that every version of the record has. They are checked before the rest is parsed.
#[derive(Deserialize)]
struct Envelope {
    format: String,
    format_version: u64,
}

/// Returns whether a file that starts with `head` is a record, and not a log that starts with other JSON.
pub(super) fn starts(head: &[u8]) -> bool {
    START.is_match(&String::from_utf8_lossy(head))
}

/// Reads one record, or several concatenated records.
pub(super) fn read(reading: &mut Reading, text: &[u8]) -> Result<(), Cause> {
    let damaged = |error: serde_json::Error| {
        let what = if error.is_eof() { "is cut short" } else { "is damaged" };
        Cause::Bad(clean(&format!("the record {what}: {error}")))
    };
    for envelope in Deserializer::from_slice(text).into_iter() {
        let Envelope { format, format_version: version } = envelope.map_err(damaged)?;
        if format != FORMAT || version == 0 {
            return Err(Cause::Bad(clean(&format!("its format, {format} {version}, is not ferrybench's"))));
        } else if version > FORMAT_VERSION.into() {
            return Err(Cause::Bad(format!(
                "the record has format version {version}, and this ferrybench reads up to {FORMAT_VERSION}; \
                 use a newer release"
            )));
        }
    }
    for record in Deserializer::from_slice(text).into_iter() {
        let record: Record = record.map_err(damaged)?;
        for (number, run) in (1..).zip(&record.runs) {
            check(run).map_err(|why| Cause::Bad(clean(&format!("the record is damaged: run {number} {why}"))))?;
            run.rows.iter().try_for_each(|_| reading.count_row())?;
            if run.rows.is_empty() {
                let why = run.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
                reading.notes.add(clean(&format!("run {number} has no rows{why}")));
            }
            reading.keep(table(run, &reading.source))?;
        }
        reading.results.skipped.extend(absences(&record));
        reading.results.unfinished.extend(record.is_unfinished().then(|| reading.source.clone()));
        reading.results.expectations.extend(record.expectations.iter().map(Check::cleaned));
        for floor in &record.floors {
            floors::check(floor).map_err(|why| Cause::Bad(clean(&format!("the record is damaged: a floor {why}"))))?;
            floor.curves.iter().flat_map(|curve| &curve.rows).try_for_each(|_| reading.count_row())?;
            reading.results.floors.extend(floors::tables(floor, &reading.source));
            if !reading.reader.takes_exhibits && record.runs.is_empty() {
                reading.notes.add("it holds floors, which only ferry report shows".into());
            }
        }
        for hunt in record.hunts {
            hunt.check().map_err(|why| Cause::Bad(format!("the record is damaged: its hunt {why}")))?;
            if reading.reader.takes_exhibits {
                reading.results.hunts.push(hunt);
            } else {
                let failed = if hunt.has_failed() { " that FAILED" } else { "" };
                reading.notes.add(format!("it holds a hunt for corruption{failed}, which only ferry report shows"));
            }
        }
        for matrix in record.matrices {
            matrix.check().map_err(|why| Cause::Bad(format!("the record is damaged: its matrix {why}")))?;
            if reading.reader.takes_exhibits {
                reading.results.matrices.push(matrix);
            } else {
                reading.notes.add("it holds a matrix, which only ferry report shows".into());
            }
        }
    }
    Ok(())
}

impl Results {
    /// Returns results that hold only `matrix`, as if its record had been loaded.
    pub fn of_matrix(matrix: Matrix) -> Self {
        Self { matrices: vec![matrix], ..Self::default() }
    }

    /// Converts a record in memory, as if it had been loaded from a file called `name`. It is not validated.
    pub fn of(record: &Record, name: &str) -> Self {
        let source = clean(name).into();
        let tables = record.runs.iter().map(|run| table(run, &source)).collect();
        let (hunts, matrices) = (record.hunts.clone(), record.matrices.clone());
        let floors = record.floors.iter().flat_map(|floor| floors::tables(floor, &source)).collect();
        let (skipped, expectations) = (absences(record).collect(), record.expectations.clone());
        let unfinished = record.is_unfinished().then_some(source).into_iter().collect();
        Self { tables, skipped, unfinished, expectations, hunts, matrices, floors, ..Self::default() }
    }
}

/// Checks that a run has ascending sizes, and plausible values in the unit of its benchmark.
fn check(run: &Run) -> Result<(), String> {
    if run.options.percentiles.len() > MAX_PERCENTILES {
        return Err(format!("has more than {MAX_PERCENTILES} percentiles"));
    }
    if !run.rows.is_sorted_by(|first, second| first.size < second.size) {
        return Err("has sizes that do not ascend".into());
    }
    let wrong = run.rows.iter().find(|row| row.unit != run.benchmark.unit() || !is_figure(row.value));
    wrong.map_or(Ok(()), |row| {
        Err(format!("gives {:?} {} as its {} at {} B", row.value, row.unit, run.benchmark, row.size))
    })
}
