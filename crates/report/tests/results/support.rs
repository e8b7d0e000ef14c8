//! Shared test helpers: fixtures, builders of synthetic results, and functions that load, convert and compare them.

use ferrybench_analysis::ResultSet;
use ferrybench_analysis::compare::Comparison;
use ferrybench_analysis::read::Loader;
use ferrybench_report::comparison::{self, ComparisonFormat};
use serde_json::Value;

pub(crate) const FORMAT_1: &str = include_str!("../format-1.json");
pub(crate) const FORMAT_1_STRESS: &str = include_str!("../format-1-hunt.json");
/// A record with a run of two pairs over MPI, and a matrix.
pub(crate) const FORMAT_1_MPI: &str = include_str!("../format-1-mpi.json");
pub(crate) const FORMAT_1_RAW_COPY: &str = include_str!("../format-1-floors.json");

/// A record of a benchmark that this release does not have: `all_reduce` on two nodes with the same host name.
pub(crate) const FORMAT_2: &str = include_str!("../format-2.json");

/// Returns the 23 default message sizes, from 1 B to 4 MiB.
pub(crate) fn sizes() -> impl Iterator<Item = usize> {
    (0..23).map(|power| 1 << power)
}

/// Returns a table as OSU prints it. `name` is the test name in its title, such as `MPI Latency`.
pub(crate) fn osu_table(name: &str, rows: impl IntoIterator<Item = (usize, f64)>) -> String {
    let heading = if name.contains("Latency") { "Latency (us)" } else { "Bandwidth (MB/s)" };
    let rows = rows.into_iter().map(|(size, value)| format!("{size:<10}{value:>18.2}\n"));
    format!("# OSU {name} Test v5.9\n# Size    {heading:>18}\n{}", rows.collect::<String>())
}

/// Returns an OSU latency table at the default sizes, with `value` giving each latency in microseconds.
pub(crate) fn latencies(mut value: impl FnMut(usize) -> f64) -> String {
    osu_table("MPI Latency", sizes().map(|size| (size, value(size))))
}

/// Returns the format 1 fixture with its run made complete, valid and not emulated, and then changed by `edit`.
pub(crate) fn record(edit: impl FnOnce(&mut Value)) -> String {
    let mut record: Value = serde_json::from_str(FORMAT_1).unwrap();
    let run = &mut record["runs"][0];
    (run["not_a_result"], run["error"], run["complete"]) = (Value::Null, Value::Null, true.into());
    run["rows"][1]["verification"]["mismatches"] = Value::Array(Vec::new());
    edit(run);
    record.to_string()
}

#[track_caller]
pub(crate) fn read(text: impl AsRef<[u8]>) -> ResultSet {
    Loader::default().load_stream("file", text.as_ref()).unwrap_or_else(|error| panic!("{error}"))
}

/// Returns the error message for input that the loader must reject.
#[track_caller]
pub(crate) fn load_error(text: &str) -> String {
    Loader::default().load_stream("file", text.as_bytes()).unwrap_err().to_string()
}

pub(crate) fn capture_output(write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>) -> String {
    let mut out = Vec::new();
    write(&mut out).unwrap();
    String::from_utf8(out).unwrap()
}

pub(crate) fn csv(results: &ResultSet) -> String {
    capture_output(|out| ferrybench_report::csv::write_results(results, out))
}

/// Converts `results` to CSV, and returns each row reduced to the comma-separated `columns`.
pub(crate) fn cells(results: &ResultSet, columns: &str) -> Vec<String> {
    let text = csv(results);
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let names = reader.headers().unwrap().clone();
    let indices: Vec<_> =
        columns.split(',').map(|column| names.iter().position(|name| name == column).unwrap()).collect();
    let cut = |row: csv::StringRecord| indices.iter().map(|&index| &row[index]).collect::<Vec<_>>().join(",");
    reader.records().map(|row| cut(row.unwrap())).collect()
}

pub(crate) fn try_compare(base: &str, new: &str) -> Result<Comparison, String> {
    Comparison::new(Some(&read(base)), &read(new), None, false)
}

#[track_caller]
pub(crate) fn compare(base: &str, new: &str) -> Comparison {
    try_compare(base, new).unwrap()
}

pub(crate) fn json(comparison: &Comparison) -> Value {
    serde_json::from_str(&capture_output(|out| comparison::write(comparison, ComparisonFormat::Json, out))).unwrap()
}

/// Returns, for each item of a JSON array, the named fields joined by spaces.
pub(crate) fn fields(list: &Value, names: &[&str]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
    let item = |item: &Value| names.iter().map(|&name| text(&item[name])).collect::<Vec<_>>().join(" ");
    list.as_array().unwrap().iter().map(item).collect()
}
