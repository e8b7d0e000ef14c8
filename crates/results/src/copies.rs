//! Finds a run that was saved in several forms, or copied. As repeats, its copies would hide the noise.

use std::collections::{BTreeMap, HashSet, VecDeque};

use itertools::Itertools;

use crate::results::Results;
use crate::table::{Fact, Form, Table};

/// How many tables with much the same last row are searched for an original.
const SEARCHED: usize = 256;

impl Results {
    /// Drops each table that repeats another's figures in a form that keeps less, and each further copy of a record's run.
    pub fn drop_copies(&mut self) {
        let mut seen = HashSet::new();
        self.tables.retain(|table| table.form != Form::Record || seen.insert(fingerprint(table)));
        let mut kept = originals(&self.tables).into_iter();
        self.tables.retain(|_| kept.next().unwrap_or(true));
    }
}

/// The same for two runs of records only if they have the same facts, start time among them, and the same unrounded figures.
fn fingerprint(table: &Table) -> impl Eq + std::hash::Hash + use<> {
    let facts = table.facts.values().cloned().collect_vec();
    let figures = table.points.iter().map(|point| (point.size, point.value.to_bits(), point.passed)).collect_vec();
    (table.kind, table.buffers.clone(), table.status.map(|status| status as u8), facts, figures)
}

/// For each table, whether it is no copy.
fn originals(tables: &[Table]) -> Vec<bool> {
    let mut kept = vec![true; tables.len()];
    let key = |table: &Table, near: i64| {
        let last = table.points.last().map(|point| (point.size, (point.value * 10.0) as i64 + near));
        (table.kind, table.points.len(), last)
    };
    let by_form = (0..tables.len()).into_group_map_by(|&index| rank(&tables[index]));
    for (form, indices) in by_form.iter().sorted() {
        let mut richer = BTreeMap::<_, VecDeque<_>>::new();
        for (table, _) in tables.iter().zip(&kept).filter(|&(table, &kept)| kept && rank(table) < *form) {
            richer.entry(key(table, 0)).or_default().push_back(table);
        }
        // An original accounts for one table of each form.
        for &index in indices {
            kept[index] = [0, -1, 1].into_iter().all(|near| {
                let Some(candidates) = richer.get_mut(&key(&tables[index], near)) else { return true };
                let found = candidates.iter().take(SEARCHED).position(|other| same_run(other, &tables[index]));
                found.and_then(|found| candidates.remove(found)).is_none()
            });
        }
    }
    kept
}

/// A CSV keeps more than our printed table, and less than the log that it was converted from.
fn rank(table: &Table) -> usize {
    match table.form {
        Form::Record => 0,
        Form::Csv if table.decimals > 2 => 1,
        Form::Printed => 2,
        Form::Csv => 3,
    }
}

fn same_run(first: &Table, second: &Table) -> bool {
    let slack = 0.51 * (first.step() + second.step());
    let agree =
        |first: Option<&str>, second: Option<&str>| first.zip(second).is_none_or(|(first, second)| first == second);
    first.buffers == second.buffers
        && Fact::IDENTITY.into_iter().all(|fact| agree(first.fact(fact), second.fact(fact)))
        && first.points.iter().zip(&second.points).all(|(first, second)| {
            (first.size, first.failed()) == (second.size, second.failed())
                && (first.value - second.value).abs() <= slack
        })
}
