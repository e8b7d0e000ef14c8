//! Converts the raw copy results of a JSON record (its `floors` key) into tables. A raw copy is a copy mechanism that
//! is timed without a transport's protocol. There is one table for each benchmark and `-b` mode (single or multiple
//! buffers), and it holds the fastest copy mechanism at each size.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrybench_record::benchmark::{Benchmark, is_valid_value};
use ferrybench_record::raw_copy::{RawCopyCurve, RawCopyRecord};
use ferrybench_record::text::sanitize;
use itertools::Itertools;

use super::runs::{machine_facts, sanitize_facts};
use crate::subject::Subject;
use crate::table::{DataPoint, Fact, InputFormat, PointDetail, Problem, ResultTable, RunStatus, UsedTransport};
use crate::topology::Topology;

/// The transport name that raw copy tables are given.
const TRANSPORT_NAME: &str = "floor";

/// Checks that every value can be a latency or a bandwidth. The error describes the first one that cannot.
pub(super) fn validate(raw_copy: &RawCopyRecord) -> Result<(), String> {
    let mut rows = raw_copy.curves.iter().flat_map(|curve| curve.rows.iter().map(move |row| (curve.benchmark, row)));
    let invalid = rows.find(|(_, row)| !is_valid_value(row.value));
    invalid
        .map_or(Ok(()), |(benchmark, row)| Err(format!("gives {:?} as its {benchmark} at {} B", row.value, row.size)))
}

pub(super) fn to_tables(raw_copy: &RawCopyRecord, source: &Arc<str>) -> Vec<ResultTable> {
    let curves = raw_copy.curves.iter().filter(|curve| curve.benchmark.is_pt2pt());
    let groups = curves.into_group_map_by(|curve| (curve.benchmark, &curve.buffer_num));
    let table = |((benchmark, buffer_num), curves): ((Benchmark, &String), Vec<&RawCopyCurve>)| {
        let settings = [
            (Fact::Started, raw_copy.started.clone()),
            (Fact::Program, format!("ferrybench {}", raw_copy.version)),
            (Fact::Transport, TRANSPORT_NAME.into()),
            (Fact::Window, if benchmark.is_latency() { 1 } else { raw_copy.window }.to_string()),
            (Fact::BufferNum, buffer_num.clone()),
        ];
        let problem = raw_copy.notes.not_a_result().map(|why| Problem::NotAResult(sanitize(&why)));
        ResultTable {
            buffers: Some(sanitize(&raw_copy.buffers)),
            facts: sanitize_facts(machine_facts(&raw_copy.ranks).into_iter().chain(settings)),
            topology: Topology::from_ranks(&raw_copy.ranks),
            status: Some(if problem.is_some() { RunStatus::NotAResult } else { RunStatus::Complete }),
            problems: problem.into_iter().collect(),
            decimals: 4,
            points: best(benchmark, &curves),
            ..ResultTable::new(source, InputFormat::Record, Subject::pt2pt(benchmark))
        }
    };
    groups.into_iter().sorted_by_key(|(key, _)| *key).map(table).collect()
}

/// Returns the best value at each size among `curves`. The mechanism that achieved it is stored where other tables name
/// the row's transport.
fn best(benchmark: Benchmark, curves: &[&RawCopyCurve]) -> Vec<DataPoint> {
    let mut best = BTreeMap::<usize, (f64, &str)>::new();
    for curve in curves {
        for row in &curve.rows {
            let current = best.entry(row.size).or_insert((row.value, &curve.mechanism));
            if (row.value < current.0) == benchmark.is_latency() {
                *current = (row.value, &curve.mechanism);
            }
        }
    }
    let point = |(size, (value, mechanism))| {
        let detail = PointDetail { paths: [Some(UsedTransport::named(mechanism)), None], ..PointDetail::default() };
        DataPoint { size, value, passed: Some(true), detail: detail.boxed() }
    };
    best.into_iter().map(point).collect()
}
