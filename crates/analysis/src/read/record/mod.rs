//! Detects, parses and validates ferrybench's JSON record, and converts its contents into [`Results`].

mod raw_copy;
mod runs;

use ferrybench_record::benchmark::is_valid_value;
use ferrybench_record::matrix::Matrix;
use ferrybench_record::text::sanitize;
use ferrybench_record::{ExpectationCheck, FORMAT, FORMAT_VERSION, Record, Run, migrate, patterns};
use serde::Deserialize;
use serde_json::Deserializer;

use self::runs::{run_to_table, skipped_cases};
use super::{FileSink, ReadErrorKind};
use crate::result_set::ResultSet;

/// The maximum number of percentiles in one run. A record with more is rejected.
const MAX_PERCENTILES: usize = 200;

patterns! {
    /// Matches the start of a record by its `format` key, or by one of its lists if a tool has reordered the keys.
    RECORD_START = r#"(?x)^ \{ [^{}]* (?: "format" \s*:\s* "ferrybench"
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
pub(super) fn is_record_start(head: &[u8]) -> bool {
    RECORD_START.is_match(&String::from_utf8_lossy(head))
}

/// Reads one record, or several concatenated records.
pub(super) fn read(sink: &mut FileSink, text: &[u8]) -> Result<(), ReadErrorKind> {
    let damaged = |error: serde_json::Error| {
        let what = if error.is_eof() { "is cut short" } else { "is damaged" };
        ReadErrorKind::Invalid(sanitize(&format!("the record {what}: {error}")))
    };
    for envelope in Deserializer::from_slice(text).into_iter() {
        let Envelope { format, format_version: version } = envelope.map_err(damaged)?;
        if format != FORMAT || version == 0 {
            return Err(ReadErrorKind::Invalid(sanitize(&format!(
                "its format, {format} {version}, is not ferrybench's"
            ))));
        } else if version > FORMAT_VERSION.into() {
            return Err(ReadErrorKind::Invalid(format!(
                "the record has format version {version}, and this ferrybench reads up to {FORMAT_VERSION}; \
                 use a newer release"
            )));
        }
    }
    for record in Deserializer::from_slice(text).into_iter() {
        let mut record: Record = record.map_err(damaged)?;
        migrate::upgrade(&mut record);
        for (number, run) in (1..).zip(&record.runs) {
            validate_run(run).map_err(|why| {
                ReadErrorKind::Invalid(sanitize(&format!("the record is damaged: run {number} {why}")))
            })?;
            run.rows.iter().try_for_each(|_| sink.count_row())?;
            if run.rows.is_empty() {
                let why = run.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
                sink.notes.add(sanitize(&format!("run {number} has no rows{why}")));
            }
            sink.add_table(run_to_table(run, &sink.source))?;
        }
        sink.results.skipped.extend(skipped_cases(&record));
        sink.results.unfinished.extend(record.is_unfinished().then(|| sink.source.clone()));
        sink.results.expectations.extend(record.expectations.iter().map(ExpectationCheck::sanitized));
        for raw_copy in &record.raw_copies {
            raw_copy::validate(raw_copy)
                .map_err(|why| ReadErrorKind::Invalid(sanitize(&format!("the record is damaged: a floor {why}"))))?;
            raw_copy.curves.iter().flat_map(|curve| &curve.rows).try_for_each(|_| sink.count_row())?;
            sink.results.raw_copies.extend(raw_copy::to_tables(raw_copy, &sink.source));
            if !sink.loader.keeps_report_only && record.runs.is_empty() {
                sink.notes.add("it holds floors, which only ferry report shows".into());
            }
        }
        for stress_test in record.stress_tests {
            stress_test
                .validate()
                .map_err(|why| ReadErrorKind::Invalid(format!("the record is damaged: its hunt {why}")))?;
            if sink.loader.keeps_report_only {
                sink.results.stress_tests.push(stress_test);
            } else {
                let failed = if stress_test.has_failed() { " that FAILED" } else { "" };
                sink.notes.add(format!("it holds a hunt for corruption{failed}, which only ferry report shows"));
            }
        }
        for matrix in record.matrices {
            matrix
                .validate()
                .map_err(|why| ReadErrorKind::Invalid(format!("the record is damaged: its matrix {why}")))?;
            if sink.loader.keeps_report_only {
                sink.results.matrices.push(matrix);
            } else {
                sink.notes.add("it holds a matrix, which only ferry report shows".into());
            }
        }
    }
    Ok(())
}

impl ResultSet {
    /// Returns results that hold only `matrix`, as if its record had been loaded.
    pub fn from_matrix(matrix: Matrix) -> Self {
        Self { matrices: vec![matrix], ..Self::default() }
    }

    /// Converts a record in memory, as if it had been loaded from a file called `name`. It is not validated.
    pub fn from_record(record: &Record, name: &str) -> Self {
        let source = sanitize(name).into();
        let tables = record.runs.iter().map(|run| run_to_table(run, &source)).collect();
        let (stress_tests, matrices) = (record.stress_tests.clone(), record.matrices.clone());
        let raw_copies = record.raw_copies.iter().flat_map(|raw_copy| raw_copy::to_tables(raw_copy, &source)).collect();
        let (skipped, expectations) = (skipped_cases(record).collect(), record.expectations.clone());
        let unfinished = record.is_unfinished().then_some(source).into_iter().collect();
        Self { tables, skipped, unfinished, expectations, stress_tests, matrices, raw_copies, ..Self::default() }
    }
}

/// Checks that a run has ascending sizes, and plausible values in the unit of its benchmark.
fn validate_run(run: &Run) -> Result<(), String> {
    if run.options.percentiles.len() > MAX_PERCENTILES {
        return Err(format!("has more than {MAX_PERCENTILES} percentiles"));
    }
    if !run.rows.is_sorted_by(|first, second| first.size < second.size) {
        return Err("has sizes that do not ascend".into());
    }
    let invalid =
        run.rows.iter().find(|row| row.unit.to_string() != run.benchmark.unit() || !is_valid_value(row.value));
    invalid.map_or(Ok(()), |row| {
        Err(format!("gives {:?} {} as its {} at {} B", row.value, row.unit, run.benchmark, row.size))
    })
}
