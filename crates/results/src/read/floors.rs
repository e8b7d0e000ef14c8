//! Converts the raw copy results of a record (its `floors` key) into tables. There is one table for each benchmark and
//! `-b` mode (single or multiple buffers), and it holds the fastest copy mechanism at each size.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;

use super::is_figure;
use super::runs::{machine_facts, stated};
use crate::benchmark::Benchmark;
use crate::floor::{Curve, Floor};
use crate::table::{Detail, Fact, Form, Point, Status, Table};
use crate::text::clean;

/// The transport name that raw copy tables are given.
const NAME: &str = "floor";

/// Checks that every value can be a latency or a bandwidth. The error describes the first one that cannot.
pub(super) fn check(floor: &Floor) -> Result<(), String> {
    let mut rows = floor.curves.iter().flat_map(|curve| curve.rows.iter().map(move |row| (curve.benchmark, row)));
    let wrong = rows.find(|(_, row)| !is_figure(row.value));
    wrong.map_or(Ok(()), |(benchmark, row)| Err(format!("gives {:?} as its {benchmark} at {} B", row.value, row.size)))
}

pub(super) fn tables(floor: &Floor, source: &Arc<str>) -> Vec<Table> {
    let groups = floor.curves.iter().into_group_map_by(|curve| (curve.benchmark, &curve.buffer_num));
    let table = |((kind, buffer_num), curves): ((Benchmark, &String), Vec<&Curve>)| {
        let own = [
            (Fact::Started, floor.started.clone()),
            (Fact::Program, format!("ferrybench {}", floor.version)),
            (Fact::Transport, NAME.into()),
            (Fact::Window, if kind.is_time() { 1 } else { floor.window }.to_string()),
            (Fact::BufferNum, buffer_num.clone()),
        ];
        Table {
            buffers: Some(clean(&floor.buffers)),
            facts: stated(machine_facts(&floor.ranks).into_iter().chain(own)),
            status: Some(if floor.not_a_result.is_some() { Status::NotAResult } else { Status::Complete }),
            problems: floor.not_a_result.iter().map(|why| clean(&format!("NOT A RESULT: {why}"))).collect(),
            decimals: 4,
            points: best(kind, &curves),
            ..Table::new(source, Form::Record, kind)
        }
    };
    groups.into_iter().sorted_by_key(|(key, _)| *key).map(table).collect()
}

/// Returns the best value at each size among `curves`. The mechanism that achieved it is stored as the row's path.
fn best(kind: Benchmark, curves: &[&Curve]) -> Vec<Point> {
    let mut best = BTreeMap::<usize, (f64, &str)>::new();
    for curve in curves {
        for row in &curve.rows {
            let so_far = best.entry(row.size).or_insert((row.value, &curve.mechanism));
            if (row.value < so_far.0) == kind.is_time() {
                *so_far = (row.value, &curve.mechanism);
            }
        }
    }
    let point = |(size, (value, mechanism))| {
        let detail = Detail { paths: [Some(clean(mechanism)), None], ..Detail::default() };
        Point { size, value, passed: Some(true), detail: detail.boxed() }
    };
    best.into_iter().map(point).collect()
}
