//! A stored record of each format version must open, whole, for ever. Never edit such a record.

use ferrybench_results::record::Record;
use serde_json::Value;

const FORMAT_1: &str = include_str!("format-1.json");

/// Whether `new` holds all that `old` does.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| keeps(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn format_1_opens_and_loses_nothing() {
    let mut written = Vec::new();
    serde_json::from_str::<Record>(FORMAT_1).unwrap().write_json(&mut written).unwrap();
    assert!(keeps(&serde_json::from_slice(&written).unwrap(), &serde_json::from_str(FORMAT_1).unwrap()));
}

#[test]
fn its_csv_stays_the_same_and_numbers_the_runs() {
    let mut record: Record = serde_json::from_str(FORMAT_1).unwrap();
    record.runs.push(record.runs[0].clone());
    let mut written = Vec::new();
    record.write_csv(&mut written).unwrap();
    let stored = include_str!("format-1.csv");
    let repeat: String = stored.lines().skip(1).map(|line| format!("2{}\n", &line[1..])).collect();
    assert_eq!(String::from_utf8(written).unwrap(), format!("{stored}{repeat}"));
}
