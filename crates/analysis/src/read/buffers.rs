//! Applies `--buffers` to the tables whose files do not state where the send and receive buffers were.

use ferrybench_record::text::count_noun;

use crate::result_set::ResultSet;
use crate::table::ResultTable;

/// Assigns the buffer `pairs` to the tables whose buffers are unknown, and returns whether there were any such tables.
///
/// A single pair applies to all of them. A list gives one pair for each table, in order. Its length is tried against
/// the tables of all `inputs` together, then against those of each input, and then against those of each file. It is an
/// error if none of these fits, or if the list contradicts a file.
pub fn assign_buffers(inputs: &mut [ResultSet], pairs: &[String]) -> Result<bool, String> {
    let mut all: Vec<_> = inputs.iter_mut().flat_map(|input| &mut input.tables).collect();
    let needed = count_unknown(&all) > 0;
    if !needed || try_assign(&mut all, pairs)? {
        return Ok(needed);
    }
    for input in inputs {
        let mut tables: Vec<_> = input.tables.iter_mut().collect();
        if count_unknown(&tables) == 0 || try_assign(&mut tables, pairs)? {
            continue;
        }
        for file in tables.chunk_by_mut(|first, second| first.source == second.source) {
            if count_unknown(file) > 0 && !try_assign(file, pairs)? {
                let (source, tables, count) = (&file[0].source, count_noun(count_unknown(file), "table"), pairs.len());
                return Err(format!("--buffers lists {count} pairs, but {source} has {tables} of unknown buffers"));
            }
        }
    }
    Ok(true)
}

fn count_unknown(tables: &[&mut ResultTable]) -> usize {
    tables.iter().filter(|table| table.buffers.is_none() && !table.is_further_metric).count()
}

/// Assigns `pairs` if there is one pair, one for each table of unknown buffers, or one for every table. Returns whether
/// that was the case.
fn try_assign(tables: &mut [&mut ResultTable], pairs: &[String]) -> Result<bool, String> {
    let skips_known = pairs.len() == 1 || pairs.len() == count_unknown(tables);
    if !skips_known && pairs.len() != tables.iter().filter(|table| !table.is_further_metric).count() {
        return Ok(false);
    }
    let runs = tables.chunk_by_mut(|_, next| next.is_further_metric);
    let named = runs.filter(|run| !skips_known || run[0].buffers.is_none());
    for (number, (run, pair)) in (1..).zip(named.zip(pairs.iter().cycle())) {
        for table in run {
            let stated = table.buffers.get_or_insert(pair.clone());
            if stated != pair {
                return Err(format!("--buffers names {pair} for table {number}, but {} says {stated}", table.source));
            }
        }
    }
    Ok(true)
}
